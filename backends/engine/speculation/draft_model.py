"""Drafts from a smaller model with the same vocabulary."""

import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from mlx_driver.backends.engine.sequence import Sequence
from mlx_driver.backends.engine.speculation.choosing import Vocabulary, draw_after
from mlx_driver.backends.engine.speculation.proposer import Offer, Proposer
from mlx_driver.backends.engine.speculation.record import TrackRecord
from mlx_driver.backends.engine.speculation.store import Store
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import SPAN

LONGEST_DRAFT = 8  # Unless the user says otherwise.


@dataclass
class _Shadow:
    """The draft model's side of one sequence. Past the savepoint, its state holds `draft`."""

    state: State
    published: int
    savepoint: Savepoint | None = None
    draft: list[int] = field(default_factory=list)


class DraftModel(Proposer):
    def __init__(self, runner: Runner, store: Store, vocab_size: int, length: int | None) -> None:
        self._runner, self._store = runner, store
        self._vocab_size = min(vocab_size, runner.vocab_size)  # Tables may be padded differently.
        self._vocabulary = Vocabulary(runner.ops, self._vocab_size, None)
        self._record = TrackRecord(LONGEST_DRAFT, length, chains=True, shared=True)
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()

    def offer(self, sequence: Sequence, pending: int) -> Offer:
        return self._record.offer(sequence)

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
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
            started, timed = time.perf_counter(), all(len(x.tokens) < 3 for x in feeds.values())
            tokens_drawn, feeds = self._step(feeds), {}
            for sequence, token in tokens_drawn.items():
                shadow = self._shadows[sequence]
                shadow.savepoint = shadow.savepoint or shadow.state.savepoint()
                shadow.draft.append(token)
                drafts[sequence] = shadow.draft
                if len(shadow.draft) < asks[sequence]:
                    feeds[sequence] = Feed(shadow.state, [token], 1)
            if timed:
                self._record.timed(time.perf_counter() - started, 1)
        if drafts:  # Until then it is still reading the prompt, and a trial goes on.
            self._record.drafted(drafts)
        return drafts

    def finish(self, sequence: Sequence) -> None:
        if sequence in self._shadows:
            self._publish(sequence, self._settled(sequence), resumes=True)
            del self._shadows[sequence]
            self._store.budget.trim()

    def reset(self) -> None:
        self._shadows.clear()
        self._store.clear()

    def _step(self, feeds: dict[Sequence, Feed]) -> dict[Sequence, int]:
        self._store.make_room(((x.state, len(x.tokens)) for x in feeds.values()), force=True)
        logits = self._runner.forward(list(feeds.values()))
        draws = {
            sequence: draw_after(sequence, self._shadows[sequence].draft, rows[0])
            for sequence, rows in zip(feeds, logits.rows, strict=True)
            if rows
        }
        tokens = self._vocabulary.draw(logits.array, list(draws.values())) if draws else []
        return dict(zip(draws, tokens, strict=True))

    def _settled(self, sequence: Sequence) -> _Shadow:
        """The sequence's shadow, with the part of its last draft that was rejected taken back."""
        shadow = self._shadows.get(sequence)
        if shadow is None:
            state = self._store.tree.find(sequence.keys(len(sequence.tokens) - 1))
            shadow = self._shadows[sequence] = _Shadow(state, state.length)
        if shadow.savepoint:
            length = shadow.savepoint.length
            for drafted, actual in zip(shadow.draft, sequence.tokens[length:-1], strict=False):
                if drafted != actual:
                    break
                length += 1
            shadow.state.rewind(length, shadow.savepoint)
            shadow.savepoint, shadow.draft = None, []
        if shadow.state.length - shadow.published >= SPAN:
            self._publish(sequence, shadow, resumes=False)
        return shadow

    def _publish(self, sequence: Sequence, shadow: _Shadow, resumes: bool) -> None:
        self._store.publish(sequence.keys(shadow.state.length), shadow.state, resumes)
        shadow.published = shadow.state.length
