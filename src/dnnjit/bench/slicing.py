"""Cuts a large call into smaller ones, whose results together are its own. The oracle takes one at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dnnjit.bench import blocks
from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.call import PADDING, Call, CaseArray

_POINTWISE = ("eltwise", "binary", "prelu", "select", "reorder", "sum")
_STATISTICS = ("mean", "variance")
_PER_CHANNEL = ("scale", "shift", "bias", "w")  # as gradients, these are sums over the slices


@dataclass(frozen=True)
class Slice:
    call: Call
    results: dict[str, np.ndarray]  # the parts of the outputs that it decides alone
    origin: tuple[int, ...]  # of its part of the result, or of dy


def _lead(call: Call) -> np.ndarray:
    """The array by whose axes a call is cut: the result, or its gradient."""
    return (call.given[0] if isinstance(call, BackwardCall) else call.dst).values


def _free_axes(call: Call) -> list[int]:
    """Those along which no output depends on another position's inputs."""
    forward, shape = getattr(call, "forward", call), _lead(call).shape
    op, options, axes = forward.op, forward.options, range(len(shape))
    is_deep = any(name == "depthwise" for name, *_ in call.post_ops)
    if type(call) not in (Call, BackwardCall) or "compensation" in options:
        return []
    if op == "attention":
        return [] if call is not forward or call.dropout else [*axes[: -2 if options.get("causal") else -1]]
    if op in ("conv", "deconv", "inner_product"):
        return [0, 1] if call is forward and options.get("groups", 1) == 1 and not is_deep else [0]
    if op == "prelu" and call is not forward:  # the slopes' gradient is either cut or summed, and never both
        return [axis for axis in axes if call.given[2].values.shape[axis] < shape[axis]] or [*axes]
    if op in (*_POINTWISE, "matmul", "softmax", "log_softmax", "shuffle", "concat", "reduce"):
        free = [axis for axis in axes if axis not in np.ravel(options.get("axis", ()))]
        # Dropout numbers the elements in row-major order, so a slice must be one run of them.
        return [axis for axis in free if not call.dropout or math.prod(shape[:axis]) == 1]
    if op == "lrn":
        return [0, *axes[2:]] if options["algorithm"] == "across_channels" else [0, 1]
    others = {"pool": [0, 1], "resample": [0, 1], "batch_norm": [1], "group_norm": [0]}
    return [*axes[:-1]] if op in ("layer_norm", "rms_norm") else others.get(op, [])


def _own_axis(call: Call, axis: int, role: int | str, rank: int) -> int | None:
    """The axis of an operand, option or output that runs along the lead's `axis`. None where it has no such axis."""
    op, total = getattr(call, "forward", call).op, _lead(call).ndim
    role = role - isinstance(call, BackwardCall) if isinstance(role, int) else role.removeprefix("diff_")
    if op.endswith("_norm") and role in (1, 2, *_STATISTICS, *_PER_CHANNEL):
        return 0 if op == "batch_norm" else axis if role in _STATISTICS else None
    if op in ("conv", "deconv", "inner_product"):
        if role in (1, 2, *_PER_CHANNEL):
            return None if axis == 0 else int(op == "deconv" and role == 1)
        if role in (0, "x"):
            return 0 if axis == 0 else None
    if op == "matmul" and (role, total - axis) in ((0, 1), (1, 2)):
        return None
    if op == "attention" and role in (1, 2) and axis == total - 2:
        return None
    return axis - total + rank if axis - total + rank >= 0 else None


def _mapped(call: Call, axis: int, cut: Callable[[np.ndarray, int], np.ndarray]) -> Call:
    """With `cut` applied to each array that runs along the axis, and that array's own axis."""

    def part(item: Any, role: int | str = "") -> Any:
        if isinstance(item, CaseArray):
            parts = {name: part(getattr(item, name), role) for name in ("values", "scale", "zero_point")}
            return replace(item, **parts)
        own = _own_axis(call, axis, role, item.ndim) if isinstance(item, np.ndarray) and item.ndim else None
        return item if own is None or item.shape[own] == 1 else cut(item, own)

    return replace(
        call,
        operands=[part(operand, position) for position, operand in enumerate(call.operands)],
        dst=part(call.dst, call.names[0] if isinstance(call, BackwardCall) else ""),
        options={name: part(value, name) for name, value in call.options.items()},
        post_ops=[step if step[0] == "depthwise" else tuple(map(part, step)) for step in call.post_ops],
    )


def _values(call: Call) -> int:
    count = sum(operand.values.size for operand in (*call.given, call.dst))
    if call.op == "attention":  # its scores
        count += math.prod(call.dst.values.shape[:-1]) * call.given[1].values.shape[-2]
    return count


def _halves(whole: Slice, axis: int) -> list[Slice]:
    """Two slices that share no group of scales or heads. There are none where the axis holds only one."""
    call, size, counts = whole.call, _lead(whole.call).shape[axis], list[int]()

    def counted(array: np.ndarray, own: int) -> np.ndarray:
        counts.append(array.shape[own])
        return array

    _mapped(call, axis, counted)
    scale = call.dst.scale if call.dst.dynamic else None  # it depends on all the values that share it
    if (groups := math.gcd(size, *counts)) < 2 or (scale is not None and (not scale.ndim or scale.shape[axis] == 1)):
        return []

    def half(start: int, end: int) -> Slice:
        def cut(array: np.ndarray, own: int) -> np.ndarray:
            step = array.shape[own] // groups
            return array[(slice(None),) * own + (slice(start * step, end * step),)]

        results, first = {}, size // groups * start
        for name, array in whole.results.items():
            role = call.names[0] if name == "dst" and isinstance(call, BackwardCall) else name
            own = None if name == PADDING else _own_axis(call, axis, "" if name == "scale" else role, array.ndim)
            if own is not None and array.shape[own] > 1:
                results[name] = cut(array, own)
        part = _mapped(call, axis, cut)
        if drop := call.dropout:
            part = replace(part, dropout=replace(drop, first=drop.first + first * _lead(call).size // size))
        return Slice(part, results, tuple(n + first * (i == axis) for i, n in enumerate(whole.origin)))

    return [half(0, groups // 2), half(groups // 2, groups)]


def slices(call: Call, results: dict[str, np.ndarray]) -> Iterator[Slice]:
    """The call itself if it is small. An output that no slice has among its `results` is the sum of theirs."""

    def split(whole: Slice) -> Iterator[Slice]:
        count = _values(whole.call)
        choices = [_halves(whole, axis) for axis in _free_axes(whole.call)] if count > blocks.MOST_VALUES else []
        best = min(filter(None, choices), key=lambda halves: _values(halves[1].call), default=None)
        if best is None or _values(best[0].call) > 0.9 * count:
            yield whole
        else:
            for half in best:
                yield from split(half)

    if type(call) not in (Call, BackwardCall):
        return iter([Slice(call, results, ())])
    return split(Slice(call, results, (0,) * _lead(call).ndim))
