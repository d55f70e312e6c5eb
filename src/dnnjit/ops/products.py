"""Matrix products and their gradients. Each gradient is a product again, with one side transposed."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any

from dnnjit.core.dtypes import F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.node import lift, number
from dnnjit.ir.epilogue import RESULT, Epilogue, load, merged
from dnnjit.ir.families import Contraction, SparseProduct, SparseViews
from dnnjit.ops.base import Backward, Fusing, Names, function
from dnnjit.ops.contractions import (
    are_integers,
    bias_gradient,
    check_math_modes,
    contract,
    each_gradient,
    factor_gradients,
    order_of_product,
    product_types,
)
from dnnjit.ops.gradients import aimed, incoming, place, store_sum, unread_factors
from dnnjit.ops.long_products import long_product
from dnnjit.ops.operands import Array, Dropout, Operand, Trace, broadcast_shape, fitted, float_precision
from dnnjit.ops.options import as_flag, as_real
from dnnjit.ops.output import Output

__all__ = ["gemm", "inner_product", "matmul"]


def _sums_fit_f64(a: DType, b: DType, k_size: int) -> bool:
    """Whether f64 holds every partial sum of so many products of two integer types."""
    return max(k_size, 1) * max(map(abs, a.limits)) * max(map(abs, b.limits)) <= 2 << F64.mantissa


def _sparse_matmul(t: Trace, output: Output, a: Any, b: Any, bias: object) -> View:
    left = isinstance(a, SparseViews)
    sparse, dense = (a, t.operand("b", b)) if left else (b, t.operand("a", a))
    first, second = (sparse.shape, dense.shape) if left else (dense.shape, sparse.shape)
    if len(dense.shape) not in (1, 2) or first[-1] != second[0]:
        raise InvalidArguments(f"a is {first} and b is {second}; beside a Sparse, use a matrix or vector that fits it")
    shape, stored = first[:-1] + second[1:], t.operand("the Sparse", sparse.rows.values)
    dtype, compute_type = product_types(*((stored, dense) if left else (dense, stored)))
    view = output.view(shape, dtype)
    epilogue = output.epilogue(t, RESULT if bias is None else RESULT + fitted(t.operand("bias", bias), shape), view)

    def oriented(matrix: View) -> View:
        return matrix.insert(-1) if matrix.rank == 1 else matrix if left else matrix.mT

    t.add(
        SparseProduct(
            sparse.rows if left else sparse.columns,
            oriented(t.viewed(dense, compute_type)),
            epilogue.map(oriented),
            compute_type,
        )
    )
    return view


def _beside_sparse(t: Trace, dy: object, a: object, b: Any) -> dict[str, Callable[[Output], View]]:
    """Only the dense operand has a gradient."""
    name, dense, sparse = ("b", b, a) if isinstance(a, SparseViews) else ("a", a, b)
    transposed = SparseViews(sparse.shape[::-1], sparse.columns, sparse.rows)

    def gradient(output: Output) -> View:
        left, right = (transposed, dy) if name == "b" else (dy, transposed)
        return Matmul(left, right).lower(t, aimed(t, output, t.operand(name, dense)))

    return {name: gradient}


class Matmul(Fusing):
    """a @ b + bias, with `np.matmul`'s shapes and broadcasting.

    >>> import numpy as np, dnnjit as dj
    >>> a = np.float32([[1, 2], [3, -4]])
    >>> dj.matmul(a, dj.pack(a), post_ops=["relu"])
    array([[ 7.,  0.],
           [ 0., 22.]], dtype=float32)
    """

    name = "matmul"
    differentiable = ("a", "b", "bias")
    written = "dropout"

    a: Array
    b: Array
    bias: Array = None
    _: KW_ONLY
    dropout: Dropout | None = None
    fpmath: str | None = None
    accumulation: str | None = None

    def lower(self, t: Trace, output: Output) -> View:
        check_math_modes(self.fpmath, self.accumulation)
        if isinstance(self.a, SparseViews) or isinstance(self.b, SparseViews):
            return _sparse_matmul(t, output, self.a, self.b, self.bias)
        are_whole = are_integers(self.a, self.b)
        a, b = t.operand("a", self.a, any_type=are_whole), t.operand("b", self.b, any_type=are_whole)
        for operand in (a, b):
            if not operand.shape:
                raise InvalidArguments(f"{operand.name} is a scalar; use binary(a, b, 'mul')")
        row, column = len(a.shape) == 1, len(b.shape) == 1
        if a.shape[-1] != (k_size := b.shape[0 if column else -2]):
            raise InvalidArguments(f"a {a.shape} has {a.shape[-1]} columns, but b {b.shape} has {k_size} rows")
        batch = broadcast_shape(("the batches of a", a.shape[:-2]), ("b", b.shape[:-2]))
        shape = batch + a.shape[-2:-1] + (() if column else b.shape[-1:])

        def as_matrix(view: View) -> View:
            view = view.insert(-1) if column else view
            return view.insert(-2) if row else view

        def matrices(x: View, y: View) -> tuple[View, View]:
            return x.insert(0) if row else x, y.insert(-1) if column else y

        has_long_bias = are_whole and isinstance(self.bias, View) and self.bias.dtype is S64
        value = RESULT if self.bias is None else RESULT + fitted(t.operand("bias", self.bias, has_long_bias), shape)
        if are_whole and a.view and b.view and (has_long_bias or not _sums_fit_f64(a.view.dtype, b.view.dtype, k_size)):
            dtype = S64 if S64 in (a.dtype, b.dtype) else S32
            view = output.view(shape, dtype, order_of_product(a, shape), copied_type=S64)
            long_product(t, output, *matrices(a.view, b.view), self.bias, view, as_matrix)
            return view
        return contract(t, output, (a, b), matrices, shape, value, ([-1], [0 if column else -2]), as_matrix)


class MatmulBackward(Fusing, Backward):
    """(dy @ b.mT, a.mT @ dy, dy), each summed over the axes along which its operand broadcasts.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.matmul(np.float32([[1]]), np.float32([[1, 2]]), np.float32([[3], [4]]), wrt=("a",))
    (array([[3., 4.]], dtype=float32),)
    """

    forward = Matmul

    a: Array
    b: Array
    bias: Array = None
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        dy = incoming(t, self.dy, Matmul(self.a, self.b, self.bias).infer().shape)
        of_bias = bias_gradient(t, "bias", self.bias, dy.value, dy)
        if isinstance(self.a, SparseViews) or isinstance(self.b, SparseViews):
            return each_gradient(self.wrt, output, _beside_sparse(t, self.dy, self.a, self.b) | of_bias)
        a, b = t.operand("a", self.a), t.operand("b", self.b)

        def as_row(view: View) -> View:
            return view.insert(-2) if len(a.shape) == 1 else view

        def as_column(view: View) -> View:
            return view.insert(-1) if len(b.shape) == 1 else view

        as_matrices = (as_row, as_column, lambda view: as_row(as_column(view)))
        return each_gradient(self.wrt, output, factor_gradients(t, (a, b, dy), as_matrices) | of_bias)

    @property
    def unread(self) -> tuple[str, ...]:
        return (*unread_factors(self.wrt, "a", "b"), "bias")


class _BlasGemm(Fusing):
    a: Array
    b: Array
    c: Array = None
    _: KW_ONLY
    alpha: float = 1
    beta: float = 0
    trans_a: bool = False
    trans_b: bool = False


class BlasGemm(_BlasGemm):
    """alpha * op(a) @ op(b) + beta * c. `c` is not read where `beta` is 0, and is written only if it is also `out`.

    >>> import numpy as np, dnnjit as dj
    >>> a = np.float32([[1, 2]])
    >>> dj.gemm(a, a, np.float32([[10]]), alpha=2, beta=1, trans_b=True)
    array([[20.]], dtype=float32)
    """

    name = "gemm"
    differentiable = ("a", "b", "c")

    def lower(self, t: Trace, output: Output) -> View:
        a = t.operand("a", self.a)
        b = t.operand("b", self.b)
        alpha = as_real("alpha", self.alpha)
        beta = as_real("beta", self.beta)
        trans_a, trans_b = as_flag("trans_a", self.trans_a), as_flag("trans_b", self.trans_b)
        for operand in (a, b):
            if len(operand.shape) != 2:
                raise InvalidArguments(f"{operand.name} has shape {operand.shape}; use a matrix, or matmul for batches")
        (m, k_size), (rows, n) = a.shape[:: -1 if trans_a else 1], b.shape[:: -1 if trans_b else 1]
        if k_size != rows:
            raise InvalidArguments(f"op(a) is {m} x {k_size}, but op(b) is {rows} x {n}; the inner sizes must be equal")
        if beta and self.c is None:
            raise InvalidArguments(f"beta is {beta}, but there is no c to scale")
        value = RESULT if alpha == 1 else RESULT * number(alpha)
        if self.c is not None:
            old = fitted(t.operand("c", self.c), (m, n))
            value = value if beta == 0 else value + (old if beta == 1 else old * number(beta))
        first = replace(a, order=a.order[::-1] if trans_a and a.order != (0, 1) else a.order)
        return contract(
            t,
            output,
            (first, b),
            lambda x, y: (x.mT if trans_a else x, y.mT if trans_b else y),
            (m, n),
            value,
            ([0 if trans_a else 1], [1 if trans_b else 0]),
            transposed=trans_b,
        )


class BlasGemmBackward(_BlasGemm, Backward):
    """(da, db, dc) for alpha * op(a) @ op(b) + beta * c.

    >>> import numpy as np, dnnjit as dj
    >>> a = np.float32([[1, 2]])
    >>> dj.backward.gemm(np.float32([[1]]), a, a, alpha=2, trans_b=True, wrt=("b",))
    (array([[2., 4.]], dtype=float32),)
    """

    forward = BlasGemm

    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        dy = incoming(t, self.dy, BlasGemm.of(vars(self)).infer().shape)
        as_matrices = [
            (lambda view: view.mT) if flag else (lambda view: view) for flag in (self.trans_a, self.trans_b, False)
        ]
        value = RESULT if self.alpha == 1 else RESULT * number(self.alpha)
        of_factors = factor_gradients(t, (t.operand("a", self.a), t.operand("b", self.b), dy), as_matrices, value)
        return each_gradient(
            self.wrt,
            output,
            of_factors | bias_gradient(t, "c", self.c, dy.value * number(self.beta) if self.beta else lift(0.0), dy),
        )

    @property
    def unread(self) -> tuple[str, ...]:
        return (*unread_factors(self.wrt, "a", "b"), "c")


class InnerProduct(Fusing):
    """y[n, o] = sum(x[n] * w[o]) + bias[o], for x (N, IC, *spatial) and w (OC, IC, *spatial).

    >>> import numpy as np, dnnjit as dj
    >>> dj.inner_product(np.float32([[1, 2]]), np.float32([[1, 1], [1, -1]]))
    array([[ 3., -1.]], dtype=float32)
    """

    name = "inner_product"
    differentiable = ("x", "w", "bias")

    x: Array
    w: Array
    bias: Array = None
    _: KW_ONLY
    fpmath: str | None = None
    accumulation: str | None = None

    def lower(self, t: Trace, output: Output) -> View:
        check_math_modes(self.fpmath, self.accumulation)
        x, w = t.operand("x", self.x), t.operand("w", self.w)
        if len(x.shape) < 2 or x.shape[1:] != w.shape[1:]:
            raise InvalidArguments(f"x is {x.shape} and w is {w.shape}; use (N, IC, *spatial) and (OC, IC, *spatial)")
        shape, rank = (x.shape[0], w.shape[0]), len(x.shape)

        def matrices(rows: View, weights: View) -> tuple[View, View]:
            order = [0, *(axis for axis in weights.order if axis)]  # the weights are the larger, so x follows them
            return t.joined(rows.permute(order), 1, rank), t.joined(weights.permute(order), 1, rank).mT

        value = RESULT if self.bias is None else RESULT + fitted(t.operand("bias", self.bias), shape)
        first = replace(x, shape=shape, order=(0, 1)) if rank > 2 and x.view else x
        return contract(
            t, output, (first, w), matrices, shape, value, (range(1, rank), range(1, rank)), transposed=True
        )


class InnerProductBackward(Fusing, Backward):
    """(dx, dw, dbias): dx[n] sums dy[n, o] * w[o], dw[o] sums dy[n, o] * x[n], and dbias[o] sums dy[n, o].

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.inner_product(np.float32([[2]]), np.float32([[1, 2]]), np.float32([[3, 4]]))
    (array([[6., 8.]], dtype=float32), array([[2., 4.]], dtype=float32))
    """

    forward = InnerProduct

    x: Array
    w: Array
    bias: Array = None
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        dy = incoming(t, self.dy, InnerProduct(self.x, self.w, self.bias).infer().shape)
        x, w = t.operand("x", self.x), t.operand("w", self.w)
        compute_type, rank = float_precision(x.dtype, w.dtype, dy.dtype), len(x.shape)
        order = [0, *(axis for axis in w.order if axis)]  # the weights are the larger, so x and dx follow them

        def gradient(output: Output, own: Operand, left: View, other: Operand) -> View:
            view, right = place(output, own), t.joined(t.viewed(other, compute_type).permute(order), 1, rank)
            epilogue = output.epilogue(t, RESULT, view)
            if flat := merged([each.permute(order) for each in epilogue.views], 1, rank):
                t.add(Contraction(left, right, replace(epilogue, views=tuple(flat)), compute_type))
            else:
                sums = View.dense(view.shape, compute_type, order)
                t.add(
                    Contraction(
                        left, right, Epilogue((t.joined(sums.permute(order), 1, rank),), (RESULT,)), compute_type
                    )
                )
                store_sum(t, output, view, load(sums), view.shape)
            return view

        makers = {
            "x": lambda output: gradient(output, x, t.viewed(dy, compute_type), w),
            "w": lambda output: gradient(output, w, t.viewed(dy, compute_type).mT, x),
        }
        return each_gradient(self.wrt, output, makers | bias_gradient(t, "bias", self.bias, dy.value, dy))

    @property
    def unread(self) -> tuple[str, ...]:
        return (*unread_factors(self.wrt, "x", "w"), "bias")


matmul = function(Matmul)
gemm = function(BlasGemm)
inner_product = function(InnerProduct)
