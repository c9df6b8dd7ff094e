"""Decides what to propose beyond each sequence's known tokens, and how much of it."""

from itertools import takewhile
from weakref import WeakKeyDictionary

from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.speculation.draft_model import Drafter
from mlx_driver.backends.engine.speculation.lookup import LONGEST_MATCH, History, Lookup
from mlx_driver.backends.engine.speculation.step_cost import StepCost
from mlx_driver.backends.model.runner import Runner

DRAFTER_TOKENS = 8  # The longest draft that is asked of a model unless the user says otherwise.


def best_width(chances: list[float], rows: int, costs: list[float]) -> tuple[int, float]:
    """The draft length that gives a batch the most tokens for its time, and that rate."""
    width, rate, expected, reach, time = 0, 1.0, 0.0, 1.0, 1.0
    for count, (chance, cost) in enumerate(zip(chances, costs, strict=True), 1):
        reach *= chance
        expected, time = expected + reach, time + cost
        if (this := (1 + expected / rows) / time) > rate:
            width, rate = count, this
    return width, rate


def _extra(rows: list[Row]) -> int:
    """The tokens of a step beyond one for each sequence."""
    return sum(row.count - 1 + len(row.draft) for row in rows)


class Drafts:
    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self._costs = {True: StepCost(), False: StepCost()}  # For one row, and for several.
        self._drafter = drafter
        self._width = runner.width
        self._rolls_back_freely = runner.resumes_anywhere
        self._history = History()
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._replaying: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def promising(self, rows: list[Row]) -> bool:
        """Whether the step after this one is likely to have a draft."""
        guesses = (self._guess(row.sequence, len(rows), 0)[0] for row in rows)
        return self._drafter is not None or any(len(guess) > 1 for guess in guesses)

    def record(self, rows: list[Row], seconds: float) -> None:
        if any(row.sequence.job.options.speculate for row in rows):
            batch = [id(row.sequence) for row in rows]
            self._costs[len(rows) == 1].record(batch, _extra(rows), seconds)

    def propose(self, rows: list[Row], batch: int) -> None:
        asks: dict[Sequence, int] = {}
        extra = _extra(rows)
        for row in rows:
            sequence = row.sequence
            # Tokens that a rollback undid go through once undisturbed, or they could pile up.
            if self._replaying.pop(sequence, None) == sequence.state.length:
                continue
            row.draft, rate = self._guess(sequence, batch, extra)
            if self._drafter and sequence.job.options.speculate:
                width = self._drafter_width(self._drafter, batch, extra, rate)
                if width := min(width, self._room(sequence)):
                    asks[sequence] = width
            extra += asks.get(sequence, len(row.draft))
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

    def _token_costs(self, batch: int, extra: int, count: int) -> list[float]:
        # Recurrent state goes back to the start of the step, so kept tokens may be fed twice.
        times = 1 if self._rolls_back_freely else 2
        return [share * times for share in self._costs[batch == 1].shares(extra, count)]

    def _room(self, sequence: Sequence) -> int:
        return (sequence.job.options.max_tokens or 0) - sequence.generated - 1

    def _guess(self, sequence: Sequence, batch: int, extra: int) -> tuple[list[int], float]:
        if not sequence.job.options.speculate:
            return [], 1.0
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup(self._history, sequence.job)
        guess, chances = self._lookups[sequence].guess(sequence.tokens, sequence.forced)
        chances = chances[: self._room(sequence)]
        width, rate = best_width(chances, batch, self._token_costs(batch, extra, len(chances)))
        # A tokenizer may know tokens that the model has no embedding for.
        return list(takewhile(self._width.__gt__, guess[:width])), rate

    def _drafter_width(self, drafter: Drafter, batch: int, extra: int, to_beat: float) -> int:
        if drafter.block_size:
            return drafter.block_size
        own = drafter.seconds / self._costs[batch == 1].plain_seconds / batch
        costs = [cost + own for cost in self._token_costs(batch, extra, DRAFTER_TOKENS)]
        width, rate = best_width([drafter.chance] * DRAFTER_TOKENS, batch, costs)
        return width if rate > to_beat else drafter.trial()
