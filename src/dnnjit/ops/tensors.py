"""Casts, fills and counting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from dnnjit.core.dtypes import BOOL, F32, F64, S64, as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.view import MAX_RANK, Shape, View
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import fma, select, to_integer, to_real, trunc
from dnnjit.ir.epilogue import load, position
from dnnjit.ops.arithmetic import exactly, is_whole, saturated
from dnnjit.ops.base import Backward, Op, Run, Typed, function
from dnnjit.ops.movement import ReorderBackward
from dnnjit.ops.operands import Array, DTypeLike, Trace
from dnnjit.ops.options import as_axis, as_integer, as_real, describe
from dnnjit.ops.output import Output

__all__ = ["arange", "cast", "full", "iota"]


def plain_view(output: Output, shape: Shape, dtype: Any, order: Shape | None = None) -> View:
    view = output.view(shape, dtype, order, copied_type=S64)
    if not output.is_plain:
        raise InvalidArguments("out is a Quantized; use a plain array, and quantize that")
    return view


def _shape(given: object) -> Shape:
    extents = given if isinstance(given, list | tuple) else [given]
    if len(extents) > MAX_RANK:
        raise InvalidArguments(f"shape has {len(extents)} dimensions; at most {MAX_RANK} are allowed")
    return tuple(as_integer("a dimension of shape", n, 0) for n in extents)


def _converted(t: Trace, name: str, given: object, view: View) -> Expr:
    """A number or an array as C would convert it to the view's type, except that reals saturate."""
    if view.dtype.is_float or view.dtype is BOOL:
        return t.operand(name, given, any_type=True).value
    return exactly(t, name, given) if is_whole(given) else trunc(t.operand(name, given, any_type=True).value)


def fill(t: Trace, view: View, value: object) -> None:
    if not isinstance(value, Real) and not (isinstance(value, View) and value.size == 1):
        raise InvalidArguments(f"value is {describe(value)}; use a number, or an array of one element")
    value = value.restride((), ()) if isinstance(value, View) else value
    t.map(view.shape, [(view, _converted(t, "value", value, view))])


def _count(t: Trace, view: View, axis: int, start: Any, step: Any) -> View:
    index = position(view.shape, tuple(int(each == axis) for each in range(view.rank)))
    if is_whole(start) and is_whole(step):
        index = index if step == 1 else index * exactly(t, "step", step)
        t.map(view.shape, [(view, saturated(index + exactly(t, "start", start), view.dtype))])
    else:
        value = fma(to_real(index), number(step), number(start))
        t.map(view.shape, [(view, value if view.dtype.is_float else trunc(value))], F64)
    return view


class Cast(Op):
    """x in another type, as NumPy's `astype`: reals are cut towards zero, and integers keep their low bits.

    A real beyond an integer type's range saturates, and NaN gives 0. `reorder` rounds to nearest and always saturates.

    >>> import numpy as np, dnnjit as dj
    >>> dj.cast(np.float32([-1.9, 2.5]), "s64")
    array([-1,  2])
    """

    name = "cast"
    differentiable = ("x",)
    backward = ReorderBackward
    wraps = False  # whether a real becomes a narrow integer by way of s32, or 0 if it is beyond that, as on x86

    x: Array
    dtype: DTypeLike = None

    def lower(self, t: Trace, output: Output) -> View:
        if output.dtype is None and output.out is None:
            raise InvalidArguments("dtype is None; name the result's type")
        x = t.array("x", self.x, any_type=True)
        view = plain_view(output, x.shape, x.dtype, x.order)
        is_direct = view.dtype is F32 and x.dtype is not F64  # by way of f64, a long integer would be rounded twice
        value = load(x) if view.dtype is x.dtype else _converted(t, "x", x, view)
        value = to_integer(select(abs(load(x)) < 2.0**31, load(x), 0.0), 32) if self.wraps else value
        t.map(x.shape, [(view, value)], F32 if is_direct else None)
        return view

    @property
    def output(self) -> Output:
        return replace(super().output, dtype=super().output.dtype if self.dtype is None else self.dtype)

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        y, pullback = super().vjp(wanted, run)
        if not as_dtype(y.dtype).is_float:
            raise Unimplemented(f"vjp: cast: dtype is {self.dtype}, and an integer result has no gradient")
        return y, pullback


class Full(Typed):
    """An array of one value: a number, whose kind gives bool, s64 or f32, or an array of one element.

    >>> import dnnjit as dj
    >>> dj.full((1, 2), 0.5)
    array([[0.5, 0.5]], dtype=float32)
    """

    name = "full"

    shape: int | Sequence[int]
    value: Array

    def lower(self, t: Trace, output: Output) -> View:
        natural = BOOL if isinstance(self.value, bool) else S64 if is_whole(self.value) else F32
        view = plain_view(output, _shape(self.shape), self.value.dtype if isinstance(self.value, View) else natural)
        fill(t, view, self.value)
        return view


class Arange(Typed):
    """start, start + step, ... up to but without stop: s64 for integers, else computed in f64 and stored as f32.

    >>> import dnnjit as dj
    >>> dj.arange(7, 0, -3)
    array([7, 4, 1])
    """

    name = "arange"

    start: float
    stop: float | None = None
    step: float = 1

    def lower(self, t: Trace, output: Output) -> View:
        start, stop = (0, self.start) if self.stop is None else (self.start, self.stop)
        first, last, stride = (as_real(name, n) for name, n in (("start", start), ("stop", stop), ("step", self.step)))
        if not stride or not all(map(math.isfinite, (first, last, stride, (last - first) / stride))):
            raise InvalidArguments(
                f"start, stop and step are {first}, {last} and {stride}; use finite ones, and no step of 0"
            )
        whole = all(map(is_whole, (start, stop, self.step)))
        count = -((start - stop) // self.step) if whole else math.ceil((last - first) / stride)
        shape = (as_integer("the number of elements", max(count, 0)),)
        return _count(t, plain_view(output, shape, S64 if whole else F32), 0, start, self.step)


class Iota(Typed):
    """Each element's own index along an axis, as s64.

    >>> import dnnjit as dj
    >>> dj.iota((2, 2), 0)
    array([[0, 0],
           [1, 1]])
    """

    name = "iota"

    shape: int | Sequence[int]
    axis: int = -1

    def lower(self, t: Trace, output: Output) -> View:
        shape = _shape(self.shape)
        return _count(t, plain_view(output, shape, S64), as_axis(self.axis, len(shape)), 0, 1)


cast = function(Cast)
full = function(Full)
arange = function(Arange)
iota = function(Iota)
