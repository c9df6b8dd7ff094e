"""`cache_prefill`: compute a conversation for the memory tier, and save it where the host says."""

from mlx_driver.backends.engine.job import Export, Job
from mlx_driver.backends.prefix_cache.cache_file import CacheFile
from mlx_driver.backends.prefix_cache.prefix import Computed
from mlx_driver.handlers import host_files, prompts
from mlx_driver.handlers.finishing import OnFinish
from mlx_driver.handlers.session import Session
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Finished, Reply, Result, error_event
from mlx_driver.utils.protocol.requests import CachePrefill
from mlx_driver.utils.protocol.results import CachePrefillResult


def handle(session: Session, request: CachePrefill, reply: Reply) -> None:
    language, path = session.language, request.cache_path
    offsets, hashes = request.prefix_offsets, request.prefix_hashes
    if len(offsets or ()) != len(hashes or ()):
        raise DriverError("prefix_offsets and prefix_hashes must have the same length")
    prompt = prompts.fit(language, request, for_reply=False).prompt
    if path is not None:
        host_files.check_target(path)
    base = (
        CacheFile(request.base_cache_path, request.trim_to_tokens)
        if request.base_cache_path
        else None
    )
    delivered: list[Computed] = []

    def finish(event: Finished) -> None:
        result = CachePrefillResult(
            cache_path=path,
            token_count=event.prompt_tokens,
            cached_tokens=event.cached_tokens,
            prefix_offsets=offsets,
            prefix_hashes=hashes,
        )
        if event.finish_reason == "cancelled":
            reply.send(event)
        elif path is None:
            reply.send(Result(result))
        else:
            session.files.write(
                delivered.pop(),
                host_files.Target(path, offsets, hashes, base),
                lambda error: reply.send(error_event(error) if error else Result(result)),
            )

    session.inbox.put(
        Job(
            prompt.ids,
            OnFinish(reply, finish),
            language.decode,
            marks=[*prompt.marks, *(offsets or ())] if path is None else prompt.marks,
            media=prompt.media,
            source=base,
            export=None if path is None else Export(delivered.append, offsets or ()),
        )
    )
