"""Reads stored state into the pool, a span at a time, so that other replies go on meanwhile."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.device.transfer import to_device
from mlx_driver.backends.kv.snapshot import SHAPE, Snapshot
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.prefix import Identity, Keys, Source, Stored, Tensors

T = TypeVar("T")
# Work that the engine resumes between steps: at once after None, else when the future is done.
Steps = Generator[Future[Any] | None, None, T]

ATTEMPTS = 8  # Each that fails has found a damaged file, which the next does without.
CHECKED = 8  # Positions that are computed again, to check what other code stored.
ROUNDING = (
    0.15  # The relative error that 16-bit arithmetic stays under, and a wrong value does not.
)


class _Unreadable(Exception):
    """The source knows why, and has said so."""


@dataclass
class Restore:
    """One prompt's reading of files."""

    keys: Keys
    identity: Identity
    readers: Executor
    make_room: Callable[[list[int]], bool]  # For so many blocks of each group.
    keep: Callable[[State, bool], None]  # Offers the memory tier a state, to resume from or not.
    compute: Callable[[State, int], Iterator[None]]  # Feeds a state the prompt, up to a position.
    whole: bool  # Whether sliding layers must keep every position.

    def extend(self, known: State, source: Source) -> Steps[State]:
        """A longer state than `known` if `source` has one, and otherwise `known`."""
        for _ in range(ATTEMPTS):
            stored = yield from self._off_thread(
                partial(source.find, self.keys, known.length, self.identity)
            )
            if stored is None:
                break
            try:
                return (yield from self._load(known, stored))
            except _Unreadable:
                continue
            except (ValueError, KeyError, TypeError) as error:
                source.reject(stored, str(error))
        return known

    def _off_thread(self, work: Callable[[], T]) -> Steps[T]:
        yield (future := self.readers.submit(work))
        return future.result()

    def _read(self, read: Callable[[], Tensors]) -> Steps[Tensors]:
        try:
            return (yield from self._off_thread(read))
        except (OSError, ValueError) as error:
            raise _Unreadable from error

    def _snapshot(self, stored: Stored, position: int) -> Steps[Snapshot]:
        tensors = yield from self._read(stored.snapshots[position])
        saved = {name: to_device(x) for name, x in tensors.items()}
        mx.eval(saved)
        return saved

    def _load(self, known: State, stored: Stored) -> Steps[State]:
        state = known.attention_until(known.length)
        starts = stored.snapshots if known.recurrent else [stored.length - CHECKED]
        checked = max([known.length, *(at for at in starts if at < stored.length)])
        for span in stored.spans:
            tensors = yield from self._read(span.read)
            if span.start != state.length:
                raise ValueError("its positions do not follow one another")
            if not self.make_room(state.needs(span.stop - span.start)):
                return known
            state.append(list(tensors.values()), span.stop - span.start)
            if not stored.others:
                self.keep(state, False)
            if not self.whole:
                state.slide(min(state.length, checked) if stored.others else state.length)
        if state.length != stored.length:
            raise ValueError("it lacks some of its positions")
        if known.recurrent:
            state.recurrent = known.recurrent.fork()
            state.recurrent.restore((yield from self._snapshot(stored, stored.length)))
        if stored.others:
            yield from self._check(known, stored, state, checked)
        self.keep(state, True)
        return state

    def _check(self, known: State, stored: Stored, state: State, start: int) -> Steps[None]:
        """Compute the positions from `start` again. Their later layers depend on all the others."""
        again = state.attention_until(start)
        if known.recurrent:
            again.recurrent = known.recurrent.fork()
            if start > known.length:
                again.recurrent.restore((yield from self._snapshot(stored, start)))
        yield from self.compute(again, state.length)
        first = max(start, state.length - CHECKED)
        ours, theirs = (iter(each.read(first, state.length)) for each in (again, state))
        for layer in state.layers:
            pair = (_unpacked(layer.layout, arrays) for arrays in (ours, theirs))
            # A grid of 16 levels is coarse, and devices lay it differently.
            bound = ROUNDING * (2 if layer.layout.bits == 4 else 1)
            for a, b in zip(*pair, strict=True):
                # One token may choose another expert at a near tie. Most of them may not.
                if (
                    not np.median([_error(a[:, :, at], b[:, :, at]) for at in range(a.shape[2])])
                    <= bound
                ):
                    raise ValueError("this version computes other keys and values")
        if again.recurrent and state.recurrent:
            a_saved, b_saved = again.recurrent.snapshot(), state.recurrent.snapshot()
            if a_saved.keys() != b_saved.keys() or not all(
                _error(a_saved[name], b_saved[name]) <= ROUNDING
                for name in a_saved.keys() - {SHAPE}
            ):
                raise ValueError("this version computes other recurrent state")
            state.recurrent = again.recurrent  # In this version's own form and precision.


def _unpacked(layout: Layout, arrays: Iterator[Any]) -> tuple[mx.array, mx.array]:
    return layout.unpack([to_device(next(arrays)) for _ in layout.parts])


def _error(a: mx.array, b: mx.array) -> float:
    if a.shape != b.shape:
        return np.inf
    x, y = (np.asarray(each.astype(mx.float32)) for each in (a, b))
    return float(np.linalg.norm(x - y) / (np.linalg.norm(x) + 1e-9))
