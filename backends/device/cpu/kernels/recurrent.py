"""What recurrent layers do along a sequence: a short convolution, and a scan over a matrix."""

from functools import reduce

from mlx_driver.backends.device.cpu.kernels.formats import SIZES, load
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel
from mlx_driver.backends.device.cpu.kernels.pool import own_rows

ROWS = 4  # Rows of a state that advance together: each alone would wait on its own sums.
AHEAD = 4096  # Bytes of state being fetched.
MAX_DIM, MAX_TAPS = 256, 8  # The loops over both are unrolled.


@kernel("pppipppiiii")
def convolve(
    c: Code,
    dtype: str,
    taps: int,
    before: Value,
    after: Value,
    x: Value,
    stride: Value,
    weights: Value,
    bias: Value,
    y: Value,
    channels: Value,
    length: Value,
    rows: Value,
    each: Value,
) -> None:
    """Each channel by its own taps, over one sequence that follows `taps - 1` rows `before` it.

    Rows past its `length` copy the last of these inputs to `after`. Bias is float32.
    """

    def source(row: Value) -> Value:
        return (row < taps - 1).choose(before + row * channels * 4, x + (row - (taps - 1)) * stride)

    for row in own_rows(c, rows, each):
        sources = [source(row + tap) for tap in range(taps)]
        for at in c.range(0, (row < length).choose(channels, 0), c.lanes):
            mixed = load(weights + at * (taps * SIZES[dtype]), dtype, taps * c.lanes)
            total = (bias + at * 4).load("float", c.lanes)
            for tap, inputs in enumerate(sources):
                value = (inputs + at * 4).load("float", c.lanes)
                total = value.fma(mixed.shuffle(range(tap, mixed.lanes, taps)), total)
            (y + (row * channels + at) * 4).store(total)
        for at in c.range((row < length).choose(channels, 0), channels, c.lanes):
            kept = (sources[0] + at * 4).load("float", c.lanes)
            (after + ((row - length) * channels + at) * 4).store(kept)


def _dot(left: list[Value], right: list[Value]) -> Value:
    pairs = zip(left, right, strict=True)
    return reduce(lambda total, p: p[0].fma(p[1], total), pairs, left[0].like(0)).fold("__add__")


@kernel("pppppppp" + "iiii")
def scan(
    c: Code,
    key_dim: int,
    corrects: bool,
    decays_by_key: bool,
    q: Value,
    k: Value,
    v: Value,
    decay: Value,
    rate: Value,
    before: Value,
    after: Value,
    y: Value,
    length: Value,
    key_heads: Value,
    heads: Value,
    dim: Value,
) -> None:
    """A task is one head of one sequence, whose state is [dim, key_dim].

    Each token decays the state, adds `rate` times the outer product of v and k, and reads it with
    q. The delta rule `corrects` v first, by what the state already gives for k.
    """
    sequence, head = c.index // heads, c.index % heads
    starts = range(0, key_dim * 4, c.lanes * 4)

    def vectors(array: Value, row: Value) -> list[Value]:
        return [(array + row * (key_dim * 4) + at).load("float", c.lanes) for at in starts]

    for top in c.range(0, dim, ROWS):
        rows = [c.index * dim + top + row for row in range(ROWS)]
        state = [[Variable(x) for x in vectors(before, row)] for row in rows]
        for line in range(0, ROWS * key_dim * 4, 64):
            (before + rows[0] * (key_dim * 4) + (AHEAD + line)).prefetch()
        for token in c.range(sequence * length, (sequence + 1) * length):
            own, shared = token * heads + head, token * key_heads + head // (heads // key_heads)
            query, key = vectors(q, shared), vectors(k, shared)
            factors = (
                vectors(decay, own) if decays_by_key else [(decay + own * 4).load()] * len(key)
            )
            for row, held in enumerate(state):
                at = (own * dim + top + row) * 4
                kept = [x.get() * factor for x, factor in zip(held, factors, strict=True)]
                value = (v + at).load() - _dot(kept, key) if corrects else (v + at).load()
                value = (value * (rate + own * 4).load()).splat(c.lanes)
                for x, old, part in zip(held, kept, key, strict=True):
                    x.set(part.fma(value, old))
                (y + at).store(_dot([x.get() for x in held], query))
        for place, held in zip(rows, state, strict=True):
            for start, x in zip(starts, held, strict=True):
                (after + place * (key_dim * 4) + start).store(x.get())
