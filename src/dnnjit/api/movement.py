"""Functions that move, join and reduce arrays."""

from collections.abc import Sequence
from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.core.desc import Desc
from dnnjit.ops import movement, quantization, reduction

_REORDER = Operation("reorder", movement.reorder)
_COMPENSATED_REORDER = Operation("compensated_reorder", quantization.compensated_reorder)
_CONCAT = Operation("concat", movement.concat)
_SUM = Operation("sum", movement.sum_arrays)
_SHUFFLE = Operation("shuffle", movement.shuffle)
_REDUCE = Operation("reduce", reduction.reduce)


def reorder(
    x: Array,
    layout: str | Sequence[int] | Desc | None = None,
    *,
    compensation: str | Sequence[str] | None = None,
    channels: int | Sequence[int] = 0,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """A copy in another layout or type. `layout` is a tag, strides or a `Desc`; a blocked one gives a `Memory`.

    For int8 weights, `compensation` adds an s32 array to the result for each of "zero_point" and "s8s8": -1 and -128
    times the sum of the stored values, over every axis but `channels`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.reorder(np.zeros((1, 3, 2, 2), np.float32), "nhwc").strides
    (48, 4, 24, 12)
    """
    if compensation is not None:
        return dispatch.call(_COMPENSATED_REORDER, out, out_dtype, post_ops, x, layout, compensation, channels)
    return dispatch.call(_REORDER, out, out_dtype, post_ops, x, layout)


def concat(
    arrays: Sequence[Array], axis: int = 0, *, post_ops: PostOps = None, out: Array = None, out_dtype: Any = None
) -> Array:
    """The arrays end to end along an axis. Wrap one in `Quantized` to scale it.

    >>> import numpy as np, dnnjit as dj
    >>> dj.concat([np.float32([1]), np.float32([2, 3])])
    array([1., 2., 3.], dtype=float32)
    """
    return dispatch.call(_CONCAT, out, out_dtype, post_ops, arrays, axis)


def sum(
    arrays: Sequence[Array],
    scales: Sequence[float] | Array = None,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """scales[0] * arrays[0] + scales[1] * arrays[1] + ..., for arrays of one shape.

    >>> import numpy as np, dnnjit as dj
    >>> dj.sum([np.float32([1, 2]), np.float32([10, 20])], [2, 0.5])
    array([ 7., 14.], dtype=float32)
    """
    return dispatch.call(_SUM, out, out_dtype, post_ops, arrays, scales)


def shuffle(
    x: Array, groups: int, axis: int = 1, *, post_ops: PostOps = None, out: Array = None, out_dtype: Any = None
) -> Array:
    """Cuts an axis into `groups` runs and interleaves them: y[i * groups + g] = x[g * (C / groups) + i].

    >>> import numpy as np, dnnjit as dj
    >>> dj.shuffle(np.float32([[0, 1, 2, 3, 4, 5]]), 2)
    array([[0., 3., 1., 4., 2., 5.]], dtype=float32)
    """
    return dispatch.call(_SHUFFLE, out, out_dtype, post_ops, x, groups, axis)


def reduce(
    x: Array,
    algorithm: str,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    p: float = 2,
    eps: float = 0,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """max, min, sum, mul, mean, any or all over axes, or a norm.

    With s the sum of |x| ** p, norm_lp_power_p_max is max(s, eps) and norm_lp_power_p_sum is s + eps. norm_lp_max and
    norm_lp_sum are their p-th roots.

    >>> import numpy as np, dnnjit as dj
    >>> dj.reduce(np.float32([[3, 4], [6, 8]]), "norm_lp_sum", axis=1)
    array([ 5., 10.], dtype=float32)
    """
    return dispatch.call(_REDUCE, out, out_dtype, post_ops, x, algorithm, axis, keepdims, p, eps)
