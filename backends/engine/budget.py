"""Divides the memory that the weights leave between running requests, a pass and the cache."""

import time
from collections.abc import Collection
from typing import Protocol

from mlx_driver.backends.device.layout import BLOCK, blocks_for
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
WORKSPACE_SHARE = 8  # The cache leaves up to so large a part for a pass, and again for its chunk.
KEPT_CHECKPOINTS = 2  # Of a running prompt, which come before a larger chunk.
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
        self.total = free  # Running requests may have it all, since guests make way.
        self.guests: list[Guest] = []
        self.outside = 0  # The recurrent state of running requests, which is not in the pool.
        self._pool, self._footprint, self._ops = runner.pool, runner.footprint, runner.ops
        self._tree = tree
        self._memory = memory
        self._cache_limit = cache_limit
        self._spare = free // SPARE_SHARE
        roomy = self._footprint.temporaries(self._ops.prefill_chunk, 4 * self._ops.prefill_chunk)
        self.workspace = min(roomy, free // WORKSPACE_SHARE)
        self._pass = self._checkpoints = 0  # The bytes that the running requests want for these.
        self._wanted = self._busiest = 0  # What running requests held last, and at most.
        self._shortages, self._last_shortage = 0, 0.0
        self._ceiling = free  # For requests that run together, after the device has run out twice.

    @property
    def free(self) -> int:
        return self.total - sum(guest.nbytes() for guest in self.guests)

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
        """The most that several requests may hold, leaving room for a small pass at `length`."""
        if self._shortages and time.monotonic() > self._last_shortage + CAUTIOUS_SECONDS:
            self._shortages, self._ceiling = 0, self.total
        return min(self.total - self._spare - self._least_pass(length), self._ceiling)

    def room_after(self, tokens: int) -> int:
        """What running requests leave, once they hold so many more positions."""
        return self.free - self.held - self._pool.bytes_for(tokens, SLACK)

    def _least_pass(self, length: int) -> int:
        return min(self._footprint.temporaries(LEAST_CHUNK, length), self.workspace)

    def reserve(self, running: Collection[Task]) -> None:
        """Leave room for what these tasks need besides their KV blocks."""
        self.outside = sum(map(self.outside_of, running))
        length = max((task.length for task in running), default=0)
        whole = self._footprint.temporaries(min(self._ops.prefill_chunk, length), length)
        self._pass = min(whole, self._least_pass(length) + self.workspace)
        windows = [blocks_for(min(each.window or 0, length)) for each in self._pool.groups]
        checkpoint = self._footprint.recurrent(length) + self._pool.bytes_of(windows)
        self._checkpoints = KEPT_CHECKPOINTS * checkpoint * 17 // 16  # With their bookkeeping.

    def blocks_of(self, task: Task, length: int) -> int:
        """The bytes of KV blocks that a task holds when its sequences are so long."""
        slack = None if task.job.export else SLACK
        shared = self._pool.bytes_for(length, slack)
        if (reply := length - len(task.keys)) < 0:
            return shared
        return shared + (task.fanout - 1) * self._pool.bytes_for(reply + BLOCK, slack)

    def recurrent_of(self, task: Task, length: int) -> int:
        return task.fanout * self._footprint.recurrent(length)

    def outside_of(self, task: Task) -> int:
        """A step makes new recurrent state while the old is still held."""
        return self.recurrent_of(task, task.length) + self.recurrent_of(task, 0)

    def shared_bytes(self, length: int) -> int:
        """What two running prompts with a common prefix of `length` hold only once."""
        return self._pool.bytes_for(length // BLOCK * BLOCK, SLACK) if self._tree.enabled else 0

    def chunk(self, wanted: int, keys: int) -> int:
        """The most prompt tokens, up to `wanted`, for a pass that attends to `keys` positions."""
        taken = self._pool.allocated_bytes + self._tree.own_bytes + self.outside
        unheld = self.free - self._spare - self.held
        unheld -= min(self._tree.nbytes, self._kept(unheld))
        # No smaller chunk would save what the least one takes, such as a layer's gathered keys.
        least = self._footprint.temporaries(LEAST_CHUNK, keys + LEAST_CHUNK)
        room = max(self.free - taken - least, self.workspace)
        count = max(wanted >> 2 * self._shortages, LEAST_CHUNK)
        while count > LEAST_CHUNK:
            more = self._footprint.temporaries(count, keys + count) - least
            if more <= min(room, unheld - count * self._pool.token_bytes):
                break
            count //= 2
        return count

    def _kept(self, unheld: int) -> int:
        """What the cache keeps even so. Without a checkpoint, the next turn would reuse nothing."""
        return max(min(self._checkpoints, unheld * 3 // 4), 0)

    def make_room(self, needs: list[int], force: bool = False) -> bool:
        """Evict from the cache until so many more blocks of each group fit, if they can."""
        pool, needed = self._pool, self._pool.bytes_of(needs)
        wanted = self.held + needed
        if wanted > self.total - self._spare and needed and not force:
            return False
        for guest in self.guests:
            if needed and wanted > self.free - self._spare:
                guest.shed()
        unheld = self.free - self._spare - wanted
        self._wanted, self._busiest = wanted, max(self._busiest, wanted)
        self.trim(most := max(unheld - self._pass, self._kept(unheld)))
        pool.provide(needs, max(most - self._tree.nbytes, 0) + self._spare)
        return True

    def trim(self, most: int | None = None) -> None:
        """Bring the cache within its limit, and within `most` bytes."""
        most = min(self.cache_limit, self.free - self.held if most is None else most)
        while (excess := self._tree.nbytes - max(most, 0)) > 0 and self._tree.evict(excess):
            pass

    def ran_out(self) -> None:
        """The device had less than was reckoned with, so chunks and the cache get smaller.

        If that has not helped, the requests are too many, and fewer are let in together.
        """
        if self._shortages:
            self._ceiling = min(self._ceiling, self._wanted) * 3 // 4
        self._busiest = 0
        self._shortages, self._last_shortage = min(self._shortages + 1, 4), time.monotonic()

    def rest(self) -> None:
        """Give back what an idle driver does not need."""
        self.trim()
        self._pool.shrink()
        self._memory.release()


def cache_and_budget(
    owner: Owner, memory: Memory, share: float, cache_limit: int | None
) -> tuple[PrefixTree, Budget]:
    """For a model that has this `share` of the memory for state, and of `cache_limit`."""
    tree = PrefixTree(owner.pool, enabled=cache_limit != 0)
    free, limit = int(memory.free * share), cache_limit and int(cache_limit * share)
    return tree, Budget(owner, tree, memory, free, limit)
