"""Layer and RMS normalization, and what all norms and their gradients share.

Let r = 1 / sqrt(variance + eps), h = (x - mean) r and g = dy scale. Then dx = r (g - mean(g) - h mean(g h)) over the
axes of the statistics, or r g where those were given. The scale's gradient sums dy h, and the shift's dy.
"""

from dataclasses import KW_ONLY
from math import inf, prod
from typing import Any, ClassVar

from dnnjit.core.dtypes import DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift, number
from dnnjit.expr.primitives import at_least, equal, fma, select, sqrt
from dnnjit.ir.epilogue import load, reduced
from dnnjit.ops.base import Backward, Fusing, Names, Results, Run, function
from dnnjit.ops.gradients import destinations, incoming, place, store_sums, wanted
from dnnjit.ops.operands import Array, Operand, Trace, fitted, float_or_f32, float_precision, precision
from dnnjit.ops.options import as_axis, as_flag, as_real
from dnnjit.ops.output import Output

__all__ = ["layer_norm", "rms_norm"]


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


def inverse_deviation(variance: Expr, eps: float) -> Expr:
    if not as_real("eps", eps) >= 0:
        raise InvalidArguments(f"eps is {eps}; use zero or more")
    return 1 / sqrt(variance + number(eps))


def standardized(centred: Expr, variance: Expr, eps: float, scale: Expr | None, shift: Expr | None) -> Expr:
    value = centred * inverse_deviation(variance, eps)
    if shift is None:
        return value if scale is None else value * scale
    return value + shift if scale is None else fma(value, scale, shift)


def norm_parameters(
    t: Trace, x: Operand, scale: object, shift: object, length: int, wrt: Names, *more: str
) -> tuple[Any, ...]:
    """The wanted names, and each parameter. One that is absent is 1 or 0, and has a gradient only if `wrt` names it."""
    given = {name: t.operand(name, p) for name, p in (("scale", scale), ("shift", shift)) if p is not None}
    dtype: DType | None = next((p.dtype for p in given.values()), float_precision(x.dtype))
    absent = {
        name: Operand(name, (length,), dtype, lift(v), None, (0,)) for name, v in (("scale", 1.0), ("shift", 0.0))
    }
    return wanted(wrt, ("x", *given) if wrt is None else ("x", *absent, *more)), absent | given


def through_statistics(g: Expr, centred: Expr, r: Expr, count: int, centre: bool = True) -> Expr:
    """dx / r, with all that is the same along the reduced axes gathered in factors."""
    spread = reduced("sum", g * centred) * r * r / number(-count)
    return fma(centred, spread, g - reduced("sum", g) / number(count) if centre else g)


class Norm(Fusing):
    differentiable = ("x", "scale", "shift")

    _: KW_ONLY
    eps: float = 1e-5
    variance: Array = None
    return_stats: bool = False

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        y, *statistics = results = run(self.replace(return_stats=True))
        saved = dict(zip(("variance", "mean"), reversed(statistics)), global_stats=self.variance is not None)
        return results if self.return_stats else y, self.pullback(wanted, **saved)


class NormBackward(Backward):
    """It takes the statistics that `return_stats` gave, or with `global_stats` those that the forward call was given.

    Those are then constants. Of a shift, only the shape and type are read. `wrt` may name an absent scale or shift.
    """

    _: KW_ONLY
    eps: float = 1e-5
    global_stats: bool = False
    wrt: Names = None


class _LastAxis(Norm):
    centre: ClassVar[bool]

    x: Array
    scale: Array = None

    def lower(self, t: Trace, output: Output) -> Results:
        x = t.operand("x", self.x)
        last, rows = as_axis(-1, len(x.shape)), x.shape[:-1]
        scale, shift = (
            None if p is None else fitted(t.operand(n, p), x.shape)
            for n, p in (("scale", self.scale), ("shift", self.get("shift")))
        )

        def given(name: str, statistic: object) -> Expr:
            view = t.array(name, statistic)
            if view.shape != rows:
                raise InvalidArguments(f"{name} has shape {view.shape}, but x {x.shape} needs {rows}")
            return load(view.insert(-1))

        if self.centre and (self.get("mean") is None) != (self.variance is None):
            raise InvalidArguments("give both mean and variance, or neither")
        if self.variance is not None:
            statistics = [given("mean", self.get("mean"))] if self.centre else []
            statistics.append(given("variance", self.variance))
            centred = x.value - statistics[0] if self.centre else x.value
        elif self.centre:
            centred, *statistics = moments(x.value, x.shape[-1])
        else:
            centred, statistics = x.value, [reduced("sum", x.value * x.value) / number(x.shape[-1])]

        view = output.view(x.shape, float_or_f32(x.dtype), x.order)
        stores = output.stores(t, standardized(centred, statistics[-1], self.eps, scale, shift), view)
        if not as_flag("return_stats", self.return_stats):
            t.map(view.shape, stores, reduced=(last,))
            return view
        saved = [View.dense(rows, float_precision(x.dtype)) for _ in statistics]
        summaries = [(place.insert(-1), value) for place, value in zip(saved, statistics)]
        if self.variance is not None or not prod(x.shape):  # nothing to sum: the mean of no elements is NaN
            summaries = (
                summaries if self.variance is not None else [(place, number(float("nan"))) for place, _ in summaries]
            )
            t.map(summaries[0][0].shape, summaries, reduced=())
            summaries = []
        t.map(view.shape, stores + summaries, reduced=(last,))
        return view, *saved


class LayerNorm(_LastAxis):
    """(x - mean) / sqrt(variance + eps) * scale + shift along the last axis.

    The statistics, of shape `x.shape[:-1]`, are computed unless given. `return_stats` gives `(y, mean, variance)`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.layer_norm(np.float32([[50000, 50002]]), eps=0)
    array([[-1.,  1.]], dtype=float32)
    """

    name = "layer_norm"
    centre = True

    shift: Array = None
    _: KW_ONLY
    mean: Array = None


class RmsNorm(_LastAxis):
    """x / sqrt(variance + eps) * scale + shift along the last axis, where `variance` is the mean of x squared.

    `return_stats` gives `(y, variance)`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.rms_norm(np.float32([[2, -2]]), eps=0)
    array([[ 1., -1.]], dtype=float32)
    """

    name = "rms_norm"
    centre = False

    _: KW_ONLY
    shift: Array = None


class _LastAxisBackward(NormBackward):
    centre: ClassVar[bool]

    x: Array
    scale: Array
    shift: Array

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        x = t.operand("x", self.x)
        last, rows, flowing = as_axis(-1, len(x.shape)), x.shape[:-1], incoming(t, self.dy, x.shape).value
        names, parameters = norm_parameters(t, x, self.scale, self.shift, x.shape[-1], self.wrt)
        gain, _ = (fitted(operand, x.shape) for operand in parameters.values())
        centred = x.value - load(t.shaped("mean", self.get("mean"), rows, x).insert(-1)) if self.centre else x.value
        inverse = View.dense(rows, precision(x.dtype))
        t.map(rows, [(inverse, inverse_deviation(load(t.shaped("variance", self.get("variance"), rows, x)), self.eps))])
        r, places = load(inverse.insert(-1)), destinations(output, names)

        terms = {"scale": flowing * (centred * r), "shift": flowing}
        summed = [name for name in names if name != "x"]
        first = places[summed[0]] if summed else output
        views = dict(zip(summed, store_sums(t, first, [(parameters[name], terms[name]) for name in summed], x.shape)))
        if "x" in names:
            value = flowing if self.scale is None else flowing * gain
            if not as_flag("global_stats", self.global_stats):
                value = through_statistics(value, centred, r, x.shape[-1], self.centre)
            views["x"] = place(places["x"], x)
            t.map(x.shape, places["x"].stores(t, value * r, views["x"]), reduced=(last,))
        return tuple(views[name] for name in names)


class LayerNormBackward(_LastAxisBackward):
    """(dx, dscale, dshift). With h the standardized x and g = dy * scale, dx = (g - mean(g) - h mean(g h)) / deviation.

    >>> import numpy as np, dnnjit as dj
    >>> x = np.float32([[-1, -1, 1, 1]])
    >>> _, mean, variance = dj.layer_norm(x, return_stats=True)
    >>> dj.backward.layer_norm(np.float32([[2, 0, 0, 0]]), x, None, None, mean, variance, eps=0)
    (array([[ 1., -1.,  0.,  0.]], dtype=float32),)
    """

    forward = LayerNorm
    centre = True

    mean: Array
    variance: Array


class RmsNormBackward(_LastAxisBackward):
    """As `layer_norm`, without the means of x and g.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.rms_norm(np.float32([[2, 0]]), np.float32([[1, 1]]), None, None, np.float32([1]), eps=0)
    (array([[ 1., -1.]], dtype=float32),)
    """

    forward = RmsNorm
    centre = False

    variance: Array


layer_norm = function(LayerNorm)
rms_norm = function(RmsNorm)
