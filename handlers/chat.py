"""`chat`: render, then generate."""

from typing import Any

from msgspec.structs import replace

from mlx_driver.handlers import prompts, stream
from mlx_driver.handlers.session import Session
from mlx_driver.utils.protocol.events import Event, Finished, Reply
from mlx_driver.utils.protocol.requests import Chat


class _Shortened:
    """The reply to a conversation that may have lost messages, whose META says how many."""

    def __init__(self, reply: Reply, dropped: int) -> None:
        self._reply = reply
        self._dropped = dropped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reply, name)

    def send(self, event: Event) -> None:
        if isinstance(event, Finished):
            event = replace(event, dropped_messages=self._dropped)
        self._reply.send(event)


def handle(session: Session, request: Chat, reply: Reply) -> None:
    prompt = prompts.fit(session.language, request, for_reply=True).prompt
    if prompt.dropped is not None:
        reply = _Shortened(reply, prompt.dropped)
    stream.start(session, request, prompt, reply)
