"""A cursor over text that arrives in pieces.

Its methods are generators that yield whenever they need more text, and decide nothing that more
text could change. So what a parser built on them finds cannot depend on where the text was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from mlx_driver.utils.chat.calls import pattern
from mlx_driver.utils.chat.calls.pattern import Choices, Undecided

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


@lru_cache(maxsize=256)
def _finder(markers: tuple[str, ...], final: bool) -> re.Pattern[str]:
    """Matches the start of a marker that the text cuts short, or else a whole one as group 1."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = {re.escape(marker[:size]) for marker in markers for size in range(1, len(marker))}
    return re.compile(f"(?:{'' if final else '|'.join(sorted(starts))})\\Z|({whole})|\\Z")


class Scanner:
    def __init__(self, text: str = "") -> None:
        self.ended = False
        self._text = text
        self._at = 0
        # The text before `_text`, kept in pieces so that feeding costs the same all along.
        self._passed: list[str] = []
        self._offset = 0

    def feed(self, text: str) -> None:
        self._passed.append(self._text[: self._at])
        self._offset += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def position(self) -> int:
        return self._offset + self._at

    def rewind(self, position: int) -> None:
        restored = [self._text]
        while self._offset > position:
            restored.append(self._passed.pop())
            self._offset -= len(restored[-1])
        self._text, self._at = "".join(reversed(restored)), position - self._offset

    def since(self, position: int) -> str:
        """The text from `position` up to the cursor."""
        size = self.position - position
        self.rewind(position)
        return self.skip(size)

    def skip(self, size: int) -> str:
        self._at += size
        return self._text[self._at - size : self._at]

    def peek(self, size: int) -> Reading[str]:
        """The next `size` characters, or as many as the text has."""
        while len(self._text) - self._at < size and not self.ended:
            yield
        return self._text[self._at : self._at + size]

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to a marker, then step over and return that. "" if none comes."""
        while True:
            found = _finder(markers, self.ended).search(self._text, self._at)
            assert found, "the finder matches at the end of any text"
            if found.start() > self._at:
                sink(self.skip(found.start() - self._at))
            if found[1] or self.ended:
                return self.skip(len(found[1] or ""))
            yield

    def take(self, *markers: str) -> Reading[str]:
        """Step over the marker at the cursor and return it. "" if none is there."""
        while found := _finder(markers, self.ended).match(self._text, self._at):
            if found[1] or self.ended:
                return self.skip(len(found[1] or ""))
            yield
        return ""

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Step over a run such as `[0-9]*` and return it."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            parts.append(self.skip(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def match(
        self, patterns: Sequence[str], choices: Choices, *, advance: bool = True
    ) -> Reading[tuple[int, dict[str, str]] | None]:
        """The index and the slots of the first of `patterns` that matches at the cursor."""
        for index, each in enumerate(patterns):
            while True:
                try:
                    found = pattern.match(each, self._text, self._at, choices, final=self.ended)
                    break
                except Undecided:
                    yield
            if found:
                self._at = found.end if advance else self._at
                return index, found.slots
        return None
