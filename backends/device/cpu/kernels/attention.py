"""Scaled dot-product attention.

Keys are taken in segments at fixed positions. Each gives a query a partial result, and those are
merged in order. Masked keys add exact zeros, so a query's result is the same bit for bit in a
prefill chunk or alone, whether its segments ran on one thread or on many, and whichever other
sequences' queries read them at the same time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mlx_driver.backends.device.cpu.kernels import dots
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable, transposed
from mlx_driver.backends.device.cpu.kernels.jit import kernel
from mlx_driver.backends.device.cpu.kernels.pool import own_rows
from mlx_driver.backends.device.cpu.kernels.rowwise import exp
from mlx_driver.backends.device.layout import BLOCK

SEGMENT = 256
QUERIES = 96  # In a task. They share the cost of transposing keys.
COLUMNS = 4  # Vectors in a register tile.
MAX_DIM = 1024  # A task's buffers are on its thread's stack.
STAGING = 0.75  # The share of a decode step that goes on converting keys and values.
LOWEST = -3e38
TAIL = 16  # A partial result is a weighted sum, padded to this, then its peak score and weight.

# Both tables are of int64. An item is some queries, and the keys in [low, high) that they read:
# KEYS and VALUES say where, [FIRST, STOP) are the positions that may be read there, and TOKENS is
# the address of a list of tokens, of whose queries it has ROWS from TOP on.
KEYS, VALUES, FIRST, STOP, LOW, HIGH, TOKENS, TOP, ROWS, ITEM = range(0, 80, 8)
# A token sees [LEFT, RIGHT). Its segments [BEGIN, END) leave their partial results at BASE plus
# their number. Without any, one task takes it through all its keys.
LEFT, RIGHT, BASE, BEGIN, END, TOKEN = range(0, 48, 8)


class Heads(NamedTuple):
    """What a kernel is compiled for. With `rounded`, both products take bfloat16 operands."""

    keys: Format
    values: Format
    key_dim: int
    dim: int
    paged: bool
    rounded: bool = False


def record_size(dim: int) -> int:
    """The bytes of a partial result."""
    return (_padded(dim) + TAIL) * 4


def _padded(dim: int) -> int:
    return -(-dim // TAIL) * TAIL


def _pieces(c: Code, dim: int) -> Iterator[tuple[int, int]]:
    """The start and length of each vector in `dim` elements."""
    return ((at, min(c.lanes, dim - at)) for at in range(0, dim, c.lanes))


def _clear(c: Code, partial: Value, dim: int) -> None:
    for at in range(0, _padded(dim), c.lanes):
        (partial + at * 4).store(c.floats(0))
    (partial + _padded(dim) * 4).store(c.vector([LOWEST, 0], "float"))


def _rescale(c: Code, tail: Value, peak: Value, weight: Value) -> list[Value]:
    """Add a peak and its weight to those at `tail`. Gives the factors of the old and the new."""
    old = tail.load()
    highest = old.max(peak)
    factors = [exp(x - highest) for x in (old, peak)]
    tail.store(highest)
    (tail + 4).store(weight.fma(factors[1], (tail + 4).load() * factors[0]))
    return factors


def _merge(c: Code, total: Value, partial: Value, dim: int) -> None:
    tail = partial + _padded(dim) * 4
    old, new = _rescale(c, total + _padded(dim) * 4, tail.load(), (tail + 4).load())
    for at in range(0, dim * 4, c.lanes * 4):
        kept = (total + at).load("float", c.lanes) * old
        (total + at).store((partial + at).load("float", c.lanes).fma(new, kept))


def _finish(c: Code, total: Value, dim: int, sinks: Value, head: Value, out: Value) -> None:
    tail, one = total + _padded(dim) * 4, c.constant(1, "float")
    kept = Variable(one)
    with c.when(sinks.cast("ptrtoint", "i64") > 0):
        kept.set(_rescale(c, tail, (sinks + head * 4).load(), one)[0])
    factor = kept.get() / (tail + 4).load()
    for at, n in _pieces(c, dim):
        (out + at * 4).store((total + at * 4).load("float", n) * factor)


class _Stored:
    """One head's keys or values, at `offsets` from the blocks in a table or from one address."""

    def __init__(
        self, form: Format, dim: int, paged: bool, item: Value, which: int, *arguments: Value
    ) -> None:
        self._form, self._dim, self._paged = form, dim, paged
        *self._offsets, self._head_rows, self._token_rows, self._head = arguments
        self._base = (item + which).load("ptr")
        self._first, self._stop = ((item + at).load("i64") for at in (FIRST, STOP))
        self.size = form.size(dim)

    def row(self, position: Value) -> tuple[list[Value], Value]:
        """Slots outside [first, stop) hold anything, so the nearest real one is read instead."""
        real, base = position.max(self._first).min(self._stop - 1), self._base
        if self._paged:
            base, real = (base + real // BLOCK * 8).load("ptr"), real % BLOCK
        else:
            real = real * self._token_rows
        return [base + at for at in self._offsets], self._head * self._head_rows + real

    def vector(self, row: tuple[list[Value], Value], at: Value, count: int) -> Value:
        return self._form.vector(*row, self._dim, at, count)

    def runs(self, start: Value, count: int) -> list[Value]:
        """The addresses of `count` positions' rows, a KV block at a time."""
        rows = (self.row(start + at) for at in range(0, count, BLOCK))
        return [arrays[0] + row * self.size for arrays, row in rows if self._paged]


class _Upcoming:
    """Fetches a span of keys or values, in one or two `runs`, while another span is in use."""

    def __init__(self, c: Code, runs: list[Value], size: int) -> None:
        self._runs, self._size, self._done = runs, size, Variable(c.constant(0))

    def fetch(self, rounds: int, share: float) -> None:
        """So much of it, over a loop's `rounds`."""
        if not self._runs:
            return
        each, pace = self._size // len(self._runs), math.ceil(self._size * share / rounds)
        done = self._done.get().min(self._size - pace)
        at = (self._runs[0], self._runs[-1] + (each - self._size))
        for line in range(0, pace, 64):
            ((done < each).choose(*at) + done + line).prefetch()
        self._done.set(done + pace)


def _product(
    c: Code,
    rounded: bool,
    rows: Value,
    depth: int,
    vectors: int,
    operands: list[tuple[Value, int]],
    add: bool,
    upcoming: _Upcoming,
) -> None:
    """out = a @ b, or out += a @ b, for (address, bytes of a row) of a, b and out."""
    (a, a_row), (b, b_row), (out, out_row) = operands
    tile, size = 6 if c.target.registers == 32 else 3, c.lanes * 4

    def block(top: Value, height: int, left: Value, width: int) -> None:
        corner, first, columns = out + top * out_row + left * size, a + top * a_row, b + left * size
        slots = [[corner + (r * out_row + v * size) for v in range(width)] for r in range(height)]
        sums = [
            [Variable(slot.load("float", c.lanes) if add else c.floats(0)) for slot in row]
            for row in slots
        ]
        for k in c.range(0, depth):
            upcoming.fetch(depth * -(-vectors // COLUMNS), 1 - STAGING)
            right = [(columns + k * b_row + v * size).load("float", c.lanes) for v in range(width)]
            for r in range(height):
                x = (first + k * 4 + r * a_row).load().splat(c.lanes)
                for total, vector in zip(sums[r], right, strict=True):
                    total.set(dots.multiply_add(total.get(), vector, x, rounded))
        for places, totals in zip(slots, sums, strict=True):
            for slot, total in zip(places, totals, strict=True):
                slot.store(total.get())

    spare = vectors % COLUMNS
    for top in c.range(0, rows, tile):
        for height in c.cases((rows - top).min(tile), range(1, tile + 1)):
            if vectors > spare:
                for left in c.range(0, vectors - spare, COLUMNS):
                    block(top, height, left, COLUMNS)
            if spare:
                block(top, height, c.constant(vectors - spare), spare)


def _stage_keys(h: Heads, keys: _Stored, block: Value, to: Value, upcoming: _Upcoming) -> None:
    """As [dim, span], where rounded keys have two dimensions to a lane."""
    c = to.code
    lanes, span, step = c.lanes, COLUMNS * c.lanes, c.lanes << h.rounded

    def square(rows: list[tuple[list[Value], Value]], at: Value, count: int, out: Value) -> None:
        vectors = []
        for row in rows:
            upcoming.fetch(span * -(-h.key_dim // step), STAGING)
            halves = [keys.vector(row, at + i, n) for i, n in _pieces(c, count)]
            vectors.append(dots.to_bfloat16(*halves) if h.rounded else halves[0])
        for i, column in enumerate(transposed(vectors)[: count >> h.rounded]):
            (out + ((at >> int(h.rounded)) + i) * (span * 4)).store(column)

    for group in c.range(0, span, lanes):
        rows = [keys.row(block + group + i) for i in range(lanes)]
        for at in c.range(0, h.key_dim - step + 1, step):
            square(rows, at, step, to + group * 4)
        if spare := h.key_dim % step:
            square(rows, c.constant(h.key_dim - spare), spare, to + group * 4)


def _stage_values(h: Heads, values: _Stored, block: Value, to: Value, upcoming: _Upcoming) -> None:
    """As [span, dim], where rounded values have two positions to a lane."""
    c, together = to.code, 1 + h.rounded
    span = COLUMNS * c.lanes
    for slot in c.range(0, span // together):
        rows = [values.row(block + slot * together + i) for i in range(together)]
        upcoming.fetch(span // together, STAGING)
        for at, n in _pieces(c, h.dim):
            vectors = [values.vector(row, c.constant(at), n) for row in rows]
            staged = dots.to_bfloat16(*vectors, interleave=True) if h.rounded else vectors[0]
            (to + (slot * _padded(h.dim) + at) * 4).store(staged)


def _softmax(h: Heads, line: Value, start: Value, end: Value, token: Value, tail: Value) -> None:
    """Turn a row's scores, which are indexed by position, into weights. Rounded ones take half."""
    c = line.code
    lanes, span = c.lanes, COLUMNS * c.lanes
    left, right = ((token + at).load("i64") for at in (LEFT, RIGHT))
    peaks, weights = Variable(c.floats(LOWEST)), Variable(c.floats(0))
    for block in c.range(start, end, span):
        slots = [line + (block + i) * 4 for i in range(0, span, lanes)]
        with c.when((block < left) | (block + span > right)):
            a, b = ((edge - block).cast("trunc", "i32") for edge in (left - 1, right))
            for i, slot in enumerate(slots):
                places = c.vector(range(i * lanes, (i + 1) * lanes), "i32")
                visible = (places > a) & (places < b)
                slot.store(visible.choose(slot.load("float", lanes), float("-inf")))
        w, x, z, u = (slot.load("float", lanes) for slot in slots)
        peaks.set(peaks.get().max(w.max(x).max(z.max(u))))
    peak = peaks.get().fold("max")
    for block in c.range(start, end, span):
        scores = [(line + (block + i) * 4).load("float", lanes) for i in range(0, span, lanes)]
        w, x, z, u = made = [exp(score - peak, rough=h.rounded) for score in scores]
        weights.set(weights.get() + ((w + x) + (z + u)))
        for i, vector in enumerate(
            [dots.to_bfloat16(w, x), dots.to_bfloat16(z, u)] if h.rounded else made
        ):
            (line + (block + i * lanes) * 4).store(vector)
    tail.store(peak)
    (tail + 4).store(weights.get().fold("__add__"))


@kernel("pii" + "iiiii" * 2 + "pppf" + "iipp")
def attend(c: Code, h: Heads, q: Value, q_head: Value, q_token: Value, *arguments: Value) -> None:
    """A task is one key head of an item. One more item follows the last, only to be fetched."""
    y, sinks, partials, scale, heads, repeats, items, tokens = arguments[10:]
    head, item = c.index % heads, items + c.index // heads * ITEM
    keys = _Stored(h.keys, h.key_dim, h.paged, item, KEYS, *arguments[:5], head)
    values = _Stored(h.values, h.dim, h.paged, item, VALUES, *arguments[5:10], head)
    low, high, top, rows = ((item + at).load("i64") for at in (LOW, HIGH, TOP, ROWS))
    span, record, line = COLUMNS * c.lanes, record_size(h.dim), (SEGMENT + TAIL) * 4
    query_size = _padded(h.key_dim) * 4
    queries, scores = c.scratch(QUERIES * query_size // 4), c.scratch(QUERIES * line // 4)
    staged = c.scratch(span * _padded(max(h.key_dim, h.dim)))
    totals, own = c.scratch(QUERIES * record // 4), c.scratch(QUERIES * record // 4)
    whose = c.stack(f"[{2 * QUERIES} x i64]")

    def query(row: Value) -> tuple[Value, Value]:
        """Its token and its head."""
        return (whose + row * 16).load("i64"), (whose + row * 16 + 8).load("i64")

    for row in c.range(0, rows):
        listed = (item + TOKENS).load("ptr") + (top + row) // repeats * 8
        (whose + row * 16).store(token := listed.load("i64"))
        (whose + row * 16 + 8).store(query_head := head * repeats + (top + row) % repeats)
        source = q + query_head * q_head + token * q_token
        parts = [
            (source + at * 4).load("float", n).resize(c.lanes) * scale
            for at, n in _pieces(c, h.key_dim)
        ]
        if h.rounded:
            parts = [dots.to_bfloat16(*parts[i : i + 2]) for i in range(0, len(parts), 2)]
        for i, part in enumerate(parts):
            (queries + row * query_size + i * c.lanes * 4).store(part)
        _clear(c, totals + row * record, h.dim)
    whole = (tokens + query(c.constant(0))[0] * TOKEN + END).load("i64").equals(0)

    for segment in c.range(low & -SEGMENT, high, SEGMENT):
        start, end = (low & -span).max(segment), high.min(segment + SEGMENT)
        for block in c.range(start, end, span):
            upcoming = _Upcoming(c, values.runs(block, span), span * values.size)
            _stage_keys(h, keys, block, staged, upcoming)
            into = scores + (block - segment) * 4
            operands = [(queries, query_size), (staged, span * 4), (into, line)]
            _product(c, h.rounded, rows, h.key_dim >> h.rounded, COLUMNS, operands, False, upcoming)

        for row in c.range(0, rows):
            _clear(c, partial := own + row * record, h.dim)
            entry, tail = tokens + query(row)[0] * TOKEN, partial + _padded(h.dim) * 4
            _softmax(h, scores + row * line + segment * -4, start, end, entry, tail)

        # After the last segment, this thread is likely to take the next task.
        task = c.index + end.equals(high).cast("zext", "i64")
        coming = items + task // heads * ITEM
        later = _Stored(h.keys, h.key_dim, h.paged, coming, KEYS, *arguments[:5], task % heads)
        skip = end.equals(high).choose((coming + LOW).load("i64") & -span, end) - start
        for block in c.range(start, end, span):
            upcoming = _Upcoming(c, later.runs(block + skip, span), span * keys.size)
            _stage_values(h, values, block, staged, upcoming)
            out_of, vectors = scores + (block - segment) * 4, -(-h.dim // c.lanes)
            operands = [(out_of, line), (staged, _padded(h.dim) * 4), (own, record)]
            _product(c, h.rounded, rows, span >> h.rounded, vectors, operands, True, upcoming)

        for row in c.range(0, rows):
            for merges in c.cases(whole.cast("zext", "i64"), (0, 1)):
                if merges:
                    _merge(c, totals + row * record, own + row * record, h.dim)
                    continue
                token, query_head = query(row)
                slot = (tokens + token * TOKEN + BASE).load("i64") + segment // SEGMENT
                out = partials + (slot * heads * repeats + query_head) * record
                out.store((own + row * record).load("float", record // 4))

    for row in c.range(0, whole.choose(rows, 0)):
        token, query_head = query(row)
        out = y + (token * heads * repeats + query_head) * (h.dim * 4)
        _finish(c, totals + row * record, h.dim, sinks, query_head, out)


@kernel("pppippii")
def combine(
    c: Code,
    dim: int,
    y: Value,
    sinks: Value,
    partials: Value,
    heads: Value,
    listed: Value,
    tokens: Value,
    rows: Value,
    each: Value,
) -> None:
    """A row merges the segments of one head of one of the `listed` tokens."""
    record = record_size(dim)
    total = c.scratch(record // 4)
    for row in own_rows(c, rows, each):
        token, head = (listed + row // heads * 8).load("i64"), row % heads
        base, begin, end = ((tokens + token * TOKEN + at).load("i64") for at in (BASE, BEGIN, END))
        _clear(c, total, dim)
        for slot in c.range(base + begin, base + end):
            _merge(c, total, partials + (slot * heads + head) * record, dim)
        _finish(c, total, dim, sinks, head, y + (token * heads + head) * (dim * 4))
