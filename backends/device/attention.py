"""Attention over KV blocks with MLX's own operations.

A lone sequence whose blocks are consecutive reads a slice, which is mlx-lm's own work. Any other
rows are gathered into padded batches of like lengths, so a step makes a few calls at any size.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from functools import partial
from itertools import accumulate, product
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device import buckets
from mlx_driver.backends.device.layout import BLOCK, Indices, Layout, padded
from mlx_driver.backends.device.storage import Row, causal_mask, first_seen, visible

FEW_QUERIES = 32  # A row with more is a chunk of a prompt, and has a call of its own.
LONG_RUN = 2048  # From so many keys on, a slice saves more than one more call costs.
GATHERED_KEYS = 1 << 15  # The most that a batch copies, unless it is one row.
ALIKE_KEYS = 256  # Up to here, padding is cheaper than one more call.
FOLDED = 8  # The most queries that Metal's kernel for decoding takes.
FEW_PACKED = 16  # Up to so many queries, unpacking keys costs more than attending to them.
MOST_SCORES = 1 << 24  # The most that are held at once, where MLX has no fused kernel.


def holds_scores(dim: int) -> bool:
    """Whether MLX's attention over a prompt takes memory for every query and key."""
    if mx.default_device() == mx.cpu:
        return True
    return dim not in (64, 72, 80, 96, 128) if mx.metal.is_available() else dim > 128


def _attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Any,
    sinks: mx.array | None,
) -> mx.array:
    """MLX's attention. Scores that would take gigabytes go a head and some queries at a time."""
    attend = partial(mx.fast.scaled_dot_product_attention, scale=scale)
    (_, heads, length, dim), count = queries.shape, keys.shape[2]
    if length <= FEW_QUERIES or heads * length * count <= MOST_SCORES or not holds_scores(dim):
        return attend(queries, keys, values, mask=mask, sinks=sinks)
    step, tiles = max(MOST_SCORES // count, 1), list[mx.array]()
    for head, start in product(range(heads), range(0, length, step)):
        stop, shared = min(start + step, length), head * keys.shape[1] // heads
        own = queries[:, head : head + 1, start:stop]
        if tiles:  # MLX would otherwise begin many tiles before it finishes one.
            (own,) = mx.depends([own], tiles[-1:])
        causal = isinstance(mask, str)
        seen = np.s_[:, shared : shared + 1, : count - causal * (length - stop)]
        tiles.append(
            attend(
                own,
                keys[seen],
                values[seen],
                mask=mask if causal else mask[..., start:stop, :],
                sinks=None if sinks is None else sinks[head : head + 1],
            )
        )
    return mx.concatenate(tiles, axis=2).reshape(1, heads, length, -1)


class Call(ABC):
    """Attention for some of a pass's tokens."""

    tokens: Indices  # [batch, length]: which of the pass's tokens each query is.
    signature: Hashable | None = None
    inputs: Any = ()

    @abstractmethod
    def __call__(
        self,
        queries: mx.array,
        layout: Layout,
        arrays: list[mx.array],
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array: ...


def token_ranges(rows: list[Row]) -> list[range]:
    ends = accumulate(row.query_length for row in rows)
    return [range(end - row.query_length, end) for row, end in zip(rows, ends, strict=True)]


class Slice(Call):
    def __init__(self, row: Row, tokens: range, packed: bool) -> None:
        """With `packed`, few queries attend to quantised keys as they are."""
        self.tokens = np.arange(tokens.start, tokens.stop, dtype=np.int32)[None]
        self._row = row
        self._shift = row.slot(row.first) - row.first
        self._packed = packed and row.query_length <= FEW_PACKED
        self._masks: dict[int | None, Any] = {}

    def parts(self, arrays: list[mx.array], first: int) -> list[mx.array]:
        return [x[:, :, self._shift + first : self._shift + self._row.stop] for x in arrays]

    def __call__(
        self,
        queries: mx.array,
        layout: Layout,
        arrays: list[mx.array],
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        row = self._row
        first = max(row.first, first_seen(row.start, window))
        if window not in self._masks:
            self._masks[window] = causal_mask(row.query_length, row.stop - first, window)
        parts, mask = self.parts(arrays, first), self._masks[window]
        if layout.bits and self._packed and sinks is None and queries.dtype == parts[1].dtype:
            key_packing, value_packing = map(layout.packing, layout.dims)
            if key_packing == value_packing:
                from mlx_lm.models.base import quantized_scaled_dot_product_attention as attend

                # It scales its queries in place, so it gets a handle of its own.
                own = mx.array(padded(queries))
                keys, values = (parts[0], parts[1], parts[2]), (parts[3], parts[4], parts[5])
                result: mx.array = attend(own, keys, values, scale, mask, **key_packing)
                return result[..., : layout.dims[1]]
        return _attend(queries, *layout.unpack(parts), scale, mask, sinks)


def gathered(arrays: list[mx.array], index: mx.array) -> list[mx.array]:
    return [
        mx.take(x.flatten(0, 2), index, axis=0) if x.size else mx.zeros((*index.shape, 0), x.dtype)
        for x in arrays
    ]


class Gather(Call):
    def __init__(self, rows: list[Row], tokens: list[range], shape: tuple[int, int, int]) -> None:
        """`shape` is the batch, query length and key length to pad to."""
        batch, queries, keys = self.signature = shape
        tables = np.zeros((batch, keys // BLOCK + 2), np.int32)
        spans = np.empty((batch, 4), np.int32)
        for index, (row, own) in enumerate(zip(rows, tokens, strict=True)):
            tables[index, : len(row.places)] = row.places
            origin = row.first // BLOCK * BLOCK
            spans[index] = row.first - origin, row.start - origin, row.stop - origin - 1, own.start
        tables[len(rows) :], spans[len(rows) :] = tables[len(rows) - 1], spans[len(rows) - 1]
        first, start, last, token = spans.T[:, :, None]
        positions = np.minimum(start + np.arange(queries, dtype=np.int32), last)
        self.tokens = token + positions - start
        self.inputs = [mx.array(x) for x in (tables, first, last, positions)]
        self._keys = keys
        exact = len(rows) == 1 and shape == (1, rows[0].query_length, rows[0].key_length)
        if exact:
            self.signature = None
        self._exact = exact
        self._indices: dict[int, mx.array] = {}
        self._masks: dict[int | None, Any] = {}

    @staticmethod
    def index(slots: mx.array, heads: int, capacity: int) -> mx.array:
        """Where [batch, keys] slots lie in an array whose heads are laid end to end."""
        return slots[:, None] + mx.arange(0, heads * capacity, capacity)[:, None]

    def _index(self, array: mx.array) -> mx.array:
        _, heads, capacity, _ = array.shape
        if heads not in self._indices:
            tables, first, last, _ = self.inputs
            # Padding repeats the last key. Any other slot may hold a NaN, which no mask hides.
            at = mx.minimum(first + mx.arange(self._keys), last)
            slots = mx.take_along_axis(tables, at // BLOCK, axis=1) * BLOCK + at % BLOCK
            self._indices[heads] = self.index(slots, heads, capacity)
        return self._indices[heads]

    def _mask(self, window: int | None) -> Any:
        if self._exact:
            return causal_mask(self.tokens.shape[1], self._keys, window)
        _, first, _, positions = self.inputs
        keys = (first + mx.arange(self._keys))[:, None, None]
        return visible(positions[:, None, :, None], keys, window)

    def __call__(
        self,
        queries: mx.array,
        layout: Layout,
        arrays: list[mx.array],
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        keys, values = layout.unpack(gathered(arrays, self._index(arrays[0])))
        batch, heads, length, dim = queries.shape
        # The heads that share keys are taken as queries of one head, so those are read once.
        folds = batch > length == 1 and 1 < heads // layout.heads <= FOLDED and sinks is None
        if folds:
            queries = queries.reshape(batch, layout.heads, -1, dim)
        result = _attend(queries, keys, values, scale, self._masks[window], sinks)
        return result.reshape(batch, heads, 1, -1) if folds else result


def _alone(row: Row, tokens: range, fixed_shapes: bool) -> Call:
    queries, keys = row.query_length, row.key_length
    recurs = queries == buckets.coarse(queries, 1) and keys % queries == 0 and queries > FEW_QUERIES
    if fixed_shapes and queries > 1 and not recurs:
        shape = 1, buckets.coarse(queries, FEW_QUERIES), buckets.coarse(keys, 1024)
        return Gather([row], [tokens], shape)
    if row.is_run:
        return Slice(row, tokens, packed=not fixed_shapes)
    return Gather([row], [tokens], (1, queries, keys))


def _batches(rows: list[Row], chosen: list[int]) -> list[list[int]]:
    """Rows whose key lengths are within a factor of two, in the order of the pass."""
    batches: list[list[int]] = []
    longest = 0
    for index in sorted(chosen, key=lambda index: -rows[index].key_length):
        alike = 2 * rows[index].key_length > longest or longest <= ALIKE_KEYS
        if not (batches and alike and (len(batches[-1]) + 1) * longest <= GATHERED_KEYS):
            batches.append([])
            longest = rows[index].key_length
        batches[-1].append(index)
    return [sorted(batch) for batch in batches]


def plan_calls(
    rows: list[Row], chosen: Iterable[int], fixed_shapes: bool, compiled: bool
) -> list[Call]:
    """The calls for the `chosen` rows.

    With `fixed_shapes`, a shape that MLX has not seen costs far more than any padding.
    """
    tokens, calls, short = token_ranges(rows), [], []
    for index in chosen:
        row = rows[index]
        long_run = row.key_length >= LONG_RUN and row.is_run
        if len(rows) == 1 or row.query_length > FEW_QUERIES or long_run:
            calls.append(_alone(row, tokens[index], fixed_shapes))
        else:
            short.append(index)
    for batch in _batches(rows, short):
        own = [rows[index] for index in batch]
        queries, keys = max(row.query_length for row in own), max(row.key_length for row in own)
        shape = len(own), queries, keys
        if fixed_shapes:
            shape = buckets.fine(len(own)), buckets.coarse(queries, 1), buckets.coarse(keys, 256)
        elif compiled:
            shape = buckets.fine(len(own)), buckets.fine(queries), 8 * buckets.fine(-(-keys // 8))
        calls.append(Gather(own, [tokens[index] for index in batch], shape))
    return calls
