"""How much memory the driver may use, and when MLX gives back what it has freed."""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import psutil
from mlx.utils import tree_reduce

from mlx_driver.utils.hub.model_files import load_error
from mlx_driver.utils.protocol.results import MemoryStats
from mlx_driver.utils.sizes import format_size

CPU_SPARE_BUFFERS = 64 << 20
SCARCE = 0.1  # The share of the machine's memory that must be available, or it is short of it.

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|Unable to allocate|Attempting to allocate|Cannot allocate memory"
    r"|Resource limit \(|Insufficient Memory|out.?of.?memory|ALLOC(ATION)?_FAILED",
    re.IGNORECASE,
)
_DEVICE_FAILURE = re.compile(r"\[METAL\] Command buffer|\b(cuda|cu[A-Z]|cublas|cudnn)\w*\(.*failed")


def is_out_of_memory(error: Exception) -> bool:
    """In the words of Python, or of MLX on the CPU, Metal or CUDA."""
    native = isinstance(error, RuntimeError | OSError)
    return isinstance(error, MemoryError) or (native and bool(_OUT_OF_MEMORY.search(str(error))))


def is_device_failure(error: Exception) -> bool:
    """Whether work that was queued may not have been done, so that no array can be trusted."""
    native = isinstance(error, RuntimeError)
    return is_out_of_memory(error) or (native and bool(_DEVICE_FAILURE.search(str(error))))


def _installed() -> int:
    """All the memory of the default device."""
    total: int = psutil.virtual_memory().total
    if mx.default_device() == mx.gpu:
        return int(mx.device_info().get("total_memory", total))
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def usable() -> int:
    """The default for `--memory`."""
    working_set = mx.device_info().get("max_recommended_working_set_size")  # Metal.
    return int(working_set or _installed() * 4 // 5)


def check_fits(weights: int, limit: int | None, share: float = 1) -> None:
    """Refuse weights of which `share` leaves no room for a request, under `--memory` or at all."""
    if weights * share >= (room := limit or _installed()):
        bound = "--memory allows" if limit else "this device has"
        raise load_error(
            f"the weights take {format_size(weights)}, and {bound} {format_size(room)}:"
            f" {'raise it, or ' if limit else ''}use a smaller or a quantised model"
        )


class Memory:
    def __init__(self, models: Iterable[nn.Module], limit: int | None, sharers: int = 1) -> None:
        """`sharers` processes divide the machine, and `limit`, between them."""
        parameters = [model.parameters() for model in models]
        self.weights: int = tree_reduce(lambda total, x: total + x.nbytes, parameters, 0)
        self.limit = (limit or usable()) // sharers
        check_fits(self.weights, limit and self.limit)
        # Weights past the recommended size still run, so a short request must still be let in.
        self.free = max(self.limit - self.weights, 0 if limit else self.limit // 16)
        self._on_gpu = mx.default_device() == mx.gpu
        self.device = ("metal" if mx.metal.is_available() else "cuda") if self._on_gpu else "cpu"
        self._scarce, self._looked = False, 0.0
        # MLX allocates for work that it has queued, several layers ahead of the device. Past this
        # limit it waits instead, and gives back the buffers that it keeps for reuse.
        mx.set_memory_limit(self.weights + self.free)
        if not self._on_gpu:
            mx.set_cache_limit(CPU_SPARE_BUFFERS)

    def after_step(self, step: int, prefilled: bool) -> None:
        # Buffers whose size depends on the context are never asked for again.
        if self._on_gpu and (prefilled or step % 256 == 0):
            mx.clear_cache()

    def release(self) -> None:
        mx.clear_cache()

    def is_scarce(self) -> bool:
        """Whether other programs are short of the memory that the driver shares with them."""
        if self.device != "cuda" and (now := time.monotonic()) > self._looked + 1:
            machine = psutil.virtual_memory()
            self._scarce, self._looked = machine.available < SCARCE * machine.total, now
        return self._scarce

    def stats(self, active: int) -> MemoryStats:
        return MemoryStats(self.weights, active, self.limit, psutil.Process().memory_info().rss)
