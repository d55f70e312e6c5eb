"""Gradients through post-ops and dropout, for every operation alike.

Where the gradient can be told from the final result, as after a bias, a residual and a relu, the forward pass stays
fused. Otherwise it runs in two steps and keeps z, the result before the epilogue, unrounded. Either way the backward
pass is one native call, which takes dy back to z in a temporary and then runs the operation's own pullback.
"""

from collections.abc import Sequence
from typing import Any

from dnnjit.core.dtypes import F32, F64, DType, as_dtype
from dnnjit.core.errors import InvalidArguments
from dnnjit.expr.derivatives import FROM_RESULT
from dnnjit.ops.arguments import as_tuple
from dnnjit.ops.base import Backward, Op, Run
from dnnjit.ops.movement import Reorder
from dnnjit.ops.operands import Array, Dropout, Quantized, float_precision
from dnnjit.ops.options import describe
from dnnjit.ops.post_ops import SHIFTS, EpilogueBackward, differentiated
from dnnjit.ops.random import Drop

_FLOAT_TYPES: dict[Array, DType | None] = {}


def float_type(given: Array) -> DType | None:
    """The type of a floating-point array, tracer or descriptor. None for anything else."""
    dtype = getattr(given, "dtype", None)
    if dtype is None:
        return None
    if dtype not in _FLOAT_TYPES:
        found = as_dtype(dtype, "an array")
        _FLOAT_TYPES[dtype] = found if found.is_float else None
    return _FLOAT_TYPES[dtype]


def natural_type(op: Op) -> DType:
    """That of the result: the first float's among the operands that the operation cannot do without, or f64."""
    given = map(op.get, op.typed_by or [name for name in op.differentiable if name not in op.defaults])
    operands = [item for operand in given for item in (operand if isinstance(operand, list | tuple) else [operand])]
    types = [kind for item in operands if (kind := F32 if isinstance(item, Quantized) else float_type(item))]
    return F64 if F64 in types else next(iter(types), F32)


def _follows_from_result(steps: Sequence[Sequence[Any]], is_wide: bool) -> bool:
    """A result rounded to a short type still tells a relu's side, but not a curve's slope."""
    *before, (name, *parameters) = steps or [("linear",)]
    if not all(isinstance(step[0], str) for step in steps) or any(step[0] not in SHIFTS for step in before):
        return False
    if name in ("relu", "elu") and not all(isinstance(alpha, int | float) and alpha >= 0 for alpha in parameters):
        return False
    return name in SHIFTS or name == "relu" or (is_wide and name in FROM_RESULT)


def with_epilogue(op: Op, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
    """As `Op.vjp`. "post_ops" may be the last of `wanted`."""
    steps, own = differentiated(op.get("post_ops")), tuple(name for name in wanted if name != "post_ops")
    out, asked, drop, natural = op.out, op.get("out_dtype"), op.dropout_of_result, natural_type(op)
    stored = float_type(out) if out is not None else natural if asked is None else as_dtype(asked, "out_dtype")
    is_fused = drop is None and not op.saves_result and _follows_from_result(steps, stored in (F32, F64))
    kept: list[Array] = [None, None, None]
    if is_fused:
        result, inner = op.vjp(own, run) if own else (run(op), None)
        z = as_tuple(result)[0]
    else:
        if out is not None and any(isinstance(step[0], str) and step[0] == "sum" for step in steps):
            kept[2] = run(Reorder(out))
        moved = {name: op.get(name) for name in op.descriptions}  # the layout is that of the last step's result
        bare = op.replace(post_ops=None, out=None, out_dtype=float_precision(natural), **dict.fromkeys(moved))
        bare = bare if drop is None else bare.replace(dropout=None)
        first, inner = bare.vjp(own, run) if own else (run(bare), None)
        z, *more = as_tuple(first)
        typed = asked is not None or out is not None or any(hasattr(each, "dtype") for each in moved.values())
        finish = {"post_ops": op.get("post_ops"), "out": out, "out_dtype": asked if typed else natural}
        if drop is None:
            result = run(Reorder(z).replace(**moved, **finish))
        elif isinstance(drop, Dropout):
            dropping = Drop(z, drop.probability, seed=drop.seed, offset=drop.offset, mask=drop.mask, return_mask=True)
            (result, kept[0]), kept[1] = run(dropping.replace(**finish)), drop.probability
        else:
            raise InvalidArguments(f"dropout is {describe(drop)}; use dj.Dropout(probability, seed)")
        result = (result, *more) if more else result
    return result, EpilogueBackward(None, z, inner, chain=steps, kept=kept, use_dst=is_fused, arrays_too=own != wanted)
