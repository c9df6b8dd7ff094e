"""The cache object that an attention layer sees, over the lanes of every sequence in a batch.

Most models hand what `update_and_fetch` returns straight to MLX's attention. They get a handle,
and the attention runs lane by lane on no padding. The others get arrays, padded to one length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.ops import Ops, causal_mask
from mlx_driver.backends.kv.lane import Lane


@dataclass(slots=True)
class Batch:
    """What the layers of one forward pass share."""

    ops: Ops
    widths: list[int]
    before: int | mx.array  # The position of each row's first token,
    after: int | mx.array  # and of the one after its last.
    handles: bool


class _Causal(str):
    """MLX's "causal" mask, with the window that the model asked for."""

    window: int | None


def _stacked(rows: list[mx.array], length: int) -> mx.array:
    """The rows as one batch, padded on the left. Each is copied once."""
    _, heads, _, dim = rows[0].shape
    batch = mx.zeros((len(rows), heads, length, dim), rows[0].dtype)
    for index, row in enumerate(rows):
        batch[index : index + 1, :, length - row.shape[2] :] = row
    return batch


class View:
    __slots__ = ("_batch", "_lanes", "_starts", "offset")

    def __init__(self, batch: Batch, lanes: list[Lane]) -> None:
        self._batch = batch
        self._lanes = lanes
        self._starts = [lane.stop for lane in lanes]
        self.offset = batch.before

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        batch = self._batch
        batch.ops.append(self._lanes, batch.widths, keys, values)
        self.offset = batch.after
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if self._batch.handles:
            return self, self
        seen = self._seen()
        rows = [
            self._batch.ops.fetch(lane, lane.stop - count)
            for lane, count in zip(self._lanes, seen, strict=True)
        ]
        if len(rows) == 1:
            return rows[0]
        keys, values = (
            _stacked([self._batch.ops.array(x) for x in arrays], max(seen))
            for arrays in zip(*rows, strict=True)
        )
        return keys, values

    def _read(self, which: int) -> Any:
        if self.offset is not self._batch.after:
            raise AttributeError("keys and values can be read only after the update")
        return self.keys_and_values()[which]

    # Some models reassign these only to steer evaluation, which is the runner's job. One that
    # changes what they hold fails the probe.
    keys = property(lambda self: self._read(0), lambda self, _: None)
    values = property(lambda self: self._read(1), lambda self, _: None)

    def make_mask(
        self, width: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        window = self._window(window_size)
        if self._batch.handles and not return_array:
            marker = _Causal("causal")
            marker.window = window
            return marker
        seen = self._seen()
        if len(seen) == 1:
            return causal_mask(width, seen[0], window, return_array and width > 1)
        padding = mx.array([max(seen) - count for count in seen]).reshape(-1, 1, 1, 1)
        return causal_mask(width, max(seen), window, True) & (mx.arange(max(seen)) >= padding)

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        batch, lanes = self._batch, self._lanes
        if mask is None or isinstance(mask, str):
            window = self._window(getattr(mask, "window", None))
            return batch.ops.attend(queries, lanes, batch.widths, scale, window, sinks)
        (lane,) = lanes  # A mask that the model made can describe only one sequence.
        seen = min(mask.shape[-1], lane.stop - lane.start)
        keys, values = batch.ops.fetch(lane, lane.stop - seen)
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask[..., -seen:], sinks=sinks
        )

    def _window(self, asked: int | None) -> int | None:
        """A mask may narrow the lanes' window, but what lies outside it may have been dropped."""
        own = self._lanes[0].window
        return min(asked, own) if asked and own else asked or own

    def _seen(self) -> list[int]:
        """How many positions each lane's new tokens attend to between them."""
        return [
            start + width - lane.first_seen(start)
            for lane, start, width in zip(
                self._lanes, self._starts, self._batch.widths, strict=True
            )
        ]


def _route(stock: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def attention(q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
        if type(k) is not View:
            return stock(q, k, v, **options)
        return k.attend(q, options["scale"], options.get("mask"), options.get("sinks"))

    return attention


mx.fast.scaled_dot_product_attention = _route(mx.fast.scaled_dot_product_attention)
