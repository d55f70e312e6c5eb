"""Products that feed one another through time."""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.forms.body import Body


def gate_result(gate: int) -> Expr:
    """In a stage's body: the product for one gate."""
    return Expr("result", (), gate)


@dataclass(frozen=True)
class Stage:
    """gate_result(g)[t, n, j] = sum over k of a[t, n, k] * b[g, k, j], then the body, whose shape is (T, N, units)."""

    a: View
    b: View
    body: Body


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

    @property
    def operands(self) -> tuple[View, ...]:
        read = [view for stage in self.stages for view in (stage.a, stage.b, *stage.body.inputs)]
        return *read, *([self.lengths] if self.lengths else [])
