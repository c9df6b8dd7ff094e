"""What a model has computed for one sequence, and the few things that can be done with it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.kv import recurrent as cells
from mlx_driver.backends.kv.lane import Lane
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Prefix, Span

SPAN = 256  # The most positions in one span, which bounds the cost of cutting one.


class Savepoint(NamedTuple):
    length: int
    checkpoint: Checkpoint


class State:
    """Lanes can be cut to any recent position. Cells can only go back to a checkpoint."""

    def __init__(self, ops: Ops, lanes: list[Lane], own_cells: list[Any]) -> None:
        self._ops = ops
        self.lanes = lanes
        self.cells = own_cells
        self.length = 0

    @property
    def nbytes(self) -> int:
        lanes = sum(array.nbytes for lane in self.lanes for array in lane.arrays)
        return lanes + sum(int(getattr(cell, "nbytes", 0)) for cell in self.cells)

    @property
    def layers(self) -> int:
        return len(self.lanes) + len(self.cells)

    @property
    def earliest(self) -> int:
        """The first position that every lane still holds."""
        return max((lane.start for lane in self.lanes), default=0)

    def release(self, position: int) -> None:
        """Let sliding windows drop what only positions before `position` attend to."""
        for lane in self.lanes:
            lane.kept = position

    def savepoint(self) -> Savepoint:
        return Savepoint(self.length, self._capture())

    def rewind(self, length: int, savepoint: Savepoint) -> None:
        """Go back to `length`, or with cells to the savepoint before it."""
        if length >= self.length:
            return
        if self.cells:
            length = savepoint.length
            cells.apply(self.cells, savepoint.checkpoint)
        self.length = length
        for lane in self.lanes:
            lane.stop = length

    def checkpoint(self) -> Checkpoint:
        checkpoint = self._capture()
        mx.eval(checkpoint)
        return checkpoint

    def spans(self, start: int) -> list[Span]:
        """Copies of the lanes from `start`, which is not before `earliest`, to the end."""
        spans = []
        for first in range(start, self.length, SPAN):
            stop = min(first + SPAN, self.length)
            arrays = [
                self._ops.copy(array, first - lane.start, stop - lane.start)
                for lane in self.lanes
                for array in lane.arrays
            ]
            spans.append(Span(first, stop, arrays))
        mx.eval([span.arrays for span in spans])
        return spans

    def restore(self, prefix: Prefix, shared: int, whole: bool = False) -> None:
        """Become `prefix`, whose first `shared` positions this state has already.

        Sliding windows take only what they can still see, unless asked for the `whole`.
        """
        self.length = len(prefix.keys)
        for index, lane in enumerate(self.lanes):
            count = len(prefix.spans[0].arrays) // len(self.lanes)
            own = slice(index * count, (index + 1) * count)
            pieces = (Span(span.start, span.stop, span.arrays[own]) for span in prefix.spans)
            self._fill(lane, shared, 0 if whole else lane.first_seen(self.length), pieces)
        if self.cells:
            cells.apply(self.cells, prefix.checkpoints[self.length])

    def become(self, other: "State", shared: int) -> None:
        """Become a copy of `other`, whose first `shared` positions this state has already."""
        self.length = other.length
        for lane, source in zip(self.lanes, other.lanes, strict=True):
            self._fill(lane, shared, source.start, [Span(source.start, source.stop, source.arrays)])
        if self.cells:
            cells.apply(self.cells, other._capture())

    def _fill(self, lane: Lane, shared: int, first: int, pieces: Iterable[Span]) -> None:
        """Make `lane` hold positions [first, length), writing only those it lacks."""
        if lane.start <= first <= shared:
            lane.stop = shared
        else:
            lane.start = lane.stop = first
        lane.kept = first
        for piece in pieces:
            stop = min(piece.stop, self.length)
            if stop > lane.stop:
                self._ops.reserve(lane, piece.arrays, self.length - lane.stop)
                self._ops.write(lane, piece.arrays, lane.stop - piece.start, stop - piece.start)

    def _capture(self) -> Checkpoint:
        return cells.capture(self.cells, self._ops.array) if self.cells else {}
