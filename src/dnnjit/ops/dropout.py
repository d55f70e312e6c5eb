"""The random parts of an epilogue: dropout and stochastic rounding."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from dnnjit.core.dtypes import BOOL, E8M0, F64, S32, S64, U8
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.expr.philox import draw, uniform
from dnnjit.expr.primitives import as_f64, at_least, at_most, select, to_integer, to_real
from dnnjit.expr.rounding import stochastic
from dnnjit.forms.body import Store, load, load_integer, position
from dnnjit.ops.operands import Dropout, Trace, as_real, describe


def seed_word(t: Trace, name: str, given: Any) -> Expr:
    if isinstance(given, Integral) and -(2**63) <= int(given) < 2**64:
        given = t.constant(np.array(int(given) % 2**64, np.uint64).view(np.int64))
    if not isinstance(given, View) or given.size != 1 or given.dtype not in (S32, S64):
        raise InvalidArguments(f"{name} is {describe(given)}; use a 64-bit integer, or a 0-d array of one")
    return load_integer(given.restride((), ()))


def _probability(t: Trace, given: Any) -> Expr:
    if not isinstance(given, View):
        if not 0 <= as_real("dropout's probability", given) <= 1:
            raise InvalidArguments(f"dropout's probability is {given}; use 0 to 1")
        given = t.constant(np.array(given, np.float32))
    if given.size != 1:
        raise InvalidArguments(f"dropout's probability is {describe(given)}; use a number, or a 0-d array")
    return at_most(at_least(load(given.restride((), ())), 0), 1)


def stochastic_rounding(t: Trace, seed: Any, result: View) -> Callable[[Expr], Expr]:
    """Rounds to the result's type. The draws follow the row-major index, so no layout or thread count moves them."""
    if result.dtype in (BOOL, E8M0, S64):
        raise InvalidArguments(f"the result is {result.dtype}, which has no stochastic rounding")
    index = position(result.shape, View.dense(result.shape, U8).strides)
    chance = uniform(index, seed_word(t, "stochastic_round's seed", seed))
    return lambda value: value if result.dtype is F64 else stochastic(value, result.dtype, chance)


def dropped(t: Trace, dropout: Any, value: Expr, result: View) -> tuple[Expr, list[Store]]:
    """The value after dropout, and the store of the mask if one is wanted."""
    if not isinstance(dropout, Dropout):
        raise InvalidArguments(f"dropout is {describe(dropout)}; use dj.Dropout(probability, seed)")
    p, mask = _probability(t, dropout.probability), dropout.mask
    index = position(result.shape, View.dense(result.shape, U8).strides)
    seed, offset = (seed_word(t, f"dropout's {name}", getattr(dropout, name)) for name in ("seed", "offset"))
    random = draw(index, seed, offset)
    kept = random > to_integer(as_f64(p) * 0xFFFFFFFF, 64)
    if mask is not None and not (isinstance(mask, View) and mask.shape == result.shape and mask.dtype in (U8, BOOL)):
        raise InvalidArguments(f"dropout's mask is {describe(mask)}; use a u8 array of shape {result.shape}")
    return select(kept, value * (1 / (1 - p)), 0), [] if mask is None else [(mask, to_real(kept))]
