"""Which handler serves which request."""

from collections.abc import Callable
from typing import Any

from mlx_driver.handlers import (
    cache_prefill,
    capabilities,
    chat,
    completion,
    render,
    retrieval,
    score,
    status,
    tokenize,
)
from mlx_driver.handlers.session import Session
from mlx_driver.utils.protocol import requests
from mlx_driver.utils.protocol.events import Reply

_HANDLERS: dict[type[requests.Request], Callable[[Session, Any, Reply], None]] = {
    requests.Capabilities: capabilities.handle,
    requests.Ready: status.ready,
    requests.Stats: status.stats,
    requests.Chat: chat.handle,
    requests.Generate: completion.handle,
    requests.Completion: completion.handle,
    requests.Render: render.handle,
    requests.FormatTest: render.format_test,
    requests.Tokenize: tokenize.handle,
    requests.CachePrefill: cache_prefill.handle,
    requests.Score: score.handle,
    requests.Embed: retrieval.embed,
    requests.Rerank: retrieval.rerank,
}


def handle(session: Session, request: requests.Request, reply: Reply) -> None:
    """Raises before anything is sent. Otherwise `reply` gets its ending, maybe from the engine."""
    if not isinstance(request, requests.Ready | requests.Stats):  # These need not wait for a model.
        capabilities.require(session.language, str(request.__struct_config__.tag))
    _HANDLERS[type(request)](session, request, reply)
