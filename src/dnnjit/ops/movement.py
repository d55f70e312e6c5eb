"""Operations that move elements, or add whole arrays."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from dnnjit.core.desc import Desc
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View, ceil_div
from dnnjit.expr.node import number
from dnnjit.forms.body import RESULT, Body, load, merged, with_result
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Operand, Trace, precision, result_type
from dnnjit.ops.options import as_axis, as_integer, as_real, describe

BAND_BYTES, SHORT_ROW_BYTES = 4 << 20, 1024
MOST_BAND_STEPS = 1024
SUM_TERMS = 16  # arrays that one pass adds: more streams than the prefetchers follow


def reorder(t: Trace, output: Output, x: Any, layout: Any) -> View:
    x = t.operand("x", x, any_type=True)
    if layout is not None and output.out is not None:
        raise InvalidArguments("out has a layout of its own; give only one of out and layout")
    if isinstance(layout, Desc):
        output = output.like(layout)
    elif layout is not None:
        output = output.like(Desc(x.shape, output.dtype or result_type(x), layout))
    view = output.view(x.shape, result_type(x), x.order, copied_type=x.view and x.view.dtype)
    t.map(x.shape, output.stores(t, x.value, view))
    return view


def _operands(t: Trace, arrays: Any, any_type: bool = False) -> list[Operand]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise InvalidArguments(f"arrays is {describe(arrays)}; use a list of one or more arrays")
    return [t.operand(f"arrays[{i}]", array, any_type) for i, array in enumerate(arrays)]


def _in_bands(bodies: list[Body], outer: int, nbytes: int) -> Iterator[Body]:
    """Where the parts share cache lines, each band of the `outer` first axes is finished while it is in the cache."""
    flat = [merged(body.views, 0, outer) for body in bodies]
    rows = prod(bodies[0].shape[:outer])
    if nbytes <= 2 * BAND_BYTES or nbytes > SHORT_ROW_BYTES * rows or None in flat:
        yield from bodies
        return
    step = max(BAND_BYTES * rows // nbytes, ceil_div(rows * len(bodies), MOST_BAND_STEPS))
    for first, (body, views) in product(range(0, rows, step), zip(bodies, flat)):
        yield replace(body, views=tuple(view.slice(0, first, min(step, rows - first)) for view in views or ()))


def concat(t: Trace, output: Output, arrays: Any, axis: Any) -> View:
    first, *_ = parts = _operands(t, arrays, any_type=True)
    axis = as_axis(axis, len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if len(part.shape) != len(first.shape) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise InvalidArguments(
                f"{part.name} is {part.shape} and arrays[0] is {first.shape}; only axis {axis} may differ"
            )
    shape, dtype = (*before, sum(part.shape[axis] for part in parts), *after), result_type(*parts)
    view = output.view(shape, dtype, first.order, copied_type=dtype)
    body, start, bodies = output.body(t, RESULT, view), 0, []
    for part in parts:
        views = tuple(operand.slice(axis, start, part.shape[axis]) for operand in body.views)
        bodies.append(with_result(replace(body, views=views), part.value).map(lambda v: v.permute(view.order)))
        start += part.shape[axis]
    is_blocked = any(operand.buffer.blocked for body in bodies for operand in body.views)  # its parts share no rows
    for band in bodies if is_blocked else _in_bands(bodies, view.order.index(axis), view.size * view.dtype.size):
        t.map(band.shape, band.stores())
    return view


def sum_arrays(t: Trace, output: Output, arrays: Any, scales: Any) -> View:
    first, *_ = terms = _operands(t, arrays)
    if other := next((term for term in terms if term.shape != first.shape), None):
        raise InvalidArguments(f"{other.name} is {other.shape}, but arrays[0] is {first.shape}; use equal shapes")
    if isinstance(scales, View) and scales.shape == (len(terms),):
        factors = [load(scales.at(0, i)) for i in range(len(terms))]
    elif isinstance(scales, list | tuple) and len(scales) == len(terms):
        factors = [number(as_real("a scale", scale)) for scale in scales]
    elif scales is not None:
        raise InvalidArguments(f"scales is {describe(scales)}; use one number for each of the {len(terms)} arrays")
    values = [term.value if scales is None else term.value * factors[i] for i, term in enumerate(terms)]
    view = output.view(first.shape, result_type(*terms), first.order)
    while len(values) > SUM_TERMS:
        partial = View.dense(first.shape, precision(view.dtype, *(term.dtype for term in terms)), first.order)
        t.map(first.shape, [(partial, sum(values[1:SUM_TERMS], values[0]))])
        values[:SUM_TERMS] = [load(partial)]
    t.map(first.shape, output.stores(t, sum(values[1:], values[0]), view))
    return view


def shuffle(t: Trace, output: Output, x: Any, groups: Any, axis: Any) -> View:
    x, groups = t.operand("x", x), as_integer("groups", groups, 1)
    axis = as_axis(axis, len(x.shape))
    members, rest = divmod(x.shape[axis], groups)
    if rest:
        raise InvalidArguments(f"x has {x.shape[axis]} along axis {axis}, which groups={groups} does not divide")
    view = output.view(x.shape, result_type(x), x.order)
    source = t.viewed(x, precision(x.dtype)).split(axis, groups, members).move(axis, axis + 1)
    body = output.body(t, RESULT, view).map(lambda operand: operand.split(axis, members, groups))
    t.map(body.shape, with_result(body, load(source)).stores())
    return view
