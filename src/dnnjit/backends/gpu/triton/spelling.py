"""How Triton spells `Expr`'s primitives. No entry is an approximate instruction, and none is contracted."""

import numpy as np

from dnnjit.backends.gpu.kinds import SAME_WIDTH
from dnnjit.core.dtypes import BF16, BOOL, E4M3, E5M2, F16, F32, F64, S8, S32, S64, U8, U16, DType
from dnnjit.expr.node import Expr, X
from dnnjit.expr.precision import Precision
from dnnjit.expr.primitives import select

TYPES = {
    **{dtype: f"tl.{dtype.numpy_name}" for dtype in (F64, F32, BF16, F16, S64, S32, S8, U8, U16)},
    BOOL: "tl.int1",
    E4M3: "tl.float8e4nv",
    E5M2: "tl.float8e5",
}


COMPARISONS = {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"}
_OPERATORS = {
    **COMPARISONS,
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "quotient": "{} // {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "neg": "{} * -1",  # Triton's own minus subtracts from zero, which loses the sign of a zero
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "sqrt": "tl.sqrt({})",
    "fma": "tl.fma({}, {}, {})",
    "select": "tl.where({}, {}, {})",
}
_IN_F32 = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_INTERPRETED_FMA = "({}.to(tl.float64) * {}.to(tl.float64) + {}.to(tl.float64)).to(tl.float32)"  # its own rounds twice

# How each reduction joins a term to a partial result, and then the partial results of a row.
REDUCERS = {
    "sum": ("{0} + {1}", "tl.sum({}, 1, keep_dims=True)"),
    "product": ("{0} * {1}", "tl.reduce({}, 1, times, keep_dims=True)"),
    "max": ("tl.where(({0} < {1}) | ({1} != {1}), {1}, {0})", "tl.max({}, 1, keep_dims=True)"),
    "min": ("tl.where(({1} < {0}) | ({1} != {1}), {1}, {0})", "tl.min({}, 1, keep_dims=True)"),
    "max_skipping_nan": ("tl.where({0} < {1}, {1}, {0})", "tl.max({}, 1, keep_dims=True)"),
}

PRELUDE = """\
import triton
import triton.language as tl


@triton.jit
def times(a, b):
    return a * b


@triton.jit
"""


def template(op: str, kind: DType, is_interpreted: bool) -> str:
    """For operands of a kind."""
    if kind is F32 and op == "fma" and is_interpreted:
        return _INTERPRETED_FMA
    return _IN_F32[op] if kind is F32 and op in _IN_F32 else _OPERATORS[op]


def literal(value: float, kind: DType) -> str:
    """An integer wraps to the kind's width. Infinities, NaN and -0 are given by their bits."""
    if not kind.is_float:
        low = kind.limits[0]
        return f"tl.full((), {(int(value) - low) % (1 << kind.bits) + low}, {TYPES[kind]})"
    with np.errstate(over="ignore"):
        number = np.array(value, kind.numpy)
    if np.isfinite(number) and (number or not np.signbit(number)):
        return f"tl.full((), {float(number)!r}, {TYPES[kind]})"
    return f"{literal(int(number.view(SAME_WIDTH[kind].numpy)), SAME_WIDTH[kind])}.to({TYPES[kind]}, bitcast=True)"


def nearest_even(kind: DType) -> Expr:
    """`rint` of X, which Triton has only in each vendor's library."""
    whole = 2.0**kind.mantissa  # from here on, every float is whole
    return select(abs(X) < whole, Precision(kind.bits, True).with_sign(abs(X) + whole - whole, X), X)
