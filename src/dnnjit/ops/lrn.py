"""Local response normalization and its gradient."""

from dataclasses import KW_ONLY

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View, channels_last_order
from dnnjit.expr.functions import power
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import fma, sqrt
from dnnjit.ir.blocked import is_logical_view
from dnnjit.ir.epilogue import RESULT, Epilogue, load, merged
from dnnjit.ir.windows import Stencil, Window
from dnnjit.ops.base import Backward, Fusing, function
from dnnjit.ops.gradients import incoming, place
from dnnjit.ops.operands import Array, Operand, Trace, float_or_f32, precision
from dnnjit.ops.options import as_integer, as_real
from dnnjit.ops.output import Output, view_of
from dnnjit.ops.windows import LARGEST_OPTION, channels_last

__all__ = ["lrn"]


def divided(x: Expr, base: Expr, beta: float) -> Expr:
    if beta == 0.75:
        return x / (sqrt(base) * sqrt(sqrt(base)))
    return x / sqrt(base) if beta == 0.5 else x / base if beta == 1 else x * power(base, number(-beta))


def lrn_options(x: Operand, size: object, algorithm: object) -> tuple[int, bool, int]:
    """The size, whether the window runs across the channels, and the divisor of alpha."""
    size = as_integer("size", size, 1)
    across = one_of("algorithm", algorithm, ("across_channels", "within_channel")) == "across_channels"
    if not 2 <= len(x.shape) <= 5:
        raise InvalidArguments(f"x has shape {x.shape}; use (N, C) and up to three spatial dimensions")
    if size > LARGEST_OPTION:
        raise InvalidArguments(f"size is {size}; at most {LARGEST_OPTION} is allowed")
    return size, across, size if across else size ** len(x.shape[2:])


def neighbourhood(source: View, epilogue: Epilogue, size: int, across: bool, compute_type: DType, kind: str) -> Stencil:
    """The stencil over each element's neighbours in LRN."""
    views = [source, *epilogue.views]
    if across:  # the channels are the window's one axis, and the pixels fill the lanes
        views = merged(views, 2, source.rank) or [operand.move(1, -2) for operand in views]
        reach = [0] * (views[0].rank - 3) + [(size - 1) // 2]
    else:
        views = [channels_last(operand) if operand.rank > 2 else operand.insert(1) for operand in views]
        reach = [(size - 1) // 2] * (views[0].rank - 2)
    halves = [min(half, max(0, n - 1)) for half, n in zip(reach, views[0].shape[1:])]
    windows = tuple(Window(2 * half + 1, before=half) for half in halves)
    return Stencil(views[0], windows, Epilogue(tuple(views[1:]), epilogue.values, epilogue.numbers), compute_type, kind)


class _Lrn(Fusing):
    x: Array
    size: int
    _: KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    algorithm: str = "across_channels"


class Lrn(_Lrn):
    """x / (k + alpha / n * sum of the neighbours' squares) ** beta.

    The neighbours are within (size - 1) // 2 "across_channels", where n is `size`, or along each spatial axis
    "within_channel", where n is `size` to the power of their number.

    >>> import numpy as np, dnnjit as dj
    >>> dj.lrn(np.float32([[3, 4]]), 3, alpha=3, beta=0.5, k=0)
    array([[0.6, 0.8]], dtype=float32)
    """

    name = "lrn"
    differentiable = ("x",)
    takes_images = True

    def lower(self, t: Trace, output: Output) -> View:
        x = t.operand("x", self.x)
        size, across, terms = lrn_options(x, self.size, self.algorithm)
        view, compute_type = output.view(x.shape, float_or_f32(x.dtype), x.order), precision(x.dtype)
        source = t.viewed(x, compute_type)
        base = fma(RESULT, number(as_real("alpha", self.alpha) / terms), number(as_real("k", self.k)))
        epilogue = output.epilogue(t, divided(load(source), base, as_real("beta", self.beta)), view)
        t.add(neighbourhood(source, epilogue, size, across, compute_type, "squares"))
        return view


class LrnBackward(_Lrn, Backward):
    """With y = x / base ** beta: dy / base ** beta - 2 beta alpha / n * x * sum of the neighbours' dy * y / base.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.lrn(np.float32([[4, 0]]), np.float32([[1, 1]]), 3, alpha=3, beta=1, k=2)
    array([[ 0.5, -0.5]], dtype=float32)
    """

    forward = Lrn

    def lower(self, t: Trace, output: Output) -> View:
        x = t.operand("x", self.x)
        (size, across, terms), dy = lrn_options(x, self.size, self.algorithm), incoming(t, self.dy, x.shape)
        view, compute_type = place(output, x), precision(x.dtype, dy.dtype)
        source = t.viewed(x, compute_type)
        scale = as_real("alpha", self.alpha) / terms
        beta = as_real("beta", self.beta)
        rank = len(x.shape)  # the temporaries lie as the stencil's lanes want them
        own, shares = (
            View.dense(x.shape, compute_type, None if across else channels_last_order(rank)) for _ in range(2)
        )
        if is_logical_view(source) and is_logical_view(view):
            own, shares = (view_of(Desc(x.shape, compute_type, source.buffer.blocked.desc.tag)) for _ in range(2))
        base = fma(RESULT, number(scale), number(as_real("k", self.k)))
        direct = divided(dy.value, base, beta)
        first = Epilogue.of(x.shape, [(own, direct), (shares, direct * load(source) / base)])
        t.add(neighbourhood(source, first, size, across, compute_type, "squares"))
        second = output.epilogue(t, fma(RESULT * load(source), number(-2 * beta * scale), load(own)), view)
        t.add(neighbourhood(shares, second, size, across, compute_type, "sum"))
        return view


lrn = function(Lrn)
