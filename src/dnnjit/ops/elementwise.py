"""Operations that compute each element from the same element of their operands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dnnjit.core.dtypes import BOOL, F64, S64, U8, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.primitives import to_real
from dnnjit.ops.arithmetic import (
    COMPARISONS,
    ON_INTEGERS,
    ON_REALS,
    UNARY_ON_INTEGERS,
    exactly,
    is_whole,
    saturated,
    unwrapped,
)
from dnnjit.ops.epilogue import BINARY, Output, choose, order_like, unary
from dnnjit.ops.epilogue import prelu as leaky
from dnnjit.ops.operands import Dropout, Operand, Trace, broadcast_shape, float_or_f32, result_type
from dnnjit.ops.options import as_flag


def _result(output: Output, operands: Sequence[Operand], dtype: DType) -> View:
    shape = broadcast_shape(*((operand.name, operand.shape) for operand in operands))
    first = next((operand for operand in operands if operand.shape), operands[0])
    return output.view(shape, dtype, order_like(first, len(shape)), copied_type=S64)


def _store_integer(t: Trace, output: Output, value: Expr, view: View, wraps: bool = False) -> View:
    """With `wraps`, the bits that an integer type has no room for are lost. Without it, the value saturates."""
    if output.is_plain:
        t.map(view.shape, [(view, value if wraps and not view.dtype.is_float else saturated(value, view.dtype))])
    else:
        t.map(view.shape, output.stores(t, to_real(value), view), F64)
    return view


def _is_long(*views: Any) -> bool:
    """Whether any has a type that f64, in which other integers are computed, does not hold."""
    return any(isinstance(view, View) and view.dtype is S64 for view in views)


def eltwise(t: Trace, output: Output, x: Any, algorithm: Any, alpha: Any, beta: Any, wraps: bool = False) -> View:
    is_exact = (wraps or _is_long(x)) and isinstance(algorithm, str) and algorithm in UNARY_ON_INTEGERS
    x = t.operand("x", x, any_type=is_exact)
    value = unary(algorithm, x.value, alpha, beta)
    view = output.view(x.shape, result_type(x), x.order, copied_type=S64 if is_exact else None)
    if is_exact:
        return _store_integer(t, output, UNARY_ON_INTEGERS[algorithm](exactly(t, "x", x.view)), view, wraps)
    t.map(x.shape, output.stores(t, value, view))
    return view


def binary(t: Trace, output: Output, a: Any, b: Any, algorithm: Any, wraps: bool = False) -> View:
    operands = [t.operand("a", a, any_type=_is_long(a)), t.operand("b", b, any_type=_is_long(b))]
    algorithm, are_whole = one_of("algorithm", algorithm, {**ON_REALS, **ON_INTEGERS}), is_whole(a) and is_whole(b)
    if algorithm not in ON_REALS and not are_whole:
        raise InvalidArguments(f"{algorithm} works on the bits of integers and booleans; cast a and b to such a type")
    view = _result(output, operands, BOOL if algorithm.startswith("logical") else result_type(*operands))
    if are_whole and algorithm in COMPARISONS and _is_long(a, b):
        value = BINARY[algorithm](exactly(t, "a", a), exactly(t, "b", b))
    elif are_whole and algorithm in ON_INTEGERS and (algorithm not in BINARY or wraps or _is_long(a, b, view)):
        value = ON_INTEGERS[algorithm](exactly(t, "a", a), exactly(t, "b", b))
        if algorithm == "pow" and not wraps and not _is_long(a, b, view):
            rough = ON_REALS[algorithm](operands[0].value, operands[1].value)
            value = unwrapped(value, choose(to_real(operands[1].value < 0), lift(0.0), rough))
            t.map(view.shape, output.stores(t, value, view), F64)
            return view
        return _store_integer(t, output, value, view, wraps or algorithm == "shl")
    else:
        value = ON_REALS[algorithm](operands[0].value, operands[1].value)
    t.map(view.shape, output.stores(t, value, view), F64 if algorithm.endswith(("mod", "_div")) else None)
    return view


def select(t: Trace, output: Output, condition: Any, a: Any, b: Any) -> View:
    named = (("condition", condition), ("a", a), ("b", b))
    operands = [t.operand(name, given, any_type=_is_long(given)) for name, given in named]
    view = _result(output, operands, result_type(*operands[1:]))
    if is_whole(a) and is_whole(b) and _is_long(a, b, view):
        return _store_integer(t, output, choose(operands[0].value, exactly(t, "a", a), exactly(t, "b", b)), view)
    t.map(view.shape, output.stores(t, choose(*(operand.value for operand in operands)), view))
    return view


def prelu(t: Trace, output: Output, x: Any, w: Any) -> View:
    x, w = t.operand("x", x), t.operand("w", w)
    view = _result(output, [x, w], result_type(x))
    t.map(view.shape, output.stores(t, leaky(x.value, w.value), view))
    return view


def dropout(t: Trace, output: Output, x: Any, draws: Any, return_mask: Any) -> View | tuple[View, View]:
    """`draws` is the probability, the seed and the offset. A mask that the caller gave comes in `output`."""
    x = t.operand("x", x)
    view = output.view(x.shape, float_or_f32(x.dtype), x.order)
    asked = output.dropout and output.dropout.mask
    output = replace(output, dropout=Dropout(draws[0], draws[1], draws[2], asked))
    if not as_flag("return_mask", return_mask):
        t.map(x.shape, output.stores(t, x.value, view))
        return view
    mask = View.dense(x.shape, U8, x.order)
    output = replace(output, dropout=replace(output.dropout, mask=mask if asked is None else asked))
    stores = output.stores(t, x.value, view)
    t.map(x.shape, stores if asked is None else [*stores, (mask, stores[1][1])])
    return view, mask
