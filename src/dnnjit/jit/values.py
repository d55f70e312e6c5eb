"""Typed values of a kernel that is being traced. Python's operators on them emit instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from dnnjit.jit.kernel import Kernel

Int: TypeAlias = Any  # a Python int where it is known while generating, else an i64 Value

_FLOATS = {"half": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    element: str  # LLVM's name
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def bits(self) -> int:
        """Of one element."""
        return _FLOATS.get(self.element) or (64 if self.element == "ptr" else int(self.element[1:]))

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        return ("" if self.lanes == 1 else f"v{self.lanes}") + ("f" if self.is_float else "i") + str(self.bits)

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    def of(self, element: Type) -> Type:
        """As many lanes of another element."""
        return Type(element.element, self.lanes)

    @property
    def as_integer(self) -> Type:
        return Type(f"i{self.bits}", self.lanes)


I1, I8, I16, I32, I64 = (Type(f"i{n}") for n in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE, PTR, VOID = map(Type, ("half", "float", "double", "ptr", "void"))


def float_type(bits: int, lanes: int = 1) -> Type:
    return Type({32: "float", 64: "double"}[bits], lanes)


def literal(type: Type, value: float | Sequence[float]) -> str:
    """LLVM's text for a constant: one number for every lane, or one for each."""
    scalar = type.times(1)
    if isinstance(value, Sequence):
        if type.lanes == 1:
            return literal(scalar, value[0])
        return "<" + ", ".join(f"{scalar} {literal(scalar, v)}" for v in value) + ">"
    if type.lanes > 1:
        return f"splat ({scalar} {literal(scalar, value)})"
    if type.is_float:
        with np.errstate(all="ignore"):
            rounded = float(np.float32(value)) if type.bits == 32 else float(value)
        return "0x" + struct.pack(">d", rounded).hex()
    if type == PTR:
        return f"inttoptr (i64 {value} to ptr)" if value else "null"
    half = 1 << type.bits - 1
    return str((int(value) + half) % (2 * half) - half)


def _binary(integer: str, floating: str = "", reflected: bool = False) -> Callable[[Value, Any], Value]:
    def emit(self: Value, other: Value | float) -> Value:
        a, b = self, self.like(other)
        if reflected:
            a, b = b, a
        return self.k.pure(self.type, f"{floating if self.type.is_float else integer} {a}, {b.text}")

    return emit


def _comparison(integer: str, floating: str) -> Callable[[Value, Any], Value]:
    def emit(self: Value, other: Value | float) -> Value:
        test = f"fcmp {floating}" if self.type.is_float else f"icmp {integer}"
        return self.k.pure(self.type.of(I1), f"{test} {self}, {self.like(other).text}")

    return emit


class Value:
    """An SSA value. Integers are signed, except that `//` and `%` assume that nothing is negative.

    A pointer plus an integer moves by bytes. An index remembers its constant part, so that unrolled code shares one
    base register and differs only in displacements.
    """

    __slots__ = ("k", "parts", "text", "type")

    def __init__(self, k: Kernel, type: Type, text: str) -> None:
        self.k, self.type, self.text = k, type, text
        self.parts: tuple[Value, int] | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while generating: use k.when()")

    def like(self, other: Value | float | Sequence[float]) -> Value:
        """`other` as an operand beside this value: a number becomes a constant, a scalar is broadcast."""
        if not isinstance(other, Value):
            return self.k.constant(self.type, other)
        return other.splat(self.type.lanes) if other.type.lanes < self.type.lanes else other

    _add, _mul = _binary("add", "fadd"), _binary("mul", "fmul")
    _sub, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", True)
    _div, __rfloordiv__, _mod = _binary("udiv"), _binary("udiv", "", True), _binary("urem")
    __rmod__ = _binary("urem", "", True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__, __lshift__, __rshift__ = _binary("xor"), _binary("shl"), _binary("ashr")
    shift_down = _binary("lshr")  # shifts zeros in
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    eq, ne = _comparison("eq", "oeq"), _comparison("ne", "une")

    def _plus(self, other: Value | float) -> Value:
        if self.type == PTR:
            step = other if isinstance(other, Value) else f"i64 {other}"
            return self.k.pure(PTR, f"getelementptr i8, {self}, {step}")
        return self._add(other)

    def __add__(self, other: Value | float) -> Value:
        if self.type not in (I64, PTR):
            return self._add(other)
        base, constant = self.parts or (self, 0)
        if isinstance(other, Value):
            rest, more = other.parts or (other, 0)
            base, constant = base._plus(rest), constant + more
        else:
            constant += int(other)
        if constant == 0:
            return base
        total = Value(self.k, self.type, base._plus(constant).text)
        total.parts = (base, constant)
        return total

    __radd__ = __add__

    def __sub__(self, other: Value | float) -> Value:
        return self + -other if self.type == PTR or (self.type == I64 and isinstance(other, int)) else self._sub(other)

    def known_distance(self, origin: Value) -> int | None:
        """The bytes from one pointer to this one, if they differ by a constant."""
        (base, constant), (other, more) = (pointer.parts or (pointer, 0) for pointer in (self, origin))
        return constant - more if base.text == other.text else None

    def distance(self, origin: Value) -> Int:
        known = self.known_distance(origin)
        return self.cast("ptrtoint", I64) - origin.cast("ptrtoint", I64) if known is None else known

    def __mul__(self, other: Value | float) -> Int:
        if self.type == I64 and isinstance(other, int) and other in (0, 1):
            return self if other else 0
        if self.parts:
            base, constant = self.parts
            return base * other + constant * other
        return self._mul(other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Int) -> Value:
        return self if isinstance(other, int) and other == 1 else self._div(other)

    def __mod__(self, other: Int) -> Int:
        return 0 if isinstance(other, int) and other == 1 else self._mod(other)

    def __neg__(self) -> Value:
        return self.k.pure(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.k.intrinsic("fabs", self)

    def cast(self, instruction: str, element: Type) -> Value:
        """Each lane through one of LLVM's conversions."""
        type = self.type.of(element)
        return self if type == self.type else self.k.pure(type, f"{instruction} {self} to {type}")

    def resize(self, element: Type, signed: bool = False) -> Value:
        """Integers as other integers, or floats as other floats."""
        wider = element.bits > self.type.bits
        if element.is_float:
            return self.cast("fpext" if wider else "fptrunc", element)
        return self.cast(("sext" if signed else "zext") if wider else "trunc", element)

    def bitcast(self, type: Type) -> Value:
        return self if type == self.type else self.k.pure(type, f"bitcast {self} to {type}")

    def lane(self, index: int) -> Value:
        if self.type.lanes == 1:
            return self
        return self.k.pure(self.type.times(1), f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, scalar: Value) -> Value:
        if self.type.lanes == 1:
            return scalar
        return self.k.pure(self.type, f"insertelement {self}, {scalar}, i32 {index}")

    def splat(self, lanes: int) -> Value:
        return self.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int | None], other: Value | None = None) -> Value:
        """Lanes of `self` followed by `other`, by number. None leaves a lane undefined."""
        if list(picks) == list(range(self.type.lanes)):
            return self
        if len(picks) == 1:
            source, lane = divmod(picks[0] or 0, self.type.lanes)
            return (other if source and other is not None else self).lane(lane)
        first, second = (None if v is None else v._as_vector() for v in (self, other))
        assert first is not None
        mask = ", ".join(f"i32 {'poison' if p is None else p}" for p in picks)
        second_text = second or f"{first.rsplit(' ', 1)[0] if self.type.lanes == 1 else self.type} poison"
        instruction = f"shufflevector {first}, {second_text}, <{len(picks)} x i32> <{mask}>"
        return self.k.pure(self.type.times(len(picks)), instruction)

    def _as_vector(self) -> str:
        if self.type.lanes > 1:
            return str(self)
        one = f"<1 x {self.type}>"
        return f"{one} {self.k.pure(self.type, f'insertelement {one} poison, {self}, i32 0').text}"

    def first(self, count: int) -> Value:
        return self.shuffle(range(count))

    def padded(self, lanes: int) -> Value:
        """Widened to `lanes` with zeros."""
        own = self.type.lanes
        return self.shuffle([min(i, own) for i in range(lanes)], self.like(0))
