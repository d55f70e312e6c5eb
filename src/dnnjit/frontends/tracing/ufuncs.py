"""NumPy's ufuncs, reductions and conversions on traced values, with NumPy's types and arithmetic.

NumPy itself says in which type a ufunc computes. dnnjit's operations then compute in that type, except that integers
wrap around here, where the public functions saturate.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dnnjit.core.dtypes import BOOL, F32, F64, S8, S32, S64, U8, DType, as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors, shown
from dnnjit.core.memory import check_list
from dnnjit.expr import functions
from dnnjit.expr.node import Expr, X
from dnnjit.expr.primitives import equal, not_equal
from dnnjit.ops.arithmetic import COMPARISONS, UNARY_ON_INTEGERS
from dnnjit.ops.elementwise import Binary, Eltwise
from dnnjit.ops.functions import binary, cast, eltwise, full, matmul, reduce, reorder
from dnnjit.ops.indexing import refuse_if
from dnnjit.ops.operands import Array, Quantized
from dnnjit.ops.tensors import Cast
from dnnjit.storage.sparse import Sparse

_Lift: TypeAlias = Callable[[object], Array]  # makes a traced value of a captured array


class _WrappingBinary(Binary):
    wraps = True


class _WrappingEltwise(Eltwise):
    wraps = True


class _WrappingCast(Cast):
    wraps = True


_BINARY = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"},
    **{"floor_divide": "floor_div", "remainder": "mod", "fmod": "fmod", "maximum": "max", "minimum": "min"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne"},
    **{"left_shift": "shl", "right_shift": "shr", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"},
    **{name: name for name in ("logical_and", "logical_or", "logical_xor")},
}
_ON_BOOLEANS = {
    **dict.fromkeys(("add", "max", "or"), "logical_or"),
    **dict.fromkeys(("mul", "min", "and"), "logical_and"),
    "xor": "logical_xor",
}
_UNARY: dict[str, str | Expr] = {
    **{name: name for name in ("exp", "log", "log2", "log10", "sqrt", "square", "reciprocal", "tanh", "sin", "cos")},
    **{name: name for name in ("floor", "ceil", "trunc", "sign")},
    **{"rint": "round", "negative": "neg", "absolute": "abs", "fabs": "abs", "positive": "linear"},
    **{"expm1": functions.expm1(X), "log1p": functions.log1p(X), "logical_not": equal(X, 0), "invert": equal(X, 0)},
    **{"isnan": not_equal(X, X), "isinf": equal(abs(X), math.inf), "isfinite": abs(X) < math.inf},
}
NAMES = frozenset([*_BINARY, *_UNARY, "matmul"])
# No array here has these types, which NumPy's promotions can give. Each substitute holds all but the greatest u64s.
_SUBSTITUTES = {"int16": S32, "uint16": S32, "uint32": S64, "uint64": S64}
_NEGATIVE_POWER = "an integer cannot be raised to a negative integer power; convert the base to a float"


def _type(x: Any) -> DType:
    return as_dtype(x.dtype)


def _as_array(given: object) -> object:
    if not isinstance(given, list | tuple | range):
        return given
    check_list(given, with_arrays=True)
    try:
        return np.array(given)
    except InvalidArguments:
        raise
    except (TypeError, ValueError):
        raise InvalidArguments("an operand is a list that is not a rectangle of numbers; use an array") from None


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | np.generic)


def _kind(x: object) -> type | np.dtype:
    """What NumPy's promotion sees. Python's int and float are weak: they take the type of the array beside them."""
    if type(x) in (int, float):
        return type(x)
    return np.asarray(x).dtype if _is_number(x) else _type(x).numpy


def elements(given: object, dtype: np.dtype) -> np.ndarray:
    """A number or a list in a type, as NumPy converts it."""
    try:
        check_list(given, with_arrays=True)
        with np.errstate(over="ignore"):
            return np.asarray(given, dtype)
    except InvalidArguments:
        raise
    except (OverflowError, TypeError, ValueError):
        raise InvalidArguments(f"the value is {shown(given)}, which {dtype} cannot hold") from None


def _number(given: Any, loop: np.dtype, compares: bool) -> float:
    """As the Python number that it becomes in a loop's type. Integers are compared exactly, whatever their size."""
    if _stored(loop).is_float:
        return float(elements(given, loop))
    whole = int(given) if compares else int(elements(given, loop))
    if S64.limits[0] <= whole <= S64.limits[1]:
        return whole
    if not compares:
        raise InvalidArguments(f"the value is {shown(given)}, which s64 cannot hold")
    return math.inf if whole > 0 else -math.inf


def _stored(dtype: object) -> DType:
    return (isinstance(dtype, np.dtype) and _SUBSTITUTES.get(dtype.name)) or as_dtype(dtype)


def astype(x: object, dtype: object, out: object = None) -> Array:
    """A real that becomes a byte keeps the low bits of its whole part."""
    if _type(x).is_float and as_dtype(dtype) in (S8, U8):
        return _WrappingCast(x, dtype, out=out)()
    return cast(x, dtype, out=out)


def _widened(operands: Sequence[object], loop: DType) -> list[Array]:
    """For a loop of floats. An operation loads most types exactly, and computes in f64 only if an array has it."""
    lacks_f64 = loop is F64 and all(_is_number(x) or _type(x) is not F64 for x in operands)

    def needs_cast(dtype: DType) -> bool:
        return lacks_f64 or dtype is S64 or not loop.holds(dtype)

    return [x if _is_number(x) or not needs_cast(_type(x)) else astype(x, loop) for x in operands]


def _real_power(x: object, exponent: Any, loop: DType, out: object) -> Array:
    if not _is_number(exponent) or not math.isfinite(exponent):
        return binary(x, exponent, "pow", out=out, out_dtype=loop)
    if exponent == 0.5 and loop in (F32, F64):  # NumPy's shortcut, which differs at -inf and -0
        return eltwise(x, "sqrt", out=out, out_dtype=loop)
    return eltwise(x, "pow", 1.0, exponent, out=out, out_dtype=loop)


def _binary(algorithm: str, a: object, b: Any, loop: DType, result: DType, out: object) -> Array:
    if loop.is_float and algorithm == "pow":
        return _real_power(a, b, loop, out)
    if loop.is_float or result is BOOL or algorithm in ("max", "min"):
        algorithm = _ON_BOOLEANS.get(algorithm, algorithm) if loop is BOOL else algorithm
        return binary(a, b, algorithm, out=out, out_dtype=result)
    if algorithm == "pow" and _is_number(b) and b < 0:
        raise InvalidArguments(f"power: {_NEGATIVE_POWER}")
    if algorithm == "pow" and not _is_number(b) and _type(b).kind == "signed":
        refuse_if(binary(b, 0, "lt", out_dtype=BOOL), _NEGATIVE_POWER)
    return _WrappingBinary(a, b, algorithm, out=out, out_dtype=result)()


def _unary(name: str, x: object, loop: DType, result: DType, out: object) -> Array:
    algorithm = _UNARY[name]
    if result is BOOL and not loop.is_float:  # whatever the formula, only whether x is 0 counts
        x = x if _type(x) is BOOL else cast(x, BOOL)
    if loop.is_float or result is BOOL:
        return eltwise(x, algorithm, out=out, out_dtype=result)
    if name == "invert":
        return _WrappingBinary(x, -1, "xor", out=out, out_dtype=result)()
    if name == "reciprocal":
        return _WrappingBinary(1, x, "trunc_div", out=out, out_dtype=result)()
    if algorithm not in UNARY_ON_INTEGERS:
        return cast(x, result, out=out)
    return _WrappingEltwise(x, algorithm, out=out, out_dtype=result)()


def _matmul(a: object, b: object, result: DType, out: object) -> Array:
    if result.is_float or result in (BOOL, S64):
        return matmul(a, b, out=out, out_dtype=result)
    return cast(matmul(a, b, out_dtype=S64), result, out=out)


def _in_16_bits(compute: Callable[[object], Array], out: object) -> Array:
    """An s32 result, wrapped around as the s16 that it stands in for."""
    return binary(binary(compute(None), 16, "shl"), 16, "shr", out=out)


def _delivered(
    compute: Callable[[object], Array], result: DType, shapes: Sequence[object], out: object, lift: _Lift
) -> Array:
    """`compute(out)`, or by way of a temporary where `out` has another type, or a shape that no operand has."""
    if out is None:
        return compute(None)
    place = lift(out)
    if _type(place) is result and (not shapes or place.shape in shapes):
        return compute(out)
    value = compute(None)
    value = value if value.shape == place.shape or not shapes else value.broadcast_to(place.shape)
    return reorder(value, out=out) if _type(place) is result else astype(value, place.dtype, out)


def apply(name: str, operands: Sequence[Any], out: object, lift: _Lift) -> Array:
    """NumPy's ufunc of that name."""
    if any(isinstance(x, Quantized | Sparse) for x in (*operands, out)):
        return _on_wrappers(name, operands, out)
    with named_errors(name):
        operands = [x if _is_number(x) else lift(x) for x in map(_as_array, operands)]
        kinds = tuple(map(_kind, operands))
        try:
            # A product has the type of a sum. NumPy's own would widen bf16, for want of a loop.
            *loops, natural = getattr(np, "add" if name == "matmul" else name).resolve_dtypes((*kinds, None))
        except TypeError:
            types = " and ".join(getattr(kind, "__name__", None) or str(kind) for kind in kinds)
            raise InvalidArguments(f"NumPy does not define it for {types}; convert with astype") from None
        if out is not None and not np.can_cast(natural, lift(out).dtype, "same_kind"):
            raise InvalidArguments(f"the result is {natural}, which out, {lift(out).dtype}, cannot take; use astype")
        compares, loop, result = _BINARY.get(name) in COMPARISONS, _stored(loops[0]), _stored(natural)
        operands = [_number(x, own, compares) if _is_number(x) else x for x, own in zip(operands, loops)]
    if all(map(_is_number, operands)):
        operands[0] = full((), operands[0], out_dtype=loop)
    operands = _widened(operands, loop) if loop.is_float else operands
    shapes = [x.shape for x in operands if not _is_number(x)]
    first, last = operands[0], operands[-1]
    if name == "matmul":
        compute, shapes = partial(_matmul, first, last, result), []
    elif name in _UNARY:
        compute = partial(_unary, name, first, loop, result)
    else:
        compute = partial(_binary, _BINARY[name], first, last, loop, result)
    return _delivered(partial(_in_16_bits, compute) if natural == np.int16 else compute, result, shapes, out, lift)


def _on_wrappers(name: str, operands: Sequence[object], out: object) -> Array:
    """NumPy has no type for a `Quantized` or a `Sparse`, so dnnjit's own rules hold."""
    if name == "matmul":
        return matmul(*operands, out=out)
    if name in _UNARY:
        return eltwise(operands[0], _UNARY[name], out=out)
    a, b = operands
    return binary(a, b, _BINARY[name], out=out, out_dtype=BOOL if _BINARY[name] in COMPARISONS and not out else None)


def reduction(algorithm: str, x: object, axis: Any, dtype: object, out: object, keepdims: bool, lift: _Lift) -> Array:
    """The elements are converted to the result's type first. Sums of integers widen to s64, and their means to f64."""
    own = _type(x)
    if algorithm in ("any", "all"):
        result = BOOL
    elif dtype is not None:
        result = _stored(dtype)
    else:
        is_kept = own.is_float or algorithm in ("max", "min")
        result = own if is_kept else F64 if algorithm == "mean" else S64
        if out is not None and (own.is_float or algorithm != "mean"):
            result = _stored(np.add.resolve_dtypes((own.numpy, lift(out).dtype, None))[-1])
    if algorithm == "mean" and not result.is_float:
        raise Unimplemented(f"mean: dtype is {result}; use a float type, and convert the result")
    x = x if result.holds(own) or algorithm in ("any", "all") else astype(x, result)
    algorithm = {"sum": "any", "mul": "all"}.get(algorithm, algorithm) if result is BOOL else algorithm

    def compute(out: object) -> Array:
        if result.is_float or result is S64 or algorithm not in ("sum", "mul"):
            return reduce(x, algorithm, axis, keepdims=keepdims, out=out, out_dtype=result)
        return cast(reduce(x, algorithm, axis, keepdims=keepdims, out_dtype=S64), result, out=out)

    return _delivered(compute, result, (), out, lift)
