"""Starts tasks from what is already computed, and shares what they compute."""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.engine.job import Priority
from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.kv.snapshot import Snapshot
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.disk import DiskTier
from mlx_driver.backends.prefix_cache.pinned import Pinned
from mlx_driver.backends.prefix_cache.prefix import SPAN, Identity, Keys, common_length
from mlx_driver.backends.prefix_cache.restore import Restore, Steps
from mlx_driver.backends.prefix_cache.tree import PrefixTree

WORTH_WAITING = 16  # The fewest shared tokens for which one prefill waits for another.
LEADING_MARKS, LATEST_MARKS = 2, 4
READERS = 4

# What a task waits for while another makes progress: it is looked at again after every step.
ANOTHER_TASK: Future[Any] = Future()
ANOTHER_TASK.set_result(None)


def _capped(marks: Iterable[int]) -> list[int]:
    """The leading system text and the latest turns are where later prompts branch off."""
    ordered = sorted(marks)
    return ordered[:LEADING_MARKS] + ordered[-LATEST_MARKS:]


def _until(condition: Callable[[], object]) -> Steps[None]:
    while not condition():
        yield ANOTHER_TASK


class Reuse:
    def __init__(
        self,
        runner: Runner,
        tree: PrefixTree,
        budget: Budget,
        disk: DiskTier | None,
        identity: Identity,
        inbox: Inbox,
    ) -> None:
        self.tree, self.disk = tree, disk
        self.hits = self.misses = self.cached_tokens = 0
        self._runner = runner
        self._budget = budget
        self._identity = identity
        self._inbox = inbox
        self._readers = ThreadPoolExecutor(READERS, "cache-reader")
        self._slides = any(group.window for group in runner.pool.groups)

    def start(self, task: Task, running: Collection[Task]) -> Steps[None]:
        """Give `task` the longest state that the caches have, or that another task will compute."""
        fresh = not task.sequences
        keys = task.keys if fresh else task.sequences[0].keys(task.length)
        keys = keys[: task.reusable]
        state = yield from self._recall(task, keys, running)
        while leader := self._leader(task, keys, state.length, running):
            first, shared = leader[0].sequences[0], leader[1]
            leader[0].marks.add(shared)
            self.advance(leader[0], first)  # It may be there already.
            yield from _until(partial(self._has_shared, *leader, running))
            state = max(state, self._find(task, keys), key=lambda each: each.length)
            if state.length < shared and leader[0] in running and leader[0].ready:
                break  # The cache had no room for it.
        media = task.job.media
        while media and (earlier := media.resume_point(state.length)) < state.length:
            state = self._find(task, keys[:earlier])
        task.start(self._mark(task, keys, state, running))
        if fresh and task.job.priority is Priority.NORMAL:
            self.hits += task.cached_tokens > 0
            self.misses += task.cached_tokens == 0
            self.cached_tokens += task.cached_tokens

    def advance(self, task: Task, sequence: Sequence) -> None:
        """Offer the caches what `sequence` has computed, when that is due."""
        since, length = sequence.published, sequence.computed
        marks = [mark for mark in task.marks if since < mark <= length]
        if marks or length - since >= SPAN:
            self._publish(task, sequence, marks)

    def retire(self, task: Task, sequence: Sequence) -> None:
        """Leave to the caches the state of a sequence that has ended, or that makes way."""
        length = sequence.computed
        if length > task.cached_tokens or (length and task.job.priority is not Priority.IDLE):
            marks = [mark for mark in task.marks if sequence.published < mark < length]
            self._publish(task, sequence, [*marks, length])
        sequence.release()

    def export(self, task: Task, sequence: Sequence) -> None:
        assert task.job.export
        state = sequence.state
        if state.recurrent:
            task.snapshots[state.length] = state.recurrent.snapshot()
        task.job.export.deliver(self._pinned(task.keys, state, task.snapshots))
        task.snapshots = {}

    def _find(self, task: Task, keys: Keys) -> State:
        return self.tree.find(keys, whole=task.job.export is not None)

    def _recall(self, task: Task, keys: Keys, running: Collection[Task]) -> Steps[State]:
        if not (self.disk or task.job.source):
            return self._find(task, keys)
        # Requests that arrive together read their common prefix once.
        yield from _until(
            lambda: (
                not any(
                    other.reading and common_length(other.keys, keys) >= SPAN for other in running
                )
            )
        )
        state, task.reading = self._find(task, keys), True
        restore = Restore(
            keys,
            self._identity,
            self._readers,
            self._budget.make_room,
            partial(self._keep, keys),
            partial(self._compute, task),
            whole=task.job.export is not None,
        )
        try:
            if self.disk and state.length < len(keys):
                state = yield from restore.extend(state, self.disk)
            if task.job.source:
                state = yield from restore.extend(state, task.job.source)
        finally:
            task.reading = False
        # Other tasks have gone on meanwhile.
        return max(state, self._find(task, keys), key=lambda each: each.length)

    def _keep(self, keys: Keys, state: State, resumes: bool) -> None:
        saved = state.recurrent.snapshot() if state.recurrent else {}
        self.tree.store(keys[: state.length], state, {state.length: saved} if resumes else {})

    def _compute(self, task: Task, state: State, stop: int) -> Iterator[None]:
        tokens, media = (
            task.sequences[0].tokens if task.sequences else task.job.prompt,
            task.job.media,
        )
        while (start := state.length) < stop:
            end = min(stop, start + self._budget.chunk(self._runner.ops.shared_chunk, start))
            end = media.chunk_end(start, end) if media else end
            self._budget.make_room(state.needs(end - start), force=True)
            self._runner.forward([Feed(state, tokens[start:end], 0, media)])
            yield

    def _publish(self, task: Task, sequence: Sequence, marks: list[int]) -> None:
        state, keys = sequence.state, sequence.keys(sequence.computed)
        resumes: dict[int, Snapshot] = {mark: {} for mark in marks}
        if state.recurrent:
            wanted = state.length in marks and (self.tree.enabled or self.disk or task.job.export)
            resumes = {state.length: state.recurrent.snapshot()} if wanted else {}
        if not (task.job.media and task.job.media.sealed):
            self.tree.store(keys, state, resumes)
            if self.disk:
                self.disk.store(self._pinned(keys, state, resumes))
        sequence.published = len(keys)
        if task.job.export:
            task.snapshots |= resumes
        else:
            state.slide(len(keys))

    def _pinned(self, keys: Keys, state: State, snapshots: dict[int, Snapshot]) -> Pinned:
        return Pinned(keys, state, snapshots, self._identity, self._inbox.call)

    def _leader(
        self, task: Task, keys: Keys, have: int, running: Iterable[Task]
    ) -> tuple[Task, int] | None:
        """A task that shares more of the prompt than the caches have, and how much that is."""
        leader, shared = None, have + WORTH_WAITING - 1
        for other in running if self.tree.enabled else ():
            if not other.ready or other.job.priority < task.job.priority:
                continue
            sequence = other.sequences[0]
            known = max(len(other.keys) - 1, sequence.computed)
            length = common_length(sequence.keys(known), keys)
            reachable = self._runner.resumes_anywhere or length >= sequence.state.length
            if length > max(shared, sequence.published) and reachable:
                leader, shared = other, length
        return (leader, shared) if leader else None

    @staticmethod
    def _has_shared(leader: Task, position: int, running: Collection[Task]) -> bool:
        return not (leader in running and leader.ready) or leader.sequences[0].published >= position

    def _mark(self, task: Task, keys: Keys, state: State, running: Iterable[Task]) -> State:
        """Choose where later prompts will be able to go on. Returns the state to start from."""
        if self._runner.resumes_anywhere and not self._slides:
            return state
        export = task.job.export
        listed = _capped(at for at in (export.resume_at if export else ()) if 0 < at <= len(keys))
        last = task.branch_point
        task.marks |= {*_capped(task.job.marks), *listed, min(self.tree.match(keys), last), last}
        # Those that have yet to start will want to go on from where they part from this prompt.
        parts = (common_length(other.keys[:-1], keys) for other in running if not other.ready)
        task.marks.update(at for at in parts if state.length + WORTH_WAITING <= at < last)
        if export and state.recurrent:
            # A base file passes its own snapshots on. Without one, each is found or computed.
            held = self.tree.snapshots(keys[: state.length])
            missing = [at for at in listed if at < state.length and at not in held]
            if missing and not task.job.source:
                state = self._find(task, keys[: min(missing)])
            task.snapshots = {at: held[at] for at in held.keys() & {*task.marks, *_capped(held)}}
        return state
