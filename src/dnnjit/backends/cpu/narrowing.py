"""Expressions of 8-bit integers that 16-bit lanes compute exactly: twice the lanes of f32, and no conversions."""

from collections.abc import Sequence
from itertools import product
from math import isfinite

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import S8, S16, U8, DType
from dnnjit.core.view import View
from dnnjit.expr.node import COMPARISON_OPS, Expr, walk
from dnnjit.ir.epilogue import RESULT, Epilogue

Range = tuple[float, float]


def _range(epilogue: Epilogue, node: Expr, args: Sequence[Range]) -> Range | None:
    """The least and greatest value of a node that is always a whole number."""
    match node.op:
        case "load":
            return epilogue.views[node.payload].dtype.limits
        case "const" | "number":
            value = node.payload if node.op == "const" else epilogue.numbers[node.payload]
            return (value, value) if isfinite(value) and value == int(value) else None
        case "add" | "sub" | "mul":
            ends = [{"add": a + b, "sub": a - b, "mul": a * b}[node.op] for a, b in product(*args)]
        case "fma":
            ends = [a * b + c for a, b, c in product(*args)]
        case "neg":
            ends = [-end for end in args[0]]
        case "select":
            ends = [*args[1], *args[2]]
        case "to_real" if node.args[0].op in COMPARISON_OPS:
            ends = [0, 1]
        case _:
            return (0, 1) if node.op in COMPARISON_OPS else None
    return min(ends), max(ends)


def is_exact_in_s16(epilogue: Epilogue) -> bool:
    """Whether the epilogue only moves short elements, or has bytes for operands and nothing that s16 does not hold."""
    types = {view.dtype for view in epilogue.views}
    if epilogue.is_copy:
        return 8 <= epilogue.views[0].dtype.bits <= 16 and type(epilogue.views[0].dtype) is DType
    ranges: dict[Expr, Range] = {}
    for node in walk(epilogue.values) if types <= {S8, U8} else ():
        found = _range(epilogue, node, [ranges[arg] for arg in node.args])
        if found is None or max(map(abs, found)) > S16.limits[1]:
            return False
        ranges[node] = found
    return bool(ranges)


def fills_s16_lanes(schedule: Schedule, views: Sequence[View]) -> bool:
    """Whether the last axis gives whole vectors of 16-bit lanes, with nothing to transpose."""
    return views[0].shape[-1] >= schedule.lanes(S16) and all(v.strides[-1] in (0, v.dtype.size) for v in views)


def picking_type(schedule: Schedule, x: View, epilogue: Epilogue, compute_type: DType) -> DType:
    """The compute type for a kernel whose every result is one of x's elements, as in max pooling."""
    are_bytes = {x.dtype, epilogue.views[0].dtype} <= {S8, U8}
    is_plain = epilogue.values == (RESULT,) and fills_s16_lanes(schedule, [epilogue.views[0], x])
    return S16 if are_bytes and is_plain else compute_type
