"""Ways to index a traced value, for every front end."""

from typing import Any

from dnnjit.ops.functions import iota
from dnnjit.ops.options import as_axis


def on_axis(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one of so many axes."""
    return (*[slice(None)] * as_axis(axis, rank), index)


def reached(x: Any, indices: Any, axis: int) -> Any:
    """The part of x that is as large as `indices` along every other axis."""
    axis = as_axis(axis, x.ndim)
    return x[tuple(slice(None if each == axis else n) for each, n in enumerate(indices.shape))]


def diagonals(shape: tuple[int, ...]) -> Any:
    """For the last two axes: each element's column less its row."""
    return iota((1, shape[-1]), 1) - iota((shape[-2], 1), 0)
