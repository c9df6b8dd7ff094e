"""Splits a reply into reasoning, text and tool calls as it streams.

The parser is one generator that yields whenever it needs more text. It looks only at a cursor and
at most one marker's length beyond it, so its result cannot depend on where the text was split.
"""

import re
import secrets
import string
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

from mlx_driver.utils.chat.dialect import CHANNEL, END, HARMONY, JSON_TOOLS, MESSAGE, Dialect
from mlx_driver.utils.protocol.events import Reasoning, Text, ToolCall

Part = Reasoning | Text | ToolCall
Call = tuple[str, dict[str, Any]]
# From the text between a call's markers to its calls: none when it does not parse.
CallReader = Callable[[str], list[Call]]
Sink = Callable[[str], None]
T = TypeVar("T")
Reading = Generator[None, None, T]

# Models that were never taught markers, and Llama 3, write a call as the whole reply.
_BARE_CALLS = ('{"name":', '{"type": "function"', "<|python_tag|>")
_HEADER_STARTS = (CHANNEL, MESSAGE, "<|start|>", " to=", "to=")
_MESSAGE_ENDS = (END, "<|return|>", HARMONY.end)
_CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def new_call_id() -> str:
    """Nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a whole marker as group 1, or else the start of one that the text cuts short."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = {re.escape(marker[:size]) for marker in markers for size in range(1, len(marker))}
    return re.compile(f"({whole})|(?:{'|'.join(sorted(starts))})\\Z|\\Z")


class MarkupParser:
    """`lead` is markup that the prompt has already written.

    A `bound` reply follows a grammar: optional reasoning (if it `thinks`), then one call or one
    answer, in which nothing is markup. `read_calls` then gets all that follows the call's start.
    """

    def __init__(
        self,
        dialect: Dialect,
        read_calls: CallReader | None = None,
        *,
        lead: str = "",
        bound: bool = False,
        thinks: bool = True,
    ) -> None:
        self.called = False
        self._dialect = dialect
        self._read_calls = read_calls
        self._block = dialect.block if thinks else None
        self._buffer = lead
        self._cursor = 0
        self._ended = False
        self._parts: list[Part] = []
        free = self._harmony if dialect.harmony else self._marked
        self._reading = self._bound() if bound else free()

    def feed(self, text: str) -> list[Part]:
        self._buffer = self._buffer[self._cursor :] + text
        self._cursor = 0
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        self._ended = True
        return self.feed("")

    def _bound(self) -> Reading[None]:
        if self._block and (yield from self._take(self._block.start)):
            yield from self._until((self._block.end,), self._reasoning)
            for character in self._block.gap:
                if not (yield from self._take(character)):
                    break
        start = self._dialect.call_start
        if self._read_calls and (yield from self._take(start)):
            body, _ = yield from self._gather(())
            self._calls(body, start + body)
        else:
            yield from self._take(self._dialect.answer_start)
            yield from self._until((), self._text)

    def _marked(self) -> Reading[None]:
        dialect, block = self._dialect, self._block
        markers = (*dialect.wrappers, *(block[:1] if block else ()))
        if self._read_calls:
            markers += (dialect.family.start,)
            if not dialect.knows_tools and (start := (yield from self._take(*_BARE_CALLS))):
                body, _ = yield from self._gather(())
                self._calls(start + body if start.startswith("{") else body, start + body)
        while marker := (yield from self._until(markers, self._text)):
            if block and marker == block.start:
                yield from self._until((block.end,), self._reasoning)
            elif marker == dialect.family.start:
                body, end = yield from self._call_body()
                finished = end == dialect.family.end
                if not self._calls(body if finished else "", marker + body + end):
                    continue
            else:
                continue
            while (yield from self._take("\n")):
                pass

    def _call_body(self) -> Reading[tuple[str, str]]:
        """The text up to the call's end marker, and that marker if it came."""
        family = self._dialect.family
        if family is not JSON_TOOLS:
            return (yield from self._gather((family.end,) if family.end else ()))
        # An end marker inside a JSON string is part of the string. No string holds a newline.
        pieces: list[str] = []
        quoted = False
        while True:
            stops = ('"', "\n", "\\\\", '\\"') if quoted else ('"', family.end)
            marker = yield from self._until(stops, pieces.append)
            if marker in ("", family.end):
                return "".join(pieces), marker
            pieces.append(marker)
            quoted ^= marker in ('"', "\n")

    def _harmony(self) -> Reading[None]:
        while True:
            start = yield from self._take(*_HEADER_STARTS)
            header = start
            if start not in ("", MESSAGE):
                rest, opened = yield from self._gather((MESSAGE,))
                header += rest + opened
            channel, recipient = _CHANNEL_NAME.search(header), _RECIPIENT.search(header)
            if recipient:
                body, end = yield from self._gather(_MESSAGE_ENDS)
                name = recipient[1].removeprefix("functions.")
                self._calls(name + MESSAGE + body, header + body + end)
            else:
                thinking = channel is not None and channel[1] == "analysis"
                sink = self._reasoning if thinking else self._text
                end = yield from self._until(_MESSAGE_ENDS, sink)
            if not end:
                return

    def _calls(self, body: str, written: str) -> bool:
        """Emit the calls in `body`, or else the text as it was `written`."""
        calls = self._read_calls(body) if self._read_calls and body else []
        self._parts += [ToolCall(name, arguments, new_call_id()) for name, arguments in calls]
        if calls:
            self.called = True
        else:
            self._text(written)
        return bool(calls)

    def _text(self, text: str) -> None:
        if text:
            self._parts.append(Text(text))

    def _reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))

    def _until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first marker, and return that: "" if the reply ends."""
        while True:
            found = _finder(markers).search(self._buffer, self._cursor)
            assert found, "the finder matches at the end of any text"
            marker = found[1] or ""
            stop = found.start() if marker or not self._ended else found.end()
            sink(self._buffer[self._cursor : stop])
            self._cursor = stop + len(marker)
            if marker or self._ended:
                return marker
            yield

    def _gather(self, markers: tuple[str, ...]) -> Reading[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self._until(markers, pieces.append)
        return "".join(pieces), marker

    def _take(self, *markers: str) -> Reading[str]:
        """Step over the marker at the cursor and return it: "" if none is there."""
        while found := _finder(markers).match(self._buffer, self._cursor):
            if found[1] is not None:
                self._cursor = found.end()
                return found[1]
            if self._ended:
                break
            yield
        return ""
