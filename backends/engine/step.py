"""One step: a forward pass over some rows, and the tokens that are drawn from its logits.

On a GPU neither waits for the host. The next step's pass is queued behind this one's draws, fed
with tokens that nobody has read yet, and the host reads them and computes masks while it runs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from mlx_driver.backends.engine import masks
from mlx_driver.backends.engine.sampling import Draw, Drawn, Sampler
from mlx_driver.backends.engine.scheduler import Plan
from mlx_driver.backends.engine.sequence import Row
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.runner import Runner

WORTH_QUEUING = 0.75  # The share of its rows that a step queued ahead must be expected to use.


class Step:
    def __init__(self, plan: Plan, before: "Step | None" = None) -> None:
        """With `before`, each row is fed the last token that its sequence draws in that step."""
        self.plan = plan
        self.drawn: Drawn | None = None
        self._before = before
        self._logits: Any = None

    @property
    def rows(self) -> Iterator[Row]:
        return (row for rows in self.plan.values() for row in rows)

    def needs(self) -> list[int]:
        """The blocks that it takes from each of the pool's groups."""
        each = (row.sequence.state.needs(row.size) for row in self.rows)
        return [sum(counts) for counts in zip(*each, strict=True)]

    def launch(self, runner: Runner) -> None:
        before, self._before = self._before, None
        last = (
            {row.sequence: row.draws.get(len(row.draft), 0) for row in before.rows}
            if before
            else {}
        )
        feeds = []
        for row in self.rows:
            sequence = row.sequence
            known = [~last[sequence]] if before else sequence.tokens[row.start : row.stop]
            if row.draft or before:
                row.savepoint = sequence.state.savepoint()
            wants = sequence.job.media, row.taps, row.records
            feeds.append(Feed(sequence.state, known + row.draft, row.outputs, *wants))
        logits = runner.forward(feeds, before.drawn.tokens if before and before.drawn else None)
        self._logits = logits.array
        for index, row in enumerate(self.rows):
            row.logits, row.hidden = logits.rows[index], logits.hidden.get(index)

    def draw(self, sampler: Sampler, guard: Callable[[Task], AbstractContextManager[None]]) -> None:
        draws: list[Draw] = []
        logits, self._logits = self._logits, None
        for task, rows in list(self.plan.items()):
            with guard(task):
                for row in rows:
                    if not row.draft:  # Its tokens stand, so the state before them can be freed.
                        row.savepoint = None
                    if row.reads:
                        task.read(row, logits[row.logits.start : row.logits.stop])
                        row.logits = row.logits[row.reads - 1 :]
                    draws += task.draws(row, len(draws)) if row.chooses else []
        if draws:
            self.drawn = sampler(logits, draws)

    def following(self) -> Plan:
        """The next step's rows if every draft is accepted, or none if that is not worth trying."""
        plan: Plan = {}
        expected = count = 0.0
        for task, rows in self.plan.items():
            if not task.speculates or task.failures or len(rows) < len(task.sequences):
                return {}
            for row in rows:
                if not (row.chooses and masks.are_quick(row.sequence)):
                    return {}
                if task.fanout > 1 and row.reads_prompt:  # It is about to fork.
                    return {}
                stop = row.stop + len(row.draft)
                if len(row.draft) in row.draws and row.sequence.room > stop + 1 - len(
                    row.sequence.tokens
                ):
                    plan.setdefault(task, []).append(
                        Row(row.sequence, stop, stop + 1, chooses=True)
                    )
                    expected += row.chance * row.sequence.free_share
                count += 1
        return plan if expected >= WORTH_QUEUING * count else {}

    def drop(self, task: Task, keeps: Callable[[Row], bool] = lambda _: False) -> None:
        """Take back rows of a step that is in flight. What it computes for them is ignored."""
        rows = self.plan.pop(task, [])
        if kept := [row for row in rows if keeps(row)]:
            self.plan[task] = kept
        for row in rows:
            if row not in kept:
                row.sequence.state.rewind(row.start, row.savepoint)
