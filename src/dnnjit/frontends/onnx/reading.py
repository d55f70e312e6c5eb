"""From a file to a `Model`. Nothing that the file says is trusted: each size is held against the data that is there."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, TensorProto, helper, inliner, numpy_helper

from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.core.view import MAX_RANK
from dnnjit.frontends.onnx.model import TYPES, Body, Model, Node, Port, element_type
from dnnjit.frontends.onnx.operators import check_supported
from dnnjit.ops.options import describe
from dnnjit.storage.packing import pack

OWN_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7  # before it, broadcasting had other rules
LARGEST_FILE = 2**31  # protobuf's limit
MOST_INLINED = 1 << 20  # nodes: functions that call functions can stand for any number


def read_model(source: object) -> Model:
    proto, folder = _parsed(source)
    versions = [entry.version for entry in proto.opset_import if entry.domain in OWN_DOMAINS]
    if not proto.graph.output or not proto.opset_import:
        raise InvalidArguments("the model has no outputs or no opset: it is truncated, or it is not ONNX")
    opset = max(versions, default=OLDEST_OPSET)
    return _model(_inlined(proto).graph, folder, opset)


def _model(graph: onnx.GraphProto, folder: Path | None, opset: int, is_body: bool = False) -> Model:
    """A body gets a further input for each name that it does not define."""
    tensors: list[tuple[str, TensorProto]] = []
    nodes = list(_flattened(graph, folder, opset, tensors, {}, ()))
    check_supported([node for node in nodes if node.operator != "Constant"])
    if opset < OLDEST_OPSET and any(_has_changed(node.operator, opset) for node in nodes):
        raise Unimplemented(f"the model has opset {opset}; convert it to {OLDEST_OPSET} or later")
    constants = {name: pack(_tensor(tensor, folder)) for name, tensor in tensors}
    inputs = [_port(value, is_input=not is_body) for value in graph.input if value.name not in constants]
    outputs = [_port(value, is_input=False) for value in graph.output]
    if is_body:
        own = {"", *constants, *(port.name for port in inputs), *(name for node in nodes for name in node.outputs)}
        used = [*(name for node in nodes for name in node.inputs), *(port.name for port in outputs)]
        inputs += [Port(name, None, 0) for name in dict.fromkeys(used) if name not in own]
    nodes = _ordered(nodes, [*constants, *(port.name for port in inputs)], outputs)
    constants |= {node.outputs[0]: pack(_constant(node)) for node in nodes if node.operator == "Constant"}
    return Model(inputs, outputs, [node for node in nodes if node.operator != "Constant"], constants, opset)


def _flattened(
    graph: onnx.GraphProto, folder: Path | None, opset: int, tensors: list[tuple[str, TensorProto]],
    names: dict[str, str], guards: tuple[tuple[str, bool], ...],
) -> Iterator[Node]:  # fmt: skip
    """The nodes, with those of an If's branches before it. Its inputs become the condition and both branches' results.

    `names` keeps a branch's own values apart from all others. The initializers are appended to `tensors`.
    """

    def renamed(given: Iterable[str], table: dict[str, str] = names) -> tuple[str, ...]:
        return tuple(table.get(name, name) for name in given)

    if graph.sparse_initializer:
        raise Unimplemented("the model has sparse initializers; store them dense")
    tensors += zip(renamed(tensor.name for tensor in graph.initializer), graph.initializer)
    for proto in graph.node:
        node = _node(proto, folder)
        node = _with_body(node, proto, folder, opset) if node.operator in ("Loop", "Scan") else node
        node = replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs), guards=guards)
        if node.operator != "If":
            yield node
            continue
        branches = {attribute.name: attribute.g for attribute in proto.attribute}
        for name in ("then_branch", "else_branch"):
            branch = branches.get(name)
            if branch is None or len(proto.input) != 1 or not proto.input[0] or len(branch.output) != len(proto.output):
                raise InvalidArguments(f"{node} needs one condition, and a {name} with {len(proto.output)} outputs")
            own = [*(tensor.name for tensor in branch.initializer), *(o for n in branch.node for o in n.output if o)]
            inner = names | {each: f"{each} in {name} of {''.join(node.outputs)}" for each in own}
            guard = node.inputs[0], name == "then_branch"
            yield from _flattened(branch, folder, opset, tensors, inner, (*guards, guard))
            results = renamed((value.name for value in branch.output[: len(node.outputs)]), inner)
            node = replace(node, inputs=(*node.inputs, *results), attributes={})
        yield node


def _with_body(node: Node, proto: onnx.NodeProto, folder: Path | None, opset: int) -> Node:
    attributes = {name: value for name, value in node.attributes.items() if name != "body"}
    graph = next((attribute.g for attribute in proto.attribute if attribute.name == "body"), onnx.GraphProto())
    if node.operator == "Scan" and opset < 9:
        raise Unimplemented(f"{node} has opset {opset}'s batch axis; convert the model to 9 or later")
    given, is_loop = tuple(proto.input), node.operator == "Loop"
    count = 0 if is_loop else attributes.pop("num_scan_inputs", None)
    if not isinstance(count, int) or not (len(given) >= 2 if is_loop else 0 < count <= len(given)):
        raise InvalidArguments(f"{node} has too few inputs, or no valid num_scan_inputs")
    model = _model(graph, folder, opset, is_body=True)
    body = Body(model, range(is_loop, len(given) - count), range(len(given) - count, len(given)))
    ports, outputs = [port.name for port in model.inputs], len(model.outputs)
    fits = ports[: len(given)] == [value.name for value in graph.input] and all(given[2 * is_loop :])
    if not fits or outputs < max(len(body.carried), len(node.outputs) + is_loop):
        raise InvalidArguments(f"{node} needs a body with {len(given)} inputs, and an output for each of its own")
    return replace(node, inputs=(*given, *ports[len(given) :]), attributes=attributes, body=body)


def _has_changed(operator: str, opset: int) -> bool:
    """Whether the operator meant something else in so old an opset."""
    schemas = onnx.defs
    return not schemas.has(operator, OLDEST_OPSET) or schemas.get_schema(operator, OLDEST_OPSET).since_version > opset


def _parsed(source: object) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        return source, None
    folder = None
    if isinstance(source, str | os.PathLike):
        folder, source = Path(source).absolute().parent, _file_bytes(Path(source))
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InvalidArguments(f"the model is {describe(source)}; use a path, a file's bytes or a ModelProto")
    try:
        return onnx.ModelProto.FromString(bytes(source)), folder
    except (DecodeError, UnicodeDecodeError):
        raise InvalidArguments("the model cannot be parsed: it is truncated, or it is not ONNX") from None


def _file_bytes(path: Path) -> bytes:
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode) or status.st_size > LARGEST_FILE:
            raise OSError("it is no regular file of up to 2 GB")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidArguments(f"{str(path)!r} cannot be read: {error}") from None


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    if not proto.functions:
        return proto
    bodies: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for function in proto.functions:
        bodies.setdefault((function.domain, function.name), []).extend((n.domain, n.op_type) for n in function.node)
    for node in (*proto.graph.node, *(node for function in proto.functions for node in function.node)):
        if any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
            raise Unimplemented(f"the model has both functions and {node.op_type}; inline its functions first")
    sizes: dict[tuple[str, str], int] = {}
    try:
        for key in TopologicalSorter(bodies).static_order():
            sizes[key] = min(1 + sum(sizes[called] for called in bodies.get(key, ())), MOST_INLINED + 1)
        if sum(sizes.get((node.domain, node.op_type), 1) for node in proto.graph.node) > MOST_INLINED:
            raise ValueError(f"they stand for over {MOST_INLINED} nodes")
        return inliner.inline_local_functions(proto)
    except (ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidArguments(f"the model's functions cannot be expanded: {error}") from None


def _port(value: onnx.ValueInfoProto, is_input: bool) -> Port:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise Unimplemented(f"{value.name!r} is a {value.type.WhichOneof('value')}; use tensors")
    tensor = value.type.tensor_type
    if is_input or tensor.elem_type:
        element_type(tensor.elem_type, repr(value.name))
    dims = tensor.shape.dim
    shape = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims]
    return Port(value.name, shape if tensor.HasField("shape") else None, tensor.elem_type)


def _node(proto: onnx.NodeProto, folder: Path | None) -> Node:
    operator = proto.op_type if proto.domain in OWN_DOMAINS else f"{proto.domain}.{proto.op_type}"
    names = operator, *proto.input, *proto.output, *(attribute.name for attribute in proto.attribute)
    if not all(isinstance(name, str) for name in names):
        raise InvalidArguments("a node has a name that is not UTF-8")
    if not any(proto.output):
        raise InvalidArguments(f"a {operator} node has no outputs")
    attributes = {attribute.name.lower(): _attribute(attribute, folder) for attribute in proto.attribute}
    return Node(operator, proto.name, _trimmed(proto.input), _trimmed(proto.output), attributes)


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((i + 1 for i, name in enumerate(names) if name), default=0)])


def _attribute(proto: AttributeProto, folder: Path | None) -> object:
    match proto.type:
        case AttributeProto.TENSOR:
            return _tensor(proto.t, folder)
        case AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
            return None if proto.ref_attr_name else helper.get_attribute_value(proto)
    return None


def _constant(node: Node) -> np.ndarray:
    for name, value in node.attributes.items():
        if name == "value" and isinstance(value, np.ndarray):
            return value
        if name.startswith(("value_int", "value_float")) and np.asarray(value).dtype.kind in "if":
            return np.array(value, np.int64 if "int" in name else np.float32)
    raise Unimplemented(f"{node} has no dense numeric value")


def _tensor(proto: TensorProto, folder: Path | None) -> np.ndarray:
    name, shape = f"the tensor {shown(proto.name)}", tuple(proto.dims)
    dtype = element_type(proto.data_type, name)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise InvalidArguments(f"{name} has the shape {shown(shape)}; use up to {MAX_RANK} sizes, none negative")
    is_nibbles = TYPES[proto.data_type].bits == 4
    needed = (prod(shape) + 1) // 2 if is_nibbles else prod(shape) * dtype.itemsize
    raw = proto.raw_data if proto.HasField("raw_data") else None
    if proto.data_location == TensorProto.EXTERNAL:
        raw = _external_bytes(name, {entry.key: entry.value for entry in proto.external_data}, folder, needed)
    try:
        if raw is None:
            count = len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type)))
            if count != (needed if is_nibbles else prod(shape)):
                raise ValueError(f"it has {count} values")
            return numpy_helper.to_array(proto)
        if len(raw) != needed:
            raise ValueError(f"it has {len(raw)} bytes")
        if is_nibbles:
            return unpacked_bits(np.frombuffer(raw, np.uint8), 4)[: prod(shape)].view(dtype).reshape(shape)
        return np.frombuffer(raw, dtype).reshape(shape)
    except ValueError as error:
        raise InvalidArguments(f"{name} does not fit its shape {shape}: {error}") from None


def unpacked_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each byte of the last axis as its fields, the lowest first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    fields &= (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _external_bytes(name: str, entries: dict[str, str], folder: Path | None, needed: int) -> bytes:
    location = entries.get("location", "")
    if folder is None:
        raise InvalidArguments(f"{name} is in the file {shown(location)}; give the model's path, not its bytes")
    try:
        spelled = PureWindowsPath(location)  # it knows both kinds of separator, and drives
        path = (folder / location).resolve()
        if spelled.anchor or ".." in spelled.parts or not path.is_relative_to(folder.resolve()):
            raise ValueError("it must be inside the model's folder, with no '..' and no link that leads out")
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or needed)
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise ValueError("it is no regular file")
        if length != needed or not 0 <= offset <= status.st_size - needed:
            raise ValueError(f"the shape needs {needed} bytes, and it names {length} at {offset} of {status.st_size}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(needed)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise InvalidArguments(f"{name} cannot be read from {shown(location)}: {error}") from None


def _ordered(nodes: list[Node], given: list[str], outputs: list[Port]) -> list[Node]:
    """In the file's own order, where that can run."""
    producers: dict[str, int] = {}
    made = ((name, number) for number, node in enumerate(nodes) for name in node.outputs if name)
    for name, number in (*((name, -1) for name in given), *made):
        if name in producers:
            raise InvalidArguments(f"the model defines {name!r} twice")
        producers[name] = number
    for name in (*(name for node in nodes for name in node.inputs if name), *(port.name for port in outputs)):
        if name not in producers:
            raise InvalidArguments(f"the model uses {name!r}, which nothing defines")
    before = {
        i: [producers[name] for name in (*node.inputs, *dict(node.guards)) if name] for i, node in enumerate(nodes)
    }
    if all(j < i for i, needed in before.items() for j in needed):
        return nodes
    try:
        return [nodes[i] for i in TopologicalSorter(before).static_order() if i >= 0]
    except CycleError as error:
        raise InvalidArguments(f"the model has a cycle through {nodes[error.args[1][0]]}") from None
