"""Writes the grammar of tool calls, by the description of their syntax."""

import re
from collections.abc import Mapping, Sequence

from mlx_driver.backends.grammar.functions import Function
from mlx_driver.backends.grammar.lark import Lark, either, quote, regex
from mlx_driver.backends.grammar.lists import Members, members_rule
from mlx_driver.backends.grammar.schema.shapes import Object, Shape
from mlx_driver.backends.grammar.strings import is_free, raw_string
from mlx_driver.backends.grammar.values import Values
from mlx_driver.utils.chat.calls.pattern import GAP, KEY, NAME
from mlx_driver.utils.chat.calls.reader import spellings
from mlx_driver.utils.chat.calls.syntax import CallSyntax, Form, Notation

_JSON_JOINTS = re.compile(f'(?<=[{{,:][{GAP} ])|(?<=[{{[])(?=["{{])|(?<=")(?={GAP}?,)')
_OPENERS = {"object": "{", "array": "["}


class Calls:
    """The arguments come in any order. If `loose`, the model also spaces a call as it likes."""

    def __init__(self, lark: Lark, syntax: CallSyntax, *, loose: bool) -> None:
        self._lark = lark
        self._syntax = syntax
        self._loose = loose
        self._values = Values(lark, syntax.notation, loose=loose, any_order=True)
        # Where the syntax has raw strings in single quotes, only double quotes have escapes.
        raw = any(form.raw for form in syntax.forms)
        self._strings = (
            Values(lark, Notation(), loose=loose, any_order=True) if raw else self._values
        )
        sequels = (syntax.separator + "".join(f.before for f in syntax.forms[:1]), syntax.tail)
        self._followers = "".join(text.lstrip()[:1] for text in sequels)
        self._openers = [form.opener if loose else form.before for form in syntax.forms]
        # What the forms' openers share is one terminal, so that no form cuts another short.
        self._shared = self._openers[0] if self._openers else ""
        while not all(self._splits(opener, self._shared) for opener in self._openers):
            self._shared = self._shared[:-1]

    def write(self, functions: Mapping[str, Function], *, parallel: bool) -> str:
        lark, syntax = self._lark, self._syntax
        firsts, laters = [], []
        for name, function in functions.items():
            slots = {NAME: either(list(map(quote, spellings(name))))}
            rest = lark.rule(f"{self._arguments(function)} {self._markup(syntax.tail, slots)}")
            for head in syntax.heads:
                firsts.append(f"{self._opening(syntax.start + head, slots)} {rest}")
                if parallel and syntax.between is not None:
                    laters.append(f"{self._markup(syntax.between + head, slots)} {rest}")
        more = f"{lark.rule(' | '.join(laters))}*" if laters else ""
        return f"{lark.rule(' | '.join(firsts))} {more} {self._markup(syntax.end)}"

    def _spaced(self, markup: str) -> str:
        return self._syntax.loosen(markup) if self._loose else markup

    def _markup(self, markup: str, slots: Mapping[str, str] = {}) -> str:
        return self._lark.markup(self._spaced(markup), slots)

    def _opening(self, markup: str, slots: Mapping[str, str]) -> str:
        """Whitespace at the start of a reply must not commit it to a call."""
        spaced = self._spaced(markup)
        spaced = spaced if markup[0].isspace() else spaced.lstrip(GAP)
        # A call with no marker may start as a JSON answer does, so it must have the same terminals.
        terminals = _JSON_JOINTS.split(spaced) if markup[0] in "{[" else [spaced]
        return " ".join(self._lark.markup(terminal, slots) for terminal in terminals)

    def _arguments(self, function: Function) -> str:
        if self._syntax.forms:
            return either(list(map(self._parameters, function.shapes)))
        return f"{self._lark.markup(GAP * self._loose)} {self._values.of(function.shapes)}"

    def _parameters(self, shape: Object) -> str:
        listed = [
            (self._parameter(quote(name), choice.shapes), name in shape.required)
            for name, choice in shape.properties.items()
        ]
        any_key = regex(self._syntax.any_key())
        others = [
            self._parameter(
                f"({self._values.key(o, shape.taken, '.')} & {any_key})", o.value.shapes
            )
            for o in shape.others
        ]
        separator = self._markup(self._syntax.separator)
        members = Members(listed, others, separator, '""', shape.least, shape.most)
        return members_rule(self._lark, members, any_order=True)

    def _parameter(self, key: str, shapes: Sequence[Shape]) -> str:
        lark, slots = self._lark, {KEY: key}
        ways = []
        for form, opener in zip(self._syntax.forms, self._openers, strict=True):
            own = opener.removeprefix(self._shared)
            fitting = [shape for shape in shapes if _fits(shape, form)]
            strings = [shape for shape in fitting if form.raw and shape.kind == "string"]
            # A bare string that may be any text covers every other value too.
            others = [] if any(map(is_free, strings)) else [s for s in fitting if s not in strings]
            spacing = "" if self._loose else lark.markup(form.after.removeprefix(form.closer))
            if strings:
                rivals = "".join({_OPENERS.get(shape.kind, "") for shape in others})
                string = raw_string(lark, strings, own, form.closer, slots, self._followers, rivals)
                ways.append(f"{string} {spacing}")
            if others:
                value = either(
                    [
                        (self._strings if s.kind == "string" else self._values).of(
                            [s], self._syntax.words
                        )
                        for s in others
                    ]
                )
                exact = f"{lark.markup(form.closer, slots)} {spacing}"
                after = exact if strings else self._markup(form.after, slots)
                gap = GAP * (self._loose and not form.raw)
                ways.append(f"{lark.markup(own + gap, slots)} {value} {after}")
        return lark.rule(f"{lark.markup(self._shared, slots)} {either(ways)}")

    def _splits(self, opener: str, start: str) -> bool:
        """Whether `opener` begins with `start`, and no control token lies across its end."""
        pieces = self._lark.vocabulary.pieces
        tokens = [
            p for text in (start, opener[len(start) :]) for p in pieces(text) if isinstance(p, int)
        ]
        return opener.startswith(start) and tokens == [
            p for p in pieces(opener) if isinstance(p, int)
        ]


def _fits(shape: Shape, form: Form) -> bool:
    return shape.kind in form.kinds or (shape.kind == "number" and "integer" in form.kinds)
