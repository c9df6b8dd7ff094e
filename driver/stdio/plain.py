"""What hosts that send no ids expect of a request, besides the order and the form of its reply."""

from msgspec.structs import replace

from mlx_driver.utils.protocol.requests import Chat, Generate, Render, Request
from mlx_driver.utils.protocol.sidecar import token_count

MAX_TOKENS = 1000


def with_defaults(request: Request) -> Request:
    if isinstance(request, Chat | Generate | Render) and request.options.max_tokens is None:
        return replace(request, options=replace(request.options, max_tokens=MAX_TOKENS))
    return request


def uncounted(request: Request) -> int:
    """How many prompt tokens such a host adds back to those that a reply reports."""
    if not (isinstance(request, Chat | Generate) and request.cache_path):
        return 0
    limit = request.cache_trim_tokens
    return token_count(request.cache_path) if limit is None else limit
