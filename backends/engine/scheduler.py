"""Decides which tasks run, and which of their tokens go into the next step. No tensors here."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.task import Task
from mlx_driver.utils.errors import DriverError

MAX_SEQUENCES = 64
STEP_IN_TOKENS = 24  # About how many prompt tokens take as long as one decode step.
RESERVED_REPLY = 1024  # Most replies are far shorter than max_tokens; reserve memory for this many.


def _length(task: Task) -> int:
    return len(task.sequences[0].tokens if task.sequences else task.keys)


class Reservation(NamedTuple):
    length: int  # The positions that it covers.
    nbytes: int


class Scheduler:
    """Tasks start in order of arrival, as memory allows."""

    def __init__(
        self, memory: int, state_bytes: Callable[[int], int], chunk: int, shared_chunk: int
    ) -> None:
        self.waiting: OrderedDict[Task, None] = OrderedDict()
        self.running: dict[Task, Reservation] = {}
        self._memory = memory
        self._state_bytes = state_bytes
        self._chunk = chunk
        self._shared_chunk = shared_chunk

    @property
    def reserved(self) -> int:
        return sum(each.nbytes for each in self.running.values())

    def check(self, task: Task) -> None:
        """Refuse a task that could never fit, and end a reply where it alone would fill memory."""
        prompt, options = len(task.keys), task.job.options
        if (needed := self._bytes(task, prompt)) > self._memory:
            raise DriverError(
                f"the request needs {needed >> 20} MiB of model state, and the memory left after"
                f" the weights is {self._memory >> 20} MiB",
                "limit_exceeded",
            )
        if options.max_tokens and self._bytes(task, prompt + options.max_tokens) > self._memory:
            lengths = range(prompt, prompt + options.max_tokens)
            most = bisect_right(lengths, self._memory, key=lambda at: self._bytes(task, at))
            task.job.options = replace(options, max_tokens=most)

    def admit(self) -> None:
        """Move tasks that now fit from waiting to running."""
        while self.waiting:
            task = next(iter(self.waiting))
            if sum(other.width for other in self.running) + task.width > MAX_SEQUENCES:
                break
            needed = self._reservation(task)
            if self.running and self.reserved + needed.nbytes > self._memory:
                break
            del self.waiting[task]
            self.running[task] = needed

    def renew(self) -> list[Task]:
        """Reserve more for replies that have outgrown their room. Returns those that make way.

        Tagged replies go back to the queue first, then the latest plain ones. Every other reply
        may be paused until the oldest plain one ends, so that one must keep running.
        """
        for task, held in self.running.items():
            if _length(task) > held.length:
                self.running[task] = self._reservation(task)
        evicted = []
        while len(self.running) > 1 and self.reserved > self._memory:
            task = max(reversed(self.running), key=lambda task: task.job.reply.tagged)
            del self.running[task]
            self.waiting[task] = None
            self.waiting.move_to_end(task, last=False)
            evicted.append(task)
        return evicted

    def remove(self, task: Task) -> None:
        self.running.pop(task, None)
        self.waiting.pop(task, None)

    def _bytes(self, task: Task, length: int) -> int:
        return task.width * self._state_bytes(length)

    def _reservation(self, task: Task) -> Reservation:
        end = len(task.keys) + (task.job.options.max_tokens or 0)
        length = min(_length(task) + RESERVED_REPLY, end)
        return Reservation(length, self._bytes(task, length))

    def plan(self) -> dict[Task, list[Row]]:
        """A row for every reply in progress, and one chunk of prompts, the shortest first."""
        plan: dict[Task, list[Row]] = {}
        reading: list[Task] = []
        for task in self.running:
            if not task.sequences:
                continue
            if task.sequences[0].state.length < len(task.keys):
                reading.append(task)
            elif not task.job.reply.blocked():
                plan[task] = [self._row(task, sequence, self._chunk) for sequence in task.sequences]
        budget = self._shared_chunk if plan else self._chunk
        for task in sorted(reading, key=lambda task: task.sequences[0].unfed):
            if budget > 0:
                plan[task] = [row := self._row(task, task.sequences[0], budget)]
                budget -= row.count
        return plan

    def _row(self, task: Task, sequence: Sequence, budget: int) -> Row:
        start = sequence.state.length
        ends = [mark for mark in task.marks if mark > start]
        stop = min(len(sequence.tokens), start + budget, *ends)
        # A pass that needs no logits skips most of the last layer. For a long chunk, that saves
        # more than giving the last token a step of its own costs.
        if stop == len(sequence.tokens) and stop - start > STEP_IN_TOKENS * sequence.state.layers:
            stop -= 1
        if task.job.media:
            stop = task.job.media.chunk_end(start, stop)
        chooses = stop == len(sequence.tokens) and not task.job.target
        return Row(sequence, stop - start, chooses=chooses, reads_prompt=start < len(task.keys))
