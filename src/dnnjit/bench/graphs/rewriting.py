"""A graph's JSON, changed as a case's flags ask."""

from collections.abc import Iterator, Mapping
from typing import Any

from dnnjit.bench.syntax.cases import Case
from dnnjit.core.errors import InvalidArguments
from dnnjit.frontends.graph_api.network import KINDS
from dnnjit.frontends.graph_api.serial import UNKNOWN

Record = dict[str, Any]

_FLOATS = ("f32", "bf16", "f16")
# The ports that keep f32 under a narrower --dt, from the first such input and the first such output on.
_STATISTICS = {
    **dict.fromkeys(("BatchNormInference", "BatchNormForwardTraining", "LayerNorm", "GroupNorm", "RMSNorm"), (1, 1)),
    **dict.fromkeys(("BatchNormTrainingBackward", "LayerNormBackward"), (2, 1)),
    "SoftMax": (1, 1),
    "Dropout": (1, 1),
}
# The inputs that have a minibatch, where that is not only the first.
_BATCHED = {
    **dict.fromkeys(("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference"), (0, 1)),
    **dict.fromkeys(("GreaterEqual", "ConvolutionBackwardWeights", "ConvTransposeBackwardWeights"), (0, 1)),
    **dict.fromkeys(("ConvolutionBackwardData", "ConvTransposeBackwardData"), (0,)),
    "LayerNormBackward": (0, 1, 2, 3),
    "PReLUBackward": (0, 2),
    "Select": (0, 1, 2),
    "Concat": tuple(range(64)),
    "StaticReshape": (),
}


def tensors(graph: Record) -> Iterator[Record]:
    """Every mention of every tensor."""
    return (tensor for op in graph["graph"] for tensor in (*op["inputs"], *op["outputs"]))


def producers(graph: Record) -> dict[int, Record]:
    return {tensor["id"]: op for op in graph["graph"] for tensor in op["outputs"]}


def _known(flag: str, changes: Mapping[int, object], ids: set[int], what: str) -> None:
    if strangers := changes.keys() - ids:
        raise InvalidArguments(f"--{flag}: the graph has no {what} {min(strangers)}; its ids are {sorted(ids)[:20]}")


def _strides(shape: tuple[int, ...], layout: str | tuple[int, ...] | None) -> list[int]:
    letters = "abcdefghijkl"[: len(shape)]
    if isinstance(layout, tuple) and len(layout) == len(shape):
        return list(layout)
    if isinstance(layout, tuple) or sorted(layout or letters) != list(letters):
        raise InvalidArguments(f"--in-shapes: the layout {layout} does not suit the shape {shape}")
    strides, step = [0] * len(shape), 1
    for axis in map(letters.index, reversed(layout or letters)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


def _tag(tensor: Record) -> str | None:
    shape, strides = tensor["shape"], tensor["stride"]
    if len(strides) != len(shape) or UNKNOWN in strides:
        return None
    return "".join("abcdefghijkl"[axis] for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]))


def _remove(graph: Record, op: Record) -> None:
    """Its readers take its one input, or the one that another op makes."""
    made = producers(graph)
    sources = op["inputs"] if len(op["inputs"]) == 1 else [t for t in op["inputs"] if t["id"] in made]
    if len(sources) != 1 or len(op["outputs"]) != 1:
        raise InvalidArguments(f"--op-kind: op {op['id']} cannot be removed, since no one input stands for its result")
    graph["graph"].remove(op)
    for other in graph["graph"]:
        other["inputs"] = [dict(sources[0]) if t["id"] == op["outputs"][0]["id"] else t for t in other["inputs"]]


def _attribute(op: Record, name: str, text: str) -> Record:
    known = KINDS[op["kind"]].attributes
    if name not in known:
        raise InvalidArguments(f"--op-attrs: {op['kind']} has no attribute {name}; it has {', '.join(known) or 'none'}")
    kind = known[name].type
    read = {"s64": int, "f32": float, "string": str}.get(kind.removesuffix("[]"), lambda t: ("0", "1").index(t))
    try:
        text = {"true": "1", "false": "0"}.get(text, text)
        return {"type": kind, "value": list(map(read, text.split("x"))) if kind.endswith("[]") else read(text)}
    except ValueError:
        raise InvalidArguments(f"--op-attrs: {name} is '{text}', but its type is {kind}") from None


def _rewrite_ops(graph: Record, case: Case) -> None:
    ops = {op["id"]: op for op in graph["graph"]}
    for flag in ("op-kind", "op-attrs"):
        _known(flag, case[flag], set(ops), "op")
    for id, kind in case["op-kind"].items():
        if kind == "undef":
            _remove(graph, ops[id])
        elif kind not in KINDS:
            raise InvalidArguments(f"--op-kind: '{kind}' is not a kind of op")
        else:
            attributes = {name: value for name, value in ops[id]["attrs"].items() if name in KINDS[kind].attributes}
            ops[id].update(kind=kind, attrs=attributes)
    for id, changes in case["op-attrs"].items():
        for name, text in changes.items():
            ops[id]["attrs"].pop(name, None)
            if text != "undef":
                ops[id]["attrs"][name] = _attribute(ops[id], name, text)


def _retype(graph: Record, wanted: str | Mapping[int, str]) -> None:
    if isinstance(wanted, str):
        wide = set()
        for op in graph["graph"]:
            for ports, first in zip((op["inputs"], op["outputs"]), _STATISTICS.get(op["kind"], ())):
                wide |= {tensor["id"] for tensor in ports[first:]}
        wanted = {t["id"]: wanted for t in tensors(graph) if t["dtype"] in _FLOATS and t["id"] not in wide}
    _known("dt", wanted, {tensor["id"] for tensor in tensors(graph)}, "tensor")
    for tensor in tensors(graph):
        tensor["dtype"] = wanted.get(tensor["id"], tensor["dtype"])


def _batched(graph: Record) -> set[int]:
    """The graph's inputs that have a minibatch. Dequantized weights have none."""
    made, found = producers(graph), set()
    for op in graph["graph"]:
        ports = _BATCHED.get(op["kind"], (0, 1) if op["kind"].endswith("Backward") else (0,))
        is_read = any(t["id"] == out["id"] for out in op["outputs"] for o in graph["graph"] for t in o["inputs"])
        if is_read and op["kind"].endswith(("Dequantize", "TypeCast")):
            continue
        for port, tensor in enumerate(op["inputs"]):
            while tensor["id"] in made and made[tensor["id"]]["kind"].endswith(("Dequantize", "TypeCast")):
                tensor = made[tensor["id"]]["inputs"][0]
            shape, first = tensor["shape"], op["inputs"][0]["shape"]
            is_alike = bool(shape) and len(shape) == len(first) and shape[0] == first[0]
            is_stack = op["kind"] == "MatMul" and port == 1 and len(shape) > 2 and is_alike and shape[0] > 1
            is_broadcast = port and not is_alike and op["kind"] != "LayerNormBackward"
            if is_stack or (port in ports and shape and not is_broadcast):
                found.add(tensor["id"])
    return found - made.keys()


def _reshape(graph: Record, case: Case) -> None:
    made, read = producers(graph), {tensor["id"] for op in graph["graph"] for tensor in op["inputs"]}
    ends = {op["inputs"][0]["id"] for op in graph["graph"] if op["kind"] == "End"}
    _known("in-shapes", case["in-shapes"], (read ^ made.keys()) | ends, "input or output")
    batched = _batched(graph) if case["mb"] else set()
    for tensor in tensors(graph):
        id, old = tensor["id"], tuple(tensor["shape"])
        shape, layout = case["in-shapes"].get(id, (None, _tag(tensor)))
        if id in made and id not in case["in-shapes"]:
            tensor["shape"] = [UNKNOWN]  # it is inferred, and keeps the order of its strides
        elif id in case["in-shapes"] or id in batched:
            shape = old if shape is None else shape
            shape = (case["mb"], *shape[1:]) if id in batched and shape else shape
            tensor.update(shape=list(shape), stride=_strides(shape, layout), layout_type="strided")
    for op in graph["graph"] if case["mb"] else ():
        for name in op["attrs"].keys() & {"src_shape", "dst_shape"}:
            op["attrs"][name]["value"] = [case["mb"], *op["attrs"][name]["value"][1:]]


def rewrite(graph: Record, case: Case) -> None:
    """`graph` is what `Graph.to_json` writes, so every field is there."""
    _rewrite_ops(graph, case)
    _retype(graph, case["dt"])
    _known("tensor-property", case["tensor-property"], {tensor["id"] for tensor in tensors(graph)}, "tensor")
    for tensor in tensors(graph):
        tensor["property_type"] = case["tensor-property"].get(tensor["id"], tensor["property_type"])
    if case["in-shapes"] or case["mb"] or case["op-attrs"] or case["op-kind"]:
        _reshape(graph, case)
    if "attr-fpmath" in case.chosen:
        graph["fpmath_mode"] = case["attr-fpmath"]
