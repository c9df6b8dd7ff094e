"""`ready` and `stats`."""

from mlx_driver.backends.engine.inbox import StatsQuery
from mlx_driver.handlers.session import Session
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import Ready, Stats


def ready(session: Session, request: Ready, reply: Reply) -> None:
    session.watch(reply)


def stats(session: Session, request: Stats, reply: Reply) -> None:
    session.inbox.put(StatsQuery(reply))
