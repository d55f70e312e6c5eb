"""Batch and group normalization, and their gradients: statistics over many axes, and parameters for each channel."""

from dataclasses import KW_ONLY
from math import prod

from dnnjit.core.dtypes import F64
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr, lift, number
from dnnjit.expr.primitives import at_least, fma, select
from dnnjit.ir.blocked import is_logical_view
from dnnjit.ir.epilogue import RESULT, load, reduced, stores_with
from dnnjit.ops.base import Results, function
from dnnjit.ops.gradients import destinations, incoming, place, store_sum
from dnnjit.ops.normalization import (
    Norm,
    NormBackward,
    inverse_deviation,
    moments,
    norm_parameters,
    standardized,
    through_statistics,
)
from dnnjit.ops.operands import Array, Operand, Trace, float_or_f32, float_precision, precision
from dnnjit.ops.options import as_flag, as_integer
from dnnjit.ops.output import Output

__all__ = ["batch_norm", "group_norm"]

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
    if x.view and is_logical_view(x.view):  # a block of channels is such a run
        return members == 1 and 0 < size <= FUSED_COUNT // BLOCK_CHANNELS
    innermost = x.order[-1]
    return innermost > 1 and x.shape[innermost] > 1 and 0 < size <= FUSED_COUNT


def _normalize(op: "BatchNorm | GroupNorm", t: Trace, output: Output, groups: int | None) -> Results:
    """Batch norm where `groups` is None: each channel is a group, which spans the batch."""
    x, given, eps = t.operand("x", op.x), (op.mean, op.variance), op.eps
    count, members = channel_groups(x, groups)
    (images, channels, *spatial), compute_type = x.shape, precision(x.dtype)
    ones = (1,) * len(spatial)
    rows = (count,) if groups is None else (images, count)
    axes = (0,) * (groups is None) + tuple(range(2, len(x.shape) + 1))

    def grouped(view: View) -> View:
        return view.split(1, count, members)

    def spread(view: View) -> View:
        """Statistics, with x's axes."""
        view = view.insert(0) if groups is None else view
        return view.extended(1 + len(spatial))

    def parameter(name: str, operand: object) -> Expr | None:
        if operand is None:
            return None
        view = t.shaped(name, operand, (channels,), x)
        return load(grouped(view.insert(0).extended(len(spatial))))

    if (given[0] is None) != (given[1] is None):
        raise InvalidArguments("give both mean and variance, or neither")
    scale = parameter("scale", op.scale)
    shift = parameter("shift", op.shift)
    source = grouped(t.viewed(x, compute_type))
    view = output.view(x.shape, float_or_f32(x.dtype), x.order)
    epilogue = output.epilogue(t, RESULT, view).map(grouped)
    saved = [View.dense(rows, float_precision(x.dtype)) for _ in range(2 * as_flag("return_stats", op.return_stats))]

    size = prod(source.shape[axis] for axis in axes)
    if given[0] is None and stays_in_cache(x, size, members):
        centred, *statistics = moments(load(source), size)
        value = standardized(centred, statistics[1], eps, scale, shift)
        stores = stores_with(epilogue, value)
        t.map(source.shape, stores + list(zip(map(spread, saved), statistics)), compute_type, axes)
        return (view, *saved) if saved else view

    if given[0] is None:
        mean, variance = (spread(View.dense(rows, F64)) for _ in range(2))
        _statistics(t, source, axes, mean, variance)
    else:
        mean, variance = (spread(t.shaped(name, s, rows, x)) for name, s in zip(("mean", "variance"), given))
    if saved:
        t.map(mean.shape, list(zip(map(spread, saved), (load(mean), load(variance)))))
    # y = (x - centre) * factor * scale + offset. The offset takes up what rounding the mean to the centre lost.
    centre, factor, offset = (View.dense((mean.shape[0], count, members, *ones), compute_type) for _ in range(3))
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


class BatchNorm(Norm):
    """(x - mean) / sqrt(variance + eps) * scale + shift, for each channel of x (N, C, *spatial).

    The statistics, of shape (C,), are computed from the batch unless given. The variance is the biased one.
    `return_stats` gives `(y, mean, variance)`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.batch_norm(np.float32([[1], [5]]), eps=0, post_ops=["relu"])
    array([[0.],
           [1.]], dtype=float32)
    """

    name = "batch_norm"
    takes_images = True

    x: Array
    scale: Array = None
    shift: Array = None
    _: KW_ONLY
    mean: Array = None

    def lower(self, t: Trace, output: Output) -> Results:
        return _normalize(self, t, output, None)


class GroupNorm(Norm):
    """As `batch_norm`, but with statistics of shape (N, groups): each image's own, over each group of channels.

    >>> import numpy as np, dnnjit as dj
    >>> dj.group_norm(np.float32([[1, 3, 10, 30]]), 2, eps=0)
    array([[-1.,  1., -1.,  1.]], dtype=float32)
    """

    name = "group_norm"
    takes_images = True

    x: Array
    groups: int
    scale: Array = None
    shift: Array = None
    _: KW_ONLY
    mean: Array = None

    def lower(self, t: Trace, output: Output) -> Results:
        return _normalize(self, t, output, as_integer("groups", self.groups, 1))


def _gradients(
    op: "BatchNormBackward | GroupNormBackward", t: Trace, output: Output, groups: int | None
) -> tuple[View, ...]:
    """Batch norm where `groups` is None. One pass sums dy and dy (x - mean) by channel, and one writes dx."""
    x, is_global = t.operand("x", op.x), as_flag("global_stats", op.global_stats)
    (count, members), by_image, relu = channel_groups(x, groups), groups is not None, op.get("relu")
    (images, channels, *spatial), compute_type, flowing = x.shape, precision(x.dtype), incoming(t, op.dy, x.shape).value
    names, parameters = norm_parameters(
        t, x, op.scale, op.shift, channels, op.wrt, *(() if relu is None else ("addend",))
    )
    operands, places = parameters | {"x": x, "addend": x}, destinations(output, names)
    views = {name: place(places[name], operands[name]) for name in names}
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

    def statistic(name: str, given: object) -> View:
        view = t.shaped(name, given, table[not by_image : 2], x).insert(-1)
        return view if by_image else view.insert(0)

    gain = lift(1.0) if op.scale is None else load(by_channel(t.shaped("scale", op.scale, (channels,), x)))
    if op.shift is not None:
        t.shaped("shift", op.shift, (channels,), x)
    if relu is not None:
        flowing = select(load(t.shaped("relu", relu, x.shape, x)) <= 0, 0.0, flowing)
    addend = places["addend"].stores(t, flowing, views["addend"]) if "addend" in names else []
    centre, inverse, factor, total, moment, slope, offset = (View.dense(table, compute_type) for _ in range(7))
    r = inverse_deviation(load(statistic("variance", op.variance)), op.eps)
    t.map(table, [(centre, load(statistic("mean", op.mean))), (inverse, r), (factor, r * gain)])
    centred, r = x.value - load(over_image(centre)), load(inverse)
    sums = [(over_image(total), reduced("sum", flowing)), (over_image(moment), reduced("sum", flowing * centred))]

    # One nest serves where dx needs no sums, or a channel is still in the cache when they are known.
    is_fused = "x" in names and (size > 0 if is_global else not by_image and stays_in_cache(x, size, members))
    if is_fused:
        value = flowing if is_global else through_statistics(flowing, centred, load(over_image(inverse)), size)
        value *= load(over_image(factor))
        t.map(x.shape, places["x"].stores(t, value, views["x"]) + addend + sums, reduced=axes)
    elif size:
        t.map(x.shape, sums + addend, reduced=axes)
        if addend and views["addend"].dtype is compute_type and places["addend"] == Output():
            flowing = load(views["addend"])  # one stream in place of dy and the mask
    else:
        t.map(table, [(total, lift(0.0)), (moment, lift(0.0))])
    if "x" in names and not is_fused:
        means = [reduced("sum", gain * each) / number(-size) for each in (load(total), load(moment) * r)]
        t.map(table, [(offset, means[0] * r), (slope, means[1] * r * r)], reduced=(2,))
        rest = fma(centred, load(over_image(slope)), load(over_image(offset)))
        value = fma(flowing, load(over_image(factor)), rest)
        t.map(x.shape, places["x"].stores(t, value, views["x"]))
    flat = [load(view.merge(1, 3) or view) for view in (total, moment, inverse)]
    for name, value in (("scale", flat[1] * flat[2] if size else flat[1]), ("shift", flat[0])):
        if name in names:
            store_sum(t, places[name], views[name], value, (table[0], channels))
    return tuple(views[name] for name in names)


class BatchNormBackward(NormBackward):
    """As `layer_norm`, for each channel.

    After a fused relu, give its result or a mask as `relu`: dy passes only where that is positive. "addend" in `wrt`
    is then the gradient of what was added before the relu.

    >>> import numpy as np, dnnjit as dj
    >>> x, one = np.float32([[-1], [1]]), np.float32([1])
    >>> dj.backward.batch_norm(x, x, one, None, 0 * one, one, eps=0, wrt=("scale",))
    (array([2.], dtype=float32),)
    """

    forward = BatchNorm

    x: Array
    scale: Array
    shift: Array
    mean: Array
    variance: Array
    _: KW_ONLY
    relu: Array = None

    def lower(self, t: Trace, output: Output) -> Results:
        return _gradients(self, t, output, None)


class GroupNormBackward(NormBackward):
    """As `layer_norm`, for each image's groups of channels.

    >>> import numpy as np, dnnjit as dj
    >>> x, one = np.float32([[-1, 1]]), np.float32([[1]])
    >>> dj.backward.group_norm(x, x, 1, None, None, 0 * one, one, eps=0, wrt=("shift",))
    (array([-1.,  1.], dtype=float32),)
    """

    forward = GroupNorm

    x: Array
    groups: int
    scale: Array
    shift: Array
    mean: Array
    variance: Array

    def lower(self, t: Trace, output: Output) -> Results:
        return _gradients(self, t, output, as_integer("groups", self.groups, 1))


batch_norm = function(BatchNorm)
group_norm = function(GroupNorm)
