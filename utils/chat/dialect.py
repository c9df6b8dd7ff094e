"""How a model marks reasoning and tool calls, read from its template and vocabulary."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct


class ToolCallFormat(Struct, frozen=True, omit_defaults=True):
    """The `tool_call_format` member of capabilities."""

    tool_parser_type: str | None = None
    call_start: str | None = None
    call_end: str | None = None
    response_start: str | None = None
    response_end: str | None = None


@dataclass(frozen=True)
class Family:
    """A tool-call syntax, named after the mlx-lm module that parses it."""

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


class Block(NamedTuple):
    """How reasoning opens and closes, and what separates it from the answer."""

    start: str
    end: str
    gap: str


def _pairs(*tags: str) -> tuple[str, ...]:
    return tuple(f"<{slash}{tag}>" for tag in tags for slash in ("", "/"))


CHANNEL, MESSAGE, CONSTRAIN = "<|channel|>", "<|message|>", "<|constrain|>"
ASSISTANT, END = "<|start|>assistant", "<|end|>"
HARMONY = Family(
    "harmony", "to=functions.", "<|call|>", (CHANNEL, MESSAGE, CONSTRAIN), re.escape(CHANNEL)
)
JSON_TOOLS = Family("json_tools", "<tool_call>", "</tool_call>")
PYTHONIC = Family(
    "pythonic", "<|tool_call_start|>", "<|tool_call_end|>", sign=r"<\|tool_(call|list)_start\|>"
)
KIMI_K3 = Family("kimi_k3", "<|open|>tools<|sep|>", "<|close|>tools<|sep|>")
# In order of precedence: several families share <tool_call>.
FAMILIES = (
    HARMONY,
    Family("minimax_m2", "<minimax:tool_call>", "</minimax:tool_call>"),
    Family("gemma4", "<|tool_call>", "<tool_call|>", ('<|"|>',)),
    Family("function_gemma", "<start_function_call>", "<end_function_call>", ("<escape>",)),
    Family(
        "longcat",
        "<longcat_tool_call>",
        "</longcat_tool_call>",
        _pairs("longcat_arg_key", "longcat_arg_value"),
    ),
    Family("glm47", "<tool_call>", "</tool_call>", _pairs("arg_key", "arg_value"), "<arg_key>"),
    PYTHONIC,
    Family("qwen3_coder", "<tool_call>", "</tool_call>", sign=r"<tool_call>(\\n|\n)<function="),
    Family(
        "kimi_k2",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    Family(
        "minicpm5",
        "<function name=",
        "</function>",
        ("<function", "<param", "</param>"),
        '<param name="',
    ),
    Family("mistral", "[TOOL_CALLS]", "", ("[ARGS]", "[CALL_ID]")),
    Family("muse_spark", "<atem:function_calls>", "</atem:function_calls>"),
    KIMI_K3,
    JSON_TOOLS,
)
_BY_NAME = {family.name: family for family in FAMILIES}
_BY_NAME["laguna"] = _BY_NAME["glm47"]
# Hosts have no parser for these, and send tools whenever call_start is set.
_UNKNOWN_TO_HOSTS = ("minicpm5", "muse_spark", "kimi_k3")

_XTML = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
_XTML_WRAPPERS = ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>")
_THINKING = (
    ("<think>", "</think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|think:start|>", "<|think:end|>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|thinking|>", "</thinking>"),
)
_RESPONSE = ("<tool_response>", "</tool_response>")
_READS_TOOLS = re.compile(r"\{[{%][^}]*?\btools\b")


@dataclass(frozen=True)
class Dialect:
    # JSON_TOOLS when the model has no syntax of its own.
    family: Family
    # Whether the template shows the model both a request's tools and `family`.
    knows_tools: bool
    # What opens and closes a thinking block. Harmony has channels instead.
    thinking: tuple[str, str] | None
    # Models that never think often share a vocabulary with ones that do. Their templates differ.
    reasons: bool
    # Markers around the answer that are no part of it: opening it, then closing it.
    wrappers: tuple[str, ...]
    # What system and assistant text may carry. None starts or ends a turn.
    markers: frozenset[str]
    tool_call_format: ToolCallFormat | None

    @property
    def harmony(self) -> bool:
        return self.family is HARMONY

    @property
    def block(self) -> Block | None:
        if self.harmony:
            return Block(f"{CHANNEL}analysis{MESSAGE}", END, ASSISTANT)
        if self.thinking is None:
            return None
        return Block(*self.thinking, "\n\n" if self.thinking == _THINKING[0] else "")

    @property
    def answer_start(self) -> str:
        """The markup that the model writes ahead of its answer."""
        return f"{CHANNEL}final{MESSAGE}" if self.harmony else "".join(self.wrappers[:1])

    @property
    def call_start(self) -> str:
        """The markup that the model writes ahead of a call."""
        return f"{CHANNEL}commentary {HARMONY.start}" if self.harmony else self.family.start

    @classmethod
    def detect(
        cls, template: str | None, added_tokens: Collection[str], tokenizer_config: dict[str, Any]
    ) -> "Dialect":
        template = template or ""
        declared = tokenizer_config.get("tool_parser_type")
        declared = declared if isinstance(declared, str) else None
        xtml = all(token in added_tokens for token in _XTML)
        own = _BY_NAME.get(declared or "") or _find_family(template, added_tokens, xtml)
        knows_tools = own is HARMONY or bool(own and _READS_TOOLS.search(template))
        family = own if own and knows_tools else JSON_TOOLS
        thinking = _find_thinking(template, added_tokens, xtml)

        markers = {*(thinking or ())}
        for spoken in (family, own or family):
            markers |= {*spoken.inner, *(() if spoken is HARMONY else (spoken.start, spoken.end))}
        if "<channel|>" in markers:
            markers.add("<|channel>")
        return cls(
            family,
            knows_tools,
            thinking,
            family is HARMONY or xtml or any(marker in template for marker in thinking or ()),
            _XTML_WRAPPERS if xtml else (),
            frozenset(markers - {""}),
            _host_format(template, own, declared),
        )


def _find_family(template: str, added: Collection[str], xtml: bool) -> Family | None:
    for family in FAMILIES:
        if family.spoken_by(template):
            return family
    if xtml:
        return KIMI_K3
    return PYTHONIC if PYTHONIC.start in added and PYTHONIC.end in added else None


def _find_thinking(template: str, added: Collection[str], xtml: bool) -> tuple[str, str] | None:
    for start, end in _THINKING:
        if (start in added and end in added) or start in template or end in template:
            return start, end
    if "<|channel>" in added and "<channel|>" in added:
        return "<|channel>thought", "<channel|>"
    return ("<|open|>think<|sep|>", "<|close|>think<|sep|>") if xtml else None


def _host_format(template: str, own: Family | None, declared: str | None) -> ToolCallFormat | None:
    found: dict[str, str | None] = {"tool_parser_type": "harmony" if own is HARMONY else declared}
    if own and own.name not in _UNKNOWN_TO_HOSTS and (declared or own.spoken_by(template)):
        found |= {"call_start": own.start, "call_end": own.end}
    if all(marker in template for marker in _RESPONSE):
        found |= {"response_start": _RESPONSE[0], "response_end": _RESPONSE[1]}
    return ToolCallFormat(**found) if any(found.values()) else None
