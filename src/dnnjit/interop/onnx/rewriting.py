"""What is done to a model once, as it is loaded."""

from collections import Counter
from dataclasses import replace
from math import isclose, prod, sqrt
from typing import Any

import numpy as np
from onnx import TensorProto

from dnnjit.api.products import pack
from dnnjit.compiler.constants import Packed
from dnnjit.core.dtypes import F32, U4, as_dtype
from dnnjit.core.errors import Unimplemented
from dnnjit.core.view import ceil_div
from dnnjit.interop.onnx.model import Model, Node
from dnnjit.interop.onnx.reading import unpacked_bits
from dnnjit.interop.onnx.rules import INTERNAL, blamed_on
from dnnjit.interop.weights import quantized_weights
from dnnjit.ops.operands import Quantized


def rewritten(model: Model, weights: str | None) -> Model:
    constants = dict(model.constants)
    patterns = _Patterns(model)
    tries = patterns.gelu, patterns.real_product, patterns.masked_softmax, patterns.scaled_product
    nodes = [next(filter(None, (each(node) for each in tries)), node) for node in model.nodes]
    for number, node in enumerate(nodes):
        with blamed_on(node):
            if node.operator == "com.microsoft.MatMulNBits":
                nodes[number] = _narrow_product(node, constants)
            elif node.body:
                nodes[number] = replace(node, body=replace(node.body, model=rewritten(node.body.model, weights)))
            elif weights and node.operator in ("MatMul", "Gemm"):
                nodes[number] = _quantized_product(node, constants, weights)
    needed, kept = {port.name for port in model.outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            kept.append(node)
    return replace(model, nodes=kept[::-1], constants={name: constants[name] for name in constants if name in needed})


class _Patterns:
    """Each method takes a pattern's last node, and gives one that stands for it all, or None."""

    def __init__(self, model: Model) -> None:
        self._constants = model.constants
        self._makers = {node.outputs[0]: node for node in model.nodes}
        self._readers = Counter(name for node in model.nodes for name in node.inputs)

    def _operands(self, name: str, operator: str) -> tuple[str, ...]:
        node = self._makers.get(name)
        return node.inputs if node and node.operator == operator else ()

    def _is(self, name: str, value: float) -> bool:
        constant = self._constants.get(name)
        if constant is None or constant.ndim or not as_dtype(constant.dtype).is_float:
            return False
        return isclose(float(np.asarray(constant)), value, rel_tol=1e-6)

    def _beside(self, operands: tuple[str, ...], value: float) -> str:
        """The operand beside a constant of this value, or the empty name."""
        pairs = (operands, operands[::-1]) if len(operands) == 2 else ()
        return next((first for first, second in pairs if self._is(second, value)), "")

    def _is_twice_normal(self, name: str, x: str) -> bool:
        """Whether it is 1 + erf(x / sqrt(2))."""
        for scaled in self._operands(self._beside(self._operands(name, "Add"), 1), "Erf"):
            quotient = self._operands(scaled, "Div")
            if len(quotient) == 2 and quotient[0] == x and self._is(quotient[1], sqrt(2)):
                return True
            return self._beside(self._operands(scaled, "Mul"), sqrt(0.5)) == x
        return False

    def gelu(self, node: Node) -> Node | None:
        """x * (1 + erf(x / sqrt(2))) * 0.5 in any order. The activation's own formula does not cancel."""
        if node.operator != "Mul" or len(node.inputs) != 2:
            return None
        for inner, outer in (node.inputs, node.inputs[::-1]):
            factors = [*self._operands(inner, "Mul"), outer]
            others = [name for name in factors if not self._is(name, 0.5)]
            for x, rest in (others, others[::-1]) if (len(factors), len(others)) == (3, 2) else ():
                if x and self._is_twice_normal(rest, x):
                    return replace(node, operator="Gelu", inputs=(x,), attributes={})
        return None

    def masked_softmax(self, node: Node) -> Node | None:
        """A softmax whose NaNs become zeros is how PyTorch exports attention to rows that are wholly masked."""
        if node.operator != "Where" or len(node.inputs) != 3:
            return None
        test, zero, weights = node.inputs
        scores = self._operands(weights, "Softmax")
        if not scores or self._operands(test, "IsNaN") != (weights,) or not self._is_zero(zero):
            return None
        is_masked_product = any(self._operands(term, "MatMul") for term in self._operands(scores[0], "Add"))
        if not is_masked_product or self._readers[weights] != 2:
            return None
        attributes = self._makers[weights].attributes
        return replace(node, operator=f"{INTERNAL}SafeSoftmax", inputs=scores, attributes=attributes)

    def _is_zero(self, name: str) -> bool:
        constant = self._constants.get(name)
        return constant is not None and constant.shape in ((), (1,)) and not np.asarray(constant).any()

    def scaled_product(self, node: Node) -> Node | None:
        """PyTorch exports attention with the root of the scale on both the queries and the keys."""
        if node.operator != "MatMul":
            return None
        factors = tuple(factor for name in node.inputs for factor in self._operands(name, "Mul"))
        if len(factors) != 4 or any(self._readers[name] > 1 for name in node.inputs):
            return None
        return replace(node, operator=f"{INTERNAL}ScaledMatMul", inputs=factors)

    def real_product(self, node: Node) -> Node | None:
        """An integer product that is only cast to f32 is stored as that, so its epilogue needs no f64."""
        if node.operator != "Cast" or node.attributes.get("to") != TensorProto.FLOAT:
            return None
        product = self._makers.get(node.inputs[0])
        if product and product.operator in ("MatMulInteger", "ConvInteger") and self._readers[node.inputs[0]] == 1:
            return replace(product, outputs=node.outputs, attributes=product.attributes | {"out_dtype": F32})
        return None


def _narrow_product(node: Node, constants: dict[str, Any]) -> Node:
    """MatMulNBits with its weights as one `Quantized` constant of shape (K, N)."""
    x, *parts, order, bias = (*node.inputs, "", "", "")[:6]
    depth, columns, block = (node.attributes[name] for name in ("k", "n", "block_size"))
    bits, name = node.attributes.get("bits", 4), f"{node.outputs[0]}\0weights"
    if order or bits not in (2, 4, 8) or not all(part in constants for part in parts if part):
        raise Unimplemented("use constant weights, scales and zero points, of 2, 4 or 8 bits, without g_idx")
    codes, scale, zero_point = (np.asarray(constants[part]) if part else None for part in parts)
    blocks, dtype = ceil_div(depth, block), np.uint8 if bits == 8 else U4.numpy
    assert codes is not None and scale is not None
    if codes.dtype != np.uint8 or codes.size * 8 != prod((columns, blocks, block, bits)):
        raise ValueError(f"B is {codes.dtype} of shape {codes.shape}, which does not fit K, N and block_size")

    def fields(packed: np.ndarray, count: int) -> np.ndarray:
        return unpacked_bits(packed.reshape(columns, -1), bits)[:, :count].view(dtype).T

    zero: Any = 1 << bits - 1
    if zero_point is not None:
        zero = fields(zero_point, blocks) if zero_point.dtype == np.uint8 else zero_point.reshape(columns, blocks).T
    constants[name] = pack(Quantized(fields(codes, depth), scale.reshape(columns, blocks).T, zero, group=(block, 1)))
    return replace(node, inputs=(x, name, "", "", "", bias))


def _quantized_product(node: Node, constants: dict[str, Any], scheme: str) -> Node:
    x, w, *rest = node.inputs
    packed, is_transposed = constants.get(w), bool(node.attributes.get("transb"))
    if not isinstance(packed, Packed) or packed.ndim != 2 or not as_dtype(packed.dtype).is_float:
        return node
    if (name := f"{w}\0{is_transposed}") not in constants:
        constants[name] = quantized_weights(np.asarray(packed).T if is_transposed else np.asarray(packed), scheme)
    attributes = {key: value for key, value in node.attributes.items() if key != "transb"}
    return replace(node, inputs=(x, name, *rest), attributes=attributes)
