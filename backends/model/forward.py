"""One forward pass: from segments to the model's arguments, and from its results to logits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device import buckets
from mlx_driver.backends.device.attention import FEW_QUERIES
from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.device.ops import Ops, Pass
from mlx_driver.backends.device.storage import Access, Storage
from mlx_driver.backends.kv import recurrent
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.recurrent import Arrays, RecurrentState
from mlx_driver.backends.model.base import Backend, Segment
from mlx_driver.backends.model.cache_view import CacheView, Positions
from mlx_driver.backends.model.compiled import CompiledSteps
from mlx_driver.backends.model.head import Head


def leaves(caches: Iterable[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from leaves(cache.caches) if type(cache).__name__ == "CacheList" else [cache]


def _rebuild(cache: Any, own: Iterator[Any]) -> Any:
    if type(cache).__name__ != "CacheList":
        return next(own)
    return type(cache)(*(_rebuild(inner, own) for inner in cache.caches))


@dataclass(frozen=True)
class Mode:
    """How a model is run. The probe finds the fastest that gives the model's own logits."""

    # For each of the model's cache objects, its layout and window if KV blocks take its place.
    paged: tuple[tuple[Layout, int | None] | None, ...]
    handles: bool  # Layers attend through MLX's attention, so they can be given handles.
    picks: bool  # The output head can be given some of the tokens only.
    taps: bool = False  # Passes also give hidden states.

    @property
    def packs(self) -> bool:
        """With nothing but attention every token can be a row, so any lengths share a pass."""
        return self.handles and all(self.paged)


class Forward:
    def __init__(self, backend: Backend, ops: Ops, mode: Mode, head: Head | None) -> None:
        self.mode = mode
        self.compiled: CompiledSteps | None = None
        self.views: list[CacheView] | None = None  # A list here collects those of each pass.
        # With `mode.taps`, this gives the hidden states of the call to the model that just ended.
        self.tap: Callable[[], list[mx.array]] = list
        self.hidden: mx.array | None = None  # Those of the last pass, if a segment asked for them.
        self._backend, self._ops, self.head = backend, ops, head
        self._template = backend.make_cache()
        pairs = zip(leaves(self._template), mode.paged, strict=True)
        self.recurrent_template = [cache for cache, paged in pairs if not paged]
        self._layers = self.new_pool().layers

    def new_pool(self) -> StatePool:
        template = self.recurrent_template
        new_recurrent = partial(RecurrentState, template, self._ops.array) if template else None
        return StatePool(list(filter(None, self.mode.paged)), self._ops.storage, new_recurrent)

    def may_compile(self, segments: Sequence[Segment], storages: Sequence[Storage]) -> bool:
        """Decoding and checking drafts repeat their shapes. A lone slice is mlx-lm's own work."""
        return (
            self._ops.compiles
            and self.mode.handles
            and (len(segments) > 1 or not any(storage.wants_runs for storage in storages))
            and all(
                each.outputs == len(each.tokens) <= FEW_QUERIES
                and each.start
                and not each.holds_image
                for each in segments
            )
        )

    def __call__(
        self,
        segments: list[Segment],
        storages: Sequence[Storage],
        draws: mx.array | None = None,
        batches: bool = True,
    ) -> Any:
        """The logits that the segments ask for, in order, or None. Evaluation has been started.

        Unless the model `batches`, it is given no padding.
        """
        ops, image = self._ops, segments[0].holds_image
        compiles = self.compiled is not None and self.may_compile(segments, storages)
        pads = batches and not image and (compiles or ops.fixed_shapes)
        states = [each.recurrent for each in segments if each.recurrent]
        ends = list(accumulate(len(each.tokens) for each in segments))
        wanted = [
            at
            for each, end in zip(segments, ends, strict=True)
            for at in range(end - each.outputs, end)
        ]
        padding = buckets.fine(ends[-1]) - ends[-1] if pads and self.mode.packs else 0
        if pads and not self.mode.packs:
            segments = segments + segments[-1:] * (buckets.fine(len(segments)) - len(segments))
        ids = [token for each in segments for token in each.tokens]
        positions = [at for s in segments for at in range(s.start, s.start + len(s.tokens))]
        accesses = [
            storage.access([each.rows[index] for each in segments], padding, compiles)
            for index, storage in enumerate(storages)
        ]
        media = segments[0].media if image and len(ids) > 1 else None
        handles = self.mode.handles and not (media and media.bidirectional)

        taps, template = any(each.taps for each in segments), self.recurrent_template
        for state in states:
            state.forget()
        replays = ops.replays and self.mode.handles and recurrent.can_batch(template)
        if replays and draws is None and not image:

            def recorded(tokens: Any, before: Any, after: Any, picked: Any, caches: Any) -> Any:
                at, given = Positions(before, after), {}
                if self._backend.takes_positions:
                    at, given = Positions(0, 1), {"position_ids": before[:, None]}
                logits, hidden = self._call(tokens, at, accesses, caches, given, picked, True)
                return logits, [ops.logits(each) for each in hidden]

            lengths = [len(each.tokens) for each in segments]
            seen = [at for each in segments for at in self._backend.text_positions(each)]
            work = Pass(ids, seen, lengths, accesses, template, states, wanted, self.mode, taps)
            if replayed := ops.replay(work, recorded):
                self.hidden = _joined([mx.array(each) for each in replayed[1]])
                return replayed[0] if wanted else None

        compiles = compiles and all(access.signature for access in accesses)
        # Compiled, a lone draft is packed too: Gemma 4 reads its offset for a row of more tokens.
        packed = self.mode.packs and (len(segments) > 1 or padding > 0 or compiles)
        starts = positions + positions[-1:] * padding if packed else [s.start for s in segments]
        tokens = _tokens(ids + ids[-1:] * padding, draws).reshape(len(starts), -1)
        inputs = self._backend.inputs(segments, (len(starts), tokens.shape[1]))
        picked = None if len(wanted) == ends[-1] else wanted or [0]
        records = any(each.records for each in segments)
        unread: list[Any]
        if len(starts) == 1 and not compiles:
            own = Positions(starts[0], starts[0] + tokens.shape[1])
            caches = states[0].caches if states else []
            with recurrent.recording(caches, records * tokens.shape[1]) as history:
                logits, hidden = self._call(tokens, own, accesses, caches, inputs, picked, handles)
            unread = states[0].settle() if states else []
        else:
            held = recurrent.stack(states, len(starts)) if states else []
            step = partial(self._batch, accesses, picked, handles)
            arguments = tokens, mx.array(starts, mx.int32), held, inputs, records
            if compiles and self.compiled:
                results = self.compiled.run(step, arguments, accesses, storages)
            else:
                results = step(*arguments)
            logits, hidden, unread, history = results
            recurrent.unstack(states, unread)
            del held, arguments  # So that their memory can be written in place.
        for row, state in enumerate(states if history else ()):
            state.remember(history, row, tokens.shape[1])
        self.hidden = _joined(hidden) if taps else None
        # Without logits, evaluating the state alone skips the head and the last layer's output.
        logits = logits if wanted else None
        evaluate = mx.async_eval if wanted and ops.lazy else mx.eval
        evaluate(logits, self.hidden, unread, [storage.arrays for storage in storages])
        return logits

    def _batch(
        self,
        accesses: list[Access],
        picked: list[int] | None,
        handles: bool,
        tokens: mx.array,
        starts: mx.array,
        held: Arrays,
        inputs: dict[str, Any],
        records: bool,
    ) -> tuple[Any, list[mx.array], Arrays, Arrays]:
        if not recurrent.can_batch(self.recurrent_template):
            raise TypeError("the model has a kind of cache that cannot join a batch")
        caches = recurrent.caches_over(self.recurrent_template, held)
        positions = Positions(starts, starts + tokens.shape[1])
        with recurrent.recording(caches, records * tokens.shape[1]) as history:
            logits, hidden = self._call(
                tokens, positions, accesses, caches, inputs, picked, handles
            )
        keep = self._ops.array
        after = [[x if x is None else keep(x) for x in cache.cache] for cache in caches]
        return logits, hidden, after, history

    def _call(
        self,
        tokens: mx.array,
        positions: Positions,
        accesses: list[Access],
        caches: list[Any],
        inputs: dict[str, Any],
        picked: list[int] | None,
        handles: bool,
    ) -> tuple[Any, list[mx.array]]:
        """The logits and any hidden states, each with a row for a token."""
        windows = (paged[1] for paged in self.mode.paged if paged)
        views = [
            CacheView(accesses[layer.table], layer.place, window, positions, handles)
            for layer, window in zip(self._layers, windows, strict=True)
        ]
        each_view, each_cache = iter(views), iter(caches)
        own = (next(each_view if paged else each_cache) for paged in self.mode.paged)
        cache = [_rebuild(layer, own) for layer in self._template]
        if self.head and self.mode.picks:
            self.head.wanted = picked
        try:
            logits = self._backend(tokens, cache, inputs)
        finally:
            if self.head:  # Others call the model too.
                self.head.wanted = None
        if self.views is not None:
            self.views += views
        if picked and logits.shape[0] * logits.shape[1] != len(picked):
            logits = self._ops.pick(logits, picked)
        hidden = [each.reshape(-1, *each.shape[2:]) for each in self.tap()]
        return self._ops.logits(logits).reshape(-1, logits.shape[-1]), hidden


def _joined(hidden: list[mx.array]) -> mx.array | None:
    return mx.concatenate(hidden, axis=-1) if hidden else None


def _tokens(ids: list[int], draws: mx.array | None) -> mx.array:
    if draws is None:
        return mx.array(ids, mx.int32)
    # A draw that failed is negative. Its request ends, but no model may be given such an id.
    draws = mx.maximum(draws, 0)
    if ids == [~index for index in range(len(draws))]:
        return draws
    known = mx.array(ids, mx.int32)
    return mx.where(known < 0, draws[mx.array([max(~token, 0) for token in ids])], known)
