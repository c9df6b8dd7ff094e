"""Decides which proposer drafts for each sequence, and how much."""

import math
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from mlx_driver.backends.engine import masks
from mlx_driver.backends.engine.scheduler import Plan
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.speculation.proposer import Offer, Proposer
from mlx_driver.backends.engine.speculation.step_cost import StepCost
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.model.runner import Runner

SPELLING_CHANCE = 0.7  # That text which a grammar makes certain has the tokens that it guesses.
MOST_RECORDED = 9  # Tokens of a row whose recurrent state is kept after each.
MOST_REFED = 8  # Tokens that rejected drafts have undone, past which a row goes undrafted.


def best_length(chances: list[float], rows: float, costs: list[float]) -> tuple[int, float]:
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


def _room(row: Row) -> int:
    return max(row.sequence.room - _pending(row) - 1, 0)


class _Choice(NamedTuple):
    rate: float
    length: int
    proposer: Proposer


class Drafts:
    def __init__(self, runner: Runner, proposers: list[Proposer], workspace: int = 0) -> None:
        """`workspace` is the memory that a step may take for itself."""
        self._costs = {True: StepCost(), False: StepCost()}  # For one row, and for several.
        self._runner, self._proposers = runner, proposers
        self._recordable = workspace // max(runner.footprint.recurrent(0), 1)  # Tokens of a step.

    def record(self, rows: list[Row], seconds: float) -> None:
        if any(row.sequence.job.generation.speculate for row in rows):
            batch = [id(row.sequence) for row in rows]
            self._costs[len(rows) == 1].record(batch, _extra(rows), seconds)

    def propose(self, plan: Plan) -> bool:
        """Give the rows their drafts. False if the best need the tokens of a step in flight."""
        everyone = [row for own in plan.values() for row in own]
        rows = [row for task, own in plan.items() for row in own if self._may_draft(task, row)]
        offers = {
            row: {each: each.offer(row.sequence, _pending(row)) for each in self._proposers}
            for row in rows
        }
        asks: dict[Proposer, dict[Sequence, int]] = defaultdict(dict)
        for row, (_, length, proposer) in self._choices(offers, len(everyone)).items():
            if _pending(row) and not proposer.sees_ahead:
                return False
            asks[proposer][row.sequence] = length
            row.chance = math.prod(offers[row][proposer].chances[:length])
        drafts = {key: x for each, own in asks.items() for key, x in each.propose(own).items()}
        for row in rows:
            self._give(row, drafts.get(row.sequence, []))
        for task, own in plan.items():
            for row in own if self._will_draft(task) else ():
                row.taps = any(each.taps(row) for each in self._proposers)
        recorded = self._most_recorded(len(everyone)) if any(row.draft for row in rows) else 0
        for row in rows:
            row.records = bool(row.draft) and row.size <= recorded
        return True

    def observe(self, row: Row, stop: int) -> None:
        """The row's step is over, and the sequence keeps the positions before `stop`."""
        for proposer in self._proposers if row.hidden is not None else ():
            proposer.observe(row, stop)
        state, row.hidden = row.sequence.state, None
        if state.recurrent and state.length <= stop:  # Else it is that of a step in flight.
            state.recurrent.forget()

    def finish(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.finish(sequence)

    def reset(self) -> None:
        for proposer in self._proposers:
            proposer.reset()

    @staticmethod
    def _will_draft(task: Task) -> bool:
        """Whether this task may be drafted for, or a later one that goes on from its prompt."""
        job = task.job
        prefills = not (task.max_tokens or job.scoring or job.texts)
        sealed = job.media is not None and job.media.sealed
        return task.speculates and (task.generation.speculate or prefills) and not sealed

    def _may_draft(self, task: Task, row: Row) -> bool:
        sequence = row.sequence
        if not (row.chooses and self._will_draft(task)):
            return False
        if not self._runner.resumes_anywhere:
            if row.reads_prompt or self._refed(row) > MOST_REFED:
                return False
        # A draft must not delay a reply's first text.
        elif row.reads_prompt and not (sequence.generated and task.fanout == 1):
            return False
        return masks.are_quick(sequence)

    def _refed(self, row: Row) -> int:
        """How many of its tokens are fed again because recurrent state had to go back."""
        undone = row.sequence.replays and not self._runner.resumes_anywhere
        return row.stop - row.start - 1 if undone else 0

    def _most_recorded(self, batch: int) -> int:
        """The largest row whose recurrent state can go back to any of its tokens."""
        most = min(MOST_RECORDED, self._recordable // batch)
        return most if most > 1 and self._runner.records else 0

    def _give(self, row: Row, draft: list[int]) -> None:
        # A tokenizer may know tokens that the model has no embedding for.
        row.draft = list(takewhile(self._runner.vocab_size.__gt__, draft))
        if (constraint := row.sequence.constraint) and not _pending(row):
            row.draft = row.draft[: constraint.viable(row.draft)] if row.draft else []
            if not row.draft:
                row.draft, row.chance = constraint.guess()[: _room(row)], SPELLING_CHANCE
        row.chance = row.chance if row.draft else 1.0

    def _choices(self, offers: dict[Row, dict[Proposer, Offer]], batch: int) -> dict[Row, _Choice]:
        rows = list(offers)
        extra, choices = _extra(rows), {}
        if batch > 1 and len(rows) == batch and not extra and not self._runner.packs:
            # Rows of different lengths would each need a pass, so a model drafts for all or none.
            together = self._best(rows, offers, batch, 0)
            if together.length and not together.proposer.sees_ahead:
                return dict.fromkeys(rows, together)
            offers = {
                row: {each: x for each, x in own.items() if each.sees_ahead or x.insisted}
                for row, own in offers.items()
            }
        for row in rows:
            if (choice := self._best([row], offers, batch, extra)).length:
                choices[row] = choice
                extra += choice.length
        return choices

    def _best(
        self, rows: list[Row], offers: dict[Row, dict[Proposer, Offer]], batch: int, extra: int
    ) -> _Choice:
        """One proposer and one length for all of `rows`."""
        choices = []
        for proposer in offers[rows[0]]:
            own = [offers[row][proposer] for row in rows]
            columns = zip(*(offer.chances for offer in own), strict=False)
            chances = [sum(each) / len(rows) for each in columns][: min(map(_room, rows))]
            insisted = min(max(offer.insisted for offer in own), len(chances))
            length, rate = insisted, math.inf
            if not insisted:
                length, rate = self._rate(rows, own[0]._replace(chances=chances), batch, extra)
            choices.append(_Choice(rate, length, proposer))
        return max(choices, key=lambda choice: choice.rate)

    def _rate(self, rows: list[Row], offer: Offer, batch: int, extra: int) -> tuple[int, float]:
        chances, cost, count = offer.chances, self._costs[batch == 1], len(rows)
        if not chances:
            return 0, 1.0
        each = cost.shares(extra, len(chances) * count)
        shares = [sum(each[at : at + count]) for at in range(0, len(each), count)]
        unit = count / (batch if offer.shared else 1) / cost.plain_seconds
        own = [unit * (offer.seconds + offer.setup * (not at)) for at in range(len(chances))]
        free = [share + time for share, time in zip(shares, own, strict=True)]
        if self._runner.resumes_anywhere:
            return best_length(chances, batch / count, free)
        # Otherwise a rejection feeds again the tokens that were kept, and any before the draft.
        refed = self._refed(rows[0])
        dear = [
            x + share * (1 + refed * (1 - p))
            for x, share, p in zip(free, shares, chances, strict=True)
        ]
        most = max(self._most_recorded(batch) - rows[0].size, 0)
        options = (chances, dear), (chances[:most], free[:most])
        return max(
            (best_length(x, batch / count, costs) for x, costs in options), key=lambda x: x[1]
        )
