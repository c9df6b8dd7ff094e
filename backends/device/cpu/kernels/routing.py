"""What a mixture of experts does with its router's scores. Each works on dense rows."""

from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel
from mlx_driver.backends.device.cpu.kernels.pool import own_rows
from mlx_driver.backends.device.cpu.kernels.rowwise import exp

MAX_SORTED = 1024  # Sorting compares every pair.


@kernel("ppiii")
def softmax(c: Code, x: Value, y: Value, width: Value, rows: Value, each: Value) -> None:
    for row in own_rows(c, rows, each):
        source, out = x + row * width * 4, y + row * width * 4
        peaks, sums = Variable(c.floats(float("-inf"))), Variable(c.floats(0))
        for i, mask in c.across(width):
            value = (source + i * 4).load("float", c.lanes, mask)
            peaks.set((mask.choose(value, float("-inf")) if mask else value).max(peaks.get()))
        peak = peaks.get().fold("max")
        for i, mask in c.across(width):
            value = exp((source + i * 4).load("float", c.lanes, mask) - peak)
            (out + i * 4).store(value, mask)
            sums.set(sums.get() + (mask.choose(value, 0) if mask else value))
        total = sums.get().fold("__add__")
        for i, mask in c.across(width):
            (out + i * 4).store((out + i * 4).load("float", c.lanes, mask) / total, mask)


@kernel("ppiii")
def argsort(c: Code, x: Value, y: Value, width: Value, rows: Value, each: Value) -> None:
    """Ascending and stable, as int32. An element's place is the count of those before it.

    Floats are compared as integers, so that even a row with NaNs gives each index once.
    """
    keys, places, lanes = c.scratch(MAX_SORTED + c.lanes), c.scratch(c.lanes), c.lanes
    for row in own_rows(c, rows, each):
        for i, mask in c.across(width):
            raw = (x + (row * width + i) * 4).load("i32", lanes, mask)
            (keys + i * 4).store((raw < 0).choose(raw.like(0) - (raw & 0x7FFFFFFF), raw))
        for first in c.range(0, width, lanes):
            own, end = (keys + first * 4).load("i32", lanes), (first + lanes).min(width)
            place = Variable(own.like(0))
            for part, (start, stop) in enumerate(
                [(first.like(0), first), (first, end), (end, width)]
            ):
                for j in c.range(start, stop):
                    other = (keys + j * 4).load("i32")
                    before = (own < other).choose(place.get(), place.get() + 1)
                    after = (own > other).choose(place.get() + 1, place.get())
                    among = c.first(j - first + 1, lanes).choose(after, before)
                    place.set((before, among, after)[part])
            places.store(place.get())
            for j in c.range(first, end):
                at = (places + (j - first) * 4).load("i32").cast("zext", "i64")
                (y + (row * width + at) * 4).store(j.cast("trunc", "i32"))


@kernel("pippiiii")
def take(
    c: Code,
    x: Value,
    stride: Value,
    ids: Value,
    y: Value,
    width: Value,
    count: Value,
    rows: Value,
    each: Value,
) -> None:
    """The `count` elements of each row that its int32 `ids` name. Negative ones count back."""
    for row in own_rows(c, rows, each):
        for i in c.range(row * count, (row + 1) * count):
            at = (ids + i * 4).load("i32").cast("sext", "i64")
            at = (at < 0).choose(at + width, at).max(0).min(width - 1)
            (y + i * 4).store((x + row * stride + at * 4).load())


@kernel("ppiiii")
def total(
    c: Code, x: Value, y: Value, count: Value, width: Value, rows: Value, each: Value
) -> None:
    """Sum [rows, count, width] over its middle axis."""
    for row in own_rows(c, rows, each):
        for i, mask in c.across(width):
            result = Variable(c.floats(0))
            for part in c.range(row * count, (row + 1) * count):
                result.set(result.get() + (x + (part * width + i) * 4).load("float", c.lanes, mask))
            (y + (row * width + i) * 4).store(result.get(), mask)
