"""Starts tasks from what is already computed, and shares what they compute."""

from collections.abc import Collection, Iterable

from mlx_driver.backends.engine.job import Source, Target
from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.kv.state import SPAN
from mlx_driver.backends.prefix_cache.host_files import HostFiles
from mlx_driver.backends.prefix_cache.prefix import Keys, Prefix, common_length
from mlx_driver.backends.prefix_cache.tiers import Tiers

WORTH_WAITING = 16  # The fewest shared tokens for which one prefill waits for another.
LEADING_MARKS, LATEST_MARKS = 2, 4


def _capped(marks: Iterable[int]) -> list[int]:
    """The leading system text and the latest turns are where later prompts branch off."""
    ordered = sorted(marks)
    return ordered[:LEADING_MARKS] + ordered[-LATEST_MARKS:]


class Reuse:
    def __init__(self, tiers: Tiers, files: HostFiles) -> None:
        self.tiers = tiers
        self.files = files
        self.hits = self.misses = self.cached_tokens = 0

    def start(self, task: Task, others: Collection[Task]) -> None:
        """Start `task`, unless another task is about to compute its prefix."""
        if self._waits(task, others):
            return
        job, tiers = task.job, self.tiers
        # The last token is always fed: its logits give the first token of the reply.
        keys = task.keys if job.target else task.keys[:-1]
        prefix = tiers.recall(keys)
        if job.source and task.cache_loaded is None:
            prefix = self._read(task, job.source, keys, prefix)
        if self._follow(task, others, len(keys), len(prefix.keys)):
            if self._waits(task, others):
                return
            prefix = max(prefix, tiers.recall(keys), key=lambda found: len(found.keys))
        if not tiers.resumes_anywhere:
            prefix = self._mark(task, prefix, len(keys))
        task.start(tiers.restore(prefix, whole=job.target is not None))
        self.hits += task.cached_tokens > 0
        self.misses += task.cached_tokens == 0
        self.cached_tokens += task.cached_tokens

    def evict(self, task: Task) -> None:
        """Leave the task's state to the caches, until `restart` takes back what is left of it."""
        if task.width > 1 or not task.sequences:
            task.sequences = []
            return
        (sequence,) = task.sequences
        self.retire(task, sequence)
        sequence.state, sequence.published, task.evicted = self.tiers.new_state(), 0, True

    def restart(self, task: Task) -> None:
        """Replace states that were evicted or spoilt. The tokens chosen so far stand."""
        task.evicted = False
        if task.width > 1:  # None of its text has been sent, so it can simply start again.
            task.sequences = []
            return
        (sequence,) = task.sequences
        prefix = self.tiers.recall(sequence.keys(len(sequence.tokens) - 1))
        sequence.state = self.tiers.restore(prefix, whole=task.job.target is not None)
        sequence.published = sequence.state.length

    def advance(self, task: Task, sequence: Sequence) -> None:
        """Offer the caches what `sequence` has computed, when that is due."""
        length = sequence.state.length
        marked = any(sequence.published < mark <= length for mark in task.marks)
        if marked or length - sequence.published >= SPAN:
            self._publish(task, sequence, checkpoint=marked)

    def retire(self, task: Task, sequence: Sequence) -> None:
        self.tiers.retire(sequence.keys(sequence.state.length), sequence.state, sequence.published)

    def whole(self, task: Task, sequence: Sequence) -> Prefix:
        """All of a finished prefill, for its file."""
        self._publish(task, sequence, checkpoint=True)
        return self.tiers.export(task.keys, sequence.state, task.checkpoints)

    def _publish(self, task: Task, sequence: Sequence, checkpoint: bool) -> None:
        state = sequence.state
        keys = sequence.keys(state.length)
        saved = self.tiers.publish(keys, state, sequence.published, checkpoint)
        sequence.published = state.length
        if task.job.target:
            task.checkpoints |= saved
        else:
            state.release(state.length)

    def _read(self, task: Task, source: Source, keys: Keys, known: Prefix) -> Prefix:
        found = self.files.read(source.path, keys[: source.limit], len(known.keys), task.keys)
        task.cache_loaded = found.usable
        if found.repair and not task.job.target:
            listed, broken = found.repair.sidecar, found.repair.replaces
            target = Target(source.path, listed.prefix_offsets, listed.prefix_hashes, broken)
            task.repair = listed.token_count, target
        return self.tiers.adopt(known, found.prefix)

    def _waits(self, task: Task, running: Collection[Task]) -> bool:
        if task.leader is None:
            return False
        leader, position = task.leader
        if leader not in running or not leader.sequences:
            return False
        first = leader.sequences[0]
        # A paused reply may be waiting for this very task's turn on stdout.
        paused = first.state.length >= len(leader.keys) and leader.job.reply.blocked()
        return first.published < position and not paused

    def _follow(self, task: Task, others: Iterable[Task], most: int, have: int) -> bool:
        """Look for a running task that shares more of the prompt than the caches have."""
        previous = task.leader[1] if task.leader and task.leader[0].sequences else 0
        leader, shared = None, max(have + WORTH_WAITING - 1, previous)
        for other in others:
            if other.evicted or not other.sequences:
                continue
            sequence = other.sequences[0]
            known = max(len(other.keys) - 1, min(sequence.state.length, len(sequence.tokens)))
            length = min(common_length(sequence.keys(known), task.keys), most)
            reachable = self.tiers.resumes_anywhere or length >= sequence.state.length
            if length > max(shared, sequence.published) and reachable:
                leader, shared = other, length
        if leader is None or not self.tiers.memory.budget:
            return False
        task.leader = leader, shared
        leader.marks.add(shared)
        self.advance(leader, leader.sequences[0])  # It may be there already.
        return True

    def _mark(self, task: Task, prefix: Prefix, length: int) -> Prefix:
        """Choose where recurrent state is checkpointed. Returns the prefix to start from."""
        target = task.job.target
        listed = _capped(at for at in (target and target.offsets) or () if 0 < at <= length)
        branch = len(self.tiers.memory.held(task.keys[:length]).keys)
        task.marks |= {*_capped(task.job.marks), *listed, branch, length}
        if task.repair:
            task.marks.update(_capped(task.repair[1].offsets or ()))
        if target:
            task.marks.add(length - 1)
            # A base file passes its own checkpoints on. Without one, each is found or computed.
            passed = {at for at in listed if at < len(prefix.keys) and not task.cache_loaded}
            for at in sorted(passed):
                earlier = self.tiers.recall(task.keys[:at])
                prefix.checkpoints.update(earlier.checkpoints)
                if len(earlier.keys) < at:
                    prefix = earlier
                    break
            task.checkpoints = {
                at: prefix.checkpoints[at]
                for at in prefix.checkpoints.keys() & {*task.marks, *_capped(prefix.checkpoints)}
            }
        return prefix
