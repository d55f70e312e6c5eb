"""Views of a traced value that every front end needs."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import iota
from dnnjit.ops.options import as_axis


def on_axis(axis: int, rank: int, index: int | slice | None) -> tuple[int | slice | None, ...]:
    """The subscript that applies `index` to one of `rank` axes."""
    return (*[slice(None)] * as_axis(axis, rank), index)


def sliced(x: Tracer, axis: int, index: int | slice) -> Tracer:
    return x[on_axis(axis, x.ndim, index)]


def split(x: Tracer, sizes: Sequence[int], axis: int = 0) -> list[Tracer]:
    return [sliced(x, axis, slice(end - size, end)) for size, end in zip(sizes, accumulate(sizes))]


def along(vector: Tracer, axis: int, rank: int) -> Tracer:
    """A vector, shaped to broadcast along one of `rank` axes."""
    return vector.reshape([vector.size if each == as_axis(axis, rank) else 1 for each in range(rank)])


def flattened(x: Tracer, axis: int) -> Tracer:
    """x with the axes from `axis` on merged into one."""
    return x.reshape(*x.shape[:axis], prod(x.shape[axis:]))


def cropped(x: Tracer, indices: Tracer, axis: int) -> Tracer:
    """The part of x that is as large as `indices` along every axis but `axis`."""
    axis = as_axis(axis, x.ndim)
    return x[tuple(slice(None if each == axis else n) for each, n in enumerate(indices.shape))]


def diagonals(shape: Sequence[int]) -> Tracer:
    """Each element's column minus its row, for the last two axes."""
    return iota((1, shape[-1]), 1) - iota((shape[-2], 1), 0)
