"""Guesses a sequence's next tokens from where its last ones were seen before.

Tokens are held as the characters of a string, so a search is one `str.rfind` and needs no index.
"""

from collections.abc import Iterable
from itertools import cycle, islice

LONGEST_MATCH = 16
LONGEST_GUESS = 24
REMEMBERED = 1 << 16  # Tokens of earlier replies.
_BETWEEN_REPLIES = chr(0x10FFFF)


def _spell(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Odds:
    """How often a guess was right, by how many tokens matched before it. Old results fade."""

    def __init__(self, parent: "Odds | None" = None) -> None:
        self._parent = parent
        self._right = [0.0] * (LONGEST_MATCH + 1)
        self._tried = [0.0] * (LONGEST_MATCH + 1)

    def chance(self, matched: int) -> float:
        at = min(matched, LONGEST_MATCH)
        prior = self._parent.chance(at) if self._parent else at / (at + 2.5)
        return (self._right[at] + 4 * prior) / (self._tried[at] + 4)

    def record(self, matched: int, right: bool) -> None:
        at = min(matched, LONGEST_MATCH)
        self._right[at] = 0.97 * self._right[at] + right
        self._tried[at] = 0.97 * self._tried[at] + 1
        if self._parent:
            self._parent.record(at, right)


class History:
    """What all sequences share: recent replies, and the odds so far."""

    def __init__(self) -> None:
        self.text = ""
        self.odds = Odds()

    def add(self, tokens: list[int]) -> None:
        self.text = (self.text + _spell(tokens) + _BETWEEN_REPLIES)[-REMEMBERED:]


class Lookup:
    """Every guess is scored against what came next, so the odds are learnt without drafting."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._odds = Odds(history.odds)
        self._text = ""
        self._guess = ""
        self._matched = 0

    def guess(self, tokens: list[int]) -> tuple[list[int], list[float]]:
        """The likeliest continuation, and each token's chance given that those before it hold."""
        if new := _spell(tokens[len(self._text) :]):
            for ahead, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
                self._odds.record(self._matched + ahead, guessed == actual)
                if guessed != actual:
                    break
            self._text += new
            self._search()
        chances = [self._odds.chance(self._matched + i) for i in range(len(self._guess))]
        return list(map(ord, self._guess)), chances

    def _search(self) -> None:
        text = self._text
        self._matched, end = self._longest(text, len(text) - 1, 0)
        # A match that runs into the end of the text is a loop, which may go on.
        self._guess = "".join(islice(cycle(text[end : end + LONGEST_GUESS]), LONGEST_GUESS))
        earlier = self._history.text
        matched, end = self._longest(earlier, len(earlier), self._matched)
        if guess := earlier[end : end + LONGEST_GUESS].partition(_BETWEEN_REPLIES)[0]:
            self._matched, self._guess = matched, guess

    def _longest(self, source: str, stop: int, beyond: int) -> tuple[int, int]:
        """The latest longest match in `source[:stop]`, if over `beyond`: its length and its end."""
        text, matched, end = self._text, beyond, len(source)
        while matched < min(LONGEST_MATCH, len(text)):
            at = source.rfind(text[-matched - 1 :], 0, stop)
            if at < 0:
                break
            matched += 1
            stop = end = at + matched
        return matched, end
