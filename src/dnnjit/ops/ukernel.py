"""The micro-kernels' operations. Their arrays are plain memory, in which leading dimensions place the matrices."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from dnnjit.core.dtypes import F32, F64, S64, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View, pieces
from dnnjit.expr.node import Expr, lift, number
from dnnjit.ir.batches import BatchReduce
from dnnjit.ir.epilogue import RESULT, Epilogue, load
from dnnjit.ir.families import Nest
from dnnjit.ops.base import Op
from dnnjit.ops.contractions import product_types
from dnnjit.ops.integers import centred_sum
from dnnjit.ops.operands import Array, PostOps, Quantized, Trace, fitted
from dnnjit.ops.options import describe
from dnnjit.ops.output import Output

Fields = tuple[int, int, int, DType]  # of a `Matrix`, in a plain tuple that the native entry point can read
Description = tuple[int, tuple[float, float], Fields, Fields, Fields, Fields]  # batch, alpha and beta, A, B, C, D


class Matrix(NamedTuple):
    """Row-major, with its rows `leading` elements apart."""

    rows: int
    columns: int
    leading: int
    dtype: DType

    @property
    def span(self) -> int:
        """Elements from its first to its last."""
        return (self.rows - 1) * self.leading + self.columns


def _is_contiguous(view: View) -> bool:
    flat = view.merge(0, view.rank)
    return flat is not None and (flat.size <= 1 or flat.strides == (view.dtype.size,))


def _place(name: str, given: object, matrix: Matrix, may_be_block: bool = True) -> View:
    """The matrix that starts at the array's first element. A block is an array that is exactly that matrix."""
    if not isinstance(given, View):
        raise InvalidArguments(f"{name} is {describe(given)}; use an array")
    if given.buffer.constant or given.buffer.blocked:
        raise InvalidArguments(f"{name} is packed or blocked; use a plain array")
    if given.dtype is not matrix.dtype:
        raise InvalidArguments(f"{name} has type {given.dtype}, but the kernel was made for {matrix.dtype}")
    view = given.restride(matrix[:2], (matrix.leading * matrix.dtype.size, matrix.dtype.size))
    if may_be_block and given.shape == view.shape and given.broadcast(view.shape) == view.broadcast(view.shape):
        return view
    wanted = f"{matrix.rows} x {matrix.columns} with a leading dimension of {matrix.leading}"
    if not _is_contiguous(given):
        block = f", or a block of {wanted}" if may_be_block else ", and let the offsets choose its blocks"
        raise InvalidArguments(f"{name} has byte strides {given.strides}; use a C-contiguous array{block}")
    if given.size < matrix.span:
        raise InvalidArguments(f"{name} has {given.size} elements, but {wanted} needs {matrix.span}")
    return view


def _sums_along_k(t: Trace, form: BatchReduce, side: int) -> Expr:
    """The sums of A's rows (side 0) or of B's columns (1) over the batch: a product with ones, which stay in place."""
    (m, k_size), n = form.a.shape, form.b.shape[1]
    offsets = View.dense(form.offsets.shape, S64)
    t.add(Nest.copy(form.offsets.at(1, side), offsets.at(1, side)))
    t.map(offsets.shape[:1], [(offsets.at(1, 1 - side), lift(0.0))], F64)
    sums, other = View.dense((1, n) if side else (m, 1), form.compute_type), (form.b, form.a)[side]
    ones = t.constant(np.ones(k_size, other.dtype.numpy)).restride((k_size,), (other.dtype.size,))
    a, b = (ones.insert(0), form.b) if side else (form.a, ones.split(0, k_size, 1))
    epilogue = Epilogue.of(sums.shape, [(sums, RESULT)])
    t.add(replace(form, a=a, b=b, offsets=offsets, epilogue=epilogue, pack32=form.pack32 and side == 1))
    return load(sums)


def _without_zero_points(t: Trace, form: BatchReduce, of_a: object, of_b: object) -> Expr:
    """Each zero point takes the other operand's sums, which are a product of their own."""
    (m, n), terms = form.epilogue.shape, form.a.shape[1] * form.offsets.shape[0]
    sum_of_a = sum_of_b = lift(0.0)
    if of_a is not None:
        of_a, sum_of_b = fitted(t.operand("a_zero_point", of_a), (m, 1)), _sums_along_k(t, form, 1)
    if of_b is not None:
        of_b, sum_of_a = fitted(t.operand("b_zero_point", of_b), (1, n)), _sums_along_k(t, form, 0)
    return centred_sum(RESULT, of_a, of_b, (sum_of_a, sum_of_b), number(terms))


class BatchReduceGemm(Op):
    """The result goes to D where there is a `c`. Otherwise it goes to C, which is then `out`."""

    name = "brgemm"

    a: Array
    b: Array
    offsets: Array
    c: Array
    scales: tuple[Array, ...]  # the scales of A, B and D, and then their zero points
    description: Description
    post_ops: PostOps

    def lower(self, t: Trace, output: Output) -> View:
        batch, (alpha, beta), *matrices = self.description
        of_a, of_b, of_c, of_d = (Matrix(*matrix) for matrix in matrices)
        left, right = _place("a", self.a, of_a, may_be_block=False), _place("b", self.b, of_b, may_be_block=False)
        if (
            not isinstance(self.offsets, View)
            or self.offsets.dtype is not S64
            or self.offsets.shape != (batch, 2)
            or self.offsets.buffer.blocked
        ):
            found = describe(self.offsets) + (
                f" and type {self.offsets.dtype}" if isinstance(self.offsets, View) else ""
            )
            raise InvalidArguments(
                f"offsets is {found}; use {batch} pairs of byte offsets, as int64 of shape ({batch}, 2)"
            )
        sums = _place("c", output.out if self.c is None else self.c, of_c)
        result = sums if self.c is None else _place("d", output.out, of_d)
        limits = (self.a.size - of_a.span) * self.a.dtype.size, (self.b.size - of_b.span) * self.b.dtype.size
        _, compute_type = product_types(t.operand("a", left), t.operand("b", right))
        if (shared := of_b.columns // of_c.columns) > 1:  # a row of pack32 holds so many of B's
            right = right.restride((of_a.columns, of_c.columns), (right.strides[0] // shared, 4))
        form = BatchReduce(
            left, right, self.offsets, limits, Epilogue.of(result.shape, [(result, RESULT)]), compute_type, shared > 1
        )
        value = _without_zero_points(t, form, *self.scales[3:5])
        value = value if alpha == 1 else value * number(alpha)
        if beta:
            value += load(sums) if beta == 1 else load(sums) * number(beta)
        for name, scale in zip(("a_scale", "b_scale"), self.scales):
            value = value if scale is None else value * fitted(t.operand(name, scale), result.shape)
        scale, zero_point = self.scales[2], self.scales[5]
        out = result if scale is zero_point is None else Quantized(result, 1 if scale is None else scale, zero_point)
        t.add(replace(form, epilogue=replace(output, out=out).epilogue(t, value, result)))
        return output.out


class PackPanels(Op):
    name = "transform"

    b: Array
    stored: Fields
    transposed: bool
    packed: Shape  # the panels, the groups of rows in each, their columns, and the rows in a group
    dtype: DType

    def lower(self, t: Trace, output: Output) -> View:
        source = _place("b", self.b, Matrix(*self.stored))
        source = source.mT if self.transposed else source
        (k_size, columns), (count, groups, width, shared) = source.shape, self.packed
        panels = _place("out", output.out, Matrix(count * groups, width * shared, width * shared, self.dtype))
        panels = panels.split(1, width, shared).split(0, count, groups)
        for padding in (
            panels.at(0, count - 1).slice(1, columns - (count - 1) * width, -columns % width),
            panels.at(1, groups - 1).slice(2, k_size - (groups - 1) * shared, -k_size % shared),
        ):
            t.map(padding.shape, [(padding, lift(0.0))], F32)
        for (panel, several, wide), (group, many, deep) in product(pieces(columns, width), pieces(k_size, shared)):
            box = source.slice(1, panel * width, several * wide).slice(0, group * shared, many * deep)
            box = box.split(1, several, wide).split(0, many, deep).permute([2, 0, 3, 1])
            t.add(
                Nest.copy(
                    box, panels.slice(0, panel, several).slice(1, group, many).slice(2, 0, wide).slice(3, 0, deep)
                )
            )
        return output.out
