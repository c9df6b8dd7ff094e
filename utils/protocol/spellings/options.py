"""Options under other APIs' names, and options that stand beside `options` instead of in it."""

import re
from typing import Any

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Options
from mlx_driver.utils.protocol.spellings.tools import tool_choice

_NAMES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "chat_template_kwargs": "template_args",
    "function_call": "tool_choice",
}
_SWITCHES = ("think", "thinking", "enable_thinking", "reasoning")
# Fields of the request that are as often written among the options.
_REQUEST_FIELDS = ("tools", "reasoning_effort", "images", "suffix", "cache_path")
_KNOWN = {*Options.__struct_fields__, *_SWITCHES, *_REQUEST_FIELDS, "top_logprobs"}
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")


def gather(request: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """`request` with each option in its place, and the keys of `options` that mean nothing."""
    options = request.get("options")
    if not isinstance(options, dict | None):
        return request, []
    options = options or {}
    # The request has a primer of its own, which wins.
    beside = {key: value for key, value in request.items() if key != "primer"}
    found: dict[str, Any] = {}
    for key, value in (*options.items(), *beside.items()):
        if value is not None and (name := _name(key)) in _KNOWN:
            _merge(found, _meaning(name, value))
    if (alternatives := found.pop("top_logprobs", None)) is not None:
        found["logprobs"] = alternatives
    fields = {name: found.pop(name) for name in _REQUEST_FIELDS if name in found}
    return request | fields | {"options": found}, [k for k in options if _name(k) not in _KNOWN]


def flattened(request: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """For a method that has no `options`: its fields, also from there and in camelCase."""
    options = request.get("options")
    found: dict[str, Any] = {}
    for key, value in (*(options.items() if isinstance(options, dict) else ()), *request.items()):
        if value is not None and (name := _name(key)) in fields:
            _merge(found, {name: value})
    return request | found


def _name(key: str) -> str:
    name = _CAPITAL.sub("_", key).lower()
    return _NAMES.get(name, name)


def _meaning(name: str, value: Any) -> dict[str, Any]:
    if name == "tool_choice":
        return tool_choice(value)
    if name == "logprobs" and isinstance(value, bool):
        return {name: 0} if value else {}
    return _thinking(name, value) if name in _SWITCHES else {name: value}


def _thinking(name: str, value: Any) -> dict[str, Any]:
    """Ollama's `think`, Anthropic's `thinking`, and OpenAI's and OpenRouter's `reasoning`."""
    if isinstance(value, str):
        return {"reasoning_effort": value}
    if isinstance(value, bool):
        value = {"enabled": value}
    if not isinstance(value, dict):
        raise DriverError(f"{name}: expected a boolean, an effort or an object")
    enabled = value["type"] != "disabled" if "type" in value else value.get("enabled")
    meant = {
        "template_args": None if enabled is None else {"enable_thinking": enabled},
        "reasoning_effort": value.get("effort"),
        "max_reasoning_tokens": value.get("budget_tokens", value.get("max_tokens")),
    }
    return {key: item for key, item in meant.items() if item is not None}


def _merge(found: dict[str, Any], more: dict[str, Any]) -> None:
    for name, value in more.items():
        earlier = found.setdefault(name, value)
        if name == "template_args" and isinstance(earlier, dict) and isinstance(value, dict):
            found[name] = dict(earlier)
            _merge(found[name], value)
        elif earlier != value:
            raise DriverError(f"{name} is given twice, with different values")
