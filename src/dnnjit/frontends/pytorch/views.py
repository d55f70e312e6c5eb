"""Rules that only look at memory in another way, and those that create, join and copy tensors."""

import math
from collections.abc import Sequence
from functools import partial

from dnnjit import backward
from dnnjit.core.dtypes import S64
from dnnjit.frontends.common.indexing import diagonals, on_axis, sliced, split
from dnnjit.frontends.common.types import Ints, Results, Value
from dnnjit.frontends.pytorch.conversions import fitted, typed, widened
from dnnjit.frontends.pytorch.table import VIEWS, AtenCall, Dims, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops import functions
from dnnjit.ops.functions import concat, select

rule("alias detach", VIEWS)(lambda c, x: x)
rule("view _unsafe_view reshape", VIEWS)(lambda c, x, shape: x.reshape(list(shape)))
rule("permute", VIEWS)(lambda c, x, dims: x.transpose(list(dims)))
rule("t", VIEWS)(lambda c, x: x.T)
rule("transpose.int", VIEWS)(lambda c, x, first, second: x.swapaxes(first, second) if x.ndim else x)
rule("select.int", VIEWS)(lambda c, x, dim, index: sliced(x, dim, index))
rule("unbind.int", VIEWS)(lambda c, x, dim=0: [sliced(x, dim, i) for i in range(x.shape[dim])])
rule("unsqueeze", VIEWS)(lambda c, x, dim: x[on_axis(dim, x.ndim + 1, None)])
rule("slice.Tensor", VIEWS)(lambda c, x, dim=0, start=None, end=None, step=1: sliced(x, dim, slice(start, end, step)))
rule("split_with_sizes", VIEWS)(lambda c, x, sizes, dim=0: split(x, sizes, dim))


@rule("squeeze squeeze.dim squeeze.dims", VIEWS)
def _squeeze(c: AtenCall, x: Tracer, dim: Dims = None) -> Tracer:
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.reshape([n for i, n in enumerate(x.shape) if n != 1 or not (i in named or i - x.ndim in named)])


@rule("expand", VIEWS)
def _expand(c: AtenCall, x: Tracer, shape: Ints, implicit: bool = False) -> Tracer:
    return x.broadcast_to([x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)])


@rule("split.Tensor", VIEWS)
def _split(c: AtenCall, x: Tracer, size: int, dim: int = 0) -> Results:
    return [sliced(x, dim, slice(start, start + size)) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


rule("sym_size.int", VIEWS)(lambda c, x, dim: x.shape[dim])
rule("sym_numel", VIEWS)(lambda c, x: x.size)

# Values never change inside a region, and layouts count only at its border. So a copy is the value itself.
rule("clone lift_fresh_copy _to_copy prims::convert_element_type")(lambda c, x, *_, **__: x)
rule("copy")(lambda c, x, source, non_blocking=False: source.broadcast_to(x.shape))


def filled(c: AtenCall, shape: Ints, value: Value) -> Tracer:
    return functions.full(list(shape), fitted(value, c.dtype), out_dtype=c.dtype)


rule("full")(lambda c, shape, value, **_: filled(c, shape, value))
rule("full_like fill.Scalar fill.Tensor")(lambda c, x, value, **_: filled(c, x.shape, value))
rule("new_full")(lambda c, x, shape, value, **_: filled(c, shape, value))
rule("scalar_tensor")(lambda c, value, **_: filled(c, (), typed(value, c.dtype)))
rule("zeros _efficientzerotensor empty.memory_format")(lambda c, shape, **_: filled(c, shape, 0))
rule("zeros_like empty_like zero")(lambda c, x, **_: filled(c, x.shape, 0))
rule("new_zeros new_empty new_empty_strided")(lambda c, x, shape, *_, **__: filled(c, shape, 0))
rule("ones")(lambda c, shape, **_: filled(c, shape, 1))
rule("ones_like")(lambda c, x, **_: filled(c, x.shape, 1))
rule("new_ones")(lambda c, x, shape, **_: filled(c, shape, 1))


@rule("arange.start arange.start_step")
def _arange(c: AtenCall, start: float, end: float, step: float = 1, **_: object) -> Tracer:
    """For integers, the start and the step are truncated, and the values wrap."""
    if c.dtype.is_float:
        return functions.arange(start, end, step, out_dtype=c.dtype)
    length = len(range(int(start), int(end), int(step))) if c.dtype is S64 else math.ceil((end - start) / step)
    return _iota(c, length, start=int(start), step=int(step))


rule("arange")(lambda c, end, **_: _arange(c, 0, end))


@rule("prims::iota")
def _iota(c: AtenCall, length: int, *, start: int, step: int, **_: object) -> Tracer:
    return functions.arange(length) * int(step) + int(start)


@rule("cat")
def _cat(c: AtenCall, parts: Sequence[Tracer], dim: int = 0) -> Tracer:
    """PyTorch ignores a part of shape (0,), whatever the others' rank."""
    kept = [typed(part, c.dtype) for part in parts if part.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else concat(kept, dim)


@rule("stack")
def _stack(c: AtenCall, parts: Sequence[Tracer], dim: int = 0) -> Tracer:
    place = on_axis(dim, parts[0].ndim + 1, None)
    return _cat(c, [part[place] for part in parts], dim)


@rule("repeat")
def _repeat(c: AtenCall, x: Tracer, repeats: Ints) -> Tracer:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape))
    spread = x.reshape([each for _, n in pairs for each in (1, n)]).broadcast_to([n for pair in pairs for n in pair])
    return spread.reshape([times * n for times, n in pairs])


@rule("flip")
def _flip(c: AtenCall, x: Tracer, dims: Ints) -> Tracer:
    for dim in dims if x.ndim else ():
        x = sliced(x, dim, slice(None, None, -1))
    return x.copy()


def _pairs(rank: int, padding: Ints) -> list[tuple[int, int]]:
    """The padding before and after each axis. PyTorch lists it from the last axis."""
    pairs = list(zip(padding[::2], padding[1::2]))[::-1]
    return [(0, 0)] * (rank - len(pairs)) + pairs


def _extended(x: Tracer, pairs: list[tuple[int, int]], mode: str) -> Tracer:
    """Negative padding cuts afterwards, so the other end may still mirror or repeat what it cuts."""
    y = functions.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], mode)
    return y[tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(y.shape, pairs))]


def _pad(mode: str, c: AtenCall, x: Tracer, padding: Ints) -> Tracer:
    return _extended(x, _pairs(x.ndim, padding), mode)


def _pad_backward(mode: str, c: AtenCall, dy: Tracer, x: Tracer, padding: Ints) -> Tracer:
    """Along each axis, padding is a gather at padded indices."""
    dx = widened(dy)
    for axis, pair in enumerate(_pairs(x.ndim, padding)):
        if any(pair):
            sources = _extended(functions.arange(x.shape[axis]), [pair], mode)
            dx = backward.gather(dx, sources, (*x.shape[: axis + 1], *dx.shape[axis + 1 :]), axis)
    return dx


@rule("constant_pad_nd")
def _constant_pad(c: AtenCall, x: Tracer, padding: Ints, value: Value = 0) -> Tracer:
    return functions.pad(x, _pairs(x.ndim, padding), "constant", fitted(value, c.dtype))


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _axes in (1, 2, 3):
        rule(f"{_name}_pad{_axes}d")(partial(_pad, _mode))
        rule(f"{_name}_pad{_axes}d_backward")(partial(_pad_backward, _mode))


rule("tril")(lambda c, x, diagonal=0: select(diagonals(x.shape) <= diagonal, x, 0))
rule("triu")(lambda c, x, diagonal=0: select(diagonals(x.shape) >= diagonal, x, 0))


def _updated(x: Tracer, dim: int, index: int | slice, source: Tracer) -> Tracer:
    x[on_axis(dim, x.ndim, index)] = typed(source, x.dtype)
    return x


@rule("slice_scatter")
def _slice_scatter(
    c: AtenCall, x: Tracer, part: Tracer, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tracer:
    return _updated(c.writable(x), dim, slice(start, end, step), part)


rule("select_scatter")(lambda c, x, source, dim, index: _updated(c.writable(x), dim, index, source))
rule("slice_backward")(lambda c, dy, shape, dim, *bounds: _updated(filled(c, shape, 0), dim, slice(*bounds), dy))
rule("select_backward")(lambda c, dy, shape, dim, index: _updated(filled(c, shape, 0), dim, index, dy))
