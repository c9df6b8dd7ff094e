"""Where the KV blocks of some layers lie in a device's memory, and how a pass reaches them.

A storage knows blocks only by their place. Which blocks are whose is the pool's concern.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.layout import BLOCK, Indices, Layout


class Row(NamedTuple):
    """One sequence in one pass: it adds positions [start, stop), and attends from `first` on.

    `places` are those of its blocks, beginning with the block that holds `first`.
    """

    places: Indices
    first: int
    start: int
    stop: int

    @property
    def query_length(self) -> int:
        return self.stop - self.start

    @property
    def key_length(self) -> int:
        return self.stop - self.first

    def slot(self, position: int) -> int:
        return int(self.places[position // BLOCK - self.first // BLOCK]) * BLOCK + position % BLOCK

    def slots(self, start: int) -> Indices:
        return slots_of(self.places, start - self.first // BLOCK * BLOCK, self.stop - start)

    @property
    def is_run(self) -> bool:
        """Whether its blocks lie one after another, so that a slice holds its keys."""
        places = self.places
        return len(places) == 1 or bool((places[1:] - places[:-1] == 1).all())


def slots_of(places: Indices, offset: int, count: int) -> Indices:
    at = np.arange(offset, offset + count, dtype=np.int32)
    return places[at // BLOCK] * BLOCK + at % BLOCK


def first_seen(position: int, window: int | None) -> int:
    """The earliest position that `position` attends to."""
    return max(position - window + 1, 0) if window else 0


def causal_mask(queries: int, keys: int, window: int | None, as_array: bool = False) -> Any:
    """The mask for the last `queries` of `keys` consecutive positions, in MLX's forms."""
    window = window or keys
    if keys <= window and not as_array:
        return "causal" if queries > 1 else None
    return visible(mx.arange(keys - queries, keys)[:, None], mx.arange(keys), window)


def visible(queries: mx.array, keys: mx.array, window: int | None) -> mx.array:
    """Which of the positions `keys` each of the positions `queries` attends to."""
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


class Access(ABC):
    """One pass's use of a storage.

    Queries, keys and values are [batch, heads, length, dim]. Read batch first, their tokens are
    those of the rows in order, and then any padding, which repeats the last token.
    """

    # Equal for passes that differ only in `inputs`, so that one compiled step serves them all.
    signature: Hashable | None = None
    inputs: Any = ()

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    @abstractmethod
    def write(self, layer: int, keys: mx.array, values: mx.array) -> None: ...

    @abstractmethod
    def attend(
        self, layer: int, queries: mx.array, scale: float, window: int | None, sinks: Any
    ) -> mx.array:
        """Causal attention of each row's new positions, laid out as `queries`."""

    @abstractmethod
    def fetch(self, layer: int) -> tuple[mx.array, mx.array]:
        """For a model that attends by itself: a row each, padded on the right to one length."""

    def mask(self, window: int | None, as_array: bool) -> Any:
        """The mask that goes with `fetch`."""
        rows = self.rows
        count, keys = rows[0].query_length, max(row.key_length for row in rows)
        if len(rows) == 1:
            return causal_mask(count, keys, window, as_array and count > 1)
        starts = mx.array([row.start - row.first for row in rows]).reshape(-1, 1, 1, 1)
        return visible(starts + mx.arange(count)[:, None], mx.arange(keys), window)

    @cached_property
    def padded_slots(self) -> Indices:
        """Each row's slots. Padding repeats its last one: any other slot may hold a NaN."""
        slots = np.empty((len(self.rows), max(row.key_length for row in self.rows)), np.int32)
        for own, row in zip(slots, self.rows, strict=True):
            own[: row.key_length], own[row.key_length :] = row.slots(row.first), row.slot(row.start)
        return slots


class Storage(ABC):
    wants_runs = False  # Whether a lone sequence is read faster from consecutive places.

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts
        self.block_bytes = BLOCK * sum(layout.token_bytes for layout in layouts)
        self.capacity = 0
        self.arrays: list[list[mx.array]] = []  # By layer, where MLX holds the blocks.

    def discard(self) -> None:
        """Free the memory at once. The storage is not used again."""
        self.arrays, self.capacity = [], 0

    @abstractmethod
    def resize(self, capacity: int) -> None:
        """Places below both the old and the new capacity keep their content."""

    @abstractmethod
    def copy(self, sources: Indices, targets: Indices) -> None:
        """Copy whole blocks, as if all were read before any was written."""

    @abstractmethod
    def read(self, places: Indices, offset: int, count: int) -> list[list[HostArray]]:
        """A copy of each layer's parts, [1, heads, count, size], from `offset` in the blocks."""

    @abstractmethod
    def write(self, places: Indices, offset: int, layers: list[list[HostArray]]) -> None:
        """The reverse of `read`."""

    @abstractmethod
    def access(self, rows: list[Row], padding: int = 0, compiled: bool = False) -> Access:
        """With `compiled`, the access has a signature if it can."""
