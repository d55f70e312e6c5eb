"""Gradients of casts, running sums, padding and the safe softmax. Each is another operation again."""

from collections.abc import Sequence
from typing import Any

from dnnjit.api import dispatch, tensors
from dnnjit.api.backward.movement import reorder
from dnnjit.api.backward.normalization import softmax
from dnnjit.api.backward.rules import Call, Pullback, float_type, rule
from dnnjit.api.dispatch import Operation
from dnnjit.api.types import Array
from dnnjit.core.errors import Unimplemented
from dnnjit.core.view import View
from dnnjit.ops import tensors as forward
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Trace
from dnnjit.ops.options import as_flag


def _cut(t: Trace, output: Output, dy: Any, padding: Any) -> View:
    dy = t.array("dy", dy)
    return forward.pad(t, output, dy, [(-a, -b) for a, b in forward.pairs_of(padding, dy.rank)], "constant", 0)


def _summed_back(t: Trace, output: Output, dy: Any, axis: Any, reverse: Any) -> View:
    return forward.cumsum(t, output, dy, axis, not as_flag("reverse", reverse))


_PAD = Operation("backward.pad", _cut)
_CUMSUM = Operation("backward.cumsum", _summed_back)
cast, safe_softmax = reorder, softmax


def pad(dy: Array, padding: int | Sequence[int | Sequence[int]], *, out: Array = None, out_dtype: Any = None) -> Array:
    """For constant padding: dy without its borders, and with zeros where the forward call cut.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.pad(np.float32([1, 2, 3]), [(1, -1)])
    array([2., 3., 0.], dtype=float32)
    """
    return dispatch.call(_PAD, out, out_dtype, None, dy, padding)


def cumsum(dy: Array, axis: int = -1, *, reverse: bool = False, out: Array = None, out_dtype: Any = None) -> Array:
    """The running sums of dy from the other end.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.cumsum(np.float32([1, 2, 4]))
    array([7., 6., 4.], dtype=float32)
    """
    return dispatch.call(_CUMSUM, out, out_dtype, None, dy, axis, reverse)


@rule(tensors.cast, "x")
def _cast(call: Call) -> tuple[Any, Pullback]:
    if not float_type(y := call.run()):
        raise Unimplemented(f"vjp: cast: dtype is {call.dtype}, and an integer result has no gradient")
    return y, Pullback(reorder, (call.x,), {}, unread=(0,))


@rule(tensors.pad, "x")
def _pad(call: Call) -> tuple[Any, Pullback]:
    if isinstance(call.mode, str) and call.mode in forward.PAD_MODES and call.mode != "constant":
        raise Unimplemented(f"vjp: pad: mode is {call.mode}; only constant padding has a gradient")
    return call.run(), Pullback(pad, (call.padding,), call.typed_as("x"))


@rule(tensors.cumsum, "x")
def _cumsum(call: Call) -> tuple[Any, Pullback]:
    return call.run(), Pullback(cumsum, (call.axis,), call.options("reverse") | call.typed_as("x"))


@rule(tensors.safe_softmax, "x", saves_result=True)
def _safe_softmax(call: Call) -> tuple[Any, Pullback]:
    results = call.run()
    y = results[0] if call.return_stats else results
    return results, Pullback(softmax, (y, call.axis), call.typed_as("x"))
