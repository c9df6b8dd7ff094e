"""Decides which passes the GPU's attention kernel gets, by running this model both ways."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.attention import Call, Gather, token_ranges
from mlx_driver.backends.device.gpu import attention, trials
from mlx_driver.backends.device.gpu.ops import GpuOps
from mlx_driver.backends.device.layout import BLOCK, blocks_for
from mlx_driver.backends.device.portable import PortableStorage
from mlx_driver.backends.device.storage import Row
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.compiled import CompiledSteps
from mlx_driver.backends.model.forward import Forward, Mode
from mlx_driver.backends.model.probe import Probe, run

SHORT, LONG = 300, 8000  # The lengths that are tried, as far as memory allows.
BATCH = 8
STEPS = 4  # In one timing.
_TOKEN = 11


class _Compared(Call):
    """The kernel, checked at every layer against MLX's attention on the same queries."""

    reads_slices = False

    def __init__(self, ops: GpuOps) -> None:
        self.agrees = True
        self._dialect = ops.dialect

    def plan(self, rows: list[Row], padding: int, compiled: bool) -> list[Call]:
        self._kernel = attention.Paged(self._dialect, rows, token_ranges(rows), padding)
        self.tokens = self._kernel.tokens
        each = [
            row._replace(start=at, stop=at + 1) for row in rows for at in range(row.start, row.stop)
        ]
        each += each[-1:] * padding
        self._stock = [Gather([row], [range(1)], (1, 1, len(row.places) * BLOCK)) for row in each]
        return [self]

    def __call__(self, queries: mx.array, *held: Any) -> mx.array:
        result = self._kernel(queries, *held)
        for at, stock in enumerate(self._stock):
            self.agrees &= trials.agree(result[at : at + 1], stock(queries[at : at + 1], *held))
        return result


class KernelTrial:
    def __init__(self, probe: Probe, mode: Mode, ops: GpuOps, room: int, recurrent: int) -> None:
        """`room` is the bytes that its keys and values may take, and again its recurrent state."""
        self._probe, self._mode, self._ops = probe, mode, ops
        self._forward: Forward = probe.build(mode)
        self._pool = self._forward.new_pool()
        self._long = max(min(LONG, room // max(self._pool.token_bytes, 1)), 2 * BLOCK)
        self._batch = max(min(BATCH, room // max(recurrent, 1)), 2)

    def decide(self, model: object) -> None:
        """`model` is all that tells this model's speed from another's."""
        ops, layouts = self._ops, [layer.layout for layer in self._pool.layers]
        if not (self._mode.handles and layouts and all(map(attention.supports, layouts))):
            return
        passes, form = ops.verdicts.passes, (attention.SOURCE, self._mode, model)
        if passes("attention kernel", form, self._mismatch):
            alone = passes("attention kernel for one sequence", form, partial(self._lag, 1))
            batched = passes("attention kernel for batches", form, partial(self._lag, self._batch))
            ops.paged.alone, ops.paged.batched = alone, batched
        self._pool.reset()
        mx.clear_cache()

    def _states(self, lengths: list[int]) -> list[State]:
        """States of random keys and values, which branch from the longest. It is the first."""
        self._pool.reset()
        for group in self._pool.groups:
            group.resize(blocks_for(lengths[0]) + 4 * len(lengths) + 4)
            for layer, layout in enumerate(group.storage.layouts):
                shapes = ((*group.storage.arrays[layer][0].shape[:3], n) for n in layout.dims)
                dtype = getattr(mx, layout.dtype)
                made = [
                    mx.random.normal(x, dtype, key=mx.random.key(n)) for n, x in enumerate(shapes)
                ]
                group.storage.arrays[layer] = layout.pack(*made)
                mx.eval(group.storage.arrays[layer])
        run(self._forward, [Feed(longest := self._pool.new_state(), [_TOKEN], 0)])
        longest.extend(lengths[0] - 1)
        states = [longest, *(longest.attention_until(length) for length in lengths[1:])]
        for state in states[1:]:
            state.recurrent = longest.recurrent and longest.recurrent.fork()
        return states

    def _mismatch(self) -> str | None:
        compared, short = _Compared(self._ops), min(SHORT, self._long)
        for lengths in ([self._long // 4, short // 2 + 1, BLOCK - 1], [short], [self._long]):
            states = self._states(
                sorted(lengths, reverse=True) if self._probe.batches() else lengths[:1]
            )
            for group in self._pool.groups:
                assert isinstance(group.storage, PortableStorage)
                group.storage.planner = compared
            mx.eval(run(self._forward, [Feed(state, [_TOKEN] * 2, 2) for state in states]))
        return None if compared.agrees else "it does not match MLX's attention"

    def _lag(self, batch: int) -> str | None:
        if batch > 1 and not self._probe.batches():
            return "the model does not batch"
        for length in {min(SHORT, self._long), self._long // min(batch, 4)}:
            kernel, portable = (self._seconds(batch, length, native) for native in (True, False))
            if kernel > portable:
                ratio = f"{kernel / portable:.2f} times as long"
                return f"a step after {length} tokens takes {ratio} as on the portable path"
        return None

    def _seconds(self, batch: int, length: int, native: bool) -> float:
        forward = self._probe.build(self._mode)
        forward.compiled = CompiledSteps(seen_before=0) if self._probe.compiles() else None
        feeds = [Feed(state, [_TOKEN], 1) for state in self._states([length] * batch)]
        with self._planning(native):
            return trials.seconds(lambda: [run(forward, feeds) for _ in range(STEPS)])

    @contextmanager
    def _planning(self, native: bool) -> Iterator[None]:
        planner = self._ops.paged
        planner.alone = planner.batched = native
        try:
            yield
        finally:
            planner.alone = planner.batched = False
