"""The engine's operations on Metal and CUDA."""

import mlx.core as mx

from mlx_driver.backends.device.gpu.attention import PagedPlanner
from mlx_driver.backends.device.gpu.dialect import CUDA, METAL, Dialect
from mlx_driver.backends.device.gpu.trials import Verdicts
from mlx_driver.backends.device.ops import Function, Ops
from mlx_driver.backends.device.portable import Planner


def native_dialect() -> Dialect:
    return METAL if mx.metal.is_available() else CUDA


class GpuOps(Ops):
    """Attention is the portable path's, until a trial has given some passes to the kernel."""

    def __init__(self, dialect: Dialect, kernels: bool = True) -> None:
        self.dialect = dialect
        self.kernels = kernels  # Whether any may be tried.
        # cuDNN plans each shape of attention that it has not seen, for about 60 ms on an H100.
        self.fixed_shapes = dialect.name == "cuda"
        self.paged = PagedPlanner(dialect, self.fixed_shapes)
        self.verdicts = Verdicts()

    @property
    def attention(self) -> str:
        kernel = f"{self.dialect.name} kernel"
        if self.paged.alone == self.paged.batched:
            return kernel if self.paged.alone else "portable"
        return f"{kernel} for {'one sequence' if self.paged.alone else 'batches'}"

    def planner(self) -> Planner:
        return self.paged

    def fused(self, function: Function) -> Function:
        compiled: Function = mx.compile(function)  # type: ignore[assignment]
        return compiled
