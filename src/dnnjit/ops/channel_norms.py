"""Batch and group normalization: statistics over many axes, and parameters for each channel."""

from math import prod
from typing import Any

from dnnjit.core.dtypes import F64
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import at_least, fma
from dnnjit.forms.blocked import is_stand_in
from dnnjit.forms.body import RESULT, load, reduced, stores_with
from dnnjit.ops.epilogue import Output
from dnnjit.ops.normalization import inverse_deviation, moments, standardized
from dnnjit.ops.operands import Operand, Trace, float_or_f32, float_precision, precision
from dnnjit.ops.options import as_flag, as_integer

FUSED_COUNT = 1 << 16  # so many elements are still in the cache when their statistics are known
BLOCK_CHANNELS = 8  # of a blocked layout, at least, are summed side by side


def _statistics(t: Trace, x: View, axes: Shape, mean: View, variance: View) -> None:
    """For x (N, group, member, spatial...), into f64 views.

    One pass sums x and its squares for each channel. In f64 their difference keeps all of f32's digits, even where the
    mean is 1e4 times the spread.
    """
    count = prod(x.shape[axis] for axis in axes)
    if not count:
        t.map(mean.shape, [(view, number(float("nan"))) for view in (mean, variance)])
    elif precision(x.dtype) is F64:
        t.map(x.shape, list(zip((mean, variance), moments(load(x), count)[1:])), F64, axes)
    else:
        first = tuple(axis for axis in axes if axis != 2)
        sums = [View.dense([1 if axis in first else n for axis, n in enumerate(x.shape)], F64) for _ in range(2)]
        t.map(x.shape, [(sums[0], reduced("sum", load(x))), (sums[1], reduced("sum", load(x) * load(x)))], F64, first)
        average, square = (reduced("sum", load(view)) / number(count) for view in sums)
        t.map(sums[0].shape, [(mean, average), (variance, at_least(square - average * average, 0))], F64, (2,))


def channel_groups(x: Operand, groups: int | None) -> tuple[int, int]:
    """How many groups there are, and the channels of each. With None, each channel is a group."""
    if len(x.shape) < 2:
        raise InvalidArguments(f"x has shape {x.shape}; use (N, C, *spatial)")
    channels = x.shape[1]
    if groups is None:
        return channels, 1
    if channels % groups:
        raise InvalidArguments(f"x has {channels} channels, which groups={groups} does not divide")
    return groups, channels // groups


def stays_in_cache(x: Operand, size: int, members: int) -> bool:
    """Whether the `size` elements of one statistic lie in runs, and are still near once it is known."""
    if x.view and is_stand_in(x.view):  # a block of channels is such a run
        return members == 1 and 0 < size <= FUSED_COUNT // BLOCK_CHANNELS
    innermost = x.order[-1]
    return innermost > 1 and x.shape[innermost] > 1 and 0 < size <= FUSED_COUNT


def _normalize(
    t: Trace, output: Output, x: Any, groups: Any, scale: Any, shift: Any, eps: Any, given: tuple[Any, Any], stats: Any
) -> View | tuple[View, ...]:
    """Batch norm where `groups` is None: each channel is a group, which spans the batch."""
    x = t.operand("x", x)
    count, members = channel_groups(x, groups)
    (images, channels, *spatial), real = x.shape, precision(x.dtype)
    ones = (1,) * len(spatial)
    rows = (count,) if groups is None else (images, count)
    axes = (0,) * (groups is None) + tuple(range(2, len(x.shape) + 1))

    def grouped(view: View) -> View:
        return view.split(1, count, members)

    def spread(view: View) -> View:
        """Statistics, with x's axes."""
        view = view.insert(0) if groups is None else view
        return view.extended(1 + len(spatial))

    def parameter(name: str, operand: Any) -> Expr | None:
        if operand is None:
            return None
        view = t.shaped(name, operand, (channels,), x)
        return load(grouped(view.insert(0).extended(len(spatial))))

    if (given[0] is None) != (given[1] is None):
        raise InvalidArguments("give both mean and variance, or neither")
    scale, shift, source = parameter("scale", scale), parameter("shift", shift), grouped(t.viewed(x, real))
    view = output.view(x.shape, float_or_f32(x.dtype), x.order)
    epilogue = output.body(t, RESULT, view).map(grouped)
    saved = [View.dense(rows, float_precision(x.dtype)) for _ in range(2 * as_flag("return_stats", stats))]

    size = prod(source.shape[axis] for axis in axes)
    if given[0] is None and stays_in_cache(x, size, members):
        centred, *statistics = moments(load(source), size)
        value = standardized(centred, statistics[1], eps, scale, shift)
        stores = stores_with(epilogue, value)
        t.map(source.shape, stores + list(zip(map(spread, saved), statistics)), real, axes)
        return (view, *saved) if saved else view

    if given[0] is None:
        mean, variance = (spread(View.dense(rows, F64)) for _ in range(2))
        _statistics(t, source, axes, mean, variance)
    else:
        mean, variance = (spread(t.shaped(name, s, rows, x)) for name, s in zip(("mean", "variance"), given))
    if saved:
        t.map(mean.shape, list(zip(map(spread, saved), (load(mean), load(variance)))))
    # y = (x - centre) * factor * scale + offset. The offset takes up what rounding the mean to the centre lost.
    centre, factor, offset = (View.dense((mean.shape[0], count, members, *ones), real) for _ in range(3))
    t.map(centre.shape, [(centre, load(mean)), (factor, inverse_deviation(load(variance), eps))], F64)
    lost = (
        (load(centre) - load(mean)) * load(factor) * (1 if scale is None else scale) if given[0] is None else number(0)
    )
    t.map(centre.shape, [(offset, lost if shift is None else lost + shift)], F64)

    def ungrouped(view: View) -> Expr:
        return load(view.merge(1, 3) or view)

    value = x.value - ungrouped(centre)
    if scale is None:
        value = fma(value, ungrouped(factor), ungrouped(offset))
    else:  # not folded into the factor, where the product could overflow
        value = fma(value * ungrouped(factor), ungrouped(scale.payload), ungrouped(offset))
    t.map(x.shape, output.stores(t, value, view))
    return (view, *saved) if saved else view


def batch_norm(
    t: Trace, output: Output, x: Any, scale: Any, shift: Any, eps: Any, mean: Any, variance: Any, return_stats: Any
) -> View | tuple[View, ...]:
    return _normalize(t, output, x, None, scale, shift, eps, (mean, variance), return_stats)


def group_norm(
    t: Trace,
    output: Output,
    x: Any,
    groups: Any,
    scale: Any,
    shift: Any,
    eps: Any,
    mean: Any,
    variance: Any,
    return_stats: Any,
) -> View | tuple[View, ...]:
    groups = as_integer("groups", groups, 1)
    return _normalize(t, output, x, groups, scale, shift, eps, (mean, variance), return_stats)
