"""The micro-kernels' operations. Their arrays are plain memory, in which leading dimensions place the matrices."""

from dataclasses import replace
from typing import Any, NamedTuple

from dnnjit.core.dtypes import F32, S64, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View, ceil_div
from dnnjit.expr.node import lift
from dnnjit.forms.batches import BatchReduce
from dnnjit.forms.body import RESULT, load
from dnnjit.forms.families import Nest
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Quantized, Trace, describe, fitted
from dnnjit.ops.products import product_types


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


def _place(name: str, given: Any, matrix: Matrix, may_be_block: bool = True) -> View:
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


def brgemm(
    t: Trace,
    output: Output,
    a: Any,
    b: Any,
    offsets: Any,
    c: Any,
    scales: tuple[Any, Any, Any],
    status: View,
    description: tuple[Any, ...],
) -> View:
    """The result goes to D where there is a `c`. Otherwise it goes to C, which is then `out`."""
    batch, add_c, *matrices = description
    of_a, of_b, of_c, of_d = (Matrix(*matrix) for matrix in matrices)
    left, right = _place("a", a, of_a, may_be_block=False), _place("b", b, of_b, may_be_block=False)
    if (
        not isinstance(offsets, View)
        or offsets.dtype is not S64
        or offsets.shape != (batch, 2)
        or offsets.buffer.blocked
    ):
        found = describe(offsets) + (f" and type {offsets.dtype}" if isinstance(offsets, View) else "")
        raise InvalidArguments(f"offsets is {found}; use {batch} pairs of byte offsets, as int64 of shape ({batch}, 2)")
    sums = _place("c", output.out if c is None else c, of_c)
    result = sums if c is None else _place("d", output.out, of_d)
    value = RESULT + load(sums) if add_c else RESULT
    for name, scale in zip(("a_scale", "b_scale"), scales):
        value = value if scale is None else value * fitted(t.operand(name, scale), result.shape)
    body = replace(output, out=result if scales[2] is None else Quantized(result, scales[2])).body(t, value, result)
    limits = (a.size - of_a.span) * a.dtype.size, (b.size - of_b.span) * b.dtype.size
    _, real = product_types(t.operand("a", left), t.operand("b", right))
    t.add(BatchReduce(left, right, offsets, limits, status, body, real))
    return output.out


def packed_matrix(depth: int, columns: int, width: int, dtype: DType) -> Matrix:
    """Panels of `width` columns, one below the other."""
    return Matrix(ceil_div(columns, width) * depth, width, width, dtype)


def transform(t: Trace, output: Output, b: Any, stored: tuple[Any, ...], transposed: bool, packed: Any) -> View:
    source = _place("b", b, Matrix(*stored))
    source = source.mT if transposed else source
    (depth, columns), width = source.shape, Matrix(*packed).columns
    whole, rest = divmod(columns, width)
    panels = _place("out", output.out, Matrix(*packed)).split(0, whole + bool(rest), depth)
    t.add(Nest.copy(source.slice(1, 0, whole * width).split(1, whole, width).move(1, 0), panels.slice(0, 0, whole)))
    if rest:
        last = panels.at(0, whole)
        t.add(Nest.copy(source.slice(1, whole * width, rest), last.slice(1, 0, rest)))
        t.map((depth, width - rest), [(last.slice(1, rest, width - rest), lift(0.0))], F32)
    return output.out
