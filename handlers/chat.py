"""`chat`: render, then generate."""

from mlx_driver.handlers import prompts, stream
from mlx_driver.handlers.session import Session
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import Chat


def handle(session: Session, request: Chat, reply: Reply) -> None:
    prompt = prompts.fit(session.language, request, for_reply=True).prompt
    stream.start(session, request, prompt, reply)
