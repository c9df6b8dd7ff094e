"""Cuts the bytes of stdin into JSON values. No I/O: bytes in, frames out."""

import codecs
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import LIMITS, enforce

_LINE_END = re.compile(rb"[\r\n\0]")
# The closing quote is optional, so that an unfinished string is scanned only once.
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(")?', re.DOTALL)
_OPENING = re.compile(rb'\s*\{\s*["}\n]')  # Of a request in UTF-8.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


class Frame(NamedTuple):
    value: Any
    size: int


def _parse(data: bytes) -> Frame | DriverError:
    if b"\\ud" in data or b"\\uD" in data:
        # JavaScript writes lone surrogates, which no UTF-8 text can hold.
        data = _ESCAPES.sub(lambda match: match[1] or rb"\ufffd", data)
    try:
        return Frame(msgspec.json.decode(data.decode()), len(data))
    except UnicodeDecodeError as error:
        return DriverError(f"the request is not valid UTF-8 (byte {error.start})")
    except msgspec.DecodeError as error:
        return DriverError(f"invalid JSON: {str(error).removeprefix('JSON is malformed: ')}")


class _Request:
    """The lines of one request so far."""

    def __init__(self, first: bytes) -> None:
        self.data = bytearray()
        self.depth = 0
        self.refused = False  # Its error is out, and its remaining lines are dropped.
        self.in_string = False
        # Only a request printed without indentation has lines of its own that start with `{`.
        self.flush_left = first.strip() == b"{"

    def continues_with(self, line: bytes) -> bool:
        if line.startswith(b"{"):
            expects_value = self.data.endswith((b"[\n", b",\n"))
            return self.flush_left and expects_value and not line.startswith(b'{"')
        return not self.refused or self.in_string or line[:1] in b' \t"]}'

    def add(self, line: bytes) -> Frame | DriverError | None:
        """The request's outcome, once it is certain."""
        first = not self.data
        if len(line) > LIMITS.request_bytes:
            # It is not scanned, so where it leaves the brackets is a guess.
            self.depth, self.in_string = LIMITS.nesting if self.depth else 0, False
            if self.refused:
                return None
            enforce("request_bytes", len(line), "the request's size")
        self.flush_left &= line[:1] not in b" \t"
        outside = _STRING.sub(
            lambda match: b"" if match[1] else b'"', b'"' * self.in_string + line.rstrip(b"\\")
        )
        self.in_string = outside.endswith(b'"')
        brackets = outside.translate(None, _NOT_BRACKETS)
        deepest = max(accumulate(map(_DEPTH.__getitem__, brackets), initial=self.depth))
        self.depth += 2 * (brackets.count(b"[") + brackets.count(b"{")) - len(brackets)
        if self.refused:
            return None
        enforce("request_bytes", len(self.data) + len(line), "the request's size")
        enforce("nesting", deepest, "the request's nesting")
        self.data += line.rstrip() + b"\n"
        if self.in_string:
            raise DriverError("invalid JSON: a line ends inside a string (write a newline as \\n)")
        if self.depth <= 0:
            return _parse(bytes(self.data))
        if first and "truncated" not in str(outcome := _parse(bytes(self.data))):
            return outcome  # No later line can mend it, and the host may be waiting.
        return None


class Framer:
    """Every request gives exactly one frame or one error, however its bytes are split."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._overlong = False
        self._utf16 = False
        self._request: _Request | None = None

    def feed(self, data: bytes) -> Iterator[Frame | DriverError]:
        at = 0
        for end in _LINE_END.finditer(data):
            yield from self._grow(data[at : end.start()])
            yield from self._end_line(final=end[0] == b"\0")
            at = end.end()
        yield from self._grow(data[at:])

    def close(self) -> Iterator[Frame | DriverError]:
        return self._end_line(final=True)

    def _grow(self, data: bytes) -> Iterator[Frame | DriverError]:
        if self._overlong:
            return
        self._line += data
        if len(self._line) > LIMITS.request_bytes:
            yield from self._end_line(final=False)
            self._overlong = True

    def _end_line(self, final: bool) -> Iterator[Frame | DriverError]:
        line = bytes(self._line).removeprefix(codecs.BOM_UTF8)
        self._line.clear()
        self._overlong = False
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and b'{"' not in line:
            yield from self._abandon()
            yield DriverError("the request is not valid UTF-8: it starts as UTF-16 does")
            # Its NULs would read as an end of request after every letter.
            self._utf16 = True
            return
        if self._utf16:
            self._utf16 = not _OPENING.match(line if final else line + b"\n")
        if line.strip() and not self._utf16:
            yield from self._add(line)
        if final:
            yield from self._abandon()

    def _add(self, line: bytes) -> Iterator[Frame | DriverError]:
        if self._request and not self._request.continues_with(line):
            yield from self._abandon()
        request = self._request = self._request or _Request(line)
        try:
            outcome = request.add(line)
        except DriverError as error:
            outcome = error
        if outcome is not None:
            request.refused = True
            request.data.clear()
            yield outcome
        if request.depth <= 0:
            self._request = None

    def _abandon(self) -> Iterator[DriverError]:
        request, self._request = self._request, None
        if request and not request.refused:
            yield DriverError("invalid JSON: the request ends before its brackets are closed")
