"""One job inside the engine: its sequences, how their tokens are chosen, and its reply."""

import time
from concurrent.futures import Future
from typing import Any

import numpy as np

from mlx_driver.backends.engine import masks
from mlx_driver.backends.engine.job import Job, Sampling
from mlx_driver.backends.engine.sampling import Draw, Drawn, best, log_softmax
from mlx_driver.backends.engine.scoring import Scorer
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.kv.snapshot import Snapshot
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.prefix import Keys
from mlx_driver.backends.prefix_cache.restore import Steps
from mlx_driver.utils.protocol.events import (
    Alternative,
    Candidate,
    Finished,
    Logprob,
    Text,
    Timings,
)


class Task:
    """Draws samples. With one sample the text streams; with more, the best comes at the end."""

    speculates = True

    def __init__(self, job: Job, xp: Any) -> None:
        """`xp` is the array library of the model's logits."""
        self.job = job
        self.generation = generation = job.generation
        self.keys: Keys = np.array(job.prompt, np.int64)
        if job.media:
            job.media.stamp(self.keys)
        self.max_tokens = generation.max_tokens  # Memory may allow fewer.
        self.fanout = max(generation.candidates, generation.beams)
        self.sequences: list[Sequence] = []  # Empty until it starts; then those still growing.
        self.ended: list[Sequence] = []
        # Until it has a state to go on from: the work of finding one, and what that waits for.
        self.starting: Steps[None] | None = None
        self.awaited: Future[Any] | None = None
        self.reading = False  # It is reading files, which others with its prefix should wait for.
        self.marks: set[int] = set()  # Positions that later prompts should be able to go on from.
        self.snapshots: dict[int, Snapshot] = {}  # Kept only for a job that exports its state.
        self.failures = 0  # The steps that have failed since it last chose a token.
        self.restarts = 0  # The failures after which its samples or beams began again.
        self.cached_tokens = self.decode_steps = self.draft_tokens = self.accepted_tokens = 0
        self._xp = xp
        self._scorer = job.scoring and Scorer(job, job.scoring, xp)
        self._forked = False
        self._logprobs: list[Logprob] = []
        self._started = self._first_token = 0.0

    @property
    def ready(self) -> bool:
        """Whether its sequences have state, and so can be in a step."""
        return bool(self.sequences) and self.starting is None

    @property
    def length(self) -> int:
        """Of its prompt and of what it has generated."""
        return len(self.sequences[0].tokens if self.sequences else self.keys)

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from a cache, which holds no logits."""
        if self._scorer and not self._scorer.done:
            return self._scorer.position
        return self.length - bool(self.max_tokens)

    @property
    def branch_point(self) -> int:
        """Where a job with the same prompt would go on from."""
        scoring = self.job.scoring
        return (scoring.start if scoring and scoring.endings else len(self.keys)) - 1

    def row(self, sequence: Sequence, stop: int, most_read: int) -> Row:
        """The sequence's part in a step that would end at `stop`."""
        start, scorer = sequence.state.length, self._scorer
        unread = scorer.position if scorer and not scorer.done else len(sequence.tokens)
        stop = min(stop, unread + most_read)
        if self.job.media:
            stop = self.job.media.chunk_end(start, stop)
        chooses = stop == len(sequence.tokens) and self.max_tokens > 0
        reads = max(stop - unread, 0)
        return Row(sequence, start, stop, chooses, start < len(self.keys), reads=reads)

    def read(self, row: Row, outputs: Any) -> None:
        """Take what the model gave for the last `row.reads` of the row's tokens."""
        assert self._scorer
        self._scorer.read(outputs[: row.reads])
        self.failures = 0

    def start(self, state: State) -> None:
        if self.sequences:  # It made way, or was in a step that failed. Its tokens stand.
            self.sequences[0].resume(state)
            return
        self._started = time.perf_counter()
        self.cached_tokens = state.length
        self.ended, self._forked = [], self.fanout == 1
        self.sequences = [sequence := Sequence(self.job, self.keys, state, self.max_tokens)]
        if sequence.constraint and self.speculates:
            self._force(sequence, sequence.constraint.start())
            self._send()

    def draws(self, row: Row, first: int) -> list[Draw]:
        """What to draw for a row that chooses. The first will be the step's draw number `first`."""
        sequence, sampling = row.sequence, self._sampling
        draws: list[Draw] = []
        for at, allowed in masks.along(row):
            row.draws[at] = first + len(draws)
            drafted = row.draft[len(sequence.tokens) - row.stop : at]
            recent, counts = sequence.penalised(drafted)
            position = sequence.position + len(drafted)
            draws += [
                Draw(row.logits[at], sampling, sample, position, recent, counts, allowed)
                for sample in self._samples(sequence)
            ]
        return draws

    def choose(self, rows: list[Row], drawn: Drawn) -> None:
        self._first_token = self._first_token or time.perf_counter()
        self.decode_steps += not rows[0].reads_prompt
        self.failures = 0
        self._extend(rows, drawn)
        self._send()

    def finished(self) -> Finished:
        """Send the last of the text, and return the event that ends the reply."""
        now = time.perf_counter()
        started = self._started or now
        first = self._first_token or now
        ranked = sorted(self.ended, key=lambda s: -s.score)[: self.generation.candidates]
        candidates = [
            Candidate("".join(s.text), s.score, s.finish_reason or "cancelled") for s in ranked
        ]
        if ranked:
            self._flush(ranked[0])
        marks, scorer = (self.job.submitted, started, first, now), self._scorer
        return Finished(
            finish_reason=candidates[0].finish_reason if ranked else "cancelled",
            prompt_tokens=len(self.keys),
            generation_tokens=ranked[0].generated if ranked else 0,
            cached_tokens=self.cached_tokens,
            seed=self.generation.sampling.seed,
            decode_steps=self.decode_steps,
            draft_tokens=self.draft_tokens,
            accepted_tokens=self.accepted_tokens,
            timings=Timings(*(round(1000 * x, 2) for x in np.diff(marks).tolist())),
            logprobs=None if self.generation.logprobs is None else self._logprobs,
            prompt_logprobs=scorer.entries if scorer and scorer.done else None,
            candidates=candidates if self.fanout > 1 else None,
            stop_sequence=ranked[0].stream.stopped_by if ranked else None,
        )

    @property
    def _sampling(self) -> Sampling:
        return self.generation.sampling

    def _samples(self, sequence: Sequence) -> range:
        """The samples share the prompt, and its last logits too."""
        return range(sequence.sample, sequence.sample + 1) if self._forked else range(self.fanout)

    def _extend(self, rows: list[Row], drawn: Drawn) -> None:
        if not self._forked:
            self._forked, first = True, rows[0]
            for sample in range(1, self.fanout):
                twin = first.sequence.fork()
                twin.sample, twin.state = sample, first.sequence.state.fork()
                self.sequences.append(twin)
                draws = {at: index + sample for at, index in first.draws.items()}
                rows = [*rows, Row(twin, first.start, first.stop, draws=draws)]
        for row in rows:
            self._verify(row, drawn)

    def _verify(self, row: Row, drawn: Drawn) -> None:
        """Choose at each position for as long as the draft turns out to be what was chosen."""
        sequence = row.sequence
        for at, index in row.draws.items():
            if sequence.finish_reason or not row.agreed() == at == len(sequence.tokens) - row.stop:
                break
            token = drawn.token(index)
            if self.fanout > 1 or self.generation.logprobs is not None:
                # On the host: work on the device would wait for the step that is queued ahead.
                logprobs = log_softmax(np, np.asarray(drawn.logits)[index])
                logprob = logprobs[token].item()
                sequence.append(token, logprob, self._entry(token, logprob, logprobs))
            else:
                sequence.append(token)
            if sequence.constraint and token not in self.generation.eos_ids:
                self._force(sequence, forced := sequence.constraint.advance(token))
                sequence.free_share += 0.25 * ((not forced) - sequence.free_share)
        self.draft_tokens += len(row.draft)
        self.accepted_tokens += row.agreed()

    def _force(self, sequence: Sequence, tokens: list[int]) -> None:
        assert sequence.constraint
        for token in tokens:
            if sequence.finish_reason:
                return
            sequence.forced.add(len(sequence.tokens))
            sequence.append(token, 0.0, self._entry(token, 0.0, None))
        if sequence.constraint.complete:
            sequence.finish("stop")

    def _entry(self, token: int, logprob: float, logprobs: Any) -> Logprob | None:
        count, decode = self.generation.logprobs, self.job.decode
        if count is None:
            return None
        top = [(token, 0.0)][:count]
        if logprobs is not None:
            top = best(np, np.asarray(logprobs), count)
        alternatives = [Alternative(other, decode([other]), value) for other, value in top]
        return Logprob(token, decode([token]), logprob, alternatives)

    def _send(self) -> None:
        if self.fanout == 1:
            self._flush(self.sequences[0])

    def _flush(self, sequence: Sequence) -> None:
        text, logprobs = "".join(sequence.text), sequence.logprobs
        sequence.text, sequence.logprobs = [], []
        self._logprobs += logprobs
        if text or logprobs:
            self.job.listener.send(Text(text, logprobs or None))
