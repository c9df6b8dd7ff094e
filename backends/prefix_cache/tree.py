"""The prefix cache in memory: a radix tree of keys, whose nodes hold KV blocks of the pool.

A hit and a store move references, and copy nothing. Three kinds of entry can be evicted:

- a node's *history*, the blocks of its sliding-window layers. They let a prompt resume at any
  position, and go first;
- a *resume point*, which is what else a model needs to go on from the end of a node: a snapshot
  of its recurrent state, and the last window of its sliding layers;
- a leaf, from its end. A node is always used more recently than its children.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mlx_driver.backends.device.layout import BLOCK
from mlx_driver.backends.device.storage import first_seen
from mlx_driver.backends.kv.blocks import BlockTable, Holder
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.snapshot import Snapshot
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.prefix import Keys, common_length

MAX_ARRAYS = 100_000  # In snapshots. Metal allows a process 499,000 buffers.
_OVERHEAD = 400  # About the bytes of bookkeeping around each array or node.

Tables = dict[int, BlockTable]  # By the index of their group in the pool.


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    start: int
    keys: Keys
    blocks: Tables
    history: Tables | None  # None once it has been evicted.
    children: dict[int, "_Node"] = field(default_factory=dict)
    resume: "_Resume | None" = None

    @property
    def stop(self) -> int:
        return self.start + len(self.keys)


@dataclass(eq=False)
class _Resume:
    node: _Node
    snapshot: Snapshot
    windows: Tables


def _cut(tables: Tables, start: int, stop: int) -> Tables:
    return {index: table.share(start, stop, Holder.CACHE) for index, table in tables.items()}


def _resumes_soon_after(node: _Node) -> _Node | None:
    near = (child for child in node.children.values() if len(child.keys) <= BLOCK)
    return next((child for child in near if child.resume), None)


class PrefixTree:
    def __init__(self, pool: StatePool, enabled: bool = True) -> None:
        self.enabled = enabled
        self._pool = pool
        self._sliding = [index for index, group in enumerate(pool.groups) if group.window]
        self._whole = [index for index, group in enumerate(pool.groups) if not group.window]
        self._root = _Node(None, 0, np.empty(0, np.int64), {}, {})
        self._used: OrderedDict[_Node | _Resume, int] = OrderedDict()
        self._histories: OrderedDict[_Node, None] = OrderedDict()
        self._arrays = 0
        self.own_bytes = 0  # Of snapshots and bookkeeping, which lie outside the pool.

    def __len__(self) -> int:
        return len(self._used)

    @property
    def nbytes(self) -> int:
        """What evicting everything would free."""
        return self.own_bytes + self._pool.live_bytes - self._pool.running_bytes

    def match(self, keys: Keys) -> int:
        """How much of `keys` is held, whether or not a model can resume there."""
        return self._walk(keys)[1]

    def snapshots(self, keys: Keys) -> dict[int, Snapshot]:
        path, length = self._walk(keys)
        return {n.stop: n.resume.snapshot for n in path if n.resume and n.stop <= length}

    def find(self, keys: Keys, whole: bool = False) -> State:
        """A state of the longest prefix that a model can resume from. It may be empty.

        Sliding windows get only what they can still see, unless the `whole` is asked for.
        """
        path, length = self._walk(keys)
        state = self._pool.new_state()
        for count in range(len(path), 0, -1):
            node = path[count - 1]
            stop = min(node.stop, length)
            resume = node.resume if stop == node.stop else None
            if state.recurrent and not resume:
                continue
            if (windows := self._windows(path[:count], stop, resume, whole)) is None:
                continue
            tables = windows | self._joined(path[:count], stop)
            state.tables, state.length = [tables[index] for index in sorted(tables)], stop
            if state.recurrent and resume:
                state.recurrent.restore(resume.snapshot)
            self._touch(path, length)
            break
        return state

    def store(self, keys: Keys, state: State, resumes: dict[int, Snapshot]) -> None:
        """Add what is new of `state`'s first `len(keys)` positions.

        `resumes` are where later prompts are likely to go on from, with any recurrent state.
        """
        if not (self.enabled and len(keys)):
            return
        path, length = self._walk(keys)
        if length < len(keys):
            self._grow(path, keys, length, state)
        # What the state computed again, though the tree had it, is held once from now on.
        for index, table in self._joined(path, len(keys)).items():
            state.tables[index].adopt(table, len(keys))
        if self._sliding or not self._pool.resumes_anywhere:
            for position, snapshot in sorted(resumes.items()):
                self._add_resume(path, position, snapshot, state)
        self._touch(path, len(keys))
        while self._arrays > MAX_ARRAYS and self.evict(1):
            pass

    def evict(self, wanted: int) -> bool:
        """Drop one entry, or about `wanted` bytes of a leaf. False if none is left to drop."""
        if self._histories:
            self._histories.popitem(last=False)[0].history = None
            return True
        for _ in range(len(self._used)):
            entry = next(iter(self._used))
            if isinstance(entry, _Resume):
                # A prompt that could go on from a point just after this one can use this too.
                self._used.move_to_end(entry)
                self._drop_resume(_resumes_soon_after(entry.node) or entry.node)
                return True
            if not entry.children and self._trim(entry, wanted):
                return True
            self._used.move_to_end(entry)  # A running sequence holds it, or one of its children.
        return False

    def clear(self) -> None:
        for entry in self._used:
            if isinstance(entry, _Node):  # Nodes refer to each other, so none is freed by itself.
                entry.blocks, entry.history, entry.resume, entry.children = {}, None, None, {}
        self._root.children.clear()
        self._used.clear()
        self._histories.clear()
        self.own_bytes = self._arrays = 0

    def _walk(self, keys: Keys) -> tuple[list[_Node], int]:
        """The nodes that `keys` runs through, and how far it matches: maybe into the last."""
        path, node, length = [], self._root, 0
        while length < len(keys) and (child := node.children.get(int(keys[length]))):
            path.append(node := child)
            length += common_length(node.keys, keys[length:])
            if length < node.stop:
                break
        return path, length

    def _joined(self, path: list[_Node], stop: int) -> Tables:
        return {
            index: BlockTable.joined([node.blocks[index] for node in path], 0, stop)
            for index in self._whole
        }

    def _windows(
        self, path: list[_Node], stop: int, resume: _Resume | None, whole: bool
    ) -> Tables | None:
        """The sliding layers' blocks for going on from `stop`, if they are still there."""
        tables = {}
        for index in self._sliding:
            start = 0 if whole else first_seen(stop, self._pool.groups[index].window)
            nodes = [node for node in path if node.stop > min(start, stop - 1)]
            if all(node.history for node in nodes):
                pieces = [node.history[index] for node in nodes if node.history]
            elif resume and resume.windows[index].start <= start:
                pieces = [resume.windows[index]]
            else:
                return None
            tables[index] = BlockTable.joined(pieces, start, stop)
        return tables

    def _grow(self, path: list[_Node], keys: Keys, length: int, state: State) -> None:
        node = self._end_at(path, length)
        del path[path.index(node) + 1 if length else 0 :]  # The other branch of a split.
        # A leaf with nothing at its end grows, so that a long prompt is one node.
        plain = node.parent and not (node.children or node.resume)
        if not (plain and (not self._sliding or (node.history and state.earliest <= node.start))):
            parent, node = node, _Node(node, length, keys[:0], {}, None)
            parent.children[int(keys[length])] = node
            path.append(node)
        node.keys = keys[node.start :].copy()
        for index in self._whole:
            pieces = [node.blocks[index]] if index in node.blocks else []
            pieces.append(state.tables[index].share(length, node.stop))
            node.blocks[index] = BlockTable.joined(pieces, node.start, node.stop, Holder.CACHE)
        if self._sliding and state.earliest <= node.start:
            own = {index: state.tables[index] for index in self._sliding}
            node.history = _cut(own, node.start, node.stop)
        self._account(node)

    def _end_at(self, path: list[_Node], position: int) -> _Node:
        """The node of `path` that ends at `position`, splitting one if need be."""
        if position == 0:
            return self._root
        index = next(i for i in reversed(range(len(path))) if path[i].start < position)
        lower = path[index]
        if lower.stop == position:
            return lower
        assert lower.parent
        start, stop, blocks, history = lower.start, lower.stop, lower.blocks, lower.history
        upper = _Node(
            lower.parent,
            start,
            lower.keys[: position - start].copy(),
            _cut(blocks, start, position),
            history and _cut(history, start, position),
        )
        lower.parent.children[int(upper.keys[0])] = upper
        lower.parent, lower.start, lower.keys = (
            upper,
            position,
            lower.keys[position - start :].copy(),
        )
        lower.blocks, lower.history = (
            _cut(blocks, position, stop),
            history and _cut(history, position, stop),
        )
        upper.children[int(lower.keys[0])] = lower
        self._account(lower)
        self._account(upper)
        path.insert(index, upper)
        return upper

    def _add_resume(
        self, path: list[_Node], position: int, snapshot: Snapshot, state: State
    ) -> None:
        starts = {i: first_seen(position, self._pool.groups[i].window) for i in self._sliding}
        if not position or any(state.tables[i].start > start for i, start in starts.items()):
            return
        node = self._end_at(path, position)
        if node.resume is None:
            windows = {
                index: state.tables[index].share(start, position, Holder.CACHE)
                for index, start in starts.items()
            }
            node.resume = _Resume(node, snapshot, windows)
            self._arrays += len(snapshot)
            self._add(node.resume, sum(x.nbytes + _OVERHEAD for x in snapshot.values()) + _OVERHEAD)
        self._used.move_to_end(node.resume)

    def _trim(self, leaf: _Node, wanted: int) -> bool:
        """Drop the end of a leaf, but no block that a running sequence holds."""
        stop = leaf.start
        for index, table in leaf.blocks.items():
            group = self._pool.groups[index]
            held = max(
                group.in_use(table.ids), len(table.ids) + wanted // -group.storage.block_bytes
            )
            stop = max(stop, (table.first + held) * BLOCK)
        if stop >= leaf.stop:
            return False
        self._drop_resume(leaf)
        if stop > leaf.start:
            leaf.keys, leaf.blocks = (
                leaf.keys[: stop - leaf.start],
                _cut(leaf.blocks, leaf.start, stop),
            )
            self._account(leaf)
        else:
            assert leaf.parent
            del leaf.parent.children[int(leaf.keys[0])]
            self.own_bytes -= self._used.pop(leaf)
            leaf.blocks = {}
        return True

    def _drop_resume(self, node: _Node) -> None:
        if node.resume:
            self._arrays -= len(node.resume.snapshot)
            self.own_bytes -= self._used.pop(node.resume)
            node.resume = None

    def _account(self, node: _Node) -> None:
        self._add(node, node.keys.nbytes + _OVERHEAD)
        if node.history:
            self._histories[node] = None

    def _add(self, entry: _Node | _Resume, size: int) -> None:
        self.own_bytes += size - self._used.get(entry, 0)
        self._used[entry] = size

    def _touch(self, path: list[_Node], length: int) -> None:
        resumes = [node.resume for node in path if node.resume and node.stop <= length]
        # The first is the system prompt's, which new conversations will want.
        entries: Iterable[_Node | _Resume] = [*resumes[:1], *resumes[-1:], *reversed(path)]
        for entry in entries:
            self._used.move_to_end(entry)
            if isinstance(entry, _Node) and entry.history:
                self._histories.move_to_end(entry)
