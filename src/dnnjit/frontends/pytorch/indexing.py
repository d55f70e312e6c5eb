"""Rules that read and write at indices."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from dnnjit import backward
from dnnjit.core.dtypes import S8, S32, S64, U8
from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.common.indexing import cropped
from dnnjit.frontends.common.types import Value
from dnnjit.frontends.pytorch.arithmetic import scaled
from dnnjit.frontends.pytorch.conversions import typed
from dnnjit.frontends.pytorch.table import AtenCall, rule, scalars_as_vectors
from dnnjit.frontends.pytorch.views import filled
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import arange, full, gather, scatter, select


def _from_zero(index: Tracer, extent: int) -> Tracer:
    """Where PyTorch refuses a negative index, it must not count from the end. It is moved past the end instead."""
    return select(index < 0, extent, index)


@rule("embedding")
def _embedding(c: AtenCall, table: Tracer, index: Tracer, *_: object) -> Tracer:
    return gather(table, _from_zero(index, len(table)))


@rule("embedding_dense_backward")
def _embedding_backward(c: AtenCall, dy: Tracer, index: Tracer, rows: int, padding: int, by_frequency: bool) -> Tracer:
    if by_frequency:
        raise Unimplemented("scale_grad_by_freq is set")
    dy = dy if padding < 0 else select((index == padding)[..., None], 0.0, dy)
    return backward.gather(dy, index, (rows, dy.shape[-1]))


@rule("index_select")
@scalars_as_vectors
def _index_select(c: AtenCall, x: Tracer, dim: int, index: Tracer) -> Tracer:
    return gather(x, _from_zero(index, x.shape[dim]), dim)


@rule("gather")
@scalars_as_vectors
def _gather(c: AtenCall, x: Tracer, dim: int, index: Tracer, *, sparse_grad: bool = False) -> Tracer:
    if not index.size:  # it may then have any rank
        return full(index.shape, 0, out_dtype=c.dtype)
    return gather(cropped(x, index, dim), _from_zero(index, x.shape[dim]), dim, along=True)


def _target(c: AtenCall, x: Tracer, accumulate: bool) -> Tracer:
    """What a scatter writes to. Sums of integers are made in s64 and narrowed later, so that they wrap around."""
    return typed(x, S64) if accumulate and c.dtype in (S8, U8, S32) else c.writable(x)


@scalars_as_vectors
def _scattered(c: AtenCall, x: Tracer, dim: int, index: Tracer, source: Value, accumulate: bool = False) -> Tracer:
    if not index.size:
        return x
    x = _target(c, x, accumulate)
    source = source[tuple(map(slice, index.shape))] if isinstance(source, Tracer) else filled(c, (), source)
    scatter(source, _from_zero(index, x.shape[dim]), dim, along=True, accumulate=accumulate, out=cropped(x, index, dim))
    return x


rule("scatter.src scatter.value")(_scattered)
rule("scatter_add")(partial(_scattered, accumulate=True))


@rule("index_copy")
@scalars_as_vectors
def _rows_written(c: AtenCall, x: Tracer, dim: int, index: Tracer, source: Value, accumulate: bool = False) -> Tracer:
    return scatter(source, _from_zero(index, x.shape[dim]), dim, accumulate=accumulate, out=_target(c, x, accumulate))


@rule("index_fill.int_Scalar index_fill.int_Tensor")
@scalars_as_vectors
def _index_fill(c: AtenCall, x: Tracer, dim: int, index: Tracer, value: Value) -> Tracer:
    return scatter(filled(c, (), value), index, dim, out=c.writable(x))


@rule("index_add")
def _index_add(c: AtenCall, x: Tracer, dim: int, index: Tracer, source: Tracer, *, alpha: float = 1) -> Tracer:
    return _rows_written(c, x, dim, index, scaled(c, source, alpha), accumulate=True)


def _flat_index(x: Tracer, indices: Sequence[Any]) -> tuple[list[int], list[int], int, Tracer]:
    """NumPy's advanced indexing along one axis: an order of x's axes, the shape in that order, the axis, the index."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].view.dtype not in (S32, S64) for axis in used):
        raise Unimplemented("an index is a mask, so the number of elements depends on the data")
    place = used[0] if used[-1] - used[0] < len(used) else 0
    others, joint = [axis for axis in range(x.ndim) if axis not in used], indices[used[0]]
    if len(used) > 1:  # looking an index up in a range checks it, and counts a negative one from the end
        joint = gather(arange(x.shape[used[0]]), joint)
        for axis in used[1:]:
            joint = joint * x.shape[axis] + gather(arange(x.shape[axis]), indices[axis])
    shape = [x.shape[axis] for axis in others]
    shape.insert(place, prod(x.shape[axis] for axis in used))
    return [*others[:place], *used, *others[place:]], shape, place, joint


@rule("index.Tensor _unsafe_index.Tensor")
def _index(c: AtenCall, x: Tracer, indices: Sequence[Any]) -> Tracer:
    order, shape, axis, joint = _flat_index(x, indices)
    return gather(x.transpose(order).reshape(shape), joint, axis)


@rule("index_put _unsafe_index_put")
def _index_put(c: AtenCall, x: Tracer, indices: Sequence[Any], values: Tracer, accumulate: bool = False) -> Tracer:
    values, mask = typed(values, c.dtype), indices[0]
    if len(indices) == 1 and mask.dtype == bool and values.size == 1 and not accumulate:
        return select(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), values.reshape(()), x)
    order, shape, axis, joint = _flat_index(x, indices)
    if len(shape) == x.ndim:
        return scatter(values, joint, axis, accumulate=accumulate, out=_target(c, x, accumulate))
    permuted = (_target(c, x, True) if accumulate else x).transpose(order).copy()
    scatter(values, joint, axis, accumulate=accumulate, out=permuted.reshape(shape))
    return permuted.transpose([order.index(axis) for axis in range(x.ndim)])
