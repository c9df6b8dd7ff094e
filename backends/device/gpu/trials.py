"""Compares a kernel with the portable path, and remembers how that went on this machine."""

import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import xxhash

from mlx_driver.utils.user_cache import remembered

TOLERANCE = 0.03  # Relative. A few roundings to bfloat16 stay under it.
ROUNDS = 3


def agree(ours: mx.array, theirs: mx.array) -> bool:
    a, b = ours.astype(mx.float32), theirs.astype(mx.float32)
    return a.shape == b.shape and bool(mx.abs(a - b).max() <= TOLERANCE * mx.abs(b).max())


def seconds(work: Callable[[], Any]) -> float:
    """The best of a few rounds, after one that may compile."""
    times = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        mx.eval(work())
        times.append(time.perf_counter() - started)
    return min(times[1:])


class Verdicts:
    def __init__(self) -> None:
        self.failures: dict[str, str | None] = {}  # By shortcut. None where it is in use.
        self._known: dict[str, str] = {}

    def passes(self, shortcut: str, form: object, trial: Callable[[], str | None]) -> bool:
        """`trial` says why not. It runs once on a machine for each `form`, unless it raises."""
        if (key := repr((shortcut, form))) not in self._known:
            device = mx.device_info()
            machine = vars(mx)["__version__"], device.get("device_name"), device.get("architecture")
            name = xxhash.xxh3_128_hexdigest(f"{machine}{key}".encode())
            try:
                failure = remembered("verdicts", name, lambda: (trial() or "").encode()).decode()
            except Exception as error:  # A compiler or a driver may refuse a kernel in any way.
                failure = f"{type(error).__name__}: {error}"
            self._known[key] = failure
            self.failures[shortcut] = self.failures.get(shortcut) or failure or None
        return not self._known[key]
