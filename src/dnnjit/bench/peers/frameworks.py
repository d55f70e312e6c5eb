"""What the NumPy, PyTorch and ONNX Runtime peers share."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from dnnjit.bench.call import Call
from dnnjit.bench.dtypes import NAMES
from dnnjit.bench.errors import Unsupported

K = TypeVar("K")
T = TypeVar("T")


def require_floats(call: Call, types: Collection[str]) -> None:
    """These peers take unquantized operands that all have one of `types`, and no dropout or given statistics."""
    operands = [*call.given[call.op == "select" :], call.dst]
    used = {NAMES[operand.values.dtype] for operand in operands}
    if len(used) > 1 or not used <= set(types) or any(operand.is_quantized for operand in operands):
        raise Unsupported("these data types")
    if call.dropout or "variance" in call.options:
        raise Unsupported("dropout or given statistics")
    if not call.given:
        raise Unsupported(call.op)


def lookup(table: Mapping[K, T], key: K) -> T:
    if key not in table:
        raise Unsupported(str(key))
    return table[key]
