"""The array operations that the engine adds to a model's own, written for any MLX device.

Every sequence keeps its own keys and values, so joining, leaving and rolling back copy nothing,
and a batch has no padding. In a forward pass, queries, keys and values are [batch, heads, length,
dim]; read batch first, their tokens belong to the lanes in order, `widths[i]` of them to lane i.
A batch is either one row per lane or, where widths differ, one row per token.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_driver.backends.device.libraries import lm_module
from mlx_driver.backends.kv.lane import Lane

GROWTH = 256
GROUP = 32  # The smallest group that mx.quantize takes; dimensions are padded to a multiple.
FEW_QUERIES = 16  # Up to here, unpacking a quantised lane costs more than attending to it.


class Pass(NamedTuple):
    """All that differs between two forward passes of a model with nothing but attention."""

    tokens: list[int]
    positions: list[int]
    widths: list[int]
    lanes: Sequence[Sequence[Lane]]  # By layer, then by sequence.
    wanted: list[int]  # The tokens whose logits are read.
    mode: Hashable  # The runner's choice of shortcuts.


# Gives logits from tokens, each row's position before and after them, widths, and those wanted.
Model = Callable[[Any, Any, Any, list[int], list[int]], Any]


def causal_mask(width: int, seen: int, window: int | None, as_array: bool = False) -> Any:
    """The mask for the last `width` of `seen` consecutive positions, in MLX's forms."""
    window = window or seen
    if seen <= window and not as_array:
        return "causal" if width > 1 else None
    queries, keys = mx.arange(seen - width, seen)[:, None], mx.arange(seen)
    return (keys <= queries) & (keys > queries - window)


def _rows(x: mx.array, widths: Sequence[int]) -> list[mx.array]:
    """Each lane's part of `x`, as [1, heads, width, dim]."""
    if len(widths) == 1:
        return [x]
    if x.shape[0] == len(widths):
        return list(mx.split(x, len(widths)))
    return list(mx.split(x.swapaxes(0, 2), list(accumulate(widths[:-1])), axis=2))


def _padded(x: mx.array) -> mx.array:
    missing = -x.shape[-1] % GROUP
    return mx.pad(x, [(0, 0), (0, 0), (0, 0), (0, missing)]) if missing else x


def _packing(lane: Lane, parts: Sequence[mx.array]) -> dict[str, Any]:
    assert lane.bits
    packed, scales, _ = parts
    return {"bits": lane.bits, "group_size": packed.shape[-1] * 32 // lane.bits // scales.shape[-1]}


def _held(lane: Lane, first: int) -> list[mx.array]:
    return [x[:, :, first - lane.start : lane.stop - lane.start] for x in lane.arrays]


def _attend_packed(
    queries: mx.array, lane: Lane, first: int, scale: float, mask: Any
) -> mx.array | None:
    """Attention on quantised keys and values as they are, where mlx-lm's can do it."""
    parts = _held(lane, first)
    keys, values = parts[:3], parts[3:]
    packing = _packing(lane, keys)
    if packing != _packing(lane, values) or queries.dtype != keys[1].dtype:
        return None
    attention = lm_module("models.base").quantized_scaled_dot_product_attention
    # It scales its queries in place, so it gets a handle of its own.
    result: mx.array = attention(mx.array(_padded(queries)), keys, values, scale, mask, **packing)
    return result[..., : lane.dims[1]]


class Ops:
    """A device with faster ways overrides these."""

    name = "mlx"  # Part of a cache's fingerprint: other arithmetic gives other tensors.
    xp: Any = mx  # The array library that samples from logits.
    lazy = True  # Whether building the next step can overlap with evaluating this one.
    fuses = True  # Whether fewer, larger products are faster.
    prefill_chunk = 2048
    shared_chunk = 256  # The prefill chunk while other replies are streaming.

    def replay(self, work: Pass, model: Model) -> Any:
        """Do the pass without running `model` each time, and give its logits; or give None."""
        return None

    def array(self, x: Any) -> mx.array:
        """One of a model's intermediate results as an MLX array that may be kept."""
        kept: mx.array = x
        return kept

    def logits(self, x: mx.array) -> Any:
        """A model's output as a float32 array of `xp`."""
        return x.astype(mx.float32)

    def pick(self, x: mx.array, tokens: Sequence[int]) -> mx.array:
        """The given tokens of hidden states [batch, length, dim], as [1, len(tokens), dim]."""
        return x.reshape(1, -1, x.shape[-1])[:, mx.array(list(tokens), mx.int32)]

    def allocate(self, like: mx.array, capacity: int) -> mx.array:
        """An array shaped as `like` but for its positions. Its content is undefined."""
        return mx.zeros((1, like.shape[1], capacity, like.shape[3]), like.dtype)

    def move(self, target: mx.array, at: int, source: mx.array, start: int, stop: int) -> None:
        """Copy slots [start, stop) of `source` to `target`, from slot `at` on."""
        part = source if stop - start == source.shape[2] else source[:, :, start:stop]
        target[:, :, at : at + stop - start] = part

    def copy(self, source: mx.array, start: int, stop: int) -> mx.array:
        """Slots [start, stop) in memory of their own: a slice would keep all of `source` alive."""
        return mx.contiguous(source[:, :, start:stop])

    def reserve(self, lane: Lane, like: Sequence[mx.array], count: int) -> None:
        """Make room for `count` more positions. Growth is geometric, so copying stays linear."""
        if lane.arrays and lane.stop + count - lane.start <= lane.arrays[0].shape[2]:
            return
        start = max(lane.start, lane.first_seen(min(lane.kept, lane.stop)))
        needed = lane.stop + count - start
        capacity = (needed + needed // 4 + GROWTH) // GROWTH * GROWTH
        grown = [self.allocate(array, capacity) for array in like]
        if lane.stop > start:
            for target, source in zip(grown, lane.arrays, strict=True):
                self.move(target, 0, source, start - lane.start, lane.stop - lane.start)
        lane.arrays, lane.start = grown, start

    def write(self, lane: Lane, parts: Sequence[mx.array], start: int, stop: int) -> None:
        """Add slots [start, stop) of `parts`, which are laid out as the lane's arrays."""
        self.reserve(lane, parts, stop - start)
        for target, source in zip(lane.arrays, parts, strict=True):
            self.move(target, lane.stop - lane.start, source, start, stop)
        lane.stop += stop - start

    def append(
        self, lanes: Sequence[Lane], widths: Sequence[int], keys: mx.array, values: mx.array
    ) -> None:
        """Add a forward pass's keys and values to their lanes."""
        parts, dims = [keys, values], (keys.shape[-1], values.shape[-1])
        if bits := lanes[0].bits:
            parts = [
                part
                for x in map(_padded, parts)
                for part in mx.quantize(x, GROUP if x.shape[-1] % 64 else 64, bits)
            ]
        for lane, width, *own in zip(
            lanes, widths, *(_rows(x, widths) for x in parts), strict=True
        ):
            lane.dims = dims
            self.write(lane, own, 0, width)

    def fetch(self, lane: Lane, first: int) -> tuple[mx.array, mx.array]:
        """Plain keys and values from position `first` on, for a model that attends by itself."""
        parts = _held(lane, first)
        if lane.bits:
            parts = [
                mx.dequantize(x[0], x[1], x[2], **_packing(lane, x))[..., :dim]
                for x, dim in zip((parts[:3], parts[3:]), lane.dims, strict=True)
            ]
        return parts[0], parts[1]

    def attend(
        self,
        queries: mx.array,
        lanes: Sequence[Lane],
        widths: Sequence[int],
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """Causal attention of each lane's newest positions, laid out as `queries`."""
        results = []
        for lane, width, own in zip(lanes, widths, _rows(queries, widths), strict=True):
            first = lane.first_seen(lane.stop - width, window)
            mask = self._mask(width, lane.stop - first, window)
            result = None
            if lane.bits and width <= FEW_QUERIES and sinks is None:
                result = _attend_packed(own, lane, first, scale, mask)
            if result is None:
                result = mx.fast.scaled_dot_product_attention(
                    own, *self.fetch(lane, first), scale=scale, mask=mask, sinks=sinks
                )
            results.append(result)
        if len(results) == 1:
            return results[0]
        if queries.shape[0] == len(results):
            return mx.concatenate(results)
        return mx.concatenate(results, axis=2).swapaxes(0, 2)

    @cached_property
    def _mask(self) -> Callable[[int, int, int | None], Any]:
        """The sliding layers of a pass all need the same masks."""
        return lru_cache(8)(causal_mask)
