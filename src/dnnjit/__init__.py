"""Deep-learning primitives in Python, compiled at run time for your shapes and your CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dnnjit import formulas
from dnnjit.api import threadpools  # noqa: F401 (it registers itself)
from dnnjit.api.config import cache_info, config
from dnnjit.api.engine import Engine, Stream
from dnnjit.api.memory import Memory
from dnnjit.api.sparse import Sparse
from dnnjit.compiler.constants import Packed
from dnnjit.core.desc import Desc
from dnnjit.core.errors import Error, InvalidArguments, OutOfMemory, Unimplemented
from dnnjit.expr.node import Expr
from dnnjit.jit.llvm import imported as _imported
from dnnjit.ops.operands import Dropout, Quantized

if TYPE_CHECKING:
    from dnnjit.api.elementwise import binary, eltwise, prelu, select
    from dnnjit.api.images import conv, deconv, lrn, pool, resample
    from dnnjit.api.movement import concat, reduce, reorder, shuffle, sum
    from dnnjit.api.normalization import batch_norm, group_norm, layer_norm, log_softmax, rms_norm, softmax
    from dnnjit.api.primitive import Primitive, plan
    from dnnjit.api.products import gemm, grouped_matmul, inner_product, matmul, pack

__version__ = "0.1.0"
__all__ = [
    "Desc",
    "Dropout",
    "Engine",
    "Error",
    "Expr",
    "InvalidArguments",
    "Memory",
    "OutOfMemory",
    "Packed",
    "Primitive",
    "Quantized",
    "Sparse",
    "Stream",
    "Unimplemented",
    "batch_norm",
    "binary",
    "cache_info",
    "concat",
    "config",
    "conv",
    "deconv",
    "eltwise",
    "formulas",
    "gemm",
    "group_norm",
    "grouped_matmul",
    "inner_product",
    "layer_norm",
    "log_softmax",
    "lrn",
    "matmul",
    "pack",
    "plan",
    "pool",
    "prelu",
    "reduce",
    "reorder",
    "resample",
    "rms_norm",
    "select",
    "shuffle",
    "softmax",
    "sum",
]

# Names that are imported on first use, which keeps `import dnnjit` short: each one's module, or None if it is one.
_LAZY: dict[str, str | None] = {
    **dict.fromkeys(("binary", "eltwise", "prelu", "select"), "api.elementwise"),
    **dict.fromkeys(("conv", "deconv", "lrn", "pool", "resample"), "api.images"),
    **dict.fromkeys(("concat", "reduce", "reorder", "shuffle", "sum"), "api.movement"),
    **dict.fromkeys(
        ("batch_norm", "group_norm", "layer_norm", "log_softmax", "rms_norm", "softmax"), "api.normalization"
    ),
    **dict.fromkeys(("Primitive", "plan"), "api.primitive"),
    **dict.fromkeys(("gemm", "grouped_matmul", "inner_product", "matmul", "pack"), "api.products"),
    "effective_isa": "api.machine",
    "export": "api.exporting",
    "ukernel": None,
    "quantize": "api.quantization",
    "dequantize": "api.quantization",
    "attention": "api.attention",
    "gated_mlp": "api.attention",
    "gather": "api.indexing",
    "scatter": "api.indexing",
    **dict.fromkeys(
        ("arange", "argmax", "argmin", "cast", "cumsum", "full", "iota", "pad", "safe_softmax"), "api.tensors"
    ),
    "Graph": "api.graph",
    "LogicalTensor": "api.opset.tensors",
    "Op": "api.opset.network",
    "Partition": "api.opset.partitions",
    "compile": "api.graph",
    "traced": "api.tracing.recording",
    "backward": None,
    "dropout": "api.random",
    "rnn": "api.recurrent",
    "vjp": "api.vjp",
}
__all__ += [name for name in _LAZY if name not in __all__]


def __getattr__(name: str) -> Any:
    if name == "onnx":  # it needs an extra, so it is not in `__all__`
        return import_module("dnnjit.onnx")
    if name not in _LAZY:
        raise AttributeError(f"module 'dnnjit' has no attribute {name!r}")
    module = _imported(f"dnnjit.{_LAZY[name] or name}")
    globals()[name] = found = getattr(module, name) if _LAZY[name] else module
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
