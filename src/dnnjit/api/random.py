"""Dropout as an operation of its own."""

from typing import Any

import numpy as np

from dnnjit.api import dispatch
from dnnjit.api.dispatch import Capture, Operation, Outputs
from dnnjit.api.types import Array, PostOps
from dnnjit.ops import elementwise
from dnnjit.ops.operands import Dropout

_DROPOUT = Operation("dropout", elementwise.dropout)


def _read_at_run_time(given: Any) -> Any:
    """A Python integer is part of a call's signature, so each new one would be planned anew. An array is not."""
    return np.array(given, np.int64) if type(given) is int and -(2**63) <= given < 2**63 else given


def dropout(
    x: Array,
    probability: Any,
    *,
    seed: Any,
    offset: Any = 0,
    mask: Array = None,
    return_mask: bool = False,
    post_ops: PostOps = None,
    out: Array = None,
    out_dtype: Any = None,
) -> Array:
    """Zeroes each element with `probability`, and scales the rest by 1 / (1 - probability).

    The draws are `Dropout`'s: they depend on `seed`, `offset` and the element's row-major index alone. These
    numbers may be 0-d arrays, which are read when the kernel runs. `mask`, a u8 array, is set to 1 where an element was
    kept. `return_mask` gives `(y, mask)` with a new one.

    >>> import numpy as np, dnnjit as dj
    >>> sorted(set(dj.dropout(np.ones(100, np.float32), 0.5, seed=1).tolist()))
    [0.0, 2.0]
    """
    if not isinstance(out, Capture):  # a plan keeps its numbers
        seed, offset = _read_at_run_time(seed), _read_at_run_time(offset)
    outputs = out if mask is None else Outputs((out, Dropout(None, None, None, mask)))
    return dispatch.call(_DROPOUT, outputs, out_dtype, post_ops, x, (probability, seed, offset), return_mask)
