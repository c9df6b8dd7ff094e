"""Constrained tool calls: each family's syntax, as a grammar and as that grammar's reader.

mlx-lm's parsers guess at types and trim strings, which could undo what the grammar enforced. So a
constrained call is read back by the layout that wrote it.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from mlx_driver.backends.grammar.lark import Lark, quote
from mlx_driver.backends.grammar.schema import DEFINITIONS, Schema, enforceable, walk
from mlx_driver.backends.grammar.tool_parsers import sendable
from mlx_driver.utils.chat.dialect import CONSTRAIN, MESSAGE, Dialect
from mlx_driver.utils.chat.markup import Call
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import LIMITS


@dataclass(frozen=True)
class Layout:
    """What stands between a call's markers. NAME is the tool's name, or in `key` a parameter's."""

    head: str
    tail: str = ""
    # Without a key, the arguments are one JSON object.
    key: str = ""
    value_end: str = ""
    separator: str = ""
    # What stands on both sides of a string, which is written unescaped. None means JSON.
    quote: str | None = ""


_JSON = Layout('\n{"name": "NAME", "arguments": ', "}\n")
_MISTRAL_LIST = Layout('[{"name": "NAME", "arguments": ', "}]")
_LAYOUTS = {
    "json_tools": _JSON,
    "harmony": Layout(f"NAME {CONSTRAIN}json{MESSAGE}"),
    "mistral": Layout("NAME[ARGS]"),
    "kimi_k2": Layout(
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>", "<|tool_call_end|>"
    ),
    "kimi_k3": Layout(
        '<|open|>call tool="NAME" index="1"<|sep|><|open|>json type="object"<|sep|>',
        "<|close|>json<|sep|><|close|>call<|sep|>",
    ),
    "qwen3_coder": Layout(
        "\n<function=NAME>\n", "</function>\n", "<parameter=NAME>\n", "\n</parameter>\n"
    ),
    "glm47": Layout("NAME", "", "<arg_key>NAME</arg_key><arg_value>", "</arg_value>"),
    "longcat": Layout(
        "NAME\n",
        "",
        "<longcat_arg_key>NAME</longcat_arg_key>\n<longcat_arg_value>",
        "</longcat_arg_value>\n",
    ),
    "minimax_m2": Layout(
        '\n<invoke name="NAME">\n', "</invoke>\n", '<parameter name="NAME">', "</parameter>\n"
    ),
    "minicpm5": Layout('"NAME">', "", '<param name="NAME">', "</param>"),
    "muse_spark": Layout(
        '\n<atem:invoke name="NAME">\n',
        "</atem:invoke>\n",
        '<atem:parameter name="NAME">',
        "</atem:parameter>\n",
    ),
    "gemma4": Layout("call:NAME{", "}", "NAME:", separator=",", quote='<|"|>'),
    "function_gemma": Layout("call:NAME{", "}", "NAME:", separator=",", quote="<escape>"),
    "pythonic": Layout("[NAME(", ")]", "NAME=", separator=", ", quote=None),
}
_SIMPLE_NAME = re.compile(r"[\w.-]+")
_DEFINED = tuple(f"#/{key}/" for key in DEFINITIONS)
_DECODER = json.JSONDecoder()


class CallSyntax:
    """How one tool is called, from after the call's start marker to the end of the reply."""

    def __init__(self, dialect: Dialect, name: str, parameters: Schema, has_args: bool) -> None:
        """`has_args` is whether the vocabulary has the [ARGS] token of Mistral's later models."""
        if parameters.get("type", "object") != "object":
            raise DriverError("a tool's parameters must describe an object")
        self._name = name
        self._schema: Schema = enforceable(parameters) | {"type": "object"}
        if self._schema.keys() == {"type", "properties"} and not self._schema["properties"]:
            self._schema["additionalProperties"] = False
        layout = _LAYOUTS[dialect.family.name]
        if dialect.family.name == "mistral" and not has_args:
            layout = _MISTRAL_LIST
        self._layout = _JSON if layout.key and not _separable(self._schema) else layout
        self._written_name = quote(name)[1:-1]
        self._tail = self._layout.tail + ("" if dialect.harmony else dialect.family.end)

    def write(self, lark: Lark) -> str:
        layout = self._layout
        arguments = self._write_parameters(lark) if layout.key else lark.json(self._schema)
        head = lark.markup(layout.head, self._written_name)
        return lark.rule(f"{head} {arguments} {lark.markup(self._tail)}")

    def read(self, body: str) -> Call | None:
        head = self._layout.head.replace("NAME", self._written_name)
        if not body.startswith(head):
            return None
        read = self._read_parameters if self._layout.key else _read_json
        try:
            arguments, end = read(body, len(head))
            return (
                (self._name, sendable(arguments))
                if body[end:].strip(" \t\r\n") == self._tail.strip()
                else None
            )
        except (ValueError, RecursionError):
            return None

    def _write_parameters(self, lark: Lark) -> str:
        # Built from the last parameter back: `first` starts a list, `rest` continues one.
        first = rest = '""'
        separator = lark.markup(self._layout.separator)
        required = self._schema.get("required", [])
        for key, schema in reversed(self._schema["properties"].items()):
            entry = lark.rule(f"{lark.markup(self._layout.key, key)} {self._value(lark, schema)}")
            if key in required:
                first, rest = lark.rule(f"{entry} {rest}"), lark.rule(f"{separator} {entry} {rest}")
            else:
                first = lark.rule(f"{entry} {rest} | {first}")
                rest = lark.rule(f"({separator} {entry})? {rest}")
        return first

    def _value(self, lark: Lark, schema: Schema) -> str:
        layout = self._layout
        if layout.quote is None or not self._unescaped(schema):
            refers = any("$ref" in node for node in walk(schema))
            shared = {key: self._schema[key] for key in DEFINITIONS if key in self._schema}
            value = lark.json(schema | shared if refers else schema)
            return f"{value} {lark.markup(layout.value_end)}"
        closer = layout.quote + layout.value_end
        if "enum" in schema:
            text = " | ".join(map(quote, schema["enum"]))
        else:
            sizes = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            text = f"/(?s:.{{{sizes}}})/ & ~(/(?s:.*)/ {quote(closer.strip())} /(?s:.*)/)"
        # The lexer never backs up, so a closer made of text must be in the string's own terminal.
        pieces = lark.vocabulary.pieces(closer)
        glued = lark.sequence([pieces.pop(0)]) if isinstance(pieces[0], str) else ""
        string = lark.terminal(f"({text}) {glued}")
        return f"{lark.markup(layout.quote)} {string} {lark.sequence(pieces)}"

    def _unescaped(self, schema: Schema) -> bool:
        """Whether the value is a string whose rules can be said without JSON around it."""
        if self._layout.quote is None or schema.get("type") != "string":
            return False
        values = schema.get("enum")
        if schema.keys() == {"type", "enum"} and isinstance(values, list) and values:
            return all(isinstance(value, str) and value and "<" not in value for value in values)
        sizes = [value for key, value in schema.items() if key in ("minLength", "maxLength")]
        return len(schema) == 1 + len(sizes) and all(type(size) is int for size in sizes)

    def _read_parameters(self, body: str, at: int) -> tuple[dict[str, Any], int]:
        layout = self._layout
        arguments: dict[str, Any] = {}
        for key, schema in self._schema["properties"].items():
            opener = (layout.separator if arguments else "") + layout.key.replace("NAME", key)
            if not body.startswith(opener, at):
                continue
            at += len(opener)
            if layout.quote is not None and self._unescaped(schema):
                start = at + len(layout.quote)
                end = body.index(layout.quote + layout.value_end, start)
                arguments[key], at = body[start:end], end + len(layout.quote)
            else:
                arguments[key], at = _read_json(body, at)
            at = body.index(layout.value_end, at) + len(layout.value_end)
        return arguments, at


def _read_json(body: str, at: int) -> tuple[Any, int]:
    while body[at : at + 1].isspace():
        at += 1
    return _DECODER.raw_decode(body, at)


def _separable(schema: Schema) -> bool:
    """Whether `schema` is a list of named parameters, each of which can be checked alone."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and schema.keys()
        <= {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
        and schema.get("additionalProperties", False) is False
        and all(isinstance(key, str) and key in properties for key in required)
        and all(_SIMPLE_NAME.fullmatch(k) and isinstance(v, dict) for k, v in properties.items())
        # Each parameter gets its own copy of the definitions.
        and len(properties) * len(json.dumps([schema.get(key) for key in DEFINITIONS]))
        <= LIMITS.schema_bytes
        and all(str(node["$ref"]).startswith(_DEFINED) for node in walk(schema) if "$ref" in node)
    )
