"""Keeps MLX's RoPE on CUDA from asking for a launch that the device refuses.

It lays a block's 1,024 threads over (dims / 2, length, batch * heads / 4), and CUDA allows only
64 along the third. Few rotated dimensions and many one-token rows leave it more than that.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

_MOST = 127  # Along the third axis, which is rounded down to a power of two.


def in_launchable_batches(stock: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def rope(x: mx.array, dims: int, *, offset: Any, **options: Any) -> mx.array:
        if x.ndim != 4 or (dims // 2).bit_length() + x.shape[2].bit_length() - 2 >= 4:
            return stock(x, dims, offset=offset, **options)
        rows, each = max(_MOST // -(-x.shape[1] // 4), 1), getattr(offset, "size", 1) > 1
        parts = [
            stock(
                x[at : at + rows],
                dims,
                offset=offset[at : at + rows] if each else offset,
                **options,
            )
            for at in range(0, len(x), rows)
        ]
        return mx.concatenate(parts) if len(parts) > 1 else parts[0]

    return rope
