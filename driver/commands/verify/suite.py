"""The checks, in order. Only one driver runs at a time, so a model needs to fit only once."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from mlx_driver.commands.verify import agent, recording, refusals, scores, text
from mlx_driver.commands.verify.agreement import default_tolerance
from mlx_driver.commands.verify.encoder import Encoder
from mlx_driver.commands.verify.outcome import Outcome, Skip, attempt
from mlx_driver.commands.verify.provenance import Provenance, provenance
from mlx_driver.commands.verify.replies import PATIENCE
from mlx_driver.commands.verify.runs import Runs, seeds
from mlx_driver.commands.verify.subject import Subject, start
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.results import EngineStats
from mlx_driver.utils.settings import Settings

_DRAFT_BLOCK = 4
_CHECKS = {
    "round trips": text.round_trips,
    "text stays text": text.text_stays_text,
    "chat boundaries": text.chat_boundaries,
    "roles": refusals.roles,
    "budgets": refusals.budgets,
    "temperatures": refusals.temperatures,
    "overflow": refusals.overflow,
    "seeds": seeds,
    "tool loop": agent.tool_loop,
    "hard arguments": agent.hard_arguments,
}


class Suite:
    def __init__(
        self, settings: Settings, tolerance: float | None, show: Callable[[Outcome], None]
    ) -> None:
        self.outcomes: list[Outcome] = []
        self.tolerance = tolerance
        self.engine: EngineStats | None = None
        self._settings = settings
        self._show = show
        self._weight_files: list[Path] = []

    @cached_property
    def provenance(self) -> Provenance:
        """Hashing takes time, so it waits until something asks."""
        return provenance(self._settings, self._weight_files)

    def run(self, record: Path | None, replay: recording.Recording | None) -> None:
        cold = replace(self._settings, cache_memory=0)
        if cold.drafter:  # Left to adapt, the driver would look the replies up instead.
            cold = replace(cold, draft_block_size=cold.draft_block_size or _DRAFT_BLOCK)
        with ExitStack() as running:
            try:
                subject = Subject(self._settings, running.enter_context(start(cold)))
            except DriverError as error:
                self._add(Outcome("load", "fail", str(error)))
                return
            self._weight_files = subject.checkpoint.weight_files
            if self.tolerance is None:
                self.tolerance = default_tolerance(subject.checkpoint, self._settings)
            if "generate" not in subject.methods:
                self._add(Outcome("load", "pass", "an encoder"))
                self._run_encoder(subject, Encoder(subject, self.tolerance), record, replay)
                return
            ties = (
                f"may part at a tie within {self.tolerance}" if self.tolerance else "must be equal"
            )
            self._add(Outcome("load", "pass", f"replies {ties}"))

            for name, check in _CHECKS.items():
                self._check(name, partial(check, subject))
            if subject.sees:
                self._check("image", partial(agent.image, subject, self.tolerance))
            self._check("scores", partial(scores.scores, subject, self.tolerance))
            runs = Runs(subject, self.tolerance)
            self._check("cold", runs.cold)
            self._check("batched", runs.batched)
            self._check("speculative", runs.speculative)
            self._check("warm from a file", runs.warm_from_a_file)
            if replay:
                again = partial(recording.replay, replay, subject, self.provenance, self.tolerance)
                self._check("replay", again)
            if record:
                self._record(lambda: recording.record(record, subject, runs, self.provenance))
            self._note_engine(subject)
        self._check("warm from memory", partial(self._warm, runs))

    def _run_encoder(
        self,
        subject: Subject,
        encoder: Encoder,
        record: Path | None,
        replay: recording.Recording | None,
    ) -> None:
        for name, check in encoder.checks.items():
            self._check(name, check)
        if replay:
            self._check("replay", partial(recording.replay_rows, replay, encoder, self.provenance))
        if record:
            self._record(lambda: recording.record_rows(record, encoder, self.provenance))
        self._note_engine(subject)

    def _note_engine(self, subject: Subject) -> None:
        with suppress(DriverError):  # Asked last, since some shortcuts are probed on first use.
            self.engine = subject.driver.model.stats(timeout=PATIENCE).engine

    def _record(self, save: Callable[[], str]) -> None:
        if any((each.check, each.status) == ("replay", "fail") for each in self.outcomes):
            self._add(Outcome("record", "skip", "the replay failed, so nothing was saved"))
        else:
            self._check("record", save)

    def _warm(self, runs: Runs) -> str:
        if self._settings.cache_memory == 0:
            raise Skip("--cache-memory is 0")
        with start(self._settings) as driver:
            return runs.warm(driver)

    def _check(self, name: str, check: Callable[[], str]) -> None:
        self._add(attempt(name, check))

    def _add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self._show(outcome)
