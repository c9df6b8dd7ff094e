"""Takes frames from the reader and hands requests to their handlers."""

import threading
from queue import SimpleQueue
from typing import Any

from mlx_driver.handlers.routes import handle
from mlx_driver.handlers.session import Session
from mlx_driver.stdio import plain
from mlx_driver.stdio.framing import Frame
from mlx_driver.stdio.outbox import FLOOD, Channel, Outbox
from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol import decoding
from mlx_driver.utils.protocol.events import error_event
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import CachePrefill, Chat, Generate, Stats


class Dispatcher:
    """Cancels act on the reader's thread at once. Rendering and tokenizing happen on workers."""

    def __init__(self, session: Session, outbox: Outbox) -> None:
        self._session = session
        self._outbox = outbox
        self._tags_in_use = False
        # A worker per form of reply, because a plain request may wait for the ones before it.
        self._queues: list[SimpleQueue[tuple[Any, Channel]]] = [SimpleQueue(), SimpleQueue()]
        for queue in self._queues:
            threading.Thread(target=self._work, args=(queue,), daemon=True).start()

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
            self._outbox.cancel(decoding.request_id(value))
        except DriverError as error:
            log.note(f"ignoring a cancel: {error}")

    def _enqueue(self, value: dict[str, Any], size: int) -> None:
        outbox, request_id, tagged = self._outbox, None, value.get("id") is not None
        self._tags_in_use |= tagged
        try:
            found = decoding.request_id(value)
            if found is not None and outbox.in_flight(found):
                raise DriverError(f"id {found!r:.80} is already in flight")
            request_id = found
            streams = issubclass(decoding.method(value), Chat | Generate)
            enforce("queued_requests", outbox.open_requests + 1, "requests in flight")
            enforce("queued_bytes", outbox.open_bytes + size, "bytes in flight")
        except DriverError as error:
            outbox.open(request_id, tagged).send(error_event(error))
        else:
            self._session.inbox.expect(1)
            self._queues[tagged].put((value, outbox.open(request_id, tagged, streams, size)))

    def _work(self, queue: SimpleQueue[tuple[Any, Channel]]) -> None:
        while True:
            self._serve(*queue.get())

    def _serve(self, value: Any, channel: Channel) -> None:
        outbox, in_turn = self._outbox, False
        outbox.wait(lambda: not channel.blocked())
        try:
            request = decoding.decode(value)
            # Plain requests overlap, yet must see each other's effects as if run in turn.
            in_turn = not channel.tagged and isinstance(request, CachePrefill | Stats)
            if in_turn:
                outbox.wait(lambda: outbox.is_next(channel))
            if not channel.tagged:
                request, channel.uncounted = plain.with_defaults(request), plain.uncounted(request)
            handle(self._session, request, channel)
        except Exception as error:
            channel.send(error_event(error))
        self._session.inbox.expect(-1)
        if in_turn:
            outbox.wait(lambda: channel.ended)
