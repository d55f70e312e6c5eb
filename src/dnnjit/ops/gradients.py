"""What every backward operation shares: its checks, where its results go, and sums over broadcast axes."""

from collections.abc import Sequence
from dataclasses import replace

from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr, lift
from dnnjit.ir.epilogue import RESULT, Store, reduced
from dnnjit.ops.base import Names
from dnnjit.ops.operands import Operand, Trace, float_or_f32
from dnnjit.ops.options import as_integer, describe
from dnnjit.ops.output import Output


def incoming(t: Trace, dy: object, shape: Shape, name: str = "dy") -> Operand:
    """The gradient of a result of `shape`."""
    operand = t.operand(name, dy)
    if operand.shape != shape:
        raise InvalidArguments(f"{name} has shape {operand.shape}, but the forward result has {shape}")
    return operand


def wanted(wrt: Names, present: Sequence[str]) -> tuple[str, ...]:
    """The names in `wrt`, each one of the operands that are `present`. None is all of those."""
    if wrt is None:
        return tuple(present)
    if not isinstance(wrt, str | list | tuple) or not wrt:
        raise InvalidArguments(f"wrt is {describe(wrt)}; use a tuple of one or more of {', '.join(present)}")
    names = tuple(one_of("wrt", name, present) for name in ((wrt,) if isinstance(wrt, str) else wrt))
    if len(set(names)) < len(names):
        raise InvalidArguments(f"wrt is {wrt}; name each operand once")
    return names


def destinations(output: Output, names: Sequence[str]) -> dict[str, Output]:
    """`out`, `out_dtype` and the post-ops are the first gradient's."""
    return {name: Output() if i else output for i, name in enumerate(names)}


def place(output: Output, operand: Operand) -> View:
    """Where an operand's gradient goes. A fresh one has the operand's shape, type and order of axes."""
    return output.view(operand.shape, float_or_f32(operand.dtype), operand.order)


def aimed(t: Trace, output: Output, operand: Operand) -> Output:
    """For a forward operation that computes this operand's gradient."""
    if output.out is not None:
        return output
    view = place(output, operand)
    output.stores(t, RESULT, view)  # refuses the post-ops that need an out
    return replace(output, out=view)


def broadcast_axes(own: Shape, shape: Shape) -> Shape:
    """The axes of `shape` along which an operand of shape `own` is repeated."""
    padded = (1,) * (len(shape) - len(own)) + own
    return tuple(axis for axis, (n, m) in enumerate(zip(padded, shape)) if n != m)


def store_sum(t: Trace, output: Output, view: View, value: Expr, shape: Shape) -> None:
    """`value` has `shape`. Its sum over the axes along which `view` broadcasts goes to `view`."""
    if 0 in shape:
        t.map(view.shape, output.stores(t, lift(0.0), view))
    elif axes := broadcast_axes(view.shape, shape):
        t.map(shape, output.stores(t, reduced("sum", value), view), reduced=axes)
    else:
        t.map(shape, output.stores(t, value, view))


def store_sums(t: Trace, output: Output, terms: Sequence[tuple[Operand, Expr]], shape: Shape) -> tuple[View, ...]:
    """The gradient of each operand, which is its term summed over the axes along which the operand broadcasts.

    Those that sum over the same axes share a pass, which those that sum over none may join. The longest sums go first,
    before an `out` can overwrite dy.
    """
    views, passes = [], dict[Shape, list[Store]]()
    for (operand, value), each in zip(terms, [output, *[Output()] * len(terms)]):
        views.append(view := place(each, operand))
        if 0 in shape:
            store_sum(t, each, view, value, shape)
        else:
            axes = broadcast_axes(view.shape, shape)
            passes.setdefault(axes, []).extend(each.stores(t, reduced("sum", value) if axes else value, view))
    if len(passes) == 2 and () in passes:
        whole = passes.pop(())
        next(iter(passes.values())).extend(whole)
    for axes in sorted(passes, key=len, reverse=True):
        t.map(shape, passes[axes], reduced=axes)
    return tuple(views)


def saved(t: Trace, name: str, given: object, dy: Operand, is_read: bool) -> Operand:
    """A forward operand. One whose values are not read may be only a shape, and is then taken to be like dy."""
    if not (isinstance(given, tuple | list) and all(isinstance(n, int) for n in given)):
        return t.operand(name, given)
    if is_read:
        raise InvalidArguments(f"{name} is only a shape, but the gradients that are asked for need its values")
    shape = tuple(as_integer(f"{name}'s shape", n, 0) for n in given)
    order = dy.order if name == "x" and len(shape) == len(dy.shape) else tuple(range(len(shape)))
    return Operand(name, shape, dy.dtype, lift(0.0), None, order)


def unread_factors(wrt: Names, first: str, second: str) -> tuple[str, ...]:
    """Of a product's two factors, each is read only for the other's gradient."""
    return tuple(own for own, other in ((first, second), (second, first)) if wrt is not None and other not in wrt)
