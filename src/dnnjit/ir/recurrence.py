"""Products that feed one another through time."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift
from dnnjit.ir.epilogue import RESULT, Epilogue, load, merged
from dnnjit.ir.families import Contraction, Form, Nest, ReadsItsViews


def gate_result(gate: int) -> Expr:
    """In a stage's epilogue: the product for one gate."""
    return Expr("result", (), gate)


class Term(NamedTuple):
    """The sum over k of a[t, n, k] * b[g, k, j]. `a` is of the recurrence's compute type."""

    a: View
    b: View


@dataclass(frozen=True)
class Stage(ReadsItsViews):
    """gate_result(g)[t, n, j] is the sum of the terms. Then comes the epilogue, whose shape is (T, N, units)."""

    terms: tuple[Term, ...]
    epilogue: Epilogue
    starts_idle: bool = False  # whether the first step has no product: its results are 0


@dataclass(frozen=True)
class Recurrence(ReadsItsViews):
    """For each t in order, each stage in order.

    A stage may read whatever earlier ones wrote in the same row n. Rows are independent of one another.
    """

    stages: tuple[Stage, ...]
    compute_type: DType
    lengths: View | None = None  # integers that must lie from 0 to T; the stages do their own masking

    @property
    def epilogue(self) -> Epilogue:
        """Only to tell what is written and read: its views differ in shape."""
        epilogues = [stage.epilogue for stage in self.stages]
        outputs = [view for epilogue in epilogues for view in epilogue.outputs]
        return Epilogue(tuple(outputs), tuple(value for epilogue in epilogues for value in epilogue.values))

    @property
    def allowed(self) -> tuple[int, int, str]:
        """The least and the greatest length, and the message about any other."""
        return 0, self.stages[0].epilogue.shape[0], "lengths must lie between 0 and the number of steps in x"

    def unrolled(self) -> list[Form]:
        """The same as plain products and nests: a few for each step."""
        forms: list[Form] = []
        for t, stage in product(range(self.stages[0].epilogue.shape[0]), self.stages):
            (_, rows, units), gates = stage.epilogue.shape, stage.terms[0].b.shape[0]
            totals: list[Expr] = []
            for a, b in () if stage.starts_idle and not t else stage.terms:
                sums = View.dense((rows, gates, units), self.compute_type)
                b, out = merged([b.move(0, 1), sums], 1, 3) or (b, sums.move(1, 0))  # all gates at once, or a batch
                a = a.at(0, t).broadcast((*out.shape[:-1], a.shape[2]))
                forms.append(Contraction(a, b, Epilogue((out,), (RESULT,)), self.compute_type))
                parts = [load(sums.at(1, gate)) for gate in range(gates)]
                totals = [total + part for total, part in zip(totals, parts)] or parts
            results = {gate_result(gate): total for gate, total in enumerate(totals or [lift(0.0)] * gates)}
            now = replace(stage.epilogue, views=tuple(view.at(0, t) for view in stage.epilogue.views))
            forms.append(Nest(now.rewritten(results.get), self.compute_type))
        return forms
