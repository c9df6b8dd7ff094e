"""One rank's shard of a model, and of its machine. Every rank loads its shard the same way."""

import os
import sys

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.model.base import Backend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.fingerprint import fingerprint
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as
from mlx_driver.utils.settings import Settings


def set_environment(settings: Settings, envs: list[str], sharers: int) -> None:
    """Apply a hostfile's variables, and divide the cores between the ranks on this machine."""
    os.environ.update(entry.partition("=")[::2] for entry in envs)
    if sys.platform == "linux" and sharers > 1 and not settings.stock_ops:
        from mlx_driver.backends.device.cpu.kernels.pool import thread_count

        os.environ["OMP_NUM_THREADS"] = str(max(thread_count() // sharers, 1))


def _head_counts(model: nn.Module) -> dict[tuple[str, str], int]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name.endswith("heads") and isinstance(value, int)
    }


def split(model: nn.Module, group: mx.distributed.Group) -> None:
    """Keep only this rank's slice of the weights, which are still unread."""
    ranks = group.size()
    with failing_as(f"cannot shard this model over {ranks} ranks"):
        if not hasattr(model, "shard"):
            kind = type(model).__module__.rpartition(".")[2]
            raise ValueError(f"mlx-lm has no tensor-parallel form of {kind}")
        whole = _head_counts(model)
        model.shard(group)
        # Models round their head counts down unchecked. A few give one head to several ranks.
        for key, own in _head_counts(model).items():
            total = whole.get(key, own)
            if total not in (own, own * ranks) and not (own == 1 and ranks % total == 0):
                raise ValueError(f"its {total} heads ({key[1]}) do not divide by {ranks}")


def identity(checkpoint: Checkpoint, settings: Settings, ops: Ops) -> str:
    """What must be equal on all ranks. Those of `--shards` read the very same files."""
    return fingerprint(checkpoint, settings, ops.name) if settings.hostfile else ops.name


class ShardRunner(Runner):
    """Finishes each pass before it returns, so that all ranks meet in the same sums in order."""

    records = False  # The ranks' recurrent states go back to savepoints only.

    def __init__(self, backend: Backend, ops: Ops, kv_bits: int | None) -> None:
        ops.lazy = ops.compiles = False
        super().__init__(backend, ops, kv_bits)
        self.probe.batches()  # Later, only rank 0 would know when it matters.

    @property
    def shapes(self) -> str:
        """What must be equal on all ranks, once each has probed its shard."""
        return f"{self.probe.forward.mode} {self.probe.verdicts}"
