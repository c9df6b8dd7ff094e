"""Keeps a model from projecting tokens whose logits nobody reads onto its whole vocabulary."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.ops import Ops


class Head:
    """While `wanted` is set, the next projection takes only those tokens, and clears it."""

    def __init__(self, model: nn.Module, vocab_size: int, ops: Ops) -> None:
        self.wanted: Sequence[int] | None = None
        self._ops = ops
        self._inputs: list[mx.array] | None = None
        for path, module in model.named_modules():
            weight = module.get("weight")
            inside_a_layer = any(part.isdigit() for part in path.split("."))
            if weight is None or inside_a_layer or weight.ndim != 2 or len(weight) != vocab_size:
                continue
            self._intercept(module, "as_linear" if hasattr(module, "as_linear") else "__call__")

    def tap(self) -> Callable[[], list[mx.array]]:
        """From now on the projection's input is kept, for the function returned to take."""
        inputs: list[mx.array] = []
        self._inputs = inputs
        return lambda: [inputs.pop()] if inputs else []

    def _intercept(self, module: nn.Module, name: str) -> None:
        kind = type(module)
        project = getattr(kind, name)

        def picking(layer: nn.Module, x: mx.array) -> Any:
            wanted, self.wanted = self.wanted, None
            if self._inputs is not None:
                self._inputs[:] = [x]
            if wanted and x.shape[0] == 1:  # An encoder-decoder model has fewer than it was given.
                wanted = [min(at, x.shape[1] - 1) for at in wanted]
            return project(layer, x if wanted is None else self._ops.pick(x, wanted))

        # Module.__setattr__ would take the class for a parameter.
        object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {name: picking}))
