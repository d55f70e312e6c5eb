"""Functions that read and write at indices."""

from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.ops import indexing

_GATHER = Operation("gather", indexing.gather)
_SCATTER = Operation("scatter", indexing.scatter)
_REFUSE_IF = Operation("refuse_if", indexing.refuse_if)


def gather(
    x: Array,
    indices: Array,
    axis: int = 0,
    *,
    along: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """y[a, i, b] = x[a, indices[i], b], as `np.take`. With `along`, x[a, indices[a, i, b], b], as `np.take_along_axis`.

    A negative index counts from the end. One outside the axis is an error, and then nothing is written.

    >>> import numpy as np, dnnjit as dj
    >>> dj.gather(np.float32([[1, 2], [3, 4], [5, 6]]), np.int64([2, 0]))
    array([[5., 6.],
           [1., 2.]], dtype=float32)
    """
    return dispatch.call(_GATHER, out, out_dtype, post_ops, x, indices, axis, along)


def scatter(
    values: Array, indices: Array, axis: int = 0, *, along: bool = False, accumulate: bool = False, out: Array = None
) -> Array:
    """out[a, indices[i], b] = values[a, i, b], in place: it writes what `gather` would read, and nothing else.

    Of equal indices the last counts, or with `accumulate` all are added to `out`. `values` is broadcast.

    >>> import numpy as np, dnnjit as dj
    >>> cache = np.zeros((3, 2), np.float32)
    >>> dj.scatter(np.float32([[1, 2]]), np.int64([1]), out=cache)
    array([[0., 0.],
           [1., 2.],
           [0., 0.]], dtype=float32)
    """
    return dispatch.call(_SCATTER, out, None, None, values, indices, axis, along, accumulate)


def refuse_if(condition: Array, complaint: str) -> None:
    """For front ends: raises `InvalidArguments` with the complaint, on each call where any element is not zero.

    In a graph it is checked as an index is, before anything is written in place, though no step reads its result.

    >>> import numpy as np
    >>> refuse_if(np.int32([4, 2]) == 0, "an integer is divided by zero")
    """
    dispatch.call(_REFUSE_IF, None, None, None, condition, complaint)
