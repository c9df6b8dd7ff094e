"""An mx.array whose values are already computed, and whose place in memory is known.

Asking MLX to evaluate anything costs more than most kernels of a decode step. So kernels run at
once and pass each other Tensors. A Tensor is also a true mx.array with the same values, so whatever
has no kernel here simply runs in MLX, and the next kernel evaluates the result.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.cpu.kernels import pool, rowwise

FLOATS = {mx.float32: "float32", mx.bfloat16: "bfloat16", mx.float16: "float16"}
_ZERO = np.zeros(1 << 22, np.float32)  # Never written, so its pages take no memory.


def address(view: NDArray[Any]) -> int:
    return view.ctypes.data


def memory(x: mx.array) -> NDArray[np.uint8]:
    """The bytes of a contiguous array."""
    return np.frombuffer(x, np.uint8)  # type: ignore[call-overload,no-any-return]


class Tensor(mx.array):
    """`view` holds the float32 values, from address `at`. Neither changes under a Tensor's alias."""

    __slots__ = ("at", "view")
    view: NDArray[np.float32]
    at: int

    def rows(self) -> tuple["Tensor", int, int]:
        """The same values as evenly spaced dense rows: a Tensor, its stride, its count of rows."""
        view = self.view
        count = view.size // view.shape[-1]
        if view.flags.c_contiguous:
            return self, view.shape[-1] * 4, count
        if view.strides[-1] == 4 and (flat := _reshaped(view, (count, -1))) is not None:
            return self, flat.strides[0], count
        return self.dense().rows()

    def dense(self) -> "Tensor":
        """The same values, contiguous."""
        if self.view.flags.c_contiguous:
            return self
        out = empty(self.view.shape)
        np.copyto(out.view, self.view)
        return out

    def reshape(self, *shape: Any, **options: Any) -> mx.array:
        real = mx.array.reshape(self, *shape, **options)
        view = _reshaped(self.view, real.shape)
        return self.dense().reshape(real.shape) if view is None else wrap(real, view, self.at)

    def flatten(self, *axes: Any, **options: Any) -> mx.array:
        return self.reshape(mx.array.flatten(self, *axes, **options).shape)

    def squeeze(self, *axes: Any, **options: Any) -> mx.array:
        return self.reshape(mx.array.squeeze(self, *axes, **options).shape)

    def transpose(self, *axes: Any, **options: Any) -> mx.array:
        return wrap(mx.array.transpose(self, *axes, **options), self.view.transpose(*axes), self.at)

    def swapaxes(self, a: int, b: int, /, **options: Any) -> mx.array:  # type: ignore[override]
        return wrap(mx.array.swapaxes(self, a, b, **options), self.view.swapaxes(a, b), self.at)

    def astype(self, dtype: mx.Dtype, *rest: Any, **options: Any) -> mx.array:
        """Activations stay float32 where a model narrows them to its weights' type."""
        if dtype in FLOATS:
            return wrap(self, self.view, self.at)
        return mx.array.astype(self, dtype, *rest, **options)

    def __getitem__(self, index: Any) -> mx.array:
        real = mx.array.__getitem__(self, index)
        parts = index if type(index) is tuple else (index,)
        if real.ndim and real.size and all(map(_is_basic, parts)):
            view = self.view[index]
            return wrap(real, view, address(view))
        return real

    def _changed(self, to: mx.array | None = None) -> None:
        """Follow an update in place. MLX gives the array new memory, and so does this."""
        if type(to) is Tensor:
            self.view, self.at = to.view, to.at
        else:
            del self.view
            self.__class__ = _Stale  # type: ignore[assignment]


class _Stale(mx.array):
    """What a Tensor becomes when MLX updates it: an ordinary lazy array."""

    __slots__ = ("at", "view")


def _is_basic(index: Any) -> bool:
    if type(index) is slice:
        ends = index.start, index.stop
        return index.step is None and all(end is None or type(end) is int for end in ends)
    return index is None or index is Ellipsis or type(index) is int


def _reshaped(view: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float32] | None:
    try:
        return view.reshape(shape, copy=False)
    except ValueError:
        return None


def wrap(real: mx.array, view: NDArray[np.float32], at: int) -> Tensor:
    tensor = Tensor(real)
    tensor.view, tensor.at = view, at
    return tensor


def zeros(shape: tuple[int, ...], kind: type = np.float32) -> NDArray[Any]:
    """Zeros to be read only."""
    if math.prod(shape) <= _ZERO.size:
        return np.ndarray(shape, kind, _ZERO)
    return np.zeros(shape, kind)


def empty(shape: tuple[int, ...]) -> Tensor:
    """A Tensor for a kernel to fill. Copying is MLX's one way to allocate without evaluating."""
    owner = mx.array(zeros(shape))
    view = np.asarray(owner)
    return wrap(owner, view, address(view))


def evaluated(x: mx.array) -> bool:
    """Evaluate `x`, unless mx.compile is tracing it."""
    try:
        mx.eval(x)
    except ValueError as error:
        if "function transformations" not in str(error) and "without a primitive" not in str(error):
            raise
        return False
    return True


def adopt(x: Any) -> Tensor | None:
    """`x` as a Tensor, if it can be one."""
    if type(x) is Tensor:
        return x
    if not (isinstance(x, mx.array) and x.dtype in FLOATS and x.size):
        return None
    owner = x.astype(mx.float32)  # A new object, which later updates of `x` leave alone.
    if not evaluated(owner):
        return None
    view = np.asarray(owner)
    return wrap(owner, view, address(view))


def elementwise(formula: str, a: Tensor, b: Any = 0.0) -> Tensor | None:
    """The named formula, if `b` is a number, one element, one row, or shaped as `a`."""
    shape = a.view.shape
    if not shape:
        return None
    operand, number, b_at, b_stride = "number", 0.0, 0, 0
    if type(b) in (int, float):
        number = b
    elif isinstance(b, mx.array) and b.ndim <= len(shape):
        same = b.shape == shape
        if (
            not (same or b.size == 1 or b.size == b.shape[-1] == shape[-1])
            or (b := adopt(b)) is None
        ):
            return None
        operand = "one" if b.size == 1 else "rows"
        if b.size > 1:
            b, b_stride, _ = b.rows()
        b_at, b_stride = b.at, b_stride if same else 0
    else:
        return None
    a, stride, rows = a.rows()
    y = empty(shape)
    tasks, each = pool.split(rows, shape[-1])
    arguments = a.at, stride, b_at, b_stride, number, y.at, rows, shape[-1], each
    pool.run(rowwise.elementwise((formula, operand), tasks, *arguments))
    return y


def _operator(formula: str, name: str) -> Callable[[Tensor, Any], mx.array]:
    stock = getattr(mx.array, name)

    def method(self: Tensor, other: Any) -> mx.array:
        result = elementwise(formula, self, other)
        return stock(self, other) if result is None else result

    return method


def _updater(name: str, formula: str | None) -> Callable[..., Any]:
    stock = getattr(mx.array, name)

    def method(self: Tensor, *arguments: Any) -> Any:
        result = elementwise(formula, self, *arguments) if formula else None
        returned = stock(self, *arguments)
        self._changed(result)
        return returned

    return method


for _name in ("add", "sub", "mul", "truediv"):
    setattr(Tensor, f"__{_name}__", _operator(_name, f"__{_name}__"))
    setattr(Tensor, f"__i{_name}__", _updater(f"__i{_name}__", _name))
for _name in ("add", "mul"):
    setattr(Tensor, f"__r{_name}__", _operator(_name, f"__r{_name}__"))
for _name in ("setitem", "ifloordiv", "imatmul", "imod", "ipow"):
    setattr(Tensor, f"__{_name}__", _updater(f"__{_name}__", None))
