"""The one thread that writes cache files, so that no reply waits for the disk."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mlx_driver.utils.log import note

# The backlog keeps arrays alive. It is full at this many tasks or bytes, but a few tasks fit
# whatever their size.
MAX_TASKS = 256
MAX_BYTES = 2 << 30
MIN_TASKS = 4


class _Task(NamedTuple):
    run: Callable[[], None]
    nbytes: int


class Writer:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._required: deque[_Task] = deque()
        self._optional: deque[_Task] = deque()
        self._busy = False
        self._thread: threading.Thread | None = None

    def submit(self, run: Callable[[], None], nbytes: int = 0, *, optional: bool = False) -> None:
        """Queue `run`, which holds `nbytes` of arrays. Optional tasks run after all others.

        A full backlog drops its oldest optional tasks, which later ones mostly cover. When it has
        none, a required task waits for room; an optional one never does.
        """
        with self._changed:
            while self._full(nbytes):
                if self._optional:
                    self._optional.popleft()
                elif optional:
                    return
                else:
                    self._changed.wait()
            (self._optional if optional else self._required).append(_Task(run, nbytes))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="cache-writer", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def close(self) -> None:
        """Wait for every queued write. The writer can be used again afterwards."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._busy or self._required or self._optional))

    def _full(self, nbytes: int) -> bool:
        tasks = (*self._required, *self._optional)
        held = nbytes + sum(task.nbytes for task in tasks)
        return len(tasks) >= MAX_TASKS or (len(tasks) >= MIN_TASKS and held > MAX_BYTES)

    def _next(self) -> Callable[[], None]:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._required or self._optional)
            self._busy = True
            self._changed.notify_all()
            return (self._required or self._optional).popleft().run

    def _work(self) -> None:
        while True:
            try:
                self._next()()
            except Exception as error:
                note(f"a cache write failed: {error!r}")
