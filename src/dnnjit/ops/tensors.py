"""Casts, fills, counting, padding, running sums, and the softmax of masked rows."""

import math
from numbers import Real
from typing import Any

from dnnjit.core.dtypes import BOOL, F32, F64, S64
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import MAX_RANK, Shape, View
from dnnjit.expr.functions import exp_nonpositive, log
from dnnjit.expr.node import Expr, number
from dnnjit.expr.primitives import at_least, equal, fma, select, to_integer, to_real, trunc
from dnnjit.forms.body import RESULT, kept, load, position, reduced
from dnnjit.forms.families import Nest, Scan
from dnnjit.ops.arithmetic import exactly, is_whole, saturated
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Trace, float_or_f32, float_precision, precision
from dnnjit.ops.options import as_axis, as_flag, as_integer, as_real, describe

PAD_MODES = ("constant", "edge", "reflect", "wrap")


def _view(output: Output, shape: Shape, dtype: Any, order: Shape | None = None) -> View:
    view = output.view(shape, dtype, order, copied_type=S64)
    if not output.is_plain:
        raise InvalidArguments("out is a Quantized; use a plain array, and quantize that")
    return view


def _shape(given: Any) -> Shape:
    extents = given if isinstance(given, list | tuple) else [given]
    if len(extents) > MAX_RANK:
        raise InvalidArguments(f"shape has {len(extents)} dimensions; at most {MAX_RANK} are allowed")
    return tuple(as_integer("a dimension of shape", n, 0) for n in extents)


def _converted(t: Trace, name: str, given: Any, view: View) -> Expr:
    """A number or an array as C would convert it to the view's type, except that reals saturate."""
    if view.dtype.is_float or view.dtype is BOOL:
        return t.operand(name, given, any_type=True).value
    return exactly(t, name, given) if is_whole(given) else trunc(t.operand(name, given, any_type=True).value)


def cast(t: Trace, output: Output, x: Any, wraps: bool = False) -> View:
    """With `wraps`, a real becomes a narrow integer by way of s32, or 0 if it is beyond that, as on x86."""
    if output.dtype is None and output.out is None:
        raise InvalidArguments("dtype is None; name the result's type")
    x = t.array("x", x, any_type=True)
    view = _view(output, x.shape, x.dtype, x.order)
    is_direct = view.dtype is F32 and x.dtype is not F64  # by way of f64, a long integer would be rounded twice
    value = load(x) if view.dtype is x.dtype else _converted(t, "x", x, view)
    value = to_integer(select(abs(load(x)) < 2.0**31, load(x), 0.0), 32) if wraps else value
    t.map(x.shape, [(view, value)], F32 if is_direct else None)
    return view


def _fill(t: Trace, view: View, value: Any) -> None:
    if not isinstance(value, Real) and not (isinstance(value, View) and value.size == 1):
        raise InvalidArguments(f"value is {describe(value)}; use a number, or an array of one element")
    value = value.restride((), ()) if isinstance(value, View) else value
    t.map(view.shape, [(view, _converted(t, "value", value, view))])


def full(t: Trace, output: Output, shape: Any, value: Any) -> View:
    natural = BOOL if isinstance(value, bool) else S64 if is_whole(value) else F32
    view = _view(output, _shape(shape), value.dtype if isinstance(value, View) else natural)
    _fill(t, view, value)
    return view


def _count(t: Trace, view: View, axis: int, start: Any, step: Any) -> View:
    index = position(view.shape, tuple(int(each == axis) for each in range(view.rank)))
    if is_whole(start) and is_whole(step):
        index = index if step == 1 else index * exactly(t, "step", step)
        t.map(view.shape, [(view, saturated(index + exactly(t, "start", start), view.dtype))])
    else:
        value = fma(to_real(index), number(step), number(start))
        t.map(view.shape, [(view, value if view.dtype.is_float else trunc(value))], F64)
    return view


def arange(t: Trace, output: Output, start: Any, stop: Any, step: Any) -> View:
    start, stop = (0, start) if stop is None else (start, stop)
    first, last, stride = (as_real(name, n) for name, n in (("start", start), ("stop", stop), ("step", step)))
    if not stride or not all(map(math.isfinite, (first, last, stride, (last - first) / stride))):
        raise InvalidArguments(
            f"start, stop and step are {first}, {last} and {stride}; use finite ones, and no step of 0"
        )
    whole = all(map(is_whole, (start, stop, step)))
    count = -((start - stop) // step) if whole else math.ceil((last - first) / stride)
    shape = (as_integer("the number of elements", max(count, 0)),)
    return _count(t, _view(output, shape, S64 if whole else F32), 0, start, step)


def iota(t: Trace, output: Output, shape: Any, axis: Any) -> View:
    shape = _shape(shape)
    return _count(t, _view(output, shape, S64), as_axis(axis, len(shape)), 0, 1)


def pairs_of(padding: Any, rank: int) -> list[tuple[int, int]]:
    items = padding if isinstance(padding, list | tuple) else [padding] * rank
    pairs = [item if isinstance(item, list | tuple) else (item, item) for item in items]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise InvalidArguments(f"padding needs one number, or a number or a pair for each of x's {rank} dimensions")
    return [(as_integer("padding", before), as_integer("padding", after)) for before, after in pairs]


def _reversed(view: View, axis: int) -> View:
    return view.slice(axis, max(view.shape[axis] - 1, 0), view.shape[axis], -1)


def _extend(t: Trace, line: View, axis: int, n: int, mode: str) -> None:
    """Fills an axis from its first n elements. Once a whole period is there, each copy doubles the periods."""
    total = line.shape[axis]

    def copy(source: int, step: int, start: int, count: int) -> None:
        views = line.slice(axis, source, count, step), line.slice(axis, start, count)
        t.add(Nest.copy(*(_reversed(view, axis) if line.strides[axis] < 0 else view for view in views)))

    if not n:
        raise InvalidArguments(f"axis {axis} has no elements for {mode} padding to repeat; use constant padding")
    if mode == "edge" or n == 1:
        copy(n - 1, 0, n, total - n)
        return
    filled, period = n, n
    if mode == "reflect":
        filled, period = min(total, 2 * n - 1), 2 * n - 2
        copy(n - 2, -1, n, filled - n)
    while filled < total:
        shift = filled // period * period
        count = min(shift, total - filled)
        copy(filled - shift, 1, filled, count)
        filled += count


def pad(t: Trace, output: Output, x: Any, padding: Any, mode: Any, value: Any) -> View:
    """The inside is copied. Then each axis in turn grows to its full length, so that corners come out right."""
    x, mode = t.array("x", x, any_type=True), one_of("mode", mode, PAD_MODES)
    pairs = pairs_of(padding, x.rank)
    for axis, (before, after) in enumerate(pairs):
        if (left := x.shape[axis] + min(before, 0) + min(after, 0)) < 0:
            raise InvalidArguments(f"padding ({before}, {after}) cuts more than axis {axis} has: {x.shape[axis]}")
        x = x.slice(axis, -min(before, 0), left)
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    view = _view(output, tuple(n + sum(pair) for n, pair in zip(x.shape, pairs)), x.dtype, x.order)

    def grown(axes: int) -> View:
        part = view
        for axis in range(axes, x.rank):
            part = part.slice(axis, pairs[axis][0], x.shape[axis])
        return part

    t.add(Nest.copy(x, grown(0)))
    for axis, (before, after) in enumerate(pairs):
        n, whole = x.shape[axis], grown(axis + 1)
        for count, first, step in ((before, before + n - 1, -1), (after, before, 1)):
            if count and mode == "constant":
                _fill(t, whole.slice(axis, 0 if step < 0 else before + n, count), value)
            elif count:
                _extend(t, whole.slice(axis, first, n + count, step), axis, n, mode)
    return view


def cumsum(t: Trace, output: Output, x: Any, axis: Any, reverse: Any) -> View:
    x = t.array("x", x, any_type=True)
    axis, reverse = as_axis(axis, x.rank), as_flag("reverse", reverse)
    view = _view(output, x.shape, x.dtype if x.dtype.is_float else S64, x.order)
    body = output.body(t, RESULT if x.dtype.is_float else saturated(RESULT, view.dtype), view)

    def arranged(operand: View) -> View:
        others = [each for each in x.order if each != axis]
        return (_reversed(operand, axis) if reverse else operand).permute([*others, axis]).insert(0).mT

    t.add(Scan(arranged(x), body.map(arranged), precision(x.dtype, view.dtype)))
    return view


def safe_softmax(t: Trace, output: Output, x: Any, axis: Any, return_stats: Any) -> View | tuple[View, View]:
    """The largest term is 1, so only a row that is all -inf has a sum under 1. A NaN reaches the sum as it does."""
    x = t.operand("x", x)
    axis = as_axis(axis, len(x.shape))
    top = reduced("max_skipping_nan", x.value)
    top = select(equal(top, -math.inf), 0.0, top)
    power = kept(exp_nonpositive(x.value - top))
    total = at_least(reduced("sum", power), 1.0)
    view = output.view(x.shape, float_or_f32(x.dtype), x.order)
    stores = output.stores(t, power * (1 / total), view)
    if not as_flag("return_stats", return_stats):
        t.map(view.shape, stores, reduced=(axis,))
        return view
    sums = View.dense([1 if each == axis else n for each, n in enumerate(x.shape)], float_precision(x.dtype))
    if x.shape[axis]:
        t.map(view.shape, [*stores, (sums, top + log(total))], reduced=(axis,))
    else:
        _fill(t, sums, 0.0)
    return view, sums
