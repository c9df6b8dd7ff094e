"""Writes a reply's grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backs up. So of two terminals that may come next, one must not go on
with what follows the other.
"""

import json
from collections.abc import Mapping

from mlx_driver.backends.grammar.vocabulary import Vocabulary
from mlx_driver.utils.chat.calls import pattern
from mlx_driver.utils.chat.calls.pattern import GAP, ID, ID_REGEX

ANY_TEXT = "/(?s:.*)/"
# Enough for any usual layout, and too little for a weak model to get lost in.
_GAP = r"/([ \t]{1,16}|(\r?\n){1,2}[ \t]{0,32})?/"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(source: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(source, 'dw')}/" if source else quote("")


def either(expressions: list[str]) -> str:
    distinct = list(dict.fromkeys(expressions))
    return distinct[0] if len(distinct) == 1 else f"({' | '.join(distinct)})"


class Lark:
    """A grammar being written. Its methods return expressions for use in rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._others: list[dict[str, str]] = []
        self.control_ids: set[int] = set()

    def name(self, kind: str = "r") -> str:
        """A name for a rule that is defined later."""
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name

    def rule(self, body: str, kind: str = "r") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = self.define(self.name(kind), body)
        return self._names[kind, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def text(self, markup: str, slots: Mapping[str, str] = {}) -> str:
        """A pattern that has no control token, for use in a terminal."""
        known = {GAP: _GAP, ID: regex(ID_REGEX), **slots}
        return " ".join(known.get(piece) or quote(piece) for piece in pattern.pieces(markup))

    def markup(self, markup: str, slots: Mapping[str, str] = {}) -> str:
        """A pattern with its control tokens. `slots` has a terminal's expression for each slot."""
        return self.sequence(self.vocabulary.pieces(markup), slots)

    def sequence(self, pieces: list[str | int], slots: Mapping[str, str] = {}) -> str:
        self.control_ids.update(piece for piece in pieces if isinstance(piece, int))
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else self.terminal(self.text(piece, slots))
            for piece in pieces
        )

    def other(self, grammar: str) -> str:
        """A whole grammar of the caller's."""
        self._others.append({"name": (name := self.name("g")), "lark_grammar": grammar})
        return f"@{name}"

    def source(self, alternatives: list[str]) -> str:
        text = "\n".join([f"start: {' | '.join(alternatives)}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": text}, *self._others]})
