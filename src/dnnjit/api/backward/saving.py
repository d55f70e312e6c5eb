"""Keeps what a backward pass will read from later writes, since a NumPy array cannot tell whether it has had one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dnnjit.api import arrays, dispatch
from dnnjit.api.arguments import rebuilt
from dnnjit.api.memory import Memory
from dnnjit.api.movement import reorder
from dnnjit.ops.operands import Dropout, Quantized

SMALL_BYTES = 1 << 16  # one thread copies an array up to this size


def is_mutable(given: Any) -> bool:
    """An array, a `Memory` or a traced value."""
    kind = type(given)
    if given is None or kind in (bool, int, float, str):
        return False
    return kind is Memory or hasattr(kind, "recording") or (arrays.is_array(given) and not arrays.is_scalar(given))


def copied(given: Any) -> Any:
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


def kept(given: Any) -> Callable[[], Any]:
    """The function that gives `given` with the values that its arrays have now.

    In a traced function the later writes are known by then, so only what one of them may hit is copied.
    """
    if not hasattr(recording := dispatch.recorder(), "nodes"):
        copies = rebuilt(given, copied, (Quantized, Dropout))
        return lambda: copies
    moment = recording.nodes[-1]
    return lambda: rebuilt(given, lambda x: recording.as_after(moment, x) if is_mutable(x) else x, (Quantized, Dropout))
