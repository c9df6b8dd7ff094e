"""From a call's arguments to its request. Both forms of the client share this."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from mlx_driver.client import options as keywords
from mlx_driver.client.call import Call, Frame
from mlx_driver.client.errors import DriverError
from mlx_driver.client.messages import (
    Conversation,
    absolute,
    encode_conversation,
    encode_image,
    listed,
)
from mlx_driver.client.results import result_from, typed, value_from
from mlx_driver.client.schemas import schema_of
from mlx_driver.client.tools import encode_tool
from mlx_driver.utils import errors
from mlx_driver.utils.protocol.events import Progress
from mlx_driver.utils.protocol.limits import LIMITS, enforce
from mlx_driver.utils.protocol.requests import Options
from mlx_driver.utils.protocol.results import (
    CachePrefillResult,
    EmbedResult,
    RerankResult,
    ScoreResult,
    StatsResult,
)

T = TypeVar("T")
Keywords = Mapping[str, Any]
_ID_BYTES = 32  # What the connection adds to a request.


@dataclass
class Prepared(Generic[T]):
    """A call that is ready to send. `read` makes its frames into what the caller gets."""

    call: Call
    read: Callable[[list[Frame]], T]
    on_progress: Callable[[Progress], object] | None


def plain(value: Any) -> Any:
    """What `json` cannot write by itself: models, dataclasses, paths, arrays and the like."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return msgspec.to_builtins(value, enc_hook=_refuse)


def _refuse(value: Any) -> Any:
    if hasattr(value, "model_dump") or hasattr(value, "tolist") or isinstance(value, os.PathLike):
        return plain(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


def _depth(text: str) -> int:
    level, depth = [json.loads(text)], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def encode(request: Keywords) -> bytes:
    """The driver cannot read the id of a request that is too large or too deep, and so could not
    say which call it refuses. Those limits are checked here."""
    try:
        text = json.dumps(request, separators=(",", ":"), allow_nan=False, default=plain)
        enforce("request_bytes", len(text) + _ID_BYTES, "the request's size")
        if text.count("[") + text.count("{") > LIMITS.nesting:
            enforce("nesting", _depth(text), "the request's nesting")
    except RecursionError:
        message = f"the request's nesting is past limits.nesting ({LIMITS.nesting})"
        raise DriverError(message, "limit_exceeded") from None
    except (TypeError, ValueError) as error:
        raise DriverError(f"the request cannot be written as JSON: {error}") from None
    except errors.DriverError as error:
        raise DriverError(str(error), error.code) from None
    return text.encode()


def raw(request: Keywords, given: Keywords, read: Callable[[list[Frame]], T]) -> Prepared[T]:
    """A request in the protocol's own shape. The client chooses its id."""
    _check(given, keywords.CallOptions)
    method = request.get("method")
    if not isinstance(method, str) or method == "cancel":
        raise DriverError("the request needs a method, other than cancel")
    data = encode({key: value for key, value in request.items() if key != "id"})
    return Prepared(Call(data, method, given.get("timeout")), read, given.get("on_progress"))


def _check(given: Keywords, kind: Any) -> None:
    # The driver would only log a misspelt option, where no caller looks.
    if unknown := given.keys() - kind.__optional_keys__:
        raise DriverError(f"unknown option {', '.join(sorted(unknown))}")


def _prepare(
    request: dict[str, Any], given: Keywords, kind: Any, read: Callable[[Any], T]
) -> Prepared[T]:
    """Sorts flat keywords into the request's own fields and its `options`."""
    _check(given, kind)
    own = {}
    for name, value in given.items():
        if value is None or name == "images":
            continue
        if name in keywords.CallOptions.__optional_keys__:
            own[name] = value
        elif name == "tools":
            request[name] = [encode_tool(tool) for tool in value]
        elif name.endswith("cache_path"):
            request[name] = absolute(value)
        elif name in Options.__struct_fields__:
            request.setdefault("options", {})[name] = value
        else:
            request["maxImageSize" if name == "max_image_size" else name] = value
    return raw(request, own, lambda frames: read(value_from(frames)))


def _generation(
    request: dict[str, Any], schema: object, given: Keywords, kind: Any
) -> Prepared[Any]:
    described = None if schema is None else schema_of(schema)
    if described and not given.get("response_format"):
        held = {"type": "json_schema", "schema": described.json_schema}
        given = {**given, "response_format": held}
    prepared = _prepare(request, given, kind, lambda result: result)
    prepared.read = lambda frames: result_from(frames, described)
    return prepared


def _messages(method: str, conversation: Conversation, given: Keywords) -> dict[str, Any]:
    return {"method": method, **encode_conversation(conversation, given.get("images"))}


def _text(method: str, key: str, text: object, given: Keywords) -> dict[str, Any]:
    images = [encode_image(image) for image in listed(given.get("images"))]
    return {"method": method, key: text, "images": images}


def chat(conversation: Conversation, schema: object, given: Keywords) -> Prepared[Any]:
    request = _messages("chat", conversation, given)
    return _generation(request, schema, given, keywords.GenerateOptions)


def complete(prompt: str | Sequence[int], schema: object, given: Keywords) -> Prepared[Any]:
    request = _text("generate", "prompt", prompt, given)
    return _generation(request, schema, given, keywords.CompleteOptions)


def tokenize(source: Conversation, given: Keywords) -> Prepared[list[int]]:
    if isinstance(source, str):
        request = _text("tokenize", "text", source, given)
    else:
        request = _messages("tokenize", source, given)
    return _prepare(request, given, keywords.PromptOptions, lambda result: result["token_ids"])


def prefill(conversation: Conversation, given: Keywords) -> Prepared[CachePrefillResult]:
    request = _messages("cache_prefill", conversation, given)
    return _prepare(request, given, keywords.PrefillOptions, lambda x: typed(x, CachePrefillResult))


def embed(texts: str | Sequence[str], given: Keywords) -> Prepared[EmbedResult]:
    request = {"method": "embed", "input": texts}
    return _prepare(request, given, keywords.EmbedOptions, lambda x: typed(x, EmbedResult))


def rerank(query: str, documents: Sequence[str], given: Keywords) -> Prepared[RerankResult]:
    request = {"method": "rerank", "query": query, "documents": documents}
    return _prepare(request, given, keywords.RerankOptions, lambda x: typed(x, RerankResult))


def score(
    prompt: Conversation | Sequence[int],
    continuations: Sequence[str | Sequence[int]],
    given: Keywords,
) -> Prepared[ScoreResult]:
    source: Any = prompt
    if len(source) and isinstance(source[0], Mapping):
        request = _messages("score", source, given)
    else:
        request = _text("score", "prompt", source, given)
    request["continuations"] = continuations
    return _prepare(request, given, keywords.PromptOptions, lambda x: typed(x, ScoreResult))


def capabilities(given: Keywords) -> Prepared[dict[str, Any]]:
    return _prepare({"method": "capabilities"}, given, keywords.CallOptions, dict)


def stats(given: Keywords) -> Prepared[StatsResult]:
    request = {"method": "stats"}
    return _prepare(request, given, keywords.CallOptions, lambda x: typed(x, StatsResult))
