"""Matrix products and packed weights."""

from typing import Any

import numpy as np

from dnnjit.api import arrays, dispatch
from dnnjit.api.dispatch import Operation, Outputs
from dnnjit.api.memory import Memory
from dnnjit.api.sparse import Sparse
from dnnjit.api.types import Array, PostOps
from dnnjit.compiler.constants import Packed
from dnnjit.core.errors import InvalidArguments
from dnnjit.ops import products
from dnnjit.ops.operands import Dropout, Quantized, from_list
from dnnjit.ops.options import describe

_MATMUL = Operation("matmul", products.matmul)
_GROUPED_MATMUL = Operation("grouped_matmul", products.grouped_matmul)
_GEMM = Operation("gemm", products.gemm)
_INNER_PRODUCT = Operation("inner_product", products.inner_product)


def matmul(
    a: Array,
    b: Array,
    bias: Array = None,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    dropout: Dropout | None = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Array:
    """a @ b + bias, with `np.matmul`'s shapes and broadcasting.

    >>> import numpy as np, dnnjit as dj
    >>> a = np.float32([[1, 2], [3, -4]])
    >>> dj.matmul(a, dj.pack(a), post_ops=["relu"])
    array([[ 7.,  0.],
           [ 0., 22.]], dtype=float32)
    """
    outputs = out if dropout is None else Outputs((out, dropout))
    return dispatch.call(_MATMUL, outputs, out_dtype, post_ops, a, b, bias, fpmath, accumulation)


def grouped_matmul(
    a: Array,
    b: Array,
    offsets: Array,
    bias: Array = None,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Array:
    """a[rows of group g] @ b[g] + bias[g], for a (rows, K) and b (groups, K, N), as in a mixture of experts.

    `offsets[g]` is the end row of group g. It is read when the kernel runs, so new sizes compile nothing.

    >>> import numpy as np, dnnjit as dj
    >>> dj.grouped_matmul(np.float32([[1], [2], [3]]), np.float32([[[10]], [[0]], [[100]]]), np.int32([2, 2, 3]))
    array([[ 10.],
           [ 20.],
           [300.]], dtype=float32)
    """
    return dispatch.call(_GROUPED_MATMUL, out, out_dtype, post_ops, a, b, offsets, bias, fpmath, accumulation)


def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """alpha * op(a) @ op(b) + beta * c. `c` is not read where `beta` is 0, and is written only if it is also `out`.

    >>> import numpy as np, dnnjit as dj
    >>> a = np.float32([[1, 2]])
    >>> dj.gemm(a, a, np.float32([[10]]), alpha=2, beta=1, trans_b=True)
    array([[20.]], dtype=float32)
    """
    return dispatch.call(_GEMM, out, out_dtype, post_ops, a, b, c, alpha, beta, trans_a, trans_b)


def inner_product(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
    fpmath: str | None = None,
    accumulation: str | None = None,
) -> Array:
    """y[n, o] = sum(x[n] * w[o]) + bias[o], for x (N, IC, *spatial) and w (OC, IC, *spatial).

    >>> import numpy as np, dnnjit as dj
    >>> dj.inner_product(np.float32([[1, 2]]), np.float32([[1, 1], [1, -1]]))
    array([[ 3., -1.]], dtype=float32)
    """
    return dispatch.call(_INNER_PRODUCT, out, out_dtype, post_ops, x, w, bias, fpmath, accumulation)


def pack(w: Array) -> Array:
    """An immutable snapshot of constant weights, which each operation lays out for itself on first use.

    >>> import numpy as np, dnnjit as dj
    >>> dj.pack(np.ones((3, 4), np.float32))
    Packed(shape=(3, 4), dtype=float32)
    """
    if isinstance(w, Packed | Sparse):
        return w
    if isinstance(w, Quantized):
        parts = (w.values, w.scale, w.zero_point, w.global_scale)
        packed = [p if p is None or isinstance(p, int | float | np.generic) else pack(p) for p in parts]
        return Quantized(packed[0], packed[1], packed[2], packed[3], w.group)
    with dispatch.named_errors("pack"):
        if not arrays.is_array(w) and not isinstance(w, list | tuple | Memory):
            raise InvalidArguments(f"w is {describe(w)}; use an array")
        if isinstance(w, list | tuple):
            return Packed(from_list("w", w))
        return Packed(np.asarray(w if isinstance(w, Memory) else arrays.located(w)))
