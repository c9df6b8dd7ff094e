"""The memory tier: a radix tree of computed prefixes under a byte budget."""

from collections import OrderedDict
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Keys, Prefix, Span, common_length
from mlx_driver.utils.protocol.results import TierStats

IDLE_STATES = 4
_OVERHEAD = 400  # About the bytes of bookkeeping around each array or node.


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    keys: Keys
    span: Span
    children: dict[int, "_Node"] = field(default_factory=dict)
    saved: "_Saved | None" = None  # The checkpoint at the end of the span.


@dataclass(eq=False)
class _Saved:
    node: _Node
    checkpoint: Checkpoint


@dataclass(eq=False)
class _Idle:
    """A finished sequence's buffers. Reusing them saves copying a long prefix out of the tree."""

    keys: Keys
    state: State


def _size(arrays: list[mx.array], keys: int = 0) -> int:
    return sum(array.nbytes + _OVERHEAD for array in arrays) + 8 * keys + _OVERHEAD


class MemoryTier:
    """A node is always used more recently than its children, so the oldest node is a leaf."""

    def __init__(self, ops: Ops, budget: int) -> None:
        self._ops = ops
        self._root = _Node(None, np.empty(0, np.int64), Span(0, 0, []))
        self._used: OrderedDict[_Node | _Saved | _Idle, int] = OrderedDict()
        self._idle: list[_Idle] = []
        self.budget = budget
        self._room = budget  # What running requests leave of the budget.
        self.nbytes = 0

    def stats(self) -> TierStats:
        return TierStats(len(self._used), self.nbytes, self.budget)

    def held(self, keys: Keys) -> Prefix:
        """All that is held of `keys`, whether or not a model can resume at its end."""
        path, length = self._walk(keys)
        saved = [node.saved for node in path if node.saved and node.span.stop <= length]
        # The first is the system prompt's, which new conversations will want.
        self._touch(path, saved[:1] + saved[-1:])
        checkpoints = {entry.node.span.stop: entry.checkpoint for entry in saved}
        return Prefix(keys[:length], [node.span for node in path], checkpoints)

    def store(self, prefix: Prefix) -> None:
        """Add what is new in `prefix`, as far as its spans join up and the budget reaches."""
        path, length = self._walk(prefix.keys)
        room = self._room - sum(self._used[node] for node in path)
        for span in prefix.spans:
            stop = min(span.stop, len(prefix.keys))
            if stop <= length:
                continue
            size = _size(span.arrays, stop - length)
            if span.start > length or (room := room - size) < 0:
                break
            parent = self._end_at(path, length)
            if path and path[-1] is not parent:
                path.pop()  # The other branch of a node that was just split.
            node = _Node(parent, prefix.keys[length:stop].copy(), self.cut(span, length, stop))
            parent.children[int(node.keys[0])] = node
            self._account(node)
            path.append(node)
            length = stop
        known = {node.span.stop for node in path if node.saved}
        for position, checkpoint in sorted(prefix.checkpoints.items()):
            size = _size(list(checkpoint.values()))
            if 0 < position <= length and position not in known and size <= room:
                node = self._end_at(path, position)
                node.saved = _Saved(node, checkpoint)
                self._add(node.saved, size)
        self._touch(path, [])
        self.shrink(self._room)

    def park(self, keys: Keys, state: State) -> None:
        if state.lanes and state.length and state.nbytes <= self._room // 4:
            self._idle.append(_Idle(keys, state))
            self._add(self._idle[-1], state.nbytes + keys.nbytes)
            if len(self._idle) > IDLE_STATES:
                self._drop(self._idle[0])
            self.shrink(self._room)

    def unpark(self, keys: Keys) -> tuple[State, int] | None:
        """An idle state that is mostly a prefix of `keys`, and how long that prefix is."""
        best, shared = None, 0
        for idle in self._idle:
            length = common_length(idle.keys, keys)
            if length > shared and 2 * length >= len(idle.keys):
                best, shared = idle, length
        if best is None:
            return None
        self._drop(best)
        return best.state, shared

    def fit(self, free: int) -> None:
        """Stay within `free` bytes, as well as the budget, until told otherwise."""
        self._room = min(self.budget, free)
        self.shrink(self._room)

    def shrink(self, size: int) -> None:
        while self._used and self.nbytes > size:
            self._drop(next(iter(self._used)))

    def _walk(self, keys: Keys) -> tuple[list[_Node], int]:
        """The nodes that `keys` runs through, and how far it matches: maybe into the last."""
        path, node, length = [], self._root, 0
        while length < len(keys) and (child := node.children.get(int(keys[length]))):
            path.append(node := child)
            length += common_length(node.keys, keys[length:])
            if length < node.span.stop:
                break
        return path, length

    def _end_at(self, path: list[_Node], position: int) -> _Node:
        """The node of `path` that ends at `position`, splitting one if need be."""
        if position == 0:
            return self._root
        index = next(i for i in reversed(range(len(path))) if path[i].span.start < position)
        lower = path[index]
        if lower.span.stop == position:
            return lower
        assert lower.parent
        span, cut = lower.span, position - lower.span.start
        upper = _Node(lower.parent, lower.keys[:cut], self.cut(span, span.start, position))
        lower.parent.children[int(upper.keys[0])] = upper
        lower.parent, lower.keys = upper, lower.keys[cut:]
        lower.span = self.cut(span, position, span.stop)
        upper.children[int(lower.keys[0])] = lower
        self._account(upper)
        self._account(lower)
        path.insert(index, upper)
        return upper

    def cut(self, span: Span, start: int, stop: int) -> Span:
        if (start, stop) == (span.start, span.stop):
            return span
        arrays = [self._ops.copy(x, start - span.start, stop - span.start) for x in span.arrays]
        mx.eval(arrays)
        return Span(start, stop, arrays)

    def _account(self, node: _Node) -> None:
        self._add(node, _size(node.span.arrays, len(node.keys)))

    def _add(self, entry: _Node | _Saved | _Idle, size: int) -> None:
        self.nbytes += size - self._used.get(entry, 0)
        self._used[entry] = size

    def _touch(self, path: list[_Node], saved: list[_Saved]) -> None:
        entries: list[_Node | _Saved] = [*saved, *reversed(path)]
        for entry in entries:
            self._used.move_to_end(entry)

    def _drop(self, entry: _Node | _Saved | _Idle) -> None:
        self.nbytes -= self._used.pop(entry)
        if isinstance(entry, _Idle):
            self._idle.remove(entry)
        elif isinstance(entry, _Saved):
            entry.node.saved = None
        else:
            assert entry.parent and not entry.children
            del entry.parent.children[int(entry.keys[0])]
            if entry.saved:
                self._drop(entry.saved)
