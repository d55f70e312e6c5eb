"""Gradients of softmax and the norms.

For a norm, let r = 1 / sqrt(variance + eps), h = (x - mean) r and g = dy scale. Then dx = r (g - mean(g) - h mean(g h))
over the axes of the statistics, or r g where those were given. The scale's gradient sums dy h, and the shift's dy.
"""

from math import prod
from typing import Any

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.functions import exp
from dnnjit.expr.node import Expr, lift, number
from dnnjit.expr.primitives import fma, select
from dnnjit.forms.body import load, reduced
from dnnjit.ops.channel_norms import channel_groups, stays_in_cache
from dnnjit.ops.epilogue import Output
from dnnjit.ops.gradients import incoming, outputs, place, store_sum, store_sums, wanted
from dnnjit.ops.normalization import inverse_deviation
from dnnjit.ops.operands import Operand, Trace, fitted, float_precision, precision
from dnnjit.ops.options import as_axis, as_flag, as_integer


def softmax(t: Trace, output: Output, dy: Any, y: Any, axis: Any, logarithm: bool) -> View:
    y = t.operand("y", y)
    flowing, axis = incoming(t, dy, y.shape).value, as_axis(axis, len(y.shape))
    if logarithm:
        value = fma(exp(y.value), -reduced("sum", flowing), flowing)
    else:
        value = y.value * (flowing - reduced("sum", flowing * y.value))
    view = place(output, y)
    t.map(y.shape, output.stores(t, value, view), reduced=(axis,))
    return view


def _parameters(t: Trace, x: Operand, scale: Any, shift: Any, length: int, wrt: Any, *more: str) -> tuple[Any, ...]:
    """The wanted names, and each parameter. One that is absent is 1 or 0, and has a gradient only if `wrt` names it."""
    given = {name: t.operand(name, p) for name, p in (("scale", scale), ("shift", shift)) if p is not None}
    dtype: DType | None = next((p.dtype for p in given.values()), float_precision(x.dtype))
    absent = {
        name: Operand(name, (length,), dtype, lift(v), None, (0,)) for name, v in (("scale", 1.0), ("shift", 0.0))
    }
    return wanted(wrt, ("x", *given) if wrt is None else ("x", *absent, *more)), absent | given


def _through_statistics(g: Expr, centred: Expr, r: Expr, count: int, centre: bool = True) -> Expr:
    """dx / r, with all that is the same along the reduced axes gathered in factors."""
    spread = reduced("sum", g * centred) * r * r / number(-count)
    return fma(centred, spread, g - reduced("sum", g) / number(count) if centre else g)


def layer_norm(
    t: Trace,
    output: Output,
    dy: Any,
    x: Any,
    scale: Any,
    shift: Any,
    mean: Any,
    variance: Any,
    eps: Any,
    global_stats: Any,
    wrt: Any,
    centre: bool,
) -> tuple[View, ...]:
    x = t.operand("x", x)
    last, rows, flowing = as_axis(-1, len(x.shape)), x.shape[:-1], incoming(t, dy, x.shape).value
    names, parameters = _parameters(t, x, scale, shift, x.shape[-1], wrt)
    gain, _ = (fitted(operand, x.shape) for operand in parameters.values())
    centred = x.value - load(t.shaped("mean", mean, rows, x).insert(-1)) if centre else x.value
    inverse = View.dense(rows, precision(x.dtype))
    t.map(rows, [(inverse, inverse_deviation(load(t.shaped("variance", variance, rows, x)), eps))])
    r, destinations = load(inverse.insert(-1)), outputs(output, names)

    terms = {"scale": flowing * (centred * r), "shift": flowing}
    summed = [name for name in names if name != "x"]
    first = destinations[summed[0]] if summed else output
    views = dict(zip(summed, store_sums(t, first, [(parameters[name], terms[name]) for name in summed], x.shape)))
    if "x" in names:
        value = flowing if scale is None else flowing * gain
        if not as_flag("global_stats", global_stats):
            value = _through_statistics(value, centred, r, x.shape[-1], centre)
        views["x"] = place(destinations["x"], x)
        t.map(x.shape, destinations["x"].stores(t, value * r, views["x"]), reduced=(last,))
    return tuple(views[name] for name in names)


def channel_norm(
    t: Trace,
    output: Output,
    dy: Any,
    x: Any,
    groups: Any,
    scale: Any,
    shift: Any,
    mean: Any,
    variance: Any,
    eps: Any,
    global_stats: Any,
    relu: Any,
    wrt: Any,
    by_image: bool,
) -> tuple[View, ...]:
    """Group norm if `by_image`, else batch norm. One pass sums dy and dy (x - mean) by channel, and one writes dx."""
    x, is_global = t.operand("x", x), as_flag("global_stats", global_stats)
    count, members = channel_groups(x, as_integer("groups", groups, 1) if by_image else None)
    (images, channels, *spatial), real, flowing = x.shape, precision(x.dtype), incoming(t, dy, x.shape).value
    names, parameters = _parameters(t, x, scale, shift, channels, wrt, *(() if relu is None else ("addend",)))
    operands, destinations = parameters | {"x": x, "addend": x}, outputs(output, names)
    views = {name: place(destinations[name], operands[name]) for name in names}
    table = (images if by_image else 1, count, members)  # of what each channel has its own
    axes = (0,) * (not by_image) + tuple(range(2, len(x.shape)))
    size = prod(x.shape[axis] for axis in axes) * table[2]

    def over_image(view: View) -> View:
        """A table, with x's axes."""
        flat = view.merge(1, 3)
        assert flat is not None
        return flat.extended(len(spatial))

    def by_channel(view: View) -> View:
        return view.split(0, *table[1:]).insert(0)

    def statistic(name: str, given: Any) -> View:
        view = t.shaped(name, given, table[not by_image : 2], x).insert(-1)
        return view if by_image else view.insert(0)

    gain = lift(1.0) if scale is None else load(by_channel(t.shaped("scale", scale, (channels,), x)))
    if shift is not None:
        t.shaped("shift", shift, (channels,), x)
    if relu is not None:
        flowing = select(load(t.shaped("relu", relu, x.shape, x)) <= 0, 0.0, flowing)
    addend = destinations["addend"].stores(t, flowing, views["addend"]) if "addend" in names else []
    centre, inverse, factor, total, moment, slope, offset = (View.dense(table, real) for _ in range(7))
    r = inverse_deviation(load(statistic("variance", variance)), eps)
    t.map(table, [(centre, load(statistic("mean", mean))), (inverse, r), (factor, r * gain)])
    centred, r = x.value - load(over_image(centre)), load(inverse)
    sums = [(over_image(total), reduced("sum", flowing)), (over_image(moment), reduced("sum", flowing * centred))]

    # One nest serves where dx needs no sums, or a channel is still in the cache when they are known.
    is_fused = "x" in names and (size > 0 if is_global else not by_image and stays_in_cache(x, size, members))
    if is_fused:
        value = flowing if is_global else _through_statistics(flowing, centred, load(over_image(inverse)), size)
        value *= load(over_image(factor))
        t.map(x.shape, destinations["x"].stores(t, value, views["x"]) + addend + sums, reduced=axes)
    elif size:
        t.map(x.shape, sums + addend, reduced=axes)
        if addend and views["addend"].dtype is real and destinations["addend"] == Output():
            flowing = load(views["addend"])  # one stream in place of dy and the mask
    else:
        t.map(table, [(total, lift(0.0)), (moment, lift(0.0))])
    if "x" in names and not is_fused:
        means = [reduced("sum", gain * each) / number(-size) for each in (load(total), load(moment) * r)]
        t.map(table, [(offset, means[0] * r), (slope, means[1] * r * r)], reduced=(2,))
        rest = fma(centred, load(over_image(slope)), load(over_image(offset)))
        value = fma(flowing, load(over_image(factor)), rest)
        t.map(x.shape, destinations["x"].stores(t, value, views["x"]))
    flat = [load(view.merge(1, 3) or view) for view in (total, moment, inverse)]
    for name, value in (("scale", flat[1] * flat[2] if size else flat[1]), ("shift", flat[0])):
        if name in names:
            store_sum(t, destinations[name], views[name], value, (table[0], channels))
    return tuple(views[name] for name in names)
