"""A request's tools: checked, and described to a model whose template cannot do that."""

import json
from typing import Any

from mlx_driver.utils.chat.calls.syntax import CallSyntax
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Tool

# A request's tools by name, each as OpenAI's `function` member.
Definitions = dict[str, dict[str, Any]]


def definitions_of(tools: list[Tool]) -> Definitions:
    definitions: Definitions = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not name:
            raise DriverError(f"tools[{index}] has no name")
        if name in definitions:
            raise DriverError(f"tools[{index}] has the name of an earlier tool")
        parameters = function.get("parameters")
        if not isinstance(parameters, dict | None):
            raise DriverError(f"tools[{index}]: parameters must be a JSON Schema object")
        definitions[name] = function | {"parameters": parameters or {"properties": {}}}
    return definitions


def filled_in(definition: dict[str, Any]) -> Tool:
    """The tool with those optional fields that some templates take for granted."""
    parameters = {"type": "object", "properties": {}, "required": []} | definition["parameters"]
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {key: _described(each) for key, each in properties.items()}
    return {"type": "function", "function": _described(definition | {"parameters": parameters})}


def _described(value: Any) -> Any:
    return (
        value | {"description": value.get("description") or ""} if isinstance(value, dict) else {}
    )


def listing(definitions: Definitions) -> str:
    lines = (json.dumps(definition, ensure_ascii=False) for definition in definitions.values())
    return "\n".join(["You can call these tools:", *lines])


def lesson(syntax: CallSyntax) -> str:
    example = syntax.write([("tool name", {"parameter": "value"})])
    return (
        f"To call a tool, reply in exactly this form:\n{example}\n"
        "The result comes in the next message. When you need no tool, answer in plain text."
    )
