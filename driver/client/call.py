"""One request in flight: the mailbox between the thread that reads the pipe and the caller.

Frames wait here for a slow caller. Pausing the shared pipe instead would stall every other call,
and deadlock a loop that makes one. What waits is at most one reply.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mlx_driver.client.errors import DriverError

Frame = dict[str, Any]
ENDINGS = ("done", "error")


class Call:
    """`frames` only grows, and its last is one of the ENDINGS. Each reader keeps its own place."""

    def __init__(self, request: bytes, method: str, timeout: float | None = None) -> None:
        self.request = request  # JSON, without an id.
        self.method = method
        self.frames: list[Frame] = []
        self.ended = False
        self.cancelled = False
        self.on_cancel: Callable[[], None] | None = None
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._lock = threading.Lock()
        self._waiters: dict[Callable[[], object], bool] = {}

    def cancel(self) -> None:
        """Ask the driver to stop. The call still gets its ending, with its usage."""
        if not (self.cancelled or self.ended):
            self.cancelled = True
            if self.on_cancel:
                self.on_cancel()

    def put(self, frames: list[Frame]) -> None:
        with self._lock:
            if self.ended:
                return
            self.frames += frames
            self.ended = frames[-1]["type"] in ENDINGS
            # A reader that only waits for the end is not woken for each token.
            urgent = self.ended or frames[0]["type"] == "progress"
            for wake, wants_text in list(self._waiters.items()):
                if urgent or wants_text:
                    del self._waiters[wake]
                    wake()

    def fail(self, error: DriverError) -> None:
        self.put([{"type": "error", "error": str(error), "code": error.code}])

    def after(self, seen: int, wants_text: bool) -> list[Frame]:
        """Wait for the frames past the first `seen`. There are none once the ending was seen."""
        gate = threading.Lock()
        gate.acquire()
        if self._enlist(seen, gate.release, wants_text):
            left = self._time_left()
            if not gate.acquire(timeout=-1 if left is None else left):
                self._expire()
        return self.frames[seen:]

    async def after_async(self, seen: int, wants_text: bool) -> list[Frame]:
        import asyncio  # Programs that use threads would pay for it at start-up.

        loop = asyncio.get_running_loop()
        arrived = loop.create_future()

        def resolve() -> None:
            if not arrived.done():
                arrived.set_result(None)

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(resolve)

        if self._enlist(seen, wake, wants_text):
            left = self._time_left()
            timer = None if left is None else loop.call_later(left, self._expire)
            try:
                await arrived
            finally:
                if timer:
                    timer.cancel()
        return self.frames[seen:]

    def _enlist(self, seen: int, wake: Callable[[], object], wants_text: bool) -> bool:
        if self._time_left() == 0:  # A reader that never has to wait is held to it too.
            self._expire()
        with self._lock:
            if self.ended or len(self.frames) > seen:
                return False
            self._waiters[wake] = wants_text
            return True

    def _time_left(self) -> float | None:
        if self._deadline is None:
            return None
        return min(max(self._deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)

    def _expire(self) -> None:
        """This does not wait for the driver, which may be stuck."""
        self.cancel()
        self.fail(DriverError(f"{self.method} took more than {self._timeout} s", "timeout"))
