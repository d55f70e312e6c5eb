"""Products of 8-bit and 4-bit integers, whose sums are exact.

In the epilogue of such a `Contraction` or `Convolution`, `EXACT` is the sum before any rounding. Zero points need two
more sums over the same terms, which the epilogue names and the planner supplies:

    sum (a - za)(b - zb) = sum ab - za sum b - zb sum a + K za zb
"""

from dnnjit.core.dtypes import DType
from dnnjit.expr.node import Expr, walk
from dnnjit.expr.primitives import as_f64, narrow
from dnnjit.ir.epilogue import RESULT, Epilogue, with_result

EXACT = as_f64(RESULT)
# In f64. Terms that a window's padding meets do not count, so K, the number of TERMS, varies in a convolution.
SUM_OF_A, SUM_OF_B, TERMS = Expr("sum_of_a"), Expr("sum_of_b"), Expr("terms")


def is_byte(dtype: DType) -> bool:
    """Whether a dot-product instruction takes it."""
    return dtype.kind in ("signed", "unsigned") and dtype.bits <= 8


def magnitude(dtype: DType) -> int:
    return max(map(abs, dtype.limits))


def mentions(epilogue: Epilogue, leaf: Expr) -> bool:
    return leaf in walk(epilogue.values)


def with_sum(epilogue: Epilogue, exact: Expr, rounded: Expr | None = None) -> Epilogue:
    """With `exact`, an f64, in place of the sum. `rounded` is a cheaper way to its nearest float."""
    nearest = narrow(exact) if rounded is None else rounded
    epilogue, widened = with_result(epilogue, nearest), as_f64(nearest)
    return with_result(epilogue, exact, widened)
