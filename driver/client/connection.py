"""One driver process, and the calls that wait on it."""

import itertools
import os
import subprocess
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import IO

import msgspec

from mlx_driver.client.call import ENDINGS, Call, Frame
from mlx_driver.client.errors import DriverError, closed_error

STDERR_TAIL_LINES = 40
KILL_AFTER = 10.0  # Seconds that a closing driver has to finish its cache writes.
DRAIN = 1.0  # Seconds to wait for the last output of a driver that has ended.

_decode = msgspec.json.Decoder(Frame).decode


@cache
def _pipes() -> "weakref.WeakSet[IO[bytes]]":
    """The pipes to all drivers. A forked child lets go of them, or it would keep those alive."""
    pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()

    def let_go() -> None:
        for pipe in pipes:
            pipe.close()

    os.register_at_fork(after_in_child=let_go)
    return pipes


def _spawn(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="mlx-driver", daemon=True)
    thread.start()
    return thread


class Connection:
    """No method but `wait` blocks, so an event loop may call them, whatever the driver does."""

    def __init__(
        self,
        command: list[str],
        cwd: str,
        env: Mapping[str, str],
        on_log: Callable[[str], object] | None,
    ) -> None:
        # The driver cannot outlive this process, because it exits when its stdout closes. In a
        # process group of its own, it survives a Ctrl-C that the host handles.
        pipe = subprocess.PIPE
        self._process = process = subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env=env, process_group=0
        )
        assert process.stdin and process.stdout and process.stderr
        _pipes().update((process.stdin, process.stdout, process.stderr))
        self.failure: DriverError | None = None
        self.failed_at = 0.0
        self._calls: dict[int, Call] = {}
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._unsent: SimpleQueue[bytes | None] = SimpleQueue()
        self._stderr: deque[str] = deque(maxlen=STDERR_TAIL_LINES)
        self._exited = threading.Event()
        _spawn(self._write, process.stdin)
        readers = _spawn(self._read, process.stdout), _spawn(self._log, process.stderr, on_log)
        _spawn(self._watch, readers)

    @property
    def pid(self) -> int | None:
        return None if self.failure else self._process.pid

    def send(self, *calls: Call) -> None:
        """The calls go out in one write, so the driver starts them together."""
        lines = []
        with self._lock:
            for call in calls:
                if self.failure:
                    call.fail(self.failure)
                    continue
                self._calls[number := next(self._ids)] = call
                lines.append((number, call))
            self._unsent.put(b"".join(b'{"id":%d,%b\n' % (n, c.request[1:]) for n, c in lines))
        for number, call in lines:
            call.request = b""
            call.on_cancel = partial(self._unsent.put, b'{"method":"cancel","id":%d}\n' % number)
            if call.cancelled:
                call.on_cancel()

    def terminate(self) -> None:
        """It takes no lock, so a finalizer may call it."""
        self._process.terminate()

    def close(self) -> None:
        self._fail(closed_error())
        self.terminate()

    def wait(self) -> None:
        """Return once a driver that was closed or has failed is gone."""
        if not self._exited.wait(KILL_AFTER):
            self._process.kill()
            self._exited.wait()

    def _write(self, pipe: IO[bytes]) -> None:
        # A write fails only if the driver is dead, which `_watch` reports with its reason.
        with pipe, suppress(OSError):
            while (data := self._unsent.get()) is not None:
                rest = memoryview(data)
                while rest:
                    rest = rest[pipe.write(rest) :]

    def _read(self, pipe: IO[bytes]) -> None:
        unfinished: list[bytes] = []
        with pipe:
            while data := pipe.read(1 << 16):
                # Only the new bytes are searched, so a long frame costs linear time.
                *frames, rest = data.split(b"\0")
                if frames:
                    frames[0] = b"".join([*unfinished, frames[0]])
                    unfinished.clear()
                    self._deliver(frames)
                unfinished.append(rest)

    def _deliver(self, frames: list[bytes]) -> None:
        arrived: dict[Call, list[Frame]] = defaultdict(list)
        for data in frames:
            try:
                frame = _decode(data)
                number = frame.pop("id")
                ends = frame["type"] in ENDINGS
                arrived[self._calls.pop(number) if ends else self._calls[number]].append(frame)
            except (ValueError, KeyError, TypeError):
                # Some call has lost an event, and there is no telling which.
                message = f"the driver sent a frame that belongs to no call: {data!r:.300}"
                self._fail(DriverError(message, "crashed"))
                self.terminate()
        for call, own in arrived.items():
            call.put(own)

    def _log(self, pipe: IO[bytes], on_log: Callable[[str], object] | None) -> None:
        # A buffered reader holds a lock while it waits, which a forked child could never take.
        rest = b""
        with pipe:
            while data := pipe.read(1 << 16) or (rest and b"\n"):
                *lines, rest = (rest + data).split(b"\n")
                for line in (each.decode(errors="replace") for each in lines):
                    self._stderr.append(line[:1000])
                    if on_log:
                        with suppress(Exception):  # The pipe has to be drained regardless.
                            on_log(line)

    def _watch(self, readers: tuple[threading.Thread, ...]) -> None:
        status = self._process.wait()
        # A process that the driver started may hold the pipes open after the driver is dead.
        for reader in readers:
            reader.join(DRAIN)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._fail(DriverError("\n".join([f"the driver {how}", *self._stderr]), "crashed"))
        self._unsent.put(None)
        self._exited.set()

    def _fail(self, failure: DriverError) -> None:
        """The first failure is the one reported."""
        with self._lock:
            if not self.failure:
                self.failed_at, self.failure = time.monotonic(), failure
            calls = list(self._calls.copy().values())
        for call in calls:
            call.fail(self.failure)
