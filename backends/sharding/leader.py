"""Rank 0's runner and states. The followers repeat each verb on their own heads.

State at rest is whole, and lives on rank 0: spans are gathered on their way to the caches and
divided on their way back. So no cache tier knows of ranks.
"""

import itertools
import weakref
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_driver.backends.base import Backend, Feed
from mlx_driver.backends.cache.prefix import Checkpoint, Prefix, Span
from mlx_driver.backends.cache.state import Savepoint, State
from mlx_driver.backends.memory import Memory
from mlx_driver.backends.ops import Ops
from mlx_driver.backends.runner import Runner
from mlx_driver.backends.sharding import messages, tensors
from mlx_driver.backends.sharding.part import PartRunner, identity
from mlx_driver.backends.sharding.team import Team
from mlx_driver.utils import log
from mlx_driver.utils.checkpoint import Checkpoint as ModelFiles
from mlx_driver.utils.model_files import load_error
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.sizes import format_size

_numbers = itertools.count()


def _heads(span: Span, rank: int, ranks: int) -> Span:
    return Span(span.start, span.stop, [mx.split(x, ranks, axis=1)[rank] for x in span.arrays])


def _cells(checkpoint: Checkpoint, rank: int) -> Checkpoint:
    lead = f"{rank}/"
    return {name.removeprefix(lead): x for name, x in checkpoint.items() if name.startswith(lead)}


class LeadState(State):
    def __init__(self, team: Team, ops: Ops, own: State) -> None:
        super().__init__(ops, own.lanes, own.cells)
        self.number = next(_numbers)
        self._team = team
        weakref.finalize(self, team.freed.append, self.number)

    def release(self, position: int) -> None:
        with self._team.together():
            self._team.tell(messages.Release(self.number, position))
            super().release(position)

    def savepoint(self) -> Savepoint:
        """Followers keep only the latest, which is the one that a step rewinds to."""
        with self._team.together():
            self._team.tell(messages.Save(self.number))
            return super().savepoint()

    def rewind(self, length: int, savepoint: Savepoint) -> None:
        with self._team.together():
            self._team.tell(messages.Rewind(self.number, length))
            super().rewind(length, savepoint)

    def become(self, other: State, shared: int) -> None:
        assert isinstance(other, LeadState)
        with self._team.together():
            self._team.tell(messages.Become(self.number, other.number, shared))
            super().become(other, shared)

    def checkpoint(self) -> Checkpoint:
        with self._team.together():
            self._team.tell(messages.GetCheckpoint(self.number))
            parts = [super().checkpoint()]
            for answer in self._team.gather(messages.Cells):
                parts.append(tensors.unpack(answer.checkpoint))
            mx.eval(parts)
        return {f"{rank}/{name}": x for rank, own in enumerate(parts) for name, x in own.items()}

    def spans(self, start: int) -> list[Span]:
        with self._team.together():
            self._team.tell(messages.GetSpans(self.number, start))
            spans = super().spans(start)
            for index, own in enumerate(spans):
                others = map(tensors.unpack_span, self._team.gather(messages.Piece))
                ranks = zip(own.arrays, *(span.arrays for span in others), strict=True)
                spans[index] = replace(own, arrays=[mx.concatenate(list(x), 1) for x in ranks])
                mx.eval(spans[index].arrays)
        return spans

    def restore(self, prefix: Prefix, shared: int, whole: bool = False) -> None:
        team, length = self._team, len(prefix.keys)
        # A lane that has dropped positions may have to start again from any of them.
        first = 0 if self.earliest else min(shared, length - 1)
        spans = [span for span in prefix.spans if span.stop > first and span.start < length]
        checkpoint = prefix.checkpoints[length] if self.cells else {}
        with team.together():
            for rank in range(1, team.size):
                for span in spans:
                    team.send(rank, tensors.pack_span(_heads(span, rank, team.size)))
                cells = tensors.pack(_cells(checkpoint, rank))
                team.send(rank, messages.Restore(self.number, length, shared, whole, cells))
            own = [_heads(span, 0, team.size) for span in spans]
            super().restore(
                Prefix(prefix.keys, own, {length: _cells(checkpoint, 0)}), shared, whole
            )


class LeadRunner(PartRunner):
    def __init__(self, team: Team, backend: Backend, ops: Ops, kv_bits: int | None) -> None:
        self._team: Team | None = None  # Each rank runs the probes by itself.
        super().__init__(backend, ops, kv_bits)
        self._team = team

    @property
    def layout(self) -> str:
        return f"{super().layout} over {self._team.size if self._team else 1} ranks"

    def new_state(self) -> State:
        own = super().new_state()
        return LeadState(self._team, self.ops, own) if self._team else own

    def forward(self, feeds: list[Feed]) -> list[Any]:
        if not self._team:
            return super().forward(feeds)
        rows = []
        for feed in feeds:
            assert isinstance(feed.state, LeadState) and isinstance(feed.tokens, list)
            rows.append(
                messages.Row(feed.state.number, feed.state.length, feed.tokens, feed.outputs)
            )
        with self._team.together():
            self._team.tell(messages.Forward(rows))
            return super().forward(feeds)


def lead(
    team: Team,
    backend: Backend,
    ops: Ops,
    checkpoint: ModelFiles,
    settings: Settings,
    memory: Memory,
) -> Runner:
    """Wait for the followers to load. `memory` is narrowed to what the smallest rank has free."""
    with team.together():
        own = identity(checkpoint, settings, ops)
        loaded = team.gather(messages.Loaded)
        for rank, answer in enumerate(loaded, 1):
            if answer.identity != own:
                cause = "other model files, library versions or hardware"
                raise load_error(f"{team.name(rank)} has {cause} than rank 0")
        memory.free = min(memory.free, *(answer.free for answer in loaded))
        team.tell(messages.Probe())
        runner = LeadRunner(team, backend, ops, settings.kv_bits)
        for rank, probed in enumerate(team.gather(messages.Probed), 1):
            if probed.layout != runner.shapes:
                raise load_error(
                    f"{team.name(rank)} does not hold the same form of state as rank 0"
                )
    sizes = [memory.weights, *(answer.weights for answer in loaded)]
    log.note(f"{team.size} ranks hold {', '.join(map(format_size, sizes))} of weights")
    return runner
