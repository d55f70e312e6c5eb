"""Reductions over any axes, their gradients, and the positions of extremes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from math import inf, prod

from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View
from dnnjit.expr.activations import activation
from dnnjit.expr.derivatives import gradient
from dnnjit.expr.node import Expr, lift, number, walk
from dnnjit.expr.primitives import at_least, equal, not_equal, select, to_integer, to_real
from dnnjit.ir.epilogue import RESULT, load, position, reduced, stores_with
from dnnjit.ops.arithmetic import exactly, is_whole, saturated
from dnnjit.ops.base import Backward, Fusing, Typed, function
from dnnjit.ops.gradients import incoming, place
from dnnjit.ops.operands import Array, Operand, Trace, precision
from dnnjit.ops.options import as_axes, as_flag, as_integer, as_real
from dnnjit.ops.output import Output

__all__ = ["argmax", "argmin", "reduce"]

_KINDS = {"max": "max", "min": "min", "sum": "sum", "mul": "product", "mean": "sum"}
_TESTS = {"any": "max", "all": "min"}
_NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")


def _value(x: Expr, algorithm: str, count: int, copies: int, p: float, eps: float) -> Expr:
    """Over `count` terms. In a sum, each `x` stands for so many `copies`."""
    kind = _KINDS.get(algorithm, "sum")
    if not count and kind in ("max", "min"):
        raise InvalidArguments(f"the reduced axes are empty, and {kind} has no value for no elements")
    if algorithm in _NORMS:
        if not 1 <= p < float("inf"):
            raise InvalidArguments(f"p is {p}; use a finite number from 1 up")
        x = activation("pow", x if p == 2 else abs(x), 1.0, p)
    total = reduced(kind, x) if count else lift(float(kind == "product"))
    total = total if copies == 1 else total * number(copies)
    if algorithm not in _NORMS:
        return total / number(count) if algorithm == "mean" else total
    total = at_least(total, number(eps)) if algorithm.endswith("max") else total + number(eps)
    return total if "power" in algorithm else activation("pow", total, 1.0, 1 / p)


def _result(output: Output, x: Operand, axes: Shape, keepdims: bool, dtype: DType) -> View:
    kept = [a for a in range(len(x.shape)) if as_flag("keepdims", keepdims) or a not in axes]
    shape = tuple(1 if a in axes else x.shape[a] for a in kept)
    order = tuple(kept.index(a) for a in x.order if a in kept)
    return output.view(shape, dtype, order, copied_type=S64)


def _store(t: Trace, output: Output, x: Operand, axes: Shape, value: Expr, view: View, least: DType) -> View:
    epilogue = output.epilogue(t, RESULT, view)
    for a in () if view.rank == len(x.shape) else axes:
        epilogue = epilogue.map(lambda operand, a=a: operand.insert(a))  # type: ignore[misc]
    stores = stores_with(epilogue, value)
    shape = x.shape if all(x.shape[a] for a in axes) else epilogue.shape
    read = [node.payload.dtype for node in walk(formula for _, formula in stores) if node.op == "load"]
    t.map(shape, stores, precision(least, *read), axes)
    return view


def _without_repeats(t: Trace, x: Operand, axes: Shape) -> Operand:
    """One index of each of the axes that it is broadcast along. A sum of equal terms rounds the same way each time."""
    if (view := x.view) is None:
        return x
    shape = [1 if a in axes and not view.strides[a] else n for a, n in enumerate(view.shape)]
    return x if tuple(shape) == view.shape else t.operand(x.name, view.restride(shape, view.strides))


def _of_product(dy: Expr, x: Expr) -> Expr:
    """The product of the others: with one zero, only that element has a gradient, and with more, none has."""
    is_zero = equal(x, 0)
    rest, zeros = reduced("product", select(is_zero, 1.0, x)), reduced("sum", to_real(is_zero))
    return select(is_zero, select(equal(zeros, 1), dy * rest, 0.0), select(equal(zeros, 0), dy * rest, 0.0) / x)


def _of_norm(dy: Expr, x: Expr, algorithm: str, p: float, eps: float) -> Expr:
    """A norm of 0 has a gradient of 0, as in PyTorch."""
    powers, floor = reduced("sum", activation("pow", abs(x), 1.0, p)), number(eps)
    total = at_least(powers, floor) if algorithm.endswith("max") else powers + floor
    outer = dy * number(p)
    if "power" not in algorithm:
        outer = select(equal(total, 0), 0.0, dy * activation("pow", total, 1.0, 1 / p - 1))
    if algorithm.endswith("max"):
        outer = select(powers < floor, 0.0, outer)
    return outer * (x if p == 2 else gradient("abs", activation("pow", abs(x), 1.0, p - 1), x))


class _Reducing(Typed):
    x: Array
    algorithm: str
    axis: int | Sequence[int] | None = None
    _: KW_ONLY
    keepdims: bool = False
    p: float = 2
    eps: float = 0


class Reduce(_Reducing, Fusing):
    """max, min, sum, mul, mean, any or all over axes, or a norm.

    With s the sum of |x| ** p, norm_lp_power_p_max is max(s, eps) and norm_lp_power_p_sum is s + eps. norm_lp_max and
    norm_lp_sum are their p-th roots.

    >>> import numpy as np, dnnjit as dj
    >>> dj.reduce(np.float32([[3, 4], [6, 8]]), "norm_lp_sum", axis=1)
    array([ 5., 10.], dtype=float32)
    """

    name = "reduce"
    differentiable = ("x",)

    def lower(self, t: Trace, output: Output) -> View:
        is_long = isinstance(self.x, View) and self.x.dtype is S64
        x, algorithm = t.operand("x", self.x, is_long), one_of("algorithm", self.algorithm, [*_KINDS, *_NORMS, *_TESTS])
        axes, keepdims = as_axes(self.axis, len(x.shape)), as_flag("keepdims", self.keepdims)
        count, dtype = prod(x.shape[a] for a in axes), x.dtype or F32
        if algorithm in _TESTS:
            value = (
                reduced(_TESTS[algorithm], to_real(not_equal(x.value, 0))) if count else lift(float(algorithm == "all"))
            )
            return _store(t, output, x, axes, value, _result(output, x, axes, keepdims, BOOL), F32)
        if count and _KINDS.get(algorithm, "sum") == "sum" and dtype.is_float:
            x = _without_repeats(t, x, axes)
        copies = count // prod(x.shape[a] for a in axes) if count else 1
        value = _value(x.value, algorithm, count, copies, as_real("p", self.p), as_real("eps", self.eps))
        if not dtype.is_float and algorithm not in ("max", "min"):
            dtype = F32 if algorithm not in ("sum", "mul") else S64 if is_long else S32
        view = _result(output, x, axes, keepdims, dtype)
        is_exact = is_whole(x.view) and S64 in (x.dtype, view.dtype) and algorithm in ("sum", "mul", "max", "min")
        if is_exact and count and output.is_plain:
            value = saturated(reduced(f"integer_{_KINDS[algorithm]}", exactly(t, "x", x.view)), view.dtype)
        return _store(t, output, x, axes, value, view, precision(dtype, view.dtype))


class ReduceBackward(_Reducing, Backward):
    """dy times the reduction's slope along each element of x. Ties of max or min share dy.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.reduce(np.float32([1]), np.float32([[3, 7, 7]]), "max", axis=1)
    array([[0. , 0.5, 0.5]], dtype=float32)
    """

    forward = Reduce

    def lower(self, t: Trace, output: Output) -> View:
        dy = incoming(t, self.dy, Reduce.of(vars(self)).infer().shape)
        x = t.operand("x", self.x)
        spread = t.viewed(dy, precision(dy.dtype, x.dtype))
        axes = as_axes(self.axis, len(x.shape))
        for each in () if self.keepdims else axes:
            spread = spread.insert(each)
        if self.algorithm == "sum":
            value = load(spread)
        elif self.algorithm == "mean":
            value = load(spread) / number(prod(x.shape[each] for each in axes))
        elif self.algorithm in ("max", "min"):  # ties share dy, as in PyTorch's amax
            is_extreme = to_real(equal(x.value, reduced(self.algorithm, x.value)))
            value = is_extreme * (load(spread) / reduced("sum", is_extreme))
        elif self.algorithm in ("any", "all"):
            value = lift(0.0)
        elif self.algorithm == "mul":
            value = _of_product(load(spread), x.value)
        else:
            value = _of_norm(load(spread), x.value, self.algorithm, float(self.p), float(self.eps))
        view = place(output, x)
        t.map(x.shape, output.stores(t, value, view), reduced=axes)
        return view


class Argmax(Typed):
    """The s64 index of the greatest element along an axis, or in all of x flattened. A NaN counts as greatest.

    Of equal elements it gives the first, or with `last` the last.

    >>> import numpy as np, dnnjit as dj
    >>> dj.argmax(np.float32([[1, 7, 7], [np.nan, 9, 0]]), axis=1)
    array([1, 0])
    """

    name = "argmax"
    kind = "max"

    x: Array
    axis: int | None = None
    _: KW_ONLY
    keepdims: bool = False
    last: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        """One pass finds the extreme, and a second the first or last place that holds it."""
        x, last = t.operand("x", self.x, any_type=True), as_flag("last", self.last)
        axes = as_axes(self.axis if self.axis is None else as_integer("axis", self.axis), len(x.shape))
        if not (count := prod(x.shape[a] for a in axes)):
            raise InvalidArguments(f"the reduced axes are empty, and {self.kind} has no value for no elements")
        if x.dtype is S64:
            found = equal(exactly(t, "x", x.view), reduced(f"integer_{self.kind}", exactly(t, "x", x.view)))
        else:
            found = equal(x.value, reduced(self.kind, x.value)) | not_equal(x.value, x.value)
        steps = [prod(x.shape[b] for b in axes if b > a) if a in axes else 0 for a in range(len(x.shape))]
        is_short = count <= 1 << F32.mantissa + 1
        index = to_real(to_integer(position(x.shape, tuple(steps)), 32 if is_short else 64))
        value = reduced("max_skipping_nan", select(found, index if last else -index, -inf))
        view = _result(output, x, axes, self.keepdims, S64)
        return _store(t, output, x, axes, abs(value), view, precision(x.dtype, F32 if is_short else F64))


class Argmin(Argmax):
    """As `argmax`, for the least element. A NaN counts as least.

    >>> import numpy as np, dnnjit as dj
    >>> dj.argmin(np.int32([4, 2, 2]))
    array(1)
    """

    name = "argmin"
    kind = "min"


reduce = function(Reduce)
argmax = function(Argmax)
argmin = function(Argmin)
