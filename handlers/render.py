"""`render` and `format_test`: the prompt that chat would use."""

from mlx_driver.handlers import options, prompts, reply_stream
from mlx_driver.handlers.session import Session
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reply, Result
from mlx_driver.utils.protocol.requests import FormatTest, Render
from mlx_driver.utils.protocol.results import FormatTestResult, RenderResult


def handle(session: Session, request: Render, reply: Reply) -> None:
    language = session.language
    if not language.vocabulary.template:
        raise DriverError("chat_template_not_available", "unsupported")
    # Hosts throw on this method's errors only, so it finds those that generate would meet.
    text, prompt = prompts.fit(language, request, for_reply=True)
    options.resolve(request.options, language.checkpoint, len(prompt.ids))
    reply_stream.plan(language, request, prompt)
    reply.send(Result(RenderResult(text)))


def format_test(session: Session, request: FormatTest, reply: Reply) -> None:
    language = session.language
    text = prompts.render(language, request, for_reply=True)
    applied = bool(language.vocabulary.template)
    reply.send(Result(FormatTestResult(text, applied, request.messages if applied else None)))
