"""`tokenize`: the ids of a conversation, without the generation prompt, or of a text."""

from mlx_driver.handlers import prompts
from mlx_driver.handlers.session import Session
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reply, Result
from mlx_driver.utils.protocol.requests import Tokenize
from mlx_driver.utils.protocol.results import TokenizeResult


def handle(session: Session, request: Tokenize, reply: Reply) -> None:
    language = session.language
    if (request.messages is None) == (request.text is None):
        raise DriverError("tokenize takes either messages or text")
    text = request.text
    if language.framer:
        if text is None or request.images:
            raise DriverError("an encoder tokenizes only text", "unsupported")
        ids = language.framer.whole(text)
    else:
        text = prompts.render(language, request, for_reply=False) if text is None else text
        ids, _ = prompts.with_images(language, request, text, None)
    reply.send(Result(TokenizeResult(ids, len(ids))))
