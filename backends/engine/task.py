"""One job inside the engine: its sequences, how their tokens are chosen, and its reply."""

import time
from typing import Any

import numpy as np

from mlx_driver.backends.engine.job import Job, Target
from mlx_driver.backends.engine.sampling import Sampler, best, log_softmax
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import Checkpoint
from mlx_driver.utils.protocol.events import (
    Alternative,
    Candidate,
    Finished,
    Logprob,
    Text,
    Timings,
)


class Task:
    """Draws `n` samples. With one sample the text streams; with more, the best comes at the end."""

    speculates = True

    def __init__(self, job: Job, runner: Runner) -> None:
        self.job = job
        self.keys = np.array(job.prompt, np.int64)
        if job.media:
            job.media.stamp(self.keys)
        self.sampler = Sampler(runner.ops.xp, job.options)
        self.width = max(job.options.n, job.options.num_beams)
        self.sequences: list[Sequence] = []  # Empty until it starts; then those still growing.
        self.ended: list[Sequence] = []
        self.marks: set[int] = set()  # Positions at which the prefill stops to share its state.
        self.checkpoints: dict[int, Checkpoint] = {}  # Kept only for a job that saves a file.
        self.leader: tuple[Task, int] | None = None  # Waits for that task to reach that position.
        self.evicted = False  # It gave up its state to make room, and has none yet.
        self.suspect = False  # It was in a step that failed, and has not been cleared since.
        self.repair: tuple[int, Target] | None = None  # Of a file that proved unusable.
        self.cache_loaded: bool | None = None
        self.cached_tokens = self.decode_steps = self.draft_tokens = self.accepted_tokens = 0
        self._runner = runner
        self._forked = False
        self._logprobs: list[Logprob] = []
        self._started = self._first_token = 0.0

    def start(self, state: State) -> None:
        self._started = time.perf_counter()
        self.cached_tokens = state.length
        self.ended, self._forked = [], self.width == 1
        self.sequences = [sequence := Sequence(self.job, self.keys, state)]
        if sequence.constraint and self.speculates:
            self._force(sequence, sequence.constraint.start())
            self._send()

    def prepare(self, row: Row) -> None:
        """Queue the draws behind the forward pass, unless they depend on the tokens before."""
        sequence = row.sequence
        if self._forked and not (sequence.constraint or self.sampler.reads_history):
            row.logits = self.sampler.bias(row.logits)
            position = sequence.state.length - len(row.draft) - len(self.keys)
            row.draws = self.sampler.draw(row.logits, sequence.sample, position)

    def choose(self, rows: list[Row]) -> None:
        self._first_token = self._first_token or time.perf_counter()
        self.decode_steps += not rows[0].reads_prompt
        self._extend(rows)
        self._send()

    def finished(self) -> Finished:
        """Send the last of the text, and return the event that ends the reply."""
        now = time.perf_counter()
        started = self._started or now
        first = self._first_token or now
        ranked = sorted(self.ended, key=lambda s: -s.score)[: self.job.options.n]
        candidates = [
            Candidate("".join(s.text), s.score, s.finish_reason or "cancelled") for s in ranked
        ]
        if ranked:
            self._flush(ranked[0])
        marks = (self.job.submitted, started, first, now)
        return Finished(
            finish_reason=candidates[0].finish_reason if ranked else "cancelled",
            prompt_tokens=len(self.keys),
            generation_tokens=ranked[0].generated if ranked else 0,
            cached_tokens=self.cached_tokens,
            seed=self.job.options.seed or 0,
            decode_steps=self.decode_steps,
            draft_tokens=self.draft_tokens,
            accepted_tokens=self.accepted_tokens,
            timings=Timings(*(round(1000 * x, 2) for x in np.diff(marks).tolist())),
            cache_loaded=self.cache_loaded,
            logprobs=None if self.job.options.logprobs is None else self._logprobs,
            candidates=candidates if self.width > 1 else None,
        )

    def _extend(self, rows: list[Row]) -> None:
        if not self._forked:  # The samples share the prompt, and its last logits too.
            self._forked, first = True, rows[0]
            for sample in range(1, self.width):
                twin = first.sequence.fork()
                twin.sample, twin.state = sample, self._runner.new_state()
                twin.state.become(first.sequence.state, 0)
                self.sequences.append(twin)
                rows = [*rows, Row(twin, first.count, logits=first.logits)]
        for row in rows:
            self._verify(row)

    def _verify(self, row: Row) -> None:
        """Choose at each position for as long as the draft turns out to be what was chosen."""
        sequence, base = row.sequence, len(row.sequence.tokens)
        draws = None if row.draws is None else row.draws.tolist()
        while not sequence.finish_reason:
            at = len(sequence.tokens) - base
            if at > len(row.draft) or sequence.tokens[base:] != row.draft[:at]:
                break
            if draws:
                token = draws[at]
                # On the host: work on the device would wait for the step that runs ahead.
                logits = np.asarray(row.logits)[at] if self._scores else None
            else:
                logits = self._adjusted(sequence, row.logits[at])
                token = self.sampler.draw(logits[None], sequence.sample, sequence.position).item()
            if self._scores:
                logprobs = log_softmax(np, np.asarray(logits))
                logprob = logprobs[token].item()
                sequence.append(token, logprob, self._entry(token, logprob, logprobs))
            else:
                sequence.append(token)
            if sequence.constraint and token not in self.job.eos_ids:
                self._force(sequence, sequence.constraint.advance(token))
        if row.savepoint:
            new = zip(row.draft, sequence.tokens[base:], strict=False)
            agreed = next((i for i, (a, b) in enumerate(new) if a != b), None)
            agreed = min(len(row.draft), len(sequence.tokens) - base) if agreed is None else agreed
            sequence.state.rewind(base + agreed, row.savepoint)
            self.draft_tokens += len(row.draft)
            self.accepted_tokens += agreed

    @property
    def _scores(self) -> bool:
        return self.width > 1 or self.job.options.logprobs is not None

    def _adjusted(self, sequence: Sequence, logits: Any) -> Any:
        return self.sampler.adjust(logits, sequence.tokens, sequence.counts, sequence.allowed())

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
        count, decode = self.job.options.logprobs, self.job.decode
        if count is None:
            return None
        top = [(token, 0.0)][:count]
        if logprobs is not None:
            top = best(np, np.asarray(logprobs), count)
        alternatives = [Alternative(other, decode([other]), value) for other, value in top]
        return Logprob(token, decode([token]), logprob, alternatives)

    def _send(self) -> None:
        if self.width == 1:
            self._flush(self.sequences[0])

    def _flush(self, sequence: Sequence) -> None:
        text, logprobs = "".join(sequence.text), sequence.logprobs
        sequence.text, sequence.logprobs = [], []
        self._logprobs += logprobs
        if text or logprobs:
            self.job.reply.send(Text(text, logprobs or None))
