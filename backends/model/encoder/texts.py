"""Where the texts of one job lie among its tokens. Nothing here needs MLX."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]


@dataclass(eq=False)
class Texts:
    """A job's texts follow one another, and a pass takes only whole ones."""

    deliver: Callable[[Vectors], None]  # Gets a row for each text, in order, a pass at a time.
    bounds: list[int] = field(default_factory=lambda: [0])  # Each one's start, then the end.
    firsts: list[int] = field(default_factory=list)  # How many of each one's tokens have type 0.
    unpooled: int = 0  # So many tokens at the start of each are left out of its vector.

    def add(self, length: int, first: int) -> None:
        self.bounds.append(self.bounds[-1] + length)
        self.firsts.append(first)

    def index(self, position: int) -> int:
        """Of the text that holds `position`."""
        return bisect_right(self.bounds, position) - 1

    def chunk_end(self, start: int, stop: int) -> int:
        """The end of the last text that fits, or of the first if none does."""
        return self.bounds[max(self.index(stop), self.index(start) + 1)]
