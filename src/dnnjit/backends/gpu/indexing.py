"""Indices as expressions, so that a window, a gather or a run of scales is only another way to reach an element.

Indices are 64-bit integers. A `Size` is an argument of its kernel, so a new shape builds nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from dnnjit.core.dtypes import F64, DType
from dnnjit.core.view import Buffer, View, ceil_div
from dnnjit.expr.node import Expr, apply, lift, rewrite
from dnnjit.expr.primitives import at_most, from_bits, quotient, select, to_integer
from dnnjit.ir.epilogue import INTEGER_REDUCTIONS, LEAVES, Epilogue

Index = Sequence[Expr]

ZERO, ONE, ALWAYS = Expr("integer", (), 0), Expr("integer", (), 1), Expr("true")
SMALL_BITS = 31  # an index of so many bits is divided by a multiplication
LONGEST_CHAIN = 512  # of additions in one thread


@dataclass(frozen=True, eq=False)
class Size:
    """Each is an argument of its own, so that sizes which happen to be equal make no new kernel."""

    value: int


class Addressing(NamedTuple):
    """What an offset counts: `unit` bytes of a buffer, which is one element wherever the view allows."""

    buffer: Buffer
    dtype: DType
    unit: int


class Write(NamedTuple):
    place: Addressing
    offset: Expr
    value: Expr


def variable(name: str) -> Expr:
    return Expr("index", (), name)


def argument(value: int) -> Expr:
    return Expr("size", (), Size(value))


def size(value: int) -> Expr:
    """0 and 1 shape the code."""
    return ZERO if value == 0 else ONE if value == 1 else argument(value)


def float_argument(value: float, compute_type: DType) -> Expr:
    with np.errstate(over="ignore"):
        code = argument(int(np.array(value, compute_type.numpy).view(f"i{compute_type.size}")))
    return from_bits(code if compute_type is F64 else to_integer(code, 32))


def plus(*terms: Expr) -> Expr:
    return reduce(Expr.__add__, [term for term in terms if term is not ZERO] or [ZERO])


def times(index: Expr, factor: int) -> Expr:
    return ZERO if index is ZERO or not factor else index if factor == 1 else index * argument(factor)


def both(*conditions: Expr) -> Expr:
    return reduce(Expr.__and__, [condition for condition in conditions if condition is not ALWAYS] or [ALWAYS])


def where(condition: Expr, value: Expr, otherwise: Expr | float) -> Expr:
    return value if condition is ALWAYS else select(condition, value, otherwise)


def divided(index: Expr, divisor: int, bound: int) -> Expr:
    """index // divisor, for an index from 0 to `bound` (Granlund and Montgomery, 1994)."""
    if divisor <= 1 or index is ZERO:
        return index
    if max(bound, divisor) >= 1 << SMALL_BITS:
        return quotient(index, argument(divisor))
    shift = SMALL_BITS + (divisor - 1).bit_length()
    return index * argument(-(-(1 << shift) // divisor)) >> argument(shift)


def digits(index: Expr, shape: Sequence[int]) -> list[Expr]:
    """The place in `shape` of a row-major number."""
    found, total = [], prod(shape)
    for axis in reversed(range(len(shape))):
        if shape[axis] <= 1:
            found.append(ZERO)
        elif all(n <= 1 for n in shape[:axis]):
            found.append(index)
        else:
            above = divided(index, shape[axis], total)
            found.append(index - times(above, shape[axis]))
            index = above
    return found[::-1]


def numbered(index: Index, shape: Sequence[int]) -> Expr:
    """The inverse of `digits`."""
    return plus(*(times(i, prod(shape[axis + 1 :])) for axis, i in enumerate(index)))


def _offset(view: View, index: Index, unit: int) -> Expr:
    steps = [times(i, stride // unit) for i, stride in zip(index, view.strides, strict=True)]
    return plus(size(view.offset // unit), *steps)


def _located(view: View, index: Index) -> tuple[Addressing, Expr]:
    unit = 1 if any(step % view.dtype.size for step in (view.offset, *view.strides)) else view.dtype.size
    return Addressing(view.buffer, view.dtype, unit), _offset(view, index, unit)


def read(view: View, index: Index, mask: Expr = ALWAYS, integer: bool = False) -> Expr:
    """An element as a float, or as a 64-bit `integer`. Where the mask fails it is 0, and nothing is read."""
    if not view.size:
        return ZERO if integer else apply("to_real", ZERO)
    place, offset = _located(view, index)
    return Expr("whole_element" if integer else "element", (offset, mask), place)


def write(view: View, index: Index, value: Expr) -> Write:
    return Write(*_located(view, index), value)


def with_axis(view: View, stride: int) -> View:
    """With a new first axis, whose index may be any number."""
    return view.restride((1, *view.shape), (stride, *view.strides))


def fold(kind: str, index: Expr, start: Expr, stop: Expr, value: Expr) -> Expr:
    """One of `REDUCTIONS` of `value`, for `index` from `start` up to `stop`. Its kind is the value's."""
    return Expr("fold", (start, stop, lift(value)), (INTEGER_REDUCTIONS.get(kind, kind), index))


def serial_fold(kind: str, index: Expr, count: int, value: Expr) -> Expr:
    """A fold of so many terms that one thread takes alone. A long sum goes in runs, so that it does not drift."""
    if kind != "sum" or count <= LONGEST_CHAIN:
        return fold(kind, index, ZERO, size(count), value)
    run, length = variable("run"), isqrt(count)
    start = times(run, length)
    part = fold(kind, index, start, at_most(start + argument(length), argument(count)), value)
    return fold(kind, run, ZERO, argument(ceil_div(count, length)), part)


def evaluated(
    epilogue: Epilogue,
    compute_type: DType,
    index: Index,
    known: Mapping[Expr, Expr] | None = None,
    other: Callable[[Expr], Expr | None] = lambda node: None,
) -> tuple[Expr, ...]:
    """A body's values at an index. An input with fewer columns than the body has one for each run of them."""

    def resolve(node: Expr) -> Expr | None:
        if node.op == "number":
            return float_argument(epilogue.numbers[node.payload], compute_type)
        if node.op not in LEAVES:
            return known[node] if known and node in known else other(node)
        view, own = epilogue.views[node.payload], index
        if view.rank and 0 < view.shape[-1] < epilogue.shape[-1]:
            own = [*index[:-1], divided(index[-1], epilogue.shape[-1] // view.shape[-1], epilogue.shape[-1])]
        return _offset(view, own, 1) if node.op == "position" else read(view, own, integer=node.op == "load_integer")

    return rewrite(epilogue.values, resolve)


def written(
    epilogue: Epilogue,
    compute_type: DType,
    index: Index,
    known: Mapping[Expr, Expr] | None = None,
    other: Callable[[Expr], Expr | None] = lambda node: None,
) -> list[Write]:
    return [
        write(view, index, value)
        for view, value in zip(epilogue.outputs, evaluated(epilogue, compute_type, index, known, other))
    ]
