"""Splits a reply into reasoning, text and tool calls as it streams."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from mlx_driver.utils.chat.calls.known import CHANNEL, MESSAGE, UNTAGGED_JSON
from mlx_driver.utils.chat.calls.literals import SPACE, Unreadable
from mlx_driver.utils.chat.calls.reader import CallReader, Function
from mlx_driver.utils.chat.calls.scanner import Reading, Scanner, Sink
from mlx_driver.utils.chat.calls.syntax import CallSyntax
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reasoning, Text, ToolCall, ToolCallDelta

Part = Reasoning | Text | ToolCall | ToolCallDelta

# Templates put line breaks between the words and a call, so those are not the reply's own.
_BREAKS = ("", "\n", "\n\n")
_MOST_DRAFTS = 8


def joined(parts: list[Part], kind: type[Reasoning | Text]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))


class Expected(NamedTuple):
    """What a reply may hold."""

    functions: Mapping[str, Function] = {}
    # Markup that the prompt has already written.
    lead: str = ""
    # A bound reply follows a grammar: reasoning if it `thinks`, then calls or else one answer, in
    # which nothing is markup.
    bound: bool = False
    thinks: bool = True
    # Says what is wrong with a finished answer.
    problem: Callable[[str], str | None] | None = None
    deltas: bool = False


class MarkupParser:
    """Once a finished call or answer has proved invalid, `error` is set and nothing more comes."""

    def __init__(self, dialect: Dialect, expected: Expected) -> None:
        self.called = False
        self.error: DriverError | None = None
        self._dialect = dialect
        self._expected = expected
        self._block = dialect.block if expected.thinks else None
        self._scanner = Scanner(expected.lead)
        self._parts: list[Part] = []
        self._stopped = False
        self._calls: CallReader | None = None
        self._triggers: tuple[str, ...] = ()
        if expected.functions:
            self._calls = CallReader(self._scanner, dialect.syntax, expected.functions, self._call)
            triggers = [each.pattern for each in dialect.syntax.triggers if not each.anchored]
            self._triggers = tuple(lead + trigger for trigger in triggers for lead in _BREAKS)
        self._reading = self._bound() if expected.bound else self._free()

    def feed(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        try:
            next(self._reading, None)
        except DriverError as error:
            self.error = error
        if self._calls:
            self._calls.flush()
        parts, self._parts = self._parts, []
        return parts

    def finish(self, stopped: bool = True) -> list[Part]:
        """`stopped` is whether the model ended the reply, as opposed to its being cut short."""
        self._scanner.ended, self._stopped = True, stopped
        return self.feed("")

    def _bound(self) -> Reading[None]:
        scanner, block = self._scanner, self._block
        if block and (yield from scanner.take(block.start)):
            yield from scanner.until((block.end,), self._reasoning)
            for character in block.gap:
                if not (yield from scanner.take(character)):
                    break
        if self._calls and (yield from self._calls.opens()):
            yield from self._read_calls()
            yield from scanner.until((), self._text)
            return
        yield from scanner.take(self._dialect.answer_start)
        start = scanner.position
        yield from scanner.until((), self._text)
        check = self._expected.problem
        if self._stopped and check and (problem := check(scanner.since(start))):
            raise DriverError(f"the answer breaks its schema: {problem}", "invalid_output")

    def _free(self) -> Reading[None]:
        scanner, dialect, block = self._scanner, self._dialect, self._block
        markers = (*dialect.wrappers, *(block[:1] if block else ()), *self._triggers)
        markers += (CHANNEL,) if dialect.harmony else ()
        if self._calls and not dialect.knows_syntax:
            yield from self._untagged_call()
        # Whether a message starts here, which is where a call with no marker of its own counts.
        fresh = True
        while True:
            if fresh and self._calls and (yield from self._calls.opens()):
                yield from self._read_calls()
            marker = yield from scanner.until(markers, self._text)
            fresh = marker not in self._triggers
            if not marker:
                return
            if block and marker == block.start:
                yield from self._think(block.end)
                # Small models sometimes close the block twice.
                while (yield from scanner.take("\n", block.end)):
                    pass
            elif marker in self._triggers:
                if (yield from self._opens(marker, self._text)):
                    yield from self._read_calls()
            elif marker == CHANNEL:
                yield from self._header()

    def _opens(self, trigger: str, sink: Sink) -> Reading[bool]:
        """Step back before the trigger just read if a call starts there, or else pass it on."""
        assert self._calls
        self._scanner.rewind(self._scanner.position - len(trigger))
        if (yield from self._calls.opens()):
            return True
        sink(self._scanner.skip(len(trigger)))
        return False

    def _read_calls(self) -> Reading[None]:
        assert self._calls
        try:
            yield from self._calls.read()
            yield from self._scanner.run(SPACE)
        except Unreadable:
            self._text(self._scanner.since(self._calls.unread))

    def _think(self, end: str) -> Reading[None]:
        """A model may draft a call as it thinks. One that ends its turn on a call has made it."""
        scanner = self._scanner
        while (
            marker := (yield from scanner.until((end, *self._triggers), self._reasoning))
        ) != end:
            if not marker:
                return
            if (yield from self._opens(marker, self._reasoning)):
                held: list[str] = []
                closed = yield from scanner.until((end,), held.append)
                self._drafts("".join(held), made=self._stopped and not closed)
                return

    def _drafts(self, text: str, *, made: bool) -> None:
        starts = {0}
        for trigger in self._triggers if made else ():
            at = len(text)
            while len(starts) < _MOST_DRAFTS and (at := text.rfind(trigger, 0, at)) > 0:
                starts.add(at)
        for start in sorted(starts) if made else ():
            if parts := self._only_calls(text[start:], self._dialect.syntax):
                self._reasoning(text[:start])
                for part in parts:
                    self._call(part)
                return
        self._reasoning(text)

    def _untagged_call(self) -> Reading[None]:
        scanner, held = self._scanner, list[str]()
        reader = CallReader(scanner, UNTAGGED_JSON, self._expected.functions, self._call)
        if (yield from reader.opens()):
            yield from scanner.until((), held.append)
            for part in (parts := self._only_calls("".join(held), UNTAGGED_JSON)):
                self._call(part)
            if not parts:
                self._text("".join(held))

    def _only_calls(self, text: str, syntax: CallSyntax) -> list[ToolCall | ToolCallDelta]:
        """The calls in `text`, which no grammar held, if they are valid and it has nothing else."""
        scanner, parts = Scanner(text.rstrip()), list[ToolCall | ToolCallDelta]()
        scanner.ended = True
        with suppress(Unreadable, DriverError):
            next(CallReader(scanner, syntax, self._expected.functions, parts.append).read(), None)
            if scanner.position == len(text.rstrip()):
                return parts
        return []

    def _header(self) -> Reading[None]:
        """A header of harmony's that has no usual form. One with a recipient is shown as it is."""
        start = self._scanner.position - len(CHANNEL)
        opened = yield from self._scanner.until((MESSAGE,), lambda _: None)
        if "to=" in (header := self._scanner.since(start)):
            self._text(header)
        elif opened and self._block and "analysis" in header:
            yield from self._think(self._block.end)

    def _call(self, part: ToolCall | ToolCallDelta) -> None:
        self.called |= isinstance(part, ToolCall)
        if isinstance(part, ToolCall) or self._expected.deltas:
            self._parts.append(part)

    def _text(self, text: str) -> None:
        if text:
            self._parts.append(Text(text))

    def _reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))
