"""Learns a template's call syntax by rendering sample calls and comparing them.

The result counts only if it reads back other calls that the template writes.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlx_driver.utils.chat.calls.literals import Unreadable
from mlx_driver.utils.chat.calls.pattern import ID, KEY, NAME, SLOTS
from mlx_driver.utils.chat.calls.reader import CallReader
from mlx_driver.utils.chat.calls.scanner import Scanner
from mlx_driver.utils.chat.calls.syntax import (
    KINDS,
    Call,
    CallSyntax,
    Form,
    Notation,
    Trigger,
    Words,
    kind_of,
)
from mlx_driver.utils.chat.samples import Samples
from mlx_driver.utils.chat.traits import sample_id, sample_tool
from mlx_driver.utils.protocol.events import ToolCall, ToolCallDelta

_NAMES = ("zq_one", "zq_two", "zq_three")
_KEYS = ("zqa", "zqb")
_NUMBER = 7654321
_WORD = "zqword"
_HARD = "zq \"<a>\" & 'b' \\\n é qz"
_NESTED = {"zqinner": [_WORD, True, None]}
_OBJECT = re.compile(rf"""\{{\s*(["']){KEY}\1\s*:\s*{_NUMBER}\s*\}}""")
_NOTATION = re.compile(
    rf"\{{\s*(.*?)zqinner\1(\s*:\s*)\[\s*(.+?){_WORD}\3(,\s*)(true|True),\s*(null|None)\s*\]\s*\}}"
)
# A value of each kind, and how to find it. A form may name the kind too, so the last match counts.
_VALUES = (
    (_NUMBER + 0.5, re.compile(rf"{_NUMBER}\.5")),
    (True, re.compile("true|True")),
    (None, re.compile("null|None")),
    ([_NUMBER], re.compile(rf"\[\s*{_NUMBER}\s*\]")),
    (_NESTED, _NOTATION),
)


class _Unlearnable(Exception):
    """The samples do not fit the description of a syntax."""


def learn_syntax(samples: Samples, reasoning_end: str) -> CallSyntax | None:
    try:
        return _Learner(samples, reasoning_end).learn()
    except (_Unlearnable, Unreadable):
        return None


def written_calls(samples: Samples, reasoning_end: str, calls: Sequence[Call]) -> str:
    """What the model would write for `calls`, from their first marker on, by its template."""
    traits = samples.traits
    tools = [sample_tool(name) for name in dict(calls)]
    text = samples.own_part(samples.reply(traits.calling(calls), tools if traits.listing else None))
    if reasoning_end and reasoning_end in text.partition(calls[0][0])[0]:
        text = text.partition(reasoning_end)[2]
    # Some templates close an answer that has no words before they go on to the calls.
    closing = samples.common_start(text, samples.plain[1])
    if samples.tags(closing):
        text = text.removeprefix(closing).removeprefix("".join(samples.tags(samples.prompt)[-1:]))
    return text.lstrip("\n")


def read_back(syntax: CallSyntax, text: str, calls: Sequence[Call]) -> list[Call]:
    """The calls at the start of `text`, read as calls of tools that take `calls`' arguments."""
    scanner, parts = Scanner(text), list[ToolCall | ToolCallDelta]()
    scanner.ended = True
    functions = {name: _Example(arguments) for name, arguments in calls}
    next(CallReader(scanner, syntax, functions, parts.append).read(), None)
    return [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]


class _Example:
    """A tool whose parameters have the types of one call's arguments."""

    takes_others = False

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self.keys = list(arguments)

    def takes_text(self, key: str) -> bool:
        return isinstance(self._arguments.get(key), str)

    def takes_literals(self, key: str) -> bool:
        return not self.takes_text(key)

    def takes(self, key: str, value: Any) -> bool:
        return self.takes_literals(key)

    def problem(self, arguments: dict[str, Any]) -> None:
        return None


class _Learner:
    def __init__(self, samples: Samples, reasoning_end: str) -> None:
        self._samples = samples
        self._reasoning_end = reasoning_end

    def learn(self) -> CallSyntax:
        one = self._pattern([{_KEYS[0]: _NUMBER}])
        # Some templates write an object as JSON and a list as Python does, whose notation has both.
        shown = (_NOTATION.search(self._pattern([{_KEYS[0]: v}])) for v in (_NESTED, [_NESTED]))
        nested = max(filter(None, shown), key=lambda found: found[3] == "'", default=None)
        arguments = CallSyntax((), (), "")
        if nested:
            key_quote, colon, quote, comma, true, null = nested.groups()
            notation = Notation(quote, key_quote, colon, comma, _words(true, null))
            arguments = replace(arguments, notation=notation)
        if whole := _OBJECT.search(one):
            written = whole[0]
        else:
            written, arguments = self._parameters(arguments)
        syntax = self._frame(written, arguments)

        values = {"a": _HARD, "b": "12", "c": False, "d": -1.5, "e": _NESTED if nested else 0}
        calls: list[Call] = [(_NAMES[0], values), (_NAMES[1], {})]
        for proof in [calls[:1], calls[1:]] + [calls] * (syntax.between is not None):
            text = written_calls(self._samples, self._reasoning_end, proof)
            if json.dumps(read_back(syntax, text, proof), sort_keys=True) != json.dumps(
                proof, sort_keys=True
            ):
                raise _Unlearnable
        return syntax

    def _pattern(self, arguments: list[dict[str, Any]]) -> str:
        """Calls with these arguments, with slots for their names, keys and ids."""
        calls = list(zip(_NAMES, arguments, strict=False))
        text = written_calls(self._samples, self._reasoning_end, calls)
        for slot, words in ((NAME, _NAMES), (KEY, _KEYS), (ID, map(sample_id, range(3)))):
            text = re.sub("|".join(words), slot, text)
        return text

    def _frame(self, written: str, syntax: CallSyntax) -> CallSyntax:
        """Add all that lies around the arguments, which are `written` in each sample call."""
        samples = self._samples
        around = self._pattern([{_KEYS[0]: _NUMBER}] * 3).split(written)
        if len(around) == 4 and around[1] != around[2]:  # The calls are numbered.
            around = ["".join(ID if u.isdigit() else u for u in samples.units(t)) for t in around]
        if len(around) != 4 or around[1] != around[2] or samples.before_eos(around[1]) != around[1]:
            head, tail = _split(self._pattern([{_KEYS[0]: _NUMBER}]), written, 2)
            syntax = replace(syntax, heads=(head,), tail=self._without_ending(tail))
        else:
            first, following, _, last = around
            tail = samples.common_start(following, last)
            head = samples.common_end(first, following.removeprefix(tail))
            start = first.removesuffix(head)
            between = following.removeprefix(tail).removesuffix(head)
            # What only follows the last call, with nothing like it before the first, ends the turn.
            end = self._without_ending(last.removeprefix(tail)) if start.strip() else ""
            syntax = replace(
                syntax, heads=(head,), tail=tail, start=start, between=between, end=end
            )
        named = syntax.heads[0] if syntax.forms else syntax.heads[0] + syntax.tail
        if NAME not in named or NAME in syntax.start + syntax.end:
            raise _Unlearnable
        return replace(syntax, triggers=(self._trigger(syntax.start + syntax.heads[0]),))

    def _without_ending(self, text: str) -> str:
        """`text` less what ends every turn, which the model does not write or writes as its EOS."""
        samples, ending = self._samples, self._samples.plain[1]
        shared = samples.units(samples.common_end(text, ending))
        text = text.removesuffix("".join(shared))
        if text[-1:].isalnum():  # That word is the middle of a marker made of several tokens.
            text += "".join(shared[:1])
        for last in samples.tags(ending)[-1:]:
            text = text.partition(last)[0]
        return samples.before_eos(text).rstrip()

    def _trigger(self, opening: str) -> Trigger:
        """The shortest start of a call that no other reply holds."""
        samples = self._samples
        units = samples.units(opening.strip())
        fixed = next((n for n, unit in enumerate(units) if unit in SLOTS), len(units))
        marked = bool(fixed) and (units[0][0] == "<" or bool(samples.tags("".join(units[:fixed]))))
        for size in range(1, fixed + 1):
            text = "".join(units[:size])
            if (size == fixed or samples.is_tag(units[size - 1])) and text not in samples.ordinary:
                return Trigger(text, anchored=not marked)
        # Only a real tool's name then tells a call from an answer.
        return Trigger("".join(samples.units(opening.lstrip())[: fixed + 2]), anchored=True)

    def _parameters(self, syntax: CallSyntax) -> tuple[str, CallSyntax]:
        """How the parameters are listed, and the text of the one in a sample call."""
        samples, number = self._samples, str(_NUMBER)
        first, middle, last = _split(self._pattern([dict.fromkeys(_KEYS, _NUMBER)]), number, 3)
        after = samples.common_start(middle, last)
        before = samples.common_end(first, middle.removeprefix(after))
        separator = middle.removeprefix(after).removesuffix(before)
        opening, closing = first.removesuffix(before), last.removeprefix(after)
        if KEY not in before:
            raise _Unlearnable

        def parameter(value: Any) -> str:
            text = self._pattern([{_KEYS[0]: value}])
            fits = text.startswith(opening) and text.endswith(closing)
            return text.removeprefix(opening).removesuffix(closing) if fits else ""

        kinds: dict[tuple[str, str], set[str]] = defaultdict(set)
        kinds[before, after].add("integer")
        spelled = {}
        for value, finder in _VALUES:
            text, wrapper = parameter(value), (before, after)
            for found in finder.finditer(text):
                wrapper, spelled[kind_of(value)] = (
                    (text[: found.start()], text[found.end() :]),
                    found[0],
                )
            kinds[wrapper].add(kind_of(value))
        raw = self._string_wrappers(parameter(_WORD), parameter(_HARD), kinds)
        forms = [Form(*wrapper, frozenset(of), wrapper in raw) for wrapper, of in kinds.items()]
        assert {kind for form in forms for kind in form.kinds} == KINDS
        words = _words(spelled.get("boolean", "true"), spelled.get("null", "null"))
        syntax = replace(syntax, forms=tuple(forms), separator=separator, words=words)
        return before + number + after, syntax

    @staticmethod
    def _string_wrappers(
        plain: str, hard: str, kinds: dict[tuple[str, str], set[str]]
    ) -> list[tuple[str, str]]:
        """Add the forms of a string to `kinds`, and return those in which it is not escaped."""
        before, after = _split(plain, _WORD, 2)
        unquoted = (before[:-1], after[1:])
        raw = []
        if _HARD in hard:
            opening, closing = _split(hard, _HARD, 2)
            raw = [(before, after), (opening, closing)]
        # Python's strings have two quotes. Where the template uses one, the other has escapes.
        escaped = [unquoted] if not raw or (before[-1] == "'" and unquoted in kinds) else []
        if not all(closing for _, closing in raw):
            raise _Unlearnable
        for wrapper in (*raw, *escaped):
            kinds[wrapper].add("string")
        return raw


def _split(text: str, separator: str, count: int) -> list[str]:
    if len(parts := text.split(separator)) != count:
        raise _Unlearnable
    return parts


def _words(true: str, null: str) -> Words:
    return Words(true, "False" if true == "True" else "false", null)
