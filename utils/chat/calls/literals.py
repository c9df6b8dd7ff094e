"""Reads a value in JSON, in Python's notation or in a syntax's own, and writes it out as JSON."""

import json
import math
import re
import sys

from mlx_driver.utils.chat.calls.scanner import Reading, Scanner, Sink
from mlx_driver.utils.chat.calls.syntax import JSON_WORDS, PYTHON_WORDS, Notation
from mlx_driver.utils.protocol.limits import LIMITS

SPACE = re.compile(r"[ \t\r\n]*")
_WORDS = dict(zip((*JSON_WORDS, *PYTHON_WORDS), JSON_WORDS * 2, strict=True))
_NUMERIC = re.compile(r"[-+0-9.eE]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile("[0-9a-fA-F]+")
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_VALUE_STARTS = ("{", "[", *"-0123456789", *_WORDS)


class Unreadable(Exception):
    """The text is not what the syntax asks for."""


def in_string(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Literals:
    """Strings are passed on as they arrive, and numbers keep their digits."""

    def __init__(self, scanner: Scanner, notation: Notation, out: Sink) -> None:
        self._scanner = scanner
        self._out = out
        self._quotes = (notation.quote, '"', "'")
        self._bare_keys = not notation.key_quote

    def value(self, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        if depth >= LIMITS.nesting:
            raise Unreadable
        yield from scanner.run(SPACE)
        start = yield from scanner.take(*self._quotes, "{", "[", *_WORDS)
        if start in self._quotes:
            yield from self._string(start)
        elif start in _WORDS:
            self._out(_WORDS[start])
        elif start:
            yield from self._container(start, depth)
        else:
            self._out(_number((yield from scanner.run(_NUMERIC))))

    def _container(self, opener: str, depth: int) -> Reading[None]:
        scanner, closer = self._scanner, "}" if opener == "{" else "]"
        self._out(opener)
        yield from scanner.run(SPACE)
        mark = yield from scanner.take(closer)
        while mark != closer:
            if opener == "{":
                yield from self._key()
            yield from self.value(depth + 1)
            yield from scanner.run(SPACE)
            if not (mark := (yield from scanner.take(",", closer))):
                raise Unreadable
            if mark == ",":
                self._out(mark)
        self._out(closer)

    def _key(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.run(SPACE)
        if quote := (yield from scanner.take(*self._quotes)):
            yield from self._string(quote)
            yield from scanner.run(SPACE)
            if not (yield from scanner.take(":")):
                raise Unreadable
        elif self._bare_keys:
            self._out(f'"{in_string((yield from self._bare_key()))}"')
        else:
            raise Unreadable
        self._out(":")

    def _bare_key(self) -> Reading[str]:
        """Such a key may hold colons. It ends at the first that a value follows."""
        scanner, start = self._scanner, self._scanner.position
        while (yield from scanner.until((":",), lambda _: None)):
            key = scanner.since(start)[:-1]
            yield from scanner.run(SPACE)
            if found := (yield from scanner.take(*self._quotes, *_VALUE_STARTS)):
                scanner.rewind(scanner.position - len(found))
                return key
        raise Unreadable

    def _string(self, quote: str) -> Reading[None]:
        stops = (quote, "\\") if quote in "\"'" else (quote,)
        self._out('"')
        while (mark := (yield from self._scanner.until(stops, self._text))) != quote:
            if not mark:
                raise Unreadable
            self._text((yield from self._escape()))
        self._out('"')

    def _text(self, text: str) -> None:
        self._out(in_string(text))

    def _escape(self) -> Reading[str]:
        scanner = self._scanner
        letter = scanner.skip(len((yield from scanner.peek(1))))
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        digits = yield from scanner.peek(_HEX_DIGITS.get(letter, 0))
        if not _HEX.fullmatch(digits) or (code := int(scanner.skip(len(digits)), 16)) > 0x10FFFF:
            raise Unreadable
        if 0xD800 <= code < 0xDC00 and _LOW_SURROGATE.fullmatch((yield from scanner.peek(6))):
            return chr(0x10000 + ((code - 0xD800) << 10) + int(scanner.skip(6)[2:], 16) - 0xDC00)
        return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)


def _number(text: str) -> str:
    if not (found := _NUMBER.fullmatch(text)) or len(text) > sys.int_info.default_max_str_digits:
        raise Unreadable
    # 1e999 is valid JSON, but hosts refuse it or read it as infinity.
    if found.lastindex and math.isinf(value := float(text)):
        return repr(math.copysign(sys.float_info.max, value))
    return text
