"""Gradients of the operations that move, join and reduce arrays."""

from math import prod
from typing import Any

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.activations import activation
from dnnjit.expr.derivatives import gradient
from dnnjit.expr.node import Expr, lift, number
from dnnjit.expr.primitives import at_least, equal, select, to_real
from dnnjit.forms.body import load, reduced
from dnnjit.ops import movement, reduction
from dnnjit.ops.epilogue import Output
from dnnjit.ops.gradients import incoming, place, store_sum, store_sums, wanted
from dnnjit.ops.operands import Trace, precision
from dnnjit.ops.options import as_axes, as_axis, as_integer


def reorder(t: Trace, output: Output, dy: Any, x: Any) -> View:
    x = t.operand("x", x)
    return store_sums(t, output, [(x, incoming(t, dy, x.shape).value)], x.shape)[0]


def concat(t: Trace, output: Output, dy: Any, arrays: Any, axis: Any) -> tuple[View, ...]:
    dy = incoming(t, dy, movement.concat(Trace(), Output(), arrays, axis).shape)
    whole, axis, start, views = t.viewed(dy, precision(dy.dtype)), as_axis(axis, len(dy.shape)), 0, list[View]()
    for part in (t.operand("a part", array) for array in arrays):
        value = load(whole.slice(axis, start, part.shape[axis]))
        views += store_sums(t, Output() if views else output, [(part, value)], part.shape)
        start += part.shape[axis]
    return tuple(views)


def sum_arrays(t: Trace, output: Output, dy: Any, arrays: Any, scales: Any, wrt: Any) -> tuple[View, ...]:
    dy = incoming(t, dy, movement.sum_arrays(Trace(), Output(), arrays, scales).shape)
    terms, views = [t.operand("a term", array) for array in arrays], list[View]()
    for name in wanted(wrt, ("arrays", "scales")[: 1 + isinstance(scales, View)]):
        if name == "scales":
            views.append(view := place(first := Output() if views else output, t.operand("scales", scales)))
            sums = View.dense(view.shape, precision(view.dtype))
            for i, term in enumerate(terms):
                store_sum(t, Output(), sums.at(0, i), dy.value * term.value, dy.shape)
            store_sum(t, first, view, load(sums), view.shape)
            continue
        values = [dy.value] * len(terms)
        if scales is not None:
            factors = [
                load(scales.at(0, i)) if isinstance(scales, View) else number(scales[i]) for i in range(len(terms))
            ]
            values = [dy.value * factor for factor in factors]
        pairs = list(zip(terms, values))
        for start in range(0, len(pairs), movement.SUM_TERMS):
            views += store_sums(t, Output() if views else output, pairs[start : start + movement.SUM_TERMS], dy.shape)
    return tuple(views)


def shuffle(t: Trace, output: Output, dy: Any, groups: Any, axis: Any) -> View:
    """Shuffling by the size of a group undoes shuffling by their number."""
    shape, groups = t.operand("dy", dy).shape, as_integer("groups", groups, 1)
    members, rest = divmod(extent := shape[as_axis(axis, len(shape))], groups)
    if rest:
        raise InvalidArguments(f"dy has {extent} along axis {axis}, which groups={groups} does not divide")
    return movement.shuffle(t, output, dy, max(members, 1), axis)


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


def reduce(
    t: Trace, output: Output, dy: Any, x: Any, algorithm: Any, axis: Any, keepdims: Any, p: Any, eps: Any
) -> View:
    dy = incoming(t, dy, reduction.reduce(Trace(), Output(), x, algorithm, axis, keepdims, p, eps).shape)
    x = t.operand("x", x)
    spread = t.viewed(dy, precision(dy.dtype, x.dtype))
    axes = as_axes(axis, len(x.shape))
    for each in () if keepdims else axes:
        spread = spread.insert(each)
    if algorithm == "sum":
        value = load(spread)
    elif algorithm == "mean":
        value = load(spread) / number(prod(x.shape[each] for each in axes))
    elif algorithm in ("max", "min"):  # ties share dy, as in PyTorch's amax
        is_extreme = to_real(equal(x.value, reduced(algorithm, x.value)))
        value = is_extreme * (load(spread) / reduced("sum", is_extreme))
    elif algorithm in ("any", "all"):
        value = lift(0.0)
    elif algorithm == "mul":
        value = _of_product(load(spread), x.value)
    else:
        value = _of_norm(load(spread), x.value, algorithm, float(p), float(eps))
    view = place(output, x)
    t.map(x.shape, output.stores(t, value, view), reduced=axes)
    return view
