"""Convolution, pooling and resampling. Shapes are (N, C, *spatial), and channels-last strides are the fastest."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.ops import convolution, pooling
from dnnjit.ops.options import as_flag

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_CONV = Operation("conv", convolution.conv)
_DECONV = Operation("deconv", convolution.deconv)
_POOL = Operation("pool", pooling.pool)
_POOL_WITH_INDICES = Operation("pool", pooling.pool_with_indices)
_RESAMPLE = Operation("resample", pooling.resample)
_LRN = Operation("lrn", pooling.lrn)


def conv(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Array:
    """y[n, o, p] = bias[o] + sum over i and t of x[n, i, p * stride + t * dilation - padding] * w[o, i, t].

    `w` is (OC, IC / groups, *kernel). `algorithm` is "auto", "direct" or "winograd".

    >>> import numpy as np, dnnjit as dj
    >>> dj.conv(np.float32([[[1, 2, 4]]]), np.float32([[[-1, 1]]]), padding=[(1, 0)])
    array([[[1., 1., 2.]]], dtype=float32)
    """
    return dispatch.call(
        _CONV, out, out_dtype, post_ops, x, w, bias, stride, padding, dilation, groups, algorithm, fpmath, accumulation
    )


def deconv(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Array:
    """The transpose of `conv`: x[n, i, p] * w[i, o, t] is added to y[n, o, p * stride + t * dilation - padding].

    `w` is (IC, OC / groups, *kernel).

    >>> import numpy as np, dnnjit as dj
    >>> dj.deconv(np.float32([[[1, 10]]]), np.float32([[[1, 2, 3]]]), stride=2)
    array([[[ 1.,  2., 13., 20., 30.]]], dtype=float32)
    """
    geometry = (stride, padding, output_padding, dilation, groups)
    return dispatch.call(_DECONV, out, out_dtype, post_ops, x, w, bias, *geometry, algorithm, fpmath, accumulation)


def pool(
    x: Array,
    algorithm: str,
    kernel: PerAxis | None,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """Each window's "max", "avg_include_padding" or "avg_exclude_padding".

    A `kernel` of None is the whole image, and `stride` defaults to the kernel. With `return_indices`, "max" also
    gives each maximum's row-major position in its image, as s32: the first of equals, the last NaN, or -1 for a window
    of only padding.

    >>> import numpy as np, dnnjit as dj
    >>> dj.pool(np.float32([[[1, 2, 3, 4, 5]]]), "max", 2, ceil_mode=True)
    array([[[2., 4., 5.]]], dtype=float32)
    """
    operation = (
        _POOL_WITH_INDICES if return_indices is not False and as_flag("return_indices", return_indices) else _POOL
    )
    return dispatch.call(
        operation, out, out_dtype, post_ops, x, algorithm, kernel, stride, padding, dilation, ceil_mode
    )


def resample(
    x: Array,
    size: PerAxis | None = None,
    algorithm: str = "nearest",
    *,
    factors: float | Sequence[float] | None = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """The image at another size, "nearest" or "linear". Output p lies at input (p + 1/2) * old / new - 1/2.

    In place of `size`, `factors` gives each new extent as old * factor, computed in f32 and rounded down.

    >>> import numpy as np, dnnjit as dj
    >>> dj.resample(np.float32([[[0, 4]]]), 4, "linear")
    array([[[0., 1., 3., 4.]]], dtype=float32)
    """
    return dispatch.call(_RESAMPLE, out, out_dtype, post_ops, x, size, algorithm, factors)


def lrn(
    x: Array,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    algorithm: str = "across_channels",
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """x / (k + alpha / n * sum of the neighbours' squares) ** beta.

    The neighbours are within (size - 1) // 2 "across_channels", where n is `size`, or along each spatial axis
    "within_channel", where n is `size` to the power of their number.

    >>> import numpy as np, dnnjit as dj
    >>> dj.lrn(np.float32([[3, 4]]), 3, alpha=3, beta=0.5, k=0)
    array([[0.6, 0.8]], dtype=float32)
    """
    return dispatch.call(_LRN, out, out_dtype, post_ops, x, size, alpha, beta, k, algorithm)
