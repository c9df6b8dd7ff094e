"""Decides which tasks run, and which of their tokens go into the next step. No tensors here."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable

from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.job import Priority
from mlx_driver.backends.engine.scoring import LOGIT_COPIES
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.prefix_cache.prefix import common_length
from mlx_driver.utils.errors import DriverError

MAX_SEQUENCES = 64
MAX_IDLE_TASKS = 16
STEP_IN_TOKENS = 24  # About how many prompt tokens take as long as one layer of a decode step.
RESERVED_REPLY = 256  # The tokens that a reply is expected to go on for. A longer one may make way.
LOGITS_SHARE = 16  # So large a part of the memory may hold the logits of tokens that are scored,
MAX_LOGITS_BYTES = 1 << 30  # up to this.

Plan = dict[Task, list[Row]]


def paused(task: Task) -> bool:
    return task.job.listener.blocked()


class Scheduler:
    """Tasks start in order of arrival, as memory allows."""

    def __init__(
        self, budget: Budget, chunk: int, shared_chunk: int, layers: int, vocab_size: int
    ) -> None:
        self.waiting: OrderedDict[Task, None] = OrderedDict()
        self.idle: OrderedDict[Task, None] = OrderedDict()  # Those that wait for a pause.
        self.running: dict[Task, int] = {}  # With the prefix that each will share with another.
        self._budget = budget
        self._chunk, self._shared_chunk = chunk, shared_chunk
        self._long_chunk = STEP_IN_TOKENS * layers
        room = min(budget.free // LOGITS_SHARE, MAX_LOGITS_BYTES)
        self._most_read = max(room // (LOGIT_COPIES * 4 * vocab_size), 1)
        self._oldest_first = False

    def add(self, task: Task) -> None:
        """Refuse a task that could never fit, and end a reply where it alone would fill memory."""
        prompt, free = len(task.keys), self._budget.total
        if (needed := self._bytes(task, prompt)) > free:
            raise DriverError(
                f"the request needs {needed >> 20} MiB of model state, and the memory left after"
                f" the weights is {max(free, 0) >> 20} MiB",
                "limit_exceeded",
            )
        lengths = range(prompt, prompt + task.max_tokens)
        task.max_tokens = bisect_right(lengths, free, key=lambda at: self._bytes(task, at))
        self.requeue(task, first=False)
        if len(self.idle) > MAX_IDLE_TASKS:
            self.idle.popitem(last=False)

    def requeue(self, task: Task, first: bool = True) -> None:
        self.remove(task)
        queue = self.idle if task.job.priority is Priority.IDLE else self.waiting
        queue[task] = None
        queue.move_to_end(task, last=not first)

    def remove(self, task: Task) -> None:
        for tasks in (self.running, self.waiting, self.idle):
            tasks.pop(task, None)
        self._budget.reserve(self.running)

    def next_in_line(self) -> Task | None:
        """A paused task keeps its place, and lets those behind it pass."""
        return next((task for task in self.waiting if not paused(task)), None)

    def admit(self, task: Task) -> bool:
        """Make the task a running one, if it fits beside what the others are expected to need."""
        budget = self._budget
        if sum(other.fanout for other in self.running) + task.fanout > MAX_SEQUENCES:
            return False
        shared = max((common_length(task.keys, other.keys) for other in self.running), default=0)
        tasks = self.running | {task: shared}
        growth = sum(self._growth(each, prefix) for each, prefix in tasks.items())
        needed = budget.held + growth + budget.outside_of(task)
        if needed > budget.limit(max(each.length for each in tasks)) and self.running:
            return False
        self.remove(task)
        self.running[task] = shared
        budget.reserve(self.running)
        return True

    def victim(self) -> Task:
        """Who makes way: a paused task, which may be waiting for another, or else the latest."""
        return max(reversed(self.running), key=lambda task: (paused(task), -task.job.priority))

    def _bytes(self, task: Task, length: int) -> int:
        return self._budget.blocks_of(task, length) + self._budget.recurrent_of(task, length)

    def _growth(self, task: Task, shared: int) -> int:
        budget = self._budget
        end = min(task.length + RESERVED_REPLY, len(task.keys) + task.max_tokens)
        if not task.ready:
            return budget.blocks_of(task, end) - budget.shared_bytes(shared)
        return budget.blocks_of(task, end) - budget.blocks_of(task, task.sequences[0].state.length)

    def plan(self, may_choose: Callable[[Sequence], bool]) -> Plan:
        """A row for every reply in progress, and one chunk of prompts.

        The shortest prompts go first, and at every other step the oldest, so that none starves.
        """
        plan: Plan = {}
        reading: list[Task] = []
        for task in [task for task in self.running if task.ready]:
            if task.sequences[0].state.length < len(task.keys):
                reading.append(task)
            elif not paused(task) and sum(map(may_choose, task.sequences)) == len(task.sequences):
                chunk = (
                    self._budget.chunk(self._chunk, task.length)
                    if task.sequences[0].unfed > 1
                    else 1
                )
                plan[task] = [self._row(task, each, chunk) for each in task.sequences]
        if not reading:
            self._oldest_first = False
            return plan
        if not self._oldest_first:
            reading.sort(key=lambda task: task.sequences[0].unfed)
        self._oldest_first ^= True
        hurried = plan or any(task.job.priority is Priority.IDLE for task in reading)
        longest = max(task.sequences[0].state.length for task in reading)
        left = chunk = self._budget.chunk(self._shared_chunk if hurried else self._chunk, longest)
        readable = self._most_read
        for task in reading:
            sequence = task.sequences[0]
            most = left if may_choose(sequence) else min(left, sequence.unfed - 1)
            row = self._row(task, sequence, most, readable) if most > 0 else None
            # An image or a text that cannot be cut may be longer than a chunk, but not beside one.
            if row and row.size and (row.size <= left or left == chunk):
                plan[task] = [row]
                left, readable = left - row.size, max(readable - row.reads, 0)
        return plan

    def _row(self, task: Task, sequence: Sequence, most: int, readable: int = 0) -> Row:
        start, end = sequence.state.length, len(sequence.tokens)
        marks = [mark for mark in task.marks if mark > start] if sequence.state.recurrent else []
        stop = min(end, start + most, *marks)
        # A pass that needs no logits skips most of the last layer. For a long chunk, that saves
        # more than giving the last token a step of its own costs.
        if stop == end and stop - start > self._long_chunk and task.max_tokens:
            stop -= 1
        return task.row(sequence, stop, readable)
