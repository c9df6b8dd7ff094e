"""How other threads reach the engine's. Nothing here needs MLX."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from mlx_driver.backends.engine.job import Job, Listener


class StatsQuery(NamedTuple):
    listener: Listener


class Call(NamedTuple):
    function: Callable[[], Any]
    result: Future[Any]


Item = Job | StatsQuery | Call


class Inbox:
    def __init__(self) -> None:
        self.closed = False  # The engine then finishes what it has, and returns.
        self.expected = 0  # Jobs that are being prepared.
        self.idle_since: float | None = None  # The engine sets this.
        self._items: SimpleQueue[Item | None] = SimpleQueue()
        self._counting = threading.Lock()

    def put(self, item: Item) -> None:
        self._items.put(item)

    def wake(self, *_: object) -> None:
        """Something that the engine may be waiting for has happened."""
        self._items.put(None)

    def close(self) -> None:
        self.closed = True
        self.wake()

    def call(self, function: Callable[[], Any]) -> Any:
        """Run `function` on the engine's thread, between steps."""
        self.put(call := Call(function, Future()))
        return call.result.result()

    def quiet_for(self) -> float:
        """Seconds for which the engine has had nothing to do, and nothing is on its way."""
        since = self.idle_since
        return 0.0 if since is None or self.expected else time.monotonic() - since

    def expect(self, count: int) -> None:
        with self._counting:
            self.expected += count
        if not self.expected:
            self.wake()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        self.expect(1)
        try:
            yield
        finally:
            self.expect(-1)

    def take(self, timeout: float | None) -> list[Item]:
        """All that is waiting, after waiting so long for the first of it."""
        items = []
        with suppress(Empty):
            items.append(self._items.get(timeout != 0, timeout))
            items += [self._items.get() for _ in range(self._items.qsize())]
        return [item for item in items if item is not None]
