"""Estimates of the memory that a sequence and a forward pass take, besides KV blocks."""

import sys

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.attention import MOST_SCORES
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.kv.recurrent import RecurrentState

CHOSEN_EXPERTS = 8
LAYERS_IN_FLIGHT = 2  # A GPU frees a layer's arrays a little after it has computed them.
_FLOAT = 4


class Footprint:
    def __init__(
        self,
        model: nn.Module,
        ops: Ops,
        pool: StatePool,
        sample: RecurrentState | None,
        handles: bool = False,
    ) -> None:
        """`sample` is the recurrent state of a few tokens. With `handles`, the device attends."""
        self._fixed = sample.nbytes if sample else 0
        self._growing: list[tuple[int | None, int]] = []  # Keys that the model keeps itself.
        for cache in sample.caches if sample else ():
            if getattr(cache, "keys", None) is not None:
                window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
                each = sum(x.nbytes // x.shape[2] for x in (cache.keys, cache.values))
                self._growing.append((window and window + ops.prefill_chunk, each))
        widest = heads = 1
        for path, module in model.get("language_model", model).named_modules():
            weight = module.get("weight")
            if isinstance(weight, mx.array) and any(part.isdigit() for part in path.split(".")):
                experts = min(len(weight), CHOSEN_EXPERTS) if weight.ndim == 3 else 1
                widest = max(widest, experts * weight.shape[-2] if weight.ndim > 1 else 0)
            counts = (n for name, n in vars(module).items() if name.endswith("heads"))
            heads = max([heads, *(n for n in counts if isinstance(n, int))])
        # A gate, what it gates, their product, and the narrower arrays around them.
        self._token = 4 * widest * _FLOAT
        layouts = [layer.layout for layer in pool.layers]
        dim = max((layout.dims[0] for layout in layouts), default=0)
        attends_itself = bool(self._growing or (layouts and not handles))
        self._heads = heads if attends_itself or (layouts and ops.holds_scores(dim)) else 0
        self._most_scores = sys.maxsize if attends_itself else MOST_SCORES
        # Keys that are gathered, at worst unpacked.
        copied = max((x.heads * sum(x.dims) * _FLOAT // 2 for x in layouts), default=0)
        self._key = copied if ops.lazy else 0

    def recurrent(self, length: int) -> int:
        """Of one sequence's state outside the KV blocks."""
        return self._fixed + sum(min(length, most or length) * each for most, each in self._growing)

    def temporaries(self, queries: int, keys: int) -> int:
        """Of a pass in which so many tokens attend to so many positions."""
        scores = min(self._heads * queries * keys, self._most_scores)
        return LAYERS_IN_FLIGHT * (queries * self._token + scores * _FLOAT + keys * self._key)
