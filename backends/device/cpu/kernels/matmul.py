"""y = x @ weights.T + bias, reading the weights as they are stored.

Every output is summed in the same order whatever the number of tokens, so a token's result does
not depend on its company: one vector of partial sums per block of the depth, then a fixed tree.
"""

from collections.abc import Iterator
from typing import NamedTuple

from mlx_driver.backends.device.cpu.kernels import pool
from mlx_driver.backends.device.cpu.kernels.formats import SIZES, Format, load
from mlx_driver.backends.device.cpu.kernels.ir import Code, Target, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel, target

ROWS = 4  # Weight rows in a register tile.
DEPTH = 768  # The longest block: a tile's weights and tokens stay in the first-level cache.
TOKENS = 132  # The most tokens in a task: they stay in the second-level cache.
AHEAD = 8192  # Bytes of weights being fetched ahead of their use.
MIN_DEPTH, MAX_DEPTH = 32, 1 << 18


def _tile(to: Target) -> int:
    """Tokens in a register tile."""
    return 6 if to.registers == 32 else 3


@kernel("pipiiii")
def pack(
    c: Code,
    paired: bool,
    x: Value,
    stride: Value,
    packed: Value,
    depth: Value,
    padded: Value,
    tokens: Value,
    each: Value,
) -> None:
    """Lay tokens out as a tile reads them: [tile][step][token][the two vectors of a step].

    A ragged last step is moved back to end with the row, and what it repeats is zeroed.
    """
    tile, step = _tile(c.target), 2 * c.lanes
    order = [*range(0, step, 2), *range(1, step, 2)] if paired else range(step)
    for token in pool.own_rows(c, tokens, each):
        first = token // tile * tile
        height = (tokens - first).min(tile)
        row, out = x + token * stride, packed + (first * padded + (token - first) * step) * 4
        for k in c.range(0, depth - (step - 1), step):
            (out + k * height * 4).store((row + k * 4).load("float", step).shuffle(order))
        with c.when(depth < padded):
            repeated = c.vector(range(step), "i32") < (padded - depth).cast("trunc", "i32")
            last = (row + (depth - step) * 4).load("float", step)
            last = repeated.choose(last.like(0), last)
            (out + (padded - step) * height * 4).store(last.shuffle(order))


def _totals(sums: list[Value]) -> Value:
    """The totals of four vectors, as one vector of four."""
    lanes = sums[0].lanes

    def merge(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        low = [at + pick for at in range(0, lanes, 4) for pick in picks]
        return a.shuffle(low, b) + a.shuffle((i + 2 for i in low), b)

    pairs = [merge(sums[i], sums[i + 1], (0, lanes, 1, lanes + 1)) for i in (0, 2)]
    return merge(pairs[0], pairs[1], (0, 1, lanes, lanes + 1)).fold("__add__", 4)


@kernel("pppppp" + "i" * 8)
def multiply(
    c: Code,
    form: Format,
    ragged: bool,
    many: bool,
    packed: Value,
    weights: Value,
    scales: Value,
    biases: Value,
    bias: Value,
    y: Value,
    stride: Value,
    tokens: Value,
    rows: Value,
    depth: Value,
    block: Value,
    task_tokens: Value,
    task_rows: Value,
    band: Value,
) -> None:
    """With `many` tokens, a tile of weights is decoded once and kept for all of them."""
    lanes, tile, step = c.lanes, _tile(c.target), 2 * c.lanes
    stretch = step * (2 if form.group > step else 1)  # Elements in one round of the inner loop.
    lines = -(-ROWS * stretch * form.bits // 512)
    padded, row_bytes = (depth + (step - 1)) & -step, depth * form.bits // 8
    across = (rows + task_rows - 1) // task_rows
    first_token, first_row = c.index // across * task_tokens, c.index % across * task_rows
    count, end_row = (tokens - first_token).min(task_tokens), (first_row + task_rows).min(rows)
    whole = count // tile * tile if many else c.constant(0)
    decoded = c.scratch(ROWS * DEPTH)
    # Weights are fetched evenly over all the passes that use the ones before them.
    ahead = weights + first_row * row_bytes + (band * row_bytes).max(AHEAD)
    pace = c.constant(ROWS * stretch * form.bits // 8 * 256) // (whole // tile + 1)
    fetched = Variable(c.constant(0))

    def stored(row: Value, k: Value) -> Iterator[list[list[Value]]]:
        """For each step from element `k` on, the two vectors of each row of the tile."""
        at = k.min(depth - step) * (form.bits // 8) if ragged else k // 8 * form.bits
        sources = []
        for own in (row + r for r in range(ROWS)):
            skip = own * (depth // (form.group or 1) * SIZES[form.dtype])
            scaling = form.scaling(scales + skip, biases + skip, k)
            sources.append((weights + own * row_bytes + at, scaling))
        for s in range(0, stretch, step):
            yield [form.decode(start + s * form.bits // 8, scaling) for start, scaling in sources]

    def sweep(row: Value, start: Value, token: Value, height: int, fresh: bool) -> None:
        sums = [[Variable(c.floats(0)) for _ in range(ROWS)] for _ in range(height)]
        x = packed + token * padded * 4
        for k in c.range(start, (start + block).min(padded), stretch):
            line = ahead + (fetched.get() >> 8)
            for i in range(lines):
                (line + 64 * i).prefetch()
            fetched.set(fetched.get() + pace)
            for s, pairs in enumerate(stored(row, k) if fresh else [[]] * (stretch // step)):
                for half in (0, 1):
                    kept = decoded + (k - start) * (4 * ROWS) + (2 * s + half) * lanes * 4 * ROWS
                    slots = [kept + r * lanes * 4 for r in range(ROWS)]
                    w = [p[half] for p in pairs] or [slot.load("float", lanes) for slot in slots]
                    if fresh and many:
                        for slot, vector in zip(slots, w, strict=True):
                            slot.store(vector)
                    for t in range(height):
                        offset = ((s * height + t) * step + half * lanes) * 4
                        value = (x + k * (4 * height) + offset).load("float", lanes)
                        for total, vector in zip(sums[t], w, strict=True):
                            total.set(vector.fma(value, total.get()))
        for t in range(height):
            out = y + (token + t) * stride + row * 4
            before = start.equals(0).choose(bias + row * 4, out).load("float", ROWS)
            out.store(before + _totals([total.get() for total in sums[t]]))

    for top in c.range(first_row, end_row, band):
        for start in c.range(0, padded, block):
            for row in c.range(top, (top + band).min(end_row), ROWS):
                for height in c.cases(count - whole, range(tile) if many else range(1, tile + 1)):
                    sweep(row, start, first_token + whole, height, fresh=True)
                if many:
                    for token in c.range(first_token, first_token + whole, tile):
                        sweep(row, start, token, tile, fresh=False)


@kernel("ppppiipii")
def gather(
    c: Code,
    form: Format,
    weights: Value,
    scales: Value,
    biases: Value,
    ids: Value,
    rows: Value,
    depth: Value,
    y: Value,
    count: Value,
    each: Value,
) -> None:
    """Decode the rows that int32 `ids` name. Negative ids count from the end; others give zeros."""
    for i in pool.own_rows(c, count, each):
        row, out = (ids + i * 4).load("i32").cast("sext", "i64"), y + i * depth * 4
        row = (row < 0).choose(row + rows, row)
        for valid in c.cases(((row > -1) & (row < rows)).cast("zext", "i64"), (0, 1)):
            if valid and form.group:
                for k in c.range(0, depth, 2 * c.lanes):
                    at = row * depth + k
                    scaling = form.scaling(scales, biases, at)
                    (out + k * 4).store(form.in_order(weights + at // 8 * form.bits, scaling))
                continue
            for k, mask in c.across(depth):
                source = weights + (row * depth + k) * (form.bits // 8)
                value = load(source, form.dtype, c.lanes, mask) if valid else c.floats(0)
                (out + k * 4).store(value, mask)


class Matrix(NamedTuple):
    """The addresses of contiguous [rows, depth] weights, and of a float32 bias for each row."""

    form: Format
    rows: int
    depth: int
    weights: int
    scales: int
    biases: int
    bias: int

    def part(self, first: int, rows: int) -> "Matrix":
        form, skipped = self.form, first * self.depth
        groups = skipped // form.group * SIZES[form.dtype] if form.group else 0
        weights = self.weights + skipped * form.bits // 8
        addresses = weights, self.scales + groups, self.biases + groups, self.bias + first * 4
        return Matrix(form, rows, self.depth, *addresses)

    def take(self, ids: int, y: int) -> pool.Commands:
        arguments = *self[3:6], ids, self.rows, self.depth, y
        return pool.by_rows(gather, (self.form,), self.depth, *arguments)

    def times(self, x: int, stride: int, y: int, tokens: int) -> bytes:
        """Commands for `tokens` rows of x, `stride` bytes apart, and a contiguous y."""
        form, rows, depth = self[:3]
        tile, step = _tile(target()), 2 * target().lanes
        padded = -(-depth // step) * step
        slab = pool.WORKSPACE // (4 * padded)
        if tokens > slab:
            return b"".join(
                self.times(x + at * stride, stride, y + at * rows * 4, min(slab, tokens - at))
                for at in range(0, tokens, slab)
            )
        space = pool.workspace()
        packing = pool.by_rows(pack, (form.paired,), depth, x, stride, space, depth, padded)
        commands = packing(tokens)
        block = -(-depth // (64 * -(-depth // DEPTH))) * 64
        down = -(-tokens // TOKENS)
        task_tokens = -(-tokens // (down * tile)) * tile
        down = -(-tokens // task_tokens)
        band = ROWS if task_tokens * depth <= TOKENS * DEPTH else 32
        task_rows = 32 if rows < 2048 * pool.threads() else 128
        variant = (form, depth != padded, tokens > tile)
        # Ragged last rows are done afterwards, as a whole tile that overlaps the one before.
        parts = [(0, self, rows - rows % ROWS)]
        if rows % ROWS:
            parts.append((rows - ROWS, self.part(rows - ROWS, ROWS), ROWS))
        for first, part, count in parts:
            commands += multiply(
                variant,
                down * -(-count // task_rows),
                *(space, *part[3:], y + first * 4, rows * 4, tokens, count, depth),
                *(block, task_tokens, task_rows, band),
            )
        return commands
