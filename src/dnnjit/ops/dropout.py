"""Dropout, as a part of an epilogue."""

from numbers import Integral
from typing import Any

import numpy as np

from dnnjit.core.dtypes import BOOL, S32, S64, U8
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.expr.philox import draw
from dnnjit.expr.primitives import as_f64, at_least, at_most, select, to_integer, to_real
from dnnjit.forms.body import Store, load, load_integer, position
from dnnjit.ops.operands import Dropout, Trace, as_real, describe


def _integer(t: Trace, name: str, given: Any) -> Expr:
    if isinstance(given, Integral) and -(2**63) <= int(given) < 2**64:
        given = t.constant(np.array(int(given) % 2**64, np.uint64).view(np.int64))
    if not isinstance(given, View) or given.size != 1 or given.dtype not in (S32, S64):
        raise InvalidArguments(f"dropout's {name} is {describe(given)}; use a 64-bit integer, or a 0-d array of one")
    return load_integer(given.restride((), ()))


def _probability(t: Trace, given: Any) -> Expr:
    if not isinstance(given, View):
        if not 0 <= as_real("dropout's probability", given) <= 1:
            raise InvalidArguments(f"dropout's probability is {given}; use 0 to 1")
        given = t.constant(np.array(given, np.float32))
    if given.size != 1:
        raise InvalidArguments(f"dropout's probability is {describe(given)}; use a number, or a 0-d array")
    return at_most(at_least(load(given.restride((), ())), 0), 1)


def dropped(t: Trace, dropout: Any, value: Expr, result: View) -> tuple[Expr, list[Store]]:
    """The value after dropout, and the store of the mask if one is wanted."""
    if not isinstance(dropout, Dropout):
        raise InvalidArguments(f"dropout is {describe(dropout)}; use dj.Dropout(probability, seed)")
    p, mask = _probability(t, dropout.probability), dropout.mask
    index = position(result.shape, View.dense(result.shape, U8).strides)
    random = draw(index, _integer(t, "seed", dropout.seed), _integer(t, "offset", dropout.offset))
    kept = random > to_integer(as_f64(p) * 0xFFFFFFFF, 64)
    if mask is not None and not (isinstance(mask, View) and mask.shape == result.shape and mask.dtype in (U8, BOOL)):
        raise InvalidArguments(f"dropout's mask is {describe(mask)}; use a u8 array of shape {result.shape}")
    return select(kept, value * (1 / (1 - p)), 0), [] if mask is None else [(mask, to_real(kept))]
