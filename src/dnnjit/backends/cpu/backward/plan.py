"""Chooses the kernel of a weight gradient, and its blocking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from dnnjit.backends.cpu.backward.direct import DirectWeights, Operands
from dnnjit.backends.cpu.backward.plan_depthwise import plan_depthwise
from dnnjit.backends.cpu.backward.review import Review
from dnnjit.backends.cpu.backward.slices import cut_for, join_slices, slice_count, sliced_blocks
from dnnjit.backends.cpu.backward.winograd import Points, WinogradWeights, transposed
from dnnjit.backends.cpu.contraction.panels import panel_width
from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.runs import RowTiles, Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.windows.cache_blocks import ImageCut, Source, packed_input, packed_size
from dnnjit.backends.cpu.windows.locality import LOCAL_ERROR, map_room
from dnnjit.backends.cpu.windows.plan_winograd import NO_TILE, ONLY_DIRECT, ONLY_WINOGRAD, possible_tiles
from dnnjit.backends.cpu.windows.toom_cook import ERROR_BOUND, Transform, expected_error
from dnnjit.core.dtypes import F32, S64
from dnnjit.core.view import View, ceil_div, even_length, pieces, round_up
from dnnjit.expr.node import lift
from dnnjit.ir.adjoints import WeightGradient
from dnnjit.ir.epilogue import RESULT, merged, with_result
from dnnjit.ir.families import Nest
from dnnjit.ir.windows import Window
from dnnjit.jit.specs import constant, runtime
from dnnjit.machine.model import LINE, MachineModel, odd_lines

BLOCK_PIXELS = 224  # K of a direct tile: with 16 columns, dy's panel is under half L1
SLICE_PIXELS, SLICE_TILES = 768, 192
BLOCK_TILES, LARGE_BLOCK_TILES = 56, 128  # K of Winograd's GEMMs: where their results stay in the cache, and where not
DIRECT_BLOCK, WINOGRAD_BLOCK = 256, 64  # the most input channels of a task, for each kernel
LEAST_BLOCK = 32  # the fewest input channels of a task, since each task packs all of dy again
MOST_TAPS = 1024  # the most taps that are planned as separate forms
MOST_GAPS = 32  # the most inputs that a window may span for each of its taps
TASKS_PER_THREAD = 2
FMA_SLOWDOWN, ONE_VECTOR_SLOWDOWN = 1.06, 1.3  # Against peak FMA throughput: of a tile, and of one a vector wide.
PACKING_CYCLES = 0.02  # For each FMA of the direct kernel: its share of packing both operands.
ACCUMULATE_CYCLES = 4  # Adding one vector to the partial sums in memory.
COPY_CYCLES = 2  # Packing one vector of an operand.
POINT_CYCLES, TRANSFORM_CYCLES = 1.6, 10  # Of a transform: for each point of a line, and to start it.
REVIEW_CYCLES = 5000  # The review and the idle fallback that follow Winograd's kernel.
REVIEW_PIXELS = 32  # pixels of a row that the review takes at a time
# Scales the modelled noise, which takes every point at the largest product; at most 0.27 was measured.
REVIEW_FACTOR = 0.4
# The fallback seldom runs, so it reports this share of its cycles: too little to name the call's `impl`, but enough to
# get a team.
FALLBACK_SHARE = 1 / 512


def plan_weight_gradient(schedule: Schedule, form: WeightGradient) -> None:
    if not form.x.size or not form.dy.size:
        schedule.add(Nest(with_result(form.epilogue, lift(0.0)), form.compute_type))
        return
    if prod(w.span() / w.taps for w in form.windows) > MOST_GAPS and prod(w.taps for w in form.windows) <= MOST_TAPS:
        schedule.add(*_by_taps(form))
        return
    form = _simplified(form)
    if plan_depthwise(schedule, form):
        return
    choice = ONLY_DIRECT if form.algorithm == "direct" else _best_winograd(schedule, form)
    is_forced = form.algorithm == "winograd" and not isinstance(choice, str)
    estimates: dict[str, float | str] = {
        "direct_weights": ONLY_WINOGRAD if is_forced else _direct_cycles(schedule, form),
        "winograd_weights": choice if isinstance(choice, str) else choice.cycles,
    }
    if schedule.choose(estimates) == "direct_weights" or isinstance(choice, str):
        sums = _sums(schedule, form, slice_count(form, prod(form.dy.shape[1:-1]), SLICE_PIXELS, form.dy.shape[0]))
        _plan_direct(schedule, form, sums, None)
    else:
        sums = _sums(schedule, form, choice.slices)
        noise = _plan_winograd(schedule, form, sums, choice)
        _plan_direct(schedule, form, sums, _plan_review(schedule, form, sums, noise, choice))
    if sums.buffer is not form.epilogue.outputs[0].buffer:
        join_slices(schedule, form, sums, lambda total: total.slice(-1, 0, form.dy.shape[-1]))


def _by_taps(form: WeightGradient) -> Iterator[WeightGradient]:
    """Splits the most dilated axis into one form for each tap, so that no packed input holds the gaps."""
    axis = max(range(len(form.windows)), key=lambda a: form.windows[a].span() / form.windows[a].taps)
    window = form.windows[axis]
    for tap in range(window.taps):
        single = Window(1, window.stride, 1, window.before - tap * window.dilation)
        epilogue = replace(form.epilogue, views=tuple(view.slice(1 + axis, tap, 1) for view in form.epilogue.views))
        yield replace(form, windows=(*form.windows[:axis], single, *form.windows[axis + 1 :]), epilogue=epilogue)


def _simplified(form: WeightGradient) -> WeightGradient:
    """Drops the inputs that a single strided tap skips, and merges the pixels into one axis where no tap parts them."""
    x, windows = form.x, list(form.windows)
    for axis, (window, outputs) in enumerate(zip(form.windows, form.dy.shape[2:])):
        if window.taps == 1 and not window.is_padded(x.shape[2 + axis], outputs):
            x, windows[axis] = x.slice(2 + axis, -window.before, outputs, window.stride), Window(1)
    if x.shape[2:-1] == form.dy.shape[2:-1] and all(window == Window(1) for window in windows):
        last = len(windows)  # the axes of single taps become one
        epilogue = form.epilogue.map(lambda view: view.permute([0, last, last + 1, last + 2]))
        if views := merged([x, form.dy], 1, x.rank - 1):
            return replace(form, x=views[0].insert(1), dy=views[1].insert(1), windows=(Window(1),), epilogue=epilogue)
        if views := merged([x, form.dy], 2, x.rank - 1):
            return replace(form, x=views[0], dy=views[1], windows=(Window(1),), epilogue=epilogue)
    return replace(form, x=x, windows=tuple(windows))


def _is_one_run(schedule: Schedule, form: WeightGradient) -> bool:
    """Whether the channels are so few that a tile's rows should run on through a row of taps."""
    return form.x.shape[-1] < 2 * schedule.target.tile[0] and form.windows[-1].dilation == 1


def _sums(schedule: Schedule, form: WeightGradient, slices: int) -> View:
    """The partial sums, as (slice, group, taps..., input, output).

    Taps and inputs lie in the result's order, so the final copy is a plain transpose. A result whose outputs are
    contiguous, in whole vectors, serves as a single slice itself.
    """
    (*above, outputs), out = form.epilogue.shape, form.epilogue.outputs[0]
    shape = [slices, *above, round_up(outputs, schedule.lanes(form.compute_type))]
    is_plain = form.epilogue.values == (RESULT,) and out.dtype is form.compute_type
    is_plain = is_plain and out.strides[-1] == out.dtype.size
    if is_plain and shape == [1, *out.shape] and (run := out.merge(out.rank - 3, out.rank - 1)):
        return run.split(-2, *out.shape[-3:-1]).insert(0)  # a run steps by the inputs' stride, even if there is one
    order = list(range(len(shape)))
    if not _is_one_run(schedule, form) and abs(out.strides[-2]) > abs(out.strides[-3]):
        order.insert(2, order.pop(-2))
    return View.dense(shape, form.compute_type, order)


def _tile_rows(schedule: Schedule, form: WeightGradient) -> int:
    return schedule.target.tile[0] if form.dy.shape[-1] > schedule.lanes(form.compute_type) else 8


def _even_block(channels: int, most: int, unit: int) -> int:
    return int(min(channels, round_up(even_length(channels, max(most, 1)), unit)))


def _pixel_bytes(channels: int, size: int) -> int:
    """The stride of packed pixels. A tile reads one line of each, so those should fall in different cache sets."""
    return odd_lines(channels * size) if channels * size % (4 * LINE) == 0 else channels * size


@dataclass(frozen=True)
class _Sharing:
    """How tasks divide the channels: blocks of x's channels, and shares of dy's panels."""

    channel_block: int
    shares: int
    width: int

    @staticmethod
    def of(schedule: Schedule, form: WeightGradient, slices: int, channel_block: int, cycles: float) -> "_Sharing":
        (groups, *_, inputs, outputs), lanes = form.epilogue.shape, schedule.lanes(form.compute_type)
        width, team = panel_width(schedule.target, lanes, outputs), schedule.team(cycles)
        panels, shares = ceil_div(outputs, width), 1
        while team > 1 and slices * groups * (inputs // channel_block) * shares < TASKS_PER_THREAD * team:
            if channel_block >= 2 * LEAST_BLOCK and (channel_block > 2 * outputs // shares or 2 * shares > panels):
                channel_block = _even_block(inputs, round_up(ceil_div(channel_block, 2), lanes), lanes)
            elif 2 * shares <= panels:
                shares *= 2
            else:
                break
        return _Sharing(channel_block, shares, width)

    def launches(
        self,
        form: WeightGradient,
        sums: View,
        cut: ImageCut,
        fetched: Sequence[int],
        pixel_bytes: int,
        padding: float | None,
    ) -> Iterator[tuple[Operands, int, int, int, float]]:
        """For the whole channel blocks and then a remainder: the operands, channels, tasks, scratch and share of the
        work.

        `fetched` is the number of images and outputs that are packed at a time.
        """
        compute_type, (slices, groups, *_, inputs, _) = form.compute_type, sums.shape
        points = [Window(1)] * len(form.windows)
        packed = packed_input(fetched, form.windows, pixel_bytes // compute_type.size, compute_type)
        panel = packed_input(fetched, points, self.width, compute_type)
        panel_at = packed_size(packed)
        for number, count, size in pieces(inputs, self.channel_block):
            operands = Operands(
                source=Source.of(form.x.slice(-1, number * self.channel_block, size), form.windows, packed),
                dy=Source.of(form.dy, points, panel, padding),
                sums=Ref.of(sums.slice(-2, number * self.channel_block, size), 2),
                blocks=sliced_blocks(cut, slices),
                groups=runtime(groups),
                channel_blocks=runtime(count) if size > 1 else 1,
                shares=runtime(self.shares),
                width=self.width,
                panels=Run.of(form.dy.shape[-1], self.width, constant),
                panel_at=runtime(panel_at),
                panel_bytes=runtime(panel.buffer.nbytes),
            )
            scratch = panel_at + packed_size(panel)
            yield operands, size, slices * groups * count * self.shares, scratch, count * size / inputs


def _product_cycles(model: MachineModel, rows: int, vectors: int) -> float:
    """The cycles of one vector FMA. A tile with few accumulators is bound by the FMA's latency."""
    slowdown = FMA_SLOWDOWN if vectors > 1 else ONE_VECTOR_SLOWDOWN
    return max(model.fma_cycles * slowdown, model.fma_latency / (rows * min(vectors, 2)))


def _direct_cycles(schedule: Schedule, form: WeightGradient) -> float:
    (*rows, outputs), lanes = form.epilogue.shape, schedule.lanes(form.compute_type)
    run = rows[-1] * (rows[-2] if _is_one_run(schedule, form) else 1)
    each = _product_cycles(schedule.model, run, ceil_div(outputs, lanes)) + PACKING_CYCLES
    return float(prod(rows) * ceil_div(outputs, lanes) * (prod(form.dy.shape[1:-1]) * each + ACCUMULATE_CYCLES))


def _plan_direct(schedule: Schedule, form: WeightGradient, sums: View, verdicts: Ref | None) -> None:
    compute_type, windows, inputs = form.compute_type, form.windows, form.x.shape[-1]
    lanes, half, units = schedule.lanes(compute_type), schedule.model.l2.size // 2, form.dy.shape[1:-1]

    def input_bytes(cut: ImageCut, channels: int) -> int:
        return packed_input(cut.sizes, windows, channels, compute_type).buffer.nbytes

    def fits(cut: ImageCut) -> bool:
        pixels = prod(cut.sizes)
        return pixels <= BLOCK_PIXELS and (input_bytes(cut, min(inputs, lanes)) <= half or pixels == 1)

    cut = cut_for(units, [1] * len(units), sums.shape[0], fits)
    one_run, cycles = _is_one_run(schedule, form), _direct_cycles(schedule, form)
    channel_block = _even_block(inputs, min(DIRECT_BLOCK, half // input_bytes(cut, 1)), lanes)
    sharing = _Sharing.of(schedule, form, sums.shape[0], inputs if one_run else channel_block, cycles)
    pixel_bytes, taps = _pixel_bytes(sharing.channel_block, compute_type.size), tuple(w.taps for w in windows)
    for operands, channels, tasks, scratch, part in sharing.launches(form, sums, cut, cut.sizes, pixel_bytes, None):
        rows = RowTiles.of(channels * taps[-1] if one_run else channels, _tile_rows(schedule, form))
        own, claimed = (*taps[:-1], 1) if one_run else taps, cycles * part * (FALLBACK_SHARE if verdicts else 1)
        shares = min(prod(own), ceil_div(schedule.team(claimed), tasks))  # few channels leave only taps to share out
        spec = DirectWeights(
            compute_type=compute_type,
            operands=operands,
            taps=own,
            rows=rows,
            tap_shares=runtime(shares),
            verdicts=verdicts,
        )
        schedule.launch(spec, tasks * shares, claimed, scratch)


@dataclass(frozen=True)
class _Choice:
    cycles: float
    transforms: tuple[Transform, ...]
    units: tuple[int, ...]
    slices: int
    channel_block: int
    block_tiles: int

    @property
    def chain(self) -> float:
        """The length of its chains of additions: over a cache block's tiles, and then over a slice's cache blocks."""
        tiles = prod(self.units) / self.slices
        return min(tiles, self.block_tiles) + tiles / self.block_tiles

    @property
    def error(self) -> float:
        return expected_error([_adjoint(t) for t in self.transforms], self.chain)


@cache
def _adjoint(t: Transform) -> Transform:
    """The transform for the weight gradient, where dy takes the place of the filter."""
    return Transform(t.inputs, transposed(t.outputs), transposed(t.filters))


def _transform_cycles(before: Sequence[int], after: Sequence[int]) -> float:
    """The cycles to transform one vector of a tile.

    Each point is loaded or stored, and takes about three operations.
    """
    lines = (prod(after[:axis]) * prod(before[axis + 1 :]) for axis in range(len(before)))
    return float(sum(n * POINT_CYCLES * max(a, b) for n, a, b in zip(lines, before, after))) + TRANSFORM_CYCLES


def _estimate(schedule: Schedule, form: WeightGradient, transforms: tuple[Transform, ...]) -> _Choice:
    (groups, *taps, inputs, outputs), model = form.epilogue.shape, schedule.model
    lanes = schedule.lanes(form.compute_type)
    sizes, spans, points = ([getattr(t, name) for t in transforms] for name in ("size", "span", "products"))
    units = tuple(ceil_div(n, size) for n, size in zip(form.dy.shape[1:-1], [1, *sizes]))
    tiles, vectors, channel_block = prod(units), ceil_div(outputs, lanes), _even_block(inputs, WINOGRAD_BLOCK, lanes)
    slices = slice_count(form, tiles, SLICE_TILES, groups)
    point_bytes = prod(points) * channel_block * form.compute_type.size
    block_tiles = BLOCK_TILES if point_bytes * outputs <= 2 * model.l2.size else LARGE_BLOCK_TILES
    block_tiles = max(16, min(block_tiles, 4 * model.l2.size // point_bytes))
    blocks = slices * ceil_div(tiles, slices * block_tiles)
    each = tiles * _product_cycles(model, inputs, vectors) + ACCUMULATE_CYCLES * blocks
    x_tile, dy_tile = (_transform_cycles(n, points) + COPY_CYCLES * prod(n) + prod(points) for n in (spans, sizes))
    spread = ceil_div(inputs, lanes) * x_tile + ceil_div(inputs, channel_block) * vectors * dy_tile
    back = slices * inputs * vectors * (_transform_cycles(points, taps) + ACCUMULATE_CYCLES * prod(taps))
    cycles = groups * (prod(points) * inputs * vectors * each + tiles * spread + back) + REVIEW_CYCLES
    return _Choice(cycles, transforms, units, slices, channel_block, block_tiles)


def _best_winograd(schedule: Schedule, form: WeightGradient) -> _Choice | str:
    """The quickest tile that keeps the promised error, or why there is none."""
    tiles = possible_tiles(form.windows, form.dy.shape[2:-1])
    if isinstance(tiles, str):
        return tiles
    choices = [_estimate(schedule, form, transforms) for transforms in tiles]
    choices = [choice for choice in choices if form.compute_type is not F32 or choice.error <= ERROR_BOUND]
    return min(choices, key=lambda c: c.cycles) if choices else NO_TILE


def _plan_winograd(schedule: Schedule, form: WeightGradient, sums: View, choice: _Choice) -> View:
    """Launches the kernel, and returns the buffer in which it leaves a measure of its rounding noise."""
    compute_type, lanes, transforms = form.compute_type, schedule.lanes(form.compute_type), choice.transforms
    sizes, points = [1, *(t.size for t in transforms)], prod(t.products for t in transforms)
    cut = cut_for(choice.units, sizes, choice.slices, lambda c: prod(c.sizes) <= choice.block_tiles)
    sharing = _Sharing.of(schedule, form, choice.slices, choice.channel_block, choice.cycles)
    row_bytes, panels = sharing.width * compute_type.size, ceil_div(form.dy.shape[-1], sharing.width)
    product_step = odd_lines(sharing.channel_block * row_bytes)
    kept = cut.count > choice.slices  # whether every panel's products wait for the next cache block
    if kept:
        least = ceil_div(panels * points * product_step, schedule.model.l3.per_core)
        sharing = replace(sharing, shares=max(sharing.shares, min(panels, least)))
    padded = round_up(sharing.channel_block, lanes)
    pixel_bytes, tile_bytes = _pixel_bytes(padded, compute_type.size), padded * compute_type.size
    if prod(cut.sizes) * tile_bytes > schedule.model.l1.size * 5 // 8:  # fewer tiles cannot crowd a set
        tile_bytes = pixel_bytes
    input_step, gradient_step = (odd_lines(choice.block_tiles * step) for step in (tile_bytes, row_bytes))

    channel_blocks, done = ceil_div(form.x.shape[-1], sharing.channel_block), 0
    noise = View.dense([*sums.shape[:2], channel_blocks, sums.shape[-1]], compute_type)
    fetched = [*sizes[:-1], cut.sizes[-1] * sizes[-1]]
    for operands, channels, tasks, start, part in sharing.launches(form, sums, cut, fetched, pixel_bytes, 0):
        products_at = start + points * (input_step + gradient_step)
        spec = WinogradWeights(
            compute_type=compute_type,
            operands=operands,
            transforms=transforms,
            rows=RowTiles.of(channels, _tile_rows(schedule, form)),
            inputs=Points(runtime(start), input_step, tile_bytes),
            gradients=Points(runtime(start + points * input_step), gradient_step, row_bytes),
            products=Points(runtime(products_at), product_step, row_bytes),
            panel_step=runtime(points * product_step * kept),
            noise=Ref.of(noise.slice(2, done, channel_blocks - done), 3),
        )
        scratch = products_at + points * product_step * (ceil_div(panels, sharing.shares) if kept else 1)
        name = "winograd_weights_" + "x".join(map(str, sizes[1:]))
        schedule.launch(spec, tasks, choice.cycles * part, scratch, name)
        done = form.x.shape[-1] // sharing.channel_block
    return noise


def _plan_review(schedule: Schedule, form: WeightGradient, sums: View, noise: View, choice: _Choice) -> Ref:
    """Launches the review of Winograd's error, and returns each panel's verdict."""
    (groups, *taps, inputs, outputs), compute_type = form.epilogue.shape, form.compute_type
    lanes = schedule.lanes(compute_type)
    *rows, length = units = form.dy.shape[1:-1]
    cut = ImageCut(units, (*rows, ceil_div(length, REVIEW_PIXELS)))
    width = panel_width(schedule.target, lanes, outputs)
    verdicts = View.dense([groups, ceil_div(outputs, width)], S64)
    cycles = 2 * groups * cut.sizes[-1] * prod(taps) * (inputs + outputs) / lanes
    sharing = _Sharing(inputs, min(verdicts.shape[1], ceil_div(schedule.team(cycles), groups)), width)
    reach = View.dense([1, groups, *taps, 1, noise.shape[-1]], compute_type)
    reach = reach.broadcast((1, groups, *taps, inputs, noise.shape[-1]))
    padded, points = round_up(inputs, lanes), prod(t.products for t in choice.transforms)
    ((operands, _, tasks, sizes_at, _),) = sharing.launches(form, reach, cut, cut.sizes, padded * compute_type.size, 0)
    spec = Review(
        compute_type=compute_type,
        operands=operands,
        results=Ref.of(sums, 2),
        noise=Ref.of(noise, 3),
        slices=runtime(noise.shape[0]),
        channel_blocks=runtime(noise.shape[2]),
        scale=expected_error((), choice.chain) * points**0.5 * REVIEW_FACTOR / LOCAL_ERROR,
        needed=Ref.of(View.dense([groups, noise.shape[-1]], compute_type), 1),
        verdicts=Ref.of(verdicts, 2),
        sizes_at=runtime(sizes_at),
    )
    packed = packed_input(cut.sizes, form.windows, padded, compute_type)
    schedule.launch(spec, tasks, cycles, sizes_at + map_room(packed) + lanes * padded * compute_type.size)
    return spec.verdicts
