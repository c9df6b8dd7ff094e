"""One line of tokens: a prompt, and one reply or beam growing from it."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.prefix_cache.prefix import Keys
from mlx_driver.utils.chat.text import TextStream
from mlx_driver.utils.protocol.events import FinishReason, Logprob


class Sequence:
    """`state` is what the model computed for `tokens[:state.length]`; the rest is still to feed.

    That rest may be a prompt, a token just chosen, tokens a grammar forced, or tokens whose state
    was rolled back. The engine treats them all alike.
    """

    def __init__(self, job: Job, prompt_keys: Keys, state: State) -> None:
        stop = job.options.stop
        self.job = job
        self.state = state
        self.tokens = list(job.prompt)
        self.sample = 0
        self.published = state.length  # The caches have been offered the state up to here.
        self.constraint = job.constraint and job.constraint.copy()
        self.counts: Counter[int] = Counter()
        self.forced: set[int] = set()  # The places in `tokens` that the constraint filled.
        self.finish_reason: FinishReason | None = None
        self.generated = 0  # Without the EOS.
        self.logprob = 0.0
        self.text: list[str] = []  # These two hold what has not been sent yet.
        self.logprobs: list[Logprob] = []
        self._prompt_keys = prompt_keys
        self._stream = TextStream(job.decode, [stop] if isinstance(stop, str) else stop)

    @property
    def position(self) -> int:
        """Of the next token, within the reply."""
        return len(self.tokens) - len(self.job.prompt)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.state.length

    @property
    def score(self) -> float:
        return float(self.logprob / max(self.position, 1) ** self.job.options.length_penalty)

    def keys(self, stop: int) -> Keys:
        reply = np.array(self.tokens[len(self._prompt_keys) : stop], np.int64)
        return np.concatenate([self._prompt_keys[:stop], reply])

    def allowed(self) -> Any:
        return self.constraint.allowed() if self.constraint else None

    def append(self, token: int, logprob: float = 0.0, entry: Logprob | None = None) -> None:
        self.tokens.append(token)
        self.logprob += logprob
        if token in self.job.eos_ids:
            self.finish("stop")
            return
        self.generated += 1
        self.counts[token] += 1
        self.text.append(self._stream.push(token))
        if entry:
            self.logprobs.append(entry)
        if self._stream.stopped:
            self.finish("stop")
        elif self.generated == self.job.options.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if not self.finish_reason:
            self.text.append(self._stream.flush())
        self.finish_reason = reason

    def fork(self) -> "Sequence":
        """A copy that still shares `state`: the caller gives it one of its own."""
        twin = copy.copy(self)
        for name in ("tokens", "counts", "forced", "text", "logprobs", "_stream"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        twin.constraint = self.constraint and self.constraint.copy()
        return twin


@dataclass(slots=True)
class Row:
    """One sequence's part in one step: `count` of its unfed tokens, then a draft to verify."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)
    chooses: bool = False  # Whether it reaches the last token, so that there are logits.
    reads_prompt: bool = False
    savepoint: Savepoint | None = None
    logits: Any = None  # [len(draft) + 1, width]
    draws: Any = None  # A token for each of those, where they need nothing from the host.
