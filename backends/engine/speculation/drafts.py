"""Decides which proposer drafts for each sequence, and how much."""

import math
from collections import defaultdict
from itertools import takewhile

from mlx_driver.backends.engine import masks
from mlx_driver.backends.engine.scheduler import Plan
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.speculation.proposer import Offer, Proposer
from mlx_driver.backends.engine.speculation.step_cost import StepCost
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.model.runner import Runner

SPELLING_CHANCE = 0.7  # That text which a grammar makes certain has the tokens that it guesses.


def best_length(chances: list[float], rows: int, costs: list[float]) -> tuple[int, float]:
    """The draft length that gives a batch the most tokens for its time, and that rate."""
    length, rate, expected, reach, time = 0, 1.0, 0.0, 1.0, 1.0
    for count, (chance, cost) in enumerate(zip(chances, costs, strict=True), 1):
        reach *= chance
        expected, time = expected + reach, time + cost
        if (this := (1 + expected / rows) / time) > rate:
            length, rate = count, this
    return length, rate


def _extra(rows: list[Row]) -> int:
    """The tokens of a step beyond one for each sequence."""
    return sum(row.size - 1 for row in rows)


def _pending(row: Row) -> int:
    """How many of the tokens before its draft a step in flight has yet to choose."""
    return row.stop - len(row.sequence.tokens)


class Drafts:
    def __init__(self, runner: Runner, proposers: list[Proposer]) -> None:
        self.can_propose_ahead = all(each.sees_ahead for each in proposers)
        self._costs = {True: StepCost(), False: StepCost()}  # For one row, and for several.
        self._proposers = proposers
        self._vocab_size = runner.vocab_size
        self._rolls_back_freely = runner.resumes_anywhere

    def record(self, rows: list[Row], seconds: float) -> None:
        if any(row.sequence.job.generation.speculate for row in rows):
            batch = [id(row.sequence) for row in rows]
            self._costs[len(rows) == 1].record(batch, _extra(rows), seconds)

    def propose(self, plan: Plan) -> None:
        batch = sum(map(len, plan.values()))
        rows = [row for task, own in plan.items() for row in own if self._may_draft(task, row)]
        asks: dict[Proposer, dict[Sequence, int]] = defaultdict(dict)
        extra = _extra(rows)
        for row in rows:
            offers = {each: each.offer(row.sequence, _pending(row)) for each in self._proposers}
            rated = {each: self._rate(row, offer, batch, extra) for each, offer in offers.items()}
            proposer = max(rated, key=lambda each: rated[each][1])
            if length := rated[proposer][0]:
                asks[proposer][row.sequence] = length
                row.chance = math.prod(offers[proposer].chances[:length])
                extra += length
        drafts = {key: x for each, own in asks.items() for key, x in each.propose(own).items()}
        for row in rows:
            # A tokenizer may know tokens that the model has no embedding for.
            row.draft = list(takewhile(self._vocab_size.__gt__, drafts.get(row.sequence, ())))
            if (constraint := row.sequence.constraint) and not _pending(row):
                row.draft = row.draft[: constraint.viable(row.draft)] if row.draft else []
                if not row.draft:
                    row.draft, row.chance = constraint.guess()[: self._room(row)], SPELLING_CHANCE
            row.chance = row.chance if row.draft else 1.0

    def finish(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.finish(sequence)

    def reset(self) -> None:
        for proposer in self._proposers:
            proposer.reset()

    def _may_draft(self, task: Task, row: Row) -> bool:
        sequence = row.sequence
        if not (task.speculates and task.generation.speculate and row.chooses):
            return False
        if task.job.media and task.job.media.sealed:
            return False
        if not self._rolls_back_freely:
            # Tokens that a rollback undid go through once undisturbed, or they could pile up.
            if row.reads_prompt or (row.stop - row.start > 1 and sequence.replays):
                return False
        # A draft must not delay a reply's first text.
        elif row.reads_prompt and not (sequence.generated and task.fanout == 1):
            return False
        return masks.are_quick(sequence)

    @staticmethod
    def _room(row: Row) -> int:
        return max(row.sequence.room - _pending(row) - 1, 0)

    def _rate(self, row: Row, offer: Offer, batch: int, extra: int) -> tuple[int, float]:
        chances, cost = offer.chances[: self._room(row)], self._costs[batch == 1]
        if offer.insisted:
            return min(offer.insisted, len(chances)), math.inf
        # Recurrent state goes back to the start of the step, so kept tokens may be fed twice.
        times, own = 1 if self._rolls_back_freely else 2, offer.seconds / cost.plain_seconds / batch
        shares = [share * times + own for share in cost.shares(extra, len(chances))]
        return best_length(chances, batch, shares)
