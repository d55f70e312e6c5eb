"""Matrix products of integers whose sums f64 does not hold."""

from collections.abc import Callable

from dnnjit.core.dtypes import F64, S64
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.primitives import to_real
from dnnjit.ir.epilogue import load, load_integer, reduced, rewrite_stores
from dnnjit.ops.arithmetic import exactly, is_whole, unwrapped
from dnnjit.ops.operands import Trace
from dnnjit.ops.output import Output


def long_product(
    t: Trace, output: Output, a: View, b: View, bias: object, view: View, as_matrix: Callable[[View], View]
) -> None:
    """A reduction of 64-bit integers, over the axes (..., M, K, N).

    It wraps around in s64. For a narrower result, the same sum in f64 tells where that happened, so that it saturates.
    """
    whole, real = Expr("whole"), Expr("real")  # the two sums
    if output.is_plain and (bias is None or is_whole(bias)):
        exact, rough = whole, real
        if bias is not None:
            exact, rough = whole + exactly(t, "bias", bias), real + to_real(exactly(t, "bias", bias))
        value = exact if view.dtype is S64 else unwrapped(exact, rough)
    else:
        value = unwrapped(whole, real)
        value = value if bias is None else value + t.operand("bias", bias, is_whole(bias)).value
    epilogue = output.epilogue(t, value, view).map(lambda operand: as_matrix(operand).insert(-2))
    a, b = a.insert(-1), b.insert(-3)
    sums = {
        whole: reduced("integer_sum", load_integer(a) * load_integer(b)),
        real: reduced("sum", load(a) * load(b)),
    }
    if not (k_size := b.shape[-2]):
        sums = {whole: exactly(t, "0", 0), real: lift(0.0)}
    shape = (*epilogue.shape[:-2], max(k_size, 1), epilogue.shape[-1])
    t.map(shape, rewrite_stores(epilogue.stores(), sums.get), F64, (len(shape) - 2,))
