"""A driver in a subprocess, spoken to over pipes."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Finished, Logprob

Request = dict[str, Any]
Event = dict[str, Any]
SILENCE = 600  # Seconds without an event, after which a loaded driver counts as hung.


class Reply(msgspec.Struct):
    text: str  # With any reasoning.
    done: Finished

    @property
    def logprobs(self) -> list[Logprob]:
        return self.done.logprobs or []

    @property
    def tokens(self) -> list[int]:
        return [entry.id for entry in self.logprobs]


def _reply(events: list[Event]) -> Reply:
    done = events[-1]
    if any(entry["logprob"] is None for entry in done.get("logprobs", ())):
        raise DriverError("the model's scores are not finite numbers", "internal")
    try:
        return Reply("".join(e.get("text", "") for e in events), msgspec.convert(done, Finished))
    except msgspec.ValidationError as error:
        raise DriverError(f"a malformed reply: {error}", "internal") from None


class Client:
    """Each method raises the driver's refusal as a DriverError."""

    def __init__(self, flags: list[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlx_driver", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"MLX_NO_STATS": "1"},
        )
        self._frames: SimpleQueue[bytes | None] = SimpleQueue()
        self._ids = itertools.count()
        self._patience: float | None = None  # A download may take any time.
        threading.Thread(target=self._read, daemon=True).start()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def result(self, method: str, **fields: Any) -> Any:
        (events,) = self._exchange([{"method": method, **fields}])
        if method == "ready":
            self._patience = SILENCE
        return events[-1]["result"]

    def reply(self, request: Request) -> Reply:
        return self.replies([request])[0]

    def replies(self, requests: list[Request]) -> list[Reply]:
        """The requests are sent in one write."""
        return [_reply(events) for events in self._exchange(requests)]

    def _exchange(self, requests: list[Request]) -> list[list[Event]]:
        numbered = [request | {"id": next(self._ids)} for request in requests]
        events: dict[int, list[Event]] = {request["id"]: [] for request in numbered}
        assert self._process.stdin
        with contextlib.suppress(OSError):  # Its output will say why it has gone.
            self._process.stdin.write("".join(f"{json.dumps(r)}\n" for r in numbered).encode())
            self._process.stdin.flush()
        unfinished = set(events)
        while unfinished:
            event = self._event()
            if event["id"] not in unfinished:
                raise DriverError(f"an event for no open request: {event!r:.200}", "internal")
            events[event["id"]].append(event)
            if event["type"] in ("done", "error"):
                unfinished.remove(event["id"])
        for *_, last in events.values():
            if last["type"] == "error":
                raise DriverError(last["error"], last["code"])
        return list(events.values())

    def _event(self) -> Event:
        try:
            frame = self._frames.get(timeout=self._patience)
        except Empty:
            self.close()
            raise DriverError(f"the driver was silent for {SILENCE} s", "internal") from None
        if frame is None:
            self._frames.put(None)
            raise DriverError(f"the driver ended with status {self._process.wait()}", "internal")
        event: Event = json.loads(frame)
        return event

    def _read(self) -> None:
        assert self._process.stdout
        partial = b""
        while data := os.read(self._process.stdout.fileno(), 1 << 16):
            *frames, partial = (partial + data).split(b"\0")
            for frame in frames:
                self._frames.put(frame)
        self._frames.put(None)
