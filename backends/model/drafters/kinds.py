"""How each kind of drafter is called, with its state in a pool instead of on itself.

A drafter's state is a line of *entries*. Entry n pairs the target's hidden state at position n with
the token at n + 1, so the last entry is all that a draft needs besides the state.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.model.drafters.caches import Rounds, Written, last_position
from mlx_driver.backends.model.footprint import Footprint

LONGEST_CHAIN = 8  # Of tokens that are drafted one after another.

# From logits [batch, vocab size] or [batch, length, vocab size] to the next tokens of each draft.
Choose = Callable[[mx.array], mx.array]


class Work(NamedTuple):
    """Entries to add to a state."""

    state: State
    tokens: list[int]
    hidden: mx.array  # A row for each token.
    target: State | None = None


@dataclass(frozen=True)
class Mode:
    """Without `paged`, the state is the drafter's own cache objects."""

    paged: tuple[tuple[Layout, int | None], ...] | None = None
    handles: bool = False
    batches: bool = False


def _likeliest(logits: mx.array) -> mx.array:
    return mx.argmax(logits, axis=-1)


class Drafter(ABC):
    has_state = True
    chains = True  # Whether each token takes a pass, rather than all of them one.

    def __init__(self, model: nn.Module, target: nn.Module, ops: Ops) -> None:
        self.model, self.ops = model, ops
        self.longest = LONGEST_CHAIN
        self._template = self._bind(target)
        # For a drafter with a vocabulary of its own: each of its tokens' id in the target's.
        shifts = model.get("d2t")
        self.token_ids = None if shifts is None else shifts + mx.arange(len(shifts))
        self.use(Mode())

    def _bind(self, target: nn.Module) -> list[Any]:
        """Returns the objects that hold one sequence's state, empty."""
        return list(self.model.reset(target))

    def use(self, mode: Mode, sample: RecurrentState | None = None) -> None:
        """`sample` is the drafter's own state after a few entries, if it is to keep that."""
        self.mode = mode
        own = partial(RecurrentState, self._template, self.ops.array)
        paged = mode.paged is not None or not self.has_state
        self.pool = StatePool(mode.paged or (), self.ops.storage, None if paged else own)
        self.footprint = Footprint(self.model, self.ops, self.pool, sample)
        self.chunk = self.ops.prefill_chunk  # The most entries to add at once.

    def add(self, work: Work) -> None:
        for start in range(0, len(work.tokens), self.chunk):
            own = slice(start, start + self.chunk)
            with suppress(Written):
                self._add(Work(work.state, work.tokens[own], work.hidden[own]))
            self._settle(work.state)

    def _settle(self, state: State) -> None:
        unread = state.recurrent.settle() if state.recurrent else []
        mx.async_eval(unread, [group.storage.arrays for group in self.pool.groups])

    def _caches(self, works: list[Work], only_writes: bool = False) -> list[Any]:
        """For a call that adds the works' entries."""
        if recurrent := works[0].state.recurrent:
            works[0].state.extend(len(works[0].tokens))
            return recurrent.caches
        states = [work.state for work in works]
        return Rounds(self.pool, states, self.mode.handles, only_writes).caches()

    @abstractmethod
    def _add(self, work: Work) -> None: ...

    @abstractmethod
    def draft(self, works: list[Work], count: int, choose: Choose) -> mx.array:
        """Add the entries, and give up to `count` tokens after each work's. Only they are kept."""


class Chained(Drafter):
    """MTP and EAGLE-3: a small model that goes on from its own hidden states."""

    def _bind(self, target: nn.Module) -> list[Any]:
        self.model.reset(target)
        self._holder = "_sequences" if "_sequences" in self.model else "_cache"
        self._first_position = getattr(self.model, "_next_position", 0)
        return list(getattr(self.model, self._holder))

    def _session(self, works: list[Work], only_writes: bool = False) -> nn.Module:
        """A drafter keeps its request on itself, so each call gets a copy that shares weights."""
        session = copy.copy(self.model)
        lengths = [self._first_position + work.state.length for work in works]
        session._next_position = lengths[0] if len(works) == 1 else mx.array(lengths, mx.int32)
        setattr(session, self._holder, self._caches(works, only_writes))
        return session

    @staticmethod
    def _accept(session: nn.Module, work: Work, choose: Choose) -> None:
        *earlier, last = work.tokens
        session.accept_verified_tokens(
            work.hidden[None], mx.array([earlier], mx.int32), len(earlier), [last], choose
        )

    def _add(self, work: Work) -> None:
        session = self._session([work], only_writes=True)
        if work.state.recurrent:
            self._accept(session, work, _likeliest)
        else:  # The same, without cutting the work into single tokens and joining them again.
            session._forward_tokens(mx.array([work.tokens], mx.int32), work.hidden[None], mx.int32)

    def draft(self, works: list[Work], count: int, choose: Choose) -> mx.array:
        tokens = mx.array([work.tokens[-1] for work in works], mx.int32)
        hidden = mx.stack([work.hidden[-1:] for work in works])
        if works[0].state.recurrent:
            self._accept(session := self._session(works), works[0], choose)
            ends = [works[0].state.savepoint()]
        else:
            # The first drafted token's pass adds the last entry, for all the works at once.
            for work in works:
                self.add(Work(work.state, work.tokens[:-1], work.hidden[:-1]))
            session = self._session(works)
            ends = [Savepoint(work.state.length + 1, None) for work in works]
        drafts: mx.array = session.draft_block(tokens, hidden, None, count + 1, choose)
        for work, end in zip(works, ends, strict=True):
            work.state.recurrent = end.recurrent
            work.state.rewind(end.length)
        return drafts


class Parallel(Drafter):
    """DFlash and DSpark: one pass fills a block of masks, attending to the entries."""

    chains = False

    def _bind(self, target: nn.Module) -> list[Any]:
        self.longest = int(self.model.config.block_size) - 1
        return super()._bind(target)

    def use(self, mode: Mode, sample: RecurrentState | None = None) -> None:
        super().use(mode, sample)
        # Given more than a window at once, it would skip some and move the caches' offsets.
        windows = [getattr(cache, "max_size", None) for cache in self._template]
        limit = getattr(self.model, "prefill_context_limit", None)
        self.chunk = min(filter(None, [self.chunk, limit, *windows]))

    def _block(self, work: Work, count: int, choose: Choose, only_writes: bool = False) -> mx.array:
        hidden, options = work.hidden[None], {}
        if prepare := getattr(self.model, "prepare_target_hidden", None):
            hidden, options = prepare(hidden), {"target_hidden_prepared": True}
        caches = self._caches([work], only_writes)
        drafts: mx.array = self.model.draft_block(
            work.tokens[-1], hidden, caches, count + 1, choose, mx.int32, **options
        )
        return drafts

    def _add(self, work: Work) -> None:
        self._block(work, 1, _likeliest, only_writes=True)

    def draft(self, works: list[Work], count: int, choose: Choose) -> mx.array:
        ((state, tokens, hidden, _),) = works
        cut = max(len(tokens) - self.chunk, 0)
        self.add(Work(state, tokens[:cut], hidden[:cut]))
        drafts = self._block(Work(state, tokens[cut:], hidden[cut:]), count, choose)
        self._settle(state)
        return drafts


class Borrowing(Drafter):
    """Gemma 4's assistant has no state: it attends to the target's keys and values."""

    has_state = False

    def _bind(self, target: nn.Module) -> list[Any]:
        language = target.language_model
        cached = language.model.layers[: len(language.make_cache())]
        self._layers = {layer.layer_type: index for index, layer in enumerate(cached)}
        self._prepared = getattr(language, "speculative_draft_hidden", lambda hidden: hidden)
        return super()._bind(target)

    def _add(self, work: Work) -> None:
        pass

    def draft(self, works: list[Work], count: int, choose: Choose) -> mx.array:
        ((_, tokens, hidden, target),) = works
        assert target
        session, length = copy.copy(self.model), target.length
        shared = {kind: last_position(target, layer) for kind, layer in self._layers.items()}
        session.set_shared_kv(shared, length, position=length - 1, kv_valid_len=length)
        greedy = getattr(choose, "is_greedy", False)  # It then need not score the whole vocabulary.
        drafts: mx.array = session.draft_block(
            tokens[-1], self._prepared(hidden[None, -1:]), None, count + 1, choose, greedy=greedy
        )
        return drafts
