"""Kernels behind MLX's own functions. They act on Tensors only: other arrays go to MLX as ever."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.cpu.kernels import pool, rowwise
from mlx_driver.backends.cpu.kernels.attention import MAX_DIM, Attention, Strided
from mlx_driver.backends.cpu.tensor import Tensor, address, adopt, elementwise, empty, evaluated
from mlx_driver.backends.libraries import lm_module

_NO_OFFSET = np.zeros(1, np.int32)
# Compiled helpers of model files whose bodies need nothing but kernels.
_UNCOMPILED = ("clip_residual", "geglu", "swiglu", "precise_swiglu")


def _norm(x: Tensor, centred: bool, weight: Any, bias: Any, eps: float) -> Tensor | None:
    shape, factors = x.view.shape, []
    for given in (weight, bias):
        factor = None if given is None else adopt(given)
        if given is not None and (factor is None or factor.view.shape != shape[-1:]):
            return None
        factors.append(None if factor is None else factor.dense())
    x, stride, rows = x.rows()
    y = empty(shape)
    tasks, each = pool.split(rows, shape[-1])
    variant = centred, weight is not None, bias is not None
    addresses = (0 if factor is None else factor.at for factor in factors)
    pool.run(
        rowwise.normalize(
            variant, tasks, x.at, stride, *addresses, eps, y.at, rows, shape[-1], each
        )
    )
    return y


def rms_norm(x: Tensor, weight: Any, eps: float, **_: Any) -> Tensor | None:
    return _norm(x, False, weight, None, eps)


def layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, **_: Any) -> Tensor | None:
    return _norm(x, True, weight, bias, eps)


@functools.cache
def _frequencies(dims: int, base: float) -> tuple[NDArray[np.float32], int]:
    """Rounded as MLX rounds them: at late positions the last bit shows."""
    step = np.log(np.float32(base)) / np.float32(dims // 2)
    table = np.array(mx.exp(mx.arange(0, -(dims // 2), -1, dtype=mx.float32) * float(step)))
    return table, address(table)


@functools.lru_cache(64)
def _reciprocals(periods: bytes) -> tuple[NDArray[np.float32], int]:
    with np.errstate(divide="ignore"):
        table = np.reciprocal(np.frombuffer(periods, np.float32))
    return table, address(table)


def by_head(x: Tensor) -> Tensor:
    """[batch, heads, length, dim] with each head's vector dense."""
    return x if x.view.strides[3] == 4 else x.dense()


def rope(
    x: Tensor,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: Any,
    freqs: mx.array | None = None,
    **_: Any,
) -> Tensor | None:
    if x.ndim != 4 or dims % 2 or not 0 < dims <= x.shape[3] or (base is None) == (freqs is None):
        return None
    batch, heads, length, dim = x.view.shape
    if freqs is None:
        table = _frequencies(dims, base)
    elif freqs.shape == (dims // 2,) and (periods := adopt(freqs)) is not None:
        table = _reciprocals(periods.view.tobytes())
    else:
        return None
    offsets = _NO_OFFSET
    if isinstance(offset, mx.array) and offset.shape in ((), (1,), (batch,)) and evaluated(offset):
        offsets, offset = np.asarray(offset).astype(np.int32, copy=False), 0
    elif type(offset) is not int:
        return None
    x, y = by_head(x), empty(x.view.shape)
    tasks, each = pool.split(batch * length, heads * dim)
    pool.run(
        rowwise.rotate(
            (dim, dims, bool(traditional)),
            tasks,
            *(x.at, *x.view.strides[:3], table[1], address(offsets)),
            *(offsets.strides[0] if offsets.size > 1 else 0, offset, scale, y.at),
            *(heads, length, batch * length, each),
        )
    )
    return y


def _strided(x: Tensor, row: int) -> Strided:
    batch, head, token, _ = x.view.strides
    return x.at + row * batch, head, token


def scaled_dot_product_attention(
    q: Tensor, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None, **_: Any
) -> mx.array | None:
    causal = isinstance(mask, str) and mask == "causal"
    if not (causal or mask is None) or sinks is not None:
        return None
    if (k := adopt(k)) is None or (v := adopt(v)) is None or not q.ndim == k.ndim == v.ndim == 4:
        return None
    (batch, heads, width, key_dim), (_, key_heads, seen, dim) = q.shape, v.shape
    if k.shape != (batch, key_heads, seen, key_dim) or v.shape[0] != batch or heads % key_heads:
        return None
    if max(key_dim, dim) > MAX_DIM or (causal and width > seen):
        return None
    attention = Attention("float32", key_dim, dim, key_heads, heads // key_heads, scale, 0)
    inputs, y = [by_head(x) for x in (q, k, v)], empty((batch, width, heads, dim))
    for row in range(batch):
        a, b, c = (_strided(x, row) for x in inputs)
        pool.run(attention.over(a, b, c, _strided(y, row)[0], width, 0, seen, causal=causal))
    return y.transpose(0, 2, 1, 3)


def split(x: Tensor, indices_or_sections: Any, axis: int = 0, **_: Any) -> list[mx.array] | None:
    size, cuts = x.shape[axis], indices_or_sections
    if type(cuts) is int and cuts > 0 and size % cuts == 0:
        cuts = range(size // cuts, size, size // cuts)
    elif not (isinstance(cuts, list | tuple) and all(type(c) is int and c >= 0 for c in cuts)):
        return None
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(a, b))] for a, b in zip((0, *cuts), (*cuts, size), strict=True)]


def _dispatching(stock: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast` for a Tensor, unless it answers None."""

    def function(*arguments: Any, **options: Any) -> Any:
        if arguments and type(arguments[0]) is Tensor:
            result = fast(*arguments, **options)
            if result is not None:
                return result
        return stock(*arguments, **options)

    function.__dict__.update(getattr(stock, "__dict__", {}), __wrapped__=stock)
    return function


@functools.cache
def _activations() -> dict[int, Callable[..., Any]]:
    """Replacements, by the id of the stock function."""
    found = {"swiglu": lm_module("models.activations").swiglu}
    found |= {name: getattr(nn, name) for name in rowwise.FORMULAS if "lu" in name[:4]}
    return {
        id(stock): _dispatching(stock, functools.partial(elementwise, name))
        for name, stock in found.items()
    }


@functools.cache
def _install_once() -> None:
    for fast in (rms_norm, layer_norm, rope, scaled_dot_product_attention):
        setattr(mx.fast, fast.__name__, _dispatching(getattr(mx.fast, fast.__name__), fast))
    mx.split = _dispatching(mx.split, split)


def _install_in(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if id(value) in _activations():
            setattr(module, name, _activations()[id(value)])
        elif name in _UNCOMPILED and type(value) is type(nn.relu):
            # MLX keeps no reference to the plain function that Python can reach.
            parts = value.__code__, value.__globals__, name, value.__defaults__, value.__closure__
            setattr(module, name, _dispatching(value, FunctionType(*parts)))


def install(classes: Iterable[type]) -> None:
    """Serve the files that define `classes`, which hold their own references to activations."""
    _install_once()
    names = {base.__module__ for kind in classes for base in kind.__mro__}
    for name in names | {"mlx.nn", "mlx.nn.layers.activations"}:
        if name in sys.modules:
            _install_in(sys.modules[name])
