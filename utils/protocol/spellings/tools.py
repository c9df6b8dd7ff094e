"""Tool definitions and `tool_choice` as OpenAI, Anthropic, MCP and Gemini write them."""

from typing import Any

from mlx_driver.utils.errors import DriverError

_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "schema")


def tool(given: Any, where: str) -> Any:
    """A tool in OpenAI's shape, or its bare `function`, keeps its keys: templates print them."""
    if not isinstance(given, dict):
        return given
    if (kind := given.get("type")) not in (None, "function", "custom"):
        raise DriverError(f"{where}: only functions can be tools, not {kind!r:.80}", "unsupported")
    function = given.get("function", given)
    if not isinstance(function, dict):
        return given
    schemas = [function[key] for key in _SCHEMA_KEYS if function.get(key) is not None]
    if not schemas or function.get("parameters") is not None:
        # Agents move this mark from turn to turn, which must not change the prompt.
        return {key: value for key, value in given.items() if key != "cache_control"}
    description = function.get("description") or function.get("title")
    fields = {"name": function.get("name"), "description": description, "parameters": schemas[0]}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def tool_choice(given: Any) -> dict[str, Any]:
    """The options that a `tool_choice` stands for."""
    options: dict[str, Any] = {}
    if isinstance(given, dict) and "function" not in given:
        if given.get("disable_parallel_tool_use"):
            options["parallel_tool_calls"] = False
        if name := given.get("name", given.get("toolName")):
            given = {"function": {"name": name}}
        else:
            given = given.get("type", given)
    return options | {"tool_choice": "required" if given == "any" else given}
