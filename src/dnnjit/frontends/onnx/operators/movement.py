"""Operators that make, view, move and index tensors."""

from collections.abc import Callable
from math import prod
from typing import Annotated

import numpy as np

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import ceil_div
from dnnjit.frontends.common import indexing
from dnnjit.frontends.common.indexing import cropped, diagonals, sliced
from dnnjit.frontends.common.types import Ints, Maybe, Value
from dnnjit.frontends.onnx.conversions import widened
from dnnjit.frontends.onnx.model import element_type
from dnnjit.frontends.onnx.rules import NodeInfo, Only, Static, as_matrix, as_type, constant, is_float, rule, scalar
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.operands import broadcast_shape
from dnnjit.ops.options import as_axis

_TO_THE_END = (2**31 - 1, 2**63 - 1)  # to ONNX Runtime, these ends of a slice are open in either direction
Combination = Annotated[str, Only("none", "add")]  # how a scatter's updates meet the old values

rule("Shape")(lambda node, x, *, start=0, end=None: np.array(x.shape[start:end], np.int64))
rule("If", static=["condition"])(lambda node, condition, *results: None)  # tracing takes one branch
rule("Loop")(lambda node, *inputs: None)  # tracing unrolls these two
rule("Scan")(
    lambda node, *inputs, scan_input_axes=0, scan_input_directions=0, scan_output_axes=0, scan_output_directions=0: None
)
rule("Size")(lambda node, x: np.array(x.size, np.int64))
rule("Flatten")(lambda node, x, *, axis=1: as_matrix(x, axis))
rule("Transpose")(lambda node, x, *, perm=None: x.transpose(perm))
rule("Concat")(lambda node, *parts, axis: dj.concat(parts, axis))


@rule("Expand", static=["shape"])
def expand(node: NodeInfo, x: Tracer, shape: Ints) -> Tracer:
    return x.broadcast_to(broadcast_shape(("input", x.shape), ("shape", tuple(shape))))


@rule("Reshape", static=["shape"])
def reshape(node: NodeInfo, x: Tracer, shape: Ints, *, allowzero: int = 0) -> Tracer:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@rule("Squeeze", static=["axes"])
def squeeze(node: NodeInfo, x: Tracer, axes: Ints | None = None) -> Tracer:
    return x.squeeze(None if axes in (None, []) else tuple(np.ravel(axes).tolist()))


@rule("Unsqueeze", static=["axes"])
def unsqueeze(node: NodeInfo, x: Tracer, axes: Ints) -> Tracer:
    shape, listed = list(x.shape), np.ravel(axes).tolist()
    for axis in sorted(as_axis(each, x.ndim + len(listed)) for each in listed):
        shape.insert(axis, 1)
    return x.reshape(shape)


@rule("Slice", static=["starts", "ends", "axes", "steps"])
def slice_(
    node: NodeInfo, x: Tracer, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tracer:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = sliced(x, axis, slice(max(start, -x.shape[axis]), None if end in _TO_THE_END else end, step))
    return x


@rule("Split", static=["split"])
def split_(
    node: NodeInfo, x: Tracer, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tracer]:
    extent = x.shape[as_axis(axis, x.ndim)]
    if split and (sum(split) != extent or min(split) < 0):
        raise InvalidArguments(f"split is {split}; use sizes that add up to {extent}")
    return indexing.split(x, split or [ceil_div(extent, max(num_outputs, node.outputs))] * node.outputs, axis)


@rule("Tile", static=["repeats"])
def tile(node: NodeInfo, x: Tracer, repeats: Ints) -> Tracer:
    for axis, count in zip(range(x.ndim), repeats, strict=True):
        before, (extent, *after) = x.shape[:axis], x.shape[axis:]
        repeated = x.reshape(*before, 1, extent, *after).broadcast_to(*before, count, extent, *after)
        x = repeated.reshape(*before, count * extent, *after)
    return x


@rule("Pad", static=["pads", "axes"])
def pad(
    node: NodeInfo, x: Tracer, pads: Ints, value: Value | None = None, axes: Ints | None = None,
    *, mode: str = "constant",
) -> Tracer:  # fmt: skip
    axes, padding = range(x.ndim) if axes is None else axes, [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        padding[as_axis(axis, x.ndim)] = before, after
    fill = 0 if value is None else value
    if mode == "constant" and any(-min(pair) > n for pair, n in zip(padding, x.shape)):  # it cuts into the other border
        x = dj.pad(x, np.maximum(padding, 0).tolist(), mode, fill)
        padding = np.minimum(padding, 0).tolist()
    return dj.pad(x, padding, mode, fill)


@rule("DepthToSpace")
def depth_to_space(
    node: NodeInfo, x: Tracer, *, blocksize: int, mode: Annotated[str, Only("DCR", "CRD")] = "DCR"
) -> Tracer:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@rule("SpaceToDepth")
def space_to_depth(node: NodeInfo, x: Tracer, *, blocksize: int, mode: str = "DCR") -> Tracer:
    (n, c, h, w), b = x.shape, blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)


@rule("ConstantOfShape", static=["shape"])
def constant_of_shape(node: NodeInfo, shape: Ints, *, value: np.ndarray | None = None) -> Tracer:
    return constant(np.float32(0) if value is None else value).reshape(()).broadcast_to(shape)


@rule("Range", static=["start", "limit", "delta"])
def range_(node: NodeInfo, start: Static, limit: Static, delta: Static, *, stash_type: int = 1) -> Tracer:
    return dj.arange(scalar(start), scalar(limit), scalar(delta), out_dtype=node.dtypes[0])


@rule("EyeLike")
def eye_like(node: NodeInfo, x: Tracer, *, dtype: int | None = None, k: int = 0) -> Tracer:
    return as_type(diagonals(x.shape) == k, x.dtype if dtype is None else element_type(dtype))


@rule("Trilu")
def triangle(node: NodeInfo, x: Tracer, k: Maybe = None, *, upper: int = 1) -> Tracer:
    offset = 0 if k is None else k.reshape(())
    is_kept = dj.binary(diagonals(x.shape), offset, "ge" if upper else "le", out_dtype="bool")
    return dj.select(is_kept, x, constant(0, x.dtype))


@rule("OneHot", static=["depth"])
def one_hot(node: NodeInfo, indices: Tracer, depth: Static, values: Tracer, *, axis: int = -1) -> Tracer:
    count, indices = int(scalar(depth)), as_type(indices, np.int64)
    hot = unsqueeze(node, dj.select(indices < 0, indices + count, indices), [axis])
    places = dj.iota([count if a == as_axis(axis, hot.ndim) else 1 for a in range(hot.ndim)], axis)
    return dj.select(hot == places, values[1], values[0])


@rule("Gather")
def gather(node: NodeInfo, x: Tracer, indices: Tracer, *, axis: int = 0) -> Tracer:
    if (known := node.known(indices)) is not None and not known.ndim and node.as_quantized(x) is x:
        return sliced(x, axis, known.item())
    return dj.gather(node.as_quantized(x), indices, axis, out_dtype=x.dtype)


@rule("GatherElements")
def gather_elements(node: NodeInfo, x: Tracer, indices: Tracer, *, axis: int = 0) -> Tracer:
    return dj.gather(cropped(x, indices, axis), indices, axis, along=True)


def _scattered(x: Tracer, reduction: str, write: Callable[[Tracer, bool], None]) -> Tracer:
    """`write` changes a copy of x, and is told whether to add. Sums of integers wrap."""
    adds = reduction == "add"
    write(y := (widened(x) if adds and not is_float(x) else x).copy(), adds)
    return as_type(y, x.dtype)


@rule("ScatterElements", "Scatter")
def scatter_elements(
    node: NodeInfo, x: Tracer, indices: Tracer, updates: Tracer, *, axis: int = 0, reduction: Combination = "none"
) -> Tracer:
    def write(y: Tracer, adds: bool) -> None:
        dj.scatter(updates, indices, axis, along=True, accumulate=adds, out=cropped(y, indices, axis))

    return _scattered(x, reduction, write)


def _flat_indices(indices: Tracer, extents: tuple[int, ...]) -> Tracer:
    """Row-major positions. Each coordinate is looked up, so that one outside its own axis is an error."""
    places = [dj.gather(dj.arange(n), indices[..., i]) * prod(extents[i + 1 :]) for i, n in enumerate(extents)]
    return sum(places[1:], places[0]) if places else dj.full(indices.shape[:-1], 0)


@rule("GatherND")
def gather_nd(node: NodeInfo, x: Tracer, indices: Tracer, *, batch_dims: int = 0) -> Tracer:
    end, batches = batch_dims + indices.shape[-1], prod(x.shape[:batch_dims])
    table = x.reshape(batches, prod(x.shape[batch_dims:end]), prod(x.shape[end:]))
    places = as_matrix(_flat_indices(indices, x.shape[batch_dims:end]), batch_dims)
    return dj.gather(table, places[..., None], 1, along=True).reshape(indices.shape[:-1] + x.shape[end:])


@rule("ScatterND")
def scatter_nd(
    node: NodeInfo, x: Tracer, indices: Tracer, updates: Tracer, *, reduction: Combination = "none"
) -> Tracer:
    def write(y: Tracer, adds: bool) -> None:
        depth = indices.shape[-1]
        table = y.reshape(prod(x.shape[:depth]), *x.shape[depth:])
        dj.scatter(updates, _flat_indices(indices, x.shape[:depth]), accumulate=adds, out=table)

    return _scattered(x, reduction, write)
