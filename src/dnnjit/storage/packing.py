"""Packed weights."""

import numpy as np

from dnnjit.compiler.constants import Packed
from dnnjit.core.errors import InvalidArguments, named_errors
from dnnjit.ops.operands import Array, Quantized, from_list
from dnnjit.ops.options import describe
from dnnjit.storage import arrays
from dnnjit.storage.memory import Memory
from dnnjit.storage.sparse import Sparse


def pack(w: Array) -> Array:
    """An immutable snapshot of constant weights, which each operation lays out for itself on first use.

    >>> import numpy as np, dnnjit as dj
    >>> dj.pack(np.ones((3, 4), np.float32))
    Packed(shape=(3, 4), dtype=float32)
    """
    if isinstance(w, Packed | Sparse):
        return w
    if isinstance(w, Quantized):
        parts = (w.values, w.scale, w.zero_point, w.global_scale)
        packed = [p if p is None or isinstance(p, int | float | np.generic) else pack(p) for p in parts]
        return Quantized(packed[0], packed[1], packed[2], packed[3], w.group)
    with named_errors("pack"):
        if not arrays.is_array(w) and not isinstance(w, list | tuple | Memory):
            raise InvalidArguments(f"w is {describe(w)}; use an array")
        if isinstance(w, list | tuple):
            return Packed(from_list("w", w))
        return Packed(np.asarray(w if isinstance(w, Memory) else arrays.located(w)))
