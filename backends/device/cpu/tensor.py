"""The arrays that kernels pass each other.

Asking MLX to evaluate anything costs more than most kernels of a decode step. So kernels run at
once, on Tensors. A Tensor is also a true mx.array with the same values: whatever has no kernel here
simply runs in MLX, and the next kernel evaluates the result. While a pass is being recorded,
Symbols take their place.
"""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu.kernels import pool, rowwise
from mlx_driver.backends.device.cpu.recording import (
    Opaque,
    Unrecordable,
    active,
    launch,
    needs_values,
)

FLOATS = {mx.float32: "float32", mx.bfloat16: "bfloat16", mx.float16: "float16"}
_ZERO = np.zeros(1 << 22, np.float32)  # Never written, so its pages take no memory.


class Tensor(mx.array):
    """`host` holds the float32 values, from address `pointer`. A kernel writes them, once."""

    __slots__ = ("host", "pointer")
    host: NDArray[np.float32]
    pointer: int

    def reshape(self, *shape: Any, **options: Any) -> Any:
        real = mx.array.reshape(self, *shape, **options)
        view = _reshaped(self.host, real.shape)
        return (
            dense(self).reshape(real.shape) if view is None else _tensor(real, view, self.pointer)
        )

    def flatten(self, *axes: Any, **options: Any) -> Any:
        return self.reshape(mx.array.flatten(self, *axes, **options).shape)

    def squeeze(self, *axes: Any, **options: Any) -> Any:
        return self.reshape(mx.array.squeeze(self, *axes, **options).shape)

    def transpose(self, *axes: Any, **options: Any) -> Any:
        real = mx.array.transpose(self, *axes, **options)
        return _tensor(real, self.host.transpose(*axes), self.pointer)

    def swapaxes(self, *axes: Any, **options: Any) -> Any:
        real = mx.array.swapaxes(self, *axes, **options)
        return _tensor(real, self.host.swapaxes(*axes), self.pointer) if len(axes) == 2 else real

    def astype(self, dtype: mx.Dtype, *rest: Any, **options: Any) -> Any:
        """Activations stay float32 where a model narrows them to its weights' type."""
        if dtype in FLOATS:
            return _tensor(self, self.host, self.pointer)
        return mx.array.astype(self, dtype, *rest, **options)

    def __neg__(self) -> Any:
        return self * -1.0

    def __getitem__(self, index: Any) -> Any:
        real = mx.array.__getitem__(self, index)
        view = _sliced(self.host, index) if real.size else None
        return real if view is None else _tensor(real, view, view.ctypes.data)


class _Stale(mx.array):
    """What a Tensor becomes when MLX updates it in place: an ordinary lazy array."""

    __slots__ = ("host", "pointer")


class Symbol(Opaque):
    """A Tensor's place in memory, without its values."""

    __slots__ = ()

    def reshape(self, *shape: Any) -> "Symbol":
        view = _reshaped(self.host, shape[0] if len(shape) == 1 else shape)
        return Symbol(view, self.pointer) if view is not None else _copied(self).reshape(*shape)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> "Symbol":
        before, after = self.shape[:start_axis], self.shape[end_axis % self.ndim + 1 :]
        return self.reshape((*before, -1, *after))

    def squeeze(self, axis: Any = None) -> "Symbol":
        return Symbol(self.host.squeeze(axis), self.pointer)

    def transpose(self, *axes: Any) -> "Symbol":
        return Symbol(self.host.transpose(*axes), self.pointer)

    def swapaxes(self, a: int, b: int) -> "Symbol":
        return Symbol(self.host.swapaxes(a, b), self.pointer)

    def astype(self, dtype: mx.Dtype) -> "Symbol":
        if dtype not in FLOATS:
            raise Unrecordable(f"the model converts to {dtype}")
        return Symbol(self.host, self.pointer)

    def __getitem__(self, index: Any) -> "Symbol":
        if (view := _sliced(self.host, index)) is None:
            raise Unrecordable("the model gathers")
        return Symbol(view, view.ctypes.data)

    def __neg__(self) -> Any:
        return elementwise("mul", self, -1.0)

    def split(self, *arguments: Any, **options: Any) -> Any:
        return mx.split(self, *arguments, **options)  # type: ignore[arg-type]

    @property
    def at(self) -> "_Part":
        return _Part(self, ...)


@dataclass(eq=False)
class _Part:
    """`x.at[index].multiply(factor)`, which is how scaled RoPE treats its input."""

    whole: Symbol
    where: Any

    def __getitem__(self, where: Any) -> "_Part":
        return _Part(self.whole, where)

    def multiply(self, factor: Any) -> Any:
        result, scaled = _copied(self.whole), self.whole[self.where] * factor
        _copy(result[self.where].host, scaled.host)
        return result


Held = Tensor | Symbol
HELD = (Tensor, Symbol)


def _tensor(real: mx.array, view: NDArray[np.float32], at: int) -> Tensor:
    tensor = Tensor(real)
    tensor.host, tensor.pointer = view, at
    return tensor


def _sliced(view: NDArray[np.float32], index: Any) -> NDArray[np.float32] | None:
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            ends = part.start, part.stop
            if part.step is not None or any(e is not None and type(e) is not int for e in ends):
                return None
        elif not (part is None or part is Ellipsis or type(part) is int):
            return None
    try:
        result = view[index]
    except IndexError:  # MLX does not check bounds, and models may rely on that.
        return None
    return result if result.ndim and result.size else None


def _reshaped(view: NDArray[np.float32], shape: Any) -> NDArray[np.float32] | None:
    try:
        return view.reshape(shape, copy=False)
    except ValueError:
        return None


def address(x: Any) -> int:
    """Of a contiguous array, MLX's or numpy's."""
    return ctypes.addressof(ctypes.c_char.from_buffer(x))


def zeros(shape: tuple[int, ...], kind: type = np.float32) -> NDArray[Any]:
    """Zeros that are only to be read."""
    if math.prod(shape) <= _ZERO.size:
        return np.ndarray(shape, kind, _ZERO)
    return np.zeros(shape, kind)


def empty(shape: tuple[int, ...]) -> Any:
    """For a kernel to fill. Copying is MLX's one way to allocate without evaluating."""
    if (recording := active.recording) is not None:
        return Symbol(*recording.arena.take(shape))
    owner = mx.array(zeros(shape))
    view = np.asarray(owner)
    return _tensor(owner, view, address(view))


def evaluated(x: mx.array) -> bool:
    """Evaluate `x`, unless mx.compile is tracing it."""
    try:
        mx.eval(x)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def adopt(x: Any) -> Held | None:
    """`x` in the form that kernels read, if it has one. Every operand comes through here."""
    if type(x) is Symbol:
        return x
    if type(x) is not Tensor:
        if not (isinstance(x, mx.array) and x.dtype in FLOATS and x.size):
            return None
        owner = x.astype(mx.float32)  # A new object, which later updates of `x` leave alone.
        if not evaluated(owner):
            return None
        view = np.asarray(owner)
        x = _tensor(owner, view, view.ctypes.data)
    if (recording := active.recording) is not None:
        recording.constants.append(x.host)
    return x  # type: ignore[no-any-return]


def _copy(target: NDArray[np.float32], source: NDArray[np.float32]) -> None:
    ones = tuple(axis for axis, size in enumerate(source.shape[:-1]) if size == 1)
    target, source = target.squeeze(ones), source.squeeze(ones)
    while source.ndim > 3:
        a, b = (_reshaped(view, (-1, *source.shape[2:])) for view in (target, source))
        if a is None or b is None:
            break
        target, source = a, b
    if source.ndim > 3 and source.size > 4096 * len(source) and active.recording is None:
        for pair in zip(target, source, strict=True):
            _copy(*pair)
        return
    if source.strides[-1:] != (4,) or source.ndim > 3:
        needs_values("a transposing copy")
        np.copyto(target, source)
        return
    x, y = (view[(None,) * (3 - view.ndim)] for view in (source, target))
    outer, inner, width = x.shape
    places = (n for view in (x, y) for n in (view.ctypes.data, *view.strides[:2]))
    launch(pool.by_rows(rowwise.copy, (), width, *places, inner, width), (outer, inner))


def _copied(x: Held) -> Any:
    adopt(x)
    y = empty(x.host.shape)
    _copy(y.host, x.host)
    return y


def concatenated(parts: list[Held], axis: int) -> Any:
    shape, sizes = list(parts[0].shape), [part.shape[axis] for part in parts]
    shape[axis] = sum(sizes)
    y, done = empty(tuple(shape)), 0
    for part, size in zip(parts, sizes, strict=True):
        _copy(y.host[(slice(None),) * axis + (slice(done, done + size),)], part.host)
        done += size
    return y


def dense(x: Held) -> Any:
    """The same values, contiguous."""
    return x if x.host.flags.c_contiguous else _copied(x)


def by_head(x: Held) -> Held:
    """[batch, heads, length, dim] with each head's vector dense."""
    return x if x.host.strides[3] == 4 else dense(x)


def rows(x: Held) -> tuple[Held, int]:
    """The same values as evenly spaced dense rows, with their stride."""
    view = x.host
    if view.flags.c_contiguous:
        return x, view.shape[-1] * 4
    if view.strides[-1] == 4 and (flat := _reshaped(view, (-1, view.shape[-1]))) is not None:
        return x, flat.strides[0]
    return rows(_copied(x))


def elementwise(formula: str, first: Held, b: Any = 0.0) -> Any:
    """The named formula, if `b` is a number, one element, one row, one column, or like `first`."""
    shape = first.host.shape
    if not shape or (a := adopt(first)) is None:
        return None
    operand, number, b_at, b_stride = "number", 0.0, 0, 0
    if type(b) in (int, float):
        number = b
    elif isinstance(b, mx.array) and b.ndim <= len(shape):
        by_row = b.shape[:-1] == shape[:-1] and b.shape[-1:] in (shape[-1:], (1,))
        fits = by_row or b.size == 1 or b.size == b.shape[-1] == shape[-1]
        if not fits or (b := adopt(b)) is None:
            return None
        operand = "one" if b.shape[-1:] in ((), (1,)) else "rows"
        if b.size > 1:
            b, b_stride = rows(b)
        b_at, b_stride = b.pointer, b_stride if by_row else 0
    else:
        return None
    a, stride = rows(a)
    y = empty(shape)
    arguments = a.pointer, stride, b_at, b_stride, number, y.pointer, shape[-1]
    launch(pool.by_rows(rowwise.elementwise, (formula, operand), shape[-1], *arguments), shape[:-1])
    return y


def _operator(name: str, formula: str) -> Callable[[Any, Any], Any]:
    stock = getattr(mx.array, name)

    def method(self: Any, other: Any) -> Any:
        if type(other) in HELD and other.size > self.size and formula in ("add", "mul"):
            self, other = other, self
        result = elementwise(formula, self, other)
        return stock(self, other) if result is None else result

    return method


def _updater(name: str, formula: str | None) -> Callable[..., Any]:
    """MLX gives an updated array new memory, and so does this."""
    stock = getattr(mx.array, name)

    def method(self: Any, *arguments: Any) -> Any:
        result = elementwise(formula, self, *arguments) if formula else None
        if type(self) is not Symbol or result is None:
            needs_values(name)
            stock(self, *arguments)
        if result is None:
            del self.host
            self.__class__ = _Stale
        else:
            self.host, self.pointer = result.host, result.pointer
        return self

    return method


for _kind in HELD:
    for _name in ("add", "sub", "mul", "truediv"):
        setattr(_kind, f"__{_name}__", _operator(f"__{_name}__", _name))
        setattr(_kind, f"__i{_name}__", _updater(f"__i{_name}__", _name))
        _reflected = _name if _name in ("add", "mul") else f"r{_name}"
        setattr(_kind, f"__r{_name}__", _operator(f"__r{_name}__", _reflected))
    for _name in ("setitem", "ifloordiv", "imatmul", "imod", "ipow"):
        setattr(_kind, f"__{_name}__", _updater(f"__{_name}__", None))
