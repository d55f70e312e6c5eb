"""The blocking of a depthwise weight gradient."""

from math import prod

from dnnjit.core.view import View, ceil_div, even_length, pieces, round_up
from dnnjit.cpu.adjoints.depthwise import DepthwiseWeights
from dnnjit.cpu.adjoints.slices import cut_for, join_slices, slice_count, sliced_boxes
from dnnjit.cpu.formula import Ref
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.windows.boxes import Cut, Source, patch_room, patch_view
from dnnjit.cpu.windows.plan_stencil import groups_share_vectors, in_blocks
from dnnjit.forms.adjoints import Correlation
from dnnjit.forms.body import merged
from dnnjit.forms.windows import Window
from dnnjit.isa.target import LINE
from dnnjit.jit.specs import given

SLICE_PIXELS = 384
LONGEST_ROW = 256  # of a box: one chain of sums
STEP_OUTPUTS = 4
STAGED_LINES = 2  # of channels, for each pixel of a patch


def plan_depthwise(schedule: Schedule, form: Correlation) -> bool:
    """Where a vector holds several whole groups. Tells whether it does."""
    (groups, *_, inputs, outputs), lanes, real = form.body.shape, schedule.lanes(form.real), form.real
    if not groups_share_vectors(form.body.shape, lanes):
        return False
    if not (views := merged([form.x.move(0, -2), form.dy.move(0, -2)], form.x.rank - 2, form.x.rank)):
        return False
    is_line, channels = len(form.windows) == 1, groups * outputs
    x, dy = (view.insert(1) if is_line else view for view in views)
    windows = (Window(1), *form.windows) if is_line else form.windows
    points = [Window(1)] * len(windows)
    staged_x, staged_dy = (view.strides[-1] != view.dtype.size for view in (x, dy))
    block = min(channels, STAGED_LINES * LINE // real.size) if staged_x or staged_dy else channels

    def patches(cut: Cut, size: int) -> tuple[View | None, View | None]:
        return (
            patch_view(cut.sizes, windows, size * inputs // outputs, real) if staged_x else None,
            patch_view(cut.sizes, points, size, real) if staged_dy else None,
        )

    def fits(cut: Cut) -> bool:
        return sum(map(patch_room, patches(cut, block))) <= schedule.target.caches.l2 // 2

    units, taps = dy.shape[:-1], [w.taps for w in windows]
    slices = slice_count(form, prod(units), SLICE_PIXELS)
    cut = cut_for(units, [1] * (len(units) - 1) + [1 if staged_x else 1e-3], slices, fits)
    cut = cut.divided(-1, max(cut.parts[-1], ceil_div(units[-1], LONGEST_ROW)))
    cycles = prod(units) * ceil_div(channels, lanes) * (prod(taps) * inputs * 0.6 + 1)
    if (team := schedule.team(cycles)) > slices and block == channels:
        block = min(channels, round_up(ceil_div(channels, ceil_div(team, slices)), LINE // real.size))

    spare = schedule.target.registers - 1 - STEP_OUTPUTS - (outputs > 1) - (not schedule.target.fused)
    wide = even_length(taps[-1], spare)
    tall = even_length(taps[-2], spare // wide)
    sums = View.dense([slices, *taps, inputs, round_up(channels, lanes)], real)
    for number, count, size in pieces(channels, block):
        first = number * block
        x_patch, dy_patch = patches(cut, size)
        spec = DepthwiseWeights(
            real,
            Source.of(in_blocks(first // outputs * inputs, count, size // outputs * inputs, x), windows, x_patch, None),
            Source.of(in_blocks(first, count, size, dy), points, dy_patch, None),
            Ref.of(in_blocks(first, count, size, sums).move(0, 1), 2),
            sliced_boxes(cut, slices),
            given(count),
            (inputs, outputs),
            (tall, wide),
            STEP_OUTPUTS,
            given(patch_room(x_patch)),
            not (staged_x or staged_dy or is_line) and tall == taps[-2] and inputs == 1,
        )
        schedule.launch(
            spec, slices * count, cycles * count * size / channels, patch_room(x_patch) + patch_room(dy_patch)
        )

    def arranged(total: View) -> View:
        return (total.at(0, 0) if is_line else total).slice(-1, 0, channels).split(-1, groups, outputs).move(-2, 0)

    join_slices(schedule, form, sums, arranged)
    return True
