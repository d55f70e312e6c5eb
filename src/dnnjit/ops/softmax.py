"""Softmax, its logarithm, the softmax of masked rows, and their gradients."""

from dataclasses import KW_ONLY
from math import inf

from dnnjit.core.view import View
from dnnjit.expr.functions import exp, exp_nonpositive, log, log1p
from dnnjit.expr.node import lift
from dnnjit.expr.primitives import at_least, equal, fma, select
from dnnjit.ir.epilogue import kept, reduced
from dnnjit.ops.base import Backward, Fusing, Results, Run, function
from dnnjit.ops.contractions import check_math_modes
from dnnjit.ops.gradients import incoming, place
from dnnjit.ops.operands import Array, Dropout, Trace, float_or_f32, float_precision
from dnnjit.ops.options import as_axis, as_flag
from dnnjit.ops.output import Output

__all__ = ["log_softmax", "safe_softmax", "softmax"]


class _Softmax(Fusing):
    differentiable = ("x",)
    saves_result = True

    x: Array
    axis: int = -1

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        results = run(self)
        return results, self.pullback(wanted, y=results[0] if isinstance(results, tuple) else results)


class Softmax(_Softmax):
    """exp(x - max(x)) / sum(exp(x - max(x))) along an axis.

    >>> import numpy as np, dnnjit as dj
    >>> dj.softmax(np.float32([-1e30, -1e30]))
    array([0.5, 0.5], dtype=float32)
    """

    name = "softmax"
    written = "dropout"
    logarithm = False

    _: KW_ONLY
    dropout: Dropout | None = None
    accumulation: str | None = None

    def lower(self, t: Trace, output: Output) -> View:
        check_math_modes(None, self.accumulation)
        x = t.operand("x", self.x)
        axis = as_axis(self.axis, len(x.shape))
        shifted = x.value - reduced("max_skipping_nan", x.value)  # a NaN reaches every result through the sum
        if self.logarithm:
            # The largest term is 1. Summing the rest apart keeps the digits of a result near 0: a confident prediction.
            is_top = equal(shifted, 0)
            rest = reduced("sum", select(is_top, 0, exp_nonpositive(shifted)))
            tops = reduced("sum", select(is_top, 1, 0))
            value = shifted - log1p(rest + (tops - 1))
        else:
            power = kept(exp_nonpositive(shifted))
            value = power * (1 / reduced("sum", power))
        view = output.view(x.shape, float_or_f32(x.dtype), x.order)
        t.map(view.shape, output.stores(t, value, view), reduced=(axis,))
        return view


class LogSoftmax(Softmax):
    """x - max(x) - log(sum(exp(x - max(x)))) along an axis.

    >>> import numpy as np, dnnjit as dj
    >>> dj.log_softmax(np.float32([0, -200]))
    array([   0., -200.], dtype=float32)
    """

    name = "log_softmax"
    logarithm = True


class SafeSoftmax(_Softmax):
    """As `softmax`, but a row that is all -inf gives zeros and not NaN.

    `return_stats` also gives log(sum(exp(x))), with the axis kept at size 1. It is 0 for such a row.

    >>> import numpy as np, dnnjit as dj
    >>> dj.safe_softmax(np.float32([[0, 0], [-np.inf, -np.inf]]))
    array([[0.5, 0.5],
           [0. , 0. ]], dtype=float32)
    """

    name = "safe_softmax"

    _: KW_ONLY
    return_stats: bool = False

    def lower(self, t: Trace, output: Output) -> Results:
        """The largest term is 1, so only a row that is all -inf has a sum under 1. A NaN reaches the sum as it does."""
        x = t.operand("x", self.x)
        axis = as_axis(self.axis, len(x.shape))
        top = reduced("max_skipping_nan", x.value)
        top = select(equal(top, -inf), 0.0, top)
        power = kept(exp_nonpositive(x.value - top))
        total = at_least(reduced("sum", power), 1.0)
        view = output.view(x.shape, float_or_f32(x.dtype), x.order)
        stores = output.stores(t, power * (1 / total), view)
        if not as_flag("return_stats", self.return_stats):
            t.map(view.shape, stores, reduced=(axis,))
            return view
        sums = View.dense([1 if each == axis else n for each, n in enumerate(x.shape)], float_precision(x.dtype))
        if x.shape[axis]:
            t.map(view.shape, [*stores, (sums, top + log(total))], reduced=(axis,))
        else:
            t.map(sums.shape, [(sums, lift(0.0))])
        return view, sums


class SoftmaxBackward(Backward):
    """y * (dy - sum(dy * y)) along an axis, for the forward result y.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.softmax(np.float32([1, 0]), np.float32([0.5, 0.5]))
    array([ 0.25, -0.25], dtype=float32)
    """

    forward = Softmax
    logarithm = False

    y: Array
    axis: int = -1

    def lower(self, t: Trace, output: Output) -> View:
        y = t.operand("y", self.y)
        flowing, axis = incoming(t, self.dy, y.shape).value, as_axis(self.axis, len(y.shape))
        if self.logarithm:
            value = fma(exp(y.value), -reduced("sum", flowing), flowing)
        else:
            value = y.value * (flowing - reduced("sum", flowing * y.value))
        view = place(output, y)
        t.map(y.shape, output.stores(t, value, view), reduced=(axis,))
        return view


class LogSoftmaxBackward(SoftmaxBackward):
    """dy - exp(y) * sum(dy) along an axis, for the forward result y.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.log_softmax(np.float32([0, 1]), np.float32([0, -200]))
    array([-1.,  1.], dtype=float32)
    """

    forward = LogSoftmax
    logarithm = True


SafeSoftmax.backward = SoftmaxBackward

softmax = function(Softmax)
log_softmax = function(LogSoftmax)
safe_softmax = function(SafeSoftmax)
