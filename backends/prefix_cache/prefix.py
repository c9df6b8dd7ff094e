"""Computed state at rest: what the cache tiers hold and hand back.

A key is a token id, or inside an image a negative number derived from its pixels. State never
travels without the keys it was computed from. Arrays here are evaluated and never written to, so
any thread may read them.
"""

from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
# The state that cannot be cut to an earlier position (recurrent layers), at one position.
Checkpoint = dict[str, mx.array]


@dataclass(frozen=True)
class Span:
    """Attention state for positions [start, stop). Each array is [1, heads, stop - start, dim]."""

    start: int
    stop: int
    arrays: list[mx.array]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@dataclass(frozen=True)
class Prefix:
    """State for `keys`, which count from position 0.

    The spans are consecutive and reach at least len(keys); the first may start after 0. A model
    with recurrent layers can resume only at a checkpoint, and any other model anywhere.
    """

    keys: Keys
    spans: list[Span]
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        saved = (array for each in self.checkpoints.values() for array in each.values())
        return sum(span.nbytes for span in self.spans) + sum(array.nbytes for array in saved)

    def hand_over(self) -> None:
        """Call on MLX's thread, before another thread reads the arrays.

        The first look at an array's memory changes the array: it drops the event it waited for,
        and on CUDA it moves to host-visible memory and frees the buffer that a pass may be using.
        """
        groups = [span.arrays for span in self.spans]
        for arrays in (*groups, *(each.values() for each in self.checkpoints.values())):
            for array in arrays:
                memoryview(array).release()  # type: ignore[arg-type]


def common_length(a: Keys, b: Keys) -> int:
    """The length of the longest common prefix. All reuse is decided by this comparison."""
    size = min(len(a), len(b))
    differ = np.flatnonzero(a[:size] != b[:size])
    return int(differ[0]) if len(differ) else size
