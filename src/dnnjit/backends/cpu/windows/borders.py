"""Recomputes border tiles without their taps in the padding, for a deconvolution, which has no terms there.

The kernels multiply those taps by zeros. That changes nothing unless a weight is not finite, and then leaves a NaN.
Only such a tile is computed again, in the same order, so its other results keep their bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from dnnjit.backends.cpu.contraction.tile import Lines, Tile
from dnnjit.backends.cpu.epilogues import Ref, tree
from dnnjit.backends.cpu.windows.cache_blocks import Source, is_inside
from dnnjit.jit.values import I32, Int, Value


def when_undefined(tile: Tile) -> AbstractContextManager[None]:
    total = tree(Value.__add__, [value for row in tile.values() for value in row])
    return tile.v.k.when(tile.v.any(total.ne(total)), rare=True)


def _taps(tile: Tile, source: Source, position: Sequence[Int]) -> Iterator[tuple[Int, list[Int], list[Int]]]:
    """Along the source's last axes: each tap's number, its offsets from the first tap, and its place in the image."""
    k, rank = tile.v.k, len(position)
    windows, origin = source.windows[-rank:], source.origin([*[0] * (len(source.windows) - rank), *position])[-rank:]
    number = k.var(0)
    for tap in k.grid([w.taps for w in windows]):
        offsets = [t * w.dilation for t, w in zip(tap, windows)]
        yield number.value, offsets, [start + offset for start, offset in zip(origin, offsets)]
        number.value += 1


def convolve_inside(tile: Tile, source: Source, x: Ref, weights: Lines, position: Sequence[Int]) -> None:
    """Recomputes a tile of neighbouring outputs, the first of which is at `position`. Channels lie in the lanes."""
    v, k_size, row_bytes = tile.v, source.channels, tile.vectors * tile.v.target.vector_bytes
    results = v.k.local(tile.rows * row_bytes)
    for i in v.k.loop(tile.rows):
        one, inputs = Tile(v, 1, tile.vectors, tile.instruction), x.moved(i * source.windows[-1].stride, 0)
        for number, offsets, places in _taps(tile, source, [*position[:-1], position[-1] + i]):
            with v.k.when(is_inside(places, source.extents)):
                row = Lines([inputs.moved(*offsets, 0).address], x.strides[-1], x.dtype)
                one.multiply(row, weights.moved(number * k_size * weights.step), k_size, unroll=1)
        one.save(results + i * row_bytes)
    tile.restore(results)


def convolve_planes_inside(tile: Tile, source: Source, x: Ref, weights: Lines, position: Sequence[Int]) -> None:
    """As `convolve_inside`, with the outputs in the lanes. `x` has the channel first, and a unit axis last."""
    v, k, k_size, extents = tile.v, tile.v.k, source.windows[0].taps, source.extents[1:]
    results = k.local(tile.rows * tile.vectors * v.target.vector_bytes)
    lanes = k.constant(I32.times(v.lanes), range(v.lanes))
    for i, j in k.grid([tile.rows, k.index(tile.vectors)]):
        total = k.var(v.constant(0))
        for number, offsets, places in _taps(tile, source, [*position[:-1], position[-1] + j * v.lanes]):
            low, high = (k.clamp(edge - places[-1], 0, v.lanes).resize(I32) for edge in (0, extents[-1]))
            with k.when(is_inside(places[:-1], extents)):
                for channel in k.loop(k_size):
                    weight = weights.starts[0] + i * weights.dtype.size + (number * k_size + channel) * weights.step
                    pixels = v.load(x.at(channel).moved(*offsets, 0).moved(j * v.lanes, 0).address)
                    added = v.fma(v.broadcast(weight, weights.dtype), pixels, total.value)
                    total.value = k.select((lanes >= low) & (lanes < high), added, total.value)
        v.store(total.value, results + (i * tile.vectors + j) * v.target.vector_bytes)
    tile.restore(results)
