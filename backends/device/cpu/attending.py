"""Divides the attention of all of a pass's sequences into tasks.

A sequence with many new tokens goes through its keys in runs of queries. One with a few is split by
segments of keys instead, which spreads it over the threads. Sequences that have the same KV blocks
in a segment share that task, so branches of one prefix read it once.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mlx_driver.backends.device.cpu.kernels import attention, pool
from mlx_driver.backends.device.cpu.kernels.attention import QUERIES, SEGMENT, Heads
from mlx_driver.backends.device.cpu.tensor import address
from mlx_driver.backends.device.layout import BLOCK, Indices


class Span(NamedTuple):
    """`queries` of a sequence, which stand at the last of its keys' positions [first, stop).

    Paged, `keys` and `values` are the address that its table's entry for position 0 would have,
    and `places` are its blocks. Otherwise they are added to the addresses that `commands` is given.
    """

    keys: int
    values: int
    queries: int
    first: int
    stop: int
    places: Indices | None = None


class Tasks(NamedTuple):
    """All that commands take from a schedule. It seldom changes between decode steps."""

    items: int  # These three are addresses.
    tokens: int
    split: int
    attending: int
    merges: int
    key_heads: int
    repeats: int
    segments: int

    def commands(
        self, form: Heads, q: Sequence[int], stored: Sequence[int], y: int, sinks: int, scale: float
    ) -> bytes:
        """Into [tokens, heads, dim] at `y`. `sinks` is an address, or 0.

        `q` is an address and the bytes between heads and between tokens. `stored` has, for keys and
        then for values, where they, their scales and their biases are, and those strides in rows.
        """
        out, heads = (y, sinks, pool.workspace()), (self.key_heads, self.repeats)
        arguments = *q, *stored, *out, scale, *heads, self.items, self.tokens
        commands = attention.attend((form,), self.attending, *arguments)
        if self.merges:
            arguments = *out, self.key_heads * self.repeats, self.split, self.tokens
            cost = self.segments * form.dim
            commands += pool.by_rows(attention.combine, (form.dim,), cost, *arguments)(self.merges)
        return commands


class Schedule:
    """The tables for sequences whose tokens follow one another. It must outlive its commands."""

    def __init__(
        self,
        spans: Sequence[Span],
        key_heads: int,
        heads: int,
        dim: int,
        window: int | None = None,
        causal: bool = True,
    ) -> None:
        repeats = heads // key_heads
        room = pool.WORKSPACE // (heads * attention.record_size(dim))  # For partial results.
        self._tokens: list[tuple[int, ...]] = []
        groups: dict[Hashable, tuple[Span, int, int, list[int]]] = {}
        split: list[int] = []
        for span in spans:
            own = range(len(self._tokens), len(self._tokens) + span.queries)
            positions = range(span.stop - span.queries, span.stop)
            lefts = [max(at - window + 1, span.first) if window else span.first for at in positions]
            begin, end = lefts[0] // SEGMENT, -(-span.stop // SEGMENT)
            slots = (end - begin) * span.queries
            if span.queries * repeats > QUERIES or end - begin == 1 or slots > room:
                begin = end = slots = 0
                groups[own] = span, 0, span.stop, list(own)
            room -= slots
            split += own if slots else ()
            for i, (left, at) in enumerate(zip(lefts, positions, strict=True)):
                right = at + 1 if causal else min(at + (window or span.stop), span.stop)
                self._tokens.append((left, right, room + i * (end - begin) - begin, begin, end))
            for low in range(begin * SEGMENT, end * SEGMENT, SEGMENT):
                key = _content(span, low) or (own, low)
                groups.setdefault(key, (span, low, low + SEGMENT, []))[3].extend(own)

        lists = [token for *_, tokens in groups.values() for token in tokens]
        self._lists = np.array(split + lists, np.int64)
        items, listed = [], address(self._lists) + 8 * len(split)
        for span, low, high, tokens in groups.values():
            count = len(tokens) * repeats
            each = -(-count // -(-count // QUERIES))
            for top in range(0, count, each):
                rows = min(each, count - top)
                some = [
                    self._tokens[i] for i in tokens[top // repeats : -(-(top + rows) // repeats)]
                ]
                bounds = max(min(x[0] for x in some), low), min(max(x[1] for x in some), high)
                # Queries that see nothing of a segment must still leave their empty results.
                bounds = bounds if bounds[0] < bounds[1] else (low, low + 1)
                items.append((*span[:2], *span[3:5], *bounds, listed, top, rows))
            listed += 8 * len(tokens)
        self._tables = [np.array(table, np.int64) for table in (items + items[-1:], self._tokens)]
        of_items, of_tokens, of_lists = map(address, (*self._tables, self._lists))
        counts = len(items) * key_heads, len(split) * heads, key_heads, repeats
        segments = max(token[4] - token[3] for token in self._tokens)
        self.tasks = Tasks(of_items, of_tokens, of_lists, *counts, segments)


def _content(span: Span, low: int) -> Hashable:
    """Equal for sequences that read the same keys in the segment that starts at `low`."""
    if span.places is None or low + SEGMENT > span.stop:
        return None
    first, skipped = max(low, span.first), span.first // BLOCK
    return first, span.places[
        first // BLOCK - skipped : (low + SEGMENT) // BLOCK - skipped
    ].tobytes()
