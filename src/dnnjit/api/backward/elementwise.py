"""Gradients of the element-wise functions, of dropout, and of post-ops."""

from typing import Any

from dnnjit.api import dispatch, elementwise, random
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.expr.node import Expr
from dnnjit.ops.backward import elementwise as gradients

_ELTWISE = Operation("backward.eltwise", gradients.eltwise)
_BINARY = Operation("backward.binary", gradients.binary)
_SELECT = Operation("backward.select", gradients.select_between)
_PRELU = Operation("backward.prelu", gradients.prelu)
_DROPOUT = Operation("backward.dropout", gradients.dropout)
_POST_OPS = Operation("backward.post_ops", gradients.post_ops)


def eltwise(
    dy: Array,
    x: Array,
    algorithm: str | Expr,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    use_dst: bool = False,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """dy * f'(x). With `use_dst`, `x` is the forward result: that serves relu, tanh, elu, sqrt, logistic, exp, clip_v2.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.eltwise(np.float32([5, 5]), np.float32([-1, 3]), "relu")
    array([0., 5.], dtype=float32)
    """
    return dispatch.call(_ELTWISE, out, out_dtype, None, dy, x, algorithm, alpha, beta, use_dst)


def binary(
    dy: Array, a: Array, b: Array, algorithm: str, *, wrt: Any = None, out: Array = None, out_dtype: Any = None
) -> tuple[Array, ...]:
    """(da, db), each summed over the axes along which its operand broadcasts. A tie of min or max shares dy.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.binary(np.float32([1, 1]), np.float32([2, 3]), np.float32([10]), "mul")
    (array([10., 10.], dtype=float32), array([5.], dtype=float32))
    """
    return dispatch.call(_BINARY, out, out_dtype, None, dy, a, b, algorithm, wrt)


def select(
    dy: Array, condition: Array, a: Array, b: Array, *, wrt: Any = None, out: Array = None, out_dtype: Any = None
) -> tuple[Array, ...]:
    """(da, db): dy goes to the side that was chosen. Of `a` and `b`, only the shapes and types are read.

    >>> import numpy as np, dnnjit as dj
    >>> dy = np.float32([1, 2])
    >>> dj.backward.select(dy, np.array([True, False]), dy, dy, wrt=("b",))
    (array([0., 2.], dtype=float32),)
    """
    return dispatch.call(_SELECT, out, out_dtype, None, dy, condition, a, b, wrt)


def prelu(
    dy: Array, x: Array, w: Array, *, wrt: Any = None, out: Array = None, out_dtype: Any = None
) -> tuple[Array, ...]:
    """(dx, dw): dy and 0 where x is positive, else dy * w and dy * x, summed to w's shape.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.prelu(np.float32([1, 1]), np.float32([-4, 4]), np.float32([0.25]))
    (array([0.25, 1.  ], dtype=float32), array([-4.], dtype=float32))
    """
    return dispatch.call(_PRELU, out, out_dtype, None, dy, x, w, wrt)


def dropout(dy: Array, mask: Array, probability: Any, *, out: Array = None, out_dtype: Any = None) -> Array:
    """dy / (1 - probability) where the mask is not zero, else 0.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.dropout(np.float32([1, 1]), np.uint8([0, 1]), 0.5)
    array([0., 2.], dtype=float32)
    """
    return dispatch.call(_DROPOUT, out, out_dtype, None, dy, mask, probability)


def post_ops(
    dy: Array,
    z: Array,
    post_ops: PostOps,
    *,
    mask: Array = None,
    probability: Any = None,
    old: Array = None,
    use_dst: bool = False,
    wrt: Any = ("z",),
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """The gradient of z, an operation's result before dropout and post-ops, in one pass.

    `mask` and `probability` are the dropout's, and `old` holds what a sum post-op read. With "post_ops" in `wrt`, the
    gradient of each post-op's array is given too. With `use_dst`, `z` is the final result: that serves additions
    followed by one of the activations that `eltwise` takes so.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.post_ops(np.float32([1, 1]), np.float32([-1, 3]), ["relu", "square"])
    (array([0., 6.], dtype=float32),)
    """
    return dispatch.call(_POST_OPS, out, out_dtype, None, dy, z, post_ops, mask, probability, old, use_dst, wrt)


@rule(elementwise.eltwise, "x")
def _eltwise(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(eltwise, (call.x, call.algorithm, call.alpha, call.beta), {})


@rule(elementwise.binary, "a", "b")
def _binary(call: Call) -> tuple[Any, Pullback]:
    unread = (0, 1) if isinstance(call.algorithm, str) and call.algorithm in ("add", "sub") else ()
    return call.run(), Pullback(binary, (call.a, call.b, call.algorithm), {"wrt": call.wanted}, unread=unread)


@rule(elementwise.select, "a", "b")
def _select(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(select, (call.condition, call.a, call.b), {"wrt": call.wanted}, unread=(1, 2))


@rule(elementwise.prelu, "x", "w")
def _prelu(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(prelu, (call.x, call.w), {"wrt": call.wanted})


@rule(random.dropout, "x")
def _dropout(call: Call) -> tuple[Any, Pullback]:
    y, mask = call.run(return_mask=True)
    return (y, mask) if call.return_mask else y, Pullback(dropout, (mask, call.probability), call.typed_as("x"))
