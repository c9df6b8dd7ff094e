"""KV blocks in mapped memory, which the CPU kernels read and write in place.

A block holds its positions of every layer, one part after another, each [heads, BLOCK, size].
So the pool is one mapping that grows without being copied, and its pages can be huge ones.
"""

import contextlib
import mmap
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu.attending import Schedule, Span, Tasks
from mlx_driver.backends.device.cpu.functions import by_token
from mlx_driver.backends.device.cpu.kernels import attention, kv_write, pool
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.recording import active, launch_on, needs_values
from mlx_driver.backends.device.cpu.tensor import address, adopt, dense, empty
from mlx_driver.backends.device.host import ITEM_SIZES, HostArray
from mlx_driver.backends.device.layout import BLOCK, Indices, Layout, group_size
from mlx_driver.backends.device.storage import Access, Row, Storage
from mlx_driver.backends.device.transfer import to_device, to_host

KEPT_COMMANDS = 8  # For each layer. A step's tables mostly lie where a recent step's did.


def _pieces(places: Indices, offset: int, count: int) -> Iterator[tuple[Indices, slice, slice]]:
    """Blocks that are used alike, their slots, and which of the positions those hold."""
    done = 0
    while done < count:
        block, start = divmod(offset + done, BLOCK)
        blocks = 1 if start else max((count - done) // BLOCK, 1)
        each = min(BLOCK - start, count - done)
        yield (
            places[block : block + blocks],
            slice(start, start + each),
            slice(done, done + blocks * each),
        )
        done += blocks * each


class CpuStorage(Storage):
    def __init__(self, layouts: list[Layout], rounded: bool) -> None:
        """With `rounded`, attention multiplies in bfloat16."""
        super().__init__(layouts)
        self.rounded = rounded
        self._memory: mmap.mmap | None = None
        self.address = 0
        sizes = [
            [layout.heads * BLOCK * part.size * ITEM_SIZES[part.dtype] for part in layout.parts]
            for layout in layouts
        ]
        starts = accumulate(map(sum, sizes), initial=0)
        # Of each layer's parts, within a block.
        self.offsets = [
            list(accumulate(own[:-1], initial=at)) for own, at in zip(sizes, starts, strict=False)
        ]

    def resize(self, capacity: int) -> None:
        size = max(capacity * self.block_bytes, 1)
        if self._memory is None:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        else:
            self._memory.resize(size)
        self.address, self.capacity = address(self._memory), capacity

    def discard(self) -> None:
        super().discard()
        self._memory = None

    def views(self, layer: int) -> list[NDArray[Any]]:
        """Each part as [blocks, heads, BLOCK, size]. The storage cannot be resized under them."""
        layout, views = self.layouts[layer], []
        for part, offset in zip(layout.parts, self.offsets[layer], strict=True):
            item = ITEM_SIZES[part.dtype]
            shape = self.capacity, layout.heads, BLOCK, part.size
            strides = self.block_bytes, BLOCK * part.size * item, part.size * item, item
            views.append(np.ndarray(shape, f"u{item}", self._memory, offset, strides))
        return views

    def copy(self, sources: Indices, targets: Indices) -> None:
        blocks: NDArray[np.uint8]
        blocks = np.ndarray((self.capacity, self.block_bytes), np.uint8, self._memory)
        if set(sources.tolist()).isdisjoint(targets.tolist()):
            for source, target in zip(sources, targets, strict=True):
                blocks[target] = blocks[source]
        else:
            blocks[targets] = blocks[sources]

    def read(self, places: Indices, offset: int, count: int) -> list[list[HostArray]]:
        pieces, layers = list(_pieces(places, offset, count)), []
        for layer, layout in enumerate(self.layouts):
            parts = []
            for view, part in zip(self.views(layer), layout.parts, strict=True):
                data = np.empty((layout.heads, count, part.size), view.dtype)
                for blocks, slots, own in pieces:
                    taken = view[blocks, :, slots].swapaxes(0, 1)
                    data[:, own].reshape(taken.shape, copy=False)[...] = taken
                parts.append(HostArray(part.dtype, data[None]))
            layers.append(parts)
        return layers

    def write(self, places: Indices, offset: int, layers: list[list[HostArray]]) -> None:
        pieces = list(_pieces(places, offset, layers[0][0].data.shape[2]))
        for layer, (layout, arrays) in enumerate(zip(self.layouts, layers, strict=True)):
            for view, part, array in zip(self.views(layer), layout.parts, arrays, strict=True):
                if array.dtype != part.dtype:
                    (array,) = to_host([to_device(array, part.dtype)])
                for blocks, slots, own in pieces:
                    shape = layout.heads, len(blocks), slots.stop - slots.start, part.size
                    view[blocks, :, slots] = array.data[0, :, own].reshape(shape).swapaxes(0, 1)

    def access(self, rows: list[Row], padding: int = 0, compiled: bool = False) -> Access:
        return CpuAccess(self, rows)


def _formats(layout: Layout) -> list[Format]:
    """Of the keys and of the values."""
    if not layout.bits:
        return [Format(layout.dtype, ITEM_SIZES[layout.dtype] * 8)] * 2
    return [Format(layout.dtype, layout.bits, group_size(dim)) for dim in layout.dims]


class CpuAccess(Access):
    def __init__(self, storage: CpuStorage, rows: list[Row]) -> None:
        super().__init__(rows)
        self.storage = storage
        self._schedules: dict[tuple[int, int, int, int | None], Schedule] = {}

    @cached_property
    def spans(self) -> list[Span]:
        """A row's table has the address of each of its blocks."""
        storage, spans, entry = self.storage, [], 0
        places = np.concatenate([row.places for row in self.rows], dtype=np.int64)
        self._tables = storage.address + places * storage.block_bytes
        at = address(self._tables)
        for row in self.rows:
            table = at + 8 * (entry - row.first // BLOCK)
            spans.append(Span(table, table, row.query_length, row.first, row.stop, row.places))
            entry += len(row.places)
        return spans

    def schedule(self, shape: tuple[int, int, int, int | None]) -> Schedule:
        """Layers with the same heads and window share one."""
        if shape not in self._schedules:
            self._schedules[shape] = Schedule(self.spans, *shape)
        return self._schedules[shape]

    @cached_property
    def target(self) -> tuple[int, int, int, int]:
        """The count of new tokens, the addresses of their slots and the pool, and its stride."""
        parts = [
            [row.slot(row.start)] if row.query_length == 1 else row.slots(row.start)
            for row in self.rows
        ]
        self._slots = slots = np.concatenate(parts, dtype=np.int64)
        return len(slots), address(slots), self.storage.address, self.storage.block_bytes

    def _stored(self, layer: int) -> list[int]:
        """Where keys, their scales and biases, and values' lie within a block."""
        at = self.storage.offsets[layer]
        return at if len(at) > 2 else [at[0], 0, 0, at[1], 0, 0]

    def _operand(self, x: mx.array, dim: int) -> tuple[Any, int, int, int]:
        """An owner of the values, their address, and the bytes between heads and between tokens."""
        if x.shape[3] != dim or not (
            active.recording
            or x.shape[0] * x.shape[2] == sum(row.query_length for row in self.rows)
        ):
            raise ValueError("the model's queries, keys and values are not one for each token")
        if not dim:
            return None, 0, 0, 0
        held = adopt(x)
        assert held is not None
        held, head, token = by_token(held)
        return held, held.pointer, head, token

    def write(self, layer: int, keys: mx.array, values: mx.array) -> None:
        layout, stored = self.storage.layouts[layer], self._stored(layer)
        if not layout.heads == keys.shape[1] == values.shape[1]:
            raise ValueError("the model's keys and values have changed their heads")
        _k, k_at, k_head, k_token = self._operand(keys, layout.dims[0])
        _v, v_at, v_head, v_token = self._operand(values, layout.dims[1])
        variant, cost = (*_formats(layout), *layout.dims), layout.heads * sum(layout.dims)
        sources = k_at, k_head, k_token, v_at, v_head, v_token

        @lru_cache(KEPT_COMMANDS)
        def commands(tokens: int, *target: int) -> bytes:
            places = *target, *stored, layout.heads
            return pool.by_rows(kv_write.write, variant, cost, *sources, *places)(tokens)

        launch_on(self, lambda access: commands(*access.target))

    def attend(
        self, layer: int, queries: mx.array, scale: float, window: int | None, sinks: Any
    ) -> mx.array:
        layout, stored = self.storage.layouts[layer], self._stored(layer)
        (key_dim, dim), (batch, heads, length, _) = layout.dims, queries.shape
        if max(key_dim, dim) > attention.MAX_DIM:
            mask = self.mask(window, False)
            return mx.fast.scaled_dot_product_attention(
                queries, *self.fetch(layer), scale=scale, mask=mask, sinks=sinks
            )
        _q, q_at, head, token = self._operand(queries, key_dim)
        sunk = None if (held := adopt(sinks)) is None else dense(held)
        y = empty((batch, length, heads, dim))
        y_at, sunk_at = y.pointer, 0 if sunk is None else sunk.pointer
        keys, values = _formats(layout)
        rounded = self.storage.rounded and key_dim % 2 == 0
        form = attention.Heads(keys, values, key_dim, dim, True, rounded)
        places = *stored[:3], BLOCK, 1, *stored[3:], BLOCK, 1

        shape = layout.heads, heads, dim, window

        @lru_cache(KEPT_COMMANDS)
        def commands(tasks: Tasks) -> bytes:
            return tasks.commands(form, (q_at, head, token), places, y_at, sunk_at, scale)

        launch_on(self, lambda access: commands(access.schedule(shape).tasks))
        result: mx.array = y.transpose(0, 2, 1, 3)
        return result

    def fetch(self, layer: int) -> tuple[mx.array, mx.array]:
        needs_values("attention that the model does by itself")
        layout, (blocks, slots) = self.storage.layouts[layer], np.divmod(self.padded_slots, BLOCK)
        parts = [
            to_device(HostArray(part.dtype, view[blocks, :, slots])).swapaxes(1, 2)
            for view, part in zip(self.storage.views(layer), layout.parts, strict=True)
        ]
        keys, values = layout.unpack(parts)
        return keys.astype(mx.float32), values.astype(mx.float32)
