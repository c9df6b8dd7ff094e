"""Writes the shapes of a schema as rules, in JSON or in a call syntax's own notation."""

import json
from collections import deque
from collections.abc import Sequence

from mlx_driver.backends.grammar.lark import Lark, either, quote, regex
from mlx_driver.backends.grammar.lists import TRACKED, Members, members_rule, repeated
from mlx_driver.backends.grammar.schema.shapes import (
    Array,
    Choice,
    Constants,
    Object,
    Others,
    Scalar,
    Shape,
)
from mlx_driver.backends.grammar.strings import is_free, raw_string, searching, text_of
from mlx_driver.utils.chat.calls.pattern import GAP, KEY
from mlx_driver.utils.chat.calls.syntax import Notation, Words

_PYTHON_STRING = r"""'([^'\\\n]|\\["'\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5})*'"""
_IN_KEY = {'"': r'[^"\\\x00-\x1f]', "'": r"[^'\\\x00-\x1f]"}
# A colon ends such a key if a value may start after it.
_IN_BARE_KEY = r"""([^\s:,{}\[\]<"']|:[/a-eg-mo-su-z])"""


def _in_json(value: object) -> list[str]:
    return [json.dumps(value, ensure_ascii=escaped) for escaped in (False, True)]


class Values:
    """With one spelling for each separator, the text between two values is forced. If `loose`, the
    model spaces it as it likes."""

    def __init__(self, lark: Lark, notation: Notation, *, loose: bool, any_order: bool) -> None:
        self._lark = lark
        self._notation = notation
        self._loose = loose
        self._any_order = any_order
        self._rules: dict[Choice, str] = {}
        self._pending: deque[Choice] = deque()
        self._gap = GAP * loose
        self._comma = lark.markup(f"{GAP},{GAP}" if loose else notation.comma)
        self._colon = f"{GAP}:{GAP}" if loose else notation.colon
        # Python prints a string that holds an apostrophe as JSON would.
        self._key_quotes = [notation.key_quote, *['"'] * (notation.key_quote == "'")]

    def of(self, shapes: Sequence[Shape], words: Words | None = None) -> str:
        """An expression for a value of any of these shapes."""
        expression = self._any_of(shapes, words or self._notation.words)
        while self._pending:  # References may chain further than the interpreter can recurse.
            choice = self._pending.popleft()
            self._lark.define(
                self._rules[choice], self._any_of(choice.shapes, self._notation.words)
            )
        return expression

    def key(self, others: Others, taken: Sequence[str], character: str) -> str:
        """A terminal's expression for the name of a property that its object does not list."""
        unlike = [*map(quote, taken), *filter(None, map(searching, others.excluded))]
        exception = f" & ~({' | '.join(unlike)})" if unlike else ""
        return f"({text_of(others.names, character)}{exception})"

    def _rule(self, choice: Choice) -> str:
        if choice not in self._rules:
            self._rules[choice] = self._lark.name()
            self._pending.append(choice)
        return self._rules[choice]

    def _any_of(self, shapes: Sequence[Shape], words: Words) -> str:
        lark, mark = self._lark, self._notation.quote
        strings = [shape for shape in shapes if shape.kind == "string" and mark not in "\"'"]
        ways = [raw_string(lark, strings, mark, mark)] if strings else []
        for shape in (shape for shape in shapes if shape not in strings):
            if isinstance(shape, Constants):
                ways.append(self._constants(shape.values, words))
            elif isinstance(shape, Scalar):
                ways.append(self._scalar(shape))
            else:
                ways.append(self._array(shape) if isinstance(shape, Array) else self._object(shape))
        return either(ways)

    def _constants(self, values: Sequence[object], words: Words) -> str:
        texts = [self._notation.write(value, words) for value in values]
        if self._loose or self._notation.quote == "'":
            texts += [text for value in values for text in _in_json(value)]
        return self._lark.terminal(either(list(map(quote, texts))))

    def _scalar(self, shape: Scalar) -> str:
        lark = self._lark
        options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": self._loose}
        in_json = lark.rule("%json " + json.dumps(shape.rules | {"x-guidance": options}))
        if shape.kind != "string" or self._notation.quote != "'":
            return in_json
        plain = f'''"'" {text_of(shape.rules, _IN_KEY["'"])} "'"'''
        return either([in_json, lark.terminal(regex(_PYTHON_STRING) if is_free(shape) else plain)])

    def _array(self, shape: Array) -> str:
        lark, comma = self._lark, self._comma
        opener, closer = lark.markup(f"[{self._gap}"), lark.markup(f"{self._gap}]")
        if items := self._distinct_items(shape):
            members = Members(
                [(i, False) for i in items], [], comma, closer, shape.least, shape.most
            )
            return f"{opener} {members_rule(lark, members, any_order=True)}"
        size, rest = int(min(len(shape.prefix), shape.most)), ""
        if shape.most > size:
            rest = repeated(self._rule(shape.rest), comma, shape.least - size, shape.most - size)
        for index in reversed(range(size)):
            more = f"({comma} {rest}){'?' * (shape.least <= index + 1)}" if rest else ""
            rest = lark.rule(f"{self._rule(shape.prefix[index])} {more}")
        items_rule = f"({rest}){'?' * (shape.least == 0)}" if rest else ""
        return f"{opener} {items_rule} {closer}"

    def _distinct_items(self, shape: Array) -> list[str]:
        """An expression for each item of a set, if it has few enough to choose from."""
        listed = [each for each in shape.rest.shapes if isinstance(each, Constants)]
        if not shape.unique or shape.prefix or len(listed) < len(shape.rest.shapes):
            return []
        singles = [Constants(each.kind, [value]) for each in listed for value in each.values]
        if not shape.least <= len(singles) <= TRACKED:
            return []
        return [self._any_of([single], self._notation.words) for single in singles]

    def _object(self, shape: Object) -> str:
        lark = self._lark
        listed = [
            (f"{self._listed_key(name)} {self._rule(choice)}", name in shape.required)
            for name, choice in shape.properties.items()
        ]
        others = [
            f"{self._other_key(each, shape.taken)} {self._rule(each.value)}"
            for each in shape.others
        ]
        closer = lark.markup(f"{self._gap}}}")
        members = Members(listed, others, self._comma, closer, shape.least, shape.most)
        opener = lark.markup(f"{{{self._gap}")
        return f"{opener} {members_rule(lark, members, any_order=self._any_order)}"

    def _listed_key(self, name: str) -> str:
        if self._notation.key_quote in _IN_KEY:
            spellings = [Notation(quote=mark).write(name) for mark in self._key_quotes]
            spellings += _in_json(name) * self._loose
            return self._lark.markup(KEY + self._colon, {KEY: either(list(map(quote, spellings)))})
        return self._key_markup(self._notation.key_quote, quote(name))

    def _other_key(self, others: Others, taken: Sequence[str]) -> str:
        keys = []
        for mark in self._key_quotes:
            character = _IN_KEY.get(mark, _IN_BARE_KEY)
            if mark == '"' and others.names == {"type": "string"} and not others.excluded:
                # Those escapes give a name one spelling, so it cannot pass for a listed one.
                spelled = [Notation().write(name)[1:-1] for name in taken]
                name = self.key(others, spelled, rf'({character}|\\["\\nt])')
            else:
                name = self.key(others, taken, character)
            keys.append(self._key_markup(mark, name if mark else f"({name} & /(?s:.+)/)"))
        return either(keys)

    def _key_markup(self, mark: str, name: str) -> str:
        return self._lark.markup(mark + KEY + mark + self._colon, {KEY: name})
