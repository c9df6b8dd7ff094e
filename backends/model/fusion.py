"""Runs projections of the same input as one product. A decode step is bound by launches.

In a prefill, the parts of the result would be large and strided, and later kernels would copy them.
"""

import copy
from functools import cache
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn

FEW_TOKENS = 64

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


def _form(layer: nn.Module) -> Any:
    """What layers must have in common to be stacked."""
    arrays = {name: (x.dtype, x.shape[1:]) for name, x in layer.items()}
    return (
        type(layer),
        arrays,
        [getattr(layer, key, None) for key in ("bits", "group_size", "mode")],
    )


@cache
def _member_class(kind: type) -> type:
    alone = kind.__call__

    def call(layer: nn.Module, x: mx.array) -> Any:
        group, index = layer.__dict__["_group"]
        if x is group.input or (group.enabled and x.size <= FEW_TOKENS * x.shape[-1]):
            return group.take(index, x)
        return alone(layer, x)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


class Group:
    """The layers' weights become views of one stacked layer's, so they take no more memory."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.enabled = True
        self.input: mx.array | None = None
        self._untaken: dict[int, mx.array] = {}
        self._cuts = list(accumulate(len(layer["weight"]) for layer in layers[:-1]))
        self._whole = copy.copy(layers[0])
        for name in layers[0]:
            self._whole[name] = mx.concatenate([layer[name] for layer in layers])
            for layer, view in zip(layers, mx.split(self._whole[name], self._cuts), strict=True):
                layer[name] = view
        mx.eval(layers)
        mx.clear_cache()
        for index, layer in enumerate(layers):
            layer.__dict__["_group"] = self, index
            # Module.__setattr__ would take the class for a parameter.
            object.__setattr__(layer, "__class__", _member_class(type(layer)))

    def take(self, index: int, x: mx.array) -> mx.array:
        if x is not self.input or index not in self._untaken:
            # Parts left over were wasted: this model gives the layers different inputs.
            self.enabled = not self._untaken
            self.input, self._untaken = x, dict(enumerate(mx.split(self._whole(x), self._cuts, -1)))
        part = self._untaken.pop(index)
        if not self._untaken:
            self.input = None
        return part


def fuse(model: nn.Module) -> list[Group]:
    groups = []
    for module in model.get("language_model", model).modules():
        for names in _SIBLINGS:
            layers: list[Any] = [module.get(name) for name in names]
            plain = all(type(layer) in (nn.Linear, nn.QuantizedLinear) for layer in layers)
            if plain and all(_form(layer) == _form(layers[0]) for layer in layers):
                groups.append(Group(layers))
    return groups
