"""Guesses a sequence's next tokens from where its last ones were seen before.

Tokens are held as the characters of a string, so a search is one `str.rfind` and needs no index.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.engine.speculation.proposer import Offer, Proposer

LONGEST_MATCH = 16
LONGEST_GUESS = 24
REMEMBERED = 1 << 16  # Tokens of earlier replies.
SEARCHED_AS_TEXT = 4096  # Tokens at the end of the prompt.
_QUOTED_WORD = re.compile(r"[^\w ](\w+)\Z")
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
    """What all sequences share: recent replies, and the odds of each way of guessing."""

    def __init__(self) -> None:
        self.text = ""
        self.token_odds, self.word_odds = Odds(), Odds()

    def add(self, tokens: list[int]) -> None:
        self.text = (self.text + _spell(tokens) + _BETWEEN_REPLIES)[-REMEMBERED:]


@dataclass
class _Guess:
    odds: Odds
    tokens: str = ""
    matched: int = 0

    def chances(self) -> list[float]:
        return [self.odds.chance(self.matched + ahead) for ahead in range(len(self.tokens))]

    def score(self, actual: str, start: int, forced: set[int]) -> None:
        """Forced text repeats from reply to reply, and says nothing of what the model chooses."""
        for ahead, (guessed, came) in enumerate(zip(self.tokens, actual, strict=False)):
            if start + ahead not in forced:
                self.odds.record(self.matched + ahead, guessed == came)
            if guessed != came:
                break


class _Search:
    """Every guess is scored against what came next, so the odds are learnt without drafting."""

    def __init__(self, history: History, job: Job) -> None:
        self._history = history
        self._job = job
        self._text = ""
        self.offered: list[int] = []
        self.drafted: list[int] = []  # The last draft, which may still be in flight.
        self._by_tokens = _Guess(Odds(history.token_odds))
        self._by_word = _Guess(Odds(history.word_odds))

    def guess(self, tokens: list[int], forced: set[int]) -> tuple[list[int], list[float]]:
        """The likeliest continuation, and each token's chance given that those before it hold."""
        guesses = self._by_tokens, self._by_word
        if new := _spell(tokens[len(self._text) :]):
            for guess in guesses:
                guess.score(new, len(self._text), forced)
            self._text += new
            self._match_tokens(self._by_tokens)
            self._match_word(self._by_word, tokens)
        chances, guess = max(((each.chances(), each) for each in guesses), key=lambda x: x[0][:1])
        return list(map(ord, guess.tokens)), chances

    def _match_tokens(self, guess: _Guess) -> None:
        text = self._text
        guess.matched, end = self._longest(text, len(text) - 1, 0)
        # A match that runs into the end of the text is a loop, which may go on.
        guess.tokens = "".join(islice(cycle(text[end : end + LONGEST_GUESS]), LONGEST_GUESS))
        earlier = self._history.text
        matched, end = self._longest(earlier, len(earlier), guess.matched)
        if tokens := earlier[end : end + LONGEST_GUESS].partition(_BETWEEN_REPLIES)[0]:
            guess.matched, guess.tokens = matched, tokens

    def _match_word(self, guess: _Guess, tokens: list[int]) -> None:
        """A word of the prompt has other tokens after a quotation mark than after a space."""
        decode, guess.tokens = self._job.decode, ""
        word = _QUOTED_WORD.search(decode(tokens[-6:]))
        if word and (at := self._prompt_text.rfind(" " + word[1])) >= 0:
            at += len(word[0])
            rest = decode.tokens_for(self._prompt_text[at : at + 3 * LONGEST_GUESS])
            guess.matched, guess.tokens = len(word[1]), _spell(rest[:LONGEST_GUESS])

    @cached_property
    def _prompt_text(self) -> str:
        return self._job.decode(self._job.prompt[-SEARCHED_AS_TEXT:])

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


class Lookup(Proposer):
    """Drafts from the prompt, the reply so far, and recent replies."""

    sees_ahead = True

    def __init__(self) -> None:
        self._history = History()
        self._searches: WeakKeyDictionary[Sequence, _Search] = WeakKeyDictionary()

    def offer(self, sequence: Sequence, pending: int) -> Offer:
        if (search := self._searches.get(sequence)) is None:
            search = self._searches[sequence] = _Search(self._history, sequence.job)
        guess, chances = search.guess(sequence.tokens, sequence.forced)
        in_flight, search.drafted, search.offered = search.drafted, [], guess[pending:]
        if not pending:
            return Offer(chances)
        if len(guess) <= pending or guess[: pending - 1] != in_flight[: pending - 1]:
            return Offer([])
        # The draft in flight is taken as accepted. The token after it is still a guess.
        return Offer([chances[pending - 1] * chances[pending], *chances[pending + 1 :]])

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for sequence, length in asks.items():
            self._searches[sequence].drafted = self._searches[sequence].offered[:length]
        return {sequence: self._searches[sequence].drafted for sequence in asks}

    def finish(self, sequence: Sequence) -> None:
        if sequence.generated:
            start = max(len(sequence.job.prompt) - LONGEST_MATCH, 0)
            self._history.add(sequence.tokens[start:])
