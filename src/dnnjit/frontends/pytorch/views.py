"""Rules that only look at memory in another way, and those that create, join and copy tensors."""

import math
from functools import partial
from itertools import accumulate
from typing import Any

from dnnjit import backward
from dnnjit.core.dtypes import S64
from dnnjit.frontends.common.indexing import diagonals, on_axis
from dnnjit.frontends.pytorch.conversions import fitted, typed, widened
from dnnjit.frontends.pytorch.table import VIEWS, Call, rule
from dnnjit.ops import functions
from dnnjit.ops.functions import concat, select

rule("alias detach", VIEWS)(lambda c, x: x)
rule("view _unsafe_view reshape", VIEWS)(lambda c, x, shape: x.reshape(list(shape)))
rule("permute", VIEWS)(lambda c, x, dims: x.transpose(list(dims)))
rule("t", VIEWS)(lambda c, x: x.T)
rule("transpose.int", VIEWS)(lambda c, x, first, second: x.swapaxes(first, second) if x.ndim else x)
rule("select.int", VIEWS)(lambda c, x, dim, index: x[on_axis(dim, x.ndim, index)])
rule("unbind.int", VIEWS)(lambda c, x, dim=0: [x[on_axis(dim, x.ndim, i)] for i in range(x.shape[dim])])
rule("unsqueeze", VIEWS)(lambda c, x, dim: x[on_axis(dim, x.ndim + 1, None)])


@rule("slice.Tensor", VIEWS)
def _slice(c: Call, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[on_axis(dim, x.ndim, slice(start, end, step))]


@rule("squeeze squeeze.dim squeeze.dims", VIEWS)
def _squeeze(c: Call, x: Any, dim: Any = None) -> Any:
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.reshape([n for i, n in enumerate(x.shape) if n != 1 or not (i in named or i - x.ndim in named)])


@rule("expand", VIEWS)
def _expand(c: Call, x: Any, shape: Any, implicit: bool = False) -> Any:
    return x.broadcast_to([x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)])


@rule("split_with_sizes", VIEWS)
def _split_with_sizes(c: Call, x: Any, sizes: Any, dim: int = 0) -> Any:
    return [_slice(c, x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


@rule("split.Tensor", VIEWS)
def _split(c: Call, x: Any, size: int, dim: int = 0) -> Any:
    return [_slice(c, x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


rule("sym_size.int", VIEWS)(lambda c, x, dim: x.shape[dim])
rule("sym_numel", VIEWS)(lambda c, x: x.size)

# Values never change inside a region, and layouts count only at its border. So a copy is the value itself.
rule("clone lift_fresh_copy _to_copy prims::convert_element_type")(lambda c, x, *_, **__: x)
rule("copy")(lambda c, x, source, non_blocking=False: source.broadcast_to(x.shape))


def filled(c: Call, shape: Any, value: Any) -> Any:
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
def _arange(c: Call, start: Any, end: Any, step: Any = 1, **_: Any) -> Any:
    """For integers, the start and the step are truncated, and the values wrap."""
    if c.dtype.is_float:
        return functions.arange(start, end, step, out_dtype=c.dtype)
    length = len(range(int(start), int(end), int(step))) if c.dtype is S64 else math.ceil((end - start) / step)
    return _iota(c, length, start=start, step=step)


rule("arange")(lambda c, end, **_: _arange(c, 0, end))


@rule("prims::iota")
def _iota(c: Call, length: int, *, start: int, step: int, **_: Any) -> Any:
    return functions.arange(length) * int(step) + int(start)


@rule("cat")
def _cat(c: Call, parts: Any, dim: int = 0) -> Any:
    """PyTorch ignores a part of shape (0,), whatever the others' rank."""
    kept = [typed(part, c.dtype) for part in parts if part.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else concat(kept, dim)


@rule("stack")
def _stack(c: Call, parts: Any, dim: int = 0) -> Any:
    place = on_axis(dim, parts[0].ndim + 1, None)
    return _cat(c, [part[place] for part in parts], dim)


@rule("repeat")
def _repeat(c: Call, x: Any, repeats: Any) -> Any:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape))
    spread = x.reshape([each for _, n in pairs for each in (1, n)]).broadcast_to([n for pair in pairs for n in pair])
    return spread.reshape([times * n for times, n in pairs])


@rule("flip")
def _flip(c: Call, x: Any, dims: Any) -> Any:
    for dim in dims if x.ndim else ():
        x = x[on_axis(dim, x.ndim, slice(None, None, -1))]
    return x.copy()


def _pairs(rank: int, padding: Any) -> list[tuple[int, int]]:
    """For each axis. PyTorch lists them from the last."""
    pairs = list(zip(padding[::2], padding[1::2]))[::-1]
    return [(0, 0)] * (rank - len(pairs)) + pairs


def _extended(x: Any, pairs: list[tuple[int, int]], mode: str) -> Any:
    """Negative padding cuts afterwards, so the other end may still mirror or repeat what it cuts."""
    y = functions.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], mode)
    return y[tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(y.shape, pairs))]


def _pad(mode: str, c: Call, x: Any, padding: Any) -> Any:
    return _extended(x, _pairs(x.ndim, padding), mode)


def _pad_backward(mode: str, c: Call, dy: Any, x: Any, padding: Any) -> Any:
    """Along each axis, padding is a gather at padded indices."""
    dx = widened(dy)
    for axis, pair in enumerate(_pairs(x.ndim, padding)):
        if any(pair):
            sources = _extended(functions.arange(x.shape[axis]), [pair], mode)
            dx = backward.gather(dx, sources, (*x.shape[: axis + 1], *dx.shape[axis + 1 :]), axis)
    return dx


@rule("constant_pad_nd")
def _constant_pad(c: Call, x: Any, padding: Any, value: Any = 0) -> Any:
    return functions.pad(x, _pairs(x.ndim, padding), "constant", fitted(value, c.dtype))


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _axes in (1, 2, 3):
        rule(f"{_name}_pad{_axes}d")(partial(_pad, _mode))
        rule(f"{_name}_pad{_axes}d_backward")(partial(_pad_backward, _mode))


rule("tril")(lambda c, x, diagonal=0: select(diagonals(x.shape) <= diagonal, x, 0))
rule("triu")(lambda c, x, diagonal=0: select(diagonals(x.shape) >= diagonal, x, 0))


def _updated(x: Any, dim: int, index: Any, source: Any) -> Any:
    x[on_axis(dim, x.ndim, index)] = typed(source, x.dtype)
    return x


@rule("slice_scatter")
def _slice_scatter(
    c: Call, x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return _updated(c.writable(x), dim, slice(start, end, step), source)


rule("select_scatter")(lambda c, x, source, dim, index: _updated(c.writable(x), dim, index, source))
rule("slice_backward")(lambda c, dy, shape, dim, *bounds: _updated(filled(c, shape, 0), dim, slice(*bounds), dy))
rule("select_backward")(lambda c, dy, shape, dim, index: _updated(filled(c, shape, 0), dim, index, dy))
