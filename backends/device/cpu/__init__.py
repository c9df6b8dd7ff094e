"""The fast path for Linux CPUs: native kernels behind the operations that models are made of."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.cpu import functions, layers, pages
from mlx_driver.backends.device.cpu.kernels import dots, jit
from mlx_driver.backends.device.cpu.ops import CpuOps
from mlx_driver.backends.device.cpu.tensor import FLOATS
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.patch import Patch


def _arrays(modules: list[nn.Module]) -> list[mx.array]:
    return [x for module in modules for x in module.values() if type(x) is mx.array]


def accelerate(model: nn.Module, apply: Callable[[list[Patch]], None]) -> Ops:
    """Give `model`, whose weights are evaluated, kernels. Other models compute as before."""
    if jit.host() is None:
        return Ops()
    modules = model.modules()
    apply(functions.patches({type(module) for module in modules}))
    floats = [x for x in _arrays(modules) if x.dtype in FLOATS]
    dtype = max(floats, key=lambda x: x.nbytes).dtype if floats else mx.float32
    for module in modules:
        layers.convert(module, dtype)
    pages.enlarge(arrays := _arrays(modules))
    narrow = max(arrays, key=lambda x: x.nbytes).dtype != mx.float32
    return CpuOps(narrow, rounded=dtype == mx.bfloat16 and dots.has_bfloat16(jit.target()))
