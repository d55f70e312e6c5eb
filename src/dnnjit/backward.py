"""Stand-alone backward operations. Each takes the result's gradient, then what the forward pass saved.

They are ordinary operations, so `plan` and `compile` take them. Where a forward operation has several operands, `wrt`
names those whose gradients are wanted, and the result is a tuple in that order. `dnnjit.vjp` does the saving for you.
"""

from collections.abc import Callable

from dnnjit.ops import functions
from dnnjit.ops.base import function
from dnnjit.ops.operands import Array
from dnnjit.ops.post_ops import PostOpsBackward

_OPS = {name: each.op.backward for name, each in functions.PUBLIC.items() if each.op.backward}
_OPS["post_ops"] = PostOpsBackward
__all__ = sorted(_OPS)


def __getattr__(name: str) -> Callable[..., Array]:
    if name not in _OPS:
        raise AttributeError(f"module 'dnnjit.backward' has no attribute {name!r}")
    globals()[name] = found = function(_OPS[name])
    return found


def __dir__() -> list[str]:
    return __all__
