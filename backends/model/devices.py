"""Chooses the operations that a loaded model runs on."""

import sys

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.ops import Ops
from mlx_driver.utils.settings import Settings


def choose_ops(model: nn.Module, settings: Settings) -> Ops:
    if settings.stock_ops or sys.platform != "linux" or mx.default_device() != mx.cpu:
        return Ops()
    from mlx_driver.backends.device.cpu import accelerate

    return accelerate(model)
