"""What whole models need beside oneDNN's primitives: casts, fills, counting, padding, positions and running sums."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.ops import reduction, tensors

_CAST = Operation("cast", tensors.cast)
_FULL = Operation("full", tensors.full)
_ARANGE = Operation("arange", tensors.arange)
_IOTA = Operation("iota", tensors.iota)
_PAD = Operation("pad", tensors.pad)
_CUMSUM = Operation("cumsum", tensors.cumsum)
_SAFE_SOFTMAX = Operation("safe_softmax", tensors.safe_softmax)
_ARGMAX = Operation("argmax", partial(reduction.position_of, kind="max"))
_ARGMIN = Operation("argmin", partial(reduction.position_of, kind="min"))


def cast(x: Array, dtype: Any = None, *, out: Array = None) -> Array:
    """x in another type, as NumPy's `astype`: reals are cut towards zero, and integers keep their low bits.

    A real beyond an integer type's range saturates, and NaN gives 0. `reorder` rounds to nearest and always saturates.

    >>> import numpy as np, dnnjit as dj
    >>> dj.cast(np.float32([-1.9, 2.5]), "s64")
    array([-1,  2])
    """
    return dispatch.call(_CAST, out, dtype, None, x)


def full(shape: int | Sequence[int], value: Any, *, out: Array = None, out_dtype: Any = None) -> Array:
    """An array of one value: a number, whose kind gives bool, s64 or f32, or an array of one element.

    >>> import dnnjit as dj
    >>> dj.full((1, 2), 0.5)
    array([[0.5, 0.5]], dtype=float32)
    """
    return dispatch.call(_FULL, out, out_dtype, None, shape, value)


def arange(
    start: float, stop: float | None = None, step: float = 1, *, out: Array = None, out_dtype: Any = None
) -> Array:
    """start, start + step, ... up to but without stop: s64 for integers, else computed in f64 and stored as f32.

    >>> import dnnjit as dj
    >>> dj.arange(7, 0, -3)
    array([7, 4, 1])
    """
    return dispatch.call(_ARANGE, out, out_dtype, None, start, stop, step)


def iota(shape: int | Sequence[int], axis: int = -1, *, out: Array = None, out_dtype: Any = None) -> Array:
    """Each element's own index along an axis, as s64.

    >>> import dnnjit as dj
    >>> dj.iota((2, 2), 0)
    array([[0, 0],
           [1, 1]])
    """
    return dispatch.call(_IOTA, out, out_dtype, None, shape, axis)


def pad(
    x: Array,
    padding: int | Sequence[int | Sequence[int]],
    mode: str = "constant",
    value: Any = 0,
    *,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """x with borders, as `np.pad`: "constant", "edge", "reflect" or "wrap". Negative padding cuts first.

    `padding` is one number, or a number or a `(before, after)` pair for every dimension.

    >>> import numpy as np, dnnjit as dj
    >>> dj.pad(np.float32([1, 2, 3]), [(2, 1)], "reflect")
    array([3., 2., 1., 2., 3., 2.], dtype=float32)
    """
    return dispatch.call(_PAD, out, out_dtype, None, x, padding, mode, value)


def cumsum(x: Array, axis: int = -1, *, reverse: bool = False, out: Array = None, out_dtype: Any = None) -> Array:
    """y[i] = x[0] + ... + x[i] along an axis, or from the other end. Integers and booleans give s64.

    >>> import numpy as np, dnnjit as dj
    >>> dj.cumsum(np.array([True, False, True]))
    array([1, 1, 2])
    """
    return dispatch.call(_CUMSUM, out, out_dtype, None, x, axis, reverse)


def argmax(
    x: Array,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    last: bool = False,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """The s64 index of the greatest element along an axis, or in all of x flattened. A NaN counts as greatest.

    Of equal elements it gives the first, or with `last` the last.

    >>> import numpy as np, dnnjit as dj
    >>> dj.argmax(np.float32([[1, 7, 7], [np.nan, 9, 0]]), axis=1)
    array([1, 0])
    """
    return dispatch.call(_ARGMAX, out, out_dtype, None, x, axis, keepdims, last)


def argmin(
    x: Array,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    last: bool = False,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """As `argmax`, for the least element. A NaN counts as least.

    >>> import numpy as np, dnnjit as dj
    >>> dj.argmin(np.int32([4, 2, 2]))
    array(1)
    """
    return dispatch.call(_ARGMIN, out, out_dtype, None, x, axis, keepdims, last)


def safe_softmax(
    x: Array,
    axis: int = -1,
    *,
    return_stats: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """As `softmax`, but a row that is all -inf gives zeros and not NaN.

    `return_stats` also gives log(sum(exp(x))), with the axis kept at size 1. It is 0 for such a row.

    >>> import numpy as np, dnnjit as dj
    >>> dj.safe_softmax(np.float32([[0, 0], [-np.inf, -np.inf]]))
    array([[0.5, 0.5],
           [0. , 0. ]], dtype=float32)
    """
    return dispatch.call(_SAFE_SOFTMAX, out, out_dtype, post_ops, x, axis, return_stats)
