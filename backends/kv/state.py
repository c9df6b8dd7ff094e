"""What a model has computed for one sequence, and the few things that can be done with it."""

from typing import NamedTuple

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.layout import BLOCK, Layout
from mlx_driver.backends.device.storage import first_seen
from mlx_driver.backends.kv.blocks import BlockTable
from mlx_driver.backends.kv.recurrent import RecurrentState


class Savepoint(NamedTuple):
    length: int
    recurrent: RecurrentState | None


class PagedLayer(NamedTuple):
    """An attention layer whose keys and values are in KV blocks."""

    layout: Layout
    table: int  # Which of a state's tables holds them,
    place: int  # and which of that storage's layers this is.


class State:
    """Block tables can be cut to any recent position. Recurrent state cannot be cut at all."""

    def __init__(
        self,
        layers: list[PagedLayer],
        tables: list[BlockTable],
        recurrent: RecurrentState | None,
        length: int = 0,
    ) -> None:
        self.layers = layers
        self.tables = tables
        self.recurrent = recurrent
        self.length = length

    @property
    def earliest(self) -> int:
        """The first position that every layer still holds."""
        return max((table.start for table in self.tables), default=0)

    def needs(self, count: int) -> list[int]:
        """The blocks that `count` more positions take from each table's pool."""
        return [table.needs(self.length, self.length + count) for table in self.tables]

    def extend(self, count: int) -> None:
        for table in self.tables:
            table.extend(self.length, self.length + count)
        self.length += count

    def slide(self, position: int) -> None:
        """Let sliding windows drop what only positions before `position` attend to."""
        for table in self.tables:
            if table.pool.window:
                table.keep(first_seen(position, table.pool.window), self.length)

    def savepoint(self) -> Savepoint:
        return Savepoint(self.length, self.recurrent and self.recurrent.fork())

    def rewind(self, length: int, savepoint: Savepoint | None = None) -> None:
        """Go back to `length`, or to the savepoint before it if recurrent state cannot."""
        if length >= self.length:
            return
        if self.recurrent and not self.recurrent.undo(self.length - length):
            assert savepoint and savepoint.length <= length
            length, self.recurrent = savepoint
        self.length = length
        for table in self.tables:
            table.keep(0, length)

    def fork(self) -> "State":
        twin = self.attention_until(self.length)
        twin.recurrent = self.recurrent and self.recurrent.fork()
        return twin

    def attention_until(self, length: int) -> "State":
        """The keys and values of the first `length` positions, without recurrent state."""
        tables = [table.share(table.start, length) for table in self.tables]
        return State(self.layers, tables, None, length)

    def read(self, start: int, stop: int) -> list[HostArray]:
        """Positions [start, stop), none before `earliest`: every layer's parts, in order."""
        held = [
            table.pool.storage.read(
                table.pool.places(table.between(start, stop)), start % BLOCK, stop - start
            )
            for table in self.tables
        ]
        return [array for layer in self.layers for array in held[layer.table][layer.place]]

    def append(self, arrays: list[HostArray], count: int) -> None:
        """Add `count` positions in the form that `read` gives."""
        given: list[list[list[HostArray]]] = [[] for _ in self.tables]
        each = len(arrays) // max(len(self.layers), 1)
        for index, layer in enumerate(self.layers):
            given[layer.table].append(own := arrays[index * each : (index + 1) * each])
            if not layer.layout.fits(own, count):
                raise ValueError("its keys and values do not fit this model")
        if len(arrays) != each * len(self.layers):
            raise ValueError("its keys and values do not fit this model")
        start = self.length
        self.extend(count)
        for table, layers in zip(self.tables, given, strict=True):
            places = table.pool.places(table.between(start, self.length))
            table.pool.storage.write(places, start % BLOCK, layers)
