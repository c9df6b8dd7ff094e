"""Serves the protocol on stdio, from the first byte to the exit status."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable

from mlx_driver.handlers.session import Session
from mlx_driver.stdio.dispatch import Dispatcher, unstarted
from mlx_driver.stdio.framing import Framer
from mlx_driver.stdio.outbox import Outbox
from mlx_driver.stdio.streams import Stdio
from mlx_driver.utils import log
from mlx_driver.utils.protocol.events import Error, error_event
from mlx_driver.utils.settings import Settings

TICK = 0.05  # How often the main thread looks for a signal or a closed stdout, in seconds.
GRACE = 4.0  # How long an interrupted driver waits for its step and its cache writes.
FLUSH = 0.5  # How long it then waits for the host to read the last replies.
_STOPPED = Error("the driver was stopped by a signal", "io_error")
HINT = (
    "type a request on one line, and Ctrl-D to leave. For example: "
    '{"method":"chat","messages":[{"role":"user","content":"Hello"}]}'
)


def _spawn(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


class Server:
    """Threads read, write and run the model. The main thread only decides when to leave."""

    def __init__(self, settings: Settings) -> None:
        self._stdio = Stdio()
        self._outbox = Outbox()
        self._session = Session(settings)
        self._signal = 0
        self._leaving = False

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: setattr(self, "_signal", received))
        if self._stdio.typed:
            log.note(HINT)
        writer = _spawn(self._write)
        _spawn(self._read)
        model = self._session.start()
        while model.is_alive() and writer.is_alive():
            if self._signal or self._session.failure or self._stdio.output_closed():
                break
            model.join(TICK)

        deadline = time.monotonic() + GRACE
        if model.is_alive():
            self._leaving = True
            for channel in self._outbox.channels():
                # A plain cache_prefill has no way to say that it was cancelled, so it goes on.
                goes_on = self._signal and not (channel.streams or channel.tagged)
                channel.cancelled |= not (self._session.failure or goes_on)
            self._session.close()
            if self._session.loaded:
                model.join(GRACE)
        if failure := self._session.failure:
            log.note(str(failure))
            time.sleep(TICK)  # Lets the reader take in what the host has already sent.
            for channel in self._outbox.channels():
                channel.send(error_event(failure))
        elif self._signal:
            for channel in self._outbox.channels():  # Those that the engine never came to.
                channel.send(unstarted() if channel.streams else _STOPPED)
        deadline = max(deadline, time.monotonic() + FLUSH)
        while self._outbox.unsent() and writer.is_alive() and not self._stdio.output_closed():
            if self._signal and time.monotonic() > deadline:
                break
            time.sleep(0.001)
        return 1 if failure else self._signal and 128 + self._signal

    def _read(self) -> None:
        dispatcher, framer = Dispatcher(self._session, self._outbox), Framer()
        while (data := self._stdio.read()) and not self._leaving:
            with self._session.inbox.expecting():  # What was sent together may start together.
                for frame in framer.feed(data):
                    dispatcher.accept(frame)
        for frame in framer.close():
            dispatcher.accept(frame)
        self._outbox.wait(lambda: not self._outbox.open_requests)
        self._session.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The host has gone.
            self._outbox.pump(self._stdio.write)
