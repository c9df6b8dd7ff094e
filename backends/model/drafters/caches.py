"""The cache objects that a drafter sees, over KV blocks.

Unlike a model's pass, one call to a drafter writes each layer several times: once for each token
that it drafts. Each round of writes is a pass of its own to the pool.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.storage import Access, Row, first_seen
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.base import Feed, allocate
from mlx_driver.backends.model.cache_view import CacheView, Offset, Positions


class Written(Exception):
    """Ends a call whose only purpose was to write keys and values, once it has."""


class Rounds:
    """One call's use of some states."""

    def __init__(
        self, pool: StatePool, states: Sequence[State], handles: bool, only_writes: bool = False
    ) -> None:
        self.pool, self.handles, self.only_writes = pool, handles, only_writes
        self._states = states
        self._accesses: list[list[Access]] = []

    def caches(self) -> list["_Cache"]:
        lengths = [state.length for state in self._states]
        offset = lengths[0] if len(lengths) == 1 else mx.array(lengths, mx.int32)
        return [_Cache(self, layer, offset) for layer in range(len(self.pool.layers))]

    def accesses(self, number: int, length: int) -> list[Access]:
        """Of the round with this number, in which each state grows by `length`."""
        if number == len(self._accesses):
            feeds = [Feed(state, [0] * length, 0) for state in self._states]
            segments = allocate(feeds, alone=len(feeds) == 1 and not self.only_writes)
            self._accesses.append(
                [
                    group.storage.access([each.rows[index] for each in segments])
                    for index, group in enumerate(self.pool.groups)
                ]
            )
        return self._accesses[number]


class _Cache:
    def __init__(self, rounds: Rounds, layer: int, offset: Offset) -> None:
        self.offset = offset
        self._rounds, self._layer = rounds, rounds.pool.layers[layer]
        self._is_last = layer == len(rounds.pool.layers) - 1
        self._writes = 0

    def _access(self, length: int) -> Access:
        return self._rounds.accesses(self._writes, length)[self._layer.table]

    def _view(self, length: int) -> CacheView:
        rounds, layer = self._rounds, self._layer
        positions = Positions(self.offset, self.offset + length)
        window = rounds.pool.groups[layer.table].window
        return CacheView(self._access(length), layer.place, window, positions, rounds.handles)

    def make_mask(self, length: int, *arguments: Any, **options: Any) -> Any:
        return self._view(length).make_mask(length, *arguments, **options)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        if self._is_last and self._rounds.only_writes:
            self._access(keys.shape[2]).write(self._layer.place, keys, values)
            raise Written
        view = self._view(keys.shape[2])
        fetched = view.update_and_fetch(keys, values)
        self.offset, self._writes = view.offset, self._writes + 1
        return fetched


def last_position(state: State, layer: int) -> tuple[CacheView, CacheView]:
    """Handles on a layer of the target's state, for queries at its last position."""
    paged, stop = state.layers[layer], state.length
    table = state.tables[paged.table]
    window = table.pool.window
    # The window may have dropped its oldest position already, which the drafter's mask leaves out.
    first = max(first_seen(stop - 1, window), table.start)
    row = Row(table.pool.places(table.between(first, stop)), first, stop - 1, stop)
    positions = Positions(stop - 1, stop)
    view = CacheView(table.pool.storage.access([row]), paged.place, window, positions, True)
    seen = min(stop, window or stop)
    vars(view)["shape"] = 1, paged.layout.heads, seen, paged.layout.dims[0]
    return view, view
