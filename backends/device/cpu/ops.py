"""The engine's own operations, on kernels and numpy."""

from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.matmul import Matrix, arithmetic
from mlx_driver.backends.device.cpu.packed import CpuTextPasses
from mlx_driver.backends.device.cpu.recording import active, launch
from mlx_driver.backends.device.cpu.replay import Replayer
from mlx_driver.backends.device.cpu.storage import CpuStorage
from mlx_driver.backends.device.cpu.tensor import (
    FLOATS,
    Tensor,
    address,
    adopt,
    dense,
    empty,
)
from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.device.ops import Model, Ops, Pass
from mlx_driver.backends.device.packed import TextPasses
from mlx_driver.backends.device.storage import Storage


class CpuOps(Ops):
    xp = np
    lazy = False
    fuses = False
    compiles = False
    replays = True
    prefill_chunk = 256
    shared_chunk = 64

    def __init__(self, narrow: bool, rounded: bool = False) -> None:
        """`narrow` keeps keys and values as float16, and `rounded` attends in bfloat16."""
        self._rounded = rounded
        self._dtype = mx.float16 if narrow else mx.float32
        self._replayer = Replayer()
        self.name = f"cpu-{arithmetic()}-{FLOATS[self._dtype]}"

    def replay(self, work: Pass, model: Model) -> Any:
        return self._replayer.run(work, model)

    def will_replay(self, mode: Hashable, tokens: int, logits: int) -> bool:
        return self._replayer.is_ready(mode, tokens, logits)

    def text_passes(self) -> TextPasses:
        return CpuTextPasses(self._rounded)

    @property
    def attention(self) -> str:
        return "cpu kernels"

    def storage(self, layouts: list[Layout]) -> Storage:
        return CpuStorage(layouts, self._rounded)

    def kv_dtype(self, produced: mx.Dtype) -> str:
        return FLOATS[self._dtype]

    def holds_scores(self, dim: int) -> bool:
        return False

    def array(self, x: Any) -> mx.array:
        return mx.array(x) if type(x) is Tensor else super().array(x)

    def logits(self, x: mx.array) -> Any:
        held = adopt(x)
        assert held is not None
        return dense(held).host

    def pick(self, x: mx.array, tokens: Sequence[int]) -> mx.array:
        if (held := adopt(x)) is None:
            return super().pick(x, tokens)
        recording, source, dim = active.recording, dense(held), x.shape[-1]
        ids = recording.wanted.host if recording else np.array(tokens, np.int32)
        y: Tensor = empty((1, len(ids), dim))
        states = Matrix(Format("float32", 32), x.size // dim, dim, source.pointer, 0, 0, 0)
        launch(states.take(address(ids), y.pointer), ids.shape)
        return y

    def top_k_floor(self, shifted: Any, counts: Any) -> Any:
        ranks = shifted.shape[-1] - counts[:, 0]
        floors = [np.partition(row, at)[at] for row, at in zip(shifted, ranks, strict=True)]
        return np.array(floors)[:, None]

    def top_p_floor(self, shifted: Any, shares: Any) -> Any:
        floors = np.full((len(shifted), 1), -np.inf, np.float32)
        for floor, row, share in zip(floors, shifted, shares[:, 0], strict=True):
            if share < 1:
                # The tokens below this have less than half of the mass that is to be left out.
                ordered = -np.sort(-row[~(row < np.log((1 - share) / len(row) / 2))])
                mass = np.exp(ordered)
                needed = np.cumsum(mass) - mass <= share * np.exp(row).sum()
                floor[0] = np.where(needed, ordered, 0).min()
        return floors
