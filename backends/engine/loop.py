"""The one loop. Each step proposes tokens, runs one forward pass, chooses, and commits."""

import contextlib
import time
from collections.abc import Iterator

import mlx.core as mx

from mlx_driver.backends.device.memory import Memory, is_device_failure, is_out_of_memory
from mlx_driver.backends.engine.beams import BeamTask
from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.copy_watch import CopyWatch
from mlx_driver.backends.engine.encoding import EncodingTask
from mlx_driver.backends.engine.inbox import Call, Inbox, Item, StatsQuery
from mlx_driver.backends.engine.job import Job, Priority
from mlx_driver.backends.engine.masks import Masks
from mlx_driver.backends.engine.reuse import ANOTHER_TASK, Reuse
from mlx_driver.backends.engine.sampling import Sampler
from mlx_driver.backends.engine.scheduler import Scheduler, paused
from mlx_driver.backends.engine.sequence import Row
from mlx_driver.backends.engine.speculation.drafts import Drafts
from mlx_driver.backends.engine.stats import stats
from mlx_driver.backends.engine.step import Step
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import SPAN
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.protocol.events import Progress, Result, error_event

PAUSE = 0.01  # Seconds between looks at replies that are paused.
SWEEP = 0.05  # Seconds between looks at the queue, which may be thousands long.
GATHERING = 0.05  # How long a prompt may wait for others that were sent with it.
REST = 30.0  # Seconds without work after which spare memory is given back.
WORTH_A_PAUSE = 16  # Fewer tokens than these cost the next turn less than they might delay it.
RETRIES = 3  # Of a task that runs out of memory by itself.


class Engine:
    def __init__(
        self,
        runner: Runner,
        reuse: Reuse,
        drafts: Drafts,
        budget: Budget,
        memory: Memory,
        inbox: Inbox,
        writer: Writer,
    ) -> None:
        ops = runner.ops
        self._runner, self._reuse, self._drafts = runner, reuse, drafts
        self._budget, self._memory = budget, memory
        self._inbox, self._writer = inbox, writer
        self._scheduler = Scheduler(
            budget, ops.prefill_chunk, ops.shared_chunk, runner.layers, runner.vocab_size
        )
        self._sampler = Sampler(ops)
        self._watch = CopyWatch(runner)
        self._masks = Masks(inbox.wake)
        self._queued: Step | None = None  # Launched before the last step's tokens were read.
        self._swept = self._clock = 0.0
        self._changed = False  # Since the queue was last looked at.
        self._steps = 0

    def run(self) -> None:
        """Serve the inbox until it is closed, all work is done and all files are written."""
        scheduler, inbox, wait, worked = self._scheduler, self._inbox, 0.0, 0.0
        while True:
            closed, writing = inbox.closed, self._writer.busy
            worked = worked if wait == REST else time.monotonic()
            items = inbox.take(0 if closed and not writing and wait == REST else wait)
            for item in items:
                self._take(item)
            if closed:
                self._interrupt_idle()
                scheduler.idle.clear()
                writing |= self._writer.busy
            if closed and not (items or writing or scheduler.running or scheduler.waiting):
                return
            if wait == REST and not scheduler.waiting and time.monotonic() >= worked + REST:
                self._budget.rest()
                worked = time.monotonic()
            started = self._admit()
            inbox.idle_since = None if scheduler.running else inbox.idle_since or time.monotonic()
            if self._step() or started:
                wait = 0
            else:
                wait = PAUSE if scheduler.running or scheduler.waiting or scheduler.idle else REST

    def _take(self, item: Item) -> None:
        if isinstance(item, Call):
            try:
                item.result.set_result(item.function())
            except Exception as error:
                item.result.set_exception(error)
            return
        self._changed = True
        try:
            if isinstance(item, StatsQuery):
                self._budget.trim()
                parts = self._runner, self._reuse, self._budget, self._memory, self._scheduler
                item.listener.send(Result(stats(*parts, self._steps)))
            else:
                self._scheduler.add(self._task_for(item))
        except Exception as error:
            item.listener.send(error_event(error))

    def _task_for(self, job: Job) -> Task:
        if job.texts:
            return EncodingTask(job, self._runner.footprint, self._budget.free)
        return (BeamTask if job.generation.beams > 1 else Task)(job, self._runner.ops.xp)

    def _admit(self) -> bool:
        """Start what can start. Returns whether a task is finding its state, and can go on."""
        scheduler = self._scheduler
        if (now := time.perf_counter()) > self._swept + SWEEP:
            self._swept, self._changed = now, True
            self._end_cancelled(list(scheduler.waiting))
        if self._changed and not self._gathering(now):
            self._changed = False
            self._fill()
        self._end_cancelled(list(scheduler.running))
        went_on = False
        for task in [task for task in scheduler.running if task.starting]:
            if task.starting and (task.awaited is None or task.awaited.done()):
                with self._guard(task):
                    went_on |= self._resume(task)
        return went_on

    def _gathering(self, now: float) -> bool:
        """Recurrent state is shared only where a prefill stops, so prompts start together."""
        first = next(iter(self._scheduler.waiting), None)
        soon = first is not None and now < first.job.submitted + GATHERING
        return soon and self._inbox.expected > 0 and not self._runner.resumes_anywhere

    def _fill(self) -> None:
        scheduler = self._scheduler
        if scheduler.waiting:
            self._interrupt_idle()
        while first := scheduler.next_in_line():
            if scheduler.admit(first):
                first.starting = self._reuse.start(first, scheduler.running)
            elif paused(victim := scheduler.victim()):
                self._preempt(victim)
            else:
                return
        if scheduler.idle and not (scheduler.running or scheduler.waiting or self._inbox.expected):
            task = scheduler.idle.popitem()[0]
            # Computing again what has been evicted would push out something more recent.
            if self._reuse.tree.match(task.keys) + SPAN >= task.job.builds_on:
                scheduler.admit(task)
                task.starting = self._reuse.start(task, scheduler.running)

    def _interrupt_idle(self) -> None:
        for task in list(self._scheduler.running):
            if task.job.priority is Priority.IDLE:
                self._preempt(task)

    def _resume(self, task: Task) -> bool:
        assert task.starting
        try:
            task.awaited = next(task.starting)
        except StopIteration:
            task.starting = task.awaited = None
            self._settle(task)
            return True
        if task.awaited and task.awaited is not ANOTHER_TASK:
            task.awaited.add_done_callback(self._inbox.wake)
        return task.awaited is None

    def _end_cancelled(self, tasks: list[Task]) -> None:
        for task in [task for task in tasks if task.job.listener.cancelled]:
            with self._guard(task):
                for sequence in task.sequences:
                    sequence.finish("cancelled")
                self._settle(task)

    def _step(self) -> bool:
        step, self._queued = self._queued, None
        try:
            if not (step and step.plan):
                if not (step := self._planned()):
                    return False
                step.launch(self._runner)
            step.draw(self._sampler, self._guard)
            if step.drawn and self._runner.ops.lazy:
                mx.async_eval(step.drawn.tokens, step.drawn.logits)
                self._queue_after(step)
                mx.eval(step.drawn.tokens)
        except Exception as error:
            self._recover(list(step.plan if step else self._scheduler.running), error)
            return True
        self._measure(step)
        for task, rows in step.plan.items():
            if task.ready and task in self._scheduler.running:
                with self._guard(task):
                    self._commit(step, task, rows)
        return True

    def _planned(self) -> Step | None:
        scheduler = self._scheduler
        while plan := scheduler.plan(self._masks.ready):
            if suspect := next((task for task in plan if task.failures), None):
                plan = {suspect: plan[suspect]}
            step, lone = Step(plan), len(scheduler.running) == 1
            try:
                self._drafts.propose(plan)
                fits = self._budget.make_room(step.needs(), force=lone and not self._writer.busy)
            except Exception as error:
                self._recover(list(plan), error)
                break
            if fits:
                for task in scheduler.running.keys() - plan.keys():
                    for state in (each.state for each in task.sequences if each.state.recurrent):
                        assert state.recurrent
                        state.recurrent.leave_batch()
                self._watch.settled()
                self._clock = time.perf_counter()
                return step
            if self._writer.busy:  # State that is held for a file will be free in a moment.
                break
            self._preempt(scheduler.victim())
        return None

    def _queue_after(self, step: Step) -> None:
        """If the next step is just these sequences again, queue it while this one is running."""
        running = self._scheduler.running
        if step.plan.keys() != {task for task in running if task.ready} or any(
            map(paused, running)
        ):
            return
        plan = step.following() if self._watch.allows_queuing else {}
        if not (plan and self._drafts.propose(plan)):
            return
        if self._budget.make_room((following := Step(plan, step)).needs()):
            self._queued = following
            following.launch(self._runner)
            self._watch.queued(following)

    def _measure(self, step: Step) -> None:
        rows, now = list(step.rows), time.perf_counter()
        reading = any(row.reads_prompt for row in rows)
        if not reading:
            self._drafts.record(rows, now - self._clock)
        self._clock = now
        self._steps += 1
        self._memory.after_step(self._steps, reading)

    def _commit(self, step: Step, task: Task, rows: list[Row]) -> None:
        for row in rows:
            row.sequence.computed = row.stop
        if rows[0].reads_prompt:
            done = min(rows[0].stop, len(task.keys))
            task.job.listener.send(Progress("prefill", done, len(task.keys)))
            if task.fanout > 1 and rows[0].chooses:  # The state is about to fork.
                task.marks.add(rows[0].stop)
                self._reuse.advance(task, rows[0].sequence)
        # A row that was queued ahead has nothing to choose if a grammar has forced what follows.
        if choosing := [row for row in rows if row.draws]:
            assert step.drawn
            task.choose(choosing, step.drawn)
        rejected = {row.sequence: row for row in rows if row.agreed() < len(row.draft)}
        if self._queued:
            self._queued.drop(task, lambda row: row.sequence not in rejected and _stands(row))
        for row in rows:
            sequence, valid = row.sequence, row.stop + row.agreed()
            sequence.replays = sequence in rejected
            if sequence.replays:
                sequence.state.rewind(valid, row.savepoint)
            sequence.computed = min(valid, sequence.state.length)
            self._drafts.observe(row, valid)
        self._settle(task)

    def _settle(self, task: Task) -> None:
        """Share what the task has computed, and end it if it has nothing left to do."""
        if task.ready and not task.max_tokens and self._is_prefilled(task):
            (only,) = task.sequences
            if task.job.export and not only.finish_reason:
                self._reuse.export(task, only)
            only.finish(only.finish_reason or "length")
        ended = [sequence for sequence in task.sequences if sequence.finish_reason]
        task.sequences = [sequence for sequence in task.sequences if not sequence.finish_reason]
        task.ended += ended
        if ended and self._queued:
            self._queued.drop(task, _stands)
        for sequence in task.sequences:
            self._reuse.advance(task, sequence)
        if not task.sequences:
            self._remove(task)
            task.job.listener.send(task.finished())
        for sequence in ended:  # After the reply, which need not wait for a snapshot.
            self._drafts.finish(sequence)
            self._reuse.retire(task, sequence)
        if ended:
            self._budget.trim()

    @staticmethod
    def _is_prefilled(task: Task) -> bool:
        (sequence,) = task.sequences
        unstarted = task.job.priority is Priority.IDLE and sequence.computed == task.cached_tokens
        return sequence.unfed < (WORTH_A_PAUSE if unstarted else 1)

    def _preempt(self, task: Task) -> None:
        """Leave the task's state to the caches. It goes on later, from what is left of it."""
        with self._guard(task):
            if self._queued:
                self._queued.drop(task)
            if task.ready and task.fanout == 1:
                self._reuse.retire(task, task.sequences[0])
            self._suspend(task)

    def _suspend(self, task: Task) -> None:
        for sequence in task.sequences:
            sequence.release()
        if task.fanout > 1:  # None of its text has been sent, so it can simply start again.
            task.sequences = []
        task.starting = task.awaited = None
        self._scheduler.requeue(task)
        self._changed = True

    def _remove(self, task: Task) -> None:
        self._scheduler.remove(task)
        if self._queued:
            self._queued.plan.pop(task, None)
        task.sequences, task.starting, self._changed = [], None, True

    @contextlib.contextmanager
    def _guard(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_device_failure(error):
                self._recover([task], error)
            else:
                self._fail(task, error)

    def _fail(self, task: Task, error: Exception) -> None:
        self._remove(task)
        task.job.listener.send(error_event(error))

    def _recover(self, tasks: list[Task], error: Exception) -> None:
        """A failed pass spoils every state in it. Each task is rebuilt, and retried by itself."""
        scheduler, queued, self._queued = self._scheduler, self._queued, None
        tasks = [task for task in tasks if task in scheduler.running]
        spoilt = {*tasks, *(queued.plan if queued else ())}
        self._drafts.reset()
        if is_device_failure(error) or not self._runner.is_intact():
            spoilt = set(scheduler.running)
            self._reuse.tree.clear()
            self._runner.pool.reset()
        if short := is_out_of_memory(error):
            self._budget.ran_out()
        for task in tasks:
            task.failures += 1
            task.restarts += task.fanout > 1
            if len(tasks) == 1 and not (short and max(task.failures, task.restarts) <= RETRIES):
                self._fail(task, error)
        for task in reversed([task for task in scheduler.running if task in spoilt]):
            self._suspend(task)
        self._memory.release()


def _stands(row: Row) -> bool:
    """Whether a row that was queued ahead was fed a token that its sequence goes on from."""
    return not row.sequence.finish_reason and len(row.sequence.tokens) >= row.stop
