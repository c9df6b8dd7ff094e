"""Chooses the operations that a loaded model runs on."""

import sys

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.gpu.ops import GpuOps, native_dialect
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.model import patches
from mlx_driver.utils.settings import Settings


def choose_ops(model: nn.Module, settings: Settings) -> Ops:
    patches.for_attention()
    if "mlx_vlm.models.qwen3_5" in sys.modules and not settings.stock_ops:
        patches.for_recorded_states()
    if mx.default_device() == mx.gpu:
        # A trial's outcome may differ between ranks, which must all run the same passes.
        ops = GpuOps(native_dialect(), kernels=not (settings.stock_ops or settings.sharded))
        if ops.dialect.name == "cuda":
            patches.for_cuda(ops)
        return ops
    if settings.stock_ops or sys.platform != "linux":
        return Ops()
    return patches.for_cpu(model)
