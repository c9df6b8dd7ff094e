"""Decides which tasks run, and which of their tokens go into the next step. No tensors here."""

from collections import deque
from collections.abc import Callable

from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.task import Task
from mlx_driver.utils.errors import DriverError

MAX_SEQUENCES = 64
RESERVED_REPLY = 1024  # Most replies are far shorter than max_tokens; reserve memory for this many.


class Scheduler:
    """Tasks start in order of arrival, as memory allows."""

    def __init__(
        self, memory: int, state_bytes: Callable[[int], int], chunk: int, shared_chunk: int
    ) -> None:
        self.waiting: deque[Task] = deque()
        self.running: dict[Task, int] = {}  # With the bytes reserved for each.
        self._memory = memory
        self._state_bytes = state_bytes
        self._chunk = chunk
        self._shared_chunk = shared_chunk

    @property
    def reserved(self) -> int:
        return sum(self.running.values())

    def check(self, task: Task) -> None:
        """Refuse a task that could never fit."""
        needed = task.width * self._state_bytes(len(task.keys))
        if needed > self._memory:
            raise DriverError(
                f"the request needs {needed >> 20} MiB of model state, and the memory left after"
                f" the weights is {self._memory >> 20} MiB",
                "limit_exceeded",
            )

    def admit(self) -> bool:
        """Move tasks that now fit from waiting to running. Returns whether any did."""
        admitted = False
        while self.waiting:
            task = self.waiting[0]
            reply = min(task.job.options.max_tokens or 0, RESERVED_REPLY)
            needed = task.width * self._state_bytes(len(task.keys) + reply)
            full = sum(other.width for other in self.running) + task.width > MAX_SEQUENCES
            if self.running and (full or self.reserved + needed > self._memory):
                break
            self.running[self.waiting.popleft()] = needed
            admitted = True
        return admitted

    def remove(self, task: Task) -> None:
        if self.running.pop(task, None) is None and task in self.waiting:
            self.waiting.remove(task)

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
        if task.job.media:
            stop = task.job.media.chunk_end(start, stop)
        chooses = stop == len(sequence.tokens) and not task.job.target
        return Row(sequence, stop - start, chooses=chooses, reads_prompt=start < len(task.keys))
