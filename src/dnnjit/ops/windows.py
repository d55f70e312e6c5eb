"""The geometry that convolution and pooling share: how their options are read, and the shapes that follow."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.ir.windows import Window
from dnnjit.ops.operands import Operand
from dnnjit.ops.options import as_integer, describe

Pads = list[tuple[int, int]]
LARGEST_OPTION = 1 << 24  # of a stride, dilation, kernel or padding: their products must stay within 64 bits
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]


def spatial_rank(x: Operand) -> int:
    if not 3 <= len(x.shape) <= 5:
        raise InvalidArguments(f"{x.name} has shape {x.shape}; use (N, C) and one to three spatial dimensions")
    return len(x.shape) - 2


def _bounded(name: str, given: object, least: int | None) -> int:
    if abs(value := as_integer(name, given, least)) > LARGEST_OPTION:
        raise InvalidArguments(f"{name} is {value}; at most {LARGEST_OPTION} is allowed")
    return value


def for_each_axis(name: str, given: object, rank: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * rank
    if len(given) != rank:
        raise InvalidArguments(f"{name} has {len(given)} entries; use one number, or one for each of {rank} dimensions")
    return given


def per_axis(name: str, given: object, rank: int, least: int = 1) -> Shape:
    return tuple(_bounded(name, item, least) for item in for_each_axis(name, given, rank))


def as_pairs(padding: object, rank: int) -> list[Sequence[object]]:
    """(before, after) for each axis. One number stands for both."""
    pairs = [x if isinstance(x, list | tuple) else (x, x) for x in for_each_axis("padding", padding, rank)]
    if any(len(pair) != 2 for pair in pairs):
        raise InvalidArguments(f"padding is {describe(padding)} with an entry that is no (before, after) pair")
    return [*pairs]


def read_padding(given: object, totals: Sequence[int]) -> Pads:
    """`totals` is what "same" adds along each axis. The odd one goes after, as in PyTorch and TensorFlow."""
    if isinstance(given, str):
        if given not in ("same", "valid"):
            raise InvalidArguments(f"padding is {given!r}; use numbers, (before, after) pairs, 'same' or 'valid'")
        return [(total // 2, total - total // 2) if given == "same" else (0, 0) for total in totals]
    pairs = as_pairs(given, len(totals))
    return [(_bounded("padding", before, None), _bounded("padding", after, None)) for before, after in pairs]


def slide(
    extents: Shape, kernel: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, ceil_mode: bool = False
) -> tuple[tuple[Window, ...], Shape, Pads]:
    """The windows, the output's extents, and the padding."""
    rank = len(extents)
    plain = list(map(Window, kernel, per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)))
    pads = read_padding(padding, [max(0, w.span(ceil_div(n, w.stride)) - n) for w, n in zip(plain, extents)])
    outputs = []
    for window, extent, (before, after) in zip(plain, extents, pads):
        room = extent + before + after - window.span() + (window.stride - 1) * ceil_mode
        if room < 0 or not window.taps:
            spans = tuple(w.span() for w in plain)
            raise InvalidArguments(
                f"the kernel {kernel} spans {spans}, which does not fit x's {extents} with padding {pads}"
            )
        count = room // window.stride + 1
        outputs.append(count - (ceil_mode and count > 1 and (count - 1) * window.stride >= extent + before))
    return tuple(w._replace(before=before) for w, (before, _) in zip(plain, pads)), tuple(outputs), pads


def spread(
    x: Shape, w: Shape, stride: PerAxis, padding: Padding, output_padding: PerAxis, dilation: PerAxis
) -> tuple[tuple[Window, ...], Shape]:
    """For a deconvolution: the windows of the convolution that it transposes, and its output's extents."""
    rank = len(x) - 2
    plain = list(map(Window, w[2:], per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)))
    pads = read_padding(padding, [window.span() - window.stride for window in plain])
    extra = per_axis("output_padding", output_padding, rank, 0)
    extents = tuple(window.span(n) - sum(pad) + more for window, n, pad, more in zip(plain, x[2:], pads, extra))
    if min(*extents, *w[2:], *x[2:]) < 1:
        raise InvalidArguments(f"x {x} and w {w} with padding {pads} leave no output: it would be {extents}")
    return tuple(window._replace(before=before) for window, (before, _) in zip(plain, pads)), extents


def channels_last(view: View) -> View:
    return view.move(1, -1)
