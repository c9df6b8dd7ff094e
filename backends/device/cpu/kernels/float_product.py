"""The matrix product in float32, or with bfloat16 dot products.

For a few tokens, a vector runs along the depth, so weights stream from memory just as they are
stored. For many, weights are transposed so that a lane is a row, which asks far less of the caches.
Both add in the same order. A block of the depth is dealt out to as many partial sums as a vector
has lanes, and those are added to the result one after another.
"""

from mlx_driver.backends.device.cpu.kernels import dots, pool, tiling
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.ir import (
    Code,
    Target,
    Value,
    Variable,
    transposed,
    transposed_fours,
)
from mlx_driver.backends.device.cpu.kernels.jit import kernel

ROWS = 4  # In a register tile for a few tokens.
VECTORS = 4  # Of rows, in a register tile for many.
BLOCK = 4096  # The most bytes of a packed token in a block.


def tile(to: Target) -> int:
    """Tokens in a register tile."""
    return 6 if to.registers == 32 else 3


def rounds(to: Target, form: Format) -> bool:
    """Whether tokens are rounded to bfloat16, which must then hold the weights exactly."""
    exact = not form.group or form.mode == "mxfp8"
    return exact and form.dtype == "bfloat16" and dots.has_bfloat16(to)


@kernel("pipiiii")
def pack(
    c: Code,
    form: Format,
    x: Value,
    stride: Value,
    packed: Value,
    pitch: Value,
    depth: Value,
    tokens: Value,
    each: Value,
) -> None:
    """Put each step of two vectors in the form in which the weights are decoded.

    A ragged last step is moved back to end with the row, and what it repeats is zeroed.
    """
    step = 2 * c.lanes

    def write(out: Value, k: Value, values: Value) -> None:
        if rounds(c.target, form):
            halves = (values.shuffle(range(at, at + c.lanes)) for at in (0, c.lanes))
            (out + k * 2).store(dots.to_bfloat16(*halves))
        else:
            order = [*range(0, step, 2), *range(1, step, 2)] if form.paired else range(step)
            (out + k * 4).store(values.shuffle(order))

    for token in pool.own_rows(c, tokens, each):
        row, out, whole = x + token * stride, packed + token * pitch, depth & -step
        for k in c.range(0, whole, step):
            write(out, k, (row + k * 4).load("float", step))
        with c.when(whole < depth):
            last = (row + (depth - step) * 4).load("float", step)
            write(out, whole, c.first(whole + step - depth, step).choose(last.like(0), last))


def _operands(
    form: Format, task: tiling.Task, row: list[Value], k: Value, ragged: bool
) -> list[Value]:
    """The step from element `k` on of a row: one vector of bfloat16 pairs, or two of floats."""
    c, (weights, scales, biases) = k.code, row
    at = k.min(task.depth - 2 * c.lanes) if ragged else k
    source = weights + (at // 8 * form.bits if form.bits % 8 else at * (form.bits // 8))
    if rounds(c.target, form) and not form.group:
        return [source.load("float", c.lanes)]
    halves = form.decode(source, form.scaling(scales, biases, k))
    if not rounds(c.target, form):
        return halves
    even, odd = (x.cast("bitcast", "i32") for x in halves)
    return [(even >> 16 | odd).cast("bitcast", "float")]


def _add(form: Format, sums: list[Variable], weights: list[Value], x: Value) -> None:
    for total, w in zip(sums, weights, strict=True):
        total.set(dots.multiply_add(total.get(), w, x, rounds(x.code.target, form)))


def _element_size(to: Target, form: Format) -> int:
    return 2 if rounds(to, form) else 4


def packed_size(to: Target, form: Format, depth: int) -> int:
    return (depth + -depth % (2 * to.lanes)) * _element_size(to, form)


@kernel(tiling.SIGNATURE)
def multiply_few(c: Code, form: Format, rows: int, ragged: bool, *arguments: Value) -> None:
    task, lanes, tallest = tiling.Task(c, form, *arguments), c.lanes, tile(c.target)
    step, size = 2 * lanes, _element_size(c.target, form)
    used = rows * step * form.bits // 8
    pace = task.pace(used, tallest)

    def sweep(row: Value, start: Value, first: Value, height: int) -> None:
        sums = [[Variable(c.floats(0)) for _ in range(rows)] for _ in range(height)]
        tokens = [task.token(first + t) for t in range(height)]
        starts = [task.row(row + r) for r in range(rows)]
        for k in c.range(start, (start + task.block).min(task.depth), step):
            next(task.fetch(pace, -(-used // 64), once=True))
            steps = [_operands(form, task, own, k, ragged) for own in starts]
            for i, weights in enumerate(zip(*steps, strict=True)):
                for token, totals in zip(tokens, sums, strict=True):
                    x = (token + k * size + i * lanes * 4).load("float", lanes)
                    _add(form, totals, list(weights), x)
        for t, totals in enumerate(sums):
            before, after = task.sums(first + t)
            columns = transposed_fours([totals[r % rows].get() for r in range(4)])
            result = before.load("float", rows)
            for lane in range(lanes):
                result += columns[lane % 4].shuffle(range(lane & -4, (lane & -4) + rows))
            after.store(result)

    for row, start in task.tiles(rows):
        for first, height in task.token_tiles(tallest):
            sweep(row, start, first, height)


@kernel(tiling.SIGNATURE)
def multiply_many(c: Code, form: Format, ragged: bool, *arguments: Value) -> None:
    task, lanes = tiling.Task(c, form, *arguments), c.lanes
    wide, tallest = VECTORS, tile(c.target)
    step, size, line = 2 * lanes, _element_size(c.target, form), 4 * lanes
    # [partial sum][its terms][vector of rows], spaced so that they do not share cache sets.
    apart = BLOCK // line * wide * line + 64
    staged = c.scratch(lanes * apart // 4)
    pace = task.pace(wide * lanes * form.bits // (2 * size), tallest)

    def stage(row: Value, start: Value, end: Value) -> None:
        for v in c.range(0, wide):
            starts = [task.row(row + v * lanes + r) for r in range(lanes)]
            for k in c.range(start, end, step):
                steps = [_operands(form, task, own, k, ragged) for own in starts]
                for i, rows in enumerate(zip(*steps, strict=True)):
                    out = staged + ((k - start) * size + i * line) * wide + v * line
                    for lane, column in enumerate(transposed(list(rows))):
                        (out + lane * apart).store(column)

    def sweep(start: Value, length: Value, first: Value, height: int) -> None:
        tokens = [task.token(first + t) + start * size for t in range(height)]
        places = [task.sums(first + t) for t in range(height)]
        held = c.scratch(height * wide * lanes)
        for t, (before, _) in enumerate(places):
            (held + t * wide * line).store(before.load("float", wide * lanes))
        for lane in c.range(0, lanes):
            sums = [[Variable(c.floats(0)) for _ in range(wide)] for _ in range(height)]
            # Each partial sum fetches one token of the next tile.
            upcoming = task.token((first + tallest + lane).min(task.count - 1)) + start * size
            own, xs = staged + lane * apart, [token + lane * 4 for token in tokens]
            for at in c.range(0, length, line):
                next(task.fetch(pace, 1, once=False))
                (upcoming + at).prefetch()
                weights = [(own + at * wide + v * line).load("float", lanes) for v in range(wide)]
                for x, totals in zip(xs, sums, strict=True):
                    _add(form, totals, weights, (x + at).load().splat(lanes))
            for i, total in enumerate(total for totals in sums for total in totals):
                (held + i * line).store((held + i * line).load("float", lanes) + total.get())
        for t, (_, after) in enumerate(places):
            after.store((held + t * wide * line).load("float", wide * lanes))

    for row, start in task.tiles(wide * lanes):
        end = (start + task.block).min(task.depth)
        stage(row, start, end)
        for first, height in task.token_tiles(tallest):
            sweep(start, (end - start + (step - 1) & -step) * size, first, height)
