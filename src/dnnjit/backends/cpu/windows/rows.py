"""A row of a windowed kernel's outputs as tiles. Those at its ends have code of their own, which skips the padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.core.view import ceil_div, round_up
from dnnjit.ir.windows import Window
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import Int
from dnnjit.machine.model import LINE

LONGEST_UNROLLED = 15  # the most taps along a row that are unrolled
MOST_EDGE_TILES = 2  # at each end of a row; with more, the padding is written out in a packed input


@dataclass(frozen=True)
class Segment(Spec):
    """A row's outputs `start` to `stop`, in tiles of `outputs`. A tile's inputs `low` to `high` are not padding."""

    start: Int
    stop: Int
    outputs: int
    low: int
    high: int


def tiles_of(k: Kernel, segments: Sequence[Segment], first: Int, last: Int) -> Iterator[tuple[Segment, Int]]:
    """Each tile from output `first` to `last`: its segment, and its first output."""
    for segment in segments:
        for pixel in k.loop(k.max(segment.start, first), k.min(segment.stop, last), segment.outputs):
            yield segment, pixel


def uses_of(window: Window, segment: Segment) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each input of a tile's row that is not padding, with the outputs and taps that use it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for output, tap in product(range(segment.outputs), range(window.taps)):
        if segment.low <= (pixel := output * window.stride + tap * window.dilation) < segment.high:
            uses.setdefault(pixel, []).append((output, tap))
    return sorted(uses.items())


def prefetch_tile(k: Kernel, windows: Sequence[Window], x: Ref, out: Ref, tile: int, width: int, number: Int) -> None:
    """Prefetches share `number`, of `width` channels' bytes, of the next tile's new inputs and of its outputs."""
    *above, last = windows
    newest = x.moved(*(w.span() - 1 for w in above), last.span(tile), 0)
    rows = [newest.moved(-row, 0, 0) for row in range(min(above[-1].stride, above[-1].taps))] if above else [newest]
    for ref, stride in (*((row, last.stride) for row in rows), (out.moved(tile, 0), 1)):
        length = tile * stride * width * ref.dtype.size
        for offset in range(0, length, LINE):
            k.prefetch(ref.address + number * length + offset, 2)


def row_segments(window: Window, inputs: int, outputs: int, tile: int, general: bool) -> tuple[list[Segment], bool]:
    """A row's segments, and whether they read the padding, which a packed input must then hold."""
    skips = window.taps <= LONGEST_UNROLLED or not window.is_padded(inputs, outputs)
    if skips and (segments := _segments(window, inputs, outputs, tile, True, general)):
        return segments, False
    return _segments(window, inputs, outputs, tile, False, general) or [], True


def _segments(
    window: Window, inputs: int, outputs: int, tile: int, padded: bool, general: bool
) -> list[Segment] | None:
    """A row's tiles, with equal neighbours as one segment. None where too many meet the padding.

    The `general` form ends in single outputs, so that its code does not depend on the row's length.
    """

    def pattern(first: int, size: int) -> tuple[int, int, int]:
        start, span = first * window.stride - window.before, window.span(size)
        return (size, min(span, max(0, -start)), max(0, min(span, inputs - start))) if padded else (size, 0, span)

    # The outputs from `left` to `right` read no padding.
    left = min(outputs, ceil_div(max(0, window.before), window.stride)) if padded else 0
    inside = (inputs + window.before - window.span()) // window.stride
    right = max(left, min(outputs, inside + 1)) if padded else outputs
    if max(left, outputs - right) > MOST_EDGE_TILES * tile:
        return None
    start = min(round_up(left, tile), outputs)
    stop = max(start, right // tile * tile)
    edge = [(first, min(first + tile, outputs)) for first in (*range(0, start, tile), *range(stop, outputs, tile))]
    runs = [(first, last, pattern(first, last - first)) for first, last in edge]
    if general and start <= right and outputs - right <= MOST_EDGE_TILES:
        runs = [run for run in runs if run[0] < start] + [(o, o + 1, pattern(o, 1)) for o in range(right, outputs)]
        runs.append((stop, right, (1, 0, window.span())))
    elif start == stop:
        return [Segment(runtime(first), runtime(last), *key) for first, last, key in runs]
    runs.append((start, stop, (tile, 0, window.span(tile))))
    runs.sort(key=lambda run: (run[0], -run[2][0]))
    return [Segment(runtime(first), runtime(last), *key) for first, last, key in runs]
