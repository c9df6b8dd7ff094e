"""Decides what to propose beyond each sequence's known tokens, and how much of it."""

from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from mlx_driver.backends.engine.drafter import Drafter
from mlx_driver.backends.engine.lookup import LONGEST_MATCH, History, Lookup
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.runner import Runner

PRIOR_COST = 0.1


class StepCost:
    """What one more token adds to a step, as a share of the same batch's step without drafts."""

    def __init__(self) -> None:
        self.plain_seconds = 0.0
        self._batch: Any = None
        self._shares = {True: PRIOR_COST, False: PRIOR_COST}  # For one row, and for several.

    def share(self, rows: int) -> float:
        return self._shares[rows == 1]

    def record(self, rows: list[Row], seconds: float) -> None:
        batch, alone = [id(row.sequence) for row in rows], len(rows) == 1
        extra = sum(row.count - 1 + len(row.draft) for row in rows)
        share = self._shares[alone]
        if not extra:
            known = batch == self._batch
            self.plain_seconds += (seconds - self.plain_seconds) * (0.3 if known else 1)
            self._batch = batch
            # A cost overestimated in a busy moment must not end drafting, and measuring, for good.
            self._shares[alone] += 0.01 * min(PRIOR_COST - share, 0)
        elif batch == self._batch:
            seen = min(max((seconds / self.plain_seconds - 1) / extra, 0.01), 1)
            self._shares[alone] += (seen - share) * min(0.04 * extra, 0.3)


def best_width(chances: list[float], rows: int, cost: float) -> tuple[int, float]:
    """The draft length that gives a batch the most tokens for its time, and that rate."""
    width, rate, expected, reach = 0, 1.0, 0.0, 1.0
    for count, chance in enumerate(chances, 1):
        reach *= chance
        expected += reach
        if (this := (1 + expected / rows) / (1 + cost * count)) > rate:
            width, rate = count, this
    return width, rate


class Drafts:
    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self.cost = StepCost()
        self._drafter = drafter
        self._width = runner.width
        self._rolls_back_freely = runner.resumes_anywhere
        self._history = History()
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._replaying: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def promising(self, rows: list[Row]) -> bool:
        """Whether the step after this one is likely to have a draft."""
        guesses = (self._guess(row.sequence, len(rows))[0] for row in rows)
        return self._drafter is not None or any(len(guess) > 1 for guess in guesses)

    def propose(self, rows: list[Row], batch: int) -> None:
        asks: dict[Sequence, int] = {}
        for row in rows:
            sequence = row.sequence
            # Tokens that a rollback undid go through once undisturbed, or they could pile up.
            if self._replaying.pop(sequence, None) == sequence.state.length:
                continue
            row.draft, rate = self._guess(sequence, batch)
            if self._drafter and sequence.job.options.speculate:
                width = self._drafter_width(self._drafter, batch, rate)
                if width := min(width, self._room(sequence)):
                    asks[sequence] = width
        drafted = self._drafter.propose(asks) if self._drafter and asks else {}
        for row in rows:
            sequence = row.sequence
            row.draft = drafted.get(sequence, row.draft)
            if sequence.constraint and row.draft:
                row.draft = row.draft[: sequence.constraint.viable(row.draft)]
            if sequence.constraint and sequence.job.options.speculate and not row.draft:
                row.draft = sequence.constraint.guess()[: self._room(sequence)]
            if row.draft:
                self._replaying[sequence] = sequence.state.length

    def finish(self, sequence: Sequence) -> None:
        if sequence.generated:
            start = max(len(sequence.job.prompt) - LONGEST_MATCH, 0)
            self._history.add(sequence.tokens[start:])
        if self._drafter:
            self._drafter.finish(sequence)

    def reset(self) -> None:
        """After a failed step, which may have left the drafter's states half written."""
        if self._drafter:
            self._drafter.reset()

    def _token_cost(self, batch: int) -> float:
        # Recurrent state goes back to the start of the step, so kept tokens may be fed twice.
        return self.cost.share(batch) * (1 if self._rolls_back_freely else 2)

    def _room(self, sequence: Sequence) -> int:
        return (sequence.job.options.max_tokens or 0) - sequence.generated - 1

    def _guess(self, sequence: Sequence, batch: int) -> tuple[list[int], float]:
        if not sequence.job.options.speculate:
            return [], 1.0
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup(self._history, sequence.job)
        guess, chances = self._lookups[sequence].guess(sequence.tokens)
        width, rate = best_width(chances[: self._room(sequence)], batch, self._token_cost(batch))
        # A tokenizer may know tokens that the model has no embedding for.
        return list(takewhile(self._width.__gt__, guess[:width])), rate

    def _drafter_width(self, drafter: Drafter, batch: int, to_beat: float) -> int:
        if drafter.block_size:
            return drafter.block_size
        own = drafter.seconds / (self.cost.plain_seconds or float("inf")) / batch
        width, rate = best_width([drafter.chance] * 8, batch, self._token_cost(batch) + own)
        return width if rate > to_beat else drafter.trial()
