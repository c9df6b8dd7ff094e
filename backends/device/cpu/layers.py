"""Gives a model's weighted layers kernels, by changing the class of each instance."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.layers import distributed

from mlx_driver.backends.device.cpu import rope, routing, scans
from mlx_driver.backends.device.cpu.kernels import matmul, recurrent, tiling
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.jit import target
from mlx_driver.backends.device.cpu.recording import Integers, launch, needs_values
from mlx_driver.backends.device.cpu.tensor import (
    FLOATS,
    address,
    adopt,
    empty,
    evaluated,
    rows,
)

Fast = Callable[..., mx.array | None]


@functools.cache
def _zeros(count: int) -> mx.array:
    return mx.array(np.zeros(count, np.float32))


class Weights:
    """A layer's weights as a matrix. Experts' matrices follow one another."""

    def __init__(self, layer: nn.Module) -> None:
        self.sources = _sources(layer)
        weight, _, _, bias = self.sources
        self.matrix: matmul.Matrix | None = None
        flat = isinstance(layer, nn.Conv1d | nn.Conv2d)
        rows = len(weight) if flat else math.prod(weight.shape[:-1])
        if not weight.size or (bias is not None and bias.size != rows):
            return
        if (form := _format(layer)) is None:
            return
        _make_contiguous(layer)
        self.sources = _sources(layer)
        depth = weight.nbytes * 8 // form.bits // rows
        if bias is None or isinstance(layer, _REDUCING):
            bias = _zeros(rows)
        parts = [*self.sources[:3], mx.contiguous(bias.astype(mx.float32))]
        # Objects of their own, so that the memory outlives an update of the layer's arrays.
        self._held = [None if x is None else x.astype(x.dtype) for x in parts]
        addresses = (0 if x is None else address(x) for x in self._held)
        experts = 1 if flat else math.prod(weight.shape[:-2])
        self.matrix = matmul.Matrix(form, rows // experts, depth, *addresses)._replace(
            experts=experts
        )


def _format(layer: nn.Module) -> Format | None:
    weight, scales, biases, _ = _sources(layer)
    if scales is None:
        plain = weight.dtype in FLOATS
        return Format(FLOATS[weight.dtype], weight.itemsize * 8) if plain else None
    mode = getattr(layer, "mode", "affine")
    if mode == "affine":
        if biases is None or (biases.dtype, biases.size) != (scales.dtype, scales.size):
            return None
        dtype = FLOATS.get(scales.dtype)
    else:
        known = mode in ("mxfp4", "mxfp8", "nvfp4") and layer.get("global_scale") is None
        dtype = layer.__dict__["_dtype"] if known and scales.dtype == mx.uint8 else None
    bits, group = layer.bits or 4, layer.group_size or 64
    whole = weight.shape[-1] % bits == 0 and scales.size * group * bits == weight.nbytes * 8
    return Format(dtype, bits, group, mode) if dtype and whole else None


def _make_contiguous(layer: nn.Module) -> None:
    """Some models transpose their weights as they load them."""
    for name in ("weight", "scales", "biases"):
        if layer.get(name) is not None and not memoryview(layer[name]).c_contiguous:
            layer[name] = mx.contiguous(layer[name])
            mx.eval(layer[name])


def _sources(layer: nn.Module) -> tuple[Any, ...]:
    return layer["weight"], layer.get("scales"), layer.get("biases"), layer.get("bias")


def _matrix(layer: nn.Module) -> matmul.Matrix | None:
    weights: Weights | None = layer.__dict__.get("_cpu")
    if weights is None or not all(map(operator.is_, weights.sources, _sources(layer))):
        weights = layer.__dict__["_cpu"] = Weights(layer)
    return weights.matrix


def _fits(matrix: matmul.Matrix, x: mx.array) -> bool:
    deep = matmul.MIN_DEPTH <= matrix.depth <= matmul.MAX_DEPTH
    return deep and matrix.experts <= tiling.MAX_EXPERTS and x.shape[-1:] == (matrix.depth,)


def _product(matrix: matmul.Matrix, given: mx.array, owner: Any) -> Any:
    if not _fits(matrix, given) or (x := adopt(given)) is None:
        return None
    x, stride = rows(x)
    y = empty((*x.host.shape[:-1], matrix.rows))
    launch(functools.partial(matrix.times, x.pointer, stride, y.pointer), x.host.shape[:-1], owner)
    return y


def _linear(layer: nn.Module, x: mx.array) -> Any:
    matrix = _matrix(layer)
    return matrix and _product(matrix, x, layer.__dict__["_cpu"])


def times_transposed(x: mx.array, transposed: Any) -> Any:
    """`x @ weights.T`, which is how some routers apply weights that are in no layer."""
    if type(transposed) is not mx.array or transposed.ndim != 2 or transposed.dtype not in FLOATS:
        return None
    if not (transposed.size and evaluated(weights := transposed.T)):
        return None
    if not memoryview(weights).c_contiguous:  # type: ignore[arg-type]
        return None
    form, bias = Format(FLOATS[weights.dtype], weights.itemsize * 8), _zeros(len(weights))
    matrix = matmul.Matrix(
        form, len(weights), len(transposed), address(weights), 0, 0, address(bias)
    )
    return _product(matrix, x, weights)


def _reducing(layer: nn.Module, x: mx.array) -> Any:
    needs_values("a sum across shards")
    if (y := _linear(layer, x)) is None:
        return None
    y = mx.distributed.all_sum(y, group=layer.group)
    return y + layer["bias"] if "bias" in layer else y


def _integers(x: Any) -> bool:
    return isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.integer) and x.size > 0


def _embedding(layer: nn.Module, tokens: Any) -> Any:
    if (matrix := _matrix(layer)) is None or not _integers(tokens) or not evaluated(tokens):
        return None
    ids = tokens.host if type(tokens) is Integers else np.asarray(tokens)
    if ids.dtype != np.int32 or not ids.flags.c_contiguous:
        ids = np.ascontiguousarray(ids.astype(np.int64).clip(-(2**31), 2**31 - 1), np.int32)
    y = empty((*tokens.shape, matrix.depth))
    launch(matrix.take(address(ids), y.pointer), ids.shape, layer.__dict__["_cpu"], ids)
    return y


def _patches(layer: nn.Module, x: mx.array) -> Any:
    """A convolution whose windows tile the image is a matrix product."""
    _, high, wide, channels = layer["weight"].shape
    plain = not any(layer.padding) and layer.dilation in (1, (1, 1)) and layer.groups == 1
    if not plain or tuple(layer.stride) != (high, wide) or x.ndim != 4 or x.shape[3] != channels:
        return None
    batch, down, across = len(x), x.shape[1] // high, x.shape[2] // wide
    x = x[:, : down * high, : across * wide].reshape(batch, down, high, across, wide * channels)
    return _linear(layer, x.swapaxes(2, 3).reshape(batch, down, across, high * wide * channels))


def _depthwise(layer: nn.Module, x: Any) -> Any:
    channels, taps, inputs = layer["weight"].shape
    plain = (layer.stride, layer.padding, layer.dilation) == (1, 0, 1)
    if not plain or layer.groups != channels or inputs > 1:
        return None
    if channels % target().lanes or taps > recurrent.MAX_TAPS:
        return None
    matrix = _matrix(layer)
    return matrix and scans.convolve(x, matrix, layer.__dict__["_cpu"])


def _experts(layer: nn.Module, given: mx.array, indices: Any, sorted_indices: bool = False) -> Any:
    """The input is [..., 1, depth]. Its leading axes broadcast against the experts' `indices`."""
    matrix = _matrix(layer)
    if matrix is None or not _fits(matrix, given) or given.shape[-2:-1] != (1,):
        return None
    shape = np.broadcast_shapes(given.shape[:-2], indices.shape)
    if indices.shape != shape:
        indices = mx.broadcast_to(indices, shape)
    if given.shape[:-2] not in (shape, (*shape[:-1], 1)):
        given = mx.broadcast_to(given, (*shape, 1, matrix.depth))
    if (ids := routing.as_ids(indices)) is None or (x := adopt(given)) is None:
        return None
    if ids[0] is not None and not 0 <= ids[0].min() <= ids[0].max() < matrix.experts:
        raise IndexError("the router chose an expert that the model does not have")
    (x, stride), y = rows(x), empty((*shape, 1, matrix.rows))
    routes = matmul.Routes(ids[1], math.prod(shape) // math.prod(x.shape[:-1]))
    commands = functools.partial(matrix.times, x.pointer, stride, y.pointer, routes=routes)
    launch(commands, x.shape[:-1], layer.__dict__["_cpu"], ids)
    return y


def _switch(layer: nn.Module, given: mx.array, indices: Any, *rest: Any, **options: Any) -> Any:
    """A block of experts, without the sorting that MLX needs and the kernels do for themselves."""
    if any(x is not None for x in (*rest, *options.values())) or (x := adopt(given)) is None:
        return None
    x = x.reshape((*x.shape[:-1], 1, 1, x.shape[-1]))
    if "fc1" in layer:
        return layer.fc2(layer.activation(layer.fc1(x, indices)), indices).squeeze(-2)
    hidden = layer.activation(layer.up_proj(x, indices), layer.gate_proj(x, indices))
    return layer.down_proj(hidden, indices).squeeze(-2)


def _adopting(stock: Callable[..., mx.array]) -> Fast:
    """For a layer that only calls a function which has a kernel for Tensors."""

    def method(layer: nn.Module, x: mx.array, *rest: Any, **options: Any) -> mx.array:
        tensor = adopt(x)
        return stock(layer, x if tensor is None else tensor, *rest, **options)

    return method


_REDUCING = distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear
_FAST: dict[Any, Fast] = {
    nn.Linear.__call__: _linear,
    nn.QuantizedLinear.__call__: _linear,
    nn.Embedding.as_linear: _linear,
    nn.QuantizedEmbedding.as_linear: _linear,
    distributed.AllToShardedLinear.__call__: _linear,
    distributed.QuantizedAllToShardedLinear.__call__: _linear,
    nn.Embedding.__call__: _embedding,
    nn.QuantizedEmbedding.__call__: _embedding,
    nn.Conv1d.__call__: _depthwise,
    nn.Conv2d.__call__: _patches,
    **{kind.__call__: _reducing for kind in _REDUCING},
    **{kind.__call__: _adopting(kind.__call__) for kind in (nn.RMSNorm, nn.LayerNorm, nn.RoPE)},
}
# Known by name, since mlx-vlm may not be installed.
_LIBRARIES = ("mlx_lm.models.", "mlx_vlm.models.")
_NAMED: dict[str, Fast] = {
    "SwitchLinear.__call__": _experts,
    "QuantizedSwitchLinear.__call__": _experts,
    "SwitchGLU.__call__": _switch,
    "SwitchMLP.__call__": _switch,
    "MRoPERotaryEmbedding.apply_rotary": rope.multimodal,
    "Qwen3_5GatedDeltaNet._causal_conv1d_decode": lambda layer, x: layer.conv1d(x),
}


def _either(fast: Fast, stock: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def method(*arguments: Any, **options: Any) -> mx.array:
        result = fast(*arguments, **options)
        return stock(*arguments, **options) if result is None else result

    return method


@functools.cache
def _accelerated(kind: type) -> type:
    """Only stock methods are replaced: a subclass that has its own keeps it."""
    methods = {}
    for name in ("__call__", "as_linear", "apply_rotary", "_causal_conv1d_decode"):
        stock: Any = getattr(kind, name, None)
        named = getattr(stock, "__module__", "").startswith(_LIBRARIES)
        if fast := _NAMED.get(stock.__qualname__) if named else _FAST.get(stock):
            methods[name] = _either(fast, stock)
    return (
        type(kind.__name__, (kind,), methods | {"__module__": kind.__module__}) if methods else kind
    )


def convert(layer: nn.Module, dtype: mx.Dtype) -> None:
    """`dtype` is the one in which MLX would run the model."""
    if (kind := _accelerated(type(layer))) is not type(layer):
        layer.__class__ = kind
        layer.__dict__["_dtype"] = FLOATS[dtype]
        _make_contiguous(layer)
        if hasattr(layer, "apply_rotary") and layer.style in rope.STYLES:
            # As on Metal, the model then gives each layer positions, and not cosines and sines.
            layer.fused_apply, layer.__dict__["_compiled_apply"] = True, {}
    if any(part in type(layer).__name__.lower() for part in ("norm", "router")):
        # Their few weights are widened once, instead of at each call.
        for name, value in list(layer.items()):
            if type(value) is mx.array and value.ndim == 1 and (tensor := adopt(value)) is not None:
                mx.eval(tensor)
                layer[name] = tensor
