"""Everything between the matrix products: activations, arithmetic, norms, rotation and copies."""

import math
from collections.abc import Callable

from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import kernel
from mlx_driver.backends.device.cpu.kernels.pool import own_rows


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """Lowest power first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def exp(x: Value, rough: bool = False) -> Value:
    """Exactly 1 at 0, and 0 below -80, which keeps slow subnormal numbers out of later sums.

    A `rough` one is for x up to 0, and is good to four digits.
    """
    magic = 1.5 * 2**23 + 127  # Adding it rounds, and leaves a biased exponent in the low bits.
    bounded = x if rough else x.min(88.0)
    shifted = bounded.fma(1 / math.log(2), magic)
    whole = shifted - magic
    rest = whole.fma(-math.log(2) if rough else -0.693359375, bounded)
    rest = rest if rough else whole.fma(0.693359375 - math.log(2), rest)
    power = (shifted.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(5 if rough else 8)]) * power
    return (x < -80.0).choose(x.like(0), result)


def _gated(x: Value, gate: Value) -> Value:
    """x * sigmoid(gate)"""
    return (gate < -80.0).choose(x.like(0), x / (exp(gate * -1.0) + 1.0))


def _gelu(x: Value) -> Value:
    # Abramowitz and Stegun's formula 7.1.26 for the normal distribution's tail.
    t = x.like(1) / x.apply("fabs").fma(0.3275911 / math.sqrt(2), 1.0)
    series = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    tail = _polynomial(t, [a / 2 for a in series]) * exp(x * x * -0.5)
    return x * (x < 0.0).choose(tail, x.like(1) - tail)


def _softplus(x: Value) -> Value:
    """log(1 + t) is twice atanh(t / (2 + t)), whose series is short for t up to 1."""
    t = exp(x.apply("fabs") * -1.0)
    z = t / (t + 2.0)
    # The square of a tiny number would be subnormal, which is slow.
    series = _polynomial(z.max(1e-6) * z.max(1e-6), [2 / (2 * n + 1) for n in range(8)])
    return z.fma(series, x.max(0.0))


_TANH = 2 * math.sqrt(2 / math.pi)
FORMULAS: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "truediv": lambda a, b: a / b,
    "rsub": lambda a, b: b - a,
    "rtruediv": lambda a, b: b / a,
    "minimum": lambda a, b: a.apply("minimum", b),
    "maximum": lambda a, b: a.apply("maximum", b),
    "exp": lambda a, _: (a > 88.0).choose(a.like(math.inf), exp(a)),
    "tanh": lambda a, _: _gated(a.like(2), a * 2.0) - 1.0,
    "softplus": lambda a, _: _softplus(a),
    "relu": lambda a, _: a.max(0.0),
    "relu2": lambda a, _: a.max(0.0) * a.max(0.0),
    "swiglu": lambda a, b: _gated(a, a) * b,
    "sigmoid": lambda a, _: _gated(a.like(1), a),
    "silu": lambda a, _: _gated(a, a),
    "gelu": lambda a, _: _gelu(a),
    "gelu_approx": lambda a, _: _gated(a, a * (a * a).fma(_TANH * 0.044715, _TANH)),
    "gelu_fast_approx": lambda a, _: _gated(a, a * 1.702),
}


@kernel("pipifpiii")
def elementwise(
    c: Code,
    formula: str,
    operand: str,
    a: Value,
    a_stride: Value,
    b: Value,
    b_stride: Value,
    number: Value,
    y: Value,
    width: Value,
    rows: Value,
    each: Value,
) -> None:
    """The second operand is "rows" at `b`, "one" float at `b` for each row, or the "number"."""
    for row in own_rows(c, rows, each):
        second = b + row * b_stride
        for i, mask in c.across(width):
            first = (a + row * a_stride + i * 4).load("float", c.lanes, mask)
            if operand == "rows":
                other = (second + i * 4).load("float", c.lanes, mask)
            else:
                other = (second.load() if operand == "one" else number).splat(c.lanes)
            (y + (row * width + i) * 4).store(FORMULAS[formula](first, other), mask)


@kernel("pippfpiii")
def normalize(
    c: Code,
    centred: bool,
    weighted: bool,
    biased: bool,
    x: Value,
    stride: Value,
    weight: Value,
    bias: Value,
    epsilon: Value,
    y: Value,
    width: Value,
    rows: Value,
    each: Value,
) -> None:
    """Layer norm if `centred`, else RMS norm."""

    def read(at: Value, i: Value, mask: Value | None) -> Value:
        return (at + i * 4).load("float", c.lanes, mask)

    def mean(at: Value, term: Callable[[Value], Value]) -> Value:
        total = Variable(c.floats(0))
        for i, mask in c.across(width):
            value = term(read(at, i, mask))
            total.set(total.get() + (mask.choose(value, 0) if mask else value))
        return total.get().fold("__add__") / width.cast("sitofp", "float")

    def one(source: Value, out: Value) -> None:
        centre = mean(source, lambda v: v) if centred else c.floats(0)
        spread = mean(source, lambda v: (v - centre) * (v - centre)) + epsilon
        factor = spread.like(1) / spread.apply("sqrt")
        for i, mask in c.across(width):
            value = (read(source, i, mask) - centre) * factor
            value = value * read(weight, i, mask) if weighted else value
            (out + i * 4).store(value + read(bias, i, mask) if biased else value, mask)

    for row in own_rows(c, rows, each):
        one(x + row * stride, y + row * width * 4)


def _cos_sin(angle: Value) -> list[Value]:
    """In float64, so that large angles lose nothing."""
    turns = angle.cast("fpext", "double") * (1 / math.tau)
    rest = (turns - turns.apply("rint")) * math.tau
    cos, sin = (
        _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + odd) for n in range(11)])
        for odd in (0, 1)
    )
    return [x.cast("fptrunc", "float") for x in (cos, sin * rest)]


@kernel("piiippiifpiiii")
def rotate(
    c: Code,
    dim: int,
    rotated: int,
    interleaved: bool,
    x: Value,
    batch_stride: Value,
    head_stride: Value,
    token_stride: Value,
    frequencies: Value,
    offsets: Value,
    offset_stride: Value,
    offset: Value,
    scale: Value,
    y: Value,
    heads: Value,
    length: Value,
    tokens: Value,
    each: Value,
) -> None:
    """RoPE. A row of the batch starts at `offset` plus its int32 in `offsets`."""
    half = rotated // 2
    for token in own_rows(c, tokens, each):
        batch, at = token // length, token % length
        start = (offsets + batch * offset_stride).load("i32").cast("sext", "i64") + offset
        position = (start + at).cast("sitofp", "float") * scale
        source = x + batch * batch_stride + at * token_stride
        out = y + (batch * heads * length + at) * (dim * 4)
        for i in range(0, half, c.lanes):
            n = min(c.lanes, half - i)
            cos, sin = _cos_sin((frequencies + i * 4).load("float", n) * position)
            for head in c.range(0, heads):
                here, there = source + head * head_stride, out + head * length * (dim * 4)
                if interleaved:
                    both = (here + i * 8).load("float", 2 * n)
                    a, b = (both.shuffle(range(odd, 2 * n, 2)) for odd in (0, 1))
                else:
                    a, b = ((here + (i + skip) * 4).load("float", n) for skip in (0, half))
                a, b = a * cos - b * sin, a * sin + b * cos
                if interleaved:
                    (there + i * 8).store(a.shuffle((j // 2 + j % 2 * n for j in range(2 * n)), b))
                else:
                    (there + i * 4).store(a)
                    (there + (i + half) * 4).store(b)
                if i == 0 and dim > rotated:
                    (there + rotated * 4).store((here + rotated * 4).load("float", dim - rotated))


@kernel("piipiiiiii")
def copy(
    c: Code,
    x: Value,
    x_outer: Value,
    x_inner: Value,
    y: Value,
    y_outer: Value,
    y_inner: Value,
    inner: Value,
    width: Value,
    rows: Value,
    each: Value,
) -> None:
    """Copy [rows / inner, inner, width] elements, between any strides of the first two axes."""
    for row in own_rows(c, rows, each):
        source = x + row // inner * x_outer + row % inner * x_inner
        out = y + row // inner * y_outer + row % inner * y_inner
        for i, mask in c.across(width):
            (out + i * 4).store((source + i * 4).load("float", c.lanes, mask), mask)
