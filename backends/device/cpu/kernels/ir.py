"""A small language for writing LLVM functions: Python runs once and leaves instructions behind.

Python's own loops therefore unroll, and `Code.range` is a loop in the result. Arithmetic is never
reordered or fused behind a kernel's back, so a kernel decides its own rounding.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Union

Operand = Union["Value", int, float]
FLOATS = {"half": "f16", "float": "f32", "double": "f64", "bfloat": "bf16"}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # Floats in a vector register.
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86")


def _type(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


@dataclass(frozen=True)
class Value:
    """A scalar (`lanes` is 0) or a vector. Pointers count in bytes; integers divide unsigned."""

    code: "Code"
    kind: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return _type(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes else "") + FLOATS.get(self.kind, self.kind)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return self.code.constant(other, self.kind, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _binary(self, integer: str, real: str, other: Operand, kind: str = "") -> "Value":
        b = self.like(other)
        a = b.like(self)
        operation = real if a.kind in FLOATS else integer
        return self.code.emit(kind or a.kind, a.lanes, f"{operation} {a}, {b.name}")

    def __add__(self, other: Operand) -> "Value":
        if self.kind == "ptr":
            offset = other if isinstance(other, Value) else f"i64 {other}"
            return self.code.emit("ptr", 0, f"getelementptr i8, {self}, {offset}")
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("udiv", "fdiv", other)

    __floordiv__ = __truediv__

    def __mod__(self, other: Operand) -> "Value":
        return self._binary("urem", "frem", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and", "", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or", "", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("lshr", "", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._binary("icmp slt", "fcmp olt", other, "i1")

    def __gt__(self, other: Operand) -> "Value":
        return self._binary("icmp sgt", "fcmp ogt", other, "i1")

    def equals(self, other: Operand) -> "Value":
        return self._binary("icmp eq", "fcmp oeq", other, "i1")

    def choose(self, yes: "Value", no: Operand) -> "Value":
        return self.code.emit(yes.kind, yes.lanes, f"select {self}, {yes}, {yes.like(no)}")

    def min(self, other: Operand) -> "Value":
        """Like `max`, this keeps a NaN in `self`."""
        return (self > other).choose(self.like(other), self)

    def max(self, other: Operand) -> "Value":
        return (self < other).choose(self.like(other), self)

    def apply(self, intrinsic: str, *others: Operand) -> "Value":
        name = f"llvm.{intrinsic}.{self.suffix}"
        return self.code.call(name, self.kind, self.lanes, self, *map(self.like, others))

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self.apply("fma", factor, addend)

    def cast(self, how: str, kind: str, lanes: int | None = None) -> "Value":
        lanes = self.lanes if lanes is None else lanes
        if (kind, lanes) == (self.kind, self.lanes):
            return self
        return self.code.emit(kind, lanes, f"{how} {self} to {_type(kind, lanes)}")

    def shuffle(self, indices: Iterable[int], other: "Value | None" = None) -> "Value":
        """Lanes picked from `self` followed by `other`, or by zeros."""
        picks = self.code.vector(list(indices), "i32")
        text = f"shufflevector {self}, {other or self.like(0)}, {picks}"
        return self.code.emit(self.kind, picks.lanes, text)

    def resize(self, lanes: int) -> "Value":
        """The first lanes, padded with zeros."""
        return self.shuffle(min(i, self.lanes) for i in range(lanes))

    def splat(self, lanes: int) -> "Value":
        one = self.code.emit(self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    def fold(self, combine: str, down_to: int = 0) -> "Value":
        """Combine halves with the named method until `down_to` lanes, or a scalar, remain."""
        x = self
        while x.lanes > max(down_to, 1):
            half = x.lanes // 2
            x = getattr(x.shuffle(range(half)), combine)(x.shuffle(range(half, 2 * half)))
        return x if down_to else self.code.emit(x.kind, 0, f"extractelement {x}, i32 0")

    def load(self, kind: str = "float", lanes: int = 0, mask: "Value | None" = None) -> "Value":
        if mask is None:
            return self.code.emit(kind, lanes, f"load {_type(kind, lanes)}, {self}, align 1")
        zero = self.code.constant(0, kind, lanes)
        return self.code.call(f"llvm.masked.load.{zero.suffix}.p0", kind, lanes, self, mask, zero)

    def store(self, value: "Value", mask: "Value | None" = None) -> None:
        if mask is None:
            self.code.do(f"store {value}, {self}, align 1")
        else:
            self.code.call(f"llvm.masked.store.{value.suffix}.p0", "void", 0, value, self, mask)

    def prefetch(self, once: bool = False) -> None:
        """Start reading a cache line, at any address. One needed `once` skips the outer caches."""
        flags = (self.code.constant(n, "i32") for n in (0, 0 if once else 3, 1))
        self.code.call("llvm.prefetch.p0", "void", 0, self, *flags)


def joined(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, as one."""
    if len(parts) == 1:
        return parts[0]
    a, b = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return a.shuffle(range(2 * a.lanes), b)


def transposed_fours(rows: list[Value]) -> list[Value]:
    """Four vectors of 32-bit elements, with each square of four lanes transposed by itself."""
    lanes = rows[0].lanes

    def interleaved(a: Value, b: Value, run: int) -> list[Value]:
        picks = (0, lanes, 1, lanes + 1) if run == 1 else (0, 1, lanes, lanes + 1)
        low = [at + pick for at in range(0, lanes, 4) for pick in picks]
        return [a.shuffle((i + half for i in low), b) for half in (0, 2)]

    ab, cd = interleaved(rows[0], rows[1], 1), interleaved(rows[2], rows[3], 1)
    return [x for i in (0, 1) for x in interleaved(ab[i], cd[i], 2)]


def transposed(rows: list[Value]) -> list[Value]:
    """The columns of 4, 8 or 16 rows of 32-bit elements, which have 4 to as many lanes."""
    lanes, count = len(rows), rows[0].lanes
    vectors = [joined(rows[r::count]) for r in range(count)]
    vectors = [x for at in range(0, count, 4) for x in transposed_fours(vectors[at : at + 4])]
    for bit in (4, 8):
        if bit < count:
            low = [i - bit + lanes if i & bit else i for i in range(lanes)]
            vectors = [
                vectors[r & ~bit].shuffle((i + (r & bit) for i in low), vectors[r | bit])
                for r in range(count)
            ]
    return vectors


class Variable:
    """A value that changes from one round of a loop to the next. It ends up in a register."""

    def __init__(self, first: Value) -> None:
        self._first, self._slot = first, first.code.stack(first.type)
        self.set(first)

    def get(self) -> Value:
        return self._slot.load(self._first.kind, self._first.lanes)

    def set(self, value: Operand) -> None:
        self._slot.store(self._first.like(value))


class Code:
    """The body of `void name(ptr %arguments, i64 %index)`."""

    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.arguments = Value(self, "ptr", 0, "%arguments")
        self.index = Value(self, "i64", 0, "%index")
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, str] = {}

    def module(self, name: str) -> str:
        bits = self.lanes * 32
        return "\n".join(
            [
                f"define void @{name}({self.arguments}, {self.index}) nounwind "
                f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" {{',
                *self._entry,
                *self._lines,
                "ret void\n}",
                *self._declared.values(),
            ]
        )

    def do(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, kind: str, lanes: int, text: str) -> Value:
        value = Value(self, kind, lanes, f"%v{len(self._lines)}")
        self.do(text if kind == "void" else f"{value.name} = {text}")
        return value

    def call(self, name: str, kind: str, lanes: int, *arguments: Value) -> Value:
        head = f"{_type(kind, lanes)} @{name}"
        self._declared[name] = f"declare {head}({', '.join(a.type for a in arguments)})"
        return self.emit(kind, lanes, f"call {head}({', '.join(map(str, arguments))})")

    def constant(self, number: float, kind: str = "i64", lanes: int = 0) -> Value:
        if lanes:
            return self.vector([number] * lanes, kind)
        if kind not in FLOATS:
            return Value(self, kind, 0, str(number))
        if kind == "float":
            (number,) = struct.unpack("f", struct.pack("f", number))
        return Value(self, kind, 0, "0x" + struct.pack(">d", number).hex())

    def vector(self, numbers: Sequence[float], kind: str) -> Value:
        items = ", ".join(str(self.constant(number, kind)) for number in numbers)
        return Value(self, kind, len(numbers), f"<{items}>")

    def floats(self, number: float) -> Value:
        return self.constant(number, "float", self.lanes)

    def first(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        return self.vector(range(lanes), "i32") < count.cast("trunc", "i32")

    def stack(self, of: str) -> Value:
        slot = Value(self, "ptr", 0, f"%s{len(self._entry)}")
        self._entry.append(f"{slot.name} = alloca {of}, align 64")
        return slot

    def scratch(self, floats: int) -> Value:
        return self.stack(f"[{floats} x float]")

    @contextmanager
    def when(self, condition: Value, then: str = "") -> Iterator[None]:
        label = f"b{len(self._lines)}"
        self.do(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{then or label + '.end'}\n{label}.end:")

    def label(self) -> str:
        """A place to go back to: `when(condition, then=label)` is a while loop."""
        label = f"l{len(self._lines)}"
        self.do(f"br label %{label}\n{label}:")
        return label

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = Variable(self.index.like(start))
        top = self.label()
        at = counter.get()
        with self.when(at < stop, then=top):
            yield at
            counter.set(at + step)

    def cases(self, value: Value, options: Iterable[int]) -> Iterator[int]:
        """Code of its own for each number that `value` may be."""
        for option in options:
            with self.when(value.equals(option)):
                yield option

    def across(self, count: Value) -> Iterator[tuple[Value, Value | None]]:
        """The index and mask of each vector in `count` elements."""
        whole = count & -self.lanes
        for at in self.range(0, whole, self.lanes):
            yield at, None
        with self.when(whole < count):
            yield whole, self.first(count - whole, self.lanes)
