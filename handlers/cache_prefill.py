"""`cache_prefill`: compute a conversation, and save it where the host says."""

from mlx_driver.backends.engine.job import Job, Source, Target
from mlx_driver.handlers import prompts
from mlx_driver.handlers.session import Session
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import CachePrefill


def handle(session: Session, request: CachePrefill, reply: Reply) -> None:
    language = session.language
    if request.cache_path is None:
        raise DriverError("Object missing required field `cache_path`")
    if len(request.prefix_offsets or ()) != len(request.prefix_hashes or ()):
        raise DriverError("prefix_offsets and prefix_hashes must have the same length")
    prompt = prompts.encode(language, request, prompts.render(language, request, for_reply=False))
    base = request.base_cache_path
    session.inbox.put(
        Job(
            prompt.ids,
            reply,
            language.decode,
            marks=prompt.marks,
            media=prompt.media,
            source=Source(base, request.trim_to_tokens) if base else None,
            target=Target(request.cache_path, request.prefix_offsets, request.prefix_hashes),
        )
    )
