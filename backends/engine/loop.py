"""The one loop. Each step proposes tokens, runs one forward pass, chooses, and commits."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from queue import Empty
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.engine.beams import BeamTask
from mlx_driver.backends.engine.job import Inbox, Job, StatsQuery
from mlx_driver.backends.engine.reuse import Reuse
from mlx_driver.backends.engine.saving import repair_job, save
from mlx_driver.backends.engine.scheduler import Scheduler
from mlx_driver.backends.engine.sequence import Row
from mlx_driver.backends.engine.speculation.drafts import Drafts
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils.protocol.events import Progress, Result, error_event
from mlx_driver.utils.protocol.results import CacheStats, QueueStats, StatsResult

if TYPE_CHECKING:
    from mlx_driver.backends.model.vision.alone import Alone

Step = dict[Task, list[Row]]
PAUSE = 0.01  # Seconds between looks at replies that wait for the host to read.
SWEEP = 0.05  # Seconds between looks for cancels in the queue, which may be thousands long.


def _rows(step: Step) -> list[Row]:
    return [row for rows in step.values() for row in rows]


class Engine:
    def __init__(
        self,
        runner: Runner,
        reuse: Reuse,
        drafts: Drafts,
        memory: Memory,
        alone: "Alone | None" = None,
    ) -> None:
        ops = runner.ops
        self._runner = runner
        self._tiers = reuse.tiers
        self._drafts = drafts
        self._memory = memory
        self._reuse = reuse
        self._alone = alone  # True while it has requests.
        self._scheduler = Scheduler(
            memory.free, runner.state_bytes, ops.prefill_chunk, ops.shared_chunk
        )
        self._ahead: Step = {}  # Launched before the last step's tokens were read.
        self._clock = self._swept = 0.0
        self._steps = 0

    def run(self, inbox: Inbox) -> None:
        """Serve `inbox` until it yields None and all work is done."""
        scheduler, is_open, stepped = self._scheduler, True, False
        while is_open or scheduler.running or scheduler.waiting or self._alone:
            idle = not (scheduler.running or scheduler.waiting or self._alone)
            with contextlib.suppress(Empty):
                item = inbox.get(block=idle or not stepped, timeout=None if idle else PAUSE)
                while True:
                    is_open &= item is not None
                    self._take(item)
                    item = inbox.get_nowait()
            self._admit()
            stepped = self._step() or not (scheduler.running or self._alone)
            if self._alone:
                stepped |= self._alone.step()

    def _take(self, item: Job | StatsQuery | None) -> None:
        if item is None:
            return
        try:
            if isinstance(item, StatsQuery):
                item.reply.send(Result(self._stats()))
            else:
                if item.target:
                    self._reuse.files.check_target(item.target.path)
                kind = BeamTask if item.options.num_beams > 1 else Task
                self._scheduler.check(task := kind(item, self._runner))
                if self._alone is None or not self._alone.takes(task):
                    self._scheduler.waiting[task] = None
        except Exception as error:
            item.reply.send(error_event(error))

    def _admit(self) -> None:
        scheduler = self._scheduler
        if (now := time.perf_counter()) > self._swept + SWEEP:
            self._swept = now
            self._end_cancelled(scheduler.waiting)
        for task in scheduler.renew():
            self._ahead.pop(task, None)
            with self._guard(task):
                self._reuse.evict(task)
        scheduler.admit()
        self._end_cancelled(scheduler.running)
        self._fit_cache()
        for task in [task for task in scheduler.running if task.evicted or not task.sequences]:
            with self._guard(task):
                if task.evicted:
                    self._reuse.restart(task)
                    continue
                self._reuse.start(task, scheduler.running)
                if task.sequences:
                    self._settle(task)

    def _end_cancelled(self, tasks: Iterable[Task]) -> None:
        for task in [task for task in tasks if task.job.reply.cancelled]:
            with self._guard(task):
                for sequence in task.sequences:
                    sequence.finish("cancelled")
                self._settle(task)

    def _fit_cache(self) -> None:
        self._tiers.memory.fit(self._memory.free - self._scheduler.reserved)

    def _step(self) -> bool:
        step, self._ahead = self._ahead, {}
        try:
            if not step:
                step = self._scheduler.plan()
                if suspect := next((task for task in step if task.suspect), None):
                    step = {suspect: step[suspect]}
                if not step:
                    return False
                self._propose(step)
                self._launch(step, [row.sequence.tokens for row in _rows(step)])
            if self._can_run_ahead(step):
                self._ahead = {
                    task: [Row(row.sequence, 1, chooses=True) for row in rows]
                    for task, rows in step.items()
                }
                self._launch(self._ahead, [row.draws for row in _rows(step)])
            if self._runner.ops.lazy:
                mx.eval([row.logits if row.draws is None else row.draws for row in _rows(step)])
        except Exception as error:
            self._recover(step, error)
            return True
        self._measure(step)
        for task, rows in step.items():
            if rows := [row for row in rows if row.sequence in task.sequences]:
                with self._guard(task):
                    self._commit(task, rows)
        return True

    def _propose(self, step: Step) -> None:
        rows = [
            row
            for task, rows in step.items()
            for row in rows
            if task.speculates and row.chooses and self._may_draft(task, row)
        ]
        self._drafts.propose(rows, len(_rows(step)))
        self._clock = time.perf_counter()

    def _may_draft(self, task: Task, row: Row) -> bool:
        """A draft must not delay a reply's first text, nor put a prompt's state at risk."""
        begun = row.sequence.generated > 0 and task.width == 1 and self._runner.resumes_anywhere
        return begun or not row.reads_prompt

    def _launch(self, step: Step, sources: list[list[int] | mx.array]) -> None:
        feeds = []
        for row, source in zip(_rows(step), sources, strict=True):
            state = row.sequence.state
            if isinstance(source, list):
                source = source[state.length : state.length + row.count] + row.draft
            if row.draft:
                row.savepoint = state.savepoint()
            outputs = len(row.draft) + 1 if row.chooses else 0
            feeds.append(Feed(state, source, outputs, row.sequence.job.media))
        logits = iter(self._runner.forward(feeds))
        for task, rows in step.items():
            for row in rows:
                own = next(logits)
                if row.chooses:
                    row.logits = own
                    task.prepare(row)
        if self._runner.ops.lazy:
            mx.async_eval([(row.logits, row.draws) for row in _rows(step)])

    def _can_run_ahead(self, step: Step) -> bool:
        """Whether the next step is just these sequences again, each fed the token it is drawing.

        Then it can be built and queued while the device is still evaluating this one.
        """
        rows = _rows(step)
        return (
            self._runner.ops.lazy
            and step.keys() == self._scheduler.running.keys()
            and not any(task.job.reply.blocked() or task.suspect for task in step)
            and all(
                row.draws is not None
                and not row.draft
                and not row.sequence.finish_reason
                and row.sequence.generated + 1 != row.sequence.job.options.max_tokens
                for row in rows
            )
            and not self._drafts.promising(rows)
        )

    def _measure(self, step: Step) -> None:
        rows, now = _rows(step), time.perf_counter()
        reading = any(row.reads_prompt for row in rows)
        if not reading:
            self._drafts.record(rows, now - self._clock)
        self._clock = now
        self._steps += 1
        self._memory.after_step(self._steps, reading)

    def _commit(self, task: Task, rows: list[Row]) -> None:
        first = rows[0].sequence
        if rows[0].reads_prompt:
            done = min(first.state.length, len(task.keys))
            task.job.reply.send(Progress("prefill", done, len(task.keys)))
            if task.width > 1 and rows[0].chooses:  # The state is about to fork.
                task.marks.add(first.state.length)
                self._reuse.advance(task, first)
        if choosing := [row for row in rows if row.chooses]:
            task.suspect = False
            task.choose(choosing)
        self._settle(task)

    def _settle(self, task: Task) -> None:
        """Share what the task has computed, and end it if it has nothing left to do."""
        if task.job.target and task.sequences and not task.sequences[0].unfed:
            sequence = task.sequences[0]
            save(task, self._reuse.whole(task, sequence), self._reuse.files)
            self._reuse.retire(task, sequence)
            self._remove(task)
            return
        ended = [sequence for sequence in task.sequences if sequence.finish_reason]
        task.sequences = [sequence for sequence in task.sequences if not sequence.finish_reason]
        task.ended += ended
        for sequence in task.sequences:
            self._reuse.advance(task, sequence)
        if not task.sequences:
            self._remove(task)
            task.job.reply.send(task.finished())
        for sequence in ended:  # After the reply, which need not wait for the copying.
            self._reuse.retire(task, sequence)
            self._drafts.finish(sequence)
        if not task.sequences and task.repair and not task.job.reply.cancelled:
            self._take(repair_job(task.job, *task.repair))

    def _remove(self, task: Task) -> None:
        self._scheduler.remove(task)
        self._fit_cache()
        self._ahead.pop(task, None)
        task.sequences, task.leader = [], None

    @contextlib.contextmanager
    def _guard(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(task, error)

    def _fail(self, task: Task, error: Exception) -> None:
        self._remove(task)
        task.job.reply.send(error_event(error))
        self._memory.recover(error, self._tiers)

    def _recover(self, step: Step, error: Exception) -> None:
        """A failed pass spoils every state in it. Each task is rebuilt and retried by itself."""
        self._ahead = {}
        self._drafts.reset()
        self._memory.recover(error, self._tiers)
        for task in [task for task in step if task.sequences]:
            if len(step) == 1:
                self._fail(task, error)
                continue
            task.suspect = True
            with self._guard(task):
                self._reuse.restart(task)

    def _stats(self) -> StatsResult:
        scheduler, reuse, tiers = self._scheduler, self._reuse, self._tiers
        active = sum(s.state.nbytes for task in scheduler.running for s in task.sequences)
        alone = len(self._alone or ())
        return StatsResult(
            self._memory.stats(active),
            CacheStats(
                tiers.memory.stats(),
                tiers.disk.stats() if tiers.disk else None,
                reuse.hits,
                reuse.misses,
                reuse.cached_tokens,
            ),
            QueueStats(
                len(scheduler.running) + bool(alone), len(scheduler.waiting) + max(alone - 1, 0)
            ),
            self._steps,
            self._runner.computed_tokens,
        )
