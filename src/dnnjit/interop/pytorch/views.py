"""Rules that only look at memory in another way, and those that create, join and copy tensors."""

from itertools import accumulate
from typing import Any

from dnnjit.api import tensors
from dnnjit.api.elementwise import select
from dnnjit.api.movement import concat
from dnnjit.core.errors import Unimplemented
from dnnjit.interop.indexing import diagonals, on_axis
from dnnjit.interop.pytorch.table import VIEWS, Call, rule, typed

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


def _filled(c: Call, shape: Any, value: Any) -> Any:
    return tensors.full(list(shape), value, out_dtype=c.dtype)


rule("full")(lambda c, shape, value, **_: _filled(c, shape, value))
rule("full_like fill.Scalar fill.Tensor")(lambda c, x, value, **_: _filled(c, x.shape, value))
rule("new_full")(lambda c, x, shape, value, **_: _filled(c, shape, value))
rule("scalar_tensor")(lambda c, value, **_: _filled(c, (), value))
rule("zeros empty.memory_format")(lambda c, shape, **_: _filled(c, shape, 0))
rule("zeros_like empty_like zero")(lambda c, x, **_: _filled(c, x.shape, 0))
rule("new_zeros new_empty new_empty_strided")(lambda c, x, shape, *_, **__: _filled(c, shape, 0))
rule("ones")(lambda c, shape, **_: _filled(c, shape, 1))
rule("ones_like")(lambda c, x, **_: _filled(c, x.shape, 1))
rule("new_ones")(lambda c, x, shape, **_: _filled(c, shape, 1))
rule("arange arange.start arange.start_step")(lambda c, *bounds, **_: tensors.arange(*bounds, out_dtype=c.dtype))


@rule("prims::iota")
def _iota(c: Call, length: int, *, start: int, step: int, **_: Any) -> Any:
    return tensors.arange(start, start + length * step, step, out_dtype=c.dtype)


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


def _padded(x: Any, padding: Any, mode: str, value: Any = 0) -> Any:
    pairs = list(zip(padding[::2], padding[1::2]))[::-1]
    if mode != "constant" and min(padding) < 0:
        raise Unimplemented("it mirrors or repeats elements that its negative padding cuts")
    return tensors.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, value)


rule("constant_pad_nd")(lambda c, x, padding, value=0: _padded(x, padding, "constant", value))
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda c, x, padding: _padded(x, padding, "reflect"))
rule("replication_pad1d replication_pad2d replication_pad3d")(lambda c, x, padding: _padded(x, padding, "edge"))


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
rule("slice_backward")(lambda c, dy, shape, dim, *bounds: _updated(_filled(c, shape, 0), dim, slice(*bounds), dy))
rule("select_backward")(lambda c, dy, shape, dim, index: _updated(_filled(c, shape, 0), dim, index, dy))
