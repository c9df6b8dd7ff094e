"""Where a prompt's images lie, and what that means for cache keys and forward passes."""

from bisect import bisect_right
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Inputs = dict[str, Any]  # What a processor makes of images, with numpy's arrays.


@dataclass(frozen=True, eq=False)
class Piece:
    """What the vision tower takes in one go: an image, or one of its tiles."""

    ids: list[int]
    digest: bytes  # Of the ids and the inputs, which is all that the embeddings depend on.
    grid: NDArray[Any] | None  # Of its patches, where rotary positions follow that.
    inputs: Callable[[], Inputs]


class Images:
    """Each piece has forward passes of its own, so that a step runs the tower at most once.

    A bidirectional piece is never split by a pass. A cached prefix may still end inside it: those
    positions saw the whole piece when they were computed, and the rest see them and each other.
    """

    def __init__(
        self, pieces: dict[int, Piece], bidirectional: bool, whole: Callable[[], Inputs]
    ) -> None:
        self.pieces = pieces  # By first position, ascending. Without any, the request runs alone.
        self.bidirectional = bidirectional
        self.whole = whole  # The inputs for all the images at once.
        self._starts = list(pieces)
        self._stops = [start + len(piece.ids) for start, piece in pieces.items()]

    def stamp(self, keys: NDArray[np.int64]) -> None:
        for start, piece in self.pieces.items():
            own = keys[start : start + len(piece.ids)]
            own[:] = np.resize(np.frombuffer(piece.digest, "<i8") | np.int64(-1 << 63), len(own))

    def piece_at(self, position: int) -> tuple[int, Piece] | None:
        """The piece that holds `position`, after its first position."""
        index = bisect_right(self._stops, position)
        if index == len(self._starts) or (start := self._starts[index]) > position:
            return None
        return start, self.pieces[start]

    def chunk_end(self, start: int, stop: int) -> int:
        index = bisect_right(self._stops, start)
        if index == len(self._starts):
            return stop
        if start < self._starts[index]:
            return min(stop, self._starts[index])
        return self._stops[index] if self.bidirectional else min(stop, self._stops[index])

    def runs_alone(self, start: int, tokens: Sized) -> bool:
        return self.piece_at(start) is not None
