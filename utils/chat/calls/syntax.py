"""The description of a call syntax. The grammar, the reader and `write` all follow it.

A reply's calls are `start`, then calls with `between` them, then `end`. A call is one of `heads`,
its arguments, and `tail`. Each of these is a pattern, spaced as the template writes it.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mlx_driver.utils.chat.calls.pattern import GAP, ID, KEY, NAME, loosen

KINDS = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
Call = tuple[str, dict[str, Any]]


class Words(NamedTuple):
    true: str = "true"
    false: str = "false"
    null: str = "null"


JSON_WORDS, PYTHON_WORDS = Words(), Words("True", "False", "None")


def kind_of(value: Any) -> str:
    """The JSON Schema type of a value."""
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
    return "null" if value is None else kinds.get(type(value), "array")


@dataclass(frozen=True)
class Notation:
    """How objects and arrays are written: as JSON, as Python prints them, or much like those."""

    # Between `"` or `'` a string has escapes. Between any other quote it stands as it is.
    quote: str = '"'
    key_quote: str = '"'
    colon: str = ": "
    comma: str = ", "
    words: Words = JSON_WORDS

    def write(self, value: Any, words: Words | None = None) -> str:
        if isinstance(value, dict):
            members = (
                _quoted(k, self.key_quote) + self.colon + self.write(v) for k, v in value.items()
            )
            return f"{{{self.comma.join(members)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write, value))}]"
        if isinstance(value, str):
            return _quoted(value, self.quote)
        text = json.dumps(value)
        return dict(zip(JSON_WORDS, words or self.words, strict=True)).get(text, text)


def _quoted(text: str, quote: str) -> str:
    if quote == '"':
        return json.dumps(text, ensure_ascii=False)
    return repr(text) if quote == "'" else quote + text + quote


@dataclass(frozen=True)
class Form:
    """What stands around one parameter's value, for values of these kinds."""

    before: str
    after: str
    kinds: frozenset[str]
    # Whether a string stands here as it is. Any other value is in the syntax's notation.
    raw: bool = False

    @property
    def bare(self) -> bool:
        """Whether only the tool's schema tells a string from a value that reads the same."""
        return self.raw and len(self.kinds) > 1

    @cached_property
    def opener(self) -> str:
        """`before` in any spacing, but for whitespace that a raw string would be taken to own."""
        opener = loosen(self.before)
        if not self.bare:
            opener = re.sub(f"({KEY}[:=]){GAP}?", rf"\1{GAP}", opener)
        return opener + self.before[len(self.before.rstrip()) :] if self.raw else opener

    @property
    def closer(self) -> str:
        """What ends a raw string, provided that another parameter or the call's tail follows."""
        return self.after.rstrip() or self.after


class Trigger(NamedTuple):
    """The start of a call. An anchored one counts only at the start of a message."""

    pattern: str
    anchored: bool = False


@dataclass(frozen=True)
class CallSyntax:
    triggers: tuple[Trigger, ...]
    # Ways to spell one thing, the template's own first.
    heads: tuple[str, ...]
    tail: str
    start: str = ""
    # None where a reply holds one call at most.
    between: str | None = None
    end: str = ""
    # The arguments are listed one by one in these forms, or without any are one object.
    forms: tuple[Form, ...] = ()
    separator: str = ""
    notation: Notation = Notation()
    # For a parameter's own value. Templates often print that as Python does, and nest JSON.
    words: Words = JSON_WORDS

    def loosen(self, markup: str) -> str:
        return loosen(markup, json=not self.forms)

    def any_key(self) -> str:
        """A regex for the name of a parameter that the tool does not list."""
        delimited = not self.forms[0].before.startswith(KEY)
        return r'[^\n<>"/][^\n<>"]*' if delimited else r"[A-Za-z0-9_.$@/-]+"

    def write(self, calls: Sequence[tuple[str, dict[str, Any] | str]]) -> str:
        """The text of some calls. Arguments that are a string are already written."""
        written = []
        for number, (name, arguments) in enumerate(calls):
            if not isinstance(arguments, str):
                arguments = self._arguments(arguments)
            spelled = name if self.forms else json.dumps(name, ensure_ascii=False)[1:-1]
            slots = {ord(NAME): spelled, ord(ID): str(number)}
            written.append(self.heads[0].translate(slots) + arguments + self.tail.translate(slots))
        return (
            self.start + ("\n" if self.between is None else self.between).join(written) + self.end
        )

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if not self.forms:
            return self.notation.write(arguments)
        parameters = []
        for key, value in arguments.items():
            form = next(form for form in self.forms if kind_of(value) in form.kinds)
            raw = form.raw and isinstance(value, str)
            text = value if raw else self.notation.write(value, self.words)
            parameters.append(form.before.replace(KEY, key) + text + form.after.replace(KEY, key))
        return self.separator.join(parameters)
