"""One line of tokens: a prompt, and one reply or beam growing from it."""

import copy
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.prefix_cache.prefix import Keys
from mlx_driver.utils.chat.text import TextStream
from mlx_driver.utils.protocol.events import FinishReason, Logprob

Mask = NDArray[np.bool_]


class Sequence:
    """`state` is what the model computed for `tokens[:computed]`; the rest is still to feed.

    That rest may be a prompt, a token just chosen, tokens a grammar forced, or tokens whose state
    was rolled back. The engine treats them all alike. While a step is in flight, `state` is longer
    than `computed`, by tokens that may yet prove wrong.
    """

    def __init__(self, job: Job, prompt_keys: Keys, state: State, max_tokens: int) -> None:
        generation = job.generation
        self.job = job
        self.tokens = list(job.prompt)
        self.resume(state)
        self.max_tokens = max_tokens
        self.sample = 0
        self.replays = False  # Its last draft was rejected, which undoes recurrent state's step.
        self.constraint = generation.constraint and generation.constraint.copy()
        self.slow_masks = True  # Until one has been timed.
        self.next_mask: Future[Mask | None] | None = None
        self.counts: Counter[int] = Counter()
        self.forced: set[int] = set()  # The places in `tokens` that the constraint filled.
        self.free_share = 1.0  # Of its recent choices, those that forced no further token.
        self.finish_reason: FinishReason | None = None
        self.generated = 0  # Without the EOS.
        self.logprob = 0.0
        self.text: list[str] = []  # These two hold what has not been sent yet.
        self.logprobs: list[Logprob] = []
        self.stream = TextStream(job.decode, generation.stops)
        self._prompt_keys = prompt_keys

    def resume(self, state: State) -> None:
        self.state = state
        self.computed = state.length
        self.published = state.length  # The caches have been offered the state up to here.

    def release(self) -> None:
        """Let go of the state, which frees whatever the cache does not hold."""
        self.resume(State([], [], None))

    @property
    def position(self) -> int:
        """Of the next token, within the reply."""
        return len(self.tokens) - len(self.job.prompt)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.state.length

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.max_tokens - self.generated

    @property
    def score(self) -> float:
        return float(self.logprob / max(self.position, 1) ** self.job.generation.length_penalty)

    def keys(self, stop: int) -> Keys:
        reply = np.array(self.tokens[len(self._prompt_keys) : stop], np.int64)
        return np.concatenate([self._prompt_keys[:stop], reply])

    def penalised(self, drafted: list[int]) -> tuple[list[int], Counter[int]]:
        """The recent tokens and the counts that penalties act on, were `drafted` to come next."""
        sampling = self.job.generation.sampling
        repeats = sampling.repetition_penalty not in (0, 1) and sampling.repetition_context
        counted = sampling.presence_penalty or sampling.frequency_penalty
        recent = (self.tokens[-repeats:] + drafted)[-repeats:] if repeats else []
        return recent, self.counts + Counter(drafted) if counted else Counter()

    def append(self, token: int, logprob: float = 0.0, entry: Logprob | None = None) -> None:
        self.tokens.append(token)
        self.logprob += logprob
        if token in self.job.generation.eos_ids:
            self.finish("stop")
            return
        self.generated += 1
        self.counts[token] += 1
        self.text.append(self.stream.push(token))
        if entry:
            self.logprobs.append(entry)
        if self.stream.stopped:
            self.finish("stop")
        elif not self.room:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if not self.finish_reason:
            self.text.append(self.stream.flush())
        self.finish_reason = reason

    def fork(self) -> "Sequence":
        """A copy that still shares `state`: the caller gives it one of its own."""
        twin = copy.copy(self)
        for name in ("tokens", "counts", "forced", "text", "logprobs", "stream"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        twin.constraint = self.constraint and self.constraint.copy()
        return twin


@dataclass(slots=True, eq=False)
class Row:
    """One sequence's part in one step: its tokens [start, stop), then a draft to verify."""

    sequence: Sequence
    start: int
    stop: int
    chooses: bool = False  # Whether it reaches the last token, so that there are logits.
    reads_prompt: bool = False
    draft: list[int] = field(default_factory=list)
    chance: float = 1.0  # That the whole draft will be accepted.
    savepoint: Savepoint | None = None
    taps: bool = False  # These two are the feed's.
    records: bool = False
    hidden: Any = None  # With `taps`, the hidden states of its tokens.
    # Its rows of the step's logits: before the draft, and after each token.
    logits: range = range(0)
    reads: int = 0  # Of how many tokens before `stop` the task reads the model's outputs.
    draws: dict[int, int] = field(default_factory=dict)  # For some of those, which draw it is.

    @property
    def size(self) -> int:
        return self.stop - self.start + len(self.draft)

    @property
    def outputs(self) -> int:
        """How many of its last tokens need logits."""
        return max(self.reads, self.chooses) + len(self.draft)

    def agreed(self) -> int:
        """How many of the draft's first tokens the sequence has."""
        actual = self.sequence.tokens[self.stop : self.stop + len(self.draft)]
        return next((n for n, token in enumerate(actual) if token != self.draft[n]), len(actual))
