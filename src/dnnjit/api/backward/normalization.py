"""Gradients of softmax and the norms.

A norm takes the statistics that `return_stats` gave, or with `global_stats` those that the forward call was given,
which are then constants. Of a shift, only the shape and type are read. `wrt` may name a scale or shift that is absent.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from dnnjit.api import dispatch, normalization
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array
from dnnjit.ops.backward import normalization as gradients

_SOFTMAX = Operation("backward.softmax", partial(gradients.softmax, logarithm=False))
_LOG_SOFTMAX = Operation("backward.log_softmax", partial(gradients.softmax, logarithm=True))
_LAYER_NORM = Operation("backward.layer_norm", partial(gradients.layer_norm, centre=True))
_RMS_NORM = Operation("backward.rms_norm", partial(gradients.layer_norm, centre=False))
_BATCH_NORM = Operation("backward.batch_norm", partial(gradients.channel_norm, by_image=False))
_GROUP_NORM = Operation("backward.group_norm", partial(gradients.channel_norm, by_image=True))


def softmax(dy: Array, y: Array, axis: int = -1, *, out: Array = None, out_dtype: Any = None) -> Array:
    """y * (dy - sum(dy * y)) along an axis, for the forward result y.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.softmax(np.float32([1, 0]), np.float32([0.5, 0.5]))
    array([ 0.25, -0.25], dtype=float32)
    """
    return dispatch.call(_SOFTMAX, out, out_dtype, None, dy, y, axis)


def log_softmax(dy: Array, y: Array, axis: int = -1, *, out: Array = None, out_dtype: Any = None) -> Array:
    """dy - exp(y) * sum(dy) along an axis, for the forward result y.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.log_softmax(np.float32([0, 1]), np.float32([0, -200]))
    array([-1.,  1.], dtype=float32)
    """
    return dispatch.call(_LOG_SOFTMAX, out, out_dtype, None, dy, y, axis)


def layer_norm(
    dy: Array,
    x: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    *,
    eps: float = 1e-5,
    global_stats: bool = False,
    wrt: Any = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """(dx, dscale, dshift). With h the standardized x and g = dy * scale, dx = (g - mean(g) - h mean(g h)) / deviation.

    >>> import numpy as np, dnnjit as dj
    >>> x = np.float32([[-1, -1, 1, 1]])
    >>> _, mean, variance = dj.layer_norm(x, return_stats=True)
    >>> dj.backward.layer_norm(np.float32([[2, 0, 0, 0]]), x, None, None, mean, variance, eps=0)
    (array([[ 1., -1.,  0.,  0.]], dtype=float32),)
    """
    return dispatch.call(_LAYER_NORM, out, out_dtype, None, dy, x, scale, shift, mean, variance, eps, global_stats, wrt)


def rms_norm(
    dy: Array,
    x: Array,
    scale: Array,
    shift: Array,
    variance: Array,
    *,
    eps: float = 1e-5,
    global_stats: bool = False,
    wrt: Any = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """As `layer_norm`, without the means of x and g.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.rms_norm(np.float32([[2, 0]]), np.float32([[1, 1]]), None, None, np.float32([1]), eps=0)
    (array([[ 1., -1.]], dtype=float32),)
    """
    return dispatch.call(_RMS_NORM, out, out_dtype, None, dy, x, scale, shift, None, variance, eps, global_stats, wrt)


def batch_norm(
    dy: Array,
    x: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    *,
    eps: float = 1e-5,
    global_stats: bool = False,
    relu: Array = None,
    wrt: Any = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """As `layer_norm`, for each channel.

    After a fused relu, give its result or a mask as `relu`: dy passes only where that is positive. "addend" in `wrt`
    is then the gradient of what was added before the relu.

    >>> import numpy as np, dnnjit as dj
    >>> x, one = np.float32([[-1], [1]]), np.float32([1])
    >>> dj.backward.batch_norm(x, x, one, None, 0 * one, one, eps=0, wrt=("scale",))
    (array([2.], dtype=float32),)
    """
    rest = (scale, shift, mean, variance, eps, global_stats, relu, wrt)
    return dispatch.call(_BATCH_NORM, out, out_dtype, None, dy, x, None, *rest)


def group_norm(
    dy: Array,
    x: Array,
    groups: int,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    *,
    eps: float = 1e-5,
    global_stats: bool = False,
    wrt: Any = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """As `layer_norm`, for each image's groups of channels.

    >>> import numpy as np, dnnjit as dj
    >>> x, one = np.float32([[-1, 1]]), np.float32([[1]])
    >>> dj.backward.group_norm(x, x, 1, None, None, 0 * one, one, eps=0, wrt=("shift",))
    (array([-1.,  1.], dtype=float32),)
    """
    rest = (scale, shift, mean, variance, eps, global_stats, None, wrt)
    return dispatch.call(_GROUP_NORM, out, out_dtype, None, dy, x, groups, *rest)


def _of_softmax(backward: Callable[..., Any], call: Call) -> tuple[Any, Pullback]:
    y = call.run()
    return y, Pullback(backward, (y, call.axis), call.typed_as("x"))


def _of_norm(backward: Callable[..., Any], call: Call) -> tuple[Any, Pullback]:
    results = call.run(return_stats=True)
    groups = (call.groups,) if backward is group_norm else ()
    options = {"eps": call.eps, "global_stats": call.variance is not None, "wrt": call.wanted}
    pullback = Pullback(backward, (call.x, *groups, call.scale, call.shift, *results[1:]), options)
    return results if call.return_stats else results[0], pullback


for _backward in (softmax, log_softmax):
    rule(getattr(normalization, _backward.__name__), "x", saves_result=True)(partial(_of_softmax, _backward))
for _norm in (layer_norm, rms_norm, batch_norm, group_norm):
    rule(getattr(normalization, _norm.__name__), "x", "scale", "shift")(partial(_of_norm, _norm))
