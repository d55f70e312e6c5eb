"""Winograd's cost and error models, and its blocking."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from dnnjit.backends.cpu.contraction.blocking import most_rows
from dnnjit.backends.cpu.contraction.panels import Panels, panel_width
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.runs import Run
from dnnjit.backends.cpu.schedule import Schedule, varies
from dnnjit.backends.cpu.windows.cache_blocks import ImageCut, Source, packed_input, packed_size, whole
from dnnjit.backends.cpu.windows.direct import TRANSPOSE_CYCLES, balanced, flat_panels, packing_cycles
from dnnjit.backends.cpu.windows.locality import map_room
from dnnjit.backends.cpu.windows.toom_cook import CHANNEL_ERROR_BOUND, MOST_PRODUCTS, Transform, chain_of, transform
from dnnjit.backends.cpu.windows.winograd import Transformed, Winograd
from dnnjit.core.dtypes import F32
from dnnjit.core.view import View, ceil_div, even_length, round_up
from dnnjit.ir.windows import Convolution, Window
from dnnjit.jit.specs import constant, runtime, specialized
from dnnjit.machine.model import MachineModel, odd_lines

LONG_AXIS = 32
FEW_CHANNELS = 8
LONGEST_FILTER = 16
MOST_POINTS = 512
ONLY_DIRECT, ONLY_WINOGRAD = "only direct sums were allowed", "Winograd was asked for"
NO_TILE = "no tile saves products within the error bound"

TRANSFORM_OPS = 1.7  # The instructions a cycle that a transform sustains.
STORE_CYCLES, SCATTER_CYCLES = 1.1, 2.2  # For each point of an input transform: to the stack, and to its own matrix.
OUTPUT_CYCLES, TILE_CYCLES = 3, 20  # Beside the output transform: for each vector of results, and for each tile.
HALO_SLOWDOWN = 1.3  # Of packing the input, since small cache blocks overlap much.
FMA_SLOWDOWN, ONE_VECTOR_SLOWDOWN = 1.08, 1.4  # Against peak FMA throughput: of a tile, and of one a vector wide.
BLOCK_SLACK = 1.2  # A cache block may exceed its ideal size by this factor, so that the image divides evenly.
SAVE_CYCLES, ADD_CYCLES = 2, 3  # For each vector of products, and for each further piece of its sum.
EXPOSED_FETCH = 0.15  # The share of fetching the weights that the products do not hide.
EXPOSED_REFETCH = 0.5  # The same for one more cache block, where the weights outgrow L2.
IDLE_ROWS_CYCLES = 1 / 16  # For each weight: what a cache block loses to its last, low tile of rows.
FILTER_CYCLES, FILTER_LAUNCH_CYCLES = 0.25, 3000  # Transforming weights that are not packed: a byte, and a call.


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
    tiles = [tile for tile in product(*map(_axis_transforms, windows, outputs)) if any(t.size > 1 for t in tile)]
    return [tile for tile in tiles if prod(t.products for t in tile) <= MOST_POINTS]


def _block_tiles(model: MachineModel, tile_bytes: int, weight_bytes: int) -> int:
    """The tiles of a cache block. They should fit L2, yet be enough to repay reading all the weights."""
    cheap = weight_bytes <= (model.l3.size // 2 if tile_bytes > model.l2.size // 8 else 2 * model.l2.size)
    least = 12 if cheap else 24 if weight_bytes <= model.l3.size // 2 else 60
    return max(least, min(48, model.l2.size // 3 // tile_bytes))


def _guard_cycles(schedule: Schedule, form: Convolution, transforms: tuple[Transform, ...]) -> float:
    """For one tile. Pixels of a few channels differ much in magnitude, so that most tiles are checked row by row.

    About one row in K then fails, and is summed directly.
    """
    k_size, channels, lanes = form.x.shape[-1], form.epilogue.shape[-1], schedule.lanes(form.compute_type)
    pixels = prod(t.size * w.stride for t, w in zip(transforms, form.windows))
    rows = prod(t.size for t in transforms[:-1]) * prod(w.taps for w in form.windows) * (k_size < FEW_CHANNELS)
    panels = ceil_div(channels, panel_width(schedule.target, lanes, channels))
    direct = rows * transforms[-1].size * ceil_div(channels, lanes) * schedule.model.fma_cycles
    return float(pixels * (ceil_div(k_size, lanes) + 1) + panels * rows + direct)


def _chain(form: Convolution, transforms: tuple[Transform, ...]) -> int:
    """Only sums in f32 need pieces."""
    k_size = form.x.shape[-1]
    return chain_of(transforms, k_size)[0] if form.compute_type is F32 and not form.dot else k_size


def _estimate(schedule: Schedule, form: Convolution, transforms: tuple[Transform, ...]) -> Choice:
    (groups, images, *outputs, channels), k_size = form.epilogue.shape, form.x.shape[-1]
    lanes, model, size = schedule.lanes(form.compute_type), schedule.model, form.compute_type.size
    # A long axis loses little to its last tile. Leaving that out keeps one choice for all large images.
    tiles = images * prod(ceil_div(n, t.size) if n <= LONG_AXIS else n / t.size for n, t in zip(outputs, transforms))
    points = prod(t.products for t in transforms)
    vectors = round_up(channels, panel_width(schedule.target, lanes, channels)) // lanes

    inward = outward = 0.0
    crossed = form.epilogue.outputs[0].strides[-1] != form.epilogue.outputs[0].dtype.size
    for axis, t in enumerate(transforms):
        before, after = transforms[:axis], transforms[axis + 1 :]
        lines = prod(u.products for u in before) * prod(u.span for u in after)
        inward += lines * max(t.work[0] / TRANSFORM_OPS, t.products * (STORE_CYCLES if after else SCATTER_CYCLES))
        lines = prod(u.size for u in before) * prod(u.products for u in after)
        outward += lines * max(t.work[1] / TRANSFORM_OPS, t.products)
    each = OUTPUT_CYCLES + epilogue_cycles(model, form.epilogue) + TRANSPOSE_CYCLES * crossed
    outward += prod(t.size for t in transforms) * each + TILE_CYCLES
    inward = groups * tiles * ceil_div(k_size, lanes) * inward + packing_cycles(form) * HALO_SLOWDOWN
    weight_bytes = points * k_size * vectors * lanes * size
    blocks = max(1, tiles / _block_tiles(model, points * k_size * size, weight_bytes))
    fma = model.fma_cycles * (FMA_SLOWDOWN if vectors > 1 else ONE_VECTOR_SLOWDOWN)
    pieces = ceil_div(k_size, _chain(form, transforms))
    multiply = (
        max(tiles, model.fma_latency) * points * vectors * (k_size * fma + SAVE_CYCLES + ADD_CYCLES * (pieces - 1))
    )
    traffic = blocks * weight_bytes if groups * weight_bytes > model.l2.size else 0
    products = model.roofline(multiply, traffic, groups * weight_bytes, EXPOSED_FETCH)
    cycles = inward + groups * (products + tiles * vectors * outward)
    cycles += 0 if form.dot else groups * tiles * _guard_cycles(schedule, form, transforms)
    if form.w.buffer.constant is None:
        cycles += groups * weight_bytes * FILTER_CYCLES + FILTER_LAUNCH_CYCLES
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
        tiles = [transforms for transforms in tiles if chain_of(transforms, form.x.shape[-1])[1] <= CHANNEL_ERROR_BOUND]
    choices = [_estimate(schedule, form, transforms) for transforms in tiles]
    return min(choices, key=lambda choice: choice.cycles) if choices else NO_TILE


def _is_pixel_run(view: View) -> bool:
    return view.strides[-2:] == (view.shape[-1] * view.dtype.size, view.dtype.size)


def plan_winograd(schedule: Schedule, form: Convolution, choice: Choice) -> None:
    target, compute_type, windows, transforms = schedule.target, form.compute_type, form.windows, choice.transforms
    (groups, images, *outputs, channels), k_size = form.epilogue.shape, form.x.shape[-1]
    lanes = schedule.lanes(compute_type)
    panel, points = panel_width(target, lanes, channels), prod(t.products for t in transforms)
    layout = Transformed(Panels(panel, len(windows) + 1, compute_type), transforms, form.dot is not None, target.fused)
    plain, transformed, limits = layout.parts(form.w, schedule.lay_out(form.w, layout))

    tile_step = round_up(k_size, lanes) * compute_type.size
    tile_step = odd_lines(tile_step) if tile_step % 1024 == 0 else tile_step
    weight_bytes, sizes = transformed.size * compute_type.size // groups, [1, *(t.size for t in transforms)]
    most_tiles = _block_tiles(target.model, points * tile_step, weight_bytes)
    units = [ceil_div(n, size) for n, size in zip([images, *outputs], sizes)]
    cut = whole(units).until(sizes, lambda c: prod(c.sizes) <= most_tiles * BLOCK_SLACK)
    exposed = EXPOSED_REFETCH if weight_bytes > target.model.l2.size else EXPOSED_FETCH
    refetch = weight_bytes / target.model.l3.bandwidth * exposed
    per_block = groups * (refetch + points * k_size * channels * IDLE_ROWS_CYCLES)
    per_share = choice.input_cycles + images * prod(outputs) * schedule.model.false_sharing_latency
    columns = ceil_div(channels, panel)
    cut, shares = balanced(schedule, cut, sizes, choice.cycles, groups, columns, (per_block, per_share))
    blocks, tasks = cut.blocks(schedule, choice.cycles, groups, shares)

    count, most = prod(cut.sizes), most_rows(target, form.dot) if panel > lanes else 8
    general = varies(form.layer, tuple(outputs))
    height = most if general else even_length(count, most)
    room = int(most_tiles * BLOCK_SLACK) + most
    packed = _packed_input(cut, sizes, form, odd_lines(tile_step) if tile_step % 512 == 0 else tile_step)
    point_step, product_step = odd_lines(room * tile_step), odd_lines(room * panel * compute_type.size)
    out = form.epilogue.outputs[0]
    sizes_at = packed_size(packed)
    tiles_at = sizes_at + map_room(packed)
    spec = Winograd(
        compute_type=compute_type,
        source=Source.of(form.x, windows, packed),
        plain=flat_panels(plain, len(windows) + 1),
        transformed=flat_panels(transformed, len(windows) + 1),
        limits=None if form.dot else Ref.exact(limits),
        epilogue=BoundEpilogue.of(form.epilogue, len(outputs) + 1),
        blocks=blocks,
        transforms=transforms,
        outputs=tuple(map(runtime, outputs)),
        rest=specialized(outputs[-1] % transforms[-1].size),
        height=height,
        width=panel,
        groups=Run.of(channels, panel, constant),
        channels=channels,
        chain=_chain(form, transforms),
        sizes_at=runtime(sizes_at),
        tiles_at=runtime(tiles_at),
        products_at=runtime(tiles_at + points * point_step),
        tile_step=tile_step,
        point_step=point_step,
        product_step=product_step,
        prefetch=groups == 1
        and all(map(_is_pixel_run, (form.x, out)))
        and (form.x.size + out.size) * compute_type.size > target.model.l3.size // 2,
        instruction=form.dot,
    )
    schedule.launch(spec, tasks, choice.cycles, tiles_at + points * (point_step + product_step), choice.name, general)


def _packed_input(cut: ImageCut, sizes: list[int], form: Convolution, pixel_bytes: int) -> View:
    outputs = [n * size for n, size in zip(cut.sizes, sizes)]
    return packed_input(outputs, form.windows, pixel_bytes // form.compute_type.size, form.compute_type)
