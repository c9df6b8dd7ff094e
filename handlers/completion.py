"""`generate` and `completion`: continue the caller's own prompt, or fill the gap in a text."""

from msgspec.structs import replace

from mlx_driver.handlers import prompts, stream
from mlx_driver.handlers.session import Language, Session
from mlx_driver.utils.chat.infill import infill
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import Generate


def handle(session: Session, request: Generate, reply: Reply) -> None:
    if request.suffix is not None:
        request = _infilling(session.language, request, request.suffix)
    stream.start(session, request, prompts.encode(session.language, request, request.prompt), reply)


def _infilling(language: Language, request: Generate, suffix: str) -> Generate:
    if not isinstance(request.prompt, str):
        raise DriverError("suffix: it needs a prompt that is text")
    prompt, endings = infill(language.prompter, request.prompt, suffix)
    stop = request.options.stop
    stops = [stop] if isinstance(stop, str) else list(stop)
    stops += [language.decode([token]) for token in sorted(endings)]
    return replace(request, prompt=prompt, options=replace(request.options, stop=stops))
