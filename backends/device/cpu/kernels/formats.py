"""How stored numbers become float32 vectors, and back."""

from typing import Any, NamedTuple

from mlx_driver.backends.device.cpu.kernels.ir import Code, Value

SIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A fourth bit is the sign.


def load(at: Value, dtype: str, lanes: int, mask: Value | None = None) -> Value:
    if dtype == "float32":
        return at.load("float", lanes, mask)
    return _widen(at.load("i16", lanes, mask), dtype)


def _widen(raw: Value, dtype: str) -> Value:
    if dtype == "float32":
        return raw.cast("bitcast", "float")
    if dtype == "float16":
        return raw.cast("bitcast", "half").cast("fpext", "float")
    return (raw.cast("zext", "i32") << 16).cast("bitcast", "float")


def _broadcast(at: Value, dtype: str) -> Value:
    lanes = at.code.lanes
    if dtype == "float32":
        return at.load().splat(lanes)
    if dtype == "float16":
        return _widen(at.load("i16").splat(lanes), dtype)
    doubled = at.load("i16").splat(2 * lanes).cast("bitcast", "i32", lanes)
    return (doubled << 16).cast("bitcast", "float")


def store(at: Value, x: Value, dtype: str, mask: Value | None = None) -> None:
    """As float32, or as float16, which saturates."""
    if dtype == "float16":
        x = x.min(65504.0).max(-65504.0).cast("fptrunc", "half").cast("bitcast", "i16")
    at.store(x, mask)


def _small_float(code: Value, bits: int) -> Value:
    """An e2m1 or e4m3 number, from the low bits of each lane, by way of float16."""
    code, sign = code.cast("trunc", "i16"), 1 << bits - 1
    shift, factor = (9, 2.0**14) if bits == 4 else (7, 2.0**8)
    return _widen((code & sign - 1) << shift | (code & sign) << 16 - bits, "float16") * factor


class Format(NamedTuple):
    """Plain numbers of `dtype`, or with `group`, codes that share a scale.

    Affine codes are integers, with a scale and a bias of `dtype`. In MLX's other modes they are
    small floats and the scale is one byte, and `dtype` is that of the rest of the model.
    """

    dtype: str
    bits: int
    group: int = 0
    mode: str = "affine"

    @property
    def affine(self) -> bool:
        return self.mode == "affine"

    @property
    def scale_size(self) -> int:
        return SIZES[self.dtype] if self.affine else 1

    def scales_size(self, count: Any) -> Any:
        """The bytes of the scales of `count` elements."""
        return count // self.group * self.scale_size if self.group else count * 0

    def widen_scales(self, raw: Value) -> Value:
        """Scales or biases, from integers of `scale_size` bytes."""
        if self.affine:
            return _widen(raw, self.dtype)
        wide = raw.cast("zext", "i32")
        return (
            _small_float(wide, 8) if self.mode == "nvfp4" else (wide << 23).cast("bitcast", "float")
        )

    @property
    def paired(self) -> bool:
        """Whether `decode` gives even and odd elements, where that is cheaper than two halves."""
        return bool(self.group) or self.dtype == "bfloat16"

    def size(self, count: int) -> int:
        """The bytes of a row of `count` elements, which is padded to whole groups."""
        return (count + -count % (self.group or 1)) * self.bits // 8

    def vector(self, arrays: list[Value], row: Value, dim: int, at: Value, count: int) -> Value:
        """`count` elements from `at` on, padded with zeros, of a row of `dim` in [data, scales,
        biases]. Bits must divide a byte."""
        c, bits = row.code, self.bits
        source = arrays[0] + row * self.size(dim)
        if not self.group:
            return load(source + at * (bits // 8), self.dtype, count).resize(c.lanes)
        raw, starts = (source + at * bits // 8).load("i8", c.lanes * bits // 8), range(c.lanes)
        levels = raw.shuffle(i * bits // 8 for i in starts).cast("zext", "i32")
        levels = levels >> c.vector([i * bits % 8 for i in starts], "i32") & (1 << bits) - 1
        group = (row * -(-dim // self.group) + at // self.group) * SIZES[self.dtype]
        scaling = (_broadcast(array + group, self.dtype) for array in arrays[1:])
        return levels.cast("sitofp", "float").fma(*scaling).resize(count).resize(c.lanes)

    def scaling(self, scales: Value, biases: Value, element: Value) -> list[Value]:
        """What `decode` needs to know of the group that holds `element`."""
        if not self.group:
            return []
        at, lanes = self.scales_size(element), element.code.lanes
        if not self.affine:
            count = max(2 * lanes // self.group, 1)
            spread = (
                (scales + at).load("i8", count).shuffle(i * count // lanes for i in range(lanes))
            )
            scale = self.widen_scales(spread)
            if self._by_table(element.code):
                return [element.code.vector([*E2M1, *(-x for x in E2M1)], "float") * scale]
            return [scale]
        scale, bias = _broadcast(scales + at, self.dtype), _broadcast(biases + at, self.dtype)
        if self._by_table(element.code):
            levels = element.code.vector([i % (1 << self.bits) for i in range(16)], "float")
            return [levels.fma(scale, bias)]
        return [scale, bias]

    def _by_table(self, c: Code) -> bool:
        """All of a group's values fit in one register, and one instruction looks them up."""
        return self.bits <= 4 and self.group >= 32 and c.lanes == 16

    def decode(self, at: Value, scaling: list[Value]) -> list[Value]:
        """Two vectors of consecutive elements."""
        c, lanes, bits = at.code, at.code.lanes, self.bits
        if not self.paired:
            return [load(at + half * lanes * bits // 8, self.dtype, lanes) for half in (0, 1)]
        if not self.group:
            pairs = at.load("i32", lanes)
            return [x.cast("bitcast", "float") for x in (pairs << 16, pairs & -65536)]
        if bits in (4, 8):
            pairs = at.load(f"i{2 * bits}", lanes).cast("zext", "i32")
        else:
            raw, starts = at.load("i8", lanes * bits // 4), range(0, 2 * bits * lanes, 2 * bits)
            words = raw.shuffle(min(s // 8 + i, raw.lanes - 1) for s in starts for i in range(4))
            pairs = words.cast("bitcast", "i32", lanes) >> c.vector([s % 8 for s in starts], "i32")
        levels = [pairs, pairs >> bits]
        if self._by_table(c):
            lookup = "llvm.x86.avx512.permvar.sf.512"
            return [c.call(lookup, "float", lanes, scaling[0], level) for level in levels]
        if not self.affine:
            return [_small_float(x, bits) * scaling[0] for x in levels]
        return [(x & (1 << bits) - 1).cast("sitofp", "float").fma(*scaling) for x in levels]

    def in_order(self, at: Value, scaling: list[Value]) -> Value:
        """What `decode` reads, as one long vector."""
        (a, b), lanes = self.decode(at, scaling), at.code.lanes
        order = range(2 * lanes)
        return a.shuffle((i // 2 + i % 2 * lanes for i in order) if self.paired else order, b)
