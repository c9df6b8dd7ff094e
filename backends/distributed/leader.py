"""Rank 0's runner and state. Rank 0 allocates every block, and the followers repeat each verb.

Each rank holds its own heads of every block. What goes to a file is gathered whole, and divided
again on its way back, so no tier of the cache knows of ranks.
"""

import itertools
import weakref
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.layout import Indices, Layout
from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.storage import Access, Row, Storage
from mlx_driver.backends.distributed import messages, tensors
from mlx_driver.backends.distributed.process_group import ProcessGroup
from mlx_driver.backends.distributed.shard import ShardRunner, identity
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.backends.kv.snapshot import Snapshot
from mlx_driver.backends.model.base import Backend, Segment
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils import log
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import load_error
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.sizes import format_size

_numbers = itertools.count()

Layers = list[list[HostArray]]


class LeadStorage(Storage):
    """Its layouts count the heads of all ranks, and its size is that of rank 0's share."""

    def __init__(
        self, group: ProcessGroup, number: int, layouts: list[Layout], own: Storage
    ) -> None:
        super().__init__(layouts)
        self._group, self._number, self._own = group, number, own
        self.block_bytes, self.wants_runs, self.arrays = own.block_bytes, own.wants_runs, own.arrays

    def resize(self, capacity: int) -> None:
        with self._group.together():
            self._group.tell(messages.Resize(self._number, capacity))
            self._own.resize(capacity)
        self.capacity = capacity

    def copy(self, sources: Indices, targets: Indices) -> None:
        with self._group.together():
            self._group.tell(messages.Copy(self._number, sources.tolist(), targets.tolist()))
            self._own.copy(sources, targets)

    def read(self, places: Indices, offset: int, count: int) -> Layers:
        with self._group.together():
            self._group.tell(messages.Read(self._number, places.tolist(), offset, count))
            ranks = [self._own.read(places, offset, count)]
            for answer in self._group.gather(messages.Layers):
                ranks.append([list(map(tensors.unpack, own)) for own in answer.layers])
        return [
            [
                HostArray(parts[0].dtype, np.concatenate([x.data for x in parts], axis=1))
                for parts in zip(*layer, strict=True)
            ]
            for layer in zip(*ranks, strict=True)
        ]

    def write(self, places: Indices, offset: int, layers: Layers) -> None:
        group = self._group

        def heads(rank: int) -> Layers:
            return [
                [HostArray(x.dtype, np.split(x.data, group.size, axis=1)[rank]) for x in own]
                for own in layers
            ]

        with group.together():
            for rank in range(1, group.size):
                packed = [list(map(tensors.pack, own)) for own in heads(rank)]
                group.send(rank, messages.Write(self._number, places.tolist(), offset, packed))
            self._own.write(places, offset, heads(0))

    def access(self, rows: list[Row], padding: int = 0, compiled: bool = False) -> Access:
        return self._own.access(rows, padding, compiled)


def _of_rank(saved: Snapshot, rank: int) -> Snapshot:
    lead = f"{rank}/"
    return {name.removeprefix(lead): x for name, x in saved.items() if name.startswith(lead)}


class LeadRecurrent(RecurrentState):
    def __init__(self, group: ProcessGroup, own: RecurrentState) -> None:
        vars(self).update(vars(own))
        self.number = next(_numbers)
        self._group = group
        weakref.finalize(self, group.freed.append, self.number)

    def leave_batch(self) -> None:
        with self._group.together():
            self._group.tell(messages.LeaveBatch(self.number))
            super().leave_batch()

    def fork(self) -> RecurrentState:
        with self._group.together():
            twin = LeadRecurrent(self._group, super().fork())
            self._group.tell(messages.Fork(self.number, twin.number))
        return twin

    def snapshot(self) -> Snapshot:
        with self._group.together():
            self._group.tell(messages.GetSnapshot(self.number))
            parts = [super().snapshot()]
            parts += [
                tensors.unpack_snapshot(x.snapshot) for x in self._group.gather(messages.Saved)
            ]
            mx.eval(parts)
        return {f"{rank}/{name}": x for rank, own in enumerate(parts) for name, x in own.items()}

    def restore(self, saved: Snapshot) -> None:
        ranks = [_of_rank(saved, rank) for rank in range(self._group.size)]
        if not all(ranks) or sum(map(len, ranks)) != len(saved):
            raise ValueError("its recurrent state is for another number of ranks")
        with self._group.together():
            for rank, own in enumerate(ranks[1:], 1):
                self._group.send(rank, messages.Restore(self.number, tensors.pack_snapshot(own)))
            super().restore(ranks[0])


class LeadRunner(ShardRunner):
    def __init__(
        self, group: ProcessGroup, backend: Backend, ops: Ops, kv_bits: int | None
    ) -> None:
        super().__init__(backend, ops, kv_bits)  # Each rank runs the probes by itself.
        self._group = group
        own = self.pool
        storages = itertools.cycle(enumerate(each.storage for each in own.groups))
        new_recurrent = own.new_recurrent

        def new_storage(layouts: list[Layout]) -> Storage:
            number, storage = next(storages)
            return LeadStorage(group, number, layouts, storage)

        whole = [
            (x.layout._replace(heads=x.layout.heads * group.size), own.groups[x.table].window)
            for x in own.layers
        ]
        mirrored = new_recurrent and (lambda: LeadRecurrent(group, new_recurrent()))
        self.pool = StatePool(whole, new_storage, mirrored)

    @property
    def layout(self) -> str:
        return f"{super().layout} over {self._group.size} ranks"

    def run(self, segments: list[Segment], draws: mx.array | None = None) -> Any:
        told = [
            messages.Segment(
                each.tokens,
                each.start,
                each.outputs,
                [(row.places.tolist(), row.first) for row in each.rows],
                each.recurrent.number if isinstance(each.recurrent, LeadRecurrent) else None,
            )
            for each in segments
        ]
        with self._group.together():
            self._group.tell(messages.Forward(told))
            return super().run(segments)


def lead(
    group: ProcessGroup,
    backend: Backend,
    ops: Ops,
    checkpoint: Checkpoint,
    settings: Settings,
    memory: Memory,
) -> Runner:
    """Wait for the followers to load. `memory` is narrowed to what the smallest rank has free."""
    with group.together():
        own = identity(checkpoint, settings, ops)
        loaded = group.gather(messages.Loaded)
        for rank, answer in enumerate(loaded, 1):
            if answer.identity != own:
                cause = "other model files, library versions or hardware"
                raise load_error(f"{group.name(rank)} has {cause} than rank 0")
        memory.free = min(memory.free, *(answer.free for answer in loaded))
        group.tell(messages.Probe())
        runner = LeadRunner(group, backend, ops, settings.kv_bits)
        for rank, probed in enumerate(group.gather(messages.Probed), 1):
            if probed.layout != runner.shapes:
                raise load_error(
                    f"{group.name(rank)} does not hold the same form of state as rank 0"
                )
    sizes = [memory.weights, *(answer.weights for answer in loaded)]
    log.note(f"{group.size} ranks hold {', '.join(map(format_size, sizes))} of weights")
    return runner
