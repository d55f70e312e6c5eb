"""Reductions, and softmax."""

from collections.abc import Callable
from math import inf, prod

import numpy as np

import dnnjit as dj
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.expr.node import X
from dnnjit.expr.primitives import equal, select
from dnnjit.frontends.common.indexing import along, sliced
from dnnjit.frontends.common.types import Ints
from dnnjit.frontends.onnx.conversions import widened
from dnnjit.frontends.onnx.rules import INTERNAL, NodeInfo, Static, as_matrix, as_type, constant, is_float, rule, scalar
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import Array
from dnnjit.ops.options import as_axis

MOST_TOP = 512  # each result of TopK is a few steps of the program


def _limits(x: Tracer) -> tuple[float, float]:
    return (-inf, inf) if is_float(x) else as_dtype(x.dtype).limits


def _identity(x: Tracer, algorithm: str) -> Tracer:
    """The identity of max or min: no element loses to it."""
    return constant(_limits(x)[algorithm == "min"], x.dtype)


def _as_scanned(x: Tracer, axes: Ints, algorithm: str) -> Tracer:
    """ONNX Runtime starts with the first element, and takes any that beats it. So a NaN wins there, and only there."""
    if not is_float(x):
        return x
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    is_first = (dj.arange(prod(shape)) == 0).reshape(shape)
    return dj.select(is_first | (x == x), x, _identity(x, algorithm))


def _extreme(x: Tracer, axes: Ints, algorithm: str) -> Tracer:
    if all(x.shape[axis] for axis in axes):
        return dj.reduce(x, algorithm, axes, keepdims=True)
    return _identity(x, algorithm).broadcast_to([1 if axis in axes else n for axis, n in enumerate(x.shape)])


def _total(x: Array, axes: Ints) -> Array:
    """NumPy's stubs take a ufunc of a traced value for an ndarray, so `x` is duck-typed."""
    return x.sum(axes, keepdims=True)


def _mean(x: Tracer, axes: Ints) -> Tracer:
    """Of no elements it is 0."""
    return x.mean(axes, keepdims=True) if x.size else _total(x, axes)


def _log_sum_exp(x: Tracer, axes: Ints) -> Tracer:
    top = _extreme(x, axes, "max")
    shift = dj.select(abs(top) < inf, top, 0)
    return np.log(_total(np.exp(x - shift), axes)) + shift


def _truncated_log_sum_exp(x: Tracer, axes: Ints) -> Tracer:
    """For integers ONNX Runtime truncates every step, so that only the terms of the maxima count."""
    top = _extreme(x, axes, "max")
    return top + np.floor(np.log(_total(as_type(x == top, x.dtype), axes)))


Reduction = Callable[[Tracer, Ints], Tracer]


def _in_floats(reduced: Reduction, is_integer: bool = False) -> Reduction:
    """ONNX Runtime reduces integers in f64, and saturates. Where the result `is_integer`, an s64 that fits is exact."""

    def apply(x: Tracer, axes: Ints) -> Tracer:
        if is_float(x):
            return reduced(widened(x), axes)
        wide = reduced(as_type(x, np.float64), axes)
        bounded = dj.cast(dj.eltwise(wide, select(equal(X, X), X, -inf)), x.dtype)
        if not is_integer or x.dtype != np.int64:
            return bounded
        wrapped = reduced(x, axes)
        return dj.select(abs(wide - as_type(wrapped, np.float64)) > 2.0**62, bounded, wrapped)

    return apply


_REDUCTIONS: dict[str, Reduction] = {
    "Max": lambda x, axes: _extreme(_as_scanned(x, axes, "max"), axes, "max"),
    "Min": lambda x, axes: _extreme(_as_scanned(x, axes, "min"), axes, "min"),
    "Sum": _in_floats(_total, is_integer=True),
    "Prod": _in_floats(lambda x, axes: x.prod(axes, keepdims=True), is_integer=True),
    "L1": _in_floats(lambda x, axes: _total(abs(x), axes), is_integer=True),
    "SumSquare": _in_floats(lambda x, axes: _total(np.square(x), axes), is_integer=True),
    "Mean": _in_floats(_mean),
    "L2": _in_floats(lambda x, axes: np.sqrt(_total(np.square(x), axes))),
    "LogSum": _in_floats(lambda x, axes: np.log(_total(x, axes))),
    "LogSumExp": lambda x, axes: _in_floats(_log_sum_exp if is_float(x) else _truncated_log_sum_exp)(x, axes),
}


def _reduction(reduced: Reduction) -> Callable[..., Tracer]:
    def apply(
        node: NodeInfo, x: Tracer, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tracer:
        axes = sorted({as_axis(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))})
        y = as_type(reduced(x, axes), x.dtype)
        return y if keepdims else y.squeeze(tuple(axes))

    return apply


def _position(algorithm: str) -> Callable[..., Tracer]:
    def apply(node: NodeInfo, x: Tracer, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tracer:
        axis = as_axis(axis, x.ndim)
        if not prod(others := [n for a, n in enumerate(x.shape) if a != axis]):
            return dj.full([*others[:axis], *[1] * keepdims, *others[axis:]], 0, out_dtype="s64")
        scanned, find = _as_scanned(x, [axis], algorithm), dj.argmax if algorithm == "max" else dj.argmin
        if select_last_index and is_float(x):  # a later NaN must not tie with an infinity
            best = _extreme(scanned, [axis], algorithm)
            scanned, find = (x == best) | (scanned != scanned), dj.argmax
        return find(scanned, axis, keepdims=bool(keepdims), last=bool(select_last_index))

    return apply


def _rowwise(function: Callable[[Tracer, int], Tracer]) -> Callable[..., Tracer]:
    def apply(node: NodeInfo, x: Tracer, *, axis: int | None = None) -> Tracer:
        if node.opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, -1 if axis is None else axis)
        return function(as_matrix(x, 1 if axis is None else axis), -1).reshape(x.shape)

    return apply


def _hardmax(x: Tracer, axis: int) -> Tracer:
    """A row that starts with a NaN has no maximum."""
    if not x.size:
        return x
    first = dj.argmax(_as_scanned(x, [as_axis(axis, x.ndim)], "max"), axis, keepdims=True)
    return as_type((first == dj.iota(x.shape, axis)) & (x == x), x.dtype)


for _name, _reduced in _REDUCTIONS.items():
    rule(f"Reduce{_name}", static=["axes"])(_reduction(_reduced))
rule(f"{INTERNAL}ShiftOfSoftmax", static=["axes"])(_reduction(lambda x, axes: _extreme(x, axes, "max")))
rule("ArgMax")(_position("max"))
rule("ArgMin")(_position("min"))
rule("Softmax")(_rowwise(dj.softmax))
rule(f"{INTERNAL}SafeSoftmax")(_rowwise(lambda x, axis: dj.softmax(x, axis, post_ops=[select(equal(X, X), X, 0)])))
rule("LogSoftmax")(_rowwise(dj.log_softmax))
rule("Hardmax")(_rowwise(_hardmax))


@rule("TopK", static=["k"])
def top_k(node: NodeInfo, x: Tracer, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tracer]:
    """One pass for each result, which takes the first extreme of those that are left. A NaN is the largest."""
    axis, count = as_axis(axis, x.ndim), scalar(k)
    if not 0 <= count <= x.shape[axis]:
        raise InvalidArguments(f"k is {count}; use 0 to {x.shape[axis]}")
    if count > MOST_TOP:
        raise Unimplemented(f"k is {count}; use up to {MOST_TOP}")
    if not count or not x.size:
        nothing = sliced(x, axis, slice(count))
        return [nothing, as_type(nothing, np.int64)]
    algorithm = "max" if largest else "min"
    places, left, found = along(dj.arange(x.shape[axis]), axis, x.ndim), constant(True).broadcast_to(x.shape), []
    for _ in range(count):
        candidates = left if largest else left & (x == x)
        best = _extreme(dj.select(candidates, x, _identity(x, algorithm)), [axis], algorithm)
        is_best = (x == best) | (x != x) & (True if largest else ~candidates.any(axis, keepdims=True))
        found.append(dj.argmax(left & is_best, axis, keepdims=True))
        left = left & (places != found[-1])
    indices = dj.concat(found, axis)
    return [dj.gather(x, indices, axis, along=True), indices]


@rule("CumSum", static=["axis"])
def cumulative_sum(node: NodeInfo, x: Tracer, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Tracer:
    axis = as_axis(scalar(axis), x.ndim)
    if exclusive and x.size:
        shift = (-1, 1) if reverse else (1, -1)
        x = dj.pad(x, [shift if a == axis else (0, 0) for a in range(x.ndim)])
    return as_type(dj.cumsum(x, axis, reverse=bool(reverse)), x.dtype)
