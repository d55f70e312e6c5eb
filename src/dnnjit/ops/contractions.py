"""What the matrix products and their gradients share."""

from collections.abc import Callable, Sequence

import numpy as np

from dnnjit.core.dtypes import F32, F64, S32, S64, DType
from dnnjit.core.errors import one_of
from dnnjit.core.settings import FPMATH_MODES
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr
from dnnjit.ir.epilogue import RESULT, Epilogue, with_result
from dnnjit.ir.families import Contraction
from dnnjit.ops.base import Names
from dnnjit.ops.gradients import broadcast_axes, destinations, place, store_sums, wanted
from dnnjit.ops.integers import epilogue_type, factor, scaled_sum, summing_type
from dnnjit.ops.operands import Operand, Scaled, Trace, float_precision, result_type
from dnnjit.ops.output import Output, order_like

ACCUMULATION_MODES = ("strict", "relaxed", "any", "f32", "f16", "s32")


def check_math_modes(fpmath: object, accumulation: object) -> None:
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


def are_integers(*arguments: object) -> bool:
    return all(isinstance(given, View) and not given.dtype.is_float for given in arguments)


def order_of_product(a: Operand, shape: Shape) -> Shape | None:
    return order_like(a, len(shape)) if len(a.shape) == len(shape) else None


def contract(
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
    dtype, compute_type = product_types(*operands)
    are_whole = are_integers(*(operand.view for operand in operands))
    view = output.view(shape, dtype, order_of_product(operands[0], shape), copied_type=S64 if are_whole else None)
    epilogue: Epilogue = output.epilogue(t, value, view).map(as_matrix)
    first, second = (factor(t, operand, axes) for operand, axes in zip(operands, summed))
    if first and second:
        a, b = matrices(first.values, second.values)
        rows = first.placed(lambda view: matrices(view, _repeated(second.values))[0].slice(-1, 0, 1))
        columns = second.placed(lambda view: matrices(_repeated(first.values), view)[1].slice(-2, 0, 1))
        epilogue, compute_type = with_result(epilogue, scaled_sum(rows, columns, a.shape[-1])), epilogue_type(epilogue)
        weights = Scaled(b)
    else:
        compute_type = summing_type(t, compute_type, *operands)
        is_matrix = not transposed or len(operands[1].shape) == 2
        weights = (
            t.scaled_matrix(operands[1], compute_type, transposed)
            if is_matrix
            else Scaled(t.viewed(operands[1], compute_type))
        )
        a, b = matrices(t.viewed(operands[0], compute_type), weights.values)
    a, b, *scales = (view.broadcast(epilogue.shape[:-2] + view.shape[-2:]) for view in (a, b, *weights.scales))
    t.add(Contraction(a, b, epilogue, compute_type, tuple(scales), run=weights.run))
    return view


def _product(t: Trace, epilogue: Epilogue, left: View, right: View, compute_type: DType) -> None:
    """left @ right, summed over the batch axes that the epilogue lacks or has once. Those join K."""
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    summed, rank = broadcast_axes(epilogue.shape[:-2], batch), len(batch)
    kept = [axis for axis in range(rank) if axis not in summed]
    left, right = (view.broadcast(batch + view.shape[-2:]) for view in (left, right))
    left = t.joined(left.permute([*kept, *summed, rank + 1, rank]), len(kept), rank + 1).mT
    right = t.joined(right.permute([*kept, *summed, rank, rank + 1]), len(kept), rank + 1)
    whole = (1,) * (rank + 2 - len(epilogue.shape)) + epilogue.shape
    t.add(
        Contraction(
            left, right, epilogue.map(lambda view: view.broadcast(whole).permute([*kept, rank, rank + 1])), compute_type
        )
    )


def each_gradient(wrt: Names, output: Output, makers: dict[str, Callable[[Output], View]]) -> tuple[View, ...]:
    return tuple(makers[name](each) for name, each in destinations(output, wanted(wrt, list(makers))).items())


def bias_gradient(t: Trace, name: str, bias: object, value: Expr, dy: Operand) -> dict[str, Callable[[Output], View]]:
    if bias is None:
        return {}
    return {name: lambda output: store_sums(t, output, [(t.operand(name, bias), value)], dy.shape)[0]}


def factor_gradients(
    t: Trace,
    operands: Sequence[Operand],
    as_matrices: Sequence[Callable[[View], View]],
    value: Expr = RESULT,
) -> dict[str, Callable[[Output], View]]:
    """For a, b and dy, where `as_matrices` gives each one's views the axes of the plain product a @ b."""
    compute_type = float_precision(*(operand.dtype for operand in operands))

    def matrix(i: int) -> View:
        return as_matrices[i](t.viewed(operands[i], compute_type))

    def gradient(i: int, output: Output) -> View:
        view = place(output, operands[i])
        left, right = (matrix(0).mT, matrix(2)) if i else (matrix(2), matrix(1).mT)
        _product(t, output.epilogue(t, value, view).map(as_matrices[i]), left, right, compute_type)
        return view

    return {"a": lambda output: gradient(0, output), "b": lambda output: gradient(1, output)}
