"""Gradients of the matrix products. Of a bias, only the shape and type are read."""

from typing import Any

from dnnjit.api import dispatch, products
from dnnjit.api.backward.rules import Call, Pullback, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array, PostOps
from dnnjit.ops.backward import products as gradients

_MATMUL = Operation("backward.matmul", gradients.matmul)
_GROUPED_MATMUL = Operation("backward.grouped_matmul", gradients.grouped_matmul)
_GEMM = Operation("backward.gemm", gradients.gemm)
_INNER_PRODUCT = Operation("backward.inner_product", gradients.inner_product)


def matmul(
    dy: Array,
    a: Array,
    b: Array,
    bias: Array = None,
    *,
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """(dy @ b.mT, a.mT @ dy, dy), each summed over the axes along which its operand broadcasts.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.matmul(np.float32([[1]]), np.float32([[1, 2]]), np.float32([[3], [4]]), wrt=("a",))
    (array([[3., 4.]], dtype=float32),)
    """
    return dispatch.call(_MATMUL, out, out_dtype, post_ops, dy, a, b, bias, wrt)


def grouped_matmul(
    dy: Array,
    a: Array,
    b: Array,
    offsets: Array,
    bias: Array = None,
    *,
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """(da, db, dbias) as for `matmul`, group by group. An empty group's gradients are 0.

    >>> import numpy as np, dnnjit as dj
    >>> a, b = np.float32([[1], [2], [4]]), np.ones((2, 1, 1), np.float32)
    >>> dj.backward.grouped_matmul(a, a, b, np.int32([2, 3]), wrt=("b",))[0].ravel()
    array([ 5., 16.], dtype=float32)
    """
    return dispatch.call(_GROUPED_MATMUL, out, out_dtype, post_ops, dy, a, b, offsets, bias, wrt)


def gemm(
    dy: Array,
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """(da, db, dc) for alpha * op(a) @ op(b) + beta * c.

    >>> import numpy as np, dnnjit as dj
    >>> a = np.float32([[1, 2]])
    >>> dj.backward.gemm(np.float32([[1]]), a, a, alpha=2, trans_b=True, wrt=("b",))
    (array([[2., 4.]], dtype=float32),)
    """
    return dispatch.call(_GEMM, out, out_dtype, post_ops, dy, a, b, c, alpha, beta, trans_a, trans_b, wrt)


def inner_product(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    wrt: Any = None,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, ...]:
    """(dx, dw, dbias): dx[n] sums dy[n, o] * w[o], dw[o] sums dy[n, o] * x[n], and dbias[o] sums dy[n, o].

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.inner_product(np.float32([[2]]), np.float32([[1, 2]]), np.float32([[3, 4]]))
    (array([[6., 8.]], dtype=float32), array([[2., 4.]], dtype=float32))
    """
    return dispatch.call(_INNER_PRODUCT, out, out_dtype, post_ops, dy, x, w, bias, wrt)


@rule(products.matmul, "a", "b", "bias")
def _matmul(call: Call) -> tuple[Any, Pullback]:
    unread = *call.unread_factors("a", "b"), 2
    return call.run(), Pullback(matmul, (call.a, call.b, call.bias), {"wrt": call.wanted}, unread=unread)


@rule(products.grouped_matmul, "a", "b", "bias")
def _grouped_matmul(call: Call) -> tuple[Any, Pullback]:
    saved, unread = (call.a, call.b, call.offsets, call.bias), (*call.unread_factors("a", "b"), 3)
    return call.run(), Pullback(grouped_matmul, saved, {"wrt": call.wanted}, unread=unread)


@rule(products.gemm, "a", "b", "c")
def _gemm(call: Call) -> tuple[Any, Pullback]:
    options = call.options("alpha", "beta", "trans_a", "trans_b") | {"wrt": call.wanted}
    return call.run(), Pullback(gemm, (call.a, call.b, call.c), options, unread=(*call.unread_factors("a", "b"), 2))


@rule(products.inner_product, "x", "w", "bias")
def _inner_product(call: Call) -> tuple[Any, Pullback]:
    unread = *call.unread_factors("x", "w"), 2
    return call.run(), Pullback(inner_product, (call.x, call.w, call.bias), {"wrt": call.wanted}, unread=unread)
