"""The kinds that work element by element, and those that only move or convert."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.frontends.common.indexing import along
from dnnjit.frontends.common.types import Maybe, Results, Value
from dnnjit.frontends.graph_api import schema
from dnnjit.frontends.graph_api.schema import DATA_FORMAT, FLOAT, SOME_INTEGERS, Attribute, OpInfo, choice, kind
from dnnjit.frontends.tracing.recording import traced
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import binary, concat, eltwise, full, iota, prelu, reorder, select
from dnnjit.ops.operands import Dropout, PostOps, Quantized, broadcast_shape
from dnnjit.ops.options import as_axis
from dnnjit.storage.packing import pack

_SAME_NAME = ("Abs", "Exp", "HardSwish", "Log", "Mish", "Reciprocal", "ReLU", "Round", "Sqrt", "Square", "Tanh")
# Each activation's algorithm, and the attributes that are its alpha and beta.
ACTIVATIONS: dict[str, tuple[str, Mapping[str, Attribute]]] = {
    **{name: (name.lower(), {}) for name in _SAME_NAME},
    "Clamp": ("clip_v2", {"min": FLOAT, "max": FLOAT}),
    "Elu": ("elu", {"alpha": FLOAT}),
    "GELU": ("", {"mode": choice("gelu_erf", "gelu_tanh")}),
    "HardSigmoid": ("hardsigmoid", {"alpha": FLOAT, "beta": FLOAT}),
    "LeakyReLU": ("relu", {"alpha": FLOAT}),
    "Pow": ("pow", {"beta": FLOAT}),
    "Sigmoid": ("logistic", {}),
    "SoftPlus": ("soft_relu", {"beta": Attribute("f32", 1.0)}),
}
_BINARY = {"Add": "add", "Subtract": "sub", "Multiply": "mul", "Divide": "div", "Maximum": "max", "Minimum": "min"}
_BROADCAST = {"auto_broadcast": choice("numpy", "none")}
_SCALED = {"qtype": choice("per_tensor", "per_channel", "per_group"), "axis": Attribute("s64", 1)}
_STATIC = {**_SCALED, "scales": Attribute("f32[]"), "zps": SOME_INTEGERS}
_DYNAMIC = {**_SCALED, "group_shape": SOME_INTEGERS, "mask": Attribute("s64", None)}


def activation(op: OpInfo, name: str) -> tuple[Any, ...]:
    """The arguments of `eltwise` after x."""
    algorithm, attributes = ACTIVATIONS[name]
    values = [op[attribute] for attribute in attributes]
    return (algorithm, 1.0, *values) if name == "Pow" else (algorithm, *values) if algorithm else tuple(values)


def _activation(name: str, op: OpInfo, x: Tracer) -> Tracer:
    return eltwise(x, *activation(op, name), out_dtype=op.dtype)


def _broadcast(op: OpInfo, *operands: Tracer) -> tuple[int, ...]:
    shapes = [operand.shape for operand in operands]
    if op["auto_broadcast"] == "none" and len(set(shapes)) > 1:
        raise InvalidArguments(f"the inputs are {' and '.join(map(str, shapes))}, but auto_broadcast is none")
    return broadcast_shape(*((f"input {i}", shape) for i, shape in enumerate(shapes)))


def _without_repeats(x: Tracer) -> Tracer:
    return x[tuple(slice(None if stride else 1) for stride in x.strides)] if x.ndim else x


def _register_binary(name: str, algorithm: str, dtype: str | None = None, post_ops: PostOps = None) -> None:
    @kind(name, _BROADCAST, inputs=(2,), in_place=True)
    def lower(op: OpInfo, a: Tracer, b: Tracer) -> Tracer:
        """Broadcast axes are dropped first, so a mask made of indices is computed once, and not for each head."""
        shape, operands = _broadcast(op, a, b), (_without_repeats(a), _without_repeats(b))
        result = binary(*operands, algorithm, post_ops=post_ops, out_dtype=op.dtype or dtype)
        return result if result.shape == shape else result.broadcast_to(shape)


for _name in ACTIVATIONS:
    kind(_name, ACTIVATIONS[_name][1], in_place=True)(partial(_activation, _name))
for _name, _algorithm in _BINARY.items():
    _register_binary(_name, _algorithm)
_register_binary("GreaterEqual", "ge", "bool")
_register_binary("SquaredDifference", "sub", post_ops=("square",))


@kind("Select", _BROADCAST, inputs=(3,), in_place=True)
def _select(op: OpInfo, condition: Tracer, a: Tracer, b: Tracer) -> Tracer:
    _broadcast(op, condition, a, b)
    return select(condition, a, b, out_dtype=op.dtype)


@kind("BiasAdd", DATA_FORMAT, inputs=(2,), in_place=True)
def _bias_add(op: OpInfo, x: Tracer, bias: Tracer) -> Tracer:
    axis = op.channel_axis(x.ndim)
    if bias.shape != (x.shape[axis],):
        raise InvalidArguments(f"bias has shape {bias.shape}, but src {x.shape} needs ({x.shape[axis]},)")
    return binary(x, along(bias, axis, x.ndim), "add", out_dtype=op.dtype)


def slopes(op: OpInfo, x: Tracer, slope: Tracer) -> Tracer:
    is_per_channel = slope.ndim == 1 and x.ndim > 1 and op.attributes.get("per_channel_broadcast", True)
    return along(slope, op.channel_axis(x.ndim), x.ndim) if is_per_channel else slope


@kind("PReLU", {**DATA_FORMAT, "per_channel_broadcast": schema.ON}, inputs=(2,), in_place=True)
def _prelu(op: OpInfo, x: Tracer, slope: Tracer) -> Tracer:
    return prelu(x, slopes(op, x, slope).broadcast_to(x.shape), out_dtype=op.dtype)


@kind("Dropout", inputs=(4,), outputs=(1, 2), in_place=True)
def _dropout(op: OpInfo, x: Tracer, seed: Tracer, offset: Tracer, probability: Tracer) -> Results:
    mask = full(x.shape, 0, out_dtype="u8") if op.results == 2 else None
    return eltwise(x, "linear", dropout=Dropout(probability, seed, offset, mask), out_dtype=op.dtype), mask


@kind("GenIndex", {"axis": schema.INTEGER})
def _indices(op: OpInfo, x: Tracer) -> Tracer:
    axis = as_axis(op["axis"], x.ndim)
    return along(iota(x.shape[axis], out_dtype=op.dtype or "s32"), axis, x.ndim).broadcast_to(x.shape)


@kind("Concat", {"axis": schema.INTEGER}, inputs=range(1, 65))
def _concat(op: OpInfo, *parts: Tracer) -> Tracer:
    return concat(parts, op["axis"], out_dtype=op.dtype)


@kind("Reorder")
@kind("TypeCast", takes_quantized=True, in_place=True)
def _same_values(op: OpInfo, x: Tracer) -> Tracer:
    """Every result is given its declared type, and every result of a partition its declared layout."""
    return x


@kind("StaticReshape", {"shape": schema.INTEGERS, "special_zero": schema.FLAG})
def _reshape(op: OpInfo, x: Tracer) -> Tracer:
    shape = list(op["shape"])
    for axis, n in enumerate(shape):
        if n == 0 and op["special_zero"]:
            shape[axis] = x.shape[as_axis(axis, x.ndim)]
    return x.reshape(shape)


@kind("StaticTranspose", {"order": schema.INTEGERS})
def _transpose(op: OpInfo, x: Tracer) -> Tracer:
    return x.transpose(op["order"]) if op["order"] else x.transpose()


def _parameter(op: OpInfo, name: str, x: Tracer, given: Any) -> Value | None:
    """Scales or zero points, from an attribute or an input, as `Quantized` takes them."""
    if isinstance(given, tuple):
        if len(given) <= 1 and (not given or op["qtype"] == "per_tensor"):
            return given[0] if given and (given[0] or name == "scales") else None
        with np.errstate(over="ignore"):
            given = traced(pack(np.array(given, np.float32)))
    if given is None or given.size == 1:
        return None if given is None else given.reshape(())
    if (mask := op.attributes.get("mask")) is not None:
        shape = [n if mask >> i & 1 else 1 for i, n in enumerate(x.shape)]
        return given if given.ndim == x.ndim else given.reshape(shape)
    if op["qtype"] == "per_group":
        groups = op.attributes.get("group_shape", ())
        if len(groups) != x.ndim or [n * group for n, group in zip(given.shape, groups)] != list(x.shape):
            raise InvalidArguments(f"{name} is {given.shape}, which is not src {x.shape} over group_shape {groups}")
        return given
    axis = as_axis(op["axis"], x.ndim)
    if op["qtype"] == "per_tensor" or given.size != x.shape[axis]:
        raise InvalidArguments(f"{name} has {given.size} values, which is not {op['qtype']} for src {x.shape}")
    return along(given.reshape(-1), axis, x.ndim)


def _scaling(op: OpInfo, x: Tracer, scales: Maybe, zero_points: Maybe) -> tuple[object, object]:
    if scales is None:
        scales, zero_points = op["scales"], op["zps"]
        if not scales:
            raise InvalidArguments("scales is empty; give one, or one for each channel")
    return _parameter(op, "scales", x, scales), _parameter(op, "zps", x, zero_points)


@kind("Dequantize", _STATIC)
@kind("DynamicDequantize", _DYNAMIC, inputs=(2, 3))
def _dequantize(op: OpInfo, x: Tracer, scales: Maybe = None, zero_points: Maybe = None) -> Quantized:
    return Quantized(x, *_scaling(op, x, scales, zero_points))


@kind("Quantize", _STATIC)
@kind("DynamicQuantize", _DYNAMIC, inputs=(2, 3))
def _quantize(op: OpInfo, x: Tracer, scales: Maybe = None, zero_points: Maybe = None) -> Tracer:
    if op.dtype is None:
        raise InvalidArguments("dst has no type; give it one, such as u8")
    if op["qtype"] == "per_group":
        raise Unimplemented("qtype is per_group, which only DynamicDequantize has; use per_tensor or per_channel")
    scale, zero_point = _scaling(op, x, scales, zero_points)
    steps = [("div", scale)] if zero_point is None else [("div", scale), ("add", zero_point)]
    return reorder(x, post_ops=steps, out_dtype=op.dtype)
