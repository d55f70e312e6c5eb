"""Stand-alone backward operations. Each takes the result's gradient, then what the forward pass saved.

They are ordinary operations, so `plan` and `compile` take them. Where a forward operation has several operands, `wrt`
names those whose gradients are wanted, and the result is a tuple in that order. `dnnjit.vjp` does the saving for you.
"""

from typing import Any

from dnnjit.api.backward import MODULES
from dnnjit.jit.llvm import imported

__all__ = list(MODULES)


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(f"module 'dnnjit.backward' has no attribute {name!r}")
    globals()[name] = found = getattr(imported(MODULES[name]), name)
    return found


def __dir__() -> list[str]:
    return sorted(MODULES)
