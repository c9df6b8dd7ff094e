"""Runs a model over many sequences' states at once, in the fastest way that the model allows."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.recurrent import RecurrentState, can_record
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.base import Backend, Feed, Logits, Segment, allocate
from mlx_driver.backends.model.compiled import CompiledSteps
from mlx_driver.backends.model.footprint import Footprint
from mlx_driver.backends.model.probe import Probe
from mlx_driver.utils.errors import DriverError


class Runner:
    def __init__(self, backend: Backend, ops: Ops, kv_bits: int | None = None) -> None:
        self.ops = ops
        self.computed_tokens = 0
        self.probe = probe = Probe(backend, ops)
        self.vocab_size = probe.vocab_size
        probe.fuses()
        mode = probe.forward.mode
        if kv_bits and not any(mode.paged):
            message = "--kv-bits needs attention layers with plain keys and values"
            raise DriverError(f"{message}, and this model has none", "load_failed")
        paged = tuple(x and (x[0]._replace(bits=kv_bits), x[1]) for x in mode.paged)
        self.mode = replace(mode, paged=paged)
        self._forward = probe.build(self.mode)
        self.layers = len(paged)
        self.pool: StatePool = self._forward.new_pool()
        self.resumes_anywhere = self.pool.resumes_anywhere
        own = [cache for cache, x in zip(probe.caches, mode.paged, strict=True) if not x]
        sample = RecurrentState(own, ops.array) if own else None
        if sample:
            sample.settle()
        self.footprint = Footprint(backend.model, ops, self.pool, sample, mode.handles)

    @property
    def layout(self) -> str:
        """What decides the form of a state's arrays, besides the model and its settings."""
        paged = self._forward.mode.paged
        stock = (getattr(cache, "max_size", None) for cache in self.probe.caches)
        widened = any(x and x[1] != own for x, own in zip(paged, stock, strict=True))
        return f"{self.ops.name} {list(map(bool, paged))}" + " widened" * widened

    def is_intact(self) -> bool:
        """After a pass has failed: whether the blocks that it did not write can still be read."""
        try:
            mx.eval([group.storage.arrays for group in self.pool.groups])
        except Exception:
            return False
        return True

    def new_state(self) -> State:
        return self.pool.new_state()

    def tap(self, source: Callable[[], list[mx.array]] | None) -> None:
        """Let passes give the hidden states of `source`, or else the input of the output head."""
        forward = self._forward
        assert forward.head
        forward.tap, forward.compiled = source or forward.head.tap(), None
        self.mode = forward.mode = replace(forward.mode, taps=True)

    @cached_property
    def records(self) -> bool:
        """Whether a feed that `records` lets recurrent state go back to any of its tokens."""
        possible = can_record(self._forward.recurrent_template)
        # A replay records nothing, and is worth more.
        return possible and not self.ops.will_replay(self.mode, 2, 2) and self.probe.rewinds()

    @property
    def packs(self) -> bool:
        """Whether feeds of different lengths share a pass."""
        return self.mode.packs or self.ops.will_replay(self.mode, 2, 2)

    def forward(self, feeds: list[Feed], draws: mx.array | None = None) -> Logits:
        """Advance each state. `draws` are the tokens that the feeds refer to, if they do."""
        passes: dict[Hashable, list[int]] = {}
        sizes = sum(len(feed.tokens) for feed in feeds), sum(feed.outputs for feed in feeds)
        mode = self._forward.mode
        packs = mode.packs or (draws is None and self.ops.will_replay(mode, *sizes))
        for index, feed in enumerate(feeds):
            key = self._pass_key(feed, packs) if len(feeds) > 1 else None
            passes.setdefault(key, []).append(index)
        arrays, rows, done = [], [range(0)] * len(feeds), 0
        hidden: dict[int, mx.array] = {}
        for indices in passes.values():
            segments = allocate([feeds[index] for index in indices], alone=len(feeds) == 1)
            logits = self.run(segments, draws)
            self.computed_tokens += sum(len(segment.tokens) for segment in segments)
            tapped, self._forward.hidden = self._forward.hidden, None
            ends = accumulate(len(segment.tokens) for segment in segments)
            for index, end in zip(indices, ends, strict=True):
                if tapped is not None and feeds[index].taps:
                    hidden[index] = tapped[end - len(feeds[index].tokens) : end]
            if logits is not None:
                at, done = done, done + len(logits)
                arrays.append(logits)
                for index in indices:
                    rows[index] = range(at, at := at + feeds[index].outputs)
        if len(arrays) > 1:
            return Logits(self.ops.xp.concatenate(arrays), rows, hidden)
        return Logits(arrays[0] if arrays else None, rows, hidden)

    def run(self, segments: list[Segment], draws: mx.array | None = None) -> Any:
        """One pass. Shortcuts that start-up does not need are probed when they first matter."""
        forward, storages = self._forward, [group.storage for group in self.pool.groups]
        eligible = forward.compiled is None and forward.may_compile(segments, storages)
        if eligible and self.probe.compiles():
            forward.compiled = CompiledSteps()
        return forward(segments, storages, draws, self.probe.verdicts.get("batching", False))

    def _pass_key(self, feed: Feed, packs: bool) -> Hashable:
        """Feeds with equal keys can share a forward pass."""
        if feed.holds_image or not self.probe.batches():
            return id(feed)
        return None if packs else (len(feed.tokens), feed.state.length == 0)
