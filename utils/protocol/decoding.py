"""From a JSON value to a typed request."""

from typing import Any, TypeVar

import msgspec

from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import (
    METHODS,
    ConversationRequest,
    Embed,
    Message,
    Part,
    PromptRequest,
    Request,
    RequestId,
    Rerank,
    Score,
    Tokenize,
)
from mlx_driver.utils.protocol.spellings import options, tools
from mlx_driver.utils.protocol.spellings.messages import Messages

T = TypeVar("T")


class _Instructions(msgspec.Struct):
    """Where Anthropic's API and OpenAI's Responses keep the system message."""

    system: str | list[Part] = ""
    instructions: str = ""


_INSTRUCTIONS = _Instructions.__struct_fields__
# The host's own data: a null inside these means null.
_VERBATIM = frozenset({"tools", "arguments", "schema", "template_args", "prompt"})


def _tidied(value: Any) -> Any:
    """Without nulls, and with 8.0 as 8: a host's arithmetic often gives it."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if isinstance(value, list):
        return [_tidied(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item if key in _VERBATIM else _tidied(item)
            for key, item in value.items()
            if item is not None
        }
    return value


def request_id(value: dict[str, Any]) -> RequestId | None:
    found = value.get("id")
    if found is None or (isinstance(found, str | int) and not isinstance(found, bool)):
        return found
    raise DriverError("id must be a string or an integer")


def method(value: dict[str, Any]) -> type[Request]:
    name = value.get("method")
    if isinstance(name, str) and name in METHODS:
        return METHODS[name]
    problem = "the request has no method" if name is None else f"unknown method {name!r:.80}"
    raise DriverError(f"{problem}; the methods are {', '.join(METHODS)}")


def decode(value: dict[str, Any]) -> Request:
    kind = method(value)
    if issubclass(kind, PromptRequest):
        value = _respelled(value, kind.__struct_fields__)
    elif kind in (Embed, Rerank):
        value = options.flattened(value, kind.__struct_fields__)
    request = _convert(value, kind)
    if isinstance(request, ConversationRequest | Tokenize | Score) and request.messages:
        # Added last, so that an error names a message by its place in what the host sent.
        given = _convert({key: value.get(key) for key in _INSTRUCTIONS}, _Instructions)
        texts = (given.system, given.instructions)
        request.messages[:0] = [Message("system", text) for text in texts if text]
    return request


def _convert(value: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(_tidied(value), kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        place = place.replace("`", "").replace("$.", "")
        raise DriverError(f"{place}: {problem:.300}" if problem else str(error)) from None


def _respelled(value: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    value, unknown = options.gather(value)
    if unknown:
        log.note(f"ignoring unknown options: {', '.join(sorted(unknown)):.300}")
    read = {*fields, *(_INSTRUCTIONS if "messages" in fields else ())}
    for key in ("messages", "prompt", "suffix", *_INSTRUCTIONS):
        if value.get(key) and key not in read:
            raise DriverError(f"{key}: {value['method']} has no such field")
    if isinstance(given := value.get("tools") or value.get("functions"), list):
        value = value | {"tools": [tools.tool(t, f"tools[{n}]") for n, t in enumerate(given)]}
    given, images = value.get("messages"), value.get("images") or []
    if isinstance(given, list) and isinstance(images, list):
        reader = Messages(images)
        messages = [reader.message(each, f"messages[{n}]") for n, each in enumerate(given)]
        value = value | {"messages": messages, "images": reader.images}
    return value
