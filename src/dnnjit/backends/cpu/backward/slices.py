"""How a weight gradient's pixels are split into slices and cache blocks, and how the partial sums are joined.

Nothing here depends on the number of threads, since it sets the order of the additions.
"""

from collections.abc import Callable, Sequence
from math import prod

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.windows.cache_blocks import CacheBlocks, ImageCut, whole
from dnnjit.core.view import View
from dnnjit.ir.adjoints import WeightGradient
from dnnjit.ir.epilogue import load, with_result
from dnnjit.ir.families import Nest
from dnnjit.jit.specs import runtime

MOST_SLICES = 64
PARTIAL_BYTES = 16 << 20  # the most bytes that all slices' partial sums may take, where there are several
SLICE_IMBALANCE = 1.15


def slice_count(form: WeightGradient, terms: int, least: int, groups: int = 1) -> int:
    """The number of slices: a power of two, so that it suits most teams.

    Each slice has `least` terms or more, to repay its partial sums. Fewer are needed where `groups` are tasks too.
    """
    affordable = PARTIAL_BYTES // (prod(form.epilogue.shape) * form.compute_type.size)
    most = min(MOST_SLICES // groups, terms // least, affordable)
    return 1 << max(most, 1).bit_length() - 1


def cut_for(units: Sequence[int], lengths: Sequence[float], slices: int, fits: Callable[[ImageCut], bool]) -> ImageCut:
    """A partition into cache blocks that fit, and that give each slice a near-equal share."""
    return whole(units).until(
        lengths, lambda cut: fits(cut) and cut.count >= slices and cut.imbalance(slices) <= SLICE_IMBALANCE
    )


def sliced_blocks(cut: ImageCut, slices: int) -> CacheBlocks:
    return CacheBlocks(
        units=tuple(map(runtime, cut.units)),
        parts=tuple(map(runtime, cut.parts)),
        groups=1,
        shares=1,
        count=runtime(cut.count),
        tasks=runtime(slices),
    )


def join_slices(schedule: Schedule, form: WeightGradient, sums: View, arranged: Callable[[View], View]) -> None:
    """The epilogue on the total over `sums`' first axis. `arranged` gives that total the result's axes."""
    total = sums.at(0, 0)
    if sums.shape[0] > 1:
        total = View.dense(total.shape, form.compute_type, total.order)
        schedule.add(Nest.reduce("sum", sums, total, form.compute_type))
    schedule.add(Nest(with_result(form.epilogue, load(arranged(total))), form.compute_type))
