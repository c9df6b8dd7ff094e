"""Reads the tool calls that a model writes freely, with mlx-lm's parser for its family."""

import json
import math
import sys
from collections.abc import Collection
from typing import Any

import msgspec

from mlx_driver.backends.device.libraries import lm_module
from mlx_driver.utils.chat.dialect import JSON_TOOLS, MESSAGE, Dialect
from mlx_driver.utils.chat.markup import Call
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import LIMITS
from mlx_driver.utils.protocol.requests import Tool

# A request's tools by name, each as OpenAI's `function` member.
Functions = dict[str, dict[str, Any]]


def functions_of(tools: list[Tool]) -> Functions:
    functions: Functions = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not name:
            raise DriverError(f"tools[{index}] has no name")
        if name in functions:
            raise DriverError(f"tools[{index}] has the name of an earlier tool")
        parameters = function.get("parameters")
        if not isinstance(parameters, dict | None):
            raise DriverError(f"tools[{index}]: parameters must be a JSON Schema object")
        functions[name] = function | {"parameters": parameters or {"properties": {}}}
    return functions


def read_calls(dialect: Dialect, functions: Functions, body: str) -> list[Call]:
    """The calls between one pair of markers. None, unless every one of them is sound."""
    try:
        if dialect.harmony:
            name, _, arguments = body.partition(MESSAGE)
            parsed = {"name": name, "arguments": arguments}
        else:
            parser = lm_module(f"tool_parsers.{dialect.family.name}")
            tools = [{"type": "function", "function": f} for f in functions.values()]
            parsed = parser.parse_tool_call(body, tools)
        entries = parsed if isinstance(parsed, list) else [parsed]
        return [_call(entry, functions, dialect) for entry in entries]
    except ImportError:
        raise
    except Exception:  # The parsers let out whatever their helpers raise on malformed text.
        return []


def _call(entry: dict[str, Any], names: Collection[str], dialect: Dialect) -> Call:
    # Some parsers make a name out of any first word, so only the request's names count.
    if entry["name"] not in names:
        raise ValueError("not one of the request's tools")
    if dialect.family is JSON_TOOLS and entry.keys() - {"type", "id", *_CALL_KEYS}:
        raise ValueError("an object that happens to have a name")
    arguments = entry.get("arguments", entry.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return entry["name"], sendable(arguments)


_CALL_KEYS = ("name", "arguments", "parameters")


def sendable(value: Any, depth: int = 0) -> Any:
    """`value` as data that survives the wire. ValueError if JSON has no form for it."""
    if depth > LIMITS.nesting:
        raise ValueError("nested too deeply")
    match value:
        case dict():
            keys = (key if isinstance(key, str) else json.dumps(key) for key in value)
            items = zip(keys, value.values(), strict=True)
            return {sendable(key): sendable(item, depth + 1) for key, item in items}
        case list() | tuple():
            return [sendable(item, depth + 1) for item in value]
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case float() if not math.isnan(value):
            # 1e999 is valid JSON, but infinity would be sent as null.
            return max(-sys.float_info.max, min(value, sys.float_info.max))
        case int() | None:
            return value
    raise ValueError("not a JSON value")
