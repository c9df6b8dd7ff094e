"""What calls return, and how a reply's frames add up to that."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, get_args

import msgspec

from mlx_driver.client.call import Frame
from mlx_driver.client.errors import DriverError
from mlx_driver.client.messages import Message
from mlx_driver.client.schemas import Schema
from mlx_driver.utils.protocol import events

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
StreamEvent = (
    events.Progress | events.Reasoning | events.Text | events.ToolCallDelta | events.ToolCall
)

_EVENTS = {kind.__struct_config__.tag: kind for kind in get_args(StreamEvent)}


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int
    decode_steps: int
    draft_tokens: int
    accepted_tokens: int
    timings: events.Timings
    cache_loaded: bool | None = None
    dropped_messages: int | None = None


@dataclass
class Content:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]

    @property
    def message(self) -> Message:
        """The assistant's turn, ready to append to the history."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": x.id,
                    "type": "function",
                    "function": {"name": x.name, "arguments": x.arguments},
                }
                for x in self.tool_calls
            ]
        return message


@dataclass
class _Outcome:
    finish_reason: events.FinishReason
    seed: int
    stop_sequence: str | None = None
    logprobs: list[events.Logprob] | None = None
    prompt_logprobs: list[events.Logprob | None] | None = None
    candidates: list[events.Candidate] | None = None


@dataclass(kw_only=True)
class Result(_Outcome, Content, Generic[T_co]):
    usage: Usage
    object: T_co
    """The reply, parsed by the call's `schema`. It is None without one, and after a tool call."""


@dataclass(kw_only=True)
class ToolRun(Result[T_co]):
    """The last reply of a tool loop, with the whole history and every reply on the way."""

    messages: list[Message]
    steps: list[Result[Any]] = field(repr=False)


def typed(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if "got `null`" in str(error) and "logprob" in str(error):  # JSON has no NaN.
            raise DriverError("the model's scores are not finite numbers", "internal") from None
        raise DriverError(f"a malformed reply: {error}", "internal") from None


def error_from(frame: Frame) -> DriverError:
    details = {key: each for key, each in frame.items() if key not in ("type", "error", "code")}
    return DriverError(frame["error"], frame["code"], **details)


def event_from(frame: Frame) -> StreamEvent | None:
    """None for an ending."""
    kind = _EVENTS.get(frame["type"])
    return typed(frame, kind) if kind else None


def value_from(frames: list[Frame]) -> Any:
    """The result of a method that does not stream."""
    ending = frames[-1]
    if ending["type"] == "error":
        raise error_from(ending)
    if "result" not in ending:
        raise DriverError("the request ended without a result", "internal")
    return ending["result"]


def result_from(frames: list[Frame], schema: Schema | None) -> Result[Any]:
    text, reasoning = (
        "".join([frame["text"] for frame in frames if frame["type"] == kind])
        for kind in ("text", "reasoning")
    )
    called = [frame for frame in frames if frame["type"] == "tool_call"]
    calls = [ToolCall(frame["call_id"], frame["name"], frame["arguments"]) for frame in called]
    partial, ending = Content(text, reasoning, calls), frames[-1]
    try:
        if ending["type"] == "error":
            raise error_from(ending)
        outcome, usage = vars(typed(ending, _Outcome)), typed(ending, Usage)
        result: Result[Any] = Result(**vars(partial), **outcome, usage=usage, object=None)
        partial = result
        if schema and result.finish_reason != "tool_calls":
            result.object = _parse(result, schema)
        return result
    except DriverError as error:
        error.partial = partial
        raise


def _parse(result: Result[Any], schema: Schema) -> Any:
    # Even if it parses: the 12 of a number cut short is not 125.
    if result.finish_reason != "stop":
        message = f"the reply was cut short ({result.finish_reason}) before it completed the schema"
        raise DriverError(message, "incomplete_output")
    try:
        return schema.parse(result.text)
    except ValueError as error:
        message = f"the reply does not fit the schema: {error}"
        raise DriverError(message, "invalid_output") from error
