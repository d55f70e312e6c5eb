"""Element-wise functions."""

from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Operation, Outputs
from dnnjit.api.types import Array, PostOps
from dnnjit.expr.node import Expr
from dnnjit.ops import elementwise
from dnnjit.ops.operands import Dropout

_ELTWISE = Operation("eltwise", elementwise.eltwise)
_BINARY = Operation("binary", elementwise.binary)
_SELECT = Operation("select", elementwise.select)
_PRELU = Operation("prelu", elementwise.prelu)


def eltwise(
    x: Array,
    algorithm: str | Expr,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    dropout: Dropout | None = None,
) -> Array:
    """f(x) for one of oneDNN's activations, or for a formula of `dnnjit.formulas.X`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.eltwise(np.float32([-1, 3, 9]), "clip", 0, 6)
    array([0., 3., 6.], dtype=float32)
    """
    outputs = out if dropout is None else Outputs((out, dropout))
    return dispatch.call(_ELTWISE, outputs, out_dtype, post_ops, x, algorithm, alpha, beta)


def binary(
    a: Array, b: Array, algorithm: str, *, post_ops: PostOps = None, out: Array = None, out_dtype: Any = None
) -> Array:
    """add, sub, mul, div, min or max of a and b, or the comparison ge, gt, le, lt, eq or ne as 1 and 0.

    Beyond oneDNN's there are pow, floor_div and mod (as in Python), trunc_div and fmod (as in C), logical_and,
    logical_or and logical_xor, and on the bits of integers: and, or, xor, shl and shr.

    >>> import numpy as np, dnnjit as dj
    >>> dj.binary(np.float32([[1], [2]]), np.float32([10, 20]), "add")
    array([[11., 21.],
           [12., 22.]], dtype=float32)
    """
    return dispatch.call(_BINARY, out, out_dtype, post_ops, a, b, algorithm)


def select(
    condition: Array, a: Array, b: Array, *, post_ops: PostOps = None, out: Array = None, out_dtype: Any = None
) -> Array:
    """a where the condition is not zero, else b.

    >>> import numpy as np, dnnjit as dj
    >>> dj.select(np.array([True, False]), np.float32([1, 2]), -1)
    array([ 1., -1.], dtype=float32)
    """
    return dispatch.call(_SELECT, out, out_dtype, post_ops, condition, a, b)


def prelu(x: Array, w: Array, *, post_ops: PostOps = None, out: Array = None, out_dtype: Any = None) -> Array:
    """x where it is not negative, else w * x, with NumPy's broadcasting.

    >>> import numpy as np, dnnjit as dj
    >>> dj.prelu(np.float32([-4, 4]), np.float32([0.25]))
    array([-1.,  4.], dtype=float32)
    """
    return dispatch.call(_PRELU, out, out_dtype, post_ops, x, w)
