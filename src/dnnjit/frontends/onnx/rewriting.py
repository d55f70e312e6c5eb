"""What is done to a model once, as it is loaded."""

from collections import defaultdict
from dataclasses import replace
from math import prod, sqrt

import numpy as np
from onnx import TensorProto

from dnnjit.compiler.constants import Packed
from dnnjit.core.dtypes import F32, F64, U4, as_dtype
from dnnjit.core.errors import Unimplemented
from dnnjit.core.view import ceil_div
from dnnjit.frontends.common.weights import quantized_weights
from dnnjit.frontends.onnx.model import Model, Node
from dnnjit.frontends.onnx.reading import unpacked_bits
from dnnjit.frontends.onnx.rules import INTERNAL, blamed_on
from dnnjit.ops.operands import Quantized
from dnnjit.storage.packing import pack


def rewritten(model: Model, weights: str | None) -> Model:
    constants = dict(model.constants)
    patterns = _Patterns(model)
    tries = patterns.gelu, patterns.float_product, patterns.masked_softmax, patterns.softmax_shift
    nodes = [next(filter(None, (each(node) for each in tries)), node) for node in model.nodes]
    for number, node in enumerate(nodes):
        with blamed_on(node):
            if node.operator == "com.microsoft.MatMulNBits":
                nodes[number] = _n_bit_product(node, constants)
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
        self._producers = {node.outputs[0]: node for node in model.nodes}
        self._readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in (*model.nodes, Node("", "", tuple(port.name for port in model.outputs), (), {})):  # and the caller
            for name in node.inputs:
                self._readers[name].append(node)

    def _only_reader(self, name: str, operator: str) -> Node | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and readers[0].operator == operator else None

    def _operands(self, name: str, operator: str) -> tuple[str, ...]:
        node = self._producers.get(name)
        return node.inputs if node and node.operator == operator else ()

    def _is(self, name: str, value: float) -> bool:
        constant = self._constants.get(name)
        if constant is None or constant.ndim or as_dtype(constant.dtype) not in (F32, F64):
            return False
        return bool(abs(float(np.asarray(constant)) - value) <= value * np.finfo(constant.dtype).eps)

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
        """x * (1 + erf(x / sqrt(2))) * 0.5 in any order. The activation's own expression does not cancel."""
        if node.operator != "Mul" or len(node.inputs) != 2:
            return None
        for inner, outer in (node.inputs, node.inputs[::-1]):
            factors = [*self._operands(inner, "Mul"), outer]
            others = [name for name in factors if not self._is(name, 0.5)]
            for x, rest in (others, others[::-1]) if (len(factors), len(others)) == (3, 2) else ():
                if x and self._is_twice_normal(rest, x):
                    attributes = {"halves_last": outer not in others}
                    return replace(node, operator=f"{INTERNAL}SpelledGelu", inputs=(x,), attributes=attributes)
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
        if not is_masked_product or len(self._readers[weights]) != 2:
            return None
        attributes = self._producers[weights].attributes
        return replace(node, operator=f"{INTERNAL}SafeSoftmax", inputs=scores, attributes=attributes)

    def _is_zero(self, name: str) -> bool:
        constant = self._constants.get(name)
        return constant is not None and constant.shape in ((), (1,)) and not any(np.asarray(constant).tobytes())

    def softmax_shift(self, node: Node) -> Node | None:
        """The maximum in a spelled-out softmax. It fuses if it keeps any NaN, which reaches every weight anyway."""
        if node.operator != "ReduceMax" or not (difference := self._only_reader(node.outputs[0], "Sub")):
            return None
        power = self._only_reader(difference.outputs[0], "Exp")
        readers = {each.operator: each for each in self._readers[power.outputs[0]]} if power else {}
        if not power or len(self._readers[power.outputs[0]]) != 2 or readers.keys() != {"ReduceSum", "Div"}:
            return None
        total, quotient = readers["ReduceSum"], readers["Div"]
        is_softmax = difference.inputs[0] == node.inputs[0] and quotient.inputs == (power.outputs[0], total.outputs[0])
        if not is_softmax or not self._kept_axes(node) or self._kept_axes(node) != self._kept_axes(total):
            return None
        return replace(node, operator=f"{INTERNAL}ShiftOfSoftmax")

    def _kept_axes(self, reduction: Node) -> object:
        """What it reduces to size 1, where that is known."""
        given = self._constants.get(reduction.inputs[-1]) if len(reduction.inputs) > 1 else None
        axes = reduction.attributes.get("axes") if given is None else np.asarray(given).tolist()
        return reduction.attributes.get("keepdims", 1) and axes

    def float_product(self, node: Node) -> Node | None:
        """An integer product that is only cast to f32 is stored as that, so its epilogue needs no f64."""
        if node.operator != "Cast" or node.attributes.get("to") != TensorProto.FLOAT:
            return None
        product = self._producers.get(node.inputs[0])
        is_integer = product and product.operator in ("MatMulInteger", "ConvInteger")
        if product and is_integer and self._only_reader(node.inputs[0], "Cast"):
            return replace(product, outputs=node.outputs, attributes=product.attributes | {"out_dtype": F32})
        return None


def _n_bit_product(node: Node, constants: dict[str, Packed | Quantized]) -> Node:
    """MatMulNBits with its weights as one `Quantized` constant of shape (K, N)."""
    x, *parts, order, bias = (*node.inputs, "", "", "")[:6]
    k, columns, block = (node.attributes[name] for name in ("k", "n", "block_size"))
    bits, name = node.attributes.get("bits", 4), f"{node.outputs[0]}\0weights"
    if order or bits not in (2, 4, 8) or not all(part in constants for part in parts if part):
        raise Unimplemented("use constant weights, scales and zero points, of 2, 4 or 8 bits, without g_idx")
    codes, scale, zero_point = (np.asarray(constants[part]) if part else None for part in parts)
    blocks, dtype = ceil_div(k, block), np.uint8 if bits == 8 else U4.numpy
    assert codes is not None and scale is not None
    if codes.dtype != np.uint8 or codes.size * 8 != prod((columns, blocks, block, bits)):
        raise ValueError(f"B is {codes.dtype} of shape {codes.shape}, which does not fit K, N and block_size")

    def fields(packed: np.ndarray, count: int) -> np.ndarray:
        return unpacked_bits(packed.reshape(columns, -1), bits)[:, :count].view(dtype).T

    zero: int | np.ndarray = 1 << bits - 1
    if zero_point is not None:
        zero = fields(zero_point, blocks) if zero_point.dtype == np.uint8 else zero_point.reshape(columns, blocks).T
    constants[name] = pack(Quantized(fields(codes, k), scale.reshape(columns, blocks).T, zero, group=(block, 1)))
    return replace(node, inputs=(x, name, "", "", "", bias))


def _quantized_product(node: Node, constants: dict[str, Packed | Quantized], scheme: str) -> Node:
    x, w, *rest = node.inputs
    packed, is_transposed = constants.get(w), bool(node.attributes.get("transb"))
    if not isinstance(packed, Packed) or packed.ndim != 2 or not as_dtype(packed.dtype).is_float:
        return node
    if (name := f"{w}\0{is_transposed}") not in constants:
        constants[name] = quantized_weights(np.asarray(packed).T if is_transposed else np.asarray(packed), scheme)
    attributes = {key: value for key, value in node.attributes.items() if key != "transb"}
    return replace(node, inputs=(x, name, *rest), attributes=attributes)
