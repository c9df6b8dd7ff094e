"""The product of quantised weights and tokens rounded to bytes, with integer dot products.

Tokens are rounded in groups. A few activations are far larger than the rest, and would leave the
others of their group only a few levels. So each group's largest stays a float and is multiplied by
itself, which makes the divergence from a float32 run seven times smaller.

A lane is a row of the weights, so a whole group is summed before it needs its scale. Weights are
transposed for that as they are read, a block at a time, into quads: four codes to a lane. Sums
within a group are exact, and groups are added in order, so no result depends on the number of
tokens.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import reduce

from mlx_driver.backends.device.cpu.kernels import dots, pool, tiling
from mlx_driver.backends.device.cpu.kernels.formats import E2M1, Format
from mlx_driver.backends.device.cpu.kernels.ir import Code, Target, Value, Variable, transposed
from mlx_driver.backends.device.cpu.kernels.jit import kernel

BLOCK = 512  # Elements of the depth.
ZERO = 12  # Twice an e2m1 number, plus this, is an unsigned integer.
# After a group's bytes come its scale, its sum and its largest element, with the place of the
# weights for that element and their mask there.
SCALE, SUM, LARGEST, PLACE, MASK, FIELDS = range(0, 24, 4)


def suits(to: Target, form: Format) -> bool:
    """A model with float32 activations keeps them, and mxfp8's codes are no integers."""
    if not form.group or form.dtype == "float32" or form.mode == "mxfp8":
        return False
    return form.bits <= dots.byte_bits(to)


def tile(to: Target, vectors: int) -> int:
    """Tokens in a register tile that has so many vectors of rows."""
    return to.registers // 4 if vectors == 1 else to.registers * 3 // 16


def _group(form: Format) -> int:
    return min(form.group, 64)


def _digits(form: Format) -> int:
    """Bytes for each element. float16 is eight times finer than bfloat16, and takes two."""
    return 2 if form.dtype == "float16" else 1


def packed_size(form: Format, depth: int) -> int:
    return depth * _digits(form) + depth // _group(form) * FIELDS


def _order(form: Format) -> list[int]:
    """The elements of a group in the order in which `_quads` gives them."""
    per_byte = 1 if 8 % form.bits else 8 // form.bits
    starts = range(0, _group(form), 4 * per_byte)
    return [at + i * per_byte + j for at in starts for j in range(per_byte) for i in range(4)]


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
    group, digits, order = _group(form), _digits(form), _order(form)
    # The low bits of a magnitude give way to the element's place and index, to find all at once.
    tags = c.vector([order.index(i) << 6 | i for i in range(group)], "i32")
    levels = 127 << 7 * (digits - 1)
    for token in pool.own_rows(c, tokens, each):
        for g in c.range(0, depth // group):
            source = x + token * stride + g * (group * 4)
            out = packed + token * pitch + g * packed_size(form, group)
            values = source.load("float", group)
            keys = values.cast("bitcast", "i32") & 0x7FFFF000 | tags
            top = keys.fold("max")
            largest = (source + (top & 63).cast("zext", "i64") * 4).load()
            rest = keys.equals(top).choose(values.like(0), values)
            bound = (rest.cast("bitcast", "i32") & 0x7FFFFFFF).fold("max").cast("bitcast", "float")
            bound = bound.max(1e-30)
            rounded = (rest * (bound.like(levels) / bound)).apply("rint")
            whole, scale = rounded.cast("fptosi", "i32"), bound * (1 / levels)
            for i, digit in enumerate([whole] if digits == 1 else [whole >> 7, whole & 127]):
                (out + i * group).store(digit.cast("trunc", "i8").shuffle(order))
            total = rounded.fold("__add__").fma(scale, largest)
            shift = (top >> 6 & 3) << 3
            unshift = (shift.like(127) - shift << 23).cast("bitcast", "float")
            fields = {
                SCALE: scale,
                SUM: total if form.affine else total * -ZERO,
                LARGEST: largest * unshift,
                PLACE: (top >> 8 & 15) * (4 * c.lanes),
                MASK: shift.like(255) << shift,
            }
            for at, field in fields.items():
                (out + (digits * group + at)).store(field)


def _quads(form: Format, words: list[Value]) -> Iterator[Value]:
    """From consecutive words of each row, its codes as unsigned bytes, four at a time."""
    bits, ones = form.bits, (1 << form.bits) - 1
    if 8 % bits == 0:
        table = [int(ZERO + 2 * sign * x) for sign in (1, -1) for x in E2M1]
        for word in words:
            for shift in range(0, 8, bits):
                codes = word >> shift & ones * 0x01010101
                yield codes if form.affine else dots.lookup(table, codes)
        return
    for at in range(0, 32 * len(words), 4 * bits):
        four = words[at // 32] >> at % 32
        if at % 32 + 4 * bits > 32:
            four = four | words[at // 32 + 1] << 32 - at % 32
        yield reduce(Value.__or__, (four << i * (8 - bits) & ones << 8 * i for i in range(4)))


def _rows(first: Value, stride: Value, kind: str, count: int, left: Value | None) -> list[Value]:
    """`count` elements of each of a vector of rows. Past `left`, if given, nothing is read."""
    mask = left and first.code.first(left, count)
    return [(first + stride * r).load(kind, count, mask) for r in range(first.code.lanes)]


class _Block:
    """A block of a vector of rows, transposed to `to`: its quads, its scales, then its biases."""

    def __init__(
        self, form: Format, task: tiling.Task, row: Value, start: Value, to: Value, ragged: bool
    ) -> None:
        self._form, self._task, self._start, self._to, self._ragged = form, task, start, to, ragged
        self._weights, *self._scaling = task.row(row)
        self._line = 4 * to.code.lanes
        self.length = (task.depth - start).min(BLOCK)

    def quad(self, element: Value) -> Value:
        return self._to + element * (self._line // 4)

    def scaling(self, element: Value, which: int) -> Value:
        """The place of the scales (0) or the biases (1) of the group that holds `element`."""
        group = self._form.group
        return self._to + (element // group + (BLOCK // 4 + which * BLOCK // group)) * self._line

    def _words(self, at: Value) -> list[Value]:
        bits, lanes = self._form.bits, at.code.lanes
        left = self.length // 32 * bits - at if self._ragged else None
        first = self._weights + self._start // 8 * bits + at * 4
        return transposed(_rows(first, self._task.row_size, "i32", lanes, left))

    def read(self, element: Value, count: int) -> Iterator[Value]:
        """Transpose `count` elements, whose codes do not straddle bytes, giving each quad."""
        form, out = self._form, self.quad(element)
        for at in range(0, count * form.bits // 32, element.code.lanes):
            for quad in _quads(form, self._words(element // 32 * form.bits + at)):
                out.store(quad)
                out += self._line
                yield quad

    def read_all(self) -> None:
        c, form, line = self._to.code, self._form, self._line
        if 8 % form.bits == 0:
            for element in c.range(0, self.length, 8 * line // form.bits):
                list(self.read(element, 8 * line // form.bits))
            return
        words = c.scratch(BLOCK // 32 * form.bits * c.lanes)
        for at in c.range(0, self.length // 32 * form.bits, c.lanes):
            for i, word in enumerate(self._words(at)):
                (words + (at + i) * line).store(word)
        for element in c.range(0, self.length, 32):
            first = words + element // 32 * (form.bits * line)
            held = [(first + i * line).load("i32", c.lanes) for i in range(form.bits)]
            for i, quad in enumerate(_quads(form, held)):
                (self.quad(element) + i * line).store(quad)

    def read_scaling(self, pace: int, once: bool) -> None:
        """Meanwhile fetch `pace` bytes of weights for each vector."""
        c, form = self._to.code, self._form
        groups, count = self.length // form.group, math.gcd(BLOCK // form.group, c.lanes)
        for which, array in enumerate(self._scaling[: 1 + form.affine]):
            for at in c.range(0, groups, count):
                first = array + form.scales_size(self._start) + at * form.scale_size
                fetch = self._task.fetch(pace * count, -(-pace * count // 64), once, count)
                left = groups - at if self._ragged else None
                rows = _rows(first, self._task.scales_size, f"i{8 * form.scale_size}", count, left)
                for i, scales in enumerate(transposed([form.widen_scales(x) for x in rows])):
                    next(fetch)
                    out = self.scaling(at * form.group, which) + i * self._line
                    out.store(scales if form.affine else scales * 0.5)


def _scale(
    form: Format, block: _Block, element: Value, fields: Value, exact: Value, total: Variable
) -> None:
    """Add a group's exact sum, and the product of its largest element, to a token's total."""
    lanes = exact.lanes
    scale, whole, largest = ((fields + at).load() for at in (SCALE, SUM, LARGEST))
    place = block.quad(element) + (fields + PLACE).load("i32").cast("zext", "i64")
    codes = place.load("i32", lanes) & (fields + MASK).load("i32")
    codes = codes.cast("uitofp" if form.bits == 8 else "sitofp", "float")
    apart = codes * largest if form.affine else codes.fma(largest, whole)
    result = exact.cast("sitofp", "float").fma(scale, apart)
    total.set(result.fma(block.scaling(element, 0).load("float", lanes), total.get()))
    if form.affine:
        total.set(block.scaling(element, 1).load("float", lanes).fma(whole, total.get()))


@kernel(tiling.SIGNATURE)
def multiply(c: Code, form: Format, vectors: int, ragged: bool, *arguments: Value) -> None:
    """One vector of rows is for a few tokens, which then use its quads as they are transposed."""
    task, lanes, line = tiling.Task(c, form, *arguments), c.lanes, 4 * c.lanes
    group, digits, tallest = _group(form), _digits(form), tile(c.target, vectors)
    room = (BLOCK // 4 + 2 * BLOCK // form.group) * line
    space = c.scratch(vectors * room // 4)
    fused = vectors == 1 and 8 % form.bits == 0
    stretch = max(8 * line // form.bits, group) if fused else group
    record, used = packed_size(form, group), lanes * group * form.bits // 8
    early = used // 8  # Fetched with each vector of scales or biases, and so not with the group.
    used = vectors * (used - early * (1 + form.affine) * group // form.group)
    pace = task.pace(used, tallest)

    def exact_sums(sources: list[Iterator[Value]], records: list[Value]) -> list[list[Value]]:
        """For each token and vector of rows. Few sums would wait on themselves, so are split."""
        ways = max(digits, 2 if len(records) * vectors < 4 else 1)
        sums = [[[c.constant(0, "i32", lanes)] * vectors for _ in records] for _ in range(ways)]
        fetch = task.fetch(pace, -(-used // 64), vectors == 1, group // 4)
        for i, _ in enumerate(fetch):
            weights = [next(source) for source in sources]
            for digit in range(digits):
                for at, own in zip(records, sums[(i * digits + digit) % ways], strict=True):
                    x = (at + (digit * group + 4 * i)).load("i32").splat(lanes)
                    own[:] = map(dots.bytes_dot, own, weights, [x] * vectors)
        if ways == 1:
            return sums[0]
        pairs = (zip(*both, strict=True) for both in zip(*sums, strict=True))
        return [[(a << 7 * (digits - 1)) + b for a, b in own] for own in pairs]

    def held(block: _Block, element: Value) -> Iterator[Value]:
        return ((block.quad(element) + i * line).load("i32", lanes) for i in range(group // 4))

    def sweep(blocks: list[_Block], start: Value, first: Value, height: int) -> None:
        tokens = [task.token(first + t) + start // group * record for t in range(height)]
        places = [task.sums(first + t) for t in range(height)]
        totals = [
            [Variable((before + v * line).load("float", lanes)) for v in range(vectors)]
            for before, _ in places
        ]
        for k in c.range(0, blocks[0].length, stretch):
            sources = [block.read(k, stretch) if fused else held(block, k) for block in blocks]
            with ExitStack() as within:
                for skip in range(0, stretch, group):
                    if skip and ragged:
                        within.enter_context(c.when(k + skip < blocks[0].length))
                    records = [token + (k // group + skip // group) * record for token in tokens]
                    sums = exact_sums(sources, records)
                    for at, exacts, own in zip(records, sums, totals, strict=True):
                        for block, exact, total in zip(blocks, exacts, own, strict=True):
                            _scale(form, block, k + skip, at + digits * group, exact, total)
        for (_, after), own in zip(places, totals, strict=True):
            for v, total in enumerate(own):
                (after + v * line).store(total.get())

    for row, start in task.tiles(vectors * lanes):

        def block(v: Value | int, row: Value = row, start: Value = start) -> _Block:
            return _Block(form, task, row + v * lanes, start, space + v * room, ragged)

        for v in c.range(0, vectors):
            block(v).read_scaling(early, vectors == 1)
            if not fused:
                block(v).read_all()
        for first, height in task.token_tiles(tallest):
            sweep([block(v) for v in range(vectors)], start, first, height)
