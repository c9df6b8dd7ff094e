"""Orders replies for stdout, and tells their producers when the host has fallen behind."""

import threading
from collections import deque
from collections.abc import Callable

from mlx_driver.stdio import encoding
from mlx_driver.utils.protocol.events import Error, Event, Finished, Result
from mlx_driver.utils.protocol.requests import RequestId

BACKLOG = 256 << 10  # Unsent bytes at which replies pause.
FLOOD = 16 << 20  # Unsent bytes at which reading pauses too, so that refusals cannot pile up.


class Channel:
    """One request's reply."""

    def __init__(
        self, outbox: "Outbox", request_id: RequestId | None, tagged: bool, streams: bool, size: int
    ) -> None:
        self._outbox = outbox
        self.id = request_id
        self.tagged = tagged
        self.verbatim = not tagged
        self.streams = streams
        self.size = size
        self.uncounted = 0  # Prompt tokens that the host adds back.
        self.cancelled = False
        self.prepared = False  # Its handler has returned.
        self.heard = False  # An event has been sent.
        self.ended = False
        self.parked = bytearray()  # Plain bytes that wait for earlier replies.

    def send(self, event: Event) -> None:
        if self.uncounted and isinstance(event, Finished):
            event.prompt_tokens = max(event.prompt_tokens - self.uncounted, 0)
        data = encoding.tagged(self.id, event) if self.tagged else encoding.plain(event)
        self._outbox.put(self, data, last=isinstance(event, Finished | Result | Error))

    def blocked(self) -> bool:
        return self._outbox.blocks(self)


class Outbox:
    """Plain replies leave whole and in request order; tagged events go out between them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._writable = threading.Condition(self._lock)
        self._plain: deque[Channel] = deque()
        self._tagged: dict[RequestId, Channel] = {}
        self._inside_plain = False
        self._out = bytearray()
        self._held = bytearray()  # Tagged events that wait for a plain reply to end.
        self._parked = 0
        self._writing = 0
        self.open_requests = 0
        self.open_bytes = 0

    def open(
        self, request_id: RequestId | None, tagged: bool, streams: bool = False, size: int = 0
    ) -> Channel:
        channel = Channel(self, request_id, tagged, streams, size)
        with self._lock:
            if not tagged:
                self._plain.append(channel)
            elif request_id is not None:
                self._tagged[request_id] = channel
            self.open_requests += 1
            self.open_bytes += size
        return channel

    def in_flight(self, request_id: RequestId) -> bool:
        return request_id in self._tagged

    def channels(self) -> list[Channel]:
        with self._lock:
            return [*self._plain, *self._tagged.values()]

    def cancel(self, request_id: RequestId | None) -> Channel | None:
        with self._lock:
            if request_id is None:
                channel = next((plain for plain in self._plain if plain.streams), None)
            else:
                channel = self._tagged.get(request_id)
            if channel:
                channel.cancelled = True
            return channel

    def end_unprepared(self, channel: Channel, ending: Event) -> None:
        """End a reply, unless its request has reached the engine, which then ends it."""
        with self._lock:
            if not (channel.prepared or channel.heard):
                channel.send(ending)

    def put(self, channel: Channel, data: bytes, last: bool) -> None:
        with self._lock:
            if channel.ended:
                return
            channel.heard = True
            if channel.tagged:
                self._held += data
            else:
                channel.parked += data
                self._parked += len(data)
            if last:
                channel.ended = True
                self.open_requests -= 1
                self.open_bytes -= channel.size
                if channel.id is not None:
                    del self._tagged[channel.id]
                self._changed.notify_all()
            self._release()

    def _release(self) -> None:
        while True:
            if not self._inside_plain:
                self._out += self._held
                self._held.clear()
            if not (self._plain and (first := self._plain[0]).parked):
                break
            self._out += first.parked
            self._parked -= len(first.parked)
            first.parked.clear()
            self._inside_plain = not first.ended
            if first.ended:
                self._plain.popleft()
        if self._out:
            self._writable.notify()

    def blocks(self, channel: Channel) -> bool:
        with self._lock:
            unsent = len(self._out) + self._writing
            if channel.tagged:
                unsent += len(self._held)
            elif not self.is_next(channel):  # The others wait for that one, so it must go on.
                unsent += self._parked
            return unsent > BACKLOG

    def is_next(self, channel: Channel) -> bool:
        return not self._plain or self._plain[0] is channel

    def unsent(self) -> int:
        return len(self._out) + self._writing + len(self._held) + self._parked

    def wait(self, condition: Callable[[], bool]) -> None:
        """Block until `condition` holds. It is checked after each write and each ending."""
        with self._lock:
            self._changed.wait_for(condition)

    def pump(self, write: Callable[[bytes], None]) -> None:
        """Hand bytes to `write` for ever. It may block for as long as the host likes."""
        while True:
            with self._lock:
                self._writing = 0
                self._changed.notify_all()
                self._writable.wait_for(lambda: self._out)
                data = bytes(self._out)
                self._out.clear()
                self._writing = len(data)
            write(data)
