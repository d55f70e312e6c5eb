"""Deep-learning primitives in Python, compiled at run time for your shapes and your CPU."""

# ruff: noqa: F401, F403
from typing import TYPE_CHECKING, Any

from dnnjit import formulas
from dnnjit.compiler.constants import Packed
from dnnjit.core.desc import Desc
from dnnjit.core.errors import Error, InvalidArguments, OutOfMemory, Unimplemented
from dnnjit.core.pickles import unpickle
from dnnjit.core.version import __version__
from dnnjit.expr.node import Expr
from dnnjit.frontends.eager import threadpools as _threadpools  # it registers itself
from dnnjit.frontends.eager.config import cache_info, config
from dnnjit.jit.llvm import imported as _imported
from dnnjit.ops.operands import Dropout, Quantized
from dnnjit.storage.engine import Engine, Stream
from dnnjit.storage.memory import Memory
from dnnjit.storage.packing import pack
from dnnjit.storage.sparse import Sparse

if TYPE_CHECKING:
    from dnnjit.frontends.primitive import Primitive, plan
    from dnnjit.ops.functions import *

_LOADED = [name for name, value in globals().items() if name[0] != "_" and callable(value) and value is not Any]

# Whole packages load on first use, which keeps `import dnnjit` short. Other names are sought among the operations.
_LAZY = {
    "Primitive": "frontends.primitive",
    "plan": "frontends.primitive",
    "effective_isa": "frontends.limits",
    "export": "frontends.export.objects",
    "Graph": "frontends.graph",
    "compile": "frontends.graph",
    "traced": "frontends.tracing.recording",
    "LogicalTensor": "frontends.graph_api.tensors",
    "Op": "frontends.graph_api.network",
    "Partition": "frontends.graph_api.partitions",
    "vjp": "frontends.autodiff.vjp",
}
_MODULES = ("backward", "ukernel", "onnx")  # the last needs an extra, so it is not in `__all__`


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return _imported(f"dnnjit.{name}")
    if name in _LAZY:
        found = getattr(_imported(f"dnnjit.{_LAZY[name]}"), name)
    elif name == "__all__":
        found = sorted([*_LOADED, *_LAZY, *_MODULES[:-1], "formulas", *_imported("dnnjit.ops.functions").PUBLIC])
    elif name.startswith("_") or (found := _imported("dnnjit.ops.functions").PUBLIC.get(name)) is None:
        raise AttributeError(f"module 'dnnjit' has no attribute {name!r}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
