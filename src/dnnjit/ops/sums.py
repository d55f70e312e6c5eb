"""The weighted sum of whole arrays, and its gradients."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import reduce
from operator import add

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.node import number
from dnnjit.ir.epilogue import load
from dnnjit.ops.base import Backward, Fusing, Names, function
from dnnjit.ops.gradients import incoming, place, store_sum, store_sums, wanted
from dnnjit.ops.movement import listed_operands
from dnnjit.ops.operands import Array, Trace, precision, result_type
from dnnjit.ops.options import as_real, describe
from dnnjit.ops.output import Output

__all__ = ["sum"]

SUM_TERMS = 16  # arrays that one pass adds: more streams than the prefetchers follow


class Sum(Fusing):
    """scales[0] * arrays[0] + scales[1] * arrays[1] + ..., for arrays of one shape.

    >>> import numpy as np, dnnjit as dj
    >>> dj.sum([np.float32([1, 2]), np.float32([10, 20])], [2, 0.5])
    array([ 7., 14.], dtype=float32)
    """

    name = "sum"
    differentiable = ("arrays", "scales")
    lists = ("arrays",)

    arrays: Sequence[Array]
    scales: Sequence[float] | Array = None

    def lower(self, t: Trace, output: Output) -> View:
        first, *_ = terms = listed_operands(t, self.arrays)
        if other := next((term for term in terms if term.shape != first.shape), None):
            raise InvalidArguments(f"{other.name} is {other.shape}, but arrays[0] is {first.shape}; use equal shapes")
        if isinstance(self.scales, View) and self.scales.shape == (len(terms),):
            factors = [load(self.scales.at(0, i)) for i in range(len(terms))]
        elif isinstance(self.scales, list | tuple) and len(self.scales) == len(terms):
            factors = [number(as_real("a scale", scale)) for scale in self.scales]
        elif self.scales is not None:
            raise InvalidArguments(
                f"scales is {describe(self.scales)}; use one number for each of the {len(terms)} arrays"
            )
        values = [term.value if self.scales is None else term.value * factors[i] for i, term in enumerate(terms)]
        view = output.view(first.shape, result_type(*terms), first.order)
        while len(values) > SUM_TERMS:
            partial = View.dense(first.shape, precision(view.dtype, *(term.dtype for term in terms)), first.order)
            t.map(first.shape, [(partial, reduce(add, values[:SUM_TERMS]))])
            values[:SUM_TERMS] = [load(partial)]
        t.map(first.shape, output.stores(t, reduce(add, values), view))
        return view


class SumBackward(Backward):
    """dy * scales[i] for each array. Then, where `scales` is an array, its gradient: the sums of dy * arrays[i].

    >>> import numpy as np, dnnjit as dj
    >>> dy = np.float32([4])
    >>> dj.backward.sum(dy, [dy, dy], [2, 0.5])
    (array([8.], dtype=float32), array([2.], dtype=float32))
    """

    forward = Sum

    arrays: Sequence[Array]
    scales: Sequence[float] | Array = None
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        dy = incoming(t, self.dy, Sum(self.arrays, self.scales).infer().shape)
        terms, views = [t.operand("a term", array) for array in self.arrays], list[View]()
        for name in wanted(self.wrt, ("arrays", "scales")[: 1 + isinstance(self.scales, View)]):
            if name == "scales":
                views.append(view := place(first := Output() if views else output, t.operand("scales", self.scales)))
                sums = View.dense(view.shape, precision(view.dtype))
                for i, term in enumerate(terms):
                    store_sum(t, Output(), sums.at(0, i), dy.value * term.value, dy.shape)
                store_sum(t, first, view, load(sums), view.shape)
                continue
            values = [dy.value] * len(terms)
            if self.scales is not None:
                factors = [
                    load(self.scales.at(0, i)) if isinstance(self.scales, View) else number(self.scales[i])
                    for i in range(len(terms))
                ]
                values = [dy.value * factor for factor in factors]
            pairs = list(zip(terms, values))
            for start in range(0, len(pairs), SUM_TERMS):
                views += store_sums(t, Output() if views else output, pairs[start : start + SUM_TERMS], dy.shape)
        return tuple(views)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("arrays",) if self.wrt and "scales" not in self.wrt else ()


sum = function(Sum)
