"""Loads, stores and reductions of a view's elements as expressions, and an epilogue evaluated at an index."""

from collections.abc import Callable, Mapping
from math import isqrt
from typing import NamedTuple

import numpy as np

from dnnjit.backends.gpu.indexing import ALWAYS, ZERO, Index, argument, divided, plus, size, times, variable
from dnnjit.core.dtypes import F64, DType
from dnnjit.core.view import Buffer, View, ceil_div
from dnnjit.expr.node import Expr, apply, lift, rewrite
from dnnjit.expr.primitives import at_most, from_bits, to_integer
from dnnjit.ir.epilogue import INTEGER_REDUCTIONS, LEAVES, Epilogue

LONGEST_CHAIN = 512  # of additions in one thread

Exprs = tuple[Expr, ...]
Known = Mapping[Expr, Expr]  # the values of leaves such as RESULT
Resolver = Callable[[Expr], Expr | None] | None  # replaces any other node, or gives None to keep it


class Addressing(NamedTuple):
    """What an offset counts: `unit` bytes of a buffer, which is one element wherever the view allows."""

    buffer: Buffer
    dtype: DType
    unit: int


class Write(NamedTuple):
    place: Addressing
    offset: Expr
    value: Expr


def float_argument(value: float, compute_type: DType) -> Expr:
    with np.errstate(over="ignore"):
        code = argument(int(np.array(value, compute_type.numpy).view(f"i{compute_type.size}")))
    return from_bits(code if compute_type is F64 else to_integer(code, 32))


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


def evaluated(epilogue: Epilogue, compute_type: DType, index: Index, known: Known, other: Resolver = None) -> Exprs:
    """An epilogue's values at an index. An input with fewer columns than the output has one for each run of them."""

    def resolve(node: Expr) -> Expr | None:
        if node.op == "number":
            return float_argument(epilogue.numbers[node.payload], compute_type)
        if node.op not in LEAVES:
            return known[node] if node in known else other(node) if other else None
        view, own = epilogue.views[node.payload], index
        if view.rank and 0 < view.shape[-1] < epilogue.shape[-1]:
            own = [*index[:-1], divided(index[-1], epilogue.shape[-1] // view.shape[-1], epilogue.shape[-1])]
        return _offset(view, own, 1) if node.op == "position" else read(view, own, integer=node.op == "load_integer")

    return rewrite(epilogue.values, resolve)


def written(epilogue: Epilogue, compute_type: DType, index: Index, known: Known, other: Resolver = None) -> list[Write]:
    values = evaluated(epilogue, compute_type, index, known, other)
    return [write(view, index, value) for view, value in zip(epilogue.outputs, values)]
