"""Kernels behind MLX's own functions. They act on Tensors only: other arrays go to MLX as ever."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_driver.backends.device.cpu import layers, routing, scans
from mlx_driver.backends.device.cpu.attending import Schedule, Span
from mlx_driver.backends.device.cpu.carried import Advanced, Carried, Window, keep_window
from mlx_driver.backends.device.cpu.kernels import attention, pool, rowwise
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.recording import active, launch, needs_values
from mlx_driver.backends.device.cpu.rope import rope
from mlx_driver.backends.device.cpu.tensor import (
    HELD,
    Held,
    Symbol,
    Tensor,
    adopt,
    by_head,
    concatenated,
    dense,
    elementwise,
    empty,
    rows,
)
from mlx_driver.backends.device.libraries import lm_module
from mlx_driver.backends.device.patch import Patch

_ACTIVATIONS = (
    *("silu", "gelu", "gelu_approx", "gelu_fast_approx", "sigmoid"),
    *("softplus", "relu", "relu2"),
)
# Compiled helpers of model files whose bodies need nothing but kernels.
_UNCOMPILED = (
    *("clip_residual", "geglu", "swiglu", "precise_swiglu", "swiglu_oai", "logit_softcap"),
    *("compute_g", "compute_lower_bound_g", "compute_dt", "group_expert_select"),
    *("_precise_swiglu", "_compute_g_beta"),
)
_SCANS: dict[str, Callable[..., Any]] = {
    "gated_delta_ops": scans.gated_delta,
    "gated_delta_chunked": scans.gated_delta,
    "ssm_attn": scans.state_space,
}
_SCAN_FILES = re.compile(r"mlx_v?lm\.models\.(\w+\.)?(gated_delta|ssm)")
_FORMULAS = {name: name for name in ("sigmoid", "exp", "tanh", "minimum", "maximum", "add")}
_FORMULAS |= {"subtract": "sub", "multiply": "mul", "divide": "truediv"}
_ROUTING = (
    routing.softmax,
    routing.argsort,
    routing.argpartition,
    routing.take_along_axis,
    routing.sum,
)
_OURS = {*HELD, routing.Indices, Carried, Advanced, Window}
_COMPILED = type(nn.relu)
served: set[ModuleType] = set()  # The files whose functions have been replaced.


def _norm(x: Held, centred: bool, weight: Any, bias: Any, eps: float) -> Any:
    shape, factors = x.host.shape, []
    for given in (weight, bias):
        factor = None if given is None else adopt(given)
        if given is not None and (factor is None or factor.host.shape != shape[-1:]):
            return None
        factors.append(None if factor is None else dense(factor))
    x, stride = rows(x)
    y = empty(shape)
    variant = centred, weight is not None, bias is not None
    addresses = [0 if factor is None else factor.pointer for factor in factors]
    arguments = x.pointer, stride, *addresses, eps, y.pointer, shape[-1]
    launch(pool.by_rows(rowwise.normalize, variant, shape[-1], *arguments), shape[:-1])
    return y


def rms_norm(x: Held, weight: Any, eps: float, **_: Any) -> Any:
    return _norm(x, False, weight, None, eps)


def layer_norm(x: Held, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    return _norm(x, True, weight, bias, eps)


def by_token(x: Held) -> tuple[Held, int, int]:
    """`x` with its tokens evenly spaced, and the bytes from head to head and token to token."""
    x = by_head(x)
    (batch, _, length, _), (row, head, token, _) = x.host.shape, x.host.strides
    if batch == 1 or length == 1 or row == length * token:
        return x, head, token if length > 1 else row
    return by_token(dense(x.swapaxes(1, 2)).swapaxes(1, 2))


def _by_row(x: Held) -> tuple[Held, int, int]:
    """`x`, and how many of its rows lie from head to head and from token to token."""
    x = by_head(x)
    size, (_, head, token, _) = x.shape[3] * 4, x.host.strides
    if (head % size and x.shape[1] > 1) or (token % size and x.shape[2] > 1):
        return _by_row(dense(x))
    return x, head // size, token // size


def scaled_dot_product_attention(
    q: Held, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None, **_: Any
) -> Any:
    causal = isinstance(mask, str) and mask == "causal"
    if not (causal or mask is None) or sinks is not None:
        return None
    if (k := adopt(k)) is None or (v := adopt(v)) is None or not q.ndim == k.ndim == v.ndim == 4:
        return None
    (batch, heads, width, key_dim), (key_heads, seen, dim) = q.shape, v.shape[1:]
    if k.shape != (batch, key_heads, seen, key_dim) or v.shape[0] != batch or heads % key_heads:
        return None
    if max(key_dim, dim) > attention.MAX_DIM or (causal and width > seen):
        return None
    needs_values("attention that the model does by itself")
    plain = Format("float32", 32)
    (q, *q_strides), (k, *k_strides), (v, *v_strides) = by_token(q), _by_row(k), _by_row(v)
    spans = [
        Span(i * k.host.strides[0], i * v.host.strides[0], width, 0, seen) for i in range(batch)
    ]
    schedule, y = (
        Schedule(spans, key_heads, heads, dim, None, causal),
        empty((batch, width, heads, dim)),
    )
    form = attention.Heads(plain, plain, key_dim, dim, False)
    stored = k.pointer, 0, 0, *k_strides, v.pointer, 0, 0, *v_strides
    pool.run(schedule.tasks.commands(form, (q.pointer, *q_strides), stored, y.pointer, 0, scale))
    return y.transpose(0, 2, 1, 3)


def split(x: Held, indices_or_sections: Any, axis: int = 0, **_: Any) -> Any:
    size, cuts = x.shape[axis], indices_or_sections
    if type(cuts) is int and cuts > 0 and size % cuts == 0:
        cuts = range(size // cuts, size, size // cuts)
    elif not (isinstance(cuts, list | tuple) and all(type(c) is int and c >= 0 for c in cuts)):
        return None
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(a, b))] for a, b in zip((0, *cuts), (*cuts, size), strict=True)]


def expand_dims(x: Held, axis: Any, **_: Any) -> Any:
    return x.reshape(np.expand_dims(x.host, axis).shape)


def reshape(x: Held, shape: Any, **_: Any) -> Any:
    return x.reshape(shape)


def unflatten(x: Held, axis: int, shape: Any, **_: Any) -> Any:
    axis %= x.ndim
    return x.reshape((*x.shape[:axis], *shape, *x.shape[axis + 1 :]))


def clip(x: Held, a_min: Any, a_max: Any, **_: Any) -> Any:
    raised = x if a_min is None else elementwise("maximum", x, a_min)
    return raised if raised is None or a_max is None else elementwise("minimum", raised, a_max)


def concatenate(arrays: Any, axis: Any = 0, **_: Any) -> Any:
    first = arrays[0]
    if type(first) is Carried:
        fits = len(arrays) == 2 and type(arrays[1]) is Symbol and axis in (1, -2)
        return Window(first, arrays[1]) if fits and arrays[1].shape[1:-1] == (1,) else None
    if not all(type(x) in HELD for x in arrays) or axis not in (-1, first.ndim - 1):
        return None
    if first.ndim < 2 or any(x.shape[:-1] != first.shape[:-1] for x in arrays):
        return None
    return concatenated([x for x in map(adopt, arrays) if x is not None], first.ndim - 1)


def _formula(name: str) -> Callable[..., Any]:
    return lambda x, b=0.0, /, **_: elementwise(name, x, b)


def _recorded(x: Any, *_: Any, **__: Any) -> Any:
    """For a function that changes no value. MLX cannot take what stands in for one."""
    return x if active.recording else None


def _dispatching(stock: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast` if the first argument is a Tensor, unless it answers None."""

    def function(*arguments: Any, **options: Any) -> Any:
        if arguments and type(arguments[0]) in HELD:
            result = fast(adopt(arguments[0]), *arguments[1:], **options)
            if result is not None:
                return result
        return stock(*arguments, **options)

    function.__dict__.update(getattr(stock, "__dict__", {}), __wrapped__=stock)
    return function


def _involving(stock: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """The same if any argument, or the first of a list, is a Tensor or stands in for an array."""

    def function(*arguments: Any, **options: Any) -> Any:
        for given in arguments:
            if type(given[0] if type(given) in (list, tuple) and given else given) in _OURS:
                if (result := fast(*arguments, **options)) is not None:
                    return result
                break
        return stock(*arguments, **options)

    function.__dict__.update(getattr(stock, "__dict__", {}), __wrapped__=stock)
    return function


@functools.cache
def _activations() -> dict[int, str]:
    """Their formulas, by the id of the stock function."""
    found = {name: getattr(nn, name) for name in _ACTIVATIONS}
    found["swiglu"] = lm_module("models.activations").swiglu
    return {id(stock): name for name, stock in found.items()}


def _for_tensors(owner: Any, name: str, fast: Callable[..., Any], *parameters: str) -> Patch:
    return Patch(owner, name, functools.partial(_dispatching, fast=fast), parameters)


def _for_any_of_ours(owner: Any, name: str, fast: Callable[..., Any], *parameters: str) -> Patch:
    return Patch(owner, name, functools.partial(_involving, fast=fast), parameters)


def _of_mlx() -> Iterator[Patch]:
    for norm in (rms_norm, layer_norm):
        yield _for_tensors(mx.fast, norm.__name__, norm, "x", "weight", "eps")
    yield _for_tensors(mx.fast, "rope", rope, "a", "dims", "traditional", "base", "scale", "offset")
    attend = scaled_dot_product_attention
    yield _for_tensors(mx.fast, attend.__name__, attend, "q", "k", "v", "scale", "mask", "sinks")
    for name, own in _FORMULAS.items():
        yield _for_tensors(mx, name, _formula(own))
    for fast in (split, expand_dims, reshape, unflatten, clip, *_ROUTING):
        yield _for_tensors(mx, fast.__name__, fast)
    yield _for_any_of_ours(mx, "concatenate", concatenate)
    for name in ("stop_gradient", "contiguous"):
        yield _for_any_of_ours(mx, name, _recorded)


def _of_module(module: ModuleType) -> Iterator[Patch]:
    served.add(module)
    for name, value in list(vars(module).items()):
        if formula := _activations().get(id(value)):
            yield _for_tensors(module, name, functools.partial(elementwise, formula))
        elif name in _UNCOMPILED and type(value) is _COMPILED:
            # MLX keeps no reference to the plain function that Python can reach.
            parts = value.__code__, value.__globals__, name, value.__defaults__, value.__closure__
            yield _for_any_of_ours(module, name, FunctionType(*parts))
        elif name in _SCANS and _SCAN_FILES.fullmatch(module.__name__):
            yield _for_tensors(module, name, _SCANS[name])
    if module.__name__ == "mlx_vlm.models.cache":
        parameters = "index", "source", "width"
        yield _for_any_of_ours(module.ArraysCache, "update_window", keep_window, *parameters)


def patches(classes: Iterable[type]) -> list[Patch]:
    """Those not yet given. The files that define `classes` hold their own activations."""
    found = [] if served else list(_of_mlx())
    names = {base.__module__ for kind in classes for base in kind.__mro__}
    names |= {"mlx.nn", "mlx.nn.layers.activations", "mlx_vlm.models.cache"}
    names |= set(filter(_SCAN_FILES.fullmatch, list(sys.modules)))
    for module in {sys.modules[name] for name in names & sys.modules.keys()} - served:
        found += _of_module(module)
    return found


# Tensors' own methods whose kernels are built on Tensors, and whose method each falls back on.
_METHODS: list[tuple[type, type, str, Callable[..., Any]]] = [
    *((kind, mx.array, "sum", routing.sum) for kind in HELD),
    *((kind, mx.array, "__matmul__", layers.times_transposed) for kind in HELD),
    (Tensor, Tensor, "__getitem__", routing.lookup),
]
for _kind, _base, _name, _fast in _METHODS:
    setattr(_kind, _name, _dispatching(getattr(_base, _name), _fast))
