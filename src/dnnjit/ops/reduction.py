"""Reductions over any axes."""

from math import prod
from typing import Any

from dnnjit.core.dtypes import F32, S32
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View
from dnnjit.expr.activations import activation
from dnnjit.expr.node import Expr, lift, number, substitute
from dnnjit.expr.primitives import at_least
from dnnjit.forms.body import RESULT, reduced
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Trace, as_axis, as_flag, as_real, precision, stored_types

_KINDS = {"max": "max", "min": "min", "sum": "sum", "mul": "product", "mean": "sum"}
_NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")


def _value(x: Expr, algorithm: str, count: int, p: float, eps: float) -> Expr:
    kind = _KINDS.get(algorithm, "sum")
    if not count and kind in ("max", "min"):
        raise InvalidArguments(f"the reduced axes are empty, and {kind} has no value for no elements")
    if algorithm in _NORMS:
        if not 1 <= p < float("inf"):
            raise InvalidArguments(f"p is {p}; use a finite number from 1 up")
        x = activation("pow", x if p == 2 else abs(x), 1.0, p)
    total = reduced(kind, x) if count else lift(float(kind == "product"))
    if algorithm not in _NORMS:
        return total / number(count) if algorithm == "mean" else total
    total = at_least(total, number(eps)) if algorithm.endswith("max") else total + number(eps)
    return total if "power" in algorithm else activation("pow", total, 1.0, 1 / p)


def reduce(t: Trace, output: Output, x: Any, algorithm: Any, axis: Any, keepdims: Any, p: Any, eps: Any) -> View:
    x, algorithm = t.operand("x", x), one_of("algorithm", algorithm, [*_KINDS, *_NORMS])
    rank, keepdims = len(x.shape), as_flag("keepdims", keepdims)
    listed = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    axes = tuple(sorted(as_axis(each, rank) for each in listed))
    if len(set(axes)) < len(axes):
        raise InvalidArguments(f"axis is {axis}; name each axis once")
    count, ones = prod(x.shape[a] for a in axes), tuple(1 if a in axes else n for a, n in enumerate(x.shape))
    value = _value(x.value, algorithm, count, as_real("p", p), as_real("eps", eps))

    dtype = x.dtype or F32
    if not dtype.is_float and algorithm not in ("max", "min"):
        dtype = S32 if algorithm in ("sum", "mul") else F32
    kept = [a for a in range(rank) if keepdims or a not in axes]
    view = output.view(tuple(ones[a] for a in kept), dtype, tuple(kept.index(a) for a in x.order if a in kept))
    body = output.body(t, RESULT, view)
    for a in () if keepdims else axes:
        body = body.map(lambda operand, a=a: operand.insert(a))  # type: ignore[misc]
    stores = [(place, substitute(formula, RESULT, value)) for place, formula in body.stores()]
    t.map(x.shape if count else ones, stores, precision(dtype, *stored_types(stores)), axes)
    return view
