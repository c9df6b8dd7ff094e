"""`capabilities`."""

from mlx_driver.handlers.session import Session
from mlx_driver.utils.chat.capabilities import capabilities
from mlx_driver.utils.protocol.events import Reply, Result
from mlx_driver.utils.protocol.requests import METHODS, Capabilities

PROTOCOL_VERSION = 1


def handle(session: Session, request: Capabilities, reply: Reply) -> None:
    language = session.language
    result = capabilities(
        language.prompter,
        methods=list(METHODS),
        model_kind="vlm" if language.placer else "lm",
        model_max_length=language.checkpoint.context_length,
        protocol_version=PROTOCOL_VERSION,
    )
    reply.send(Result(result))
