"""Dropout as an operation of its own, and its gradient."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np

from dnnjit.core.dtypes import U8
from dnnjit.core.view import View
from dnnjit.ops.base import Backward, Fusing, Results, Run, function
from dnnjit.ops.dropout import thinned
from dnnjit.ops.gradients import incoming, store_sums
from dnnjit.ops.operands import Array, Dropout, Trace, float_or_f32
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import Output

__all__ = ["dropout"]


def _read_at_run_time(given: object) -> Any:
    """A Python integer is part of a call's signature, so each new one would be planned anew. An array is not."""
    return np.array(given, np.int64) if type(given) is int and -(2**63) <= given < 2**63 else given


class Drop(Fusing):
    """Zeroes each element with `probability`, and scales the rest by 1 / (1 - probability).

    The draws are `Dropout`'s: they depend on `seed`, `offset` and the element's row-major index alone. These
    numbers may be 0-d arrays, which are read when the kernel runs. `mask`, a u8 array, is set to 1 where an element was
    kept. `return_mask` gives `(y, mask)` with a new one.

    >>> import numpy as np, dnnjit as dj
    >>> sorted(set(dj.dropout(np.ones(100, np.float32), 0.5, seed=1).tolist()))
    [0.0, 2.0]
    """

    name = "dropout"
    differentiable = ("x",)
    written = "mask"

    x: Array
    probability: Array
    _: KW_ONLY
    seed: Array
    offset: Array = 0
    mask: Array = None
    return_mask: bool = False

    def lower(self, t: Trace, output: Output) -> Results:
        x, returns_mask = t.operand("x", self.x), as_flag("return_mask", self.return_mask)
        view, mask = output.view(x.shape, float_or_f32(x.dtype), x.order), View.dense(x.shape, U8, x.order)
        draws = Dropout(
            self.probability, self.seed, self.offset, mask if returns_mask and self.mask is None else self.mask
        )
        stores = replace(output, dropout=draws).stores(t, x.value, view)
        t.map(x.shape, [*stores, (mask, stores[1][1])] if returns_mask and self.mask is not None else stores)
        return (view, mask) if returns_mask else view

    @property
    def counters(self) -> list[Array]:
        return [self.seed, self.offset]

    def prepared(self) -> Self:
        return self.replace(seed=_read_at_run_time(self.seed), offset=_read_at_run_time(self.offset))

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        y, mask = run(self.replace(return_mask=True))
        return (y, mask) if self.return_mask else y, self.pullback(wanted, mask=mask)


class DropBackward(Backward):
    """dy / (1 - probability) where the mask is not zero, else 0.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.dropout(np.float32([1, 1]), np.uint8([0, 1]), 0.5)
    array([0., 2.], dtype=float32)
    """

    forward = Drop

    mask: Array
    probability: Array

    def lower(self, t: Trace, output: Output) -> View:
        mask = t.operand("mask", self.mask)
        dy = incoming(t, self.dy, mask.shape)
        return store_sums(t, output, [(dy, thinned(t, dy.value, mask.value, self.probability, dy.dtype))], dy.shape)[0]


dropout = function(Drop)
