"""The processors' dot product instructions. Each lane sums the products within its 32 bits."""

from mlx_driver.backends.device.cpu.kernels.ir import Target, Value, joined


def has_bfloat16(to: Target) -> bool:
    return to.has("avx512bf16") if to.x86 else to.has("bf16")


def byte_bits(to: Target) -> int:
    """How many bits of the unsigned bytes `bytes_dot` can take, or 0 if there is no such sum."""
    if to.x86:
        return 8 if _has_vnni(to) else 7
    return 7 if to.has("dotprod") else 0


def _has_vnni(to: Target) -> bool:
    return to.has("avx512vnni") or (to.lanes == 8 and to.has("avxvnni"))


def to_bfloat16(*vectors: Value, interleave: bool = False) -> Value:
    """Two vectors rounded into one, in order or a lane of each in turn. A missing one is zeros."""
    a, b = (*vectors, vectors[0].like(0))[:2]
    c, lanes = a.code, a.lanes
    if c.target.x86:
        both = c.call(f"llvm.x86.avx512bf16.cvtne2ps2bf16.{lanes * 32}", "bfloat", 2 * lanes, b, a)
    else:
        both = joined([a, b]).cast("fptrunc", "bfloat")
    both = both.cast("bitcast", "i16")
    if interleave:
        both = both.shuffle(i // 2 + i % 2 * lanes for i in range(2 * lanes))
    return both.cast("bitcast", "float", lanes)


def multiply_add(total: Value, a: Value, b: Value, rounded: bool) -> Value:
    """total + a * b, where each lane of `rounded` operands is a pair of bfloat16."""
    if not rounded:
        return a.fma(b, total)
    c, lanes = total.code, total.lanes
    name = f"x86.avx512bf16.dpbf16ps.{lanes * 32}" if c.target.x86 else "aarch64.neon.bfdot"
    name += "" if c.target.x86 else ".v4f32.v8bf16"
    pairs = (x.cast("bitcast", "bfloat", 2 * lanes) for x in (a, b))
    return c.call(f"llvm.{name}", "float", lanes, total, *pairs)


def bytes_dot(total: Value, unsigned: Value, signed: Value) -> Value:
    c, lanes = total.code, total.lanes
    quads = [x.cast("bitcast", "i8", 4 * lanes) for x in (unsigned, signed)]
    if not c.target.x86:
        return c.call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", lanes, total, *quads)
    if _has_vnni(c.target):
        return c.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", "i32", lanes, total, *quads)
    first, second = {
        4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[lanes]
    pairs = c.call(f"llvm.x86.{first}", "i16", 2 * lanes, *quads)
    return total + c.call(f"llvm.x86.{second}", "i32", lanes, pairs, pairs.like(1))


def lookup(table: list[int], codes: Value) -> Value:
    """Each byte of `codes`, which is below 16, replaced by that entry of `table`."""
    c, count = codes.code, 4 * codes.lanes
    x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[count]
    name = f"llvm.x86.{x86}" if c.target.x86 else "llvm.aarch64.neon.tbl1.v16i8"
    entries = c.vector(table * (count // 16), "i8")
    found = c.call(name, "i8", count, entries, codes.cast("bitcast", "i8", count))
    return found.cast("bitcast", "i32", codes.lanes)
