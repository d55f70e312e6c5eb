"""Data for a graph's inputs, chosen by what reads each so that every value on the way stays near 1."""

import math
from collections.abc import Iterator

import numpy as np

from dnnjit.bench.dtypes import DTYPES, is_integer, limits, store
from dnnjit.bench.graphs.rewriting import Record
from dnnjit.bench.oracles.graphs.estimates import attributes

_CONVERSIONS = ("Dequantize", "DynamicDequantize", "TypeCast", "StaticReshape", "StaticTranspose", "Reorder")
_POSITIVE = {
    *((kind, 0) for kind in ("Log", "Sqrt", "SqrtBackward", "Pow", "Reciprocal")),
    *(("Divide", 1), ("BatchNormInference", 4), ("BatchNormForwardTraining", 2)),
    *(("BatchNormTrainingBackward", 3), ("LayerNormBackward", 3)),
}
CHUNK = 1 << 20  # elements that are drawn at once


def _readers(graph: Record, id: int) -> Iterator[tuple[Record, int]]:
    """Each op that reads a tensor, or a conversion of it, and at which port."""
    waiting = [id]
    while waiting:
        id = waiting.pop()
        for op in graph["graph"]:
            for port in (port for port, tensor in enumerate(op["inputs"]) if tensor["id"] == id):
                yield op, port
                waiting += [op["outputs"][0]["id"]] if op["kind"] in _CONVERSIONS and not port else []


def _holds_probabilities(graph: Record, id: int) -> bool:
    maker = next((op for op in graph["graph"] if op["outputs"] and op["outputs"][0]["id"] == id), None)
    if maker is not None and maker["kind"] in (*_CONVERSIONS, "Quantize"):
        return _holds_probabilities(graph, maker["inputs"][0]["id"])
    return maker is not None and maker["kind"] == "SoftMax"


def _spread(graph: Record, uses: list[tuple[Record, int]], shape: list[int]) -> float:
    """Weights shrink with the length of their sums, unless those are averages."""
    for op, port in uses:
        if op["kind"] == "MatMul" and port == 1 and shape and not _holds_probabilities(graph, op["inputs"][0]["id"]):
            return max(1, shape[-1 if attributes(op).get("transpose_b") or len(shape) == 1 else -2]) ** -0.5
        if op["kind"].startswith("Conv") and port == 1 and not op["kind"].endswith("Weights"):
            return max(1, math.prod(shape) // max([1, *shape])) ** -0.5
    return 1.0


def _distribution(graph: Record, tensor: Record) -> tuple[float, float]:
    """The least and the greatest value."""
    uses, shape = list(_readers(graph, tensor["id"])), tensor["shape"]
    roles, (first, _) = {(op["kind"], port) for op, port in uses}, uses[0]
    low, high = limits(DTYPES[tensor["dtype"]])
    if ("Dropout", 3) in roles:
        return 0.25, 0.25
    if roles & {("Dropout", 1), ("Dropout", 2)}:
        return 1, 2**40
    if roles & {("DynamicDequantize", 1), ("DynamicQuantize", 1)}:
        source = first["inputs"][0]
        size = _spread(graph, list(_readers(graph, source["id"])), source["shape"])
        size /= 4 if "4" in source["dtype"] else 64
        return size / 2, size
    if ("DynamicDequantize", 2) in roles:
        middle = 0 if first["inputs"][0]["dtype"][0] != "u" else 8 if "4" in first["inputs"][0]["dtype"] else 128
        return max(low, min(middle, high) - 2), min(high, middle + 2)
    if first["kind"] == "Dequantize":
        zero_point, reach = np.mean(attributes(first).get("zps") or [0]), 2 * _spread(graph, uses, shape)
        reach = max(reach / max(1e-30, *map(abs, attributes(first)["scales"])), 2)
        return max(low, zero_point - reach), min(high, zero_point + reach)
    if is_integer(DTYPES[tensor["dtype"]]):
        return max(low, -128 if shape else 0), min(high, 255 if shape else 8)
    if ("ReduceProd", 0) in roles:
        return 0.875, 1.125
    if math.prod(shape) == 1 and roles & {("Select", 1), ("Select", 2)} and len(graph["graph"]) > 1:
        return -math.inf, -math.inf
    if roles & _POSITIVE or math.prod(shape) == 1:
        return 0.5, 2
    return -2 * _spread(graph, uses, shape), 2 * _spread(graph, uses, shape)


def fill(graph: Record, tensor: Record, array: np.ndarray) -> None:
    """The same values on every run."""
    rng = np.random.default_rng(tensor["id"])
    low, high = (0, 0) if array.dtype == bool else _distribution(graph, tensor)
    values = np.empty(array.size, array.dtype)
    for start in range(0, array.size, CHUNK):
        draws = rng.random(min(CHUNK, array.size - start), np.float32)
        if array.dtype == bool:
            values[start : start + CHUNK] = draws < 0.6
        else:
            values[start : start + CHUNK] = store(low + draws * (high - low if low < high else 0), array.dtype)
    array[...] = values.reshape(array.shape)
