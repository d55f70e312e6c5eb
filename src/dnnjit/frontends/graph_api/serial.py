"""The JSON form that oneDNN dumps and benchdnn reads."""

import json
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors, one_of, shown
from dnnjit.frontends.graph_api.network import KINDS, Network, Op
from dnnjit.frontends.graph_api.tensors import LogicalTensor

MOST_BYTES, MOST_OPS = 64 << 20, 100_000
VERSION = "3.13.0"  # of oneDNN, whose form this is
UNKNOWN = -(2**63)  # a size; as a shape's only entry, the whole shape


def _text(source: object) -> str | bytes:
    if isinstance(source, bytes) or (isinstance(source, str) and source.lstrip("\ufeff \t\r\n")[:1] in ("{", "[", "")):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InvalidArguments(f"source is {shown(source)}; use a path, JSON text, or a dict")
    try:
        if not Path(source).is_file():
            raise InvalidArguments(f"there is no file {shown(str(source))}")
        with open(source, "rb") as file:
            return file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise error if isinstance(error, InvalidArguments) else InvalidArguments(f"cannot read it: {error}") from None


def document(source: Any) -> dict[str, Any]:
    """A path's or a text's JSON, or a dict as it is."""
    if not isinstance(source, dict):
        text = _text(source)
        if len(text) > MOST_BYTES:
            raise InvalidArguments(f"it is larger than {MOST_BYTES >> 20} MiB, and a graph holds no weights")
        try:
            source = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise InvalidArguments(f"it is not whole, valid JSON: {error}") from None
    if len(_field(source, "graph", list)) > MOST_OPS:
        raise InvalidArguments(f"it has {len(source['graph'])} ops; at most {MOST_OPS} are allowed")
    return dict(source)


def _field(record: object, name: str, kind: type, default: object = None) -> Any:
    if not isinstance(record, dict):
        raise InvalidArguments(f"found {shown(record)} where an object with {name!r} belongs")
    if name not in record and default is None:
        raise InvalidArguments(f"{name!r} is missing")
    if not isinstance(value := record.get(name, default), kind):
        raise InvalidArguments(f"{name!r} is {shown(value)}; use a JSON {'object' if kind is dict else kind.__name__}")
    return value


def _sizes(record: object, name: str) -> list[Any] | None:
    sizes = _field(record, name, list, [UNKNOWN])
    if not all(n is None or isinstance(n, Integral) for n in sizes):
        raise InvalidArguments(f"{name!r} is {shown(sizes)}; use a list of whole numbers")
    return None if sizes == [UNKNOWN] else [None if n == UNKNOWN else n for n in sizes]


def _tensor(record: object) -> LogicalTensor:
    id, dtype, shape = _field(record, "id", int), _field(record, "dtype", str), _sizes(record, "shape")
    layout = one_of("layout_type", _field(record, "layout_type", str, "strided"), ("strided", "undef", "any", "opaque"))
    strides = _sizes(record, "stride") if layout == "strided" else None if layout == "undef" else "any"
    role = _field(record, "property_type", str, "undef")
    return LogicalTensor(id, None if dtype == "undef" else dtype, shape, strides, role)


def _op(record: object) -> Op:
    ports = ([_tensor(each) for each in _field(record, side, list)] for side in ("inputs", "outputs"))
    attributes = {name: _field(each, "value", object) for name, each in _field(record, "attrs", dict, {}).items()}
    if reserved := [name for name in attributes if name in ("id", "name") or not isinstance(name, str)]:
        raise InvalidArguments(f"no op has an attribute {shown(reserved[0])}")
    names = {"id": _field(record, "id", int), "name": _field(record, "name", str, "")}
    return Op(_field(record, "kind", str), *ports, **names, **attributes)


def read(source: object) -> tuple[list[Op], str]:
    """The ops and the fpmath mode."""
    found, ops = document(source), []
    if (engine := _field(found, "engine_kind", str, "cpu")) not in ("cpu", "gpu", "any"):
        raise Unimplemented(f"engine_kind is {shown(engine)}; use cpu")
    for number, record in enumerate(found["graph"]):
        with named_errors(f"graph[{number}]"):
            ops.append(_op(record))
    return ops, _field(found, "fpmath_mode", str, "strict")


def _tensor_record(tensor: LogicalTensor) -> dict[str, object]:
    strides = tensor.desc.strides if tensor.is_known else tensor.layout
    if isinstance(strides, str) and strides != "any":
        raise Unimplemented(f"tensor {tensor.id} has the tag {strides!r} but no sizes, and the form has only strides")
    return {
        "id": tensor.id,
        "dtype": {None: "undef", "bool": "boolean"}.get(tensor.dtype, tensor.dtype),
        "shape": [UNKNOWN] if tensor.shape is None else [UNKNOWN if n is None else n for n in tensor.shape],
        "stride": list(strides) if isinstance(strides, tuple) else [UNKNOWN] * len(tensor.shape or [None]),
        "layout_type": "any" if tensor.layout == "any" else "strided",
        "property_type": tensor.property,
    }


def _attribute_records(op: Op) -> Mapping[str, object]:
    known = KINDS[op.kind].attributes
    return {
        name: {"type": known[name].type, "value": int(value) if isinstance(value, bool) else value}
        for name, value in op.attributes.items()
    }


def written(ops: Sequence[Op], network: Network) -> str:
    records = [
        {
            "id": op.id,
            "name": op.name,
            "kind": op.kind,
            "attrs": _attribute_records(op),
            "inputs": [_tensor_record(network.tensors[tensor.id]) for tensor in op.inputs],
            "outputs": [_tensor_record(network.tensors[tensor.id]) for tensor in op.outputs],
        }
        for op in ops
    ]
    head = {"version": VERSION, "engine_kind": "cpu", "fpmath_mode": network.fpmath or "strict"}
    ports = {"input_ports": [t.id for t in network.inputs], "output_ports": [t.id for t in network.outputs]}
    return json.dumps({**head, **ports, "graph": records}, indent=2) + "\n"
