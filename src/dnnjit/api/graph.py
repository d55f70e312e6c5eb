"""Whole functions of operations, fused and run as one native call."""

from collections.abc import Callable
from typing import Any

from dnnjit.api.tracing.compiled import Compiled


class Graph(Compiled):
    """Operations that run as one native call. It is made by `compile`, and many threads may call it."""


def compile(fn: Callable[..., Any], *, fuse: bool = True) -> Graph:
    """`fn` as a `Graph`. It is traced for each new shape, layout and type of its arguments, and then only run.

    `fn` may use dnnjit's operations, Python's operators, and NumPy's views. Arrays that it captures are read afresh on
    each call, and `Packed` ones are constants. `fuse=False` keeps each operation's own kernels.

    >>> import numpy as np, dnnjit as dj
    >>> w = dj.pack(np.float32([[1, -1], [1, 1]]))
    >>> block = dj.compile(lambda x: dj.eltwise(x @ w, "relu") + x)
    >>> block(np.float32([[3, 1]]))
    array([[7., 1.]], dtype=float32)
    """
    return Graph(fn, fuse)
