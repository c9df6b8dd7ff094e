"""Markup with slots, which the reply parser matches and the grammar spells out.

A pattern is a string. Characters from Unicode's private use area stand for what varies.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

NAME, KEY, ID = "\ue000", "\ue001", "\ue002"  # A tool's name, a parameter's, and a call's id.
GAP = "\ue003"  # Any whitespace, or none.
SLOTS = NAME + KEY + ID + GAP
ID_REGEX = "[A-Za-z0-9_-]{1,40}"

_SLOT = re.compile(f"([{SLOTS}])")
_SPACE = re.compile(r"[ \t\r\n]*")
_ID = re.compile(ID_REGEX)
# A single space between two words is part of the markup.
_LAYOUT = re.compile(rf"(?!(?<=[\w{NAME}{KEY}]) \w)\s+|(?<=>)(?=<)")
_JSON_LAYOUT = re.compile(r'(?=[{}])|(?<=[{},])|(?<=":)|(?<=")(?=[:,])')
_GAPS = re.compile(f"{GAP}+")

# What each slot may hold: one of some strings, or a match of a regex. The first to fit wins.
Choices = Mapping[str, Sequence[str | re.Pattern[str]]]


class Match(NamedTuple):
    end: int
    # The text of each slot that the pattern has.
    slots: dict[str, str]


class Undecided(Exception):
    """The text ends where the pattern could still go either way."""


def loosen(markup: str, *, json: bool = False) -> str:
    """`markup` in any spacing. Whitespace at its end is left for the next pattern to take."""
    text = _LAYOUT.sub(GAP, markup)
    if json:
        text = _JSON_LAYOUT.sub(GAP, text)
    return _GAPS.sub(GAP, GAP + text).rstrip(GAP)


@lru_cache(maxsize=1024)
def pieces(pattern: str) -> tuple[str, ...]:
    """The pattern's slots, and the runs of text between them."""
    return tuple(filter(None, _SLOT.split(pattern)))


def match(pattern: str, text: str, at: int, choices: Choices, *, final: bool) -> Match | None:
    """Match at `at`. Unless the text is `final`, more of it never changes a result."""

    def rest(remaining: tuple[str, ...], at: int, slots: dict[str, str]) -> Match | None:
        if not remaining:
            return Match(at, slots)
        piece = remaining[0]
        options = {GAP: [_SPACE], ID: [_ID]}.get(piece) or choices.get(piece, [piece])
        for option in [slots[piece]] if piece in (NAME, KEY) and piece in slots else options:
            if isinstance(option, str):
                end = at + len(option) if text.startswith(option, at) else None
                open_ended = len(text) - at < len(option) and option.startswith(text[at:])
            else:
                end = found.end() if (found := option.match(text, at)) else None
                open_ended = len(text) in (at, end)
            if open_ended and not final:
                raise Undecided
            if end is not None:
                filled = slots | {piece: text[at:end]} if piece in (NAME, KEY) else slots
                if result := rest(remaining[1:], end, filled):
                    return result
        return None

    return rest(pieces(pattern), at, {})
