"""Syntaxes that cannot be learned, because their templates show a model no call, or only one of
the ways in which it writes them."""

from collections.abc import Collection
from dataclasses import replace

from mlx_driver.utils.chat.calls.pattern import ID, KEY, NAME
from mlx_driver.utils.chat.calls.syntax import KINDS, PYTHON_WORDS, CallSyntax, Form, Trigger

CHANNEL, MESSAGE, CONSTRAIN = "<|channel|>", "<|message|>", "<|constrain|>"
_PYTHON_TAG = "<|python_tag|>"
_OBJECT = f'{{"name": "{NAME}", "arguments": '

# Hermes's, which is also what a model that knows no syntax is taught.
TAGGED_JSON = CallSyntax(
    (Trigger("<tool_call>"),), (f"<tool_call>\n{_OBJECT}",), "}\n</tool_call>", between="\n"
)
# A model that was only just taught that often leaves out the tags.
UNTAGGED_JSON = CallSyntax(
    (),
    tuple(
        f'{tag}{{{kind}"name": "{NAME}", "{key}": '
        for tag in ("", _PYTHON_TAG)
        for kind in ("", '"type": "function", ')
        for key in ("arguments", "parameters")
    ),
    "}",
)
# The recipient may stand before or after the channel, and the content type in several ways.
HARMONY = CallSyntax(
    (
        Trigger(f"{CHANNEL}commentary to=functions."),
        Trigger(f"{CHANNEL}analysis to=functions."),
        Trigger(" to=functions.", anchored=True),
    ),
    tuple(
        f"{header}{content_type}{MESSAGE}"
        for header in (
            f"{CHANNEL}commentary to=functions.{NAME}",
            f" to=functions.{NAME}{CHANNEL}commentary",
            f"{CHANNEL}analysis to=functions.{NAME}",
            f" to=functions.{NAME}{CHANNEL}analysis",
        )
        for content_type in (f" {CONSTRAIN}json", f" {CONSTRAIN} json", " json", " code", "")
    ),
    "",
)


def _list_of(head: str, tail: str, start: str, end: str) -> CallSyntax:
    return CallSyntax((Trigger(start),), (head,), tail, f"{start}[", ", ", f"]{end}")


_PYTHONIC = replace(
    _list_of(f"{NAME}(", ")", "<|tool_call_start|>", "<|tool_call_end|>"),
    forms=(Form(f"{KEY}=", "", KINDS),),
    separator=", ",
    words=PYTHON_WORDS,
)
_KIMI = CallSyntax(
    (Trigger("<|tool_calls_section_begin|>"),),
    (f"<|tool_call_begin|>functions.{NAME}:{ID}<|tool_call_argument_begin|>",),
    "<|tool_call_end|>",
    "<|tool_calls_section_begin|>",
    "",
    "<|tool_calls_section_end|>",
)
_BY_PARSER_TYPE = {"json_tools": TAGGED_JSON, "pythonic": _PYTHONIC, "kimi_k2": _KIMI}
_GRANITE = _list_of(_OBJECT, "}", "<|tool_call|>", "")


def announced(prompt: str, source: str, added: Collection[str], declared: str) -> CallSyntax | None:
    """The syntax of a model whose template lists tools, as in `prompt`, but renders no call."""
    if declared in _BY_PARSER_TYPE:
        return _BY_PARSER_TYPE[declared]
    for syntax in (TAGGED_JSON, _GRANITE, _KIMI, _PYTHONIC):
        if any(syntax.triggers[0].pattern in text for text in (prompt, source)):
            return syntax
    pythonic = _PYTHONIC.triggers[0].pattern in added or "<|tool_list_start|>" in prompt
    return _PYTHONIC if pythonic else None


def with_habits(syntax: CallSyntax, added: Collection[str]) -> CallSyntax:
    """Llama 3's template writes a call as a bare object. The model may tag it, or give its type."""
    head = syntax.heads[0]
    if syntax.start or not head.startswith('{"name"'):
        return syntax
    heads: tuple[str, ...] = (head, f'{{"type": "function", {head[1:]}')
    triggers = (*syntax.triggers, Trigger('{"type": "function"', anchored=True))
    if _PYTHON_TAG in added:
        heads += tuple(_PYTHON_TAG + each for each in heads)
        triggers += (Trigger(_PYTHON_TAG),)
    return replace(syntax, heads=heads, triggers=triggers)
