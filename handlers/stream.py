"""What chat, generate and completion share: from a prompt to a job."""

from mlx_driver.backends.engine.job import Job, Source
from mlx_driver.handlers import options
from mlx_driver.handlers.prompts import Prompt, primer_of
from mlx_driver.handlers.reply_stream import ReplyStream, plan
from mlx_driver.handlers.session import Session
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import Chat, Generate
from mlx_driver.utils.protocol.sidecar import token_count


def start(session: Session, request: Chat | Generate, prompt: Prompt, reply: Reply) -> None:
    language = session.language
    resolved = options.resolve(request.options, language.checkpoint, len(prompt.ids), reply.tagged)
    planned = plan(language, request, prompt)
    source, uncounted = None, 0
    if request.cache_path:
        source = Source(request.cache_path, request.cache_trim_tokens)
        if not reply.tagged:  # Hosts that use plain replies add this many back.
            uncounted = token_count(source.path) if source.limit is None else source.limit
    drafted = session.settings.drafter is not None
    session.inbox.put(
        Job(
            prompt.ids,
            ReplyStream(reply, planned.parser(), primer_of(request), uncounted, drafted),
            language.decode,
            marks=prompt.marks,
            options=resolved,
            eos_ids=language.vocabulary.eos_ids,
            constraint=planned.constraint,
            media=prompt.media,
            source=source,
        )
    )
