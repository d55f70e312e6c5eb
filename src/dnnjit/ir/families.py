"""The kernel families as descriptions over views. Each ends in an `Epilogue`, and computes in its `compute_type`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dnnjit.core.dtypes import BOOL, F32, F64, DType
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import lift
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import Epilogue, load, reduced


class Form(Protocol):
    @property
    def epilogue(self) -> Epilogue: ...

    @property
    def operands(self) -> tuple[View, ...]:
        """What it reads beside its epilogue's inputs, at positions other than the one being written."""


class ReadsItsViews:
    """For a form that reads every view in its fields, at any depth, and writes only through its epilogue."""

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(_views_in(value for name, value in vars(self).items() if name != "epilogue"))


def _views_in(items: Iterable[object]) -> Iterator[View]:
    for item in items:
        if isinstance(item, View):
            yield item
        elif isinstance(item, Epilogue):
            yield from item.inputs
        elif isinstance(item, tuple | ReadsItsViews):
            yield from _views_in(item if isinstance(item, tuple) else vars(item).values())


def inputs_of(form: Form) -> tuple[View, ...]:
    """All that it reads."""
    return *form.operands, *form.epilogue.inputs


@dataclass(frozen=True)
class Nest:
    """The epilogue at every index. Its `reduce` nodes run over the `reduced` axes."""

    epilogue: Epilogue
    compute_type: DType
    reduced: tuple[int, ...] = ()
    operands = ()

    @staticmethod
    def copy(source: View, destination: View) -> "Nest":
        exact = source.dtype is not F64 and (source.dtype.is_float or source.dtype.bits < 32 or source.dtype is BOOL)
        return Nest(Epilogue.copy(source, destination), F32 if exact else F64)

    @staticmethod
    def fill(view: View, value: float, compute_type: DType = F32) -> "Nest":
        return Nest(Epilogue.of(view.shape, [(view, lift(value))]), compute_type)

    @staticmethod
    def reduce(kind: str, source: View, destination: View, compute_type: DType, axes: tuple[int, ...] = (0,)) -> "Nest":
        """One of `REDUCTIONS` over some axes, along which `destination` is broadcast."""
        return Nest(Epilogue.of(source.shape, [(destination, reduced(kind, load(source)))]), compute_type, axes)


@dataclass(frozen=True)
class Contraction(ReadsItsViews):
    """RESULT[..., m, n] = sum over k of a[..., m, k] * b[..., k, n], then the epilogue.

    With `scales`, b stands for (b - zero point) * scale, where each of their rows serves an equal run
    of k. With `ends`, the one batch axis counts groups, and group g takes only the rows from ends[g - 1] to ends[g].
    """

    a: View
    b: View
    epilogue: Epilogue
    compute_type: DType
    scales: tuple[View, ...] = ()  # the scale, and perhaps the zero point
    ends: View | None = None
    dot: Dot | None = None  # set by a planner, once a and b are packed in VNNI groups for it
    run: int = 0  # the values of k that share a scale, where the last run is shorter


def ends_message(rows: int) -> str:
    """About groups' `ends` that do not cut so many rows into runs."""
    return f"offsets must hold each group's end row: they never fall, and the last is {rows}"


@dataclass(frozen=True)
class Scan(ReadsItsViews):
    """RESULT[..., i, j] = x[..., 0, j] + ... + x[..., i, j], then the epilogue. Integers are summed as 64-bit ones."""

    x: View
    epilogue: Epilogue
    compute_type: DType


class Compressed(NamedTuple):
    """Row i of a matrix holds `values[j]` in column `columns[j]`, for j from `starts[i]` to `starts[i + 1]`."""

    starts: View
    columns: View
    values: View


@dataclass(frozen=True)
class SparseViews:
    """A `Sparse` as operations see it."""

    shape: Shape
    rows: Compressed
    columns: Compressed  # the rows of its transpose


@dataclass(frozen=True)
class SparseProduct(ReadsItsViews):
    """RESULT[m, n] = sum over a's stored elements of a[m, k] * b[k, n], then the epilogue."""

    a: Compressed
    b: View
    epilogue: Epilogue
    compute_type: DType
