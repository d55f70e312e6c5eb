"""Any operation, or any compiled function, with its gradients."""

from collections.abc import Callable

from dnnjit.frontends.autodiff.rules import Back, checked, differentiate
from dnnjit.frontends.autodiff.tape import graph_vjp
from dnnjit.frontends.graph import Graph
from dnnjit.ops.base import op_of
from dnnjit.ops.operands import Array


def vjp(op: Callable[..., Array], *operands: Array, wrt: object = None, **options: Array) -> tuple[Array, Back]:
    """`op(*operands, **options)`, and `back`, which takes the result's gradient to those of the operands.

    `back(dy)` gives a tuple with one gradient for each positional array (None for one that is not floating-point), or
    for the positions and names in `wrt`. A gradient has its operand's shape and type. `back` keeps its own copy of the
    values that it needs, so later writes do not change it. `op` may also be a function from `compile`.

    >>> import numpy as np, dnnjit as dj
    >>> y, back = dj.vjp(dj.matmul, np.float32([[1, 2]]), np.float32([[3], [4]]), post_ops=["relu"])
    >>> y, back(np.float32([[1]]))[0]
    (array([[11.]], dtype=float32), array([[3., 4.]], dtype=float32))
    """
    if isinstance(op, Graph):
        return graph_vjp(op, operands, options, wrt)
    return differentiate(*checked(op_of(op), operands, options, wrt))
