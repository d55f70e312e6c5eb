"""The forms that the gradients of windowed operations need. Their views have the channels last."""

from dataclasses import dataclass
from typing import NamedTuple

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.ir.epilogue import Epilogue
from dnnjit.ir.families import ReadsItsViews
from dnnjit.ir.windows import Window

WINNER = Expr("winner")  # in the epilogue of a "max" `WindowGather`: the position of RESULT


@dataclass(frozen=True)
class WeightGradient(ReadsItsViews):
    """RESULT[g, t..., i, c] = sum over images n and outputs o of x[g, n, window(o, t)..., i] * dy[g, n, o..., c]."""

    x: View
    dy: View
    windows: tuple[Window, ...]
    epilogue: Epilogue
    compute_type: DType
    algorithm: str = "auto"


class Lists(NamedTuple):
    """Along one axis, output o takes the inputs `indices[j]`, for j from `starts[o]` to `starts[o + 1]`."""

    starts: View  # s64
    indices: View  # s64
    weights: View | None = None  # one for each j
    single: bool = False  # whether no output takes more than one


@dataclass(frozen=True)
class WindowGather(ReadsItsViews):
    """RESULT[n..., o..., c] joins x[n..., i..., c] over every i that each axis lists for o, in row-major order.

    A position is a row-major number of the spatial indices. `kind` is one of:
    "sum", with each term times its axes' weights;
    "routed", the sum of the terms for which `routes[n..., i..., c]` is o's position;
    "max", with WINNER the position of the last NaN, or else of the first largest term. It is -1 where there is none.
    """

    x: View
    lists: tuple[Lists, ...]
    epilogue: Epilogue
    compute_type: DType
    kind: str
    routes: View | None = None
