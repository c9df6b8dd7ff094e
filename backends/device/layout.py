"""The form of an attention layer's keys and values, on the device and on the host."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.host import FLOATS, ITEM_SIZES, HostArray

BLOCK = 32  # The positions in a KV block.
GROUP = 32  # The smallest group that mx.quantize takes; dimensions are padded to a multiple.

Indices = NDArray[np.int32]


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK)


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


class Part(NamedTuple):
    """One of a layer's arrays, which has `size` elements for each head and position."""

    size: int
    dtype: str


class Layout(NamedTuple):
    """With `bits`, keys and values are each a (packed, scales, biases) triple of parts."""

    heads: int
    dims: tuple[int, int]  # Of a key and of a value, before any packing.
    dtype: str
    bits: int | None = None

    @property
    def parts(self) -> list[Part]:
        if not self.bits:
            return [Part(dim, self.dtype) for dim in self.dims]
        parts = []
        for dim in self.dims:
            groups = -(-dim // (size := group_size(dim)))
            parts += [Part(groups * size * self.bits // 32, "uint32")]
            parts += [Part(groups, self.dtype)] * 2
        return parts

    @property
    def token_bytes(self) -> int:
        return self.heads * sum(part.size * ITEM_SIZES[part.dtype] for part in self.parts)

    def pack(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        if not self.bits:
            return [keys, values]
        parts: list[mx.array] = []
        for x in (keys, values):
            if x.size:
                parts += mx.quantize(padded(x), group_size(x.shape[-1]), self.bits)
            else:
                parts += [x.astype(mx.uint32), x, x]
        return parts

    def unpack(self, parts: list[mx.array]) -> tuple[mx.array, mx.array]:
        if self.bits:
            parts = [
                mx.dequantize(x[0], x[1], x[2], **self.packing(dim))[..., :dim] if dim else x[1]
                for x, dim in zip((parts[:3], parts[3:]), self.dims, strict=True)
            ]
        return parts[0], parts[1]

    def packing(self, dim: int) -> dict[str, Any]:
        return {"bits": self.bits, "group_size": group_size(dim)}

    def fits(self, arrays: list[HostArray], positions: int) -> bool:
        """Whether `arrays` are so many positions of this layer, perhaps in another precision."""
        return len(arrays) == len(self.parts) and all(
            array.data.shape == (1, self.heads, positions, part.size)
            and (array.dtype == part.dtype or {array.dtype, part.dtype} <= FLOATS)
            for array, part in zip(arrays, self.parts, strict=True)
        )


def group_size(dim: int) -> int:
    return GROUP if -dim % 64 >= GROUP else 64


def padded(x: mx.array) -> mx.array:
    missing = -x.shape[-1] % GROUP
    return mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x
