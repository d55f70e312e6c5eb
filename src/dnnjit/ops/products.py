"""Matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dnnjit.core.dtypes import F32, F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.settings import FPMATH_MODES
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr, number
from dnnjit.forms.body import RESULT, Body, load, with_result
from dnnjit.forms.families import Contraction, SparseProduct, SparseViews
from dnnjit.ops.epilogue import Output, order_like
from dnnjit.ops.integers import epilogue_type, factor, scaled_sum, summing_type
from dnnjit.ops.operands import Operand, Scaled, Trace, broadcast_shape, fitted, result_type
from dnnjit.ops.options import as_flag, as_real

ACCUMULATION_MODES = ("strict", "relaxed", "any", "f32", "f16", "s32")


def check_math_modes(fpmath: Any, accumulation: Any) -> None:
    """Both permit less precision. No kernel gains by that on f32 hardware, so none takes it up."""
    if fpmath is not None:
        one_of("fpmath", fpmath, FPMATH_MODES)
    if accumulation is not None:
        one_of("accumulation", accumulation, ACCUMULATION_MODES)


def product_types(a: Operand, b: Operand) -> tuple[DType, DType]:
    """The result's default type, and the precision of the sums, which is f64 for integers."""
    dtype = result_type(a, b)
    return dtype if dtype.is_float else S32, F64 if dtype is F64 or (a.is_integer and b.is_integer) else F32


def _repeated(view: View) -> View:
    """The view's shape, at no cost to rearrange."""
    return view.restride(view.shape, [0] * view.rank)


def _are_whole(*arguments: Any) -> bool:
    return all(isinstance(given, View) and not given.dtype.is_float for given in arguments)


def _order_of_product(a: Operand, shape: Shape) -> Shape | None:
    return order_like(a, len(shape)) if len(a.shape) == len(shape) else None


def _contract(
    t: Trace,
    output: Output,
    operands: tuple[Operand, Operand],
    matrices: Callable[[View, View], tuple[View, View]],
    shape: Shape,
    value: Expr,
    summed: tuple[Sequence[int], Sequence[int]],
    as_matrix: Callable[[View], View] = lambda view: view,
    transposed: bool = False,
) -> View:
    """`matrices` and `as_matrix` give the operands and the result the product's axes. B may be `transposed`.

    `summed` has each operand's own axes that the sum runs over.
    """
    dtype, real = product_types(*operands)
    are_whole = _are_whole(*(operand.view for operand in operands))
    view = output.view(shape, dtype, _order_of_product(operands[0], shape), copied_type=S64 if are_whole else None)
    body: Body = output.body(t, value, view).map(as_matrix)
    first, second = (factor(t, operand, axes) for operand, axes in zip(operands, summed))
    if first and second:
        a, b = matrices(first.values, second.values)
        rows = first.placed(lambda view: matrices(view, _repeated(second.values))[0].slice(-1, 0, 1))
        columns = second.placed(lambda view: matrices(_repeated(first.values), view)[1].slice(-2, 0, 1))
        body, real = with_result(body, scaled_sum(rows, columns, a.shape[-1])), epilogue_type(body)
        weights = Scaled(b)
    else:
        real = summing_type(t, real, *operands)
        is_matrix = not transposed or len(operands[1].shape) == 2
        weights = t.scaled_matrix(operands[1], real, transposed) if is_matrix else Scaled(t.viewed(operands[1], real))
        a, b = matrices(t.viewed(operands[0], real), weights.values)
    a, b, *scales = (view.broadcast(body.shape[:-2] + view.shape[-2:]) for view in (a, b, *weights.scales))
    t.add(Contraction(a, b, body, real, tuple(scales), run=weights.run))
    return view


def matmul(t: Trace, output: Output, a: Any, b: Any, bias: Any, fpmath: Any, accumulation: Any) -> View:
    check_math_modes(fpmath, accumulation)
    if isinstance(a, SparseViews) or isinstance(b, SparseViews):
        return _sparse_matmul(t, output, a, b, bias)
    are_whole = _are_whole(a, b)
    a, b = t.operand("a", a, any_type=are_whole), t.operand("b", b, any_type=are_whole)
    for operand in (a, b):
        if not operand.shape:
            raise InvalidArguments(f"{operand.name} is a scalar; use binary(a, b, 'mul')")
    row, column = len(a.shape) == 1, len(b.shape) == 1
    if a.shape[-1] != (depth := b.shape[0 if column else -2]):
        raise InvalidArguments(f"a {a.shape} has {a.shape[-1]} columns, but b {b.shape} has {depth} rows")
    batch = broadcast_shape(("the batches of a", a.shape[:-2]), ("b", b.shape[:-2]))
    shape = batch + a.shape[-2:-1] + (() if column else b.shape[-1:])

    def as_matrix(view: View) -> View:
        view = view.insert(-1) if column else view
        return view.insert(-2) if row else view

    def matrices(x: View, y: View) -> tuple[View, View]:
        return x.insert(0) if row else x, y.insert(-1) if column else y

    has_long_bias = are_whole and isinstance(bias, View) and bias.dtype is S64
    value = RESULT if bias is None else RESULT + fitted(t.operand("bias", bias, has_long_bias), shape)
    if are_whole and a.view and b.view and (has_long_bias or not _sums_fit_f64(a.view.dtype, b.view.dtype, depth)):
        from dnnjit.ops.long_products import long_product  # few programs need it

        dtype = S64 if S64 in (a.dtype, b.dtype) else S32
        view = output.view(shape, dtype, _order_of_product(a, shape), copied_type=S64)
        long_product(t, output, *matrices(a.view, b.view), bias, view, as_matrix)
        return view
    return _contract(t, output, (a, b), matrices, shape, value, ([-1], [0 if column else -2]), as_matrix)


def _sums_fit_f64(a: DType, b: DType, depth: int) -> bool:
    """Whether f64 holds every partial sum of so many products of two integer types."""
    return max(depth, 1) * max(map(abs, a.limits)) * max(map(abs, b.limits)) <= 2 << F64.mantissa


def _sparse_matmul(t: Trace, output: Output, a: Any, b: Any, bias: Any) -> View:
    left = isinstance(a, SparseViews)
    sparse, dense = (a, t.operand("b", b)) if left else (b, t.operand("a", a))
    first, second = (sparse.shape, dense.shape) if left else (dense.shape, sparse.shape)
    if len(dense.shape) not in (1, 2) or first[-1] != second[0]:
        raise InvalidArguments(f"a is {first} and b is {second}; beside a Sparse, use a matrix or vector that fits it")
    shape, stored = first[:-1] + second[1:], t.operand("the Sparse", sparse.rows.values)
    dtype, real = product_types(*((stored, dense) if left else (dense, stored)))
    view = output.view(shape, dtype)
    body = output.body(t, RESULT if bias is None else RESULT + fitted(t.operand("bias", bias), shape), view)

    def oriented(matrix: View) -> View:
        return matrix.insert(-1) if matrix.rank == 1 else matrix if left else matrix.mT

    t.add(
        SparseProduct(
            sparse.rows if left else sparse.columns, oriented(t.viewed(dense, real)), body.map(oriented), real
        )
    )
    return view


def grouped_matmul(
    t: Trace, output: Output, a: Any, b: Any, offsets: Any, bias: Any, fpmath: Any = None, accumulation: Any = None
) -> View:
    check_math_modes(fpmath, accumulation)
    a, b = t.operand("a", a), t.operand("b", b)
    if len(a.shape) != 2 or len(b.shape) != 3 or a.shape[1] != b.shape[1] or (a.shape[0] and not b.shape[0]):
        raise InvalidArguments(f"a is {a.shape} and b is {b.shape}; use (rows, K) and (groups, K, N)")
    offsets = t.integer_vector("offsets", offsets, b.shape[0], "an offset")
    (dtype, real), (groups, _, columns), value = product_types(a, b), b.shape, RESULT
    if bias is not None:
        bias = t.viewed(t.operand("bias", bias), real)
        fitted(t.operand("bias", bias), (groups, columns))
        value += load(bias.broadcast((groups, columns)).insert(1))
    view = output.view((a.shape[0], columns), dtype)
    body = Body.of((groups, *view.shape), output.stores(t, value, view))
    if (first := factor(t, a, [1])) and (second := factor(t, b, [1])):
        placed = first.placed(lambda view: view.slice(1, 0, 1)), second.placed(lambda view: view.slice(1, 0, 1))
        body, real = with_result(body, scaled_sum(*placed, a.shape[1])), epilogue_type(body)
        rows, (weights, scales, run) = first.values, Scaled(second.values)
    else:
        real = summing_type(t, real, a, b)
        rows, (weights, scales, run) = t.viewed(a, real), t.scaled_matrix(b, real)
    t.add(Contraction(rows.broadcast((groups, *a.shape)), weights, body, real, scales, offsets, run=run))
    return view


def gemm(t: Trace, output: Output, a: Any, b: Any, c: Any, alpha: Any, beta: Any, trans_a: Any, trans_b: Any) -> View:
    a, b, alpha, beta = t.operand("a", a), t.operand("b", b), as_real("alpha", alpha), as_real("beta", beta)
    trans_a, trans_b = as_flag("trans_a", trans_a), as_flag("trans_b", trans_b)
    for operand in (a, b):
        if len(operand.shape) != 2:
            raise InvalidArguments(f"{operand.name} has shape {operand.shape}; use a matrix, or matmul for batches")
    (m, depth), (rows, n) = a.shape[:: -1 if trans_a else 1], b.shape[:: -1 if trans_b else 1]
    if depth != rows:
        raise InvalidArguments(f"op(a) is {m} x {depth}, but op(b) is {rows} x {n}; the inner sizes must be equal")
    if beta and c is None:
        raise InvalidArguments(f"beta is {beta}, but there is no c to scale")
    value = RESULT if alpha == 1 else RESULT * number(alpha)
    if c is not None:
        old = fitted(t.operand("c", c), (m, n))
        value = value if beta == 0 else value + (old if beta == 1 else old * number(beta))
    first = replace(a, order=a.order[::-1] if trans_a and a.order != (0, 1) else a.order)
    return _contract(
        t,
        output,
        (first, b),
        lambda x, y: (x.mT if trans_a else x, y.mT if trans_b else y),
        (m, n),
        value,
        ([0 if trans_a else 1], [1 if trans_b else 0]),
        transposed=trans_b,
    )


def inner_product(t: Trace, output: Output, x: Any, w: Any, bias: Any, fpmath: Any, accumulation: Any) -> View:
    check_math_modes(fpmath, accumulation)
    x, w = t.operand("x", x), t.operand("w", w)
    if len(x.shape) < 2 or x.shape[1:] != w.shape[1:]:
        raise InvalidArguments(f"x is {x.shape} and w is {w.shape}; use (N, IC, *spatial) and (OC, IC, *spatial)")
    shape, rank = (x.shape[0], w.shape[0]), len(x.shape)

    def matrices(rows: View, weights: View) -> tuple[View, View]:
        order = [0, *(axis for axis in weights.order if axis)]  # the weights are the larger, so x follows them
        return t.joined(rows.permute(order), 1, rank), t.joined(weights.permute(order), 1, rank).mT

    value = RESULT if bias is None else RESULT + fitted(t.operand("bias", bias), shape)
    first = replace(x, shape=shape, order=(0, 1)) if rank > 2 and x.view else x
    return _contract(t, output, (first, w), matrices, shape, value, (range(1, rank), range(1, rank)), transposed=True)
