"""Winograd's cost and error models, and its blocking."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import inf, prod

from dnnjit.backends.cpu.contraction.blocking import SHARED_ROW_CYCLES, most_rows
from dnnjit.backends.cpu.contraction.panels import Panels, panel_width
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule, varies
from dnnjit.backends.cpu.windows.cache_blocks import Partition, Source, packed_input, packed_size, whole
from dnnjit.backends.cpu.windows.direct import TRANSPOSE_CYCLES, balanced, flat_panels, packing_cycles
from dnnjit.backends.cpu.windows.locality import map_room
from dnnjit.backends.cpu.windows.toom_cook import ERROR_BOUND, MOST_PRODUCTS, Transform, expected_error, transform
from dnnjit.backends.cpu.windows.winograd import Transformed, Winograd
from dnnjit.core.dtypes import F32
from dnnjit.core.view import View, ceil_div, even_length, round_up
from dnnjit.ir.windows import Convolution, Window
from dnnjit.jit.specs import constant, runtime, specialized
from dnnjit.machine.target import Caches, odd_lines

LONG_AXIS = 32
FEW_CHANNELS = 8
LONGEST_FILTER = 16
MOST_POINTS = 512
NO_TILE = "no tile saves products within the error bound"
L3_BYTES_PER_CYCLE = 16
# Bytes a cycle, for weights of up to such a share of the last cache. A team's threads divide memory's rate.
FETCH_RATES = ((0.6, L3_BYTES_PER_CYCLE), (1, 7), (inf, 4.5))


@dataclass(frozen=True)
class Choice:
    cycles: float
    transforms: tuple[Transform, ...]
    input_cycles: float  # the part that each share of the output channels repeats

    @property
    def name(self) -> str:
        return "winograd_" + "x".join(str(t.size) for t in self.transforms)


def _axis_transforms(window: Window, outputs: int) -> list[Transform]:
    longest = ceil_div(window.taps, window.stride)
    sizes = range(1, min(outputs, MOST_PRODUCTS + 1 - longest) + 1) if longest > 1 else [1]
    return [transform(size, window.taps, window.stride) for size in sizes or [1]]


def possible_tiles(windows: Sequence[Window], outputs: Sequence[int]) -> list[tuple[Transform, ...]] | str:
    """Each tile of more than one output, as a transform for each axis; or why these windows have none."""
    if any(w.dilation > 1 or w.taps > LONGEST_FILTER or w.stride > LONGEST_FILTER for w in windows):
        return f"it takes no dilation, and no kernel or stride over {LONGEST_FILTER}"
    return [
        transforms
        for transforms in product(*map(_axis_transforms, windows, outputs))
        if any(t.size > 1 for t in transforms) and prod(t.products for t in transforms) <= MOST_POINTS
    ]


def _block_tiles(caches: Caches, tile_bytes: int, weight_bytes: int) -> int:
    """The tiles of a box. They should fit the second level, yet be enough to repay reading all the weights."""
    cheap = weight_bytes <= (caches.l3 // 2 if tile_bytes > caches.l2 // 8 else 2 * caches.l2)
    least = 12 if cheap else 24 if weight_bytes <= caches.l3 // 2 else 60
    return max(least, min(48, caches.l2 // 3 // tile_bytes))


def _guard_cycles(schedule: Schedule, form: Convolution, transforms: tuple[Transform, ...]) -> float:
    """For one tile. Pixels of a few channels differ much in magnitude, so that most tiles are checked row by row."""
    k_size, channels, lanes = form.x.shape[-1], form.epilogue.shape[-1], schedule.lanes(form.compute_type)
    pixels = prod(t.size * w.stride for t, w in zip(transforms, form.windows))
    rows = prod(t.size for t in transforms[:-1]) * prod(w.taps for w in form.windows) * (k_size < FEW_CHANNELS)
    panels = ceil_div(channels, panel_width(schedule.target, lanes, channels))
    return float(pixels * (ceil_div(k_size, lanes) + 1) + panels * rows)


def _estimate(schedule: Schedule, form: Convolution, transforms: tuple[Transform, ...]) -> Choice:
    (groups, images, *outputs, channels), k_size = form.epilogue.shape, form.x.shape[-1]
    lanes, caches, size = schedule.lanes(form.compute_type), schedule.target.caches, form.compute_type.size
    # A long axis loses little to its last tile. Leaving that out keeps one choice for all large images.
    tiles = images * prod(ceil_div(n, t.size) if n <= LONG_AXIS else n / t.size for n, t in zip(outputs, transforms))
    points, vectors = (
        prod(t.products for t in transforms),
        round_up(channels, panel_width(schedule.target, lanes, channels)) // lanes,
    )

    inward = outward = 0.0
    crossed = form.epilogue.outputs[0].strides[-1] != form.epilogue.outputs[0].dtype.size
    for axis, t in enumerate(transforms):
        before, after = transforms[:axis], transforms[axis + 1 :]
        lines = prod(u.products for u in before) * prod(u.span for u in after)
        inward += lines * max(t.work[0] / 1.7, t.products * (2.2 if not after else 1.1))
        outward += prod(u.size for u in before) * prod(u.products for u in after) * max(t.work[1] / 1.7, t.products)
    outward += prod(t.size for t in transforms) * (3 + epilogue_cycles(form.epilogue) + TRANSPOSE_CYCLES * crossed) + 20
    inward = groups * tiles * ceil_div(k_size, lanes) * inward + packing_cycles(form) * 1.3

    weight_bytes = points * k_size * vectors * lanes * size
    blocks = max(1, tiles / _block_tiles(caches, points * k_size * size, weight_bytes))
    rate = next(rate for share, rate in FETCH_RATES if groups * weight_bytes <= share * caches.l3)
    multiply = max(tiles, 4) * points * vectors * (k_size * (0.54 if vectors > 1 else 0.7) + 2)
    fetch = blocks * weight_bytes / rate if groups * weight_bytes > caches.l2 else 0
    cycles = inward + groups * (max(multiply, fetch) + 0.15 * min(multiply, fetch) + tiles * vectors * outward)
    cycles += 0 if form.dot else groups * tiles * _guard_cycles(schedule, form, transforms)
    if form.w.buffer.constant is None:
        cycles += groups * weight_bytes * 0.25 + 3000
    return Choice(cycles, transforms, inward)


def best_winograd(schedule: Schedule, form: Convolution) -> Choice | str:
    """The quickest tile that keeps the promised error. The number of threads has no say, since the bits follow it.

    Where there is none, the reason.
    """
    tiles = possible_tiles(form.windows, form.epilogue.shape[2:-1])
    if isinstance(tiles, str):
        return tiles
    if form.dot:
        tiles = [transforms for transforms in tiles if all(t.is_exact for t in transforms)]
    elif form.compute_type is F32:
        tiles = [transforms for transforms in tiles if expected_error(transforms, form.x.shape[-1]) <= ERROR_BOUND]
    choices = [_estimate(schedule, form, transforms) for transforms in tiles]
    return min(choices, key=lambda choice: choice.cycles) if choices else NO_TILE


def _is_pixel_run(view: View) -> bool:
    return view.strides[-2:] == (view.shape[-1] * view.dtype.size, view.dtype.size)


def plan_winograd(schedule: Schedule, form: Convolution, choice: Choice) -> None:
    target, compute_type, windows, transforms = schedule.target, form.compute_type, form.windows, choice.transforms
    (groups, images, *outputs, channels), k_size, lanes = (
        form.epilogue.shape,
        form.x.shape[-1],
        schedule.lanes(compute_type),
    )
    panel, points = panel_width(target, lanes, channels), prod(t.products for t in transforms)
    layout = Transformed(Panels(panel, len(windows) + 1, compute_type), transforms, form.dot is not None, target.fused)
    plain, transformed, limits = layout.parts(form.w, schedule.lay_out(form.w, layout))

    tile_step = round_up(k_size, lanes) * compute_type.size
    tile_step = odd_lines(tile_step) if tile_step % 1024 == 0 else tile_step
    weight_bytes, sizes = transformed.size * compute_type.size // groups, [1, *(t.size for t in transforms)]
    most_tiles = _block_tiles(target.caches, points * tile_step, weight_bytes)
    units = [ceil_div(n, size) for n, size in zip([images, *outputs], sizes)]
    cut = whole(units).until(sizes, lambda c: prod(c.sizes) <= most_tiles * 1.2)
    refetch = weight_bytes / L3_BYTES_PER_CYCLE * (0.5 if weight_bytes > target.caches.l2 else 0.15)
    costs = (
        groups * (refetch + points * k_size * channels / 16),
        choice.input_cycles + images * prod(outputs) * SHARED_ROW_CYCLES,
    )
    columns = ceil_div(channels, panel)
    cut, shares = balanced(schedule, cut, sizes, choice.cycles, groups, columns, costs)
    blocks, tasks = cut.blocks(schedule, choice.cycles, groups, shares)

    count, most = prod(cut.sizes), most_rows(target, form.dot) if panel > lanes else 8
    general = varies(form.layer, tuple(outputs))
    height = most if general else even_length(count, most)
    room = int(most_tiles * 1.2) + most
    packed = _packed_input(cut, sizes, form, odd_lines(tile_step) if tile_step % 512 == 0 else tile_step)
    point_step, product_step = odd_lines(room * tile_step), odd_lines(room * panel * compute_type.size)
    out = form.epilogue.outputs[0]
    sizes_at = packed_size(packed)
    tiles_at = sizes_at + map_room(packed)
    spec = Winograd(
        compute_type,
        Source.of(form.x, windows, packed),
        flat_panels(plain, len(windows) + 1),
        flat_panels(transformed, len(windows) + 1),
        None if form.dot else Ref.exact(limits),
        BoundEpilogue.of(form.epilogue, len(outputs) + 1),
        blocks,
        transforms,
        tuple(map(runtime, outputs)),
        specialized(outputs[-1] % transforms[-1].size),
        height,
        panel,
        Run.of(channels, panel, constant),
        channels,
        runtime(sizes_at),
        runtime(tiles_at),
        runtime(tiles_at + points * point_step),
        tile_step,
        point_step,
        product_step,
        groups == 1
        and all(map(_is_pixel_run, (form.x, out)))
        and (form.x.size + out.size) * compute_type.size > target.caches.l3 // 2,
        form.dot,
    )
    schedule.launch(spec, tasks, choice.cycles, tiles_at + points * (point_step + product_step), choice.name, general)


def _packed_input(cut: Partition, sizes: list[int], form: Convolution, pixel_bytes: int) -> View:
    outputs = [n * size for n, size in zip(cut.sizes, sizes)]
    return packed_input(outputs, form.windows, pixel_bytes // form.compute_type.size, form.compute_type)
