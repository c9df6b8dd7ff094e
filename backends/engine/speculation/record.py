"""What a model's drafts have been worth: how often they were kept, and how long they took."""

from collections import deque
from statistics import median_low
from weakref import WeakKeyDictionary

from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.engine.speculation.proposer import Offer

PRIOR = 0.7  # That a drafted token is kept, until some have been.
FADING = 0.97
TRIAL_LENGTH = 2
# Tokens between the trial drafts of a model that does not pay. They keep its figures current, and
# grow rarer for as long as it still does not.
FIRST_REST, LONGEST_REST = 16, 512


class TrackRecord:
    def __init__(self, longest: int, length: int | None, chains: bool, shared: bool) -> None:
        """With `length`, every draft is so long. `chains`: time grows with a draft's length."""
        self._length, self._chains, self._shared = length, chains, shared
        self._right, self._tried = ([0.0] * (length or longest) for _ in range(2))
        self._chances = [PRIOR] * len(self._right)
        self._times: deque[float] = deque(maxlen=9)
        self._drafts: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()
        self._rested, self._rest = 0, FIRST_REST
        self._last_offer = 0, 0

    def offer(self, sequence: Sequence) -> Offer:
        self._score(sequence)
        # A step that cannot be queued ahead is offered for twice.
        this = id(sequence), len(sequence.tokens)
        self._rested, self._last_offer = self._rested + (this != self._last_offer), this
        # The median is not thrown by a pass that compiled a kernel, or by a busy moment.
        seconds = median_low(self._times) if self._times else 0.0
        times = (seconds, 0.0) if self._chains else (0.0, seconds)
        insisted = self._length or TRIAL_LENGTH * (self._rested >= self._rest)
        return Offer(self._chances, *times, self._shared, insisted)

    def drafted(self, drafts: dict[Sequence, list[int]]) -> None:
        was_trial = self._rested >= self._rest
        self._rested, self._rest = 0, min(2 * self._rest, LONGEST_REST) if was_trial else FIRST_REST
        for sequence, draft in drafts.items():
            self._drafts[sequence] = len(sequence.tokens), draft

    def timed(self, seconds: float, tokens: int) -> None:
        """Of one call that drafted so many tokens for each of its sequences."""
        self._times.append(seconds / tokens if self._chains else seconds)

    def _score(self, sequence: Sequence) -> None:
        start, draft = self._drafts.get(sequence, (0, []))
        if not draft or len(sequence.tokens) == start:
            return
        del self._drafts[sequence]
        for depth, (drafted, actual) in enumerate(
            zip(draft, sequence.tokens[start:], strict=False)
        ):
            self._right[depth] = FADING * self._right[depth] + (drafted == actual)
            self._tried[depth] = FADING * self._tried[depth] + 1
            if drafted != actual:
                break
        # A depth that has seldom been reached is taken to be like the one before it.
        chance, self._chances = PRIOR, []
        for right, tried in zip(self._right, self._tried, strict=True):
            self._chances.append(chance := (right + 4 * chance) / (tried + 4))
