"""State that cannot be cut to an earlier position, and how sequences' states form a batch.

That is the state of recurrent layers, and of any layer whose cache class the driver does not know.
It lives in the model's own cache objects. After a shared pass, each sequence keeps only its place
in the batch's arrays, so a steady batch copies nothing and costs no more as it grows.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import mlx.core as mx

from mlx_driver.backends.kv import snapshot
from mlx_driver.backends.kv.snapshot import Snapshot

Arrays = list[list[mx.array | None]]  # By layer. The first axis of each is the batch.


def can_batch(caches: Sequence[Any]) -> bool:
    return all(type(cache).__name__ == "ArraysCache" for cache in caches)


def can_record(caches: Sequence[Any]) -> bool:
    return bool(caches) and can_batch(caches) and hasattr(caches[0], "start_speculation")


@contextmanager
def recording(caches: Sequence[Any], length: int) -> Iterator[Arrays]:
    """Has mlx-vlm's caches keep their state after each of `length` tokens, unless that is 0.

    The list is filled afterwards. For a scan it has the states before the last, and for a
    convolution the inputs, of which each state is a window.
    """
    history: Arrays = []
    for cache in caches if length else ():
        cache.start_speculation(length)
    yield history
    for cache in caches if length else ():
        records, cache._speculation = cache._speculation["records"], None
        history.append([records[n][1] if n in records else None for n in range(len(cache.cache))])


class RecurrentState:
    def __init__(self, template: Sequence[Any], array: Callable[[Any], mx.array]) -> None:
        """`array` makes a model's intermediate result one that may be kept."""
        self._template = template
        self._array = array
        self._caches: list[Any] | None = None  # Made when first needed.
        self._place: tuple[Arrays, int] | None = None
        self._history: tuple[Arrays, int, int] | None = None  # With its row and its length.

    @property
    def caches(self) -> list[Any]:
        """Cache objects of its own, for a pass that it does not share."""
        if self._caches is None:
            self._caches = copy.deepcopy(list(self._template))
            if self._place:
                (batch, row), self._place = self._place, None
                for cache, arrays in zip(self._caches, batch, strict=True):
                    cache.cache = [
                        x if x is None else mx.contiguous(x[row : row + 1]) for x in arrays
                    ]
        return self._caches

    @property
    def nbytes(self) -> int:
        if self._place:
            return sum(x.nbytes // len(x) for own in self._place[0] for x in own if x is not None)
        return sum(int(getattr(cache, "nbytes", 0)) for cache in self._caches or ())

    def settle(self) -> list[Any]:
        """After a pass on `caches`: the arrays that are left to evaluate."""
        unread = []
        for cache in self.caches:
            if can_batch([cache]):
                cache.cache = [x if x is None else self._array(x) for x in cache.cache]
                unread += cache.cache
            else:
                unread += [x for x in vars(cache).values() if isinstance(x, mx.array)]
        return unread

    def remember(self, history: Arrays, row: int, length: int) -> None:
        """What `recording` gave for the last pass."""
        self._history = history, row, length

    def forget(self) -> None:
        self._history = None

    def undo(self, count: int) -> bool:
        """Take back the last `count` tokens, if the last pass recorded the state before them."""
        if not (self._history and count < self._history[2]):
            return False
        (history, row, _), self._history = self._history, None
        arrays = [
            [_earlier(x, past, row, count) for x, past in zip(*layer, strict=True)]
            for layer in zip(self._source()[0], history, strict=True)
        ]
        self._caches, self._place = None, (arrays, 0)
        return True

    def leave_batch(self) -> None:
        """Stop holding the other sequences' rows, while this one sits steps out."""
        if self._place:
            mx.async_eval(self.settle())

    def fork(self) -> "RecurrentState":
        twin = RecurrentState(self._template, self._array)
        if self._caches is not None:
            snapshot.apply(twin.caches, snapshot.capture(self._caches, self._array))
        twin._place, twin._history = self._place, self._history
        return twin

    def snapshot(self) -> Snapshot:
        own = RecurrentState.fork(self) if self._place else self
        saved = snapshot.capture(own.caches, self._array)
        mx.eval(saved)
        return saved

    def restore(self, saved: Snapshot) -> None:
        self._caches = self._place = self._history = None
        snapshot.apply(self.caches, saved)

    def _source(self) -> tuple[Arrays, int]:
        return self._place or ([list(cache.cache) for cache in self.caches], 0)


def _earlier(now: mx.array | None, past: mx.array | None, row: int, count: int) -> mx.array | None:
    if now is None:
        return None
    if past is None:
        raise ValueError("the model changes recurrent state without recording it")
    at = past.shape[1] - count
    own = slice(at - now.shape[1], at) if past.ndim == now.ndim else at
    return mx.contiguous(past[row : row + 1, own])


def _rows(arrays: Arrays, rows: list[int]) -> Arrays:
    """The given rows, under new handles: a model may update in place what it is given."""
    size = next((len(x) for own in arrays for x in own if x is not None), len(rows))
    index = None if rows == list(range(size)) else mx.array(rows)
    return [
        [x if x is None else mx.array(x) if index is None else x[index] for x in own]
        for own in arrays
    ]


def stack(states: Sequence[RecurrentState], size: int) -> Arrays:
    """The states as a batch of `size` rows, in which padding repeats the last."""
    sources = [state._source() for state in states]
    batch, padding = sources[-1][0], size - len(sources)
    held = next((len(x) for own in batch for x in own if x is not None), 0)
    steady = all(arrays is batch and row == at for at, (arrays, row) in enumerate(sources))
    if steady and held == size and getattr(batch, "members", 0) == len(sources):
        return _rows(batch, list(range(size)))
    parts = []
    for _, run in groupby(sources + sources[-1:] * padding, lambda source: id(source[0])):
        batches, rows = zip(*run, strict=True)
        parts.append(_rows(batches[0], list(rows)))
    if len(parts) == 1:
        return parts[0]
    return [
        [None if each[0] is None else mx.concatenate(list(each)) for each in zip(*own, strict=True)]
        for own in zip(*parts, strict=True)
    ]


class _Batch(Arrays):
    members: int  # The rows after these are padding.


def unstack(states: Sequence[RecurrentState], arrays: Arrays) -> None:
    batch = _Batch(arrays)
    batch.members = len(states)
    for row, state in enumerate(states):
        state._caches, state._place = None, (batch, row)


def caches_over(template: Sequence[Any], arrays: Arrays) -> list[Any]:
    """Cache objects that hold a batch."""
    caches = [copy.copy(cache) for cache in template]
    for cache, own in zip(caches, arrays, strict=True):
        cache.cache = list(own)
    return caches
