"""Operations that scale their input by statistics of its own: softmax and the norms."""

from math import inf, prod
from typing import Any

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.functions import exp_nonpositive, log1p
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import at_least, equal, fma, select, sqrt
from dnnjit.forms.body import kept, load, reduced
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Trace, fitted, float_or_f32, float_precision
from dnnjit.ops.options import as_axis, as_flag, as_real
from dnnjit.ops.products import check_math_modes


def softmax(t: Trace, output: Output, x: Any, axis: Any, accumulation: Any, logarithm: bool) -> View:
    check_math_modes(None, accumulation)
    x = t.operand("x", x)
    axis = as_axis(axis, len(x.shape))
    shifted = x.value - reduced("max_skipping_nan", x.value)  # a NaN reaches every result through the sum
    if logarithm:
        # The largest term is 1. Summing the rest apart keeps the digits of a result near 0: a confident prediction.
        is_top = equal(shifted, 0)
        rest, tops = reduced("sum", select(is_top, 0, exp_nonpositive(shifted))), reduced("sum", select(is_top, 1, 0))
        value = shifted - log1p(rest + (tops - 1))
    else:
        power = kept(exp_nonpositive(shifted))
        value = power * (1 / reduced("sum", power))
    view = output.view(x.shape, float_or_f32(x.dtype), x.order)
    t.map(view.shape, output.stores(t, value, view), reduced=(axis,))
    return view


def moments(x: Expr, count: int) -> tuple[Expr, Expr, Expr]:
    """x less its mean, the mean, and the variance.

    The second pass also sums what the first one's rounded mean left over, so a large mean costs no accuracy.
    """
    n = number(count)
    rough = reduced("sum", x) / n
    deviation = x - rough
    excess = reduced("sum", deviation) / n
    square = reduced("sum", deviation * deviation) / n
    variance = select(square < inf, at_least(square - excess * excess, 0), square)
    return deviation - excess, select(equal(excess, excess), rough + excess, rough), variance


def inverse_deviation(variance: Expr, eps: Any) -> Expr:
    if not as_real("eps", eps) >= 0:
        raise InvalidArguments(f"eps is {eps}; use zero or more")
    return 1 / sqrt(variance + number(eps))


def standardized(centred: Expr, variance: Expr, eps: Any, scale: Expr | None, shift: Expr | None) -> Expr:
    value = centred * inverse_deviation(variance, eps)
    if shift is None:
        return value if scale is None else value * scale
    return value + shift if scale is None else fma(value, scale, shift)


def layer_norm(
    t: Trace,
    output: Output,
    x: Any,
    scale: Any,
    shift: Any,
    eps: Any,
    mean: Any,
    variance: Any,
    return_stats: Any,
    centre: bool,
) -> View | tuple[View, ...]:
    x = t.operand("x", x)
    last, rows = as_axis(-1, len(x.shape)), x.shape[:-1]
    scale, shift = (
        None if p is None else fitted(t.operand(n, p), x.shape) for n, p in (("scale", scale), ("shift", shift))
    )

    def given(name: str, statistic: Any) -> Expr:
        view = t.array(name, statistic)
        if view.shape != rows:
            raise InvalidArguments(f"{name} has shape {view.shape}, but x {x.shape} needs {rows}")
        return load(view.insert(-1))

    if centre and (mean is None) != (variance is None):
        raise InvalidArguments("give both mean and variance, or neither")
    if variance is not None:
        statistics = [given("mean", mean)] if centre else []
        statistics.append(given("variance", variance))
        centred = x.value - statistics[0] if centre else x.value
    elif centre:
        centred, *statistics = moments(x.value, x.shape[-1])
    else:
        centred, statistics = x.value, [reduced("sum", x.value * x.value) / number(x.shape[-1])]

    view = output.view(x.shape, float_or_f32(x.dtype), x.order)
    stores = output.stores(t, standardized(centred, statistics[-1], eps, scale, shift), view)
    if not as_flag("return_stats", return_stats):
        t.map(view.shape, stores, reduced=(last,))
        return view
    saved = [View.dense(rows, float_precision(x.dtype)) for _ in statistics]
    summaries = [(place.insert(-1), value) for place, value in zip(saved, statistics)]
    if variance is not None or not prod(x.shape):  # nothing to sum: the mean of no elements is NaN
        summaries = summaries if variance is not None else [(place, number(float("nan"))) for place, _ in summaries]
        t.map(summaries[0][0].shape, summaries, reduced=())
        summaries = []
    t.map(view.shape, stores + summaries, reduced=(last,))
    return view, *saved
