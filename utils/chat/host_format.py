"""The markers that `capabilities` reports to hosts which parse calls for themselves.

Such hosts know a fixed list of syntaxes, and hash what they are told into their cache keys. The
driver's own parser and grammar do not use this list.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from msgspec import Struct

from mlx_driver.utils.chat.calls.known import CHANNEL, CONSTRAIN, MESSAGE


class ToolCallFormat(Struct, frozen=True, omit_defaults=True):
    """The `tool_call_format` member of capabilities."""

    tool_parser_type: str | None = None
    call_start: str | None = None
    call_end: str | None = None
    response_start: str | None = None
    response_end: str | None = None


@dataclass(frozen=True)
class _Family:
    """A syntax's markers, under the name that `tool_parser_type` gives it."""

    name: str
    start: str
    # Empty when the calls run to the end of the reply.
    end: str
    # Markers used between the two.
    inner: tuple[str, ...] = ()
    # A template that matches this pattern speaks the syntax. By default, one that holds `start`.
    sign: str | None = None

    def spoken_by(self, template: str) -> bool:
        return re.search(self.sign or re.escape(self.start), template) is not None


def _pairs(*tags: str) -> tuple[str, ...]:
    return tuple(f"<{slash}{tag}>" for tag in tags for slash in ("", "/"))


_HARMONY = _Family(
    "harmony", "to=functions.", "<|call|>", (CHANNEL, MESSAGE, CONSTRAIN), re.escape(CHANNEL)
)
_JSON_TOOLS = _Family("json_tools", "<tool_call>", "</tool_call>")
_PYTHONIC = _Family(
    "pythonic", "<|tool_call_start|>", "<|tool_call_end|>", sign=r"<\|tool_(call|list)_start\|>"
)
_KIMI_K3 = _Family("kimi_k3", "<|open|>tools<|sep|>", "<|close|>tools<|sep|>")
# In order of precedence: several families share <tool_call>.
_FAMILIES = (
    _HARMONY,
    _Family("minimax_m2", "<minimax:tool_call>", "</minimax:tool_call>"),
    _Family("gemma4", "<|tool_call>", "<tool_call|>", ('<|"|>',)),
    _Family("function_gemma", "<start_function_call>", "<end_function_call>", ("<escape>",)),
    _Family(
        "longcat",
        "<longcat_tool_call>",
        "</longcat_tool_call>",
        _pairs("longcat_arg_key", "longcat_arg_value"),
    ),
    _Family("glm47", "<tool_call>", "</tool_call>", _pairs("arg_key", "arg_value"), "<arg_key>"),
    _PYTHONIC,
    _Family("qwen3_coder", "<tool_call>", "</tool_call>", sign=r"<tool_call>(\\n|\n)<function="),
    _Family(
        "kimi_k2",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    _Family(
        "minicpm5",
        "<function name=",
        "</function>",
        ("<function", "<param", "</param>"),
        '<param name="',
    ),
    _Family("mistral", "[TOOL_CALLS]", "", ("[ARGS]", "[CALL_ID]")),
    _Family("muse_spark", "<atem:function_calls>", "</atem:function_calls>"),
    _KIMI_K3,
    _JSON_TOOLS,
)
_BY_NAME = {family.name: family for family in _FAMILIES}
_BY_NAME["laguna"] = _BY_NAME["glm47"]
# Hosts have no parser for these, and send tools whenever call_start is set.
_UNKNOWN_TO_HOSTS = ("minicpm5", "muse_spark", "kimi_k3")
_RESPONSE = ("<tool_response>", "</tool_response>")


def _family(template: str, added: Collection[str], declared: str) -> _Family | None:
    spoken = (family for family in _FAMILIES if family.spoken_by(template))
    pythonic = _PYTHONIC.start in added and _PYTHONIC.end in added
    return _BY_NAME.get(declared) or next(spoken, _PYTHONIC if pythonic else None)


def host_markers(template: str, added: Collection[str], declared: str) -> set[str]:
    """The markup that such hosts write into system and assistant text."""
    family = _family(template, added, declared) or _JSON_TOOLS
    return {*family.inner, *(() if family is _HARMONY else (family.start, family.end))} - {""}


def host_format(template: str, added: Collection[str], declared: str) -> ToolCallFormat | None:
    own = _family(template, added, declared)
    found = {"tool_parser_type": "harmony" if own is _HARMONY else declared or None}
    if own and own.name not in _UNKNOWN_TO_HOSTS and (declared or own.spoken_by(template)):
        found |= {"call_start": own.start, "call_end": own.end}
    if all(marker in template for marker in _RESPONSE):
        found |= {"response_start": _RESPONSE[0], "response_end": _RESPONSE[1]}
    return ToolCallFormat(**found) if any(found.values()) else None
