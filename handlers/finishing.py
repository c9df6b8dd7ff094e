"""Lets a handler act when the engine has finished a job, before the host hears of it."""

from collections.abc import Callable

from mlx_driver.backends.engine.job import Listener
from mlx_driver.utils.protocol.events import Error, Event, Finished


class OnFinish:
    """A reply whose `Finished` event goes to `finish`, which must end the reply."""

    def __init__(self, reply: Listener, finish: Callable[[Finished], None]) -> None:
        self._reply = reply
        self._finish = finish
        self.blocked = reply.blocked

    @property
    def cancelled(self) -> bool:
        return self._reply.cancelled

    def send(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._finish(event)
        else:
            self._reply.send(event)


class Unasked:
    """The reply to a job that no host waits for."""

    cancelled = False

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def send(self, event: Event) -> None:
        if isinstance(event, Error):
            self._report(event.error)

    def blocked(self) -> bool:
        return False
