"""Kernels behind the functions with which a mixture of experts chooses and combines them."""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.cpu.kernels import pool, routing
from mlx_driver.backends.device.cpu.recording import Integers, active, launch
from mlx_driver.backends.device.cpu.tensor import (
    Held,
    Symbol,
    address,
    dense,
    empty,
    evaluated,
)

MAX_SUMMED = 64  # Along the last axis, the sum takes one element at a time.


class Indices(Integers):
    """While recording: dense int32 that a kernel will write, in a Symbol's memory."""

    __slots__ = ()
    dtype = mx.uint32

    def __init__(self, memory: Symbol) -> None:
        self.host, self.pointer = memory.host, memory.pointer

    def __getitem__(self, index: Any) -> "Indices":
        return Indices(dense(Symbol(self.host, self.pointer)[index]))


def as_ids(x: Any) -> tuple[Any, int] | None:
    """An owner of `x` as dense int32, and its address."""
    if isinstance(x, Integers):
        return (None, x.pointer) if type(x) is Indices else None
    if not (isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.integer) and x.size):
        return None
    if not evaluated(x):
        return None
    ids = np.array(np.asarray(x).astype(np.int64).clip(-(2**31), 2**31 - 1), np.int32, order="C")
    return ids, address(ids)


def _last(x: Any, axis: Any) -> bool:
    return x.ndim > 0 and type(axis) is int and axis in (-1, x.ndim - 1)


def softmax(x: Held, axis: Any = None, **_: Any) -> Any:
    if not _last(x, axis):
        return None
    x, y, width = dense(x), empty(x.shape), x.shape[-1]
    launch(pool.by_rows(routing.softmax, (), width, x.pointer, y.pointer, width), x.shape[:-1])
    return y


def argsort(x: Held, axis: Any = -1, **_: Any) -> Any:
    if not _last(x, axis) or (width := x.shape[-1]) > routing.MAX_SORTED:
        return None
    x, y = dense(x), empty(x.shape)
    cost = width * width // 16
    launch(pool.by_rows(routing.argsort, (), cost, x.pointer, y.pointer, width), x.shape[:-1])
    return Indices(y) if active.recording else mx.array(y.host.view(np.uint32))


def argpartition(x: Held, kth: int, axis: Any = -1, **_: Any) -> Any:
    return argsort(x, axis) if x.ndim and -x.shape[-1] <= kth < x.shape[-1] else None


def take_along_axis(x: Held, indices: Any, axis: Any = None, **_: Any) -> Any:
    if not _last(x, axis) or indices.shape[:-1] != x.shape[:-1] or indices.ndim != x.ndim:
        return None
    return take(x, indices, x.shape[-1] * 4)


def take(x: Held, indices: Any, stride: int = 0) -> Any:
    """From rows `stride` bytes apart: by default, all from one."""
    if not indices.ndim or (ids := as_ids(indices)) is None:
        return None
    x, y, count = dense(x), empty(indices.shape), indices.shape[-1]
    arguments = x.pointer, stride, ids[1], y.pointer, x.shape[-1], count
    launch(pool.by_rows(routing.take, (), count, *arguments), indices.shape[:-1], ids)
    return y


def lookup(table: Held, indices: Any) -> Any:
    """`table[indices]`, as for a scale that each expert has."""
    return take(table, indices) if table.ndim == 1 and isinstance(indices, mx.array) else None


def sum(x: Held, axis: Any = None, keepdims: bool = False, **_: Any) -> Any:
    if type(axis) is not int or not axis % max(x.ndim, 1) > 0 or not -x.ndim <= axis < x.ndim:
        return None
    before, (count, *after) = x.shape[:axis], x.shape[axis:]
    if not after and count > MAX_SUMMED:
        return None
    x, y, width = dense(x), empty((*before, *[1] * keepdims, *after)), math.prod(after)
    arguments = x.pointer, y.pointer, count, width
    launch(pool.by_rows(routing.total, (), count * width, *arguments), before)
    return y
