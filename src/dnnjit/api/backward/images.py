"""The gradients of convolution, pooling and resampling. An operand whose values are not read may be only its shape."""

from typing import Any

from dnnjit.api import dispatch, images
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.images import Padding, PerAxis
from dnnjit.api.types import Array, PostOps
from dnnjit.ops.backward import images as gradients

_CONV = Operation("backward.conv", gradients.conv)
_DECONV = Operation("backward.deconv", gradients.deconv)
_POOL = Operation("backward.pool", gradients.pool)
_RESAMPLE = Operation("backward.resample", gradients.resample)
_LRN = Operation("backward.lrn", gradients.lrn)


def conv(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Any:
    """dx = deconv(dy, w); dw[o, i, t] = sum of dy[n, o, p] * x[n, i, p * stride + t * dilation - padding].

    The gradient of the bias is the sum of dy over n and p.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.conv(np.float32([[[1, 10]]]), np.float32([[[1, 2, 4]]]), np.float32([[[-1, 1]]]))
    (array([[[-1., -9., 10.]]], dtype=float32), array([[[21., 42.]]], dtype=float32))
    """
    geometry = (stride, padding, dilation, groups)
    return dispatch.call(
        _CONV, out, out_dtype, post_ops, dy, x, w, bias, *geometry, algorithm, fpmath, accumulation, wrt
    )


def deconv(
    dy: Array,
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
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Any:
    """dx = conv(dy, w); dw[i, o, t] = sum of x[n, i, p] * dy[n, o, p * stride + t * dilation - padding].

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.deconv(np.float32([[[1, 2, 4]]]), np.float32([[[1, 10]]]), (1, 1, 2), wrt=("w",))
    (array([[[21., 42.]]], dtype=float32),)
    """
    geometry = (stride, padding, output_padding, dilation, groups)
    return dispatch.call(
        _DECONV, out, out_dtype, post_ops, dy, x, w, bias, *geometry, algorithm, fpmath, accumulation, wrt
    )


def pool(
    dy: Array,
    x: Array,
    algorithm: str,
    kernel: PerAxis | None,
    indices: Array = None,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """Each window's dy goes to its maximum, or in equal parts to all its elements.

    `indices` are those of `pool(..., return_indices=True)`. Without them, "max" finds them in x.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.pool(np.float32([[[1, 10, 100]]]), np.float32([[[1, 5, 5, 2]]]), "max", 2, stride=1)
    array([[[  0.,  11., 100.,   0.]]], dtype=float32)
    """
    geometry = (stride, padding, dilation, ceil_mode)
    return dispatch.call(_POOL, out, out_dtype, post_ops, dy, x, algorithm, kernel, indices, *geometry)


def resample(
    dy: Array,
    x: Array,
    algorithm: str = "nearest",
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """Each input's gradient is the sum of dy over the outputs that took it, times the weight that it had there.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.resample(np.float32([[[1, 4, 0, 0]]]), (1, 1, 2), "linear")
    array([[[4., 1.]]], dtype=float32)
    """
    return dispatch.call(_RESAMPLE, out, out_dtype, post_ops, dy, x, algorithm)


def lrn(
    dy: Array,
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
    """With y = x / base ** beta: dy / base ** beta - 2 beta alpha / n * x * sum of the neighbours' dy * y / base.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.lrn(np.float32([[4, 0]]), np.float32([[1, 1]]), 3, alpha=3, beta=1, k=2)
    array([[ 0.5, -0.5]], dtype=float32)
    """
    return dispatch.call(_LRN, out, out_dtype, post_ops, dy, x, size, alpha, beta, k, algorithm)


_GEOMETRY = ("stride", "padding", "dilation")
_MODES = ("algorithm", "fpmath", "accumulation")


@rule(images.conv, "x", "w", "bias")
def _conv(call: Call) -> tuple[Any, Pullback]:
    options = call.options(*_GEOMETRY, "groups", *_MODES) | {"wrt": call.wanted}
    return call.run(), Pullback(conv, (call.x, call.w, call.bias), options, unread=call.unread_factors("x", "w"))


@rule(images.deconv, "x", "w", "bias")
def _deconv(call: Call) -> tuple[Any, Pullback]:
    options = call.options(*_GEOMETRY, "output_padding", "groups", *_MODES) | {"wrt": call.wanted}
    return call.run(), Pullback(deconv, (call.x, call.w, call.bias), options, unread=call.unread_factors("x", "w"))


@rule(images.pool, "x")
def _pool(call: Call) -> tuple[Any, Pullback]:
    saved, options = (call.x, call.algorithm, call.kernel), call.options(*_GEOMETRY, "ceil_mode")
    if not (isinstance(call.algorithm, str) and call.algorithm == "max"):
        return call.run(), Pullback(pool, saved, options, unread=(0,))
    y, indices = call.run(return_indices=True)
    return (y, indices) if call.return_indices else y, Pullback(pool, (*saved, indices), options, unread=(0,))


@rule(images.resample, "x")
def _resample(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(resample, (call.x, call.algorithm), {}, unread=(0,))


@rule(images.lrn, "x")
def _lrn(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(lrn, (call.x, call.size), call.options("alpha", "beta", "k", "algorithm"))
