"""Rank 0's runner and states. The followers repeat each verb on their own heads.

State at rest is whole, and lives on rank 0: spans are gathered on their way to the caches and
divided on their way back. So no cache tier knows of ranks.
"""

import itertools
import weakref
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.distributed import messages, tensors
from mlx_driver.backends.distributed.process_group import ProcessGroup
from mlx_driver.backends.distributed.shard import ShardRunner, identity
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.model.base import Backend, Feed
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Prefix, Span
from mlx_driver.utils import log
from mlx_driver.utils.hub.checkpoint import Checkpoint as ModelFiles
from mlx_driver.utils.hub.model_files import load_error
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.sizes import format_size

_numbers = itertools.count()


def _heads(span: Span, rank: int, ranks: int) -> Span:
    return Span(span.start, span.stop, [mx.split(x, ranks, axis=1)[rank] for x in span.arrays])


def _cells(checkpoint: Checkpoint, rank: int) -> Checkpoint:
    lead = f"{rank}/"
    return {name.removeprefix(lead): x for name, x in checkpoint.items() if name.startswith(lead)}


class LeadState(State):
    def __init__(self, group: ProcessGroup, ops: Ops, own: State) -> None:
        super().__init__(ops, own.lanes, own.cells)
        self.number = next(_numbers)
        self._group = group
        weakref.finalize(self, group.freed.append, self.number)

    def release(self, position: int) -> None:
        with self._group.together():
            self._group.tell(messages.Release(self.number, position))
            super().release(position)

    def savepoint(self) -> Savepoint:
        """Followers keep only the latest, which is the one that a step rewinds to."""
        with self._group.together():
            self._group.tell(messages.Save(self.number))
            return super().savepoint()

    def rewind(self, length: int, savepoint: Savepoint) -> None:
        with self._group.together():
            self._group.tell(messages.Rewind(self.number, length))
            super().rewind(length, savepoint)

    def become(self, other: State, shared: int) -> None:
        assert isinstance(other, LeadState)
        with self._group.together():
            self._group.tell(messages.Become(self.number, other.number, shared))
            super().become(other, shared)

    def checkpoint(self) -> Checkpoint:
        with self._group.together():
            self._group.tell(messages.GetCheckpoint(self.number))
            parts = [super().checkpoint()]
            for answer in self._group.gather(messages.Cells):
                parts.append(tensors.unpack(answer.checkpoint))
            mx.eval(parts)
        return {f"{rank}/{name}": x for rank, own in enumerate(parts) for name, x in own.items()}

    def spans(self, start: int) -> list[Span]:
        with self._group.together():
            self._group.tell(messages.GetSpans(self.number, start))
            spans = super().spans(start)
            for index, own in enumerate(spans):
                others = map(tensors.unpack_span, self._group.gather(messages.Piece))
                ranks = zip(own.arrays, *(span.arrays for span in others), strict=True)
                spans[index] = replace(own, arrays=[mx.concatenate(list(x), 1) for x in ranks])
                mx.eval(spans[index].arrays)
        return spans

    def restore(self, prefix: Prefix, shared: int, whole: bool = False) -> None:
        group, length = self._group, len(prefix.keys)
        # A lane that has dropped positions may have to start again from any of them.
        first = 0 if self.earliest else min(shared, length - 1)
        spans = [span for span in prefix.spans if span.stop > first and span.start < length]
        checkpoint = prefix.checkpoints[length] if self.cells else {}
        with group.together():
            for rank in range(1, group.size):
                for span in spans:
                    group.send(rank, tensors.pack_span(_heads(span, rank, group.size)))
                cells = tensors.pack(_cells(checkpoint, rank))
                group.send(rank, messages.Restore(self.number, length, shared, whole, cells))
            own = [_heads(span, 0, group.size) for span in spans]
            super().restore(
                Prefix(prefix.keys, own, {length: _cells(checkpoint, 0)}), shared, whole
            )


class LeadRunner(ShardRunner):
    def __init__(
        self, group: ProcessGroup, backend: Backend, ops: Ops, kv_bits: int | None
    ) -> None:
        self._group: ProcessGroup | None = None  # Each rank runs the probes by itself.
        super().__init__(backend, ops, kv_bits)
        self._group = group

    @property
    def layout(self) -> str:
        return f"{super().layout} over {self._group.size if self._group else 1} ranks"

    def new_state(self) -> State:
        own = super().new_state()
        return LeadState(self._group, self.ops, own) if self._group else own

    def forward(self, feeds: list[Feed]) -> list[Any]:
        if not self._group:
            return super().forward(feeds)
        rows = []
        for feed in feeds:
            assert isinstance(feed.state, LeadState) and isinstance(feed.tokens, list)
            rows.append(
                messages.Row(feed.state.number, feed.state.length, feed.tokens, feed.outputs)
            )
        with self._group.together():
            self._group.tell(messages.Forward(rows))
            return super().forward(feeds)


def lead(
    group: ProcessGroup,
    backend: Backend,
    ops: Ops,
    checkpoint: ModelFiles,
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
