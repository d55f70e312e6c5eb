"""Deep-learning primitives in Python, compiled at run time for your shapes and your CPU."""

from dnnjit import formulas
from dnnjit.api.config import cache_info, config
from dnnjit.api.elementwise import binary, eltwise, prelu, select
from dnnjit.api.images import conv, deconv, lrn, pool, resample
from dnnjit.api.normalization import layer_norm, log_softmax, rms_norm, softmax
from dnnjit.api.products import gemm, inner_product, matmul, pack
from dnnjit.compiler.constants import Packed
from dnnjit.core.errors import Error, InvalidArguments, Unimplemented
from dnnjit.expr.node import Expr
from dnnjit.ops.operands import Dropout, Quantized

__version__ = "0.1.0"
__all__ = [
    "Dropout",
    "Error",
    "Expr",
    "InvalidArguments",
    "Packed",
    "Quantized",
    "Unimplemented",
    "binary",
    "cache_info",
    "config",
    "conv",
    "deconv",
    "eltwise",
    "formulas",
    "gemm",
    "inner_product",
    "layer_norm",
    "log_softmax",
    "lrn",
    "matmul",
    "pack",
    "pool",
    "prelu",
    "resample",
    "rms_norm",
    "select",
    "softmax",
]
