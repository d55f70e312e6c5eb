"""Keeps what a backward pass will read from later writes, since a NumPy array cannot tell whether it has had one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ir.blocked import physical
from dnnjit.ops.arguments import WRAPPERS, rebuilt
from dnnjit.ops.base import Backward, Op
from dnnjit.ops.movement import reorder
from dnnjit.ops.operands import Array, Quantized
from dnnjit.storage import arrays
from dnnjit.storage.arguments import overlap, view_of_array
from dnnjit.storage.memory import Memory

SMALL_BYTES = 1 << 16  # one thread copies an array up to this size
_PLAIN = {type(None), bool, int, float, str}


def is_mutable(given: object) -> bool:
    """An array, a `Memory` or a traced value."""
    if type(given) in _PLAIN:
        return False
    return isinstance(given, Memory | Tracer) or (arrays.is_array(given) and not arrays.is_scalar(given))


def copied(given: object) -> Any:
    """A copy of an array in its own layout. Anything else is given back."""
    if type(given) is np.ndarray and given.size:
        if 0 in given.strides:
            distinct = given[tuple(slice(None if stride else 1) for stride in given.strides)]
            return np.broadcast_to(distinct.copy("K"), given.shape)
        if given.nbytes <= SMALL_BYTES:
            return given.copy("K")
    if type(given) is Memory:
        return reorder(given, given.desc)
    return reorder(given) if is_mutable(given) else given


def kept(given: object) -> Callable[[], Any]:
    """The function that gives `given` with the values that its arrays have now.

    In a traced function the later writes are known by then, so only what one of them may hit is copied.
    """
    if not isinstance(recording := dispatch.recorder(), Recording):
        copies = rebuilt(given, copied, WRAPPERS)
        return lambda: copies
    moment = recording.nodes[-1]
    return lambda: rebuilt(given, lambda x: recording.as_after(moment, x) if is_mutable(x) else x, WRAPPERS)


def kept_operands(pullback: Backward) -> Callable[[], Backward]:
    """As `kept`, but what the pullback does not read is not copied."""
    fields, unread, later = dict(vars(pullback)), pullback.unread, dict[str, Callable[[], object]]()
    is_eager = dispatch.recorder() is None
    for name, given in fields.items():
        if type(given) in _PLAIN:
            continue
        if is_eager and type(given) is np.ndarray:
            fields[name] = given if name in unread else copied(given)
        elif name in unread:
            fields[name] = rebuilt(given, lambda x: x)  # a list may yet change
        else:
            later[name] = kept_operands(given) if isinstance(given, Backward) else kept(given)
    return lambda: pullback.of(fields | {name: value() for name, value in later.items()})


def spared(op: Op) -> Op:
    """With a copy of each operand that `out` would overwrite. The pullback reads it after the forward pass."""
    out, recording = op.out, dispatch.recorder()

    def spare(given: Array) -> Array:
        if not is_mutable(given) or not is_mutable(out):
            return given
        if isinstance(recording, Recording):
            is_hit = recording.may_share(*(physical(recording.lift(each).view) for each in (given, out)))
            return reorder(given) if is_hit else given
        return copied(given) if overlap(view_of_array(given)[1], view_of_array(out)[1]) else given

    return rebuilt(op.replace(out=None), spare, (Quantized,)).replace(out=out)
