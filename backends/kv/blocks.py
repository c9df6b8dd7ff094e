"""Reference-counted KV blocks, and the tables through which sequences and the cache hold them.

A block has an id for as long as it lives, and a place in the storage that may change. Positions
that a second table can see are frozen. Past them, one table may go on writing in place, and any
other must first copy the block.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.layout import BLOCK, Indices, blocks_for
from mlx_driver.backends.device.storage import Row, Storage, first_seen

FREE = -1
CLEARED_AHEAD = 8  # Places kept free after a run, so that it need not be moved again at once.
_NONE = np.empty(0, np.int32)
_serials = itertools.count(1)


class Holder(IntEnum):
    RUNNING = 0
    CACHE = 1


class BlockPool:
    """The blocks of the layers that share one window, or that have none."""

    def __init__(self, storage: Storage, window: int | None) -> None:
        self.storage = storage
        self.window = window
        # Tables may be dropped on any thread, so they only leave a note here.
        self.dropped: deque[tuple[Indices, Holder, int]] = deque()
        self._live = self._running = 0
        self._free_ids: list[int] = []
        self._ids = _NONE  # By place.
        self._places, self._frozen = _NONE, _NONE  # These four are by id.
        self._writers = np.empty(0, np.int64)
        self._references = np.empty((len(Holder), 0), np.int32)
        self._copies: list[tuple[BlockTable, int]] = []

    @property
    def live(self) -> int:
        self._collect()
        return self._live

    @property
    def running(self) -> int:
        """How many blocks something other than the cache holds."""
        self._collect()
        return self._running

    def places(self, ids: Indices) -> Indices:
        self.flush()
        return self._places[ids]

    def in_use(self, ids: Indices) -> int:
        """How many of `ids` there are up to the last that a running sequence holds."""
        self._collect()
        used = np.flatnonzero(self._references[Holder.RUNNING, ids])
        return int(used[-1]) + 1 if len(used) else 0

    def hold(self, ids: Indices, holder: Holder) -> None:
        counts = self._references[holder]
        if holder is Holder.RUNNING:
            self._running += len(ids) - int(np.count_nonzero(counts[ids]))
        counts[ids] += 1

    def freeze(self, ids: Indices, stop: int) -> None:
        """Others will read these blocks, the last of them up to position `stop`."""
        if len(ids):
            self._frozen[ids[:-1]] = BLOCK
            self._frozen[ids[-1]] = max(self._frozen[ids[-1]], (stop - 1) % BLOCK + 1)

    def claim(self, block: int, offset: int, serial: int) -> bool:
        """Whether the table `serial` may write from `offset` on. If so, no other table may."""
        if self._writers[block] == serial and offset >= self._frozen[block]:
            return True
        self._collect()
        if self._references[:, block].sum() == 1:
            self._frozen[block] = 0
        elif self._writers[block] or offset < self._frozen[block]:
            return False
        self._writers[block] = serial
        return True

    def allocate(self, count: int, after: int | None, serial: int) -> Indices:
        """New blocks for the table `serial`, if possible in the places that follow `after`."""
        if self.live + count > self.storage.capacity:
            self.resize(2 * (self._live + count))
        free = np.flatnonzero(self._ids == FREE)
        first = 0
        if after is not None and self.storage.wants_runs:
            first = min(int(free.searchsorted(self._places[after])), len(free) - count)
        places = free[first : first + count]
        ids = np.array([self._free_ids.pop() for _ in range(count)], np.int32)
        self._ids[places], self._places[ids] = ids, places
        self._frozen[ids], self._writers[ids] = 0, serial
        self._live += count
        self.hold(ids, Holder.RUNNING)
        return ids

    def copy_later(self, source: "BlockTable", target: int) -> None:
        """Copies wait for `flush`, so that a step makes all of its own at once."""
        self._copies.append((source, target))

    def flush(self) -> None:
        if self._copies:
            copies, self._copies = self._copies, []
            sources = [table.ids[0] for table, _ in copies]
            self.storage.copy(self._places[sources], self._places[[to for _, to in copies]])

    def resize(self, capacity: int) -> None:
        """Blocks that lie past a smaller capacity move down first."""
        self.flush()
        self._collect()
        if len(stranded := self._ids[capacity:][self._ids[capacity:] != FREE]):
            self._move(stranded, np.flatnonzero(self._ids == FREE)[: len(stranded)])
        self.storage.resize(capacity)
        more = max(capacity - len(self._ids), 0)
        self._ids = np.pad(self._ids[:capacity], (0, more), constant_values=FREE)
        if (more := capacity - len(self._places)) > 0:
            self._free_ids += range(capacity - 1, len(self._places) - 1, -1)
            self._places, self._frozen = (
                np.pad(self._places, (0, more)),
                np.pad(self._frozen, (0, more)),
            )
            self._writers = np.pad(self._writers, (0, more))
            self._references = np.pad(self._references, ((0, 0), (0, more)))

    def straighten(self, ids: Indices) -> None:
        """Put the blocks in consecutive places. That costs about what gathering them once does."""
        self.flush()
        self._collect()
        capacity = self.storage.capacity
        span = len(ids) + min(CLEARED_AHEAD, capacity - self._live)
        first = int(self._places[ids[0]])
        first = first if first + len(ids) <= capacity else 0
        region = np.arange(first, min(first + span, capacity))
        others = np.setdiff1d(self._ids[region], [FREE, *ids])
        open_places = np.union1d(np.flatnonzero(self._ids == FREE), self._places[ids])
        # From the far end, which leaves the room after the run free for longest.
        outside = np.setdiff1d(open_places, region)[::-1][: len(others)]
        self._move(np.concatenate([ids, others]), np.concatenate([region[: len(ids)], outside]))

    def _move(self, ids: Indices, places: NDArray[np.integer]) -> None:
        moving = self._places[ids] != places
        ids, places = ids[moving], places[moving]
        if len(ids):
            self.storage.copy(self._places[ids], places.astype(np.int32))
            self._ids[self._places[ids]] = FREE
            self._ids[places], self._places[ids] = ids, places

    def _collect(self) -> None:
        while self.dropped:
            ids, holder, serial = self.dropped.popleft()
            counts = self._references[holder]
            counts[ids] -= 1
            self._writers[ids[self._writers[ids] == serial]] = 0
            unheld = ids[counts[ids] == 0]
            self._running -= len(unheld) * (holder is Holder.RUNNING)
            dead = unheld[self._references[1 - holder, unheld] == 0]
            if self._copies:
                self._copies = [copy for copy in self._copies if copy[1] not in dead]
            self._ids[self._places[dead]] = FREE
            self._free_ids += dead.tolist()
            self._live -= len(dead)


class BlockTable:
    """Consecutive blocks of one sequence, from its block number `first`. Dropping it frees them."""

    __slots__ = ("_holder", "_serial", "first", "ids", "pool")

    def __init__(
        self, pool: BlockPool, first: int = 0, ids: Indices = _NONE, holder: Holder = Holder.RUNNING
    ) -> None:
        self.pool, self.first, self.ids = pool, first, ids
        self._holder, self._serial = holder, next(_serials)
        pool.hold(ids, holder)

    def __del__(self) -> None:
        self._let_go(self.ids)

    def _let_go(self, ids: Indices) -> None:
        if len(ids):
            self.pool.dropped.append((ids, self._holder, self._serial))

    @classmethod
    def joined(
        cls, pieces: Sequence["BlockTable"], start: int, stop: int, holder: Holder = Holder.RUNNING
    ) -> "BlockTable":
        """Positions [start, stop) from frozen pieces in order. Where two meet, the later counts."""
        first, last = start // BLOCK, blocks_for(stop)
        ids = np.empty(last - first, np.int32)
        for piece in pieces:
            low, high = max(piece.first, first), min(piece.first + len(piece.ids), last)
            if low < high:
                ids[low - first : high - first] = piece.ids[low - piece.first : high - piece.first]
        return cls(pieces[0].pool, first, ids, holder)

    @property
    def start(self) -> int:
        """The first position that it holds."""
        return self.first * BLOCK

    def between(self, start: int, stop: int) -> Indices:
        assert start >= self.start, "the window has dropped these positions"
        return self.ids[start // BLOCK - self.first : blocks_for(stop) - self.first]

    def share(self, start: int, stop: int, holder: Holder = Holder.RUNNING) -> "BlockTable":
        """Another table on positions [start, stop), which nothing can change from now on."""
        ids = self.between(start, stop).copy()
        self.pool.freeze(ids, stop)
        return BlockTable(self.pool, start // BLOCK, ids, holder)

    def needs(self, start: int, stop: int) -> int:
        """How many blocks writing positions [start, stop) takes from the pool."""
        count = blocks_for(stop) - blocks_for(start)
        if start % BLOCK:
            count += not self.pool.claim(self.ids[-1], start % BLOCK, self._serial)
        return count

    def extend(self, start: int, stop: int) -> None:
        """Make positions [start, stop) this table's to write. It holds just those before them."""
        if not (count := self.needs(start, stop)):
            return
        kept = len(self.ids) - (count > blocks_for(stop) - blocks_for(start))
        new = self.pool.allocate(count, int(self.ids[kept - 1]) if kept else None, self._serial)
        if kept < len(self.ids):
            self.pool.copy_later(BlockTable(self.pool, 0, self.ids[kept:]), int(new[0]))
            self._let_go(self.ids[kept:])
        self.ids = np.concatenate([self.ids[:kept], new])

    def keep(self, start: int, stop: int) -> None:
        """Let go of the blocks outside positions [start, stop)."""
        low, high = max(start // BLOCK - self.first, 0), blocks_for(stop) - self.first
        self._let_go(self.ids[:low])
        self._let_go(self.ids[high:])
        self.first, self.ids = self.first + low, self.ids[low:high]

    def adopt(self, other: "BlockTable", stop: int) -> None:
        """Swap whole blocks before position `stop` for `other`'s, which hold the same state."""
        low = max(self.first, other.first)
        high = min(stop // BLOCK, self.first + len(self.ids), other.first + len(other.ids))
        if low < high:
            own = slice(low - self.first, high - self.first)
            theirs = other.ids[low - other.first : high - other.first]
            if (differ := self.ids[own] != theirs).any():
                self.pool.hold(theirs[differ], self._holder)
                self._let_go(self.ids[own][differ])
                self.ids = self.ids.copy()
                self.ids[own] = theirs

    def row(self, start: int, stop: int, alone: bool = False) -> Row:
        """Its part in a pass that writes positions [start, stop)."""
        first = first_seen(start, self.pool.window)
        ids = self.between(first, stop)
        row = Row(self.pool.places(ids), first, start, stop)
        if alone and self.pool.storage.wants_runs and not row.is_run:
            self.pool.straighten(ids)
            return row._replace(places=self.pool.places(ids))
        return row
