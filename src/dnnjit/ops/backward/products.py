"""Gradients of the matrix products: each is a product again, with one side transposed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift, number
from dnnjit.forms.body import RESULT, Body, load, merged
from dnnjit.forms.families import Contraction, SparseViews
from dnnjit.forms.segments import SegmentProduct
from dnnjit.ops import products
from dnnjit.ops.epilogue import Output
from dnnjit.ops.gradients import aimed, broadcast_axes, incoming, outputs, place, store_sum, store_sums, wanted
from dnnjit.ops.operands import Operand, Trace, float_precision


def _product(t: Trace, body: Body, left: View, right: View, real: DType) -> None:
    """left @ right, summed over the batch axes that the body lacks or has once. Those join the depth."""
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    summed, rank = broadcast_axes(body.shape[:-2], batch), len(batch)
    kept = [axis for axis in range(rank) if axis not in summed]
    left, right = (view.broadcast(batch + view.shape[-2:]) for view in (left, right))
    left = t.joined(left.permute([*kept, *summed, rank + 1, rank]), len(kept), rank + 1).mT
    right = t.joined(right.permute([*kept, *summed, rank, rank + 1]), len(kept), rank + 1)
    whole = (1,) * (rank + 2 - len(body.shape)) + body.shape
    t.add(Contraction(left, right, body.map(lambda view: view.broadcast(whole).permute([*kept, rank, rank + 1])), real))


def _each(wrt: Any, output: Output, makers: dict[str, Callable[[Output], View]]) -> tuple[View, ...]:
    return tuple(makers[name](each) for name, each in outputs(output, wanted(wrt, list(makers))).items())


def _of_bias(t: Trace, name: str, bias: Any, value: Expr, dy: Operand) -> dict[str, Callable[[Output], View]]:
    if bias is None:
        return {}
    return {name: lambda output: store_sums(t, output, [(t.operand(name, bias), value)], dy.shape)[0]}


def _of_factors(
    t: Trace,
    operands: Sequence[Operand],
    as_matrices: Sequence[Callable[[View], View]],
    value: Expr = RESULT,
) -> dict[str, Callable[[Output], View]]:
    """For a, b and dy, where `as_matrices` gives each one's views the axes of the plain product a @ b."""
    real = float_precision(*(operand.dtype for operand in operands))

    def matrix(i: int) -> View:
        return as_matrices[i](t.viewed(operands[i], real))

    def gradient(i: int, output: Output) -> View:
        view = place(output, operands[i])
        left, right = (matrix(0).mT, matrix(2)) if i else (matrix(2), matrix(1).mT)
        _product(t, output.body(t, value, view).map(as_matrices[i]), left, right, real)
        return view

    return {"a": lambda output: gradient(0, output), "b": lambda output: gradient(1, output)}


def _beside_sparse(t: Trace, dy: Any, a: Any, b: Any) -> dict[str, Callable[[Output], View]]:
    """Only the dense operand has a gradient."""
    name, dense, sparse = ("b", b, a) if isinstance(a, SparseViews) else ("a", a, b)
    transposed = SparseViews(sparse.shape[::-1], sparse.columns, sparse.rows)

    def gradient(output: Output) -> View:
        left, right = (transposed, dy) if name == "b" else (dy, transposed)
        return products.matmul(t, aimed(t, output, t.operand(name, dense)), left, right, None, None, None)

    return {name: gradient}


def matmul(t: Trace, output: Output, given: Any, a: Any, b: Any, bias: Any, wrt: Any) -> tuple[View, ...]:
    dy = incoming(t, given, products.matmul(Trace(), Output(), a, b, bias, None, None).shape)
    of_bias = _of_bias(t, "bias", bias, dy.value, dy)
    if isinstance(a, SparseViews) or isinstance(b, SparseViews):
        return _each(wrt, output, _beside_sparse(t, given, a, b) | of_bias)
    a, b = t.operand("a", a), t.operand("b", b)

    def as_row(view: View) -> View:
        return view.insert(-2) if len(a.shape) == 1 else view

    def as_column(view: View) -> View:
        return view.insert(-1) if len(b.shape) == 1 else view

    as_matrices = (as_row, as_column, lambda view: as_row(as_column(view)))
    return _each(wrt, output, _of_factors(t, (a, b, dy), as_matrices) | of_bias)


def gemm(
    t: Trace,
    output: Output,
    dy: Any,
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    trans_a: Any,
    trans_b: Any,
    wrt: Any,
) -> tuple[View, ...]:
    dy = incoming(t, dy, products.gemm(Trace(), Output(), a, b, c, alpha, beta, trans_a, trans_b).shape)
    as_matrices = [(lambda view: view.mT) if flag else (lambda view: view) for flag in (trans_a, trans_b, False)]
    value = RESULT if alpha == 1 else RESULT * number(alpha)
    of_factors = _of_factors(t, (t.operand("a", a), t.operand("b", b), dy), as_matrices, value)
    return _each(wrt, output, of_factors | _of_bias(t, "c", c, dy.value * number(beta) if beta else lift(0.0), dy))


def inner_product(t: Trace, output: Output, dy: Any, x: Any, w: Any, bias: Any, wrt: Any) -> tuple[View, ...]:
    dy = incoming(t, dy, products.inner_product(Trace(), Output(), x, w, bias, None, None).shape)
    x, w = t.operand("x", x), t.operand("w", w)
    real, rank = float_precision(x.dtype, w.dtype, dy.dtype), len(x.shape)
    order = [0, *(axis for axis in w.order if axis)]  # the weights are the larger, so x and its gradient follow them

    def gradient(output: Output, own: Operand, left: View, other: Operand) -> View:
        view, right = place(output, own), t.joined(t.viewed(other, real).permute(order), 1, rank)
        body = output.body(t, RESULT, view)
        if flat := merged([each.permute(order) for each in body.views], 1, rank):
            t.add(Contraction(left, right, replace(body, views=tuple(flat)), real))
        else:
            sums = View.dense(view.shape, real, order)
            t.add(Contraction(left, right, Body((t.joined(sums.permute(order), 1, rank),), (RESULT,)), real))
            store_sum(t, output, view, load(sums), view.shape)
        return view

    makers = {
        "x": lambda output: gradient(output, x, t.viewed(dy, real), w),
        "w": lambda output: gradient(output, w, t.viewed(dy, real).mT, x),
    }
    return _each(wrt, output, makers | _of_bias(t, "bias", bias, dy.value, dy))


def grouped_matmul(
    t: Trace, output: Output, dy: Any, a: Any, b: Any, offsets: Any, bias: Any, wrt: Any
) -> tuple[View, ...]:
    dy = incoming(t, dy, products.grouped_matmul(Trace(), Output(), a, b, offsets, bias).shape)
    a, b = t.operand("a", a), t.operand("b", b)
    ends = t.integer_vector("offsets", offsets, b.shape[0], "an offset")
    real, (groups, _, columns) = float_precision(a.dtype, b.dtype, dy.dtype), b.shape
    rows = t.viewed(dy, real)

    def of_a(output: Output) -> View:
        return products.grouped_matmul(t, aimed(t, output, a), rows, t.viewed(b, real).mT, ends, None)

    def of_b(output: Output) -> View:
        view = place(output, b)
        t.add(SegmentProduct(t.viewed(a, real), rows, ends, output.body(t, RESULT, view), real))
        return view

    def of_bias(output: Output) -> View:
        ones, sums = t.constant(np.ones((), real.numpy)), View.dense((groups, 1, columns), real)
        t.add(SegmentProduct(ones.broadcast((a.shape[0], 1)), rows, ends, Body((sums,), (RESULT,)), real))
        return store_sums(t, output, [(t.operand("bias", bias), load(sums.at(1, 0)))], (groups, columns))[0]

    return _each(wrt, output, {"a": of_a, "b": of_b} | ({} if bias is None else {"bias": of_bias}))
