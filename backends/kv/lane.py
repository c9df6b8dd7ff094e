"""One attention layer's keys and values for one sequence."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx


@dataclass(slots=True, eq=False)
class Lane:
    """Slot i of each array holds position `start + i`, for positions below `stop`.

    `arrays` are keys then values, each [1, heads, capacity, dim]; with `bits`, each of the two is
    a (packed, scales, biases) triple. They are empty until the first write. A lane owns its arrays,
    so they may be written in place. With a `window`, a position attends to itself and the
    `window - 1` before it, and positions that nothing needs any more are dropped as it grows.
    """

    window: int | None = None
    bits: int | None = None
    arrays: list[mx.array] = field(default_factory=list)
    dims: tuple[int, int] = (0, 0)  # Of a key and of a value, before any packing.
    start: int = 0
    stop: int = 0
    kept: int = 0  # Positions from here on are never dropped: no cache has copied them yet.
    place: Any = None  # What a device has worked out about `arrays`, if anything.

    def first_seen(self, position: int, window: int | None = None) -> int:
        """The earliest position that `position` attends to."""
        window = window or self.window
        return max(position - window + 1, 0) if window else 0
