"""A graph in oneDNN's JSON form, computed op by op in float64 with a bound on each value's error."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from graphlib import TopologicalSorter
from operator import itemgetter
from typing import Any

import numpy as np

from dnnjit.bench.dtypes import DTYPES, epsilon, store
from dnnjit.bench.oracles import NARROW_MATH
from dnnjit.bench.oracles.bounds import compare
from dnnjit.bench.oracles.graphs import elements, layers
from dnnjit.bench.oracles.graphs.estimates import ROOTS, Estimate, attributes

__all__ = ["attributes", "check"]

Record = dict[str, Any]
Held = Callable[[Estimate, str], Estimate]  # a value as a tensor of the named type holds it
RULES = elements.RULES | layers.RULES
LARGE = 1 << 21  # elements: more than these are computed and compared in parts, where they can be
MOST_GAIN = 0.015  # how far the scale of a whole output may be off: a few roundings of a bf16 factor
_EXACT = ("GenIndex", "GreaterEqual", "Select", "Reorder", "StaticReshape", "StaticTranspose", "TypeCast", "Concat")
_BY_ELEMENT = ("Add", "Subtract", "Multiply", "Divide", "Select", "Reorder", "TypeCast", "Exp", "Tanh", "MatMul")


def _in_order(graph: Record) -> list[Record]:
    """Depth first, so that few large values are alive at once."""
    ops = {op["id"]: op for op in graph["graph"]}
    made = {tensor["id"]: op["id"] for op in ops.values() for tensor in op["outputs"]}
    sorter = TopologicalSorter({id: [made[t["id"]] for t in op["inputs"] if t["id"] in made] for id, op in ops.items()})
    sorter.prepare()
    ready, ordered = list[int](), []
    while sorter.is_active():
        ready += reversed(sorter.get_ready())
        ordered.append(ops[ready.pop()])
        sorter.done(ordered[-1]["id"])
    return ordered


def _outputs(
    graph: Record, inputs: Mapping[int, np.ndarray], wanted: Container[int], held: Held = Estimate.held_as
) -> Iterator[tuple[int, Estimate]]:
    """Each wanted tensor, before its rounding to its type. `held` gives what its readers find in any other."""
    values = {id: Estimate(array) for id, array in inputs.items()}
    uses = Counter(tensor["id"] for op in graph["graph"] for tensor in op["inputs"])
    mode = NARROW_MATH.get(graph["fpmath_mode"])
    for op in _in_order(graph):
        given = attributes(op) | {"precision": epsilon(DTYPES[mode]) if mode else 0.0}
        results = RULES[op["kind"]](given, *(values[tensor["id"]] for tensor in op["inputs"]))
        for tensor in op["inputs"]:
            uses[tensor["id"]] -= 1
            if not uses[tensor["id"]]:
                del values[tensor["id"]]
        for tensor, result in zip(op["outputs"], [results] if isinstance(results, Estimate) else results):
            if tensor["id"] in wanted:
                yield tensor["id"], result if op["kind"] in _EXACT else result.held_as("f32")
            if uses[tensor["id"]]:
                values[tensor["id"]] = held(result, tensor["dtype"])


def _one_of_batch(graph: Record, arrays: list[np.ndarray]) -> Record | None:
    """The graph for one index of the first axis, if it is large and no op mixes those indices."""
    batch = max(len(array) for array in arrays if array.ndim) if any(array.ndim for array in arrays) else 1
    if batch == 1 or max(array.size for array in arrays) < LARGE:
        return None
    if any(array.size > 1 and (array.ndim < 3 or len(array) != batch) for array in arrays):
        return None
    ops = []
    for op in graph["graph"]:
        given, ranks = attributes(op), {len(t["shape"]) for t in op["inputs"] if np.prod(t["shape"]) > 1}
        if op["kind"] == "StaticReshape" and given["shape"][0] == batch and len(given["shape"]) > 2:
            op = op | {"attrs": op["attrs"] | {"shape": {"value": [1, *given["shape"][1:]]}}}
        elif not (
            (op["kind"] in _BY_ELEMENT and len(ranks) <= 1)
            or (op["kind"] == "SoftMax" and given.get("axis", 1) in (-1, *range(1, 12)))
            or (op["kind"] == "StaticTranspose" and given["order"][:1] == [0])
        ):
            return None
        ops.append(op)
    return graph | {"graph": ops}


def _compared(name: str, got: np.ndarray, expected: Estimate) -> str:
    got = got.view(np.uint8) if got.dtype == bool else got
    if got.size < LARGE or got.shape != expected.shape or len(got) == 1:
        return compare(name, got, expected.bounds)
    step = max(1, len(got) * LARGE // got.size)
    parts = ((at, expected.moved(itemgetter(slice(at, at + step)))) for at in range(0, len(got), step))
    problems = (compare(f"{name}[{at}:]", got[at : at + step], part.bounds) for at, part in parts)
    return next(filter(None, problems), "")


def _has_wide_bounds(graph: Record) -> bool:
    """Where 16-bit floats are quantized on the way, any integer may be off by one, and the bounds allow for all."""
    read = {tensor["id"] for op in graph["graph"] for tensor in op["inputs"]}
    inner = [(op["kind"], t["dtype"]) for op in graph["graph"] for t in op["outputs"] if t["id"] in read]
    return any(dtype in ("bf16", "f16") for _, dtype in inner) and any(kind == "Quantize" for kind, _ in inner)


def _scaled_wrongly(name: str, got: np.ndarray, typical: np.ndarray) -> str:
    """Errors of rounding do not follow the values. An error that does is a wrong factor, however wide the bounds."""
    errors = got.astype(np.float64) - typical
    middle = typical + errors / 2  # either side's own noise would correlate with the errors
    spread = middle - middle.mean()
    terms, energy = errors * spread, (spread * spread).sum()
    if abs(terms.sum()) > MOST_GAIN * energy + ROOTS * np.sqrt((terms * terms).sum()):
        return f"{name} is wrong by a factor of {1 + terms.sum() / energy:.3f} on the whole"
    return ""


def _problems(graph: Record, inputs: Mapping[int, np.ndarray], outputs: Mapping[int, np.ndarray]) -> Iterator[str]:
    for id, value in _outputs(graph, inputs, outputs):
        yield _compared(f"tensor {id}", outputs[id], value)
    for id, value in _outputs(graph, inputs, outputs, Estimate.rounded_to) if _has_wide_bounds(graph) else ():
        if outputs[id].size and outputs[id].dtype != bool:
            yield _scaled_wrongly(f"tensor {id}", outputs[id], store(value.value, outputs[id].dtype).astype(np.float64))


def check(graph: Record, inputs: Mapping[int, np.ndarray], outputs: Mapping[int, np.ndarray]) -> str:
    """Describes the first output that is wrong. Empty where all is well."""
    if (single := _one_of_batch(graph, [*inputs.values(), *outputs.values()])) is not None:
        for i in range(max(len(array) for array in outputs.values())):
            parts = ({id: x[i : i + 1] if x.size > 1 else x for id, x in side.items()} for side in (inputs, outputs))
            if problem := check(single, *parts):
                return f"at {i} of the batch, {problem}"
        return ""
    with np.errstate(all="ignore"):
        return next(filter(None, _problems(graph, inputs, outputs)), "")
