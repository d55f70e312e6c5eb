"""Gradients of the functions that move, join and reduce arrays."""

from collections.abc import Sequence
from typing import Any

from dnnjit.api import dispatch, movement
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array
from dnnjit.ops.backward import movement as gradients

_REORDER = Operation("backward.reorder", gradients.reorder)
_CONCAT = Operation("backward.concat", gradients.concat)
_SUM = Operation("backward.sum", gradients.sum_arrays)
_SHUFFLE = Operation("backward.shuffle", gradients.shuffle)
_REDUCE = Operation("backward.reduce", gradients.reduce)


def reorder(dy: Array, x: Array, *, out: Array = None, out_dtype: Any = None) -> Array:
    """dy, in x's type and order of axes.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.reorder(np.float16([1, 2]), np.zeros(2, np.float32))
    array([1., 2.], dtype=float32)
    """
    return dispatch.call(_REORDER, out, out_dtype, None, dy, x)


def concat(
    dy: Array, arrays: Sequence[Array], axis: int = 0, *, out: Array = None, out_dtype: Any = None
) -> tuple[Array, ...]:
    """dy cut along an axis, into parts with the arrays' shapes and types.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.concat(np.float32([1, 2, 3]), [np.zeros(1, np.float32), np.zeros(2, np.float32)])
    (array([1.], dtype=float32), array([2., 3.], dtype=float32))
    """
    return dispatch.call(_CONCAT, out, out_dtype, None, dy, arrays, axis)


def sum(
    dy: Array,
    arrays: Sequence[Array],
    scales: Sequence[float] | Array = None,
    *,
    wrt: Any = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """dy * scales[i] for each array. Then, where `scales` is an array, its gradient: the sums of dy * arrays[i].

    >>> import numpy as np, dnnjit as dj
    >>> dy = np.float32([4])
    >>> dj.backward.sum(dy, [dy, dy], [2, 0.5])
    (array([8.], dtype=float32), array([2.], dtype=float32))
    """
    return dispatch.call(_SUM, out, out_dtype, None, dy, arrays, scales, wrt)


def shuffle(dy: Array, groups: int, axis: int = 1, *, out: Array = None, out_dtype: Any = None) -> Array:
    """The inverse of `shuffle`: dx[g * (C / groups) + i] = dy[i * groups + g].

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.shuffle(np.float32([[0, 3, 1, 4, 2, 5]]), 2)
    array([[0., 1., 2., 3., 4., 5.]], dtype=float32)
    """
    return dispatch.call(_SHUFFLE, out, out_dtype, None, dy, groups, axis)


def reduce(
    dy: Array,
    x: Array,
    algorithm: str,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    p: float = 2,
    eps: float = 0,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """dy times the reduction's slope along each element of x. Ties of max or min share dy.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.reduce(np.float32([1]), np.float32([[3, 7, 7]]), "max", axis=1)
    array([[0. , 0.5, 0.5]], dtype=float32)
    """
    return dispatch.call(_REDUCE, out, out_dtype, None, dy, x, algorithm, axis, keepdims, p, eps)


@rule(movement.reorder, "x")
def _reorder(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(reorder, (call.x,), {}, unread=(0,))


@rule(movement.concat, "arrays")
def _concat(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(concat, (tuple(call.arrays), call.axis), {}, unread=(0,))


@rule(movement.sum, "arrays", "scales")
def _sum(call: Call) -> tuple[Any, Pullback]:
    unread = () if "scales" in call.wanted else (0,)
    return call.run(), Pullback(sum, (tuple(call.arrays), call.scales), {"wrt": call.wanted}, unread=unread)


@rule(movement.shuffle, "x")
def _shuffle(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(shuffle, (call.groups, call.axis), call.typed_as("x"))


@rule(movement.reduce, "x")
def _reduce(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(reduce, (call.x, call.algorithm, call.axis), call.options("keepdims", "p", "eps"))
