"""Linear layers whose weights lie in panels, which suits the short passes of an encoder."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_driver.backends.device.cpu import pages
from mlx_driver.backends.device.cpu.kernels import float_product, panels, pool
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.jit import target
from mlx_driver.backends.device.cpu.recording import launch
from mlx_driver.backends.device.cpu.tensor import address, adopt, empty, rows

_BFLOAT16 = Format("bfloat16", 16)


class _Transposed(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        weight = layer["weight"]
        self._rounded, self._rows = weight.dtype == mx.bfloat16, len(weight)
        elements = np.frombuffer(weight, np.uint32).reshape(self._rows, -1)
        self._depth = elements.shape[1]
        bands = elements.reshape(-1, panels.panel_rows(), self._depth)
        self.panels = mx.array(np.ascontiguousarray(bands.swapaxes(1, 2)))
        self.bias = mx.contiguous(layer.get("bias", mx.zeros(self._rows)).astype(mx.float32))

    def __call__(self, given: mx.array) -> Any:
        held = adopt(given)
        assert held is not None
        (x, stride), tokens = rows(held), held.shape[:-1]
        if self._rounded:
            packed, width = empty((*tokens, self._depth)), 2 * self._depth
            arguments = x.pointer, stride, packed.pointer, 4 * self._depth, width
            launch(pool.by_rows(float_product.pack, (_BFLOAT16,), width, *arguments), tokens)
            x, stride = packed, 4 * self._depth
        y = empty((*tokens, self._rows))
        operands = x.pointer, stride, address(self.panels), address(self.bias), y.pointer
        launch(panels.times(self._rounded, *operands, self._rows, self._depth), tokens)
        return y


def _suits(layer: Any) -> bool:
    if not isinstance(layer, nn.Linear):
        return False
    (count, depth), dtype = layer["weight"].shape, layer["weight"].dtype
    pairs = dtype == mx.bfloat16 and float_product.rounds(target(), _BFLOAT16)
    whole = count % panels.panel_rows() == depth % (2 * target().lanes) == 0
    return whole and (pairs or dtype == mx.float32)


def transpose_layers(model: nn.Module) -> None:
    """One at a time, so that each layer's old weights are freed before the next's are copied."""
    made = []
    for parent in [each for each in model.modules() if not isinstance(each, nn.Linear)]:
        for name in [name for name, layer in parent.items() if _suits(layer)]:
            parent[name] = layer = _Transposed(parent[name])
            made.append(layer.panels)
    pages.enlarge(made)
