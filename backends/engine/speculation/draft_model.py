"""Drafts from a smaller model with the same vocabulary."""

import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from mlx_driver.backends.engine.sampling import Sampler
from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import Keys
from mlx_driver.backends.prefix_cache.tiers import Tiers

TRIAL_EVERY = 32  # Steps between trial drafts while drafting does not pay.


@dataclass
class _Shadow:
    """The drafter's side of one sequence. Past the savepoint, its state holds `draft`."""

    state: State
    sampler: Sampler
    published: int
    savepoint: Savepoint | None = None
    draft: list[int] = field(default_factory=list)


class Drafter:
    """It samples with the target's random numbers, so the two agree wherever their odds do."""

    def __init__(self, runner: Runner, tiers: Tiers, width: int, block_size: int | None) -> None:
        self.block_size = block_size
        self.chance = 0.7  # That a drafted token is kept, given that those before it were.
        self.seconds = 0.0  # For one drafted token.
        self._runner = runner
        self._tiers = tiers
        self._width = min(width, runner.width)  # Embedding tables may be padded differently.
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()
        self._rested = 0

    def trial(self) -> int:
        """Now and then a short draft, which keeps `chance` and `seconds` current."""
        self._rested += 1
        return 2 * (self._rested % TRIAL_EVERY == 0)

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        feeds: dict[Sequence, Feed] = {}
        for sequence in asks:
            state = self._settled(sequence).state
            # Like the target, it reads a long prompt a chunk at a time.
            tokens = sequence.tokens[state.length : state.length + self._runner.ops.shared_chunk]
            caught_up = state.length + len(tokens) == len(sequence.tokens)
            feeds[sequence] = Feed(state, self._within(tokens), int(caught_up))
        drafts: dict[Sequence, list[int]] = {}
        while feeds:
            started, timed = time.perf_counter(), bool(drafts)
            results = zip(feeds.items(), self._runner.forward(list(feeds.values())), strict=True)
            feeds = {}
            for (sequence, feed), logits in results:
                if not feed.outputs:
                    continue
                shadow = self._shadows[sequence]
                shadow.savepoint = shadow.savepoint or shadow.state.savepoint()
                position = sequence.position + len(shadow.draft)
                draws = shadow.sampler.draw(logits[:, : self._width], sequence.sample, position)
                shadow.draft.append(draws.item())
                drafts[sequence] = shadow.draft
                if len(shadow.draft) < asks[sequence]:
                    feeds[sequence] = Feed(shadow.state, shadow.draft[-1:], 1)
            if timed:
                self.seconds += 0.2 * (time.perf_counter() - started - self.seconds)
        return drafts

    def finish(self, sequence: Sequence) -> None:
        if sequence in self._shadows:
            shadow = self._settled(sequence)
            keys = self._keys(sequence, shadow.state.length)
            self._tiers.retire(keys, shadow.state, shadow.published)
            del self._shadows[sequence]

    def reset(self) -> None:
        self._shadows.clear()

    def _within(self, tokens: list[int]) -> list[int]:
        return [min(token, self._width - 1) for token in tokens]

    def _keys(self, sequence: Sequence, stop: int) -> Keys:
        return np.array(sequence.tokens[:stop], np.int64)

    def _settled(self, sequence: Sequence) -> _Shadow:
        """The sequence's shadow, with the part of its last draft that was rejected taken back."""
        shadow = self._shadows.get(sequence)
        if shadow is None:
            state = self._tiers.restore(self._tiers.recall(self._keys(sequence, -1)))
            sampler = Sampler(self._runner.ops.xp, sequence.job.options)
            shadow = self._shadows[sequence] = _Shadow(state, sampler, state.length)
        if shadow.savepoint:
            length = shadow.savepoint.length
            for drafted, actual in zip(shadow.draft, sequence.tokens[length:], strict=False):
                self.chance += 0.05 * ((drafted == actual) - self.chance)
                if drafted != actual:
                    break
                length += 1
            length = max(min(length, len(sequence.tokens) - 1), shadow.savepoint.length)
            shadow.state.rewind(length, shadow.savepoint)
            shadow.savepoint, shadow.draft = None, []
        if shadow.state.length - shadow.published >= self._runner.ops.prefill_chunk:
            self._tiers.publish(
                self._keys(sequence, shadow.state.length), shadow.state, shadow.published
            )
            shadow.published = shadow.state.length
            shadow.state.release(shadow.published)
        return shadow
