"""The cache object that an attention layer sees, over the KV blocks of every sequence in a pass.

Most models hand what `update_and_fetch` returns straight to MLX's attention. They get a handle,
and the device attends over the blocks. The others get arrays, padded to one length.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.storage import Access

Offset = int | mx.array


@dataclass(slots=True)
class Positions:
    """Of each batch row's first token, and of the one after its last."""

    before: Offset
    after: Offset


class _Causal(str):
    """MLX's "causal" mask, with the window that the model asked for."""

    window: int | None


class CacheView:
    __slots__ = (
        "__dict__",  # PaddleOCR leaves a note on its cache.
        "_access",
        "_handles",
        "_layer",
        "_positions",
        "_window",
        "asked",
        "offset",
        "writes",
    )

    def __init__(
        self, access: Access, layer: int, window: int | None, positions: Positions, handles: bool
    ) -> None:
        self._access, self._layer, self._window = access, layer, window
        self._positions, self._handles = positions, handles
        self.offset = positions.before
        self.writes = 0
        self.asked: int | None = None  # The window of the model's mask.

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._access.write(self._layer, keys, values)
        self.offset = self._positions.after
        self.writes += 1
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        return (self, self) if self._handles else self._access.fetch(self._layer)

    def _read(self, which: int) -> Any:
        if not self.writes:
            raise AttributeError("keys and values can be read only after the update")
        return self.keys_and_values()[which]

    # Some models reassign these only to steer evaluation, which is the runner's job. One that
    # changes what they hold fails the probe.
    keys = property(lambda self: self._read(0), lambda self, _: None)
    values = property(lambda self: self._read(1), lambda self, _: None)

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        self.asked = window_size
        window = self._narrowed(window_size)
        if self._handles and not return_array:
            marker = _Causal("causal")
            marker.window = window
            return marker
        return self._access.mask(window, return_array)

    def attend(
        self, queries: mx.array, *, scale: float, mask: Any = None, sinks: mx.array | None = None
    ) -> mx.array:
        access = self._access
        if mask is None or isinstance(mask, str):
            window = self._narrowed(getattr(mask, "window", None))
            return access.attend(self._layer, queries, scale, window, sinks)
        if len(access.rows) > 1:
            raise ValueError("a mask that the model made can describe only one sequence")
        keys, values = access.fetch(self._layer)
        seen = min(mask.shape[-1], keys.shape[2])
        return mx.fast.scaled_dot_product_attention(
            queries,
            keys[:, :, -seen:],
            values[:, :, -seen:],
            scale=scale,
            mask=mask[..., -seen:],
            sinks=sinks,
        )

    def _narrowed(self, asked: int | None) -> int | None:
        """A mask may narrow the layer's window, but what lies outside it may have been dropped."""
        own = self._window
        return min(asked, own) if asked and own else asked or own
