"""Scaled dot-product attention for one sequence.

Keys are taken in segments at fixed positions. Each gives a query a partial result, and those are
merged in order. Masked keys add exact zeros, so a query's result is the same bit for bit in a
prefill chunk or alone, and whether its segments ran on one thread or on many.
"""

import functools
from collections.abc import Callable, Iterator

from mlx_driver.backends.device.cpu.kernels import pool
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel
from mlx_driver.backends.device.cpu.kernels.rowwise import exp
from mlx_driver.backends.device.layout import BLOCK

SEGMENT = 256
QUERIES = 96  # In a task. They share the cost of transposing keys.
COLUMNS = 4  # Vectors in a register tile.
MAX_DIM = 1024  # A task's buffers are on its thread's stack.
LOWEST = -3e38
TAIL = 16  # A partial result is a weighted sum, padded to this, then its peak score and weight.


def _padded(dim: int) -> int:
    return -(-dim // TAIL) * TAIL


def _pieces(c: Code, dim: int) -> Iterator[tuple[int, int]]:
    """The start and length of each vector in `dim` elements."""
    return ((at, min(c.lanes, dim - at)) for at in range(0, dim, c.lanes))


def _transposed(rows: list[Value]) -> list[Value]:
    n, bit = len(rows), 1
    while bit < n:
        low = [i - bit + n if i & bit else i for i in range(n)]
        rows = [
            rows[r & ~bit].shuffle((i + (r & bit) for i in low), rows[r | bit]) for r in range(n)
        ]
        bit *= 2
    return rows


def _product(
    c: Code,
    rows: Value,
    depth: int,
    vectors: int,
    operands: list[tuple[Value, int]],
    add: bool,
    upcoming: list[tuple[Value, int]],
) -> None:
    """out = a @ b, or out += a @ b, for (address, floats in a row) of a, b and out.

    Meanwhile the (address, bytes) in `upcoming` are fetched.
    """
    (a, a_row), (b, b_row), (out, out_row) = operands
    tile, size = 6 if c.target.registers == 32 else 3, c.lanes * 4

    def block(top: Value, height: int, left: Value, width: int) -> None:
        corner = out + top * (out_row * 4) + left * size
        slots = [
            [corner + (r * out_row * 4 + v * size) for v in range(width)] for r in range(height)
        ]
        sums = [
            [Variable(slot.load("float", c.lanes) if add else c.floats(0)) for slot in row]
            for row in slots
        ]
        for k in c.range(0, depth):
            for at, count in upcoming:
                pace = -(-count // depth)
                for line in range(0, pace, 64):
                    (at + k * pace + line).prefetch()
            row = b + k * (b_row * 4) + left * size
            right = [(row + v * size).load("float", c.lanes) for v in range(width)]
            for r in range(height):
                factor = (a + top * (a_row * 4) + k * 4 + r * a_row * 4).load().splat(c.lanes)
                for total, vector in zip(sums[r], right, strict=True):
                    total.set(vector.fma(factor, total.get()))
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


def _finish(c: Code, total: Value, dim: int, sink: Value | None, out: Value) -> None:
    tail, one = total + _padded(dim) * 4, c.constant(1, "float")
    factor = _rescale(c, tail, sink.load(), one)[0] if sink else one
    factor = factor / (tail + 4).load()
    for at, n in _pieces(c, dim):
        (out + at * 4).store((total + at * 4).load("float", n) * factor)


@kernel("pii" + "piiiiiiiiii" + "pppf" + "i" * 9)
def attend(
    c: Code,
    k_form: Format,
    v_form: Format,
    key_dim: int,
    dim: int,
    sunk: bool,
    paged: bool,
    q: Value,
    q_head: Value,
    q_token: Value,
    table: Value,
    k: Value,
    k_scales: Value,
    k_biases: Value,
    v: Value,
    v_scales: Value,
    v_biases: Value,
    k_head: Value,
    k_token: Value,
    v_head: Value,
    v_token: Value,
    y: Value,
    sinks: Value,
    partials: Value,
    scale: Value,
    heads: Value,
    repeats: Value,
    width: Value,
    first: Value,
    stop: Value,
    behind: Value,
    before: Value,
    blocks: Value,
    parts: Value,
) -> None:
    """A task is a key head, a block of its queries and, if `parts` is over 1, one segment.

    A query sees `behind` positions back and `before` positions on, within [first, stop). Keys
    and values lie at offsets from the blocks in `table` or, unless `paged`, from `table` itself.
    """
    lanes, span = c.lanes, COLUMNS * c.lanes
    record = _padded(dim) + TAIL
    k_arrays, v_arrays = [k, k_scales, k_biases], [v, v_scales, v_biases]
    k_size, v_size = k_form.size(key_dim), v_form.size(dim)
    queries, scores = c.scratch(QUERIES * key_dim), c.scratch(QUERIES * SEGMENT)
    staged = c.scratch(span * _padded(max(key_dim, dim)))
    totals, own = c.scratch(QUERIES * record), c.scratch(QUERIES * record)
    part, head = c.index % parts, c.index // parts // blocks
    top = c.index // parts % blocks * QUERIES
    rows, alone = (width * repeats - top).min(QUERIES), parts.equals(1)
    shared = partials + ((head * parts + part) * width * repeats + top) * (record * 4)
    current = alone.choose(own, shared)

    def token(row: Value | int) -> Value:
        return (top + row) // repeats

    def query_head(row: Value) -> Value:
        return head * repeats + (top + row) % repeats

    def real(position: Value) -> Value:
        """Slots outside [first, stop) hold anything, so the nearest real one is read instead."""
        return position.max(first).min(stop - 1)

    def slot_of(position: Value) -> Value:
        return real(position) % BLOCK if paged else real(position)

    def block_of(position: Value, offsets: list[Value]) -> list[Value]:
        base = (table + real(position) // BLOCK * 8).load("ptr") if paged else table
        return [base + offset for offset in offsets]

    def ahead(start: Value, offset: Value, head_rows: Value, size: int) -> list[tuple[Value, int]]:
        """The addresses and bytes of this head's rows for a span of positions."""
        each = min(span, BLOCK)
        return [
            (
                block_of(start + at, [offset])[0] + (head * head_rows + slot_of(start + at)) * size,
                each * size,
            )
            for at in range(0, span, each)
        ]

    def seen(row: Value | int) -> tuple[Value, Value]:
        position = stop - width + token(row)
        return (position - behind).max(first), (position + before + 1).min(stop)

    for row in c.range(0, rows):
        source = q + query_head(row) * q_head + token(row) * q_token
        for at, n in _pieces(c, key_dim):
            (queries + (row * key_dim + at) * 4).store((source + at * 4).load("float", n) * scale)
        _clear(c, totals + row * (record * 4), dim)

    low, high = seen(0)[0], seen(rows - 1)[1]
    begin = (
        alone.choose(low // SEGMENT, (stop - width - behind).max(first) // SEGMENT + part) * SEGMENT
    )
    for segment in c.range(begin, alone.choose(high, begin + 1), SEGMENT):
        start, end = (low & -span).max(segment), high.min(segment + SEGMENT)

        for block in c.range(start, end, span):
            for group in c.range(0, span, lanes):
                keys = [head * k_head + slot_of(block + group + i) * k_token for i in range(lanes)]

                held = block_of(block + group, k_arrays)  # A group never crosses a KV block.

                def stage(
                    at: Value,
                    n: int,
                    keys: list[Value] = keys,
                    to: Value = group,
                    held: list[Value] = held,
                ) -> None:
                    vectors = [k_form.vector(held, key, key_dim, at, n) for key in keys]
                    for i, column in enumerate(_transposed(vectors)[:n]):
                        (staged + ((at + i) * span + to) * 4).store(column)

                for column in c.range(0, key_dim - lanes + 1, lanes):
                    stage(column, lanes)
                if key_dim % lanes:
                    stage(c.constant(key_dim - key_dim % lanes), key_dim % lanes)
            into = scores + (block - segment) * 4
            operands = [(queries, key_dim), (staged, span), (into, SEGMENT)]
            upcoming = ahead(block + span, k, k_head, k_size) if paged else []
            _product(c, rows, key_dim, COLUMNS, operands, False, upcoming)

        for row in c.range(0, rows):
            line, (left, right) = scores + (row * SEGMENT - segment) * 4, seen(row)
            peaks, weights = Variable(c.floats(LOWEST)), Variable(c.floats(0))
            for block in c.range(start, end, span):
                slots = [line + (block + i) * 4 for i in range(0, span, lanes)]
                with c.when((block < left) | (block + span > right)):
                    for i, slot in enumerate(slots):
                        places = c.vector(range(i * lanes, (i + 1) * lanes), "i32")
                        a, b = ((edge - block).cast("trunc", "i32") for edge in (left - 1, right))
                        visible = (places > a) & (places < b)
                        slot.store(visible.choose(slot.load("float", lanes), float("-inf")))
                w, x, z, u = (slot.load("float", lanes) for slot in slots)
                peaks.set(peaks.get().max(w.max(x).max(z.max(u))))
            peak = peaks.get().fold("max")
            for block in c.range(start, end, span):
                for i in range(0, span, lanes):
                    slot = line + (block + i) * 4
                    weight = exp(slot.load("float", lanes) - peak)
                    slot.store(weight)
                    weights.set(weights.get() + weight)
            partial = current + row * (record * 4)
            _clear(c, partial, dim)
            (partial + _padded(dim) * 4).store(peak)
            (partial + (_padded(dim) * 4 + 4)).store(weights.get().fold("__add__"))

        for block in c.range(start, end, span):
            for slot in c.range(0, span):
                source = head * v_head + slot_of(block + slot) * v_token
                held = block_of(block + slot, v_arrays)
                for at, n in _pieces(c, dim):
                    value = v_form.vector(held, source, dim, c.constant(at), n)
                    (staged + (slot * _padded(dim) + at) * 4).store(value)
            out_of = scores + (block - segment) * 4
            operands = [(out_of, SEGMENT), (staged, _padded(dim)), (current, record)]
            upcoming = ahead(block + span, v, v_head, v_size) if paged else []
            _product(c, rows, span, -(-dim // lanes), operands, True, upcoming)

        with c.when(alone):
            for row in c.range(0, rows):
                _merge(c, totals + row * (record * 4), own + row * (record * 4), dim)

    with c.when(alone):
        for row in c.range(0, rows):
            out = y + (token(row) * heads * repeats + query_head(row)) * (dim * 4)
            sink = sinks + query_head(row) * 4 if sunk else None
            _finish(c, totals + row * (record * 4), dim, sink, out)


@kernel("pppiiii")
def combine(
    c: Code,
    dim: int,
    sunk: bool,
    y: Value,
    sinks: Value,
    partials: Value,
    heads: Value,
    repeats: Value,
    width: Value,
    parts: Value,
) -> None:
    """Merge the segments of key head `index`."""
    record = _padded(dim) + TAIL
    total, rows = c.scratch(record), width * repeats
    for row in c.range(0, rows):
        _clear(c, total, dim)
        for part in c.range(c.index * parts, (c.index + 1) * parts):
            _merge(c, total, partials + (part * rows + row) * (record * 4), dim)
        head = c.index * repeats + row % repeats
        out = y + (row // repeats * heads * repeats + head) * (dim * 4)
        _finish(c, total, dim, sinks + head * 4 if sunk else None, out)


@functools.lru_cache(256)
def planner(
    k_form: Format,
    v_form: Format,
    key_dim: int,
    dim: int,
    heads: int,
    scale: float,
    sinks: int,
    paged: bool,
) -> Callable[..., bytes]:
    """Makes the commands for queries of so many `heads`. `sinks` is an address, or 0."""
    attending = attend.bound((k_form, v_form, key_dim, dim, sinks != 0, paged))
    combining = combine.bound((dim, sinks != 0))
    space, enough = pool.workspace(), 4 * pool.threads()
    most = pool.WORKSPACE // (heads * (_padded(dim) + TAIL) * 4)

    def over(
        q: tuple[int, ...],
        stored: tuple[int, ...],
        y: int,
        key_heads: int,
        width: int,
        first: int,
        stop: int,
        window: int | None,
        causal: bool,
    ) -> bytes:
        """Attend from the last `width` positions of [first, stop), into [width, heads, dim].

        `q` and `stored` are the kernel's arguments for queries and for keys and values. Strides of
        queries count bytes; the others count rows.
        """
        repeats, behind = heads // key_heads, window - 1 if window else stop
        blocks = -(-width * repeats // QUERIES)
        parts = (stop - 1) // SEGMENT - max(first, stop - width - behind) // SEGMENT + 1
        if key_heads * blocks >= enough or parts * width > most:
            parts = 1
        commands = attending(
            key_heads * blocks * parts,
            *(*q, *stored, y, sinks, space, scale, key_heads, repeats, width, first, stop),
            *(behind, 0 if causal else stop, blocks, parts),
        )
        if parts > 1:
            commands += combining(key_heads, y, sinks, space, key_heads, repeats, width, parts)
        return commands

    return over
