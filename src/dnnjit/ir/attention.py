"""Attention, whose matrix of scores is never held whole."""

from dataclasses import dataclass

from dnnjit.core.dtypes import F32, DType
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr
from dnnjit.ir.epilogue import NOWHERE, RESULT, Epilogue
from dnnjit.ir.families import ReadsItsViews

LOG_SUM = Expr("log_sum")  # as the value of an epilogue's last output: the logarithm of the softmax's denominator
RUN_UNIT = 16  # no vector of floats is longer, so none spans two runs of columns


def expression(shape: Shape, value: Expr) -> Epilogue:
    """An epilogue that is only evaluated: its output lies nowhere."""
    return Epilogue.of(shape, [(View(NOWHERE, F32, (), ()), value)])


def changes(epilogue: Epilogue) -> bool:
    """Whether an expression of RESULT is anything but RESULT."""
    return epilogue.values != (RESULT,)


@dataclass(frozen=True)
class Scores(ReadsItsViews):
    """The weights that each query gives the keys: dropout(softmax(modify(q @ k.T))), over the keys that it sees.

    The outer axes end with the heads of k and v, and each of those serves a `group` of query heads. Every field that is
    an `Epilogue` is only evaluated. Query i sees key j if j < length and, where it is causal, j <= i + shift. The shift
    is 0 for "top_left" and length - queries for "bottom_right".

    An input of k or v may have fewer columns than they do. Each then serves a run of a multiple of RUN_UNIT columns.
    """

    q: Epilogue  # (*outer, group, queries, width), already scaled
    k: Epilogue  # (*outer, keys, width)
    v: Epilogue  # (*outer, keys, value width)
    modify: Epilogue  # (*outer, group, queries, keys), of RESULT
    dropout: Epilogue  # likewise, and linear
    causal: str | None
    length: View | None  # (*outer), in place of the number of keys

    @property
    def allowed(self) -> tuple[int, int, str]:
        """The least and the greatest length, and the message about any other."""
        keys = self.k.shape[-2]
        return 0, keys, f"key_length lies outside k; use 0 to {keys}"


@dataclass(frozen=True)
class Attention(ReadsItsViews):
    """RESULT = weights @ v, or 0 for a query whose scores are all -inf, then the epilogue."""

    scores: Scores
    epilogue: Epilogue  # (*outer, group, queries, value width)
    compute_type: DType
    keeps_nan: bool = False  # whether such a query gives NaN instead, as a softmax on its own does
    has_voids: bool = False  # whether its weights are zeros, as are those of a query with the largest number as a score


@dataclass(frozen=True)
class AttentionGradients:
    """With weights P = e^(score - log_sum), and dS = P (dropout(dy @ v.T) - offset) the gradient of the final scores:

    dv = dropout(P).T @ dy, dk = (slope dS).T @ q and dq = (slope dS) @ k, for the scaled q.
    """

    scores: Scores
    slope: Epilogue  # of `modify`, as an expression of RESULT, wherever a key is not hidden
    dy: Epilogue  # (*outer, group, queries, value width)
    log_sum: View  # (*outer, group, queries)
    offset: View  # likewise: the sum of y dy
    gradients: tuple[View, ...]  # dv, dk, dq and perhaps dS, in `compute_type`
    compute_type: DType

    @property
    def epilogue(self) -> Epilogue:
        """It only names the outputs, each of which has a shape of its own."""
        return Epilogue(self.gradients, (RESULT,) * len(self.gradients))

    @property
    def operands(self) -> tuple[View, ...]:
        return *self.scores.operands, *self.slope.inputs, *self.dy.inputs, self.log_sum, self.offset
