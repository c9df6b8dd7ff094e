"""Drafts from a smaller model with the same vocabulary."""

import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.sampling import Draw, Sampler
from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.engine.speculation.proposer import Offer
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import SPAN, Keys
from mlx_driver.backends.prefix_cache.tree import PrefixTree

LONGEST_DRAFT = 8  # Unless the user says otherwise.
TRIAL_EVERY = 32  # Offers between trial drafts, which keep the odds and the time current.


@dataclass
class _Shadow:
    """The draft model's side of one sequence. Past the savepoint, its state holds `draft`."""

    state: State
    published: int
    savepoint: Savepoint | None = None
    draft: list[int] = field(default_factory=list)


def _keys(sequence: Sequence, stop: int) -> Keys:
    return np.array(sequence.tokens[:stop], np.int64)


class DraftModel:
    """It samples with the target's random numbers, so the two agree wherever their odds do."""

    sees_ahead = False

    def __init__(
        self, runner: Runner, tree: PrefixTree, budget: Budget, vocab_size: int, length: int | None
    ) -> None:
        self._runner, self._tree, self._budget = runner, tree, budget
        self._sampler = Sampler(runner.ops)
        self._vocab_size = min(vocab_size, runner.vocab_size)  # Tables may be padded differently.
        self._length = length
        self._chance = 0.7  # That a drafted token is kept, given that those before it were.
        self._seconds = 0.0  # For one drafted token.
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()
        self._rested = 0

    def offer(self, sequence: Sequence, pending: int) -> Offer:
        self._rested += 1
        insisted = self._length or 2 * (self._rested >= TRIAL_EVERY)
        return Offer([self._chance] * (self._length or LONGEST_DRAFT), self._seconds, insisted)

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        self._rested = 0
        feeds: dict[Sequence, Feed] = {}
        for sequence in asks:
            state = self._settled(sequence).state
            # Like the target, it reads a long prompt a chunk at a time.
            tokens = sequence.tokens[state.length : state.length + self._runner.ops.shared_chunk]
            caught_up = state.length + len(tokens) == len(sequence.tokens)
            known = [min(token, self._vocab_size - 1) for token in tokens]
            feeds[sequence] = Feed(state, known, int(caught_up))
        drafts: dict[Sequence, list[int]] = {}
        while feeds:
            started, timed = time.perf_counter(), bool(drafts)
            tokens_drawn, feeds = self._step(feeds), {}
            for sequence, token in tokens_drawn.items():
                shadow = self._shadows[sequence]
                shadow.savepoint = shadow.savepoint or shadow.state.savepoint()
                shadow.draft.append(token)
                drafts[sequence] = shadow.draft
                if len(shadow.draft) < asks[sequence]:
                    feeds[sequence] = Feed(shadow.state, [token], 1)
            if timed:
                self._seconds += 0.2 * (time.perf_counter() - started - self._seconds)
        return drafts

    def finish(self, sequence: Sequence) -> None:
        if sequence in self._shadows:
            self._publish(sequence, self._settled(sequence), resumes=True)
            del self._shadows[sequence]
            self._budget.trim()

    def reset(self) -> None:
        self._shadows.clear()
        self._tree.clear()
        self._runner.pool.reset()

    def _step(self, feeds: dict[Sequence, Feed]) -> dict[Sequence, int]:
        needs = [feed.state.needs(len(feed.tokens)) for feed in feeds.values()]
        self._budget.make_room([sum(each) for each in zip(*needs, strict=True)], force=True)
        logits = self._runner.forward(list(feeds.values()))
        draws = {
            sequence: Draw(
                rows[0],
                sequence.job.generation.sampling,
                sequence.sample,
                sequence.position + len(self._shadows[sequence].draft),
            )
            for sequence, rows in zip(feeds, logits.rows, strict=True)
            if rows
        }
        if not draws:
            return {}
        drawn = self._sampler(logits.array[:, : self._vocab_size], list(draws.values()))
        return {
            key: max(token, 0) for key, token in zip(draws, drawn.tokens.tolist(), strict=False)
        }

    def _settled(self, sequence: Sequence) -> _Shadow:
        """The sequence's shadow, with the part of its last draft that was rejected taken back."""
        shadow = self._shadows.get(sequence)
        if shadow is None:
            state = self._tree.find(_keys(sequence, -1))
            shadow = self._shadows[sequence] = _Shadow(state, state.length)
        if shadow.savepoint:
            length = shadow.savepoint.length
            for drafted, actual in zip(shadow.draft, sequence.tokens[length:], strict=False):
                self._chance += 0.05 * ((drafted == actual) - self._chance)
                if drafted != actual:
                    break
                length += 1
            length = max(min(length, len(sequence.tokens) - 1), shadow.savepoint.length)
            shadow.state.rewind(length, shadow.savepoint)
            shadow.savepoint, shadow.draft = None, []
        if shadow.state.length - shadow.published >= SPAN:
            self._publish(sequence, shadow, resumes=False)
        return shadow

    def _publish(self, sequence: Sequence, shadow: _Shadow, resumes: bool) -> None:
        state = shadow.state
        saved = state.recurrent.snapshot() if state.recurrent and resumes else {}
        self._tree.store(
            _keys(sequence, state.length), state, {state.length: saved} if resumes else {}
        )
        shadow.published = state.length
        state.slide(state.length)
