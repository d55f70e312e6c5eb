"""Reductions over any axes."""

from math import inf, prod
from typing import Any

from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View
from dnnjit.expr.activations import activation
from dnnjit.expr.node import Expr, lift, number, walk
from dnnjit.expr.primitives import at_least, equal, not_equal, select, to_integer, to_real
from dnnjit.forms.body import RESULT, position, reduced, stores_with
from dnnjit.ops.arithmetic import exactly, is_whole, saturated
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Operand, Trace, precision
from dnnjit.ops.options import as_axes, as_flag, as_integer, as_real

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


def _result(output: Output, x: Operand, axes: Shape, keepdims: Any, dtype: DType) -> View:
    kept = [a for a in range(len(x.shape)) if as_flag("keepdims", keepdims) or a not in axes]
    shape, order = (
        tuple(1 if a in axes else x.shape[a] for a in kept),
        tuple(kept.index(a) for a in x.order if a in kept),
    )
    return output.view(shape, dtype, order, copied_type=S64)


def _store(t: Trace, output: Output, x: Operand, axes: Shape, value: Expr, view: View, least: DType) -> View:
    body = output.body(t, RESULT, view)
    for a in () if view.rank == len(x.shape) else axes:
        body = body.map(lambda operand, a=a: operand.insert(a))  # type: ignore[misc]
    stores = stores_with(body, value)
    shape = x.shape if all(x.shape[a] for a in axes) else body.shape
    read = [node.payload.dtype for node in walk(formula for _, formula in stores) if node.op == "load"]
    t.map(shape, stores, precision(least, *read), axes)
    return view


def _without_repeats(t: Trace, x: Operand, axes: Shape) -> Operand:
    """One index of each of the axes that it is broadcast along. A sum of equal terms rounds the same way each time."""
    if (view := x.view) is None:
        return x
    shape = [1 if a in axes and not view.strides[a] else n for a, n in enumerate(view.shape)]
    return x if tuple(shape) == view.shape else t.operand(x.name, view.restride(shape, view.strides))


def reduce(t: Trace, output: Output, x: Any, algorithm: Any, axis: Any, keepdims: Any, p: Any, eps: Any) -> View:
    is_long = isinstance(x, View) and x.dtype is S64
    x, algorithm = t.operand("x", x, is_long), one_of("algorithm", algorithm, [*_KINDS, *_NORMS, *_TESTS])
    axes, keepdims = as_axes(axis, len(x.shape)), as_flag("keepdims", keepdims)
    count, dtype = prod(x.shape[a] for a in axes), x.dtype or F32
    if algorithm in _TESTS:
        value = reduced(_TESTS[algorithm], to_real(not_equal(x.value, 0))) if count else lift(float(algorithm == "all"))
        return _store(t, output, x, axes, value, _result(output, x, axes, keepdims, BOOL), F32)
    if count and _KINDS.get(algorithm, "sum") == "sum" and dtype.is_float:
        x = _without_repeats(t, x, axes)
    copies = count // prod(x.shape[a] for a in axes) if count else 1
    value = _value(x.value, algorithm, count, copies, as_real("p", p), as_real("eps", eps))
    if not dtype.is_float and algorithm not in ("max", "min"):
        dtype = F32 if algorithm not in ("sum", "mul") else S64 if is_long else S32
    view = _result(output, x, axes, keepdims, dtype)
    is_exact = is_whole(x.view) and S64 in (x.dtype, view.dtype) and algorithm in ("sum", "mul", "max", "min")
    if is_exact and count and output.is_plain:
        value = saturated(reduced(f"integer_{_KINDS[algorithm]}", exactly(t, "x", x.view)), view.dtype)
    return _store(t, output, x, axes, value, view, precision(dtype, view.dtype))


def position_of(t: Trace, output: Output, x: Any, axis: Any, keepdims: Any, last: Any, kind: str) -> View:
    """One pass finds the extreme, and a second the first or last place that holds it."""
    x, last = t.operand("x", x, any_type=True), as_flag("last", last)
    axes = as_axes(axis if axis is None else as_integer("axis", axis), len(x.shape))
    if not (count := prod(x.shape[a] for a in axes)):
        raise InvalidArguments(f"the reduced axes are empty, and {kind} has no value for no elements")
    if x.dtype is S64:
        found = equal(exactly(t, "x", x.view), reduced(f"integer_{kind}", exactly(t, "x", x.view)))
    else:
        found = equal(x.value, reduced(kind, x.value)) | not_equal(x.value, x.value)
    steps = [prod(x.shape[b] for b in axes if b > a) if a in axes else 0 for a in range(len(x.shape))]
    is_short = count <= 1 << F32.mantissa + 1
    index = to_real(to_integer(position(x.shape, tuple(steps)), 32 if is_short else 64))
    value = reduced("max_skipping_nan", select(found, index if last else -index, -inf))
    view = _result(output, x, axes, keepdims, S64)
    return _store(t, output, x, axes, abs(value), view, precision(x.dtype, F32 if is_short else F64))
