"""The random parts of an epilogue: dropout and stochastic rounding."""

import sys
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from dnnjit.core.dtypes import BOOL, E8M0, F32, F64, S32, S64, U8, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View, ceil_div
from dnnjit.expr.node import Expr
from dnnjit.expr.philox import block, draw, uniform
from dnnjit.expr.primitives import as_f64, at_least, at_most, not_equal, select, to_integer, to_real
from dnnjit.expr.rounding import stochastic
from dnnjit.ir.epilogue import Store, load, load_integer, position
from dnnjit.ops.operands import Dropout, Trace, float_precision
from dnnjit.ops.options import as_real, describe


def seed_word(t: Trace, name: str, given: object) -> Expr:
    if isinstance(given, Integral) and -(2**63) <= int(given) < 2**64:
        given = t.constant(np.array(int(given) % 2**64, np.uint64).view(np.int64))
    if not isinstance(given, View) or given.size != 1 or given.dtype not in (S32, S64):
        raise InvalidArguments(f"{name} is {describe(given)}; use a 64-bit integer, or a 0-d array of one")
    return load_integer(given.restride((), ()))


def _row_major_index(result: View) -> Expr:
    return position(result.shape, View.dense(result.shape, U8).strides)


def _probability(t: Trace, given: object, compute_type: DType = F32) -> Expr:
    if not isinstance(given, View):
        if not 0 <= as_real("dropout's probability", given) <= 1:
            raise InvalidArguments(f"dropout's probability is {given}; use 0 to 1")
        given = t.constant(np.array(given, compute_type.numpy))
    if given.size != 1:
        raise InvalidArguments(f"dropout's probability is {describe(given)}; use a number, or a 0-d array")
    return at_most(at_least(load(given.restride((), ())), 0), 1)


def stochastic_rounding(t: Trace, seed: object, result: View) -> Callable[[Expr], Expr]:
    """Rounds to the result's type. The draws follow the row-major index, so no layout or thread count moves them."""
    if result.dtype in (BOOL, E8M0, S64):
        raise InvalidArguments(f"the result is {result.dtype}, which has no stochastic rounding")
    index = _row_major_index(result)
    chance = uniform(index, seed_word(t, "stochastic_round's seed", seed))
    return lambda value: value if result.dtype is F64 else stochastic(value, result.dtype, chance)


def _checked(t: Trace, dropout: object, result: View) -> tuple[Expr, Expr, Expr | None]:
    """The word that a draw must exceed for its element to be kept, the seed and the offset."""
    if not isinstance(dropout, Dropout):
        raise InvalidArguments(f"dropout is {describe(dropout)}; use dj.Dropout(probability, seed)")
    bar, mask = to_integer(as_f64(_probability(t, dropout.probability)) * 0xFFFFFFFF, 64), dropout.mask
    if mask is not None and not (isinstance(mask, View) and mask.shape == result.shape and mask.dtype in (U8, BOOL)):
        raise InvalidArguments(f"dropout's mask is {describe(mask)}; use a u8 array of shape {result.shape}")
    offset = None if dropout.offset is None else seed_word(t, "dropout's offset", dropout.offset)
    return bar, seed_word(t, "dropout's seed", dropout.seed), offset


def thinned(t: Trace, value: Expr, mask: Expr, probability: object, dtype: DType | None) -> Expr:
    """value / (1 - probability) where the mask is not zero, else 0. It is its own gradient."""
    compute_type = float_precision(dtype)
    gain = 1 / (1 - _probability(t, probability, compute_type))
    t.map((), [(factor := View.dense((), compute_type), gain)], compute_type)  # divided once, not for each vector
    return select(not_equal(mask, 0), value * load(factor), 0)


def dropped(t: Trace, dropout: Any, value: Expr, result: View) -> tuple[Expr, list[Store]]:
    """The value after dropout, and the store of the mask if one is wanted. It draws in place, and needs no memory."""
    bar, seed, offset = _checked(t, dropout, result)
    kept = draw(_row_major_index(result), seed, offset) > bar
    value = select(kept, value * (1 / (1 - _probability(t, dropout.probability))), 0)
    return value, [] if dropout.mask is None else [(dropout.mask, to_real(kept))]


def masked(t: Trace, dropout: Any, value: Expr, result: View) -> tuple[Expr, list[Store]]:
    """As `dropped`, for a quarter of the arithmetic: a first pass makes four bytes of mask from each block."""
    bar, seed, offset = _checked(t, dropout, result)
    t.map((), [(threshold := View.dense((), S64), bar)], F64)
    packed = View.dense((ceil_div(result.size, 4),), S32)
    words = block(position(packed.shape, (4,)), seed, offset)
    words = words if sys.byteorder == "little" else words[::-1]
    flags = [(load_integer(threshold) - word >> 63) & 1 << 8 * i for i, word in enumerate(words)]
    t.map(packed.shape, [(packed, flags[0] | flags[1] | flags[2] | flags[3])], F32)
    kept = load(replace(View.dense(result.shape, U8), buffer=packed.buffer))
    value = thinned(t, value, kept, dropout.probability, result.dtype)
    return value, [] if dropout.mask is None else [(dropout.mask, kept)]
