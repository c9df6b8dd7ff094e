"""Reads tool calls from a reply as it streams, by the description of their syntax."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from mlx_driver.utils.chat.calls.literals import Literals, Unreadable, in_string
from mlx_driver.utils.chat.calls.pattern import KEY, NAME, Choices
from mlx_driver.utils.chat.calls.scanner import Reading, Scanner
from mlx_driver.utils.chat.calls.syntax import JSON_WORDS, PYTHON_WORDS, CallSyntax, Form
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import ToolCall, ToolCallDelta


class Function(Protocol):
    """What reading a call needs to know of its tool's schema."""

    @property
    def keys(self) -> Sequence[str]:
        """The parameters that the tool lists."""

    @property
    def takes_others(self) -> bool: ...

    def takes_text(self, key: str) -> bool: ...

    def takes_literals(self, key: str) -> bool:
        """Whether the parameter can be anything but a string."""

    def takes(self, key: str, value: Any) -> bool: ...

    def problem(self, arguments: dict[str, Any]) -> str | None:
        """Why the arguments are invalid, if they are."""


def new_call_id() -> str:
    """Nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def spellings(name: str) -> list[str]:
    """Some templates escape a tool's name, and others do not."""
    return list(dict.fromkeys([in_string(name), name]))


def name_choices(names: Sequence[str] | Mapping[str, object]) -> Choices:
    spelled = (each for name in names for each in spellings(name))
    return {NAME: sorted(spelled, key=len, reverse=True)}


def _exact_float(text: str) -> float | msgspec.Raw:
    """A number that a float would respell, such as 1.10, goes on the wire as it was written."""
    value = float(text)
    return value if msgspec.json.encode(value).decode() == text else msgspec.Raw(text.encode())


class CallReader:
    def __init__(
        self,
        scanner: Scanner,
        syntax: CallSyntax,
        functions: Mapping[str, Function],
        emit: Callable[[ToolCall | ToolCallDelta], None],
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._functions = functions
        self._emit = emit
        self._names = {each: name for name in functions for each in spellings(name)}
        self.choices = name_choices(functions)
        self._openings = [syntax.loosen(syntax.start + head) for head in syntax.heads]
        between = syntax.between
        self._next = [] if between is None else [syntax.loosen(between + h) for h in syntax.heads]
        self._tail = syntax.loosen(syntax.tail)
        # A form that starts as another does, and goes on, must be tried first.
        self._forms = sorted(syntax.forms, key=lambda form: -len(form.before))
        # Where the text that is not yet part of a whole call begins.
        self.unread = 0
        self._name: str | None = None
        self._call_id = ""
        self._json: list[str] = []
        self._sent = 0

    def opens(self) -> Reading[bool]:
        """Whether the call of a real tool starts at the cursor."""
        return bool((yield from self._scanner.match(self._openings, self.choices, advance=False)))

    def read(self) -> Reading[None]:
        """Read the calls at the cursor. DriverError if one of them is whole, but invalid."""
        scanner = self._scanner
        self.unread = scanner.position
        if not (head := (yield from scanner.match(self._openings, self.choices))):
            raise Unreadable
        while head:
            yield from self._call(head[1])
            self.unread = scanner.position
            head = yield from scanner.match(self._next, self.choices)
        yield from scanner.match([self._syntax.loosen(self._syntax.end)], {})

    def flush(self) -> None:
        """Emit what has been read of the current call's arguments since the last time."""
        if self._name is not None and self._sent < len(self._json):
            piece = "".join(self._json[self._sent :])
            self._emit(ToolCallDelta(self._call_id, piece, None if self._sent else self._name))
            self._sent = len(self._json)

    def _call(self, slots: dict[str, str]) -> Reading[None]:
        scanner, syntax = self._scanner, self._syntax
        # Where the arguments are one object, the name may come after them.
        self._name = self._names.get(slots.get(NAME, ""))
        self._call_id, self._json, self._sent = new_call_id(), [], 0
        named = {NAME: [slots[NAME]]} if slots else self.choices
        try:
            if self._forms and self._name is not None:
                yield from self._parameters(self._functions[self._name], slots[NAME])
            else:
                yield from Literals(scanner, syntax.notation, self._json.append).value()
            if self._json[0] != "{" or not (
                tail := (yield from scanner.match([self._tail], named))
            ):
                raise Unreadable
            self._name = name = self._names[(slots | tail[1])[NAME]]
            self.flush()
        finally:
            self._name = None
        text = "".join(self._json)
        if problem := self._functions[name].problem(json.loads(text)):
            raise DriverError(f"the call of {name!r:.80} is invalid: {problem}", "invalid_output")
        self._emit(ToolCall(name, json.loads(text, parse_float=_exact_float), self._call_id))

    def _parameters(self, function: Function, name: str) -> Reading[None]:
        scanner, syntax, out = self._scanner, self._syntax, self._json.append
        listed = sorted(function.keys, key=len, reverse=True)
        keys: Choices = {KEY: [*listed, re.compile(syntax.any_key())]}
        openers = [form.opener for form in self._forms]
        later = [syntax.loosen(syntax.separator) + opener for opener in openers]
        # Code is full of `', name='`, so without markup around it only a real name ends a string.
        unmarked = self._forms[0].before.startswith(KEY) and not function.takes_others
        sequels = (*self._next, syntax.loosen(syntax.end))
        followers = [*later, *(self._tail.replace(NAME, name) + sequel for sequel in sequels)]
        choices = {**self.choices, **({KEY: listed} if unmarked else keys)}

        out("{")
        found = yield from scanner.match(openers, keys)
        while found:
            form, key = self._forms[found[0]], found[1][KEY]
            out(f'"{in_string(key)}":')
            closer = form.closer.replace(KEY, key)
            if not form.raw or (form.bare and not function.takes_text(key)):
                yield from Literals(scanner, syntax.notation, out).value(1)
                if not (yield from scanner.match([syntax.loosen(form.after)], {KEY: [key]})):
                    raise Unreadable
            elif not (yield from self._other_value(form, function, key, closer)):
                yield from self._raw_string(closer, followers, choices)
            if found := (yield from scanner.match(later, keys)):
                out(",")
        out("}")

    def _other_value(self, form: Form, function: Function, key: str, closer: str) -> Reading[bool]:
        """Read a bare value that is no string, if the text is exactly one that the tool takes."""
        scanner, start = self._scanner, self._scanner.position
        if not (form.bare and function.takes_literals(key)):
            return False
        pieces: list[str] = []
        try:
            if not (yield from scanner.peek(1)).strip(" \t\r\n\"'"):
                raise Unreadable
            yield from Literals(scanner, self._syntax.notation, pieces.append).value(1)
            foreign = {*PYTHON_WORDS} - {*JSON_WORDS, *self._syntax.words}
            if scanner.since(start) in foreign or not (yield from scanner.take(closer)):
                raise Unreadable
            if not function.takes(key, json.loads("".join(pieces))):
                raise Unreadable
        except Unreadable:
            scanner.rewind(start)
            return False
        self._json += pieces
        return True

    def _raw_string(self, closer: str, followers: list[str], choices: Choices) -> Reading[None]:
        def text(piece: str) -> None:
            self._json.append(in_string(piece))

        scanner = self._scanner
        self._json.append('"')
        while True:
            if not (yield from scanner.until((closer,), text)):
                raise Unreadable
            if (yield from scanner.match(followers, choices, advance=False)):
                break
            # The real closer may overlap this one.
            scanner.rewind(scanner.position - len(closer) + 1)
            text(closer[0])
        self._json.append('"')
