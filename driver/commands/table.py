"""Tables that a person can read and `awk` can cut."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

_NUMBERS = ("FILES", "TOKENS", "SIZE")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A row stays on one line, however narrow the terminal, so that names can be copied."""
    if rows:
        columns = (Column(x, justify="right" if x in _NUMBERS else "left") for x in headings)
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(str, row))
        Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)
