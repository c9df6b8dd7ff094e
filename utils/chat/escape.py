"""Keeps text from becoming a control token, in a way that survives a trip through the host.

ESCAPE stands for nothing, and says that the character before it is text: no control token may
include that character. Text is escaped generously before the template sees it, because templates
join, trim and rewrite it. `settle` then keeps only the escapes that turned out to matter.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from mlx_driver.utils.chat.controls import Finder

# Printable, so that it comes through a template that prints a dict.
ESCAPE = "␛␚"
_TAG = re.compile(r"<[^<>\s'\"]+>|\[[^\[\]\s'\"]+\]")
_WORD = re.compile(r"\w(?:.*\w)?")
# Templates look these up, so they must arrive unchanged.
_SCHEMA_WORDS = re.compile(
    "type|function|name|description|parameters|properties|required|items|enum|default"
    "|string|number|integer|boolean|array|object|null"
)


class Parsed(NamedTuple):
    """A prompt without its escapes. Positions count characters of `text`."""

    text: str
    controls: list[tuple[int, str]]
    needed_escapes: list[int]


def _is_bracket(character: str) -> bool:
    return character in "<>[]" or not (character.isascii() or character.isalnum())


class Escaper:
    def __init__(self, controls: Collection[str], allowed: Collection[str], source: str) -> None:
        """`allowed` is the markup that the model's side may write; `source` is the template's."""
        self._finder = Finder([*controls, ESCAPE])
        ends = {character for token in controls for character in (token[0], token[-1])}
        self._brackets = [ESCAPE[0], *sorted(filter(_is_bracket, ends - set(ESCAPE)))]
        # Tokens such as /nothink open with a character too common to escape everywhere.
        bare = [token for token in controls if not _is_bracket(token[0])]
        self._bare = Finder(bare)
        self._bare_openings = tuple({token[:n] for token in bare for n in range(1, len(token))})
        # Some templates make a tag of a key: '<' ~ key ~ '>'.
        self._names = {word[0] for token in controls if (word := _WORD.search(token))}
        # Templates act on tags that are no tokens, such as </think>; those must arrive whole.
        spellings = "\n".join(controls)
        tags = {tag for tag in _TAG.findall(source) if tag not in spellings}
        tags = {tag for tag in tags if not self._finder.find(tag)}
        self._kept_for_users = Finder(tags)
        self._kept_for_model = Finder(tags | set(allowed))

    def text(self, text: str, *, models_side: bool = False) -> str:
        """Escape the text of a message."""
        kept = self._kept_for_model if models_side else self._kept_for_users
        pieces, start = [], 0
        for at, tag in kept.find_all(text):
            pieces += [self._fragment(text[start:at]), tag]
            start = at + len(tag)
        return "".join([*pieces, self._fragment(text[start:])])

    def data(self, value: Any, *, names: bool = True) -> Any:
        """Escape every string in a JSON value. `names` covers those that could name a tag."""
        if isinstance(value, dict):
            return {self.data(k, names=names): self.data(v, names=names) for k, v in value.items()}
        if isinstance(value, list):
            return [self.data(item, names=names) for item in value]
        if not isinstance(value, str) or _SCHEMA_WORDS.fullmatch(value):
            return value
        if names and (word := _WORD.search(value)) and word[0] in self._names:
            at = word.start() + 1
            return self._fragment(value[:at]) + ESCAPE + self._fragment(value[at:])
        return self._fragment(value)

    def _fragment(self, text: str) -> str:
        cuts, start = [], 0
        while found := self._bare.find(text, start):
            start = found[0] + 1
            cuts.append(start)
        if (trimmed := text.rstrip()).endswith(self._bare_openings):
            cuts.append(len(trimmed))
        pieces = _cut(text, cuts)
        for bracket in self._brackets:
            pieces = [piece.replace(bracket, bracket + ESCAPE) for piece in pieces]
        return ESCAPE.join(pieces)

    def parse(self, prompt: str) -> Parsed:
        pieces = prompt.split(ESCAPE)
        text = "".join(pieces)
        escapes = array("q", accumulate(map(len, pieces[:-1])))
        controls, needed, start = [], [], 0
        while found := self._finder.find(text, start):
            at, token = found
            following = bisect_right(escapes, at)
            if following < len(escapes) and escapes[following] <= at + len(token):
                needed.append(escapes[following])
                start = at + 1
            else:
                if token != ESCAPE:
                    controls.append(found)
                start = at + len(token)
        return Parsed(text, controls, sorted(set(needed)))

    def settle(self, rendered: str) -> str:
        """Drop the escapes that prevent nothing, so ordinary text reads as the template's own."""
        if ESCAPE not in rendered:
            return rendered
        parsed = self.parse(rendered)
        return ESCAPE.join(_cut(parsed.text, parsed.needed_escapes))


def _cut(text: str, positions: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *positions, len(text)])]
