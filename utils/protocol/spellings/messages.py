"""Messages and their parts as OpenAI, Anthropic, MCP and Ollama write them."""

import json
from typing import Any

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Message

_NAMES = {
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "reasoningContent": "reasoning_content",
    "toolCalls": "tool_calls",
    "toolCallId": "tool_call_id",
    "tool_name": "name",
}
_READ = {*Message.__struct_fields__, *_NAMES, "refusal", "function_call", "images"}
# Keys under which other APIs keep what a message says.
_SAYING = ("text", "parts", "message", "contents", "output", "audio", "attachments")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


class Messages:
    """Reads one request's messages. Every image ends up in `images`, in the order of its part."""

    def __init__(self, images: list[Any]) -> None:
        self._given = images
        # None stands for the next of the request's own images.
        self._sources: list[str | None] = []

    @property
    def images(self) -> list[Any]:
        if not any(self._sources):
            return self._given
        if self._sources.count(None) != len(self._given):
            raise DriverError("images: it must have one entry for each image part without data")
        given = iter(self._given)
        return [source or next(given) for source in self._sources]

    def message(self, given: Any, where: str) -> Any:
        if not isinstance(given, dict):
            return given
        message = {key: value for key, value in given.items() if value is not None}
        for other, name in _NAMES.items():
            if other in message and not message.get(name):
                message[name] = message[other]
        if "refusal" in message and not message.get("content"):
            message["content"] = message["refusal"]
        if "function_call" in message and not message.get("tool_calls"):
            message["tool_calls"] = [message["function_call"]]
        _refuse_unread(message, where)
        content = message.get("content")
        if message.get("role") in ("tool", "function"):
            content = _result(content)
        if isinstance(content, dict) and "type" in content:
            content = [content]
        if isinstance(images := message.get("images"), list) and images:
            said = content if isinstance(content, list) else [content or ""]
            content = [*({"type": "image", "data": image} for image in images), *said]
        if isinstance(content, list):
            content = self._parts(content, message, f"{where}.content")
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [_call(call) for call in calls]
        return message | {"content": content}

    def _parts(self, given: list[Any], message: dict[str, Any], where: str) -> list[Any]:
        """The parts that stay parts. Calls and reasoning move to their fields of `message`."""
        parts = []
        for index, part in enumerate(given):
            match part:
                case str():
                    parts.append({"type": "text", "text": part})
                case {"type": str(kind)} if kind in _TEXT_KEYS:
                    parts.append({"type": "text", "text": part.get(_TEXT_KEYS[kind])})
                case {"type": "resource", "resource": {"text": text}} | {
                    "type": "document",
                    "source": {"type": "text", "data": text},
                }:
                    parts.append({"type": "text", "text": text})
                case {"type": "image" | "image_url" | "input_image"}:
                    self._sources.append(_image(part, f"{where}[{index}]"))
                    parts.append({"type": "image"})
                case {"type": "tool_use"} if isinstance(message.get("tool_calls", []), list):
                    message["tool_calls"] = [*message.get("tool_calls", []), part]
                case {"type": "thinking", "thinking": str(text)} | {
                    "type": "reasoning",
                    "text": str(text),
                }:
                    message["reasoning_content"] = f"{message.get('reasoning_content', '')}{text}"
                case {"type": "redacted_thinking"}:
                    pass  # It is encrypted for another vendor's model.
                case {"type": "tool_result"}:
                    content = _result(part.get("content"))
                    if isinstance(content, list):
                        content = self._parts(content, message, f"{where}[{index}].content")
                    parts.append(part | {"content": content})
                case _:
                    parts.append(part)
        return parts


def _refuse_unread(message: dict[str, Any], where: str) -> None:
    silent = "content" not in message and not message.get("tool_calls")
    for key, value in message.items():
        if key not in _READ and value and (silent or key in _SAYING):
            raise DriverError(f"{where}: {key!r:.80} is not read; a message's text goes in content")


def _result(content: Any) -> Any:
    """A tool's result that is data, and neither text nor parts, as JSON text."""
    match content:
        case None | str() | [{"type": str()}, *_] | []:
            return content
    return json.dumps(content, ensure_ascii=False)


def _call(given: Any) -> Any:
    if not isinstance(given, dict) or "function" in given:
        return given
    arguments = next((given[key] for key in ("arguments", "input", "args") if key in given), None)
    return {"id": given.get("id"), "function": {"name": given.get("name"), "arguments": arguments}}


def _image(part: dict[str, Any], where: str) -> str | None:
    """The part's image as a data URL, or None if it only marks the place of one in `images`.

    Hosts pass on their users' messages, so a message can name neither a file nor an address.
    """
    source: Any = part
    while isinstance(source, dict):
        keys = ("image_url", "source", "image", "url", "data", "path", "file_id")
        source = next((source[key] for key in keys if source.get(key) is not None), None)
        if isinstance(source, str) and source[:5].lower() == "data:":
            return source
    match part:
        case {"data": str(data)} | {"source": {"data": str(data)}}:
            return f"data:;base64,{data}"
        case {"type": "image"} if source is None:
            return None
    raise DriverError(
        f"{where}: an image in a message must be base64 or a data URL. URLs are not fetched, and a"
        " file's path goes in the request's images"
    )
