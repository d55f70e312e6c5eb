"""Products that feed one another through time."""

from dataclasses import dataclass, replace
from itertools import product

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift, rewrite
from dnnjit.forms.body import RESULT, Body, load, merged
from dnnjit.forms.families import Contraction, Form, Nest


def gate_result(gate: int) -> Expr:
    """In a stage's body: the product for one gate."""
    return Expr("result", (), gate)


@dataclass(frozen=True)
class Stage:
    """gate_result(g)[t, n, j] = sum over k of a[t, n, k] * b[g, k, j], then the body, whose shape is (T, N, units)."""

    a: View
    b: View
    body: Body
    starts_idle: bool = False  # whether the first step has no product: its results are 0, and `a` is not read


@dataclass(frozen=True)
class Recurrence:
    """For each t in order, each stage in order.

    A stage may read whatever earlier ones wrote in the same row n. Rows are independent of one another.
    """

    stages: tuple[Stage, ...]
    real: DType
    lengths: View | None = None  # integers that must lie from 0 to T; the stages do their own masking

    @property
    def body(self) -> Body:
        """Only to tell what is written and read: its views differ in shape."""
        bodies = [stage.body for stage in self.stages]
        outputs = [view for body in bodies for view in body.outputs]
        return Body(tuple(outputs), tuple(value for body in bodies for value in body.values))

    def unrolled(self) -> list[Form]:
        """The same as plain products and nests: a few for each step."""
        forms: list[Form] = []
        for t, stage in product(range(self.stages[0].a.shape[0]), self.stages):
            (gates, _, units), a = stage.b.shape, stage.a.at(0, t)
            sums, is_idle = View.dense((a.shape[0], gates, units), self.real), stage.starts_idle and not t
            if not is_idle and (matrices := merged([stage.b.move(0, 1), sums], 1, 3)):
                forms.append(Contraction(a, matrices[0], Body((matrices[1],), (RESULT,)), self.real))
            elif not is_idle:
                batches = a.broadcast((gates, *a.shape))
                forms.append(Contraction(batches, stage.b, Body((sums.move(1, 0),), (RESULT,)), self.real))
            results = {gate_result(gate): lift(0.0) if is_idle else load(sums.at(1, gate)) for gate in range(gates)}
            views, values = zip(*replace(stage.body, views=tuple(view.at(0, t) for view in stage.body.views)).stores())
            forms.append(Nest(Body.of(views[0].shape, list(zip(views, rewrite(values, results.get)))), self.real))
        return forms

    @property
    def operands(self) -> tuple[View, ...]:
        read = [view for stage in self.stages for view in (stage.a, stage.b, *stage.body.inputs)]
        return *read, *([self.lengths] if self.lengths else [])
