"""How a matrix product is cut up, whatever its arithmetic and whether or not it has experts.

A task takes some tokens through some rows. It goes a band of rows at a time, and within a band a
block of the depth at a time, so that tokens stay in the second-level cache and a tile of weights
in the first. Meanwhile the next band is fetched from memory, in order and at an even pace.
"""

from collections.abc import Iterator

from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel

TOKENS, BAND = 264, 64  # The most in a task, and in a band: its sums are on the thread's stack.
AHEAD = 8192  # The least bytes of weights being fetched ahead of their use.
SCALES_AHEAD = 1024  # Scales are needed before their weights.
MAX_EXPERTS = 4096
SEGMENT = 24  # The bytes of an expert, the place of its first slot in the order, and their count.
SIGNATURE = "pi" + "ppppp" + "ppi" + "i" * 7


@kernel("pppiiii")
def route(
    c: Code,
    ids: Value,
    segments: Value,
    order: Value,
    slots: Value,
    experts: Value,
    longest: Value,
    count: Value,
) -> None:
    """Sort slots by the expert that int32 `ids` names, into `count` segments, some empty."""
    places = c.stack(f"[{MAX_EXPERTS} x i64]")

    def place_of(slot: Value) -> Value:
        return places + (ids + slot * 4).load("i32").cast("sext", "i64").max(0).min(experts - 1) * 8

    for expert in c.range(0, experts):
        (places + expert * 8).store(c.constant(0))
    for slot in c.range(0, slots):
        place = place_of(slot)
        place.store(place.load("i64") + 1)
    done, made = Variable(c.constant(0)), Variable(c.constant(0))
    for expert in c.range(0, experts):
        first = done.get()
        done.set(first + (places + expert * 8).load("i64"))
        (places + expert * 8).store(first)
        for start in c.range(first, done.get(), longest):
            for i, field in enumerate((expert, start, (done.get() - start).min(longest))):
                (segments + made.get() * SEGMENT + 8 * i).store(field)
            made.set(made.get() + 1)
    for spare in c.range(made.get(), count):
        (segments + spare * SEGMENT).store(c.constant(0, "i64", SEGMENT // 8))
    for slot in c.range(0, slots):
        place = place_of(slot)
        (order + place.load("i64") * 8).store(slot)
        place.store(place.load("i64") + 1)


class Task:
    """The arguments of a product, as task `c.index` sees them.

    Packed tokens are `pitch` bytes apart. With `segments`, each of `tokens` is a slot, which has
    its own expert and row of y, and `share` slots in a row read the same packed token.
    """

    def __init__(self, c: Code, form: Format, *arguments: Value) -> None:
        packed, pitch, weights, scales, biases, bias, y, segments, order, share = arguments[:10]
        tokens, rows, depth, task_tokens, task_rows, self.band, self.block = arguments[10:]
        across = (rows + task_rows - 1) // task_rows
        part = c.index // across
        routed = segments.cast("ptrtoint", "i64") > 0
        dense = c.constant(0), part * task_tokens, (tokens - part * task_tokens).min(task_tokens)
        fields = [Variable(value) for value in dense]
        with c.when(routed):
            for i, field in enumerate(fields):
                field.set((segments + part * SEGMENT + 8 * i).load("i64"))
        expert, first, self.count = (field.get() for field in fields)

        self._c, self._form, self.rows, self.depth = c, form, rows, depth
        self.row_size, self.scales_size = depth * form.bits // 8, form.scales_size(depth)
        self.weights = weights + expert * rows * self.row_size
        self.scales, self.biases = (x + expert * rows * self.scales_size for x in (scales, biases))
        self._bias = bias + expert * rows * 4
        self._first_row = c.index % across * task_rows
        self._end_row = (self.count > 0).choose((self._first_row + task_rows).min(rows), 0)
        self._sums, self._places = c.scratch(TOKENS * BAND), c.stack(f"[{2 * TOKENS} x ptr]")
        self._fetched = Variable(c.constant(0))
        for own in c.range(0, self.count):
            slot = Variable(first + own)
            with c.when(routed):
                slot.set((order + slot.get() * 8).load("i64"))
            (self._places + own * 16).store(packed + slot.get() // share * pitch)
            (self._places + own * 16 + 8).store(y + slot.get() * rows * 4)

    def tiles(self, height: int) -> Iterator[tuple[Value, Value]]:
        """The first row of each tile of `height` rows, and the start of each block for it.

        A ragged last band is moved back to end with the matrix. What it repeats comes out the same.
        """
        c = self._c
        for first in c.range(self._first_row, self._end_row, self.band):
            length = ((self._end_row - first).min(self.band) + (height - 1)) // height * height
            self._top = first.min(self.rows - length)
            self._fetched.set(first * self.row_size + (self.band * self.row_size).max(AHEAD))
            for start in c.range(0, self.depth, self.block):
                for row in c.range(self._top, self._top + length, height):
                    self._row, self._start = row, start
                    yield row, start

    def row(self, index: Value) -> list[Value]:
        """Where a row's weights, scales and biases start."""
        skip = index * self.scales_size
        return [self.weights + index * self.row_size, self.scales + skip, self.biases + skip]

    def token(self, index: Value) -> Value:
        return (self._places + index * 16).load("ptr")

    def sums(self, token: Value) -> tuple[Value, Value]:
        """Where a token's sums for this tile are before this block, and where they go after it."""
        held = self._sums + (token * self.band + self._row - self._top) * 4
        y = (self._places + token * 16 + 8).load("ptr") + self._row * 4
        before = self._start.equals(0).choose(self._bias + self._row * 4, held)
        return before, (self._start + self.block < self.depth).choose(held, y)

    def token_tiles(self, tallest: int) -> Iterator[tuple[Value, int]]:
        """The first token of each tile, and its height, for each of which there is code."""
        for first in self._c.range(0, self.count, tallest):
            for height in self._c.cases((self.count - first).min(tallest), range(1, tallest + 1)):
                yield first, height

    def pace(self, size: int, tallest: int) -> Value:
        """For `fetch`, if each tile of tokens calls it once for every `size` bytes of weights."""
        sweeps = ((self.count + (tallest - 1)) // tallest).max(1)
        return (sweeps + (size - 1)) // sweeps

    def fetch(self, pace: Value | int, lines: int, once: bool, places: int = 1) -> Iterator[None]:
        """Ask for the next `lines` cache lines of weights, a share of them at each of `places`.

        A burst of requests would stall the core, and leave the memory idle afterwards.
        """
        c, form, at = self._c, self._form, self._fetched.get()
        self._fetched.set(at + pace)
        # Only AMD's processors are known to hold such lines until they are used.
        once = once and c.target.cpu.startswith("znver")
        wanted = [self.weights + at + 64 * line for line in range(lines)]
        if form.group:
            ratio = form.group * form.bits // 8 // form.scale_size
            for array in (self.scales, self.biases)[: 1 + form.affine]:
                ahead = array + at // ratio + SCALES_AHEAD
                wanted += [ahead + 64 * line for line in range(-(-lines // ratio))]
        for place in range(places):
            for line in wanted[len(wanted) * place // places : len(wanted) * (place + 1) // places]:
                line.prefetch(once)
            yield
