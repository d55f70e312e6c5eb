"""Tiles multiplied on matrix instructions, in the narrowest type that loses nothing."""

from dataclasses import replace
from typing import NamedTuple

from dnnjit.backends.gpu import formats
from dnnjit.backends.gpu.triton import patterns
from dnnjit.backends.gpu.triton.writer import Symbol, Writer
from dnnjit.core.dtypes import F32, S8, S32, U8, DType
from dnnjit.core.view import Shape
from dnnjit.expr.node import Expr, X

LEAST_EXTENT = 16  # of every axis of `tl.dot`
BYTE_SHIFT = 128  # a u8 less this is an s8


class DotOperand(NamedTuple):
    """values * scales, where no scale varies along K."""

    values: Symbol
    scales: tuple[Symbol, ...]
    halves: tuple[DType, ...]  # that hold the values
    inside: tuple[Symbol, ...]  # any guard on K that the values have yet to obey


def factor(w: Writer, node: Expr, k: Symbol, axis: int, holder: DType = F32) -> DotOperand:
    """An operand whose `k` runs along `axis` of its tile. All its values are known to fit `holder`."""
    core, scales = node, []
    while core.op == "mul" and w(core.args[1]).extent(axis) == 1:
        scales.append(w(core.args[1]))
        core = core.args[0]
    if not (halves := patterns.halves_holding(core, w.elements)):
        core, scales, halves = node, [], patterns.halves_of(holder)
    values, inside = w(core), k.guards[-1]
    is_masked = (core in w.elements or core.op == "read") and inside in values.guards
    return DotOperand(values, tuple(scales), halves, () if is_masked else (inside,))


def rounded(w: Writer, value: Symbol, dtype: DType) -> Symbol:
    """Where Triton cannot be trusted with the type, the same numbers stay in f32."""
    if dtype is F32 or dtype in w.target.native:
        return w.cast(value, dtype)
    return w.applied(formats.decode(formats.encode(X, F32, dtype), dtype), value)


def operand(w: Writer, given: DotOperand, dtype: DType, shape: Shape) -> Symbol:
    values = w.guarded(given.values, 0, given.inside)
    return w.broadcast(rounded(w, values, dtype), shape)


def dot(w: Writer, a: Symbol, b: Symbol, sums: Symbol | None = None) -> Symbol:
    precision = f", input_precision={w.target.f32_precision!r}" if a.kind is F32 else ""
    kind, option = (S32, ", out_dtype=tl.int32") if a.kind is S8 else (F32, precision)
    args = [a, b, sums] if sums else [a, b]
    found = w.let(f"tl.dot({', '.join(['{}'] * len(args))}{option})", *args, kind=kind, shape=(a.shape[0], b.shape[1]))
    return replace(found, guards=())


def scaled(w: Writer, value: Symbol, scales: tuple[Symbol, ...]) -> Symbol:
    for scale in reversed(scales):
        value = w.let("{} * {}", value, scale)
    return value


def product(
    w: Writer, a: DotOperand, b: DotOperand, rows: int, k: int, columns: int, sums: Symbol | None = None
) -> Symbol:
    """a @ b, or that plus `sums`."""
    dtype = next((dtype for dtype in a.halves if dtype in b.halves), F32)
    left, right = operand(w, a, dtype, (rows, k)), operand(w, b, dtype, (k, columns))
    if not (scales := a.scales + b.scales):
        return dot(w, left, right, sums)
    found = scaled(w, dot(w, left, right), scales)
    return w.let("{} + {}", sums, found) if sums else found


def add_bytes(w: Writer, sums: Symbol, a: DotOperand, b: DotOperand, types: tuple[DType, DType], k: int) -> None:
    """Only signed bytes are multiplied. With a = a' + 128 and b = b' + 128:  a b = a' b' + 128 a' + 128 b."""
    (rows, columns), shift = sums.shape, w.constant(BYTE_SHIFT, S32)
    shapes, signed = ((rows, k), (k, columns)), []
    for given, dtype, shape in zip((a, b), types, shapes):
        values = w.guarded(given.values, 0, given.inside)
        signed.append(w.broadcast(w.cast(w.let("{} - {}", values, shift) if dtype is U8 else values, S8), shape))
    w.assign(sums, "{}", dot(w, signed[0], signed[1], sums))
    for axis in (0, 1):
        if types[axis] is U8:
            template = f"{{}} + tl.sum({{}}.to(tl.int32), {axis}, keep_dims=True) * {{}}"
            w.assign(sums, template, sums, signed[1 - axis], shift)
    if types == (U8, U8):
        w.assign(sums, f"{{}} + {BYTE_SHIFT**2 * k}", sums)
