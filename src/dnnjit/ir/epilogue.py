"""What a kernel writes: expressions over views, in a canonical form that names no buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf

from dnnjit.core.dtypes import S64
from dnnjit.core.view import Buffer, Shape, View
from dnnjit.expr.node import Expr, apply, rewrite

Store = tuple[View, Expr]

RESULT = Expr("result")  # in an epilogue: what the kernel itself has computed for this element
NOWHERE = Buffer()  # lies at address 0, so that an address in it is a position
# These take and give 64-bit integers, which wrap around. Each is listed with its counterpart for floats.
INTEGER_REDUCTIONS = {f"integer_{kind}": kind for kind in ("sum", "product", "max", "min")}
# Each reduction, with its value for no terms.
REDUCTIONS: dict[str, float] = {
    **{"sum": 0.0, "product": 1.0, "max": -inf, "min": inf, "max_skipping_nan": -inf},
    **{"integer_sum": 0, "integer_product": 1, "integer_max": S64.limits[0], "integer_min": S64.limits[1]},
}


def load(view: View) -> Expr:
    """The view's element, as a float."""
    return Expr("load", (), view)


def load_integer(view: View) -> Expr:
    """The element of an integer view, exactly, as 64 bits."""
    return Expr("load_integer", (), view)


def position(shape: Shape, strides: Shape) -> Expr:
    """index . strides, as a 64-bit integer."""
    return Expr("position", (), View(NOWHERE, S64, shape, strides))


def reduced(kind: str, value: Expr) -> Expr:
    """One of `REDUCTIONS` of `value` over a nest's reduced axes."""
    return apply("reduce", value, payload=kind)


def kept(value: Expr) -> Expr:
    """`value`, with the hint that a later pass over the reduced axes does better to read it back than to compute it."""
    return apply("keep", value)


LEAVES = ("load", "load_integer", "position")


@dataclass(frozen=True)
class Epilogue:
    """`values[i]` goes to `views[i]`. A leaf's payload is an index into `views` or `numbers`."""

    views: tuple[View, ...]  # all of one shape
    values: tuple[Expr, ...]
    numbers: tuple[float, ...] = ()

    @staticmethod
    def of(shape: Shape, stores: Sequence[Store]) -> Epilogue:
        """Every view is broadcast to `shape`."""
        views, numbers = [view for view, _ in stores], []

        def index(node: Expr) -> Expr | None:
            if node.op in LEAVES:
                views.append(node.payload)
                return Expr(node.op, (), len(views) - 1)
            if node.op == "number":
                numbers.append(node.payload)
                return Expr("number", (), len(numbers) - 1)
            return None

        values = rewrite([value for _, value in stores], index)
        return Epilogue(tuple(view.broadcast(shape) for view in views), values, tuple(numbers))

    @staticmethod
    def copy(source: View, destination: View) -> Epilogue:
        return Epilogue((destination, source), (Expr("load", (), 1),))

    @property
    def is_copy(self) -> bool:
        """Whether it moves elements and keeps their type."""
        return self.values == (Expr("load", (), 1),) and self.views[0].dtype is self.views[1].dtype

    @property
    def shape(self) -> Shape:
        return self.views[0].shape

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.views[: len(self.values)]

    @property
    def inputs(self) -> tuple[View, ...]:
        return self.views[len(self.values) :]

    def map(self, change: Callable[[View], View]) -> Epilogue:
        return replace(self, views=tuple(map(change, self.views)))

    def stores(self) -> list[Store]:
        """The inverse of `of`."""

        def resolve(node: Expr) -> Expr | None:
            table = self.views if node.op in LEAVES else self.numbers if node.op == "number" else None
            return None if table is None else Expr(node.op, (), table[node.payload])

        return list(zip(self.outputs, rewrite(self.values, resolve)))

    def rewritten(self, rule: Callable[[Expr], Expr | None]) -> Epilogue:
        """The rule sees the values as `stores` gives them."""
        return Epilogue.of(self.shape, rewrite_stores(self.stores(), rule))


def merged(views: Sequence[View], start: int, stop: int) -> list[View] | None:
    """Every view with axes `start` to `stop` as one, if all of them allow it."""
    result = [joined for view in views if (joined := view.merge(start, stop))]
    return result if len(result) == len(views) else None


def rewrite_stores(stores: Sequence[Store], rule: Callable[[Expr], Expr | None]) -> list[Store]:
    """Each value, rewritten by the rule."""
    return list(zip([view for view, _ in stores], rewrite([value for _, value in stores], rule)))


def stores_with(epilogue: Epilogue, value: Expr) -> list[Store]:
    """An epilogue's stores, with `value` in place of RESULT."""
    return rewrite_stores(epilogue.stores(), {RESULT: value}.get)


def with_result(epilogue: Epilogue, value: Expr, leaf: Expr = RESULT) -> Epilogue:
    """An epilogue that computes `value` itself in place of RESULT, or of another leaf."""
    return epilogue.rewritten({leaf: value}.get)
