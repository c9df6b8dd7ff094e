"""Holds state in the pool while the writer's thread saves it, a span at a time."""

from collections.abc import Callable
from typing import Any

from mlx_driver.backends.device.transfer import to_host
from mlx_driver.backends.kv.snapshot import Snapshot
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.prefix import Identity, Keys, Tensors

# Runs a function on the engine's thread, between steps, and waits for its result.
OnEngine = Callable[[Callable[[], Any]], Any]


class Pinned:
    def __init__(
        self,
        keys: Keys,
        state: State,
        snapshots: dict[int, Snapshot],
        identity: Identity,
        on_engine: OnEngine,
    ) -> None:
        self.keys, self.identity = keys, identity
        self._state = state.attention_until(len(keys))
        self.earliest = self._state.earliest
        self._snapshots = {
            at: each for at, each in snapshots.items() if each and 0 < at <= len(keys)
        }
        self.snapshots = sorted(self._snapshots)
        self._on_engine = on_engine

    def span(self, start: int, stop: int) -> Tensors:
        def read() -> Tensors:
            if any(not table.pool.storage.capacity for table in self._state.tables):
                raise OSError("the device failed before the state was saved")
            return {str(index): x for index, x in enumerate(self._state.read(start, stop))}

        tensors: Tensors = self._on_engine(read)
        return tensors

    def snapshot(self, position: int) -> Tensors:
        saved = self._snapshots[position]
        return dict(zip(saved, self._on_engine(lambda: to_host(list(saved.values()))), strict=True))
