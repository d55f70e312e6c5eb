"""The type of every node, which a back end's language needs and `Expr` leaves open."""

import math
from collections.abc import Iterable, Mapping

from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, DType
from dnnjit.expr.node import COMPARISON_OPS, Expr, walk

Kinds = Mapping[Expr, DType]  # BOOL, S32, S64, F32 or F64

SAME_WIDTH = {F32: S32, F64: S64, S32: F32, S64: F64}  # the type that has the same bits
_FIXED = {
    **dict.fromkeys((*COMPARISON_OPS, "true"), BOOL),
    **dict.fromkeys(("index", "size", "integer", "widen", "whole_element"), S64),
    "as_f32": F32,
    "as_f64": F64,
}


def operand_kind(node: Expr, kinds: Kinds, compute_type: DType) -> DType:
    """What a node's operands have in common, and so what a `const` among them is. A select's condition is not one."""
    operands = node.args[1:] if node.op == "select" else node.args[2:] if node.op == "fold" else node.args
    return next((kinds[arg] for arg in operands if arg.op != "const"), compute_type)


def identity(reduction: str, kind: DType) -> float:
    """The value of a reduction over no terms."""
    low, high = (-math.inf, math.inf) if kind.is_float else kind.limits
    return {"sum": 0, "product": 1, "min": high}.get(reduction, low)


def kinds_of(roots: Iterable[Expr], compute_type: DType) -> dict[Expr, DType]:
    kinds: dict[Expr, DType] = {}
    for node in walk(roots):
        if node.op in _FIXED:
            kinds[node] = _FIXED[node.op]
        elif node.op == "read":
            kinds[node] = node.payload.storage if node.payload.storage.size >= S32.size else S32
        elif node.op == "sum":
            kinds[node] = node.payload
        elif node.op == "to_integer":
            kinds[node] = S64 if node.payload == S64.bits else S32
        elif node.op in ("bits", "from_bits"):
            kinds[node] = SAME_WIDTH[operand_kind(node, kinds, compute_type)]
        elif node.op in ("to_real", "narrow", "rounded", "element"):
            kinds[node] = compute_type
        else:
            kinds[node] = operand_kind(node, kinds, compute_type)
    return kinds
