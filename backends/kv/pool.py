"""One model's state, for running requests and the prefix cache alike: its form and its memory."""

from collections.abc import Callable, Sequence

from mlx_driver.backends.device.layout import BLOCK, Layout, blocks_for
from mlx_driver.backends.device.storage import Storage
from mlx_driver.backends.kv.blocks import BlockPool, BlockTable
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.backends.kv.state import PagedLayer, State

LEAST_GROWTH = 32  # Blocks.


class StatePool:
    """Layers with the same window drop their blocks together, so each such group has a pool."""

    def __init__(
        self,
        attention: Sequence[tuple[Layout, int | None]],
        new_storage: Callable[[list[Layout]], Storage],
        new_recurrent: Callable[[], RecurrentState] | None,
    ) -> None:
        """`attention` has the layout and the window of each paged layer."""
        windows = list(dict.fromkeys(window for _, window in attention))
        self._layouts: dict[int | None, list[Layout]] = {window: [] for window in windows}
        self.layers = []
        for layout, window in attention:
            own = self._layouts[window]
            self.layers.append(PagedLayer(layout, windows.index(window), len(own)))
            own.append(layout)
        self._new_storage, self.new_recurrent = new_storage, new_recurrent
        self.resumes_anywhere = new_recurrent is None
        self.groups: list[BlockPool] = []
        self.reset()

    def reset(self) -> None:
        """Start again with empty storage. No earlier state may be used afterwards."""
        for group in self.groups:
            group.storage.discard()
        self.groups = [
            BlockPool(self._new_storage(layouts), window)
            for window, layouts in self._layouts.items()
        ]

    def new_state(self) -> State:
        recurrent = self.new_recurrent and self.new_recurrent()
        return State(self.layers, [BlockTable(group) for group in self.groups], recurrent)

    def owns(self, state: State) -> bool:
        return [table.pool for table in state.tables] == self.groups

    def bytes_of(self, blocks: Sequence[int]) -> int:
        """Of so many blocks in each group."""
        return sum(
            n * group.storage.block_bytes for n, group in zip(blocks, self.groups, strict=True)
        )

    def bytes_for(self, length: int, slack: int | None = None) -> int:
        """Of one sequence's blocks. With `slack`, a window holds so many positions past itself."""
        return self.bytes_of(
            [
                min(blocks_for(length), blocks_for(group.window + slack) + 1)
                if group.window and slack is not None
                else blocks_for(length)
                for group in self.groups
            ]
        )

    @property
    def token_bytes(self) -> int:
        return self.bytes_for(BLOCK) // BLOCK

    @property
    def live_bytes(self) -> int:
        return self.bytes_of([group.live for group in self.groups])

    @property
    def running_bytes(self) -> int:
        return self.bytes_of([group.running for group in self.groups])

    @property
    def allocated_bytes(self) -> int:
        return self.bytes_of([group.storage.capacity for group in self.groups])

    def provide(self, needs: Sequence[int], spare: int) -> None:
        """Have room for `needs` more blocks, and at most `spare` bytes beyond that.

        Resizing copies a storage, so each is given room to double where half of `spare` allows.
        """
        wanted = [group.live + count for group, count in zip(self.groups, needs, strict=True)]
        short = any(
            n > group.storage.capacity for n, group in zip(wanted, self.groups, strict=True)
        )
        if short or self.allocated_bytes > self.bytes_of(wanted) + spare:
            self._resize(wanted, [max(count, LEAST_GROWTH) for count in wanted], spare // 2)

    def shrink(self) -> None:
        """Give back what no block takes, but for room to begin the next turn in."""
        live = [group.live for group in self.groups]
        extra = [min(LEAST_GROWTH, group.storage.capacity - group.live) for group in self.groups]
        self._resize(live, extra, self.bytes_of(extra))

    def _resize(self, wanted: list[int], extra: list[int], spare: int) -> None:
        share = min(spare / max(self.bytes_of(extra), 1), 1)
        sizes = [count + int(more * share) for count, more in zip(wanted, extra, strict=True)]
        changes = zip(sizes, self.groups, strict=True)
        for size, group in sorted(changes, key=lambda each: each[0] - each[1].storage.capacity):
            if size != group.storage.capacity:
                group.resize(size)
