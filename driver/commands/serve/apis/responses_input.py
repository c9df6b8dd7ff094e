"""A Responses request's items and tools, as the driver's messages and functions."""

import json
from typing import Any, NamedTuple

from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.transport import Json

# Some clients send back only a reasoning item's `encrypted_content`, so that holds the text too.
SEAL = "not-encrypted:"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Callee(NamedTuple):
    """What the client knows a function as. A custom tool takes free text, and not JSON."""

    name: str
    namespace: str | None
    custom: bool


def flat_name(item: Json, namespace: object = None) -> Any:
    namespace = namespace or item.get("namespace")
    return f"{namespace}__{item.get('name')}" if namespace else item.get("name")


def functions(tools: list[Any], namespace: str | None = None) -> dict[Callee, Json]:
    found: dict[Callee, Json] = {}
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)} if not namespace:
                found |= functions(members, name)
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                function = {
                    "name": flat_name(tool, namespace),
                    "description": tool.get("description") or "",
                    "parameters": tool.get("parameters") or {"type": "object", "properties": {}},
                }
                if kind == "custom":
                    function["parameters"] = _FREE_TEXT
                    match tool:
                        case {"format": {"definition": str(grammar)}}:
                            function["description"] = f"{function['description']}\n\n{grammar}"
                found[Callee(name, namespace, kind == "custom")] = function
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else tool
                message = f"tools: expected functions with a name, and got {kind!r:.80}"
                raise Refusal(400, f"{message}; this server runs no tools itself", "unsupported")
    return found


def _texts(parts: Any) -> str:
    entries = parts if isinstance(parts, list) else []
    return "".join(str(part.get("text") or "") for part in entries if isinstance(part, dict))


def _thought(item: Json) -> str:
    sealed = item.get("encrypted_content")
    if isinstance(sealed, str) and sealed.startswith(SEAL):
        return sealed.removeprefix(SEAL)
    return _texts(item.get("content")) or _texts(item.get("summary"))


def messages(items: list[Json]) -> list[Json]:
    """A reply went out as several items. They become one turn again, as the model wrote it."""
    turns: list[Json] = []

    def assistant(*later: str) -> Json:
        """The turn that is being read, unless it has a part that would come after this one."""
        if not turns or turns[-1]["role"] != "assistant" or turns[-1].keys() & later:
            turns.append({"role": "assistant"})
        return turns[-1]

    for number, item in enumerate(items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                turn, content = assistant(), item.get("content")
                if "content" in turn and "tool_calls" not in turn:
                    turn = assistant("content")
                parts = content if isinstance(content, list) else [content or ""]
                turn["content"] = [*turn.get("content", ()), *parts]
            case "message":
                turns.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if text := _thought(item):
                    assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = (
                        text
                    )
            case "function_call" | "custom_tool_call" as kind:
                free_text = json.dumps({"input": item.get("input")})
                arguments = item.get("arguments") if kind == "function_call" else free_text
                function = {"name": flat_name(item), "arguments": arguments}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                output = item.get("output")
                turns.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
                )
            case kind:
                message = (
                    f"input[{number}]: this server keeps nothing, and cannot read {kind!r:.80}"
                )
                raise Refusal(400, f"{message}; send whole items, with store: false", "unsupported")
    return turns
