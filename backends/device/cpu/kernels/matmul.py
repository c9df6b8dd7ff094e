"""y = x @ weights.T + bias, reading the weights as they are stored.

The arithmetic follows from the weights' format and the processor, and never from the number of
tokens, so a token's result does not depend on its company.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from mlx_driver.backends.device.cpu.kernels import (
    dots,
    float_product,
    integer_product,
    pool,
    tiling,
)
from mlx_driver.backends.device.cpu.kernels.formats import Format, load
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value
from mlx_driver.backends.device.cpu.kernels.jit import kernel, target

MIN_DEPTH, MAX_DEPTH = 32, 1 << 18
FEW = 18  # Up to so many tokens, transposing plain weights costs more than it gains.
FIRST_LEVEL, SECOND_LEVEL = 30 << 10, 600 << 10  # Bytes of packed tokens that stay in each cache.
TASK = 1 << 17  # Bytes of weights in a task.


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


def arithmetic() -> str:
    """Names all that decides the bits of any kernel here. The first number counts the revisions."""
    to = target()
    return (
        f"3-{to.triple.partition('-')[0]}-{to.lanes}-{dots.has_bfloat16(to):d}-{dots.byte_bits(to)}"
    )


class Routes(NamedTuple):
    """The int32 at `ids` name an expert for each slot. So many slots in a row `share` a token."""

    ids: int
    share: int


class Product(bytes):
    """Commands that start with `preparing` the tokens, and end with one that writes to `y`."""

    preparing: bytes
    y: int


def joined(commands: Iterable[bytes]) -> bytes:
    """Products in a row that take the same tokens prepare them once, and run at the same time."""
    runs: list[list[Any]] = []
    for each in commands:
        last = runs[-1] if runs else [None]
        if isinstance(each, Product) and all(
            type(x) is Product and x.preparing == each.preparing and x.y != each.y for x in last
        ):
            last.append(each)
        else:
            runs.append([each])
    return b"".join(
        run[0].preparing + pool.together([x[len(x.preparing) :] for x in run])
        if run[1:]
        else run[0]
        for run in runs
    )


class _Method(NamedTuple):
    multiply: Callable[..., bytes]
    rows: int  # In a register tile,
    tokens: int  # with this many tokens.
    block: int
    cached: int  # When a task has more bytes of tokens than this,
    band: int  # so many rows take a block of them in turn.


def _whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Matrix(NamedTuple):
    """The addresses of contiguous [experts, rows, depth] weights, and of a float32 bias a row."""

    form: Format
    rows: int
    depth: int
    weights: int
    scales: int
    biases: int
    bias: int
    experts: int = 1

    def take(self, ids: int, y: int) -> pool.Commands:
        arguments = *self[3:6], ids, self.rows, self.depth, y
        return pool.by_rows(gather, (self.form,), self.depth, *arguments)

    def times(
        self, x: int, stride: int, y: int, tokens: int, routes: Routes | None = None
    ) -> bytes:
        """Commands for `tokens` rows of x, `stride` bytes apart. y has a row for each slot."""
        ids, share = routes or (0, 1)
        plan = _plan(*self[:3], self.experts, tokens, share if routes else 0)
        if plan.slab < tokens:
            return b"".join(
                self.times(
                    *(x + at * stride, stride, y + at * share * self.rows * 4),
                    min(plan.slab, tokens - at),
                    routes and Routes(ids + at * share * 4, share),
                )
                for at in range(0, tokens, plan.slab)
            )
        preparing, multiplying = (
            plan.pack(x, stride) + plan.route(ids),
            plan.multiply(*self[3:7], y),
        )
        product = Product(preparing + multiplying)
        product.preparing, product.y = preparing, y
        return product


class _Plan:
    """All of a product's commands but the addresses of its operands. `share` is 0 if unrouted."""

    def __init__(
        self, form: Format, rows: int, depth: int, experts: int, tokens: int, share: int
    ) -> None:
        self._form, self._rows, self._depth, self._tokens = form, rows, depth, tokens
        self._integers = integer_product.suits(target(), form) and rows >= 2 * target().lanes
        # An odd number of cache lines, so that tokens do not compete for the same cache sets.
        self._pitch = pitch = _whole(self._packed_size(depth), 64) | 64
        self.slab = pool.WORKSPACE // (pitch + share * (tiling.SEGMENT + 8))
        slots = tokens * (share or 1)
        usual = -(-slots // experts)
        method = self._method(usual)

        each = tiling.TOKENS  # A multiple of every height of tile.
        self._routing: tuple[int, ...] = ()
        if share:
            parts, order = min(slots, experts + slots // each), pool.workspace() + tokens * pitch
            self._routing = order + slots * 8, order, slots, experts, each, parts
        else:
            each = _whole(-(-slots // -(-slots // each)), method.tokens)
            parts = -(-slots // each)

        band = method.rows
        if min(usual, each) * pitch > method.cached:
            band = min(method.band, rows // band * band)
        task_rows = min(TASK * 8 // (depth * form.bits), rows * parts // (4 * pool.threads()))
        task_rows = _whole(max(task_rows, 1), band)
        self._multiply = partial(
            method.multiply, parts * -(-rows // task_rows), pool.workspace(), pitch
        )
        sizes = slots, rows, depth, each, task_rows, band, method.block
        self._rest = *(self._routing[:2] or (0, 0)), share or 1, *sizes

    def _packed_size(self, depth: int) -> int:
        if self._integers:
            return integer_product.packed_size(self._form, depth)
        return float_product.packed_size(target(), self._form, depth)

    def _method(self, tokens: int) -> _Method:
        form, to, depth = self._form, target(), self._depth
        if self._integers:
            vectors = 1 if tokens <= integer_product.tile(to, 1) else 2
            block, tile = integer_product.BLOCK, integer_product.tile(to, vectors)
            multiply = integer_product.multiply.bound((form, vectors, depth % block > 0))
            return _Method(multiply, vectors * to.lanes, tile, block, SECOND_LEVEL, tiling.BAND)
        blocks = -(-self._packed_size(depth) // float_product.BLOCK)
        block, tile = _whole(-(-depth // blocks), 64), float_product.tile(to)
        ragged, rows = depth % (2 * to.lanes) > 0, float_product.VECTORS * to.lanes
        if tokens > FEW and self._rows >= rows:
            multiply = float_product.multiply_many.bound((form, ragged))
            return _Method(multiply, rows, tile, block, SECOND_LEVEL, tiling.BAND)
        rows = float_product.ROWS if self._rows >= float_product.ROWS else 1
        multiply = float_product.multiply_few.bound((form, rows, ragged))
        return _Method(multiply, rows, tile, block, FIRST_LEVEL, 2 * rows)

    def pack(self, x: int, stride: int) -> bytes:
        pack = integer_product.pack if self._integers else float_product.pack
        arguments = x, stride, pool.workspace(), self._pitch, self._depth
        return pool.by_rows(pack, (self._form,), self._depth, *arguments)(self._tokens)

    def route(self, ids: int) -> bytes:
        return tiling.route((), 1, ids, *self._routing) if self._routing else b""

    def multiply(self, *operands: int) -> bytes:
        return self._multiply(*operands, *self._rest)


_plan = lru_cache(1024)(_Plan)
