"""Softmax and the norms."""

from functools import partial
from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation, Outputs
from dnnjit.api.types import Array, PostOps
from dnnjit.ops import channel_norms, normalization
from dnnjit.ops.operands import Dropout

_SOFTMAX = Operation("softmax", partial(normalization.softmax, logarithm=False))
_LOG_SOFTMAX = Operation("log_softmax", partial(normalization.softmax, logarithm=True))
_LAYER_NORM = Operation("layer_norm", partial(normalization.layer_norm, centre=True))
_RMS_NORM = Operation("rms_norm", partial(normalization.layer_norm, centre=False))
_BATCH_NORM = Operation("batch_norm", channel_norms.batch_norm)
_GROUP_NORM = Operation("group_norm", channel_norms.group_norm)


def softmax(
    x: Array,
    axis: int = -1,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    dropout: Dropout | None = None,
    accumulation: str | None = None,
) -> Array:
    """exp(x - max(x)) / sum(exp(x - max(x))) along an axis.

    >>> import numpy as np, dnnjit as dj
    >>> dj.softmax(np.float32([-1e30, -1e30]))
    array([0.5, 0.5], dtype=float32)
    """
    outputs = out if dropout is None else Outputs((out, dropout))
    return dispatch.call(_SOFTMAX, outputs, out_dtype, post_ops, x, axis, accumulation)


def log_softmax(
    x: Array,
    axis: int = -1,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    dropout: Dropout | None = None,
    accumulation: str | None = None,
) -> Array:
    """x - max(x) - log(sum(exp(x - max(x)))) along an axis.

    >>> import numpy as np, dnnjit as dj
    >>> dj.log_softmax(np.float32([0, -200]))
    array([   0., -200.], dtype=float32)
    """
    outputs = out if dropout is None else Outputs((out, dropout))
    return dispatch.call(_LOG_SOFTMAX, outputs, out_dtype, post_ops, x, axis, accumulation)


def layer_norm(
    x: Array,
    scale: Array = None,
    shift: Array = None,
    *,
    eps: float = 1e-5,
    mean: Array = None,
    variance: Array = None,
    return_stats: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * scale + shift along the last axis.

    The statistics, of shape `x.shape[:-1]`, are computed unless given. `return_stats` gives `(y, mean, variance)`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.layer_norm(np.float32([[50000, 50002]]), eps=0)
    array([[-1.,  1.]], dtype=float32)
    """
    return dispatch.call(_LAYER_NORM, out, out_dtype, post_ops, x, scale, shift, eps, mean, variance, return_stats)


def rms_norm(
    x: Array,
    scale: Array = None,
    *,
    shift: Array = None,
    eps: float = 1e-5,
    variance: Array = None,
    return_stats: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """x / sqrt(variance + eps) * scale + shift along the last axis, where `variance` is the mean of x squared.

    `return_stats` gives `(y, variance)`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.rms_norm(np.float32([[2, -2]]), eps=0)
    array([[ 1., -1.]], dtype=float32)
    """
    return dispatch.call(_RMS_NORM, out, out_dtype, post_ops, x, scale, shift, eps, None, variance, return_stats)


def batch_norm(
    x: Array,
    scale: Array = None,
    shift: Array = None,
    *,
    mean: Array = None,
    variance: Array = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * scale + shift, for each channel of x (N, C, *spatial).

    The statistics, of shape (C,), are computed from the batch unless given. The variance is the biased one.
    `return_stats` gives `(y, mean, variance)`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.batch_norm(np.float32([[1], [5]]), eps=0, post_ops=["relu"])
    array([[0.],
           [1.]], dtype=float32)
    """
    return dispatch.call(_BATCH_NORM, out, out_dtype, post_ops, x, scale, shift, eps, mean, variance, return_stats)


def group_norm(
    x: Array,
    groups: int,
    scale: Array = None,
    shift: Array = None,
    *,
    eps: float = 1e-5,
    mean: Array = None,
    variance: Array = None,
    return_stats: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """As `batch_norm`, but with statistics of shape (N, groups): each image's own, over each group of channels.

    >>> import numpy as np, dnnjit as dj
    >>> dj.group_norm(np.float32([[1, 3, 10, 30]]), 2, eps=0)
    array([[-1.,  1., -1.,  1.]], dtype=float32)
    """
    statistics = (mean, variance, return_stats)
    return dispatch.call(_GROUP_NORM, out, out_dtype, post_ops, x, groups, scale, shift, eps, *statistics)
