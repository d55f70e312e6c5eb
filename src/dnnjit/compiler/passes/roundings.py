"""What a step would have read back from memory, where fusion hands it the value in a register instead."""

from dnnjit.core.dtypes import BOOL, DType
from dnnjit.expr.node import COMPARISON_OPS, Expr, walk
from dnnjit.expr.primitives import narrow, not_equal, rounded, to_real


def _is_held(value: Expr, dtype: DType) -> bool:
    """Whether the value only picks among those of a float type, so that rounding to it would change nothing."""
    waiting, seen = [value], {value}
    while waiting:
        node = waiting.pop()
        if node.op in ("select", "neg", "abs", "keep") or (node.op == "reduce" and node.payload[:3] in ("max", "min")):
            waiting += (choices := set(node.args[node.op == "select" :]) - seen)
            seen |= choices
        elif node.op in ("load", "rounded"):
            if not dtype.holds(node.payload.dtype):
                return False
        elif not (node.op == "const" and node.payload in (-1, 0, 1)) and not _is_test(node):
            return False
    return True


def _is_test(value: Expr) -> bool:
    return value.op == "to_real" and value.args[0].op in COMPARISON_OPS


def read_back(value: Expr, dtype: DType, compute_type: DType, is_conversion: bool = False) -> Expr | None:
    """What a kernel of `compute_type` would load, had it stored the value. None for the types that stay in memory."""
    if dtype is BOOL:
        return value if _is_test(value) else to_real(not_equal(value, 0))
    if not dtype.is_float or dtype.bits < 16:
        return None
    if dtype.bits < compute_type.bits:
        return value if _is_held(value, dtype) else rounded(value, dtype, is_conversion)
    is_wide = value.op != "narrow" and any(node.op == "as_f64" for node in walk([value]))
    return narrow(value) if is_wide else value
