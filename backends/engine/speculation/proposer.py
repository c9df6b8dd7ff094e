"""What every source of drafts offers."""

from typing import NamedTuple, Protocol

from mlx_driver.backends.engine.sequence import Sequence


class Offer(NamedTuple):
    chances: list[float]  # That each token is kept, given that those before it were.
    seconds: float = 0.0  # To propose one token.
    insisted: int = 0  # A length to draft whatever the odds: the user's, or a trial's.


class Proposer(Protocol):
    # Whether it can guess past tokens that a step in flight has yet to draw.
    sees_ahead: bool

    def offer(self, sequence: Sequence, pending: int) -> Offer:
        """What it could draft after the sequence's tokens and `pending` more."""

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts of at most these lengths, which follow its last offers."""

    def finish(self, sequence: Sequence) -> None: ...

    def reset(self) -> None:
        """A step failed, and may have left its state half written."""
