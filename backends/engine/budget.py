"""Divides the memory that the weights leave between running requests, a pass and the cache."""

import time
from typing import Protocol

from mlx_driver.backends.device.layout import BLOCK
from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.model.footprint import Footprint
from mlx_driver.backends.prefix_cache.prefix import SPAN
from mlx_driver.backends.prefix_cache.tree import PrefixTree

LEAST_CHUNK = 16
SLACK = SPAN + LEAST_CHUNK  # The positions that a running window holds past itself.
SPARE_SHARE = 32  # So large a part of the memory is left for the pool to grow into.
WORKSPACE_SHARE = 8  # The cache leaves at most so large a part for a pass's temporary arrays.
CAUTIOUS_SECONDS = 300  # How long the limits stay lowered after the device ran out of memory.


class Guest(Protocol):
    """Has memory that running requests may claim: the image memos, or a drafter."""

    def nbytes(self) -> int: ...

    def shed(self) -> None: ...


class Owner(Protocol):
    """A model with state: a runner, or a drafter."""

    pool: StatePool
    footprint: Footprint
    ops: Ops


class Budget:
    """Running requests come first, then the pass that they need, and the cache has the rest."""

    def __init__(
        self, runner: Owner, tree: PrefixTree, memory: Memory, free: int, cache_limit: int | None
    ) -> None:
        self._free = free
        self.guests: list[Guest] = []
        self.outside = 0  # The recurrent state of running requests, which is not in the pool.
        self._pool, self._footprint, self._ops = runner.pool, runner.footprint, runner.ops
        self._tree = tree
        self._memory = memory
        self._cache_limit = cache_limit
        self._spare = free // SPARE_SHARE
        roomy = self._footprint.temporaries(self._ops.prefill_chunk, 4 * self._ops.prefill_chunk)
        self.workspace = min(roomy, free // WORKSPACE_SHARE)
        self._busiest = 0  # The most that running requests have held.
        self._shortages, self._last_shortage = 0, 0.0

    @property
    def free(self) -> int:
        return self._free - sum(guest.nbytes() for guest in self.guests)

    @property
    def cache_limit(self) -> int:
        limit = self.free if self._cache_limit is None else min(self._cache_limit, self.free)
        # The driver shares the machine. What ran at once is still kept, and a little more.
        if self._cache_limit is None and (self._shortages or self._memory.is_scarce()):
            return min(limit, self._busiest + (self.free // 4 >> self._shortages))
        return limit

    @property
    def held(self) -> int:
        """By running requests, counting each block once."""
        return self._pool.running_bytes + self.outside

    def limit(self, length: int) -> int:
        """The most that running requests may hold, leaving room for a small pass at `length`."""
        least = min(self._footprint.temporaries(LEAST_CHUNK, length), self.workspace)
        return self._free - self._spare - least

    def room_after(self, tokens: int) -> int:
        """What running requests leave, once they hold so many more positions."""
        return self.free - self.held - self._pool.bytes_for(tokens, SLACK)

    def blocks_of(self, task: Task, length: int) -> int:
        """The bytes of KV blocks that a task holds when its sequences are so long."""
        slack = None if task.job.export else SLACK
        shared = self._pool.bytes_for(length, slack)
        if (reply := length - len(task.keys)) < 0:
            return shared
        return shared + (task.fanout - 1) * self._pool.bytes_for(reply + BLOCK, slack)

    def recurrent_of(self, task: Task, length: int) -> int:
        return task.fanout * self._footprint.recurrent(length)

    def shared_bytes(self, length: int) -> int:
        """What two running prompts with a common prefix of `length` hold only once."""
        return self._pool.bytes_for(length // BLOCK * BLOCK, SLACK) if self._tree.enabled else 0

    def chunk(self, wanted: int, keys: int) -> int:
        """The most prompt tokens, up to `wanted`, for a pass that attends to `keys` positions."""
        if self._shortages and time.monotonic() > self._last_shortage + CAUTIOUS_SECONDS:
            self._shortages = 0
        taken = self._pool.allocated_bytes + self._tree.own_bytes + self.outside
        room, unheld = max(self.free - taken, self.workspace), self.free - self._spare - self.held
        count = max(wanted >> 2 * self._shortages, LEAST_CHUNK)
        while count > LEAST_CHUNK and self._footprint.temporaries(count, keys + count) > min(
            room, unheld - count * self._pool.token_bytes
        ):
            count //= 2
        return count

    def make_room(self, needs: list[int], force: bool = False) -> bool:
        """Evict from the cache until so many more blocks of each group fit, if they can."""
        pool, needed = self._pool, self._pool.bytes_of(needs)
        if not needed:
            return True
        if self.held + needed > self._free - self._spare and not force:
            return False
        for guest in self.guests:
            if self.held + needed > self.free - self._spare:
                guest.shed()
        self._busiest = max(self._busiest, self.held + needed)
        level = self.free - self._spare - self.workspace
        self.trim(level - self.held - needed)
        pool.provide(
            needs, max(level - self.held - needed - self._tree.nbytes, 0) + self._spare // 2
        )
        return True

    def trim(self, most: int | None = None) -> None:
        """Bring the cache within its limit, and within `most` bytes."""
        most = min(self.cache_limit, self.free - self.held if most is None else most)
        while (excess := self._tree.nbytes - max(most, 0)) > 0 and self._tree.evict(excess):
            pass

    def ran_out(self) -> None:
        """The device had less than was reckoned with, so chunks and the cache get smaller."""
        self._shortages, self._last_shortage = min(self._shortages + 1, 4), time.monotonic()

    def rest(self) -> None:
        """Give back what an idle driver does not need."""
        self.trim()
        self._pool.shrink()
        self._memory.release()
