"""Quantized integer operands of a product, with their scales and zero points taken out of the sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dnnjit.core.dtypes import F32, F64, DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, rewrite, walk
from dnnjit.expr.primitives import as_f64, narrow
from dnnjit.ir.epilogue import RESULT, Epilogue, load, reduced
from dnnjit.ir.integers import EXACT, SUM_OF_A, SUM_OF_B, TERMS, is_byte
from dnnjit.ops.operands import Operand, Trace, precision


@dataclass(frozen=True)
class Factor:
    """(values - zero_point) * scale, where neither parameter varies along the sum."""

    values: View
    scale: Expr | None = None
    zero_point: Expr | None = None
    sums: Expr | None = None  # of the values along the sum, where the caller has computed them

    def placed(self, place: Callable[[View], View]) -> "Factor":
        """`place` takes a parameter, broadcast to the values' shape, to the result's axes."""

        def moved(value: Expr | None) -> Expr | None:
            def leaf(node: Expr) -> Expr | None:
                return load(place(node.payload.broadcast(self.values.shape))) if node.op == "load" else None

            return None if value is None else rewrite([value], leaf)[0]

        return Factor(self.values, moved(self.scale), moved(self.zero_point), moved(self.sums))


def factor(t: Trace, operand: Operand, summed: Sequence[int]) -> Factor | None:
    """None unless it holds integers of up to 8 bits, and its parameters are the same along the `summed` axes."""
    if (given := operand.quantized) is None:
        return Factor(operand.view) if operand.view and is_byte(operand.view.dtype) else None
    values = t.array(operand.name, given.values)
    if not is_byte(values.dtype):
        return None
    scale, zero_point = t.quantization(operand.name, given, values.shape)
    if zero_point is not None and zero_point.op == "number" and zero_point.payload == 0:
        zero_point = None
    parameters = [
        node.payload for node in walk([scale] if zero_point is None else [scale, zero_point]) if node.op == "load"
    ]
    if any(view.broadcast(values.shape).strides[axis] for view in parameters for axis in summed):
        return None
    has_sums = (
        given.reductions is not None and values.size and [axis % values.rank for axis in summed] == [values.rank - 1]
    )
    return Factor(
        values, scale, zero_point, _whole_rows(t, t.array(operand.name, given.reductions)) if has_sums else None
    )


def _whole_rows(t: Trace, runs: View) -> Expr:
    """Each row's sum, from those of its runs."""
    if runs.shape[-1] == 1:
        return load(runs)
    t.map(
        runs.shape,
        [(rows := View.dense((*runs.shape[:-1], 1), F64), reduced("sum", load(runs)))],
        F64,
        (runs.rank - 1,),
    )
    return load(rows)


def epilogue_type(epilogue: Epilogue) -> DType:
    """What follows an exact sum needs f64 only where the result has more bits than f32."""
    return precision(*(view.dtype for view in epilogue.outputs))


def summing_type(t: Trace, compute_type: DType, *operands: Operand) -> DType:
    """For operands that `factor` does not take. Bytes with scales along the sum are reals, like any others."""
    stored = [
        operand.view or t.array(operand.name, operand.quantized and operand.quantized.values) for operand in operands
    ]
    return F32 if all(is_byte(view.dtype) for view in stored) else compute_type


def centred_sum(total: Expr, of_a: Expr | None, of_b: Expr | None, sums: tuple[Expr, Expr], terms: int | Expr) -> Expr:
    """sum of (a - za)(b - zb) = sum of a b - za * sum of b - zb * (sum of a - za * terms). None is no zero point."""
    sum_of_a, sum_of_b = sums
    if of_a is not None:
        total -= of_a * sum_of_b
    if of_b is not None:
        total -= of_b * (sum_of_a if of_a is None else sum_of_a - of_a * terms)
    return total


def scaled_sum(a: Factor, b: Factor, k_size: int | Expr = TERMS) -> Expr:
    """The product of two placed factors, from the sum of `k_size` products of their values."""
    of_a, of_b = (None if side.zero_point is None else as_f64(side.zero_point) for side in (a, b))
    exact = centred_sum(EXACT, of_a, of_b, (SUM_OF_A if a.sums is None else as_f64(a.sums), SUM_OF_B), k_size)
    value = RESULT if exact is EXACT else narrow(exact)
    for scale in (a.scale, b.scale):
        value = value if scale is None else value * scale
    return value
