"""A product with weights that were transposed once, at load.

An encoder's pass often has one short text: too many tokens to stream the weights as they are
stored, and too few to pay for transposing them each time. So its weights lie in panels of
[depth, rows]. Each result is one sum along the depth, whatever the other tokens are.

An element is a float32 or, where `rounded`, a pair of bfloat16 numbers along the depth.
"""

from mlx_driver.backends.device.cpu.kernels import dots, pool
from mlx_driver.backends.device.cpu.kernels.float_product import VECTORS, tile
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel, target

TOKENS = 132  # The most in a task.


def panel_rows() -> int:
    return VECTORS * target().lanes


@kernel("pipppiiii")
def multiply(
    c: Code,
    rounded: bool,
    fetches: int,
    x: Value,
    stride: Value,
    weights: Value,
    bias: Value,
    y: Value,
    rows: Value,
    depth: Value,
    tokens: Value,
    each: Value,
) -> None:
    """A task takes `each` tokens through one panel, and meanwhile fetches the next."""
    lanes, tallest, line = c.lanes, tile(c.target), VECTORS * c.lanes * 4
    panels = rows // (VECTORS * lanes)
    panel, start = c.index % panels, c.index // panels * each
    own, stop = weights + panel * depth * line, (start + each).min(tokens)
    sweeps = (stop - start + (tallest - 1)) // tallest
    pace, fetched = (sweeps + (line - 1)) // sweeps, Variable(depth * line)
    for first in c.range(start, stop, tallest):
        for height in c.cases((stop - first).min(tallest), range(1, tallest + 1)):
            offsets = [v * lanes * 4 for v in range(VECTORS)]
            biases = [(bias + panel * line + at).load("float", lanes) for at in offsets]
            sums = [[Variable(first_term) for first_term in biases] for _ in range(height)]
            inputs = [x + (first + t) * stride for t in range(height)]
            for k in c.range(0, depth):
                for ahead in range(fetches):
                    (own + fetched.get() + 64 * ahead).prefetch()
                fetched.set(fetched.get() + pace)
                columns = [(own + k * line + at).load("float", lanes) for at in offsets]
                for token, totals in zip(inputs, sums, strict=True):
                    factor = (token + k * 4).load().splat(lanes)
                    for total, column in zip(totals, columns, strict=True):
                        total.set(dots.multiply_add(total.get(), column, factor, rounded))
            for t, totals in enumerate(sums):
                for at, total in zip(offsets, totals, strict=True):
                    (y + (first + t) * rows * 4 + panel * line + at).store(total.get())


def times(
    rounded: bool, x: int, stride: int, weights: int, bias: int, y: int, rows: int, depth: int
) -> pool.Commands:
    def commands(tokens: int) -> bytes:
        tallest, parts = tile(target()), -(-tokens // TOKENS)
        each = -(-tokens // (parts * tallest)) * tallest
        tasks = rows // panel_rows() * -(-tokens // each)
        fetches = -(-panel_rows() * 4 * tallest // (64 * each))  # Cache lines at each step.
        operands = x, stride, weights, bias, y, rows, depth, tokens, each
        return multiply((rounded, fetches), tasks, *operands)

    return commands
