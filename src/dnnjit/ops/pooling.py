"""Pooling and its gradient."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from math import prod

import numpy as np

from dnnjit.core.dtypes import F32, F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments, Unimplemented, one_of
from dnnjit.core.memory import check_size
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.node import number
from dnnjit.expr.primitives import equal, select
from dnnjit.ir.adjoints import WINNER, Lists, WindowGather
from dnnjit.ir.epilogue import RESULT, Epilogue, Store, load
from dnnjit.ir.windows import Stencil, Window
from dnnjit.ops.base import Backward, Fusing, Results, Run, function
from dnnjit.ops.gradients import incoming, place, saved
from dnnjit.ops.operands import Array, Operand, Trace, precision
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import Output
from dnnjit.ops.windows import Padding, PerAxis, channels_last, per_axis, slide, spatial_rank

__all__ = ["pool"]

POOLING = ("max", "avg_include_padding", "avg_exclude_padding")
BYTES_PER_ENTRY = 64  # while a table is being made
LONGEST_CHAIN = 512  # terms that a windowed kernel adds one by one in f32. More would drift, and are added in f64


def check_tables(entries: int) -> None:
    """Planning makes tables along each axis, and they must fit as any array must."""
    check_size(BYTES_PER_ENTRY * entries, f"an axis's table of {entries} entries")


def taps_within(window: Window, outputs: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output, the first of its taps that lie in the inputs from `low` to `high`, and how many do."""
    check_tables(outputs)
    starts = np.arange(outputs) * window.stride - window.before
    first, last = (np.clip(ceil_div(bound - starts, window.dilation), 0, window.taps) for bound in (low, high))
    return first, last - first


def summing_precision(compute_type: DType, terms: Sequence[int]) -> DType:
    """For sums over a window that has at most so many terms along each axis."""
    return F64 if prod(terms) > LONGEST_CHAIN else compute_type


def window_pairs(window: Window, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The output and the input of every tap that is not padding, by output."""
    first, counts = taps_within(window, outputs, 0, inputs)
    check_tables(int(counts.sum()))
    output = np.repeat(np.arange(outputs), counts)
    tap = np.arange(output.size) + (first + counts - np.cumsum(counts))[output]
    return output, output * window.stride + tap * window.dilation - window.before


def listed(t: Trace, count: int, owners: np.ndarray, members: np.ndarray, weights: np.ndarray | None = None) -> Lists:
    """For each of so many owners, its members in the order given. One more member ends the table."""
    check_tables(count)
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(count + 1))
    tables = (starts.astype(np.int64), np.append(members[order], 0).astype(np.int64))
    factors = None if weights is None else t.constant(np.append(weights[order], weights.dtype.type(0)))
    return Lists(t.constant(tables[0]), t.constant(tables[1]), factors, bool(np.diff(starts).max(initial=0) <= 1))


def position_precision(x: Operand, *others: DType | None) -> DType:
    """A real that holds these types, and every position in x's images."""
    return precision(x.dtype, *others, S32 if prod(x.shape[2:]) > 1 << 24 else F32)


def find_maxima(t: Trace, x: Operand, windows: Sequence[Window], extents: Shape, stores: Sequence[Store]) -> View:
    """The stores of RESULT, each window's maximum. Gives the maxima's positions."""
    shape, compute_type = x.shape[:2] + extents, position_precision(x)
    indices = Output().view(shape, S32, x.order)
    if prod(x.shape[2:]) >= 1 << 31:
        raise Unimplemented(f"x has shape {x.shape}, but indices are s32; use images of under 2**31 pixels")
    lists = tuple(listed(t, m, *window_pairs(w, n, m)) for w, n, m in zip(windows, x.shape[2:], extents))
    epilogue = Epilogue.of(shape, [*stores, (indices, WINNER)]).map(channels_last)
    t.add(WindowGather(channels_last(t.viewed(x, compute_type)), lists, epilogue, compute_type, "max"))
    return indices


def collect(
    t: Trace,
    output: Output,
    x: Operand,
    dy: Operand,
    lists: Sequence[Lists],
    compute_type: DType,
    routes: View | None = None,
) -> View:
    view = place(output, x)
    epilogue, source = output.epilogue(t, RESULT, view).map(channels_last), channels_last(t.viewed(dy, compute_type))
    t.add(
        WindowGather(
            source,
            tuple(lists),
            epilogue,
            compute_type,
            "routed" if routes else "sum",
            routes and channels_last(routes),
        )
    )
    return view


def _to_the_maxima(t: Trace, output: Output, x: Operand, dy: Operand, indices: View, compute_type: DType) -> View:
    """With one window for the whole image, each element need only ask whether it is the one."""
    view, positions = place(output, x), np.arange(prod(x.shape[2:]), dtype=compute_type.numpy).reshape(x.shape[2:])
    value = select(equal(load(indices), load(t.constant(positions))), dy.value, 0.0)
    t.map(x.shape, output.stores(t, value, view), compute_type)
    return view


class _Pooling(Fusing):
    x: Array
    algorithm: str
    kernel: PerAxis | None
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False

    def windows(self, x: Operand) -> tuple[tuple[Window, ...], Shape, list[np.ndarray]]:
        """The windows, the result's extents, and for an average each axis's factor of every output's divisor."""
        algorithm, rank = one_of("algorithm", self.algorithm, POOLING), spatial_rank(x)
        kernel = x.shape[2:] if self.kernel is None else per_axis("kernel", self.kernel, rank)
        stride = [max(1, taps) for taps in kernel] if self.stride is None else self.stride
        windows, extents, pads = slide(
            x.shape[2:], kernel, stride, self.padding, self.dilation, as_flag("ceil_mode", self.ceil_mode)
        )
        check_size(prod(x.shape[:2] + extents), f"the result of shape {x.shape[:2] + extents}", is_local=False)
        counts = []
        for window, n, outputs, (before, after) in (
            zip(windows, x.shape[2:], extents, pads) if algorithm != "max" else ()
        ):
            low, high = (-before, n + after) if algorithm == "avg_include_padding" else (0, n)
            counts.append(taps_within(window, outputs, low, high)[1])
        return windows, extents, counts


class Pool(_Pooling):
    """Each window's "max", "avg_include_padding" or "avg_exclude_padding".

    A `kernel` of None is the whole image, and `stride` defaults to the kernel. With `return_indices`, "max" also
    gives each maximum's row-major position in its image, as s32: the first of equals, the last NaN, or -1 for a window
    of only padding.

    >>> import numpy as np, dnnjit as dj
    >>> dj.pool(np.float32([[[1, 2, 3, 4, 5]]]), "max", 2, ceil_mode=True)
    array([[[2., 4., 5.]]], dtype=float32)
    """

    name = "pool"
    differentiable = ("x",)
    takes_images = True
    maximum = "max"  # the reduction that "max" stands for

    _: KW_ONLY
    return_indices: bool = False

    def lower(self, t: Trace, output: Output) -> Results:
        x = t.operand("x", self.x)
        windows, extents, divisors = self.windows(x)
        view, compute_type = output.view(x.shape[:2] + extents, x.dtype or F32, x.order), precision(x.dtype)
        if as_flag("return_indices", self.return_indices):
            if self.algorithm != "max":
                raise InvalidArguments(f"algorithm is {self.algorithm!r}, which has no indices; use 'max'")
            return view, find_maxima(t, x, windows, extents, output.stores(t, RESULT, view))
        is_padded = any(w.is_padded(n, m) for w, n, m in zip(windows, x.shape[2:], extents))
        if divisors and is_padded:  # without padding, a large window is summed as a reduction is
            compute_type = summing_precision(compute_type, [window.taps for window in windows])
        divisor, tables = 1, []
        for axis, counts in enumerate(divisors):
            if counts.min() == counts.max():
                divisor *= int(counts[0])
            else:
                tables.append(
                    load(t.constant(counts.astype(compute_type.numpy).reshape(-1, *[1] * (len(extents) - 1 - axis))))
                )
        value = RESULT if self.algorithm == "max" else RESULT / prod(tables, start=number(divisor))
        epilogue = output.epilogue(t, value, view).map(channels_last)
        t.add(
            Stencil(
                channels_last(t.viewed(x, compute_type)),
                windows,
                epilogue,
                compute_type,
                self.maximum if self.algorithm == "max" else "sum",
            )
        )
        return view

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        if not (isinstance(self.algorithm, str) and self.algorithm == "max"):
            return super().vjp(wanted, run)
        y, indices = run(self.replace(return_indices=True))
        return (y, indices) if self.return_indices else y, self.pullback(wanted, indices=indices)


class PoolBackward(_Pooling, Backward):
    """Each window's dy goes to its maximum, or in equal parts to all its elements.

    `indices` are those of `pool(..., return_indices=True)`. Without them, "max" finds them in x.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.pool(np.float32([[[1, 10, 100]]]), np.float32([[[1, 5, 5, 2]]]), "max", 2, stride=1)
    array([[[  0.,  11., 100.,   0.]]], dtype=float32)
    """

    forward = Pool

    indices: Array = None

    def lower(self, t: Trace, output: Output) -> View:
        is_max = one_of("algorithm", self.algorithm, POOLING) == "max"
        x = saved(t, "x", self.x, t.operand("dy", self.dy), is_max and self.indices is None)
        windows, extents, divisors = self.windows(x)
        dy = incoming(t, self.dy, x.shape[:2] + extents)
        compute_type, lists = position_precision(x, dy.dtype) if is_max else precision(x.dtype, dy.dtype), []
        indices = self.indices
        if indices is not None:
            indices = t.array("indices", indices, any_type=True)
            if not is_max:
                raise InvalidArguments(f"algorithm is {self.algorithm!r}, which has no indices; leave them out")
            if indices.shape != dy.shape or indices.dtype not in (S32, S64):
                raise InvalidArguments(
                    f"indices are {indices.dtype} {indices.shape}; use s32 or s64 of shape {dy.shape}"
                )
        elif is_max:
            indices = find_maxima(t, x, windows, extents, [])
        is_empty = 0 in x.shape
        if is_max and prod(extents) == 1 and not is_empty:
            return _to_the_maxima(t, output, x, dy, indices, compute_type)
        is_global = prod(extents) == 1 and all(w == Window(n, w.stride) for w, n in zip(windows, x.shape[2:]))
        if is_global and not is_max and not is_empty:  # every element has the same share
            view = place(output, x)
            t.map(
                x.shape, output.stores(t, dy.value * number(1 / prod(int(n[0]) for n in divisors)), view), compute_type
            )
            return view
        overlaps = [
            min(m, ceil_div(window.taps * window.dilation, window.stride)) for window, m in zip(windows, extents)
        ]
        compute_type = summing_precision(compute_type, overlaps)
        for axis, (window, n, m) in enumerate(zip(windows, x.shape[2:], extents)):
            result, source = window_pairs(window, n, m)
            weights = None if is_max else (1 / divisors[axis][result]).astype(compute_type.numpy)
            lists.append(listed(t, n, source, result, weights))
        return collect(t, output, x, dy, lists, compute_type, indices)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("x",)


pool = function(Pool)
