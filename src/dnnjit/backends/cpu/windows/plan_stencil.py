"""Chooses a stencil's tile, and whether its input is read in place."""

from dataclasses import replace
from functools import partial
from math import prod

from dnnjit.backends.cpu.contraction.panels import Panels
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.narrowing import picking_type
from dnnjit.backends.cpu.schedule import Schedule, varies
from dnnjit.backends.cpu.windows.cache_blocks import ImageCut, Source, packed_input, packed_size, whole
from dnnjit.backends.cpu.windows.dilation import by_phases, too_dilated, window_bytes
from dnnjit.backends.cpu.windows.rows import LONGEST_UNROLLED, row_segments
from dnnjit.backends.cpu.windows.stencil import StencilKernel, identity
from dnnjit.core.view import Shape, View, ceil_div, even_length, pieces
from dnnjit.ir.epilogue import load, reduced, with_result
from dnnjit.ir.families import Nest
from dnnjit.ir.windows import ChannelSums, Stencil, Window
from dnnjit.jit.specs import runtime
from dnnjit.machine.model import LINE

LARGE_WINDOW = 256  # a window of this many taps is better summed as a nest, whose chains of additions stay short
REUSE_FOR_A_COPY = 20  # with this many products for each input, packing a block of channels pays
LONGEST_PIXEL = 32  # the most vectors of channels that are unrolled


def plan_stencil(schedule: Schedule, form: Stencil) -> None:
    x, spatial = form.x, slice(1 + form.has_blocks, -1)
    outputs, taps = form.epilogue.shape[spatial], prod(w.taps for w in form.windows)
    padded = any(w.is_padded(n, m) for w, n, m in zip(form.windows, x.shape[spatial], outputs))
    is_scaling = form.w and taps == form.group == 1  # one weight for each channel
    if not padded and (is_scaling or (not form.w and (prod(outputs) == 1 or taps >= LARGE_WINDOW))):
        _plan_as_nest(schedule, form)
        return
    if sums := _along_lanes(schedule, form):
        schedule.add(sums)
        return
    if too_dilated(schedule, form):
        schedule.add(*by_phases(form))
        return
    if form.reduction != "sum":
        form = replace(form, compute_type=picking_type(schedule, x, form.epilogue, form.compute_type))
    block = 2 * LINE // form.compute_type.size
    if window_bytes(form) > 2 * schedule.model.l2.size:  # no packed input: each axis's taps are a loop's bounds
        w = form.w.insert(-3) if form.w else None

        def with_axes(view: View) -> View:
            return view.insert(-2) if form.has_blocks else view.insert(-2).insert(0)

        epilogue, windows = form.epilogue.map(with_axes), (*form.windows, Window(1))
        _launch(schedule, replace(form, x=with_axes(x), w=w, windows=windows, epilogue=epilogue), packs_input=False)
        return
    channels, inputs = form.epilogue.shape[-1], form.w.shape[-2] if form.w else 1
    reused = taps >= REUSE_FOR_A_COPY * prod(w.stride for w in form.windows) and channels > 2 * block
    packs_input = reused or (x.strides[-1] != x.dtype.size and x.shape[-1] > 1)
    if form.has_blocks:
        _launch(schedule, form, packs_input)
        return
    for number, count, size in pieces(channels, block) if packs_input else [(0, 1, channels)]:
        start = number * block
        w = form.w.slice(-1, start, count * size) if form.w else None
        epilogue = form.epilogue.map(partial(in_blocks, start, count, size))
        source = in_blocks(start * inputs // form.group, count, size * inputs // form.group, x)
        _launch(schedule, replace(form, x=source, w=w, epilogue=epilogue), packs_input)


def _along_lanes(schedule: Schedule, form: Stencil) -> ChannelSums | None:
    """A centred window along the axis that is contiguous, as LRN has on channels-last images."""
    (window, *others), views = form.windows, [form.x, *form.epilogue.views]
    is_centred = window.is_centred and form.x.shape == form.epilogue.shape
    if others or form.has_blocks or form.kind not in ("sum", "squares") or not is_centred:
        return None
    lanes, channels = schedule.lanes(form.compute_type), form.x.shape[1]
    if any(view.strides[1] not in (0, view.dtype.size) for view in views) or window.before > lanes:
        return None
    block = min(channels & -channels, 2 * lanes) if channels > LONGEST_PIXEL * lanes else channels
    if block < lanes:
        return None
    x, *views = [view.split(1, channels // block, block).move(2, -1) for view in views]
    epilogue = replace(form.epilogue, views=tuple(views))
    return ChannelSums(x, channels, window.before, form.kind == "squares", epilogue, form.compute_type)


def in_blocks(start: int, count: int, size: int, view: View) -> View:
    """The channels from `start` on as blocks, which become the first axis."""
    return view.slice(-1, start, count * size).split(-1, count, size).move(-2, 0)


def groups_share_vectors(filters: Shape, lanes: int) -> bool:
    """Whether a vector holds several whole groups, for filters of (group, taps..., input, output)."""
    groups, *_, inputs, outputs = filters
    return groups > 1 and inputs <= outputs < lanes and lanes % outputs == 0


def _plan_as_nest(schedule: Schedule, form: Stencil) -> None:
    x, rank = form.x, len(form.windows)
    axes = list(zip(form.windows, x.strides[-1 - rank : -1]))
    strides, dilations = [w.stride * step for w, step in axes], [w.dilation * step for w, step in axes]
    before = sum(w.before * step for w, step in axes)
    shape = (*form.epilogue.shape, *(w.taps for w in form.windows))
    windows = x.restride(shape, (*x.strides[: -1 - rank], *strides, x.strides[-1], *dilations), -before)
    value = load(windows) * load(windows) if form.kind == "squares" else load(windows)
    total = reduced(form.reduction, value)
    if form.w:  # its taps and its input stand where the outputs and the image do
        total = value * load(form.w.extended(rank))
    epilogue = form.epilogue.map(lambda view: view.restride(windows.shape, view.strides + (0,) * rank))
    schedule.add(Nest(with_result(epilogue, total), form.compute_type, tuple(range(x.rank, x.rank + rank))))


def _packed(schedule: Schedule, form: Stencil, w: View) -> Ref:
    """Weights by vectors of channels, with the vectors of all blocks as one axis."""
    k_size = len(form.windows) + 1
    laid = schedule.lay_out(w, Panels(schedule.lanes(form.compute_type), k_size, form.compute_type))
    return Ref.exact(laid if w.rank == k_size + 1 else laid.merge(0, 2) or laid)


def _launch(schedule: Schedule, form: Stencil, packs_input: bool) -> None:
    """The form's views have one more axis in front: the blocks of channels."""
    target, compute_type, x, windows = schedule.target, form.compute_type, form.x, form.windows
    (channel_blocks, *outputs, channels), lanes, last = form.epilogue.shape, schedule.lanes(compute_type), windows[-1]
    inputs, general = form.w.shape[-2] if form.w else 1, varies(form.layer, tuple(outputs[1:]))

    # Pixels that fall in few sets of the cache evict each other, so a tile then takes each line whole. With a stride,
    # neighbours share few inputs, and a tile does better to follow memory along the channels.
    room = target.registers - 1 - (last.taps if form.w and last.taps <= LONGEST_UNROLLED else 2) - (form.group > 1)
    room -= 3 * (not target.fused)  # for products that wait to be added
    crowded = x.strides[-2] % (4 * LINE) == 0 and target.vector_bytes < LINE
    widest = 1 if packs_input or room < 10 else 4 if last.stride > 1 else 2 if crowded else 1
    vectors = min(widest, ceil_div(channels, lanes))
    most = max(3, min(8, room // vectors))
    if any(view.strides[-2] == view.dtype.size != view.strides[-1] for view in form.epilogue.outputs):
        most = max(most, min(lanes, 8))  # a transposed store takes a whole square of lanes
    tile = most if general or outputs[-1] >= 4 * most else even_length(outputs[-1], most)

    segments, reads_padding = row_segments(last, x.shape[-2], outputs[-1], tile, general)
    padding, packs_input = identity(form.kind) if reads_padding else None, packs_input or reads_padding

    def packed(cut: ImageCut) -> View:
        return packed_input([*cut.sizes[:-1], cut.sizes[-1] * tile], windows, x.shape[-1], compute_type)

    terms = prod(w.taps for w in windows) * inputs
    each = terms * schedule.model.fma_cycles + 1 + epilogue_cycles(schedule.model, form.epilogue)
    traffic = (x.size + prod(form.epilogue.shape)) * compute_type.size
    cycles = schedule.model.roofline(channel_blocks * prod(outputs) * ceil_div(channels, lanes) * each, traffic)
    cut = whole([*outputs[:-1], ceil_div(outputs[-1], tile)])
    lengths = [1, *(w.stride for w in windows[:-1]), tile * last.stride * (1 if packs_input else 1e-3)]
    if packs_input:
        least = 4 * packed(ImageCut(cut.units, cut.units)).buffer.nbytes
        cut = cut.until(lengths, lambda c: packed(c).buffer.nbytes <= max(target.model.l2.size // 4, least))
    cut = cut.shared(schedule, lengths, cycles, channel_blocks)
    blocks, tasks = cut.blocks(schedule, cycles, channel_blocks)
    copy = packed(cut) if packs_input else None
    spec = StencilKernel(
        compute_type=compute_type,
        source=Source.of(x, windows, copy, padding),
        w=_packed(schedule, form, form.w) if form.w else None,
        epilogue=BoundEpilogue.of(form.epilogue, len(outputs)),
        blocks=blocks,
        kind=form.kind,
        group=(inputs, form.group),
        tile=tile,
        segments=tuple(segments),
        row=runtime(outputs[-1]),
        channels=channels,
        width=vectors * lanes,
        prefetch=not packs_input and last.stride <= 2 and traffic > target.model.l3.size // 2,
    )
    schedule.launch(spec, tasks, cycles, packed_size(copy), "stencil", general)
