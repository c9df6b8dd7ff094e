"""`generate` and `completion`: continue the caller's own prompt."""

from mlx_driver.handlers import prompts, stream
from mlx_driver.handlers.session import Session
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import Generate


def handle(session: Session, request: Generate, reply: Reply) -> None:
    stream.start(session, request, prompts.encode(session.language, request, request.prompt), reply)
