"""Takes frames from the reader and hands requests to their handlers."""

from functools import partial
from typing import Any

from mlx_driver.handlers.routes import handle
from mlx_driver.handlers.session import Session
from mlx_driver.stdio import plain
from mlx_driver.stdio.framing import Frame
from mlx_driver.stdio.outbox import FLOOD, Channel, Outbox
from mlx_driver.stdio.preparations import Pending, Preparations
from mlx_driver.utils import log
from mlx_driver.utils.cancellation import Cancelled, cancellable, stop_if_cancelled
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol import decoding
from mlx_driver.utils.protocol.events import Finished, Timings, error_event
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import CachePrefill, Chat, Generate, Ready, Request, Stats


def unstarted() -> Finished:
    """The ending of a request that was cancelled before the engine did anything for it."""
    return Finished("cancelled", 0, 0, 0, 0, 0, 0, 0, Timings(0, 0, 0))


class Dispatcher:
    """Cancels act on the reader's thread at once. Rendering and tokenizing happen on workers."""

    def __init__(self, session: Session, outbox: Outbox) -> None:
        self._session = session
        self._outbox = outbox
        self._tags_in_use = False
        # A queue per form of reply, because a plain request may wait for the ones before it. While
        # the model loads every request is slow, and none would gain by passing another.
        self._queues = [Preparations(lambda: session.loaded) for _ in range(2)]
        self._in_turn: Channel | None = None  # The latest plain request that overlaps no other.

    def accept(self, frame: Frame | DriverError) -> None:
        outbox = self._outbox
        outbox.wait(lambda: outbox.unsent() < FLOOD)
        if isinstance(frame, DriverError):
            outbox.open(None, self._tags_in_use).send(error_event(frame))
        elif not isinstance(frame.value, dict):
            self.accept(DriverError("a request must be a JSON object"))
        elif frame.value.get("method") == "cancel":
            self._cancel(frame.value)
        else:
            self._enqueue(frame.value, frame.size)

    def _cancel(self, value: dict[str, Any]) -> None:
        try:
            channel = self._outbox.cancel(decoding.request_id(value))
        except DriverError as error:
            log.note(f"ignoring a cancel: {error}")
            return
        if channel and self._queues[channel.tagged].withdraw(channel):
            channel.send(unstarted())
            self._session.inbox.expect(-1)
        elif channel and channel.streams:  # A library call that is preparing it may take seconds.
            self._outbox.end_unprepared(channel, unstarted())

    def _enqueue(self, value: dict[str, Any], size: int) -> None:
        outbox, request_id, tagged = self._outbox, None, value.get("id") is not None
        self._tags_in_use |= tagged
        try:
            found = decoding.request_id(value)
            if found is not None and outbox.in_flight(found):
                raise DriverError(f"id {found!r:.80} is already in flight")
            request_id = found
            kind = decoding.method(value)
            enforce("queued_requests", outbox.open_requests + 1, "requests in flight")
            enforce("queued_bytes", outbox.open_bytes + size, "bytes in flight")
        except DriverError as error:
            outbox.open(request_id, tagged).send(error_event(error))
            return
        channel = outbox.open(request_id, tagged, issubclass(kind, Chat | Generate), size)
        self._session.inbox.expect(1)
        if kind is Ready:  # It reports on the download, for which all other requests wait.
            self._prepare(value, channel)
        else:
            self._queues[tagged].add(self._pending(kind, value, channel))

    def _pending(self, kind: type[Request], value: Any, channel: Channel) -> Pending:
        outbox, before = self._outbox, None if channel.tagged else self._in_turn
        # Plain requests overlap, yet must see each other's effects as if run in turn.
        if in_turn := not channel.tagged and issubclass(kind, CachePrefill | Stats):
            self._in_turn = channel

        def may_start() -> bool:
            waits = (before and not before.ended) or (in_turn and not outbox.is_next(channel))
            return channel.ended or not (waits or channel.blocked())

        return Pending(
            channel, partial(outbox.wait, may_start), partial(self._prepare, value, channel)
        )

    def _prepare(self, value: Any, channel: Channel) -> None:
        try:
            with cancellable(lambda: channel.cancelled):
                stop_if_cancelled()
                request = decoding.decode(value)
                if not channel.tagged:
                    channel.uncounted = plain.uncounted(request)
                    request = plain.with_defaults(request)
                handle(self._session, request, channel)
        except Cancelled:
            channel.send(unstarted())
        except Exception as error:
            channel.send(error_event(error))
        channel.prepared = True
        self._session.inbox.expect(-1)
