"""The engine's own operations, on kernels and numpy."""

import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu.functions import by_head
from mlx_driver.backends.device.cpu.kernels import attention, kv_write
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.jit import target
from mlx_driver.backends.device.cpu.kernels.matmul import Matrix
from mlx_driver.backends.device.cpu.recording import active, launch, launch_on, needs_values
from mlx_driver.backends.device.cpu.replay import Replayer
from mlx_driver.backends.device.cpu.tensor import (
    FLOATS,
    Held,
    Tensor,
    address,
    adopt,
    dense,
    empty,
    zeros,
)
from mlx_driver.backends.device.ops import GROUP, Model, Ops, Pass
from mlx_driver.backends.kv.lane import Lane

_NUMPY = {mx.float32: np.float32, mx.float16: np.float16, mx.uint32: np.uint32}
_BITS = (None, 2, 4, 8)  # Of lanes that have kernels.


def _bytes(x: Any) -> NDArray[np.uint8]:
    """[heads, slots, bytes] of a lane's array."""
    mx.eval(x)
    if not memoryview(x).c_contiguous:
        x = mx.contiguous(x)
    return np.frombuffer(x, np.uint8).reshape(*x.shape[1:3], -1)


def _tokens(x: Held) -> tuple[Held, int, int]:
    """`x` with its tokens evenly spaced, and the bytes from head to head and token to token."""
    x = by_head(x)
    (batch, _, length, _), (row, head, token, _) = x.host.shape, x.host.strides
    if batch == 1 or length == 1 or row == length * token:
        return x, head, token if length > 1 else row
    return _tokens(dense(x.swapaxes(1, 2)).swapaxes(1, 2))


class CpuOps(Ops):
    xp = np
    lazy = False
    fuses = False
    prefill_chunk = 256
    shared_chunk = 64

    def __init__(self, narrow: bool) -> None:
        """With `narrow`, keys and values are kept as float16."""
        self._dtype = mx.float16 if narrow else mx.float32
        self._replayer = Replayer()
        # The order of a sum follows the vector width.
        self.name = f"cpu{target().lanes}-{FLOATS[self._dtype]}"

    def replay(self, work: Pass, model: Model) -> Any:
        return self._replayer.run(work, model) if work.lanes[0][0].bits in _BITS else None

    def array(self, x: Any) -> mx.array:
        return mx.array(x) if type(x) is Tensor else super().array(x)

    def logits(self, x: mx.array) -> Any:
        held = adopt(x)
        assert held is not None
        return dense(held).host

    def pick(self, x: mx.array, tokens: Sequence[int]) -> mx.array:
        if (held := adopt(x)) is None:
            return super().pick(x, tokens)
        recording, source, dim = active.recording, dense(held), x.shape[-1]
        ids = recording.wanted.host if recording else np.array(tokens, np.int32)
        y: Tensor = empty((1, len(ids), dim))
        states = Matrix(Format("float32", 32), x.size // dim, dim, source.pointer, 0, 0, 0)
        launch(states.take(address(ids), y.pointer), ids.shape)
        return y

    def allocate(self, like: mx.array, capacity: int) -> mx.array:
        if (kind := _NUMPY.get(like.dtype)) is not None:
            return mx.array(zeros((1, like.shape[1], capacity, like.shape[3]), kind))
        x = super().allocate(like, capacity)
        mx.eval(x)
        return x

    def move(self, target: mx.array, at: int, source: mx.array, start: int, stop: int) -> None:
        if source.dtype != target.dtype:
            source, start, stop = source[:, :, start:stop].astype(target.dtype), 0, stop - start
        if stop > start:
            _bytes(target)[:, at : at + stop - start] = _bytes(source)[:, start:stop]

    def copy(self, source: mx.array, start: int, stop: int) -> mx.array:
        target = self.allocate(source, stop - start)
        self.move(target, 0, source, start, stop)
        return target

    def _formats(self, lane: Lane) -> list[Format]:
        """Of the lane's keys and of its values."""
        dtype = FLOATS[self._dtype]
        if not lane.bits:
            return [Format(dtype, self._dtype.size * 8)] * 2
        return [Format(dtype, lane.bits, GROUP if -dim % 64 >= GROUP else 64) for dim in lane.dims]

    def _templates(self, lane: Lane, heads: int) -> list[mx.array]:
        parts = []
        for form, dim in zip(self._formats(lane), lane.dims, strict=True):
            if form.group:
                groups = -(-dim // form.group)
                parts.append((groups * form.group * form.bits // 32, mx.uint32))
            parts += [(groups, self._dtype)] * 2 if form.group else [(dim, self._dtype)]
        return [mx.zeros((1, heads, 1, size), dtype) for size, dtype in parts]

    def _place(self, lane: Lane, heads: int) -> tuple[int, ...]:
        """The lane's capacity, then the addresses of keys, their scales and biases, and values'."""
        arrays = lane.arrays
        if lane.place is None or lane.place[0]() is not arrays[0]:
            # Kernels write by these sizes, so arrays from a cache file must have just these.
            forms = [
                [(x.shape[:2], x.shape[3], x.dtype) for x in each]
                for each in (arrays, self._templates(lane, heads))
            ]
            if forms[0] != forms[1] or len({x.shape[2] for x in arrays}) > 1:
                raise ValueError("the cached keys and values do not fit this model")
            at = [address(x) for x in arrays]
            at = at if lane.bits else [at[0], 0, 0, at[1], 0, 0]
            lane.place = weakref.ref(arrays[0]), (arrays[0].shape[2], *at)
        place: tuple[int, ...] = lane.place[1]
        return place

    def append(
        self, lanes: Sequence[Lane], widths: Sequence[int], keys: mx.array, values: mx.array
    ) -> None:
        k, v = adopt(keys), adopt(values)
        if k is None or v is None or lanes[0].bits not in _BITS or k.shape[:3] != v.shape[:3]:
            needs_values("this kind of lane")
            return super().append(lanes, widths, keys, values)
        if k.shape[0] * k.shape[2] != sum(widths):
            raise ValueError("the model's keys are not one for each token")
        (k, k_head, k_token), (v, v_head, v_token) = _tokens(k), _tokens(v)
        heads, k_at, v_at = k.shape[1], k.pointer, v.pointer
        dims = lanes[0].dims = k.shape[3], v.shape[3]
        command = kv_write.write.bound((*self._formats(lanes[0]), *dims))

        def plan(lanes: Sequence[Lane], widths: Sequence[int]) -> bytes:
            commands, done = b"", 0
            for lane, width in zip(lanes, widths, strict=True):
                lane.dims = dims
                place = self._place(lane, heads) if lane.arrays else (0,)
                if lane.stop + width - lane.start > place[0]:
                    self.reserve(lane, lane.arrays or self._templates(lane, heads), width)
                    place = self._place(lane, heads)
                commands += command(
                    -(-width // kv_write.TOKENS),
                    *(k_at + done * k_token, k_head, k_token),
                    *(v_at + done * v_token, v_head, v_token),
                    *place,
                    *(lane.stop - lane.start, heads, width),
                )
                lane.stop += width
                done += width
            return commands

        return launch_on(lanes, widths, plan)

    def fetch(self, lane: Lane, first: int) -> tuple[mx.array, mx.array]:
        needs_values("attention that the model does by itself")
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
        if q is None or lanes[0].bits not in _BITS or max(key_dim, dim) > attention.MAX_DIM:
            return super().attend(queries, lanes, widths, scale, window, sinks)
        q, head, token = _tokens(q)
        batch, heads, length, _ = q.shape
        if q.shape[3] != key_dim or batch * length != sum(widths):
            raise ValueError("the model's queries do not match its keys")
        sunk = None if sunk is None else dense(sunk)
        y = empty((batch, length, heads, dim))
        q_at, y_at, formats = q.pointer, y.pointer, self._formats(lanes[0])
        over = attention.planner(
            *formats, key_dim, dim, heads, scale, 0 if sunk is None else sunk.pointer
        )

        def plan(lanes: Sequence[Lane], widths: Sequence[int]) -> bytes:
            commands, done, key_heads = b"", 0, lanes[0].arrays[0].shape[1]
            for lane, width in zip(lanes, widths, strict=True):
                capacity, *addresses = self._place(lane, key_heads)
                commands += over(
                    (q_at + done * token, head, token),
                    (*addresses, capacity, 1, capacity, 1),
                    y_at + done * heads * dim * 4,
                    *(key_heads, width, lane.start, lane.stop, window or lane.window, True),
                )
                done += width
            return commands

        launch_on(lanes, widths, plan)
        result: mx.array = y.transpose(0, 2, 1, 3)
        return result
