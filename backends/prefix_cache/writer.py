"""The one thread that writes cache files, so that no reply waits for the disk."""

import threading
from collections import deque
from collections.abc import Callable

from mlx_driver.utils.log import note

# Each waiting write holds state in the pool. Past this many, the oldest optional ones go.
MAX_OPTIONAL = 256

Task = Callable[[], None]


class Writer:
    def __init__(self, on_done: Task = lambda: None) -> None:
        """`on_done` is called after each task, once the task has let go of what it held."""
        self._on_done = on_done
        self._changed = threading.Condition()
        self._required: deque[Task] = deque()
        self._optional: deque[Task] = deque(maxlen=MAX_OPTIONAL)
        self._running = False
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        with self._changed:
            return bool(self._running or self._required or self._optional)

    def submit(self, run: Task, *, optional: bool = False) -> None:
        """Queue `run`. Optional tasks run after all others, and later ones mostly cover them."""
        with self._changed:
            (self._optional if optional else self._required).append(run)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="cache-writer", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _next(self) -> Task:
        with self._changed:
            self._changed.wait_for(lambda: self._required or self._optional)
            self._running = True
            return (self._required or self._optional).popleft()

    def _work(self) -> None:
        while True:
            try:
                self._next()()
            except Exception as error:
                note(f"a cache write failed: {error!r}")
            self._running = False
            self._on_done()
