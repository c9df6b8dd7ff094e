"""What the driver sends back. A reply is any number of events, then one Done or Error."""

import traceback
from typing import Any, Literal, Protocol

from msgspec import Struct

from mlx_driver.utils import log
from mlx_driver.utils.errors import Code, ContextOverflow, DriverError

FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]
Stage = Literal["download", "load", "compile", "prefill"]


class Alternative(Struct):
    id: int
    text: str
    logprob: float


class Logprob(Alternative):
    top: list[Alternative]


class Candidate(Struct):
    text: str
    score: float
    finish_reason: FinishReason


class Timings(Struct):
    """Milliseconds spent waiting to start, up to the first token, and after it."""

    queue_ms: float
    prefill_ms: float
    decode_ms: float


class Meta(Struct, omit_defaults=True):
    """How a generation ended, and what it cost."""

    finish_reason: FinishReason
    prompt_tokens: int
    generation_tokens: int
    cached_tokens: int
    seed: int
    decode_steps: int
    draft_tokens: int
    accepted_tokens: int
    timings: Timings
    cache_loaded: bool | None = None
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    candidates: list[Candidate] | None = None
    stop_sequence: str | None = None
    dropped_messages: int | None = None


class Progress(Struct, tag="progress", tag_field="type"):
    stage: Stage
    done: int
    total: int


class Reasoning(Struct, tag="reasoning", tag_field="type"):
    text: str


class Text(Struct, tag="text", tag_field="type", omit_defaults=True):
    text: str
    logprobs: list[Logprob] | None = None


class ToolCall(Struct, tag="tool_call", tag_field="type"):
    name: str
    arguments: dict[str, Any]
    call_id: str


class ToolCallDelta(Struct, tag="tool_call_delta", tag_field="type", omit_defaults=True):
    """A piece of the JSON text of a call's arguments. Only a call's first piece has its name."""

    call_id: str
    arguments: str
    name: str | None = None


class Finished(Meta, tag="done", tag_field="type"):
    """Ends a stream."""


class Result(Struct, tag="done", tag_field="type"):
    """Ends a request that does not stream."""

    result: Any


class Error(Struct, tag="error", tag_field="type", omit_defaults=True):
    """Ends a request that failed. The two counts come with `context_overflow`."""

    error: str
    code: Code
    prompt_tokens: int | None = None
    context_length: int | None = None


Event = Progress | Reasoning | Text | ToolCall | ToolCallDelta | Finished | Result | Error


def error_event(error: BaseException) -> Error:
    if isinstance(error, ContextOverflow):
        return Error(str(error), error.code, error.prompt_tokens, error.context_length)
    if isinstance(error, DriverError):
        return Error(str(error), error.code)
    log.debug("".join(traceback.format_exception(error)))
    return Error(f"{type(error).__name__}: {error}".encode(errors="replace").decode(), "internal")


class Reply(Protocol):
    """Where one request's events go. Any thread may use it."""

    @property
    def verbatim(self) -> bool:
        """Whether the host gets a reply's raw text, with its markup unparsed."""

    @property
    def cancelled(self) -> bool: ...

    def send(self, event: Event) -> None: ...

    def blocked(self) -> bool:
        """Whether the host has fallen so far behind that this reply should pause."""
