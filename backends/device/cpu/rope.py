"""The kernel for rotary embeddings, behind MLX's RoPE and mlx-vlm's multimodal one."""

import functools
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu.kernels import pool, rowwise
from mlx_driver.backends.device.cpu.recording import Integers, launch
from mlx_driver.backends.device.cpu.tensor import (
    Held,
    Symbol,
    address,
    adopt,
    by_head,
    empty,
    evaluated,
)

Table = tuple[NDArray[np.float32], int]  # Frequencies, and their address.
STYLES = "interleaved", "chunked"  # Those of mlx-vlm's that pair the two halves of a head.
_NO_OFFSET = np.zeros(1, np.int32)


@functools.cache
def _frequencies(dims: int, base: float) -> Table:
    """Rounded as MLX rounds them: at late positions the last bit shows."""
    step = np.log(np.float32(base)) / np.float32(dims // 2)
    table = np.array(mx.exp(mx.arange(0, -(dims // 2), -1, dtype=mx.float32) * float(step)))
    return table, address(table)


@functools.lru_cache(64)
def _reciprocals(periods: bytes) -> Table:
    with np.errstate(divide="ignore"):
        table = np.reciprocal(np.frombuffer(periods, np.float32))
    return table, address(table)


def _rotated(
    x: Held, table: Table, traditional: bool, scale: float, offset: int, offsets: NDArray[np.int32]
) -> Any:
    batch, heads, length, dim = x.host.shape
    x, y = by_head(x), empty(x.host.shape)
    commands = pool.by_rows(
        rowwise.rotate,
        (dim, 2 * len(table[0]), bool(traditional)),
        heads * dim,
        *(x.pointer, *x.host.strides[:3], table[1], address(offsets), 4 if offsets.size > 1 else 0),
        *(offset, scale, y.pointer, heads, length),
    )
    launch(commands, (batch, length), table, offsets)
    return y


def rope(
    x: Held,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: Any,
    freqs: Any = None,
    **_: Any,
) -> Any:
    if x.ndim != 4 or dims % 2 or not 0 < dims <= x.shape[3] or (base is None) == (freqs is None):
        return None
    if freqs is None:
        table = _frequencies(dims, base)
    elif type(freqs) is Symbol:
        return None
    elif freqs.shape == (dims // 2,) and (periods := adopt(freqs)) is not None:
        table = _reciprocals(periods.host.tobytes())
    else:
        return None
    if type(offset) is int:
        return _rotated(x, table, traditional, scale, offset, _NO_OFFSET)
    if getattr(offset, "shape", None) not in ((), (1,), x.shape[:1]) or not evaluated(offset):
        return None
    offsets = offset.host if type(offset) is Integers else np.array(offset, np.int32).ravel()
    return _rotated(x, table, traditional, scale, 0, offsets)


def _text_offsets(positions: Any, batch: int, length: int) -> NDArray[np.int32] | None:
    """Where each row starts, if it counts on from there by one in every axis, as text does."""
    if positions.shape[-2:] != (batch, length) or not evaluated(positions):
        return None
    if type(positions) is Integers:
        return positions.host
    given = np.array(positions, np.int32).reshape(-1, batch, length)
    starts = given[0, :, :1].copy()
    return starts if (given == starts + np.arange(length)).all() else None


def multimodal(layer: nn.Module, q: Any, k: Any, positions: Any, **options: Any) -> Any:
    """On text, where time, height and width are equal, it is the usual rotation."""
    plain = layer.style in STYLES and layer.attention_scaling == 1
    if not (plain and options.get("unsqueeze_dim", 1) == 1 and q.ndim == k.ndim == 4):
        return None
    if (offsets := _text_offsets(positions, q.shape[0], q.shape[2])) is None:
        return None
    if (q := adopt(q)) is None or (k := adopt(k)) is None or layer.dim > q.shape[3]:
        return None
    frequencies = np.array(layer.inv_freq, np.float32)
    table = frequencies, address(frequencies)
    return tuple(_rotated(x, table, False, 1.0, 0, offsets) for x in (q, k))
