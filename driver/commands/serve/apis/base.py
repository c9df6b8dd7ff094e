"""What the APIs that generate have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, TypeVar

import msgspec

from mlx_driver.client import Result
from mlx_driver.client.results import StreamEvent
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.transport import Json, dumps
from mlx_driver.utils.protocol.limits import enforce

T = TypeVar("T")

# Only keys that are listed reach the driver. It reads each API's spelling of them.
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "speculate"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"),
    "repetition_context_size",
)
PROMPTING = (
    *("tool_choice", "parallel_tool_calls", "reasoning_effort", "reasoning", "thinking"),
    *("enable_thinking", "chat_template_kwargs", "max_reasoning_tokens", "overflow"),
)
_LOCAL = ("images", "options", "cache_path", "base_cache_path")


def field(body: Json, name: str, kind: type[T], default: T | None = None) -> T:
    """One field, checked. It is required if it has no default."""
    if (value := body.get(name)) is None:
        if default is None:
            raise Refusal(400, f"{name}: it is required")
        return default
    try:
        return msgspec.convert(value, kind, strict=not isinstance(value, float))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(400, f"{name}: {error!s:.300}") from None


def picked(body: Json, names: Iterable[str]) -> Json:
    return {name: body[name] for name in names if name in body}


def refuse_any(body: Json, names: Collection[str], why: str) -> None:
    for name in names:
        if body.get(name):
            raise Refusal(400, f"{name}: {why}", "unsupported")


def fresh_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def repeated(requests: list[Json], body: Json) -> list[Json]:
    """`n` choices of each. They are requests of their own, so each streams and may call tools."""
    count = field(body, "n", int, 1)
    if count < 1:
        raise Refusal(400, "n: expected at least 1")
    enforce("beams", count, "n")
    enforce("queued_requests", count * len(requests), "choices")
    seed = body.get("seed")
    return [
        request | {"seed": seed + n} if n and isinstance(seed, int | float) else request
        for request in requests
        for n in range(count)
    ]


class Api(ABC):
    """One HTTP request. It is given every event of its replies, whether or not it streams."""

    end: ClassVar[str] = ""
    names_events: ClassVar[bool] = True
    requests: list[Json]

    def __init__(self, body: Json, model: str) -> None:
        refuse_any(
            body, _LOCAL, "over HTTP, a request holds only its API's own fields, and no path"
        )
        self.model = model
        self.streams = field(body, "stream", bool, False)
        self.created = int(time.time())
        self.results: list[Result[Any]] = []
        self.reasoning_tokens = 0

    def add(self, result: Result[Any], reasoning_tokens: int) -> None:
        self.results.append(result)
        self.reasoning_tokens += reasoning_tokens

    def encode(self, chunks: list[Json]) -> str:
        """With nothing to say, as during a long prefill, a comment keeps the connection alive."""
        if self.names_events:
            return "".join(f"event: {x['type']}\ndata: {dumps(x)}\n\n" for x in chunks) or ":\n\n"
        return "".join(f"data: {dumps(x)}\n\n" for x in chunks) or ":\n\n"

    def opening(self, first: StreamEvent) -> Iterable[Json]:
        return ()

    @abstractmethod
    def event(self, index: int, event: StreamEvent) -> Iterable[Json]: ...

    @abstractmethod
    def finish(self, index: int, result: Result[Any]) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def failure(self, refusal: Refusal) -> Json:
        """The last event of a stream that fails."""

    @abstractmethod
    def whole(self) -> Json:
        """The body of a response that does not stream."""
