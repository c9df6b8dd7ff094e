"""Where a prompt's images lie, and what that means for cache keys and forward passes."""

from bisect import bisect_right
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.model.vision.families import Family

Inputs = dict[str, Any]  # What a processor makes of images, with numpy's arrays.


@dataclass(frozen=True, eq=False)
class Piece:
    """What the vision tower takes in one go: a tile, an image, or all of a prompt's images."""

    ids: list[int]
    digest: bytes  # Of the ids and the inputs, which is all that the embeddings depend on.
    grid: NDArray[Any] | None  # Of its patches, where rotary positions follow that.
    inputs: Callable[[], Inputs]
    offset: int = 0  # Where it begins, if its inputs have `input_ids` of a whole prompt.

    def stamp(self, keys: NDArray[np.int64]) -> None:
        keys[:] = np.resize(np.frombuffer(self.digest, "<i8") | np.int64(-1 << 63), len(keys))


class Images:
    """Each piece has forward passes of its own, so that a step runs the tower at most once.

    A bidirectional piece is never split by a pass. A cached prefix may still end inside it: those
    positions saw the whole piece when they were computed, and the rest see them and each other.
    """

    sealed = False

    def __init__(self, pieces: dict[int, Piece], family: Family) -> None:
        self.pieces = pieces  # By first position, ascending.
        self.bidirectional, self.needs_mask = family.bidirectional, family.needs_mask
        self._starts = list(pieces)
        self._stops = [start + len(piece.ids) for start, piece in pieces.items()]

    def stamp(self, keys: NDArray[np.int64]) -> None:
        for start, piece in self.pieces.items():
            piece.stamp(keys[start : start + len(piece.ids)])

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

    def resume_point(self, position: int) -> int:
        # Such a mask reaches past a sliding window, to keys that a resumed pass would not have.
        inside = self.piece_at(position) if self.needs_mask else None
        return inside[0] if inside else position

    def runs_alone(self, start: int, tokens: Sized) -> bool:
        return self.piece_at(start) is not None


class Unsplit:
    """A prompt that runs just as in mlx-vlm: `length` tokens in a pass, and then one at a time.

    As it is, this is for text on a model whose tokens also attend to later ones.
    """

    sealed = bidirectional = True

    def __init__(self, length: int) -> None:
        self._length = length

    def stamp(self, keys: NDArray[np.int64]) -> None:
        pass

    def chunk_end(self, start: int, stop: int) -> int:
        return start + 1 if start else self._length

    def resume_point(self, position: int) -> int:
        return 0

    def runs_alone(self, start: int, tokens: Sized) -> bool:
        return True


class Sealed(Unsplit):
    """Right for any architecture, whatever it does with an image and wherever it keeps it."""

    def __init__(self, piece: Piece) -> None:
        super().__init__(len(piece.ids))
        self.piece = piece

    def stamp(self, keys: NDArray[np.int64]) -> None:
        self.piece.stamp(keys[: len(self.piece.ids)])
