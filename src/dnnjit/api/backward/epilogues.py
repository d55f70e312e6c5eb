"""Gradients through post-ops and dropout, for every operation alike.

Where the gradient can be told from the final result, as after a bias, a residual and a relu, the forward pass stays
fused. Otherwise it runs in two steps and keeps z, the result before the epilogue, unrounded. Either way the backward
pass is one native call, which takes dy back to z in a temporary and then runs the operation's own pullback.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from dnnjit.api import dispatch
from dnnjit.api.arguments import as_tuple
from dnnjit.api.backward.rules import Call, Pullback, Rule, float_type
from dnnjit.api.dispatch import Capture, Operation
from dnnjit.api.elementwise import prelu
from dnnjit.api.movement import reorder
from dnnjit.api.random import dropout
from dnnjit.core.dtypes import F32, F64, DType, as_dtype
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.derivatives import FROM_RESULT
from dnnjit.ops.backward import elementwise
from dnnjit.ops.epilogue import Output, post_op_list
from dnnjit.ops.operands import Dropout, Quantized, Trace, float_precision
from dnnjit.ops.options import describe


def _describe(
    inner: Operation | None, t: Trace, output: Output, dy: Any, epilogue: Sequence[Any], wrt: Any, rest: Sequence[Any]
) -> tuple[View, ...]:
    """`rest` is what `inner` takes, with a gap for dy."""
    z, chain, mask, probability, old, use_dst = epilogue
    if inner is None:
        return elementwise.post_ops(t, output, dy, z, chain, mask, probability, old, use_dst, ("post_ops",))
    wide = Output(dtype=float_precision(t.operand("z", z).dtype))
    dz, *others = elementwise.post_ops(t, wide, dy, z, chain, mask, probability, old, use_dst, wrt)
    if isinstance(dy, View) and mask is None and all(step[0] in ("add", "sub", "sum") for step in post_op_list(chain)):
        dz = dy  # nothing then reads the copy, so it is not made
    own = inner.describe(t, Output(output.out, rest[0]), dz, *rest[3:])
    return *as_tuple(own), *others


@cache
def _operation(inner: Operation | None) -> Operation:
    return Operation(inner.name if inner else "backward.post_ops", partial(_describe, inner))


def through_epilogue(
    dy: Any,
    z: Any,
    *saved: Any,
    pullback: Callable[..., Any] | None,
    chain: Any,
    kept: Sequence[Any],
    use_dst: bool,
    arrays_too: bool,
    out: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`pullback`'s gradients, then those of the post-ops' arrays. `kept` is the mask, probability and old result."""
    inner, _, rest = pullback(None, *saved, **options, out=Capture()) if pullback else (None, None, ())
    wrt = ("z", "post_ops") if arrays_too else ("z",)
    return dispatch.call(_operation(inner), out, None, None, dy, (z, chain, *kept, use_dst), wrt, rest)


def natural_type(op: Callable[..., Any], found: Rule, arguments: dict[str, Any]) -> DType:
    """That of the result: the first float's among the operands that the operation cannot do without, or f64."""
    given = [
        arguments[name] for name in found.differentiable[: 1 if op is prelu else None] if name not in found.defaults
    ]
    operands = [item for operand in given for item in (operand if isinstance(operand, list | tuple) else [operand])]
    types = [kind for item in operands if (kind := F32 if isinstance(item, Quantized) else float_type(item))]
    return F64 if F64 in types else next(iter(types), F32)


def _follows_from_result(steps: Sequence[Sequence[Any]], is_wide: bool) -> bool:
    """A result rounded to a short type still tells a relu's side, but not a curve's slope."""
    *before, (name, *parameters) = steps or [("linear",)]
    if not all(isinstance(step[0], str) for step in steps) or any(step[0] not in elementwise.SHIFTS for step in before):
        return False
    if name in ("relu", "elu") and not all(isinstance(alpha, int | float) and alpha >= 0 for alpha in parameters):
        return False
    return name in elementwise.SHIFTS or name == "relu" or (is_wide and name in FROM_RESULT)


def with_epilogue(
    op: Callable[..., Any],
    found: Rule,
    arguments: dict[str, Any],
    wanted: tuple[str, ...],
    apply: Callable[..., Any],
    drop: Any,
) -> tuple[Any, Pullback]:
    """As a rule does. "post_ops" may be the last of `wanted`."""
    steps, own = elementwise.differentiated(arguments["post_ops"]), tuple(name for name in wanted if name != "post_ops")
    out, asked = arguments["out"], arguments["out_dtype"]
    natural = natural_type(op, found, arguments)
    stored = float_type(out) if out is not None else natural if asked is None else as_dtype(asked, "out_dtype")
    is_fused = drop is None and not found.saves_result and _follows_from_result(steps, stored in (F32, F64))
    kept: list[Any] = [None, None, None]

    def derive(given: dict[str, Any]) -> tuple[Any, Pullback | None]:
        call = Call(op, given, own, apply)
        return found.derive(call) if own else (call.run(), None)

    if is_fused:
        result, inner = derive(arguments)
        z = result[0] if isinstance(result, tuple) else result
    else:
        if out is not None and any(isinstance(step[0], str) and step[0] == "sum" for step in steps):
            kept[2] = apply(reorder, out)
        moved = {"layout": arguments["layout"]} if op is reorder and drop is None else {}
        bare = {"post_ops": None, "out": None, "out_dtype": float_precision(natural)}
        first, inner = derive(arguments | bare | dict.fromkeys(moved) | ({} if drop is None else {"dropout": None}))
        z, *more = as_tuple(first)
        typed = asked is not None or out is not None or hasattr(moved.get("layout"), "dtype")
        finish = {"post_ops": arguments["post_ops"], "out": out, "out_dtype": asked if typed else natural}
        if drop is None:
            result = apply(reorder, z, **moved, **finish)
        elif isinstance(drop, Dropout):
            draws = {"seed": drop.seed, "offset": drop.offset, "mask": drop.mask}
            (result, kept[0]), kept[1] = (
                apply(dropout, z, drop.probability, **draws, return_mask=True, **finish),
                drop.probability,
            )
        else:
            raise InvalidArguments(f"dropout is {describe(drop)}; use dj.Dropout(probability, seed)")
        result = (result, *more) if more else result
    options = {"chain": steps, "kept": kept, "use_dst": is_fused, "arrays_too": "post_ops" in wanted}
    if inner is None:
        return result, Pullback(through_epilogue, (z,), options | {"pullback": None})
    options = {**inner.options, **options, "pullback": inner.op}
    unread = *(() if is_fused else (0,)), *(position + 1 for position in inner.unread)
    return result, Pullback(through_epilogue, (z, *inner.saved), options, unread=unread)
