"""The engine's own operations, on kernels and numpy."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.cache.lane import Lane
from mlx_driver.backends.cpu.functions import by_head
from mlx_driver.backends.cpu.kernels import pool, rowwise
from mlx_driver.backends.cpu.kernels.attention import MAX_DIM, Attention, Strided
from mlx_driver.backends.cpu.kernels.jit import target
from mlx_driver.backends.cpu.tensor import FLOATS, Tensor, address, adopt, empty, memory, zeros
from mlx_driver.backends.ops import Ops

_NUMPY = {mx.float32: np.float32, mx.float16: np.float16, mx.uint32: np.uint32}


def _bytes(x: mx.array) -> NDArray[np.uint8]:
    """[heads, slots, bytes] of a lane's array."""
    mx.eval(x)
    if not memoryview(x).c_contiguous:  # type: ignore[arg-type]
        x = mx.contiguous(x)
    return memory(x).reshape(*x.shape[1:3], -1)


def _slots(x: mx.array, start: int) -> Strided:
    """Where position 0 would be, in an array whose first slot holds position `start`."""
    _, _, capacity, dim = x.shape
    slot = dim * x.itemsize
    return address(memory(x)) - start * slot, capacity * slot, slot


def _tokens(x: Tensor) -> tuple[Tensor, int, int]:
    """`x` with its tokens evenly spaced, and the bytes from head to head and token to token."""
    x = by_head(x)
    (batch, _, length, _), (row, head, token, _) = x.view.shape, x.view.strides
    if batch == 1 or length == 1 or row == length * token:
        return x, head, token if length > 1 else row
    swapped: Any = x.swapaxes(1, 2)
    return _tokens(swapped.dense().swapaxes(1, 2))


class CpuOps(Ops):
    xp = np
    lazy = False
    prefill_chunk = 256
    shared_chunk = 64

    def __init__(self, narrow: bool) -> None:
        """With `narrow`, keys and values are kept as float16."""
        self.dtype = mx.float16 if narrow else mx.float32
        # The order of a sum follows the vector width.
        self.name = f"cpu{target().lanes}-{FLOATS[self.dtype]}"

    def array(self, x: mx.array) -> mx.array:
        return mx.array(x) if type(x) is Tensor else x

    def logits(self, x: mx.array) -> Any:
        return x.view if type(x) is Tensor else np.asarray(x.astype(mx.float32))

    def pick(self, x: mx.array, tokens: Sequence[int]) -> mx.array:
        if (source := adopt(x)) is None:
            return super().pick(x, tokens)
        y = empty((1, len(tokens), x.shape[-1]))
        y.view[0] = source.view.reshape(-1, x.shape[-1])[list(tokens)]
        return y

    def allocate(self, like: mx.array, capacity: int) -> mx.array:
        if (kind := _NUMPY.get(like.dtype)) is not None:
            return mx.array(zeros((1, like.shape[1], capacity, like.shape[3]), kind))
        x = super().allocate(like, capacity)
        mx.eval(x)
        return x

    def copy(self, source: mx.array, start: int, stop: int) -> mx.array:
        target = self.allocate(source, stop - start)
        self.move(target, 0, source, start, stop)
        return target

    def move(self, target: mx.array, at: int, source: mx.array, start: int, stop: int) -> None:
        if source.dtype != target.dtype:
            source, start, stop = source[:, :, start:stop].astype(target.dtype), 0, stop - start
        if stop > start:
            into = memory(target).reshape(*target.shape[1:3], -1)
            into[:, at : at + stop - start] = _bytes(source)[:, start:stop]

    def append(
        self, lanes: Sequence[Lane], widths: Sequence[int], keys: mx.array, values: mx.array
    ) -> None:
        k, v = adopt(keys), adopt(values)
        if k is None or v is None or lanes[0].bits:
            return super().append(lanes, widths, keys, values)
        parts, commands, done = (_tokens(k), _tokens(v)), [], 0
        for lane, width in zip(lanes, widths, strict=True):
            if not lane.arrays or lane.stop + width - lane.start > lane.arrays[0].shape[2]:
                like = lane.arrays or [mx.zeros(x.shape, self.dtype) for x in (k, v)]
                self.reserve(lane, like, width)
            lane.dims = k.shape[3], v.shape[3]
            for (x, head, token), array in zip(parts, lane.arrays, strict=True):
                _, heads, _, dim = x.view.shape
                tasks, each = pool.split(heads * width, dim)
                commands.append(
                    rowwise.copy(
                        ("float32", FLOATS[array.dtype]),
                        tasks,
                        *(x.at + done * token, head, token, *_slots(array, lane.start - lane.stop)),
                        *(heads * width, width, dim, each),
                    )
                )
            lane.stop += width
            done += width
        pool.run(b"".join(commands))

    def fetch(self, lane: Lane, first: int) -> tuple[mx.array, mx.array]:
        keys, values = super().fetch(lane, first)
        return keys.astype(mx.float32), values.astype(mx.float32)

    def attend(
        self,
        queries: mx.array,
        lanes: Sequence[Lane],
        widths: Sequence[int],
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        q, sunk, (key_dim, dim) = adopt(queries), adopt(sinks), lanes[0].dims
        if q is None or lanes[0].bits or max(key_dim, dim) > MAX_DIM:
            return super().attend(queries, lanes, widths, scale, window, sinks)
        q, head, token = _tokens(q)
        batch, heads, length, _ = q.view.shape
        y, commands, done = empty((batch, length, heads, dim)), [], 0
        sunk = None if sunk is None else sunk.dense()
        for lane, width in zip(lanes, widths, strict=True):
            keys, values = lane.arrays
            key_heads = keys.shape[1]
            attention = Attention(
                *(FLOATS[keys.dtype], key_dim, dim, key_heads, heads // key_heads, scale),
                0 if sunk is None else sunk.at,
            )
            first = max(lane.first_seen(lane.stop - width, window), lane.start)
            commands.append(
                attention.over(
                    (q.at + done * token, head, token),
                    _slots(keys, lane.start),
                    _slots(values, lane.start),
                    y.at + done * heads * dim * 4,
                    *(width, first, lane.stop, window),
                )
            )
            done += width
        pool.run(b"".join(commands))
        return y.transpose(0, 2, 1, 3)
