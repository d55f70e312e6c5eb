"""An ONNX graph as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from dnnjit.core import dtypes
from dnnjit.core.errors import Unimplemented
from dnnjit.core.pickles import ByState

TYPES: dict[int, dtypes.DType] = {
    TensorProto.FLOAT: dtypes.F32,
    TensorProto.DOUBLE: dtypes.F64,
    TensorProto.FLOAT16: dtypes.F16,
    TensorProto.BFLOAT16: dtypes.BF16,
    TensorProto.FLOAT8E4M3FN: dtypes.E4M3,
    TensorProto.FLOAT8E5M2: dtypes.E5M2,
    TensorProto.FLOAT4E2M1: dtypes.E2M1,
    TensorProto.INT64: dtypes.S64,
    TensorProto.INT32: dtypes.S32,
    TensorProto.INT8: dtypes.S8,
    TensorProto.UINT8: dtypes.U8,
    TensorProto.INT4: dtypes.S4,
    TensorProto.UINT4: dtypes.U4,
    TensorProto.BOOL: dtypes.BOOL,
}


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"


def element_type(code: int, owner: str = "the result") -> np.dtype:
    if code not in TYPES:
        raise Unimplemented(f"{owner} has the type {type_name(code)}; use one of {', '.join(map(type_name, TYPES))}")
    return TYPES[code].numpy


@dataclass(frozen=True)
class Port(ByState):
    """An input or output. A dimension is a number, a name, or None, and `shape` is None if no rank is declared."""

    name: str
    shape: list[int | str | None] | None
    code: int

    @property
    def type(self) -> str:
        """As ONNX Runtime spells it."""
        return f"tensor({type_name(self.code)})"

    @property
    def dtype(self) -> np.dtype:
        return element_type(self.code, self.name)


@dataclass(frozen=True)
class Node(ByState):
    operator: str  # with its domain before it, unless that is ONNX's own
    name: str
    inputs: tuple[str, ...]  # an empty name is an operand that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # by their names in lower case
    guards: tuple[tuple[str, bool], ...] = ()  # for each If around it, outermost first: its condition, and the branch
    body: "Body | None" = None  # of a Loop or a Scan

    def __str__(self) -> str:
        return f"{self.operator} {self.name or self.outputs[0]!r}"


@dataclass(frozen=True)
class Model(ByState):
    """`nodes` are in an order in which they can run."""

    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    constants: dict[str, Any]  # each a `Packed`, or a `Quantized` of them
    opset: int


@dataclass(frozen=True, eq=False)
class Body(ByState):
    """What a Loop or Scan repeats. Its inputs match the node's, and end with the outer values that it reads.

    Its first outputs replace the `carried` inputs for the next iteration, and the others are stacked. A Scan takes a
    slice of each `scanned` input. A Loop carries its condition too.
    """

    model: Model
    carried: range
    scanned: range = range(0)
