"""The blocking of a depthwise weight gradient."""

from math import prod

from dnnjit.backends.cpu.backward.depthwise import DepthwiseWeights
from dnnjit.backends.cpu.backward.slices import cut_for, join_slices, slice_count, sliced_blocks
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.windows.cache_blocks import ImageCut, Source, packed_input, packed_size
from dnnjit.backends.cpu.windows.plan_stencil import groups_share_vectors, in_blocks
from dnnjit.backends.cpu.windows.rows import row_segments
from dnnjit.core.view import View, ceil_div, even_length, pieces, round_up
from dnnjit.ir.adjoints import WeightGradient
from dnnjit.ir.epilogue import merged
from dnnjit.ir.windows import Window
from dnnjit.jit.specs import runtime
from dnnjit.machine.model import LINE, odd_lines

SLICE_PIXELS = 16  # the fewest pixels in a slice, for each tap: a slice clears and joins one partial sum a tap
MOST_OUTPUTS, MOST_HELD = 8, 7  # the most outputs of a tile, and the most taps of a row that it takes together
PACKED_LINES = 2  # cache lines of channels for each pixel of a packed input
FMA_SLOWDOWN = 1.2  # Against peak FMA throughput.
LONG_PIXEL = 16 * LINE  # the hardware prefetcher follows a tile's pixels only if each has this many bytes


def plan_depthwise(schedule: Schedule, form: WeightGradient) -> bool:
    """Plans the depthwise kernel if a vector holds several whole groups, and returns whether it did."""
    (groups, *taps, inputs, outputs), compute_type = form.epilogue.shape, form.compute_type
    lanes = schedule.lanes(compute_type)
    if not groups_share_vectors(form.epilogue.shape, lanes):
        return False
    if not (views := merged([form.x.move(0, -2), form.dy.move(0, -2)], form.x.rank - 2, form.x.rank)):
        return False
    (x, dy), windows, channels, target = views, form.windows, groups * outputs, schedule.target
    points, row, held = [Window(1)] * len(windows), dy.shape[-2], even_length(taps[-1], MOST_HELD)
    room = target.registers - 1 - (outputs > 1) - 2 * (not target.fused)
    # Pixels that fall in few sets of the cache evict each other, so a tile then takes each line whole.
    crowded = x.strides[-2] * windows[-1].stride % LONG_PIXEL == 0 and target.vector_bytes < LINE
    vectors = 2 if crowded and room // 2 - held >= 3 else 1
    tile = even_length(row, min(MOST_OUTPUTS, room // vectors - held))
    segments, reads_padding = row_segments(windows[-1], x.shape[-2], row, tile, general=False)
    packs_x, packs_dy = (view.strides[-1] != view.dtype.size for view in (x, dy))
    packs_x = packs_x or reads_padding
    channel_block = min(channels, PACKED_LINES * LINE // compute_type.size) if packs_x or packs_dy else channels

    def packed_inputs(cut: ImageCut, size: int) -> tuple[View | None, View | None]:
        sizes = [*cut.sizes[:-1], cut.sizes[-1] * tile]
        return (
            packed_input(sizes, windows, size * inputs // outputs, compute_type) if packs_x else None,
            packed_input(sizes, points, size, compute_type) if packs_dy else None,
        )

    def fits(cut: ImageCut) -> bool:
        return sum(map(packed_size, packed_inputs(cut, channel_block))) <= target.model.l2.size // 2

    pixels, units = prod(dy.shape[:-1]), [*dy.shape[:-2], ceil_div(row, tile)]
    slices = slice_count(form, pixels, SLICE_PIXELS * max(prod(taps) * inputs, 8))
    cut = cut_for(units, [1] * (len(units) - 1) + [tile if packs_x else 1e-3], slices, fits)
    cycles = pixels * ceil_div(channels, lanes) * (prod(taps) * inputs * (FMA_SLOWDOWN * schedule.model.fma_cycles) + 1)
    if (team := schedule.team(cycles)) > slices and channel_block == channels:
        channel_block = min(channels, max(lanes, channels // ceil_div(team, slices) // lanes * lanes))

    is_far = (x.size + dy.size) * compute_type.size > target.model.l3.size // (2 if x.strides[-2] >= LONG_PIXEL else 8)
    sums = View.dense([slices, *taps, inputs, round_up(channels, lanes)], compute_type)
    for number, count, size in pieces(channels, channel_block):
        first = number * channel_block
        packed_x, packed_dy = packed_inputs(cut, size)
        own = View.dense([*taps, inputs, odd_lines(size * compute_type.size) // compute_type.size], compute_type)
        own_at = packed_size(packed_x) + packed_size(packed_dy)
        source = in_blocks(first // outputs * inputs, count, size // outputs * inputs, x)
        spec = DepthwiseWeights(
            compute_type=compute_type,
            source=Source.of(source, windows, packed_x, 0 if reads_padding else None),
            dy=Source.of(in_blocks(first, count, size, dy), points, packed_dy, None),
            sums=Ref.of(in_blocks(first, count, size, sums).move(0, 1), 2),
            blocks=sliced_blocks(cut, slices),
            channel_blocks=runtime(count),
            group=(inputs, outputs),
            tile=tile,
            segments=tuple(segments),
            row=runtime(row),
            width=vectors * lanes,
            held=held,
            dy_at=runtime(packed_size(packed_x)),
            own_at=runtime(own_at),
            own=own.strides,
            prefetch=channel_block == channels and not (packs_x or packs_dy) and is_far,
        )
        schedule.launch(spec, slices * count, cycles * count * size / channels, own_at + own.buffer.nbytes)

    def arranged(total: View) -> View:
        return total.slice(-1, 0, channels).split(-1, groups, outputs).move(-2, 0)

    join_slices(schedule, form, sums, arranged)
    return True
