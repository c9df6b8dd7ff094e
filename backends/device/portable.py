"""KV blocks in MLX's own arrays, for any device.

Each part of a layer is one array [1, heads, slots, size], as in mlx-lm's cache. MLX writes it in
place only while nothing else refers to its memory, and otherwise copies all of it. So no view of
an array outlives a pass, and what is gathered outside a pass is evaluated before the next write.
"""

from collections.abc import Hashable
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.attention import Call, Gather, Slice, gathered, plan_calls
from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.layout import BLOCK, Indices, Layout
from mlx_driver.backends.device.storage import Access, Row, Storage, slots_of
from mlx_driver.backends.device.transfer import to_device, to_host

MOVED_AT_ONCE = 32 << 20  # Bytes. A larger copy goes layer by layer.


class Planner(Protocol):
    """Divides a pass's attention into calls."""

    @property
    def reads_slices(self) -> bool: ...

    def plan(self, rows: list[Row], padding: int, compiled: bool) -> list[Call]: ...


class PortablePlanner:
    reads_slices = True

    def __init__(self, fixed_shapes: bool) -> None:
        self.fixed_shapes = fixed_shapes

    def plan(self, rows: list[Row], padding: int, compiled: bool) -> list[Call]:
        return plan_calls(rows, range(len(rows)), self.fixed_shapes, compiled)


def _settle(arrays: Any) -> None:
    """Evaluate, and wait until the device has let go of the inputs."""
    mx.eval(arrays)
    mx.synchronize()


def _scattered(array: mx.array, slots: mx.array, x: mx.array) -> mx.array:
    return mx.put_along_axis(array, slots, x, axis=2) if x.size else array


def _slot_index(places: Indices, offset: int, count: int) -> mx.array:
    return mx.array(slots_of(places, offset, count).reshape(1, 1, -1, 1))


class PortableStorage(Storage):
    def __init__(self, layouts: list[Layout], planner: Planner) -> None:
        super().__init__(layouts)
        self.planner = planner
        self.arrays = [self._zeros(layout, 0) for layout in layouts]

    @property
    def wants_runs(self) -> bool:  # type: ignore[override]
        return self.planner.reads_slices

    @staticmethod
    def _zeros(layout: Layout, blocks: int) -> list[mx.array]:
        # On CUDA, MLX takes a slice of any array with a multiple of 256 slots for mlx-lm's cache,
        # and decodes as if it began at slot 0. One slot that is never used keeps it from that.
        slots = blocks * BLOCK + 1
        return [
            mx.zeros((1, layout.heads, slots, part.size), getattr(mx, part.dtype))
            for part in layout.parts
        ]

    def resize(self, capacity: int) -> None:
        kept = min(self.capacity, capacity) * BLOCK
        large = max(self.capacity, capacity) * self.block_bytes > MOVED_AT_ONCE
        for layer, layout in enumerate(self.layouts):
            grown = self._zeros(layout, capacity)
            for index in range(len(grown) if kept else 0):
                grown[index][:, :, :kept] = self.arrays[layer][index][:, :, :kept]
            self.arrays[layer] = grown
            if large:  # So that the old and the new size are held together for one layer only.
                _settle(grown)
                mx.clear_cache()
        self.capacity = capacity
        _settle(self.arrays)

    def copy(self, sources: Indices, targets: Indices) -> None:
        count = len(sources) * BLOCK
        read, written = mx.array(slots_of(sources, 0, count)), _slot_index(targets, 0, count)
        layers = len(self.arrays)
        step = max(MOVED_AT_ONCE * layers // (len(sources) * self.block_bytes), 1)
        for first in range(0, layers, step):
            own = slice(first, first + step)
            taken = [[mx.take(x, read, axis=2) for x in parts] for parts in self.arrays[own]]
            _settle(taken)
            self._put(own, written, taken)

    def read(self, places: Indices, offset: int, count: int) -> list[list[HostArray]]:
        slots = mx.array(slots_of(places, offset, count))
        taken = [[mx.take(x, slots, axis=2) for x in parts] for parts in self.arrays]
        _settle(taken)
        return [to_host(parts) for parts in taken]

    def write(self, places: Indices, offset: int, layers: list[list[HostArray]]) -> None:
        given = [
            [to_device(x, part.dtype) for x, part in zip(arrays, layout.parts, strict=True)]
            for arrays, layout in zip(layers, self.layouts, strict=True)
        ]
        mx.synchronize()
        self._put(slice(None), _slot_index(places, offset, given[0][0].shape[2]), given)

    def _put(self, layers: slice, slots: mx.array, given: list[list[mx.array]]) -> None:
        self.arrays[layers] = [
            [_scattered(array, slots, x) for array, x in zip(arrays, parts, strict=True)]
            for arrays, parts in zip(self.arrays[layers], given, strict=True)
        ]
        mx.eval(self.arrays[layers])

    def access(self, rows: list[Row], padding: int = 0, compiled: bool = False) -> Access:
        return _PortableAccess(self, rows, self.planner.plan(rows, padding, compiled), padding)


class _PortableAccess(Access):
    def __init__(
        self, storage: PortableStorage, rows: list[Row], calls: list[Call], padding: int
    ) -> None:
        super().__init__(rows)
        self._storage = storage
        self._calls = calls
        self._run: slice | None = None  # Where a lone row writes, if its keys are a slice.
        self._own: dict[str, mx.array] = {}  # The arrays that differ from pass to pass.
        self._traced = False
        if len(rows) == 1 and type(calls[0]) is Slice and not padding:
            first = rows[0].slot(rows[0].start)
            self._run = slice(first, first + rows[0].query_length)
            return
        slots: list[int] = []
        for row in rows:
            slots += (
                [row.slot(row.start)] if row.query_length == 1 else row.slots(row.start).tolist()
            )
        self._own["slots"] = mx.array(slots + slots[-1:] * padding, mx.int32).reshape(1, 1, -1, 1)
        self._route(len(slots), padding)
        if all(call.signature for call in calls):
            self.signature: Hashable = (
                storage.capacity,
                "results" in self._own,
                tuple(call.signature for call in calls),
            )

    def _route(self, tokens: int, padding: int) -> None:
        """Unless one call takes the tokens as they come, index each call's queries and results."""
        order = np.minimum(np.arange(tokens + padding, dtype=np.int32), tokens - 1)
        taken = np.concatenate([call.tokens.ravel() for call in self._calls])
        if len(self._calls) == 1 and np.array_equal(taken, order):
            return
        for index, call in enumerate(self._calls):
            self._own[f"queries {index}"] = mx.array(call.tokens)
        self._own["results"] = mx.array(np.unique(taken, return_index=True)[1][order], mx.int32)

    @property
    def inputs(self) -> Any:
        return self._own, [call.inputs for call in self._calls]

    @inputs.setter
    def inputs(self, traced: Any) -> None:
        self._own, self._traced = traced[0], True
        for call, own in zip(self._calls, traced[1], strict=True):
            call.inputs = own

    def write(self, layer: int, keys: mx.array, values: mx.array) -> None:
        arrays = self._storage.arrays[layer]
        parts = self._storage.layouts[layer].pack(keys, values)
        for index, x in enumerate(parts):
            if self._run:
                arrays[index][:, :, self._run] = x
                continue
            batch, heads, length, size = x.shape
            if batch > 1 and x.size:
                x = (
                    x.swapaxes(0, 2)
                    if length == 1
                    else x.swapaxes(0, 1).reshape(1, heads, -1, size)
                )
            arrays[index] = _scattered(arrays[index], self._own["slots"], x)

    def attend(
        self, layer: int, queries: mx.array, scale: float, window: int | None, sinks: Any
    ) -> mx.array:
        held = self._storage.layouts[layer], self._storage.arrays[layer], scale, window, sinks
        batch, heads, length, dim = queries.shape
        if "results" in self._own:
            tokens = queries.swapaxes(1, 2).reshape(-1, heads, dim)
            each = (
                call(tokens[self._own[f"queries {index}"]].swapaxes(1, 2), *held).swapaxes(1, 2)
                for index, call in enumerate(self._calls)
            )
            result = mx.concatenate([x.flatten(0, 1) for x in each])[self._own["results"]]
        elif (shape := self._calls[0].tokens.shape) == (batch, length):
            return self._calls[0](queries, *held)
        else:
            own = queries.swapaxes(1, 2).reshape(*shape, heads, dim).swapaxes(1, 2)
            result = self._calls[0](own, *held).swapaxes(1, 2)
        return result.reshape(batch, length, heads, -1).swapaxes(1, 2)

    def fetch(self, layer: int) -> tuple[mx.array, mx.array]:
        self._check_untraced()
        layout, arrays = self._storage.layouts[layer], self._storage.arrays[layer]
        if len(self.rows) == 1 and type(call := self._calls[0]) is Slice:
            return layout.unpack(call.parts(arrays, self.rows[0].first))
        if "fetched" not in self._own:
            self._own["fetched"] = mx.array(self.padded_slots)
        index = Gather.index(self._own["fetched"], arrays[0].shape[1], arrays[0].shape[2])
        return layout.unpack(gathered(arrays, index))

    def mask(self, window: int | None, as_array: bool) -> Any:
        self._check_untraced()
        return super().mask(window, as_array)

    def _check_untraced(self) -> None:
        if self._traced:
            raise ValueError("a compiled step would keep this pass's lengths for every other")
