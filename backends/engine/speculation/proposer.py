"""What every source of drafts offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from mlx_driver.backends.engine.sequence import Row, Sequence


class Offer(NamedTuple):
    chances: list[float]  # That each token is kept, given that those before it were.
    seconds: float = 0.0  # To propose one token.
    setup: float = 0.0  # Seconds for a draft of any length.
    shared: bool = True  # Whether those times cover all the sequences of a step, or only this one.
    insisted: int = 0  # A length to draft whatever the odds: the user's, or a trial's.


class Proposer(ABC):
    # Whether it can guess past tokens that a step in flight has yet to draw. If not, an offer with
    # `pending` tokens says what it could do once they are known.
    sees_ahead = False

    @abstractmethod
    def offer(self, sequence: Sequence, pending: int) -> Offer:
        """What it could draft after the sequence's tokens and `pending` more."""

    @abstractmethod
    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts of at most these lengths, which follow its last offers."""

    @abstractmethod
    def finish(self, sequence: Sequence) -> None: ...

    def taps(self, row: Row) -> bool:
        """Whether it wants to `observe` the hidden states of this row."""
        return False

    def observe(self, row: Row, stop: int) -> None:  # noqa: B027
        """The row's step is over, and its hidden states hold for the positions before `stop`."""

    def reset(self) -> None:  # noqa: B027
        """A step failed, and may have left its state half written."""
