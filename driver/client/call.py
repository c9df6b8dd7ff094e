"""One request in flight: the mailbox between the thread that reads the pipe and the caller.

Frames wait here for a slow caller. Pausing the shared pipe instead would stall every other call,
and deadlock a loop that makes one. What waits is at most one reply.
"""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

from mlx_driver.client.errors import DriverError

Frame = dict[str, Any]
ENDINGS = ("done", "error")
# The least time between two wakings of one reader for text: a frame of video. Waking it for
# each token of a fast model takes processor time from the model. The first text and the ending
# never wait.
PACE = 1 / 30


class _Wait(NamedTuple):
    """Until there are more than `seen` frames, the call ends, or `seconds` have passed."""

    seen: float
    wants_text: bool
    seconds: float


def _resolve(future: Any) -> None:
    if not future.done():
        future.set_result(None)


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
        self._deadline = inf if timeout is None else time.monotonic() + timeout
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
            for wake, wants_text in self._waiters.copy().items():
                if urgent or wants_text:
                    self._waiters.pop(wake, None)
                    with suppress(RuntimeError):  # The reader's event loop has closed.
                        wake()

    def fail(self, error: DriverError) -> None:
        self.put([{"type": "error", "error": str(error), "code": error.code}])

    def read(self, wants_text: bool) -> Iterator[list[Frame]]:
        """All the frames, from the first, in the groups in which they have arrived."""
        for step in self._steps(wants_text):
            if isinstance(step, list):
                yield step
                continue
            gate = threading.Lock()
            gate.acquire()
            with self._waiting(step, gate.release) as must_wait:
                if must_wait:
                    gate.acquire(timeout=min(step.seconds, threading.TIMEOUT_MAX))

    async def read_async(self, wants_text: bool) -> AsyncIterator[list[Frame]]:
        import asyncio  # Programs that use threads would pay for it at start-up.

        loop = asyncio.get_running_loop()
        for step in self._steps(wants_text):
            if isinstance(step, list):
                yield step
                continue
            resolve = partial(_resolve, woken := loop.create_future())
            with self._waiting(step, partial(loop.call_soon_threadsafe, resolve)) as must_wait:
                if must_wait:
                    timer = step.seconds < inf and loop.call_later(step.seconds, resolve)
                    try:
                        await woken
                    finally:
                        if timer:
                            timer.cancel()

    def _steps(self, wants_text: bool) -> Iterator[list[Frame] | _Wait]:
        """A reader's logic, apart from how it waits."""
        seen, next_at = 0, 0.0
        while not (self.ended and seen == len(self.frames)):
            now = time.monotonic()
            if now >= self._deadline and not self.ended:
                self.cancel()  # Nothing waits for the driver's answer, since it may be stuck.
                self.fail(DriverError(f"{self.method} took more than {self._timeout} s", "timeout"))
            elif now < next_at and not self.ended:
                yield _Wait(inf, False, next_at - now)
                next_at = 0.0
            elif frames := self.frames[seen:]:
                seen += len(frames)
                if wants_text and frames[-1]["type"] != "progress":
                    next_at = now + PACE
                yield frames
            else:
                yield _Wait(seen, wants_text, self._deadline - now)

    @contextmanager
    def _waiting(self, wait: _Wait, wake: Callable[[], object]) -> Iterator[bool]:
        try:
            with self._lock:
                self._waiters[wake] = wait.wants_text
                must_wait = not self.ended and len(self.frames) <= wait.seen
            yield must_wait
        finally:
            self._waiters.pop(wake, None)  # Without the lock, since a finalizer may get here.
