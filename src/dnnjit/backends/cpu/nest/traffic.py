"""What a nest does about memory where its operands outgrow the caches: prefetches, and non-temporal stores."""

from collections.abc import Sequence

from dnnjit.backends.cpu.epilogues import epilogue_cycles
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import NON_TEMPORAL_ALIGNMENT
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.core.vnni import VnniGroup
from dnnjit.ir.epilogue import Epilogue
from dnnjit.machine.model import LINE

FAR_SHARE, PREFETCH_BYTES = 2, 4096  # operands over L3 / FAR_SHARE are prefetched, at this distance
# How much an input byte counts towards filling L3: a job that only writes gains least by bypassing it.
INPUT_WEIGHT = 1.5
NON_TEMPORAL_CYCLES = 16  # an epilogue of more cycles a vector is not bound by memory
NON_TEMPORAL_LINES, RAGGED_LINES = 8, 32  # the fewest cache lines in a non-temporal run, and in one with unaligned ends


def _bytes(view: View) -> int:
    return view.distinct().size * view.dtype.size


def is_far(schedule: Schedule, epilogue: Epilogue) -> bool:
    return sum(map(_bytes, epilogue.views)) > schedule.model.l3.size // FAR_SHARE


def far_inputs(schedule: Schedule, epilogue: Epilogue) -> frozenset[int]:
    """The numbers of the views that are worth prefetching.

    A small one that repeats stays in the cache, and the core runs far enough ahead of a plain copy by itself.
    """
    if epilogue.is_copy or not is_far(schedule, epilogue):
        return frozenset()
    numbers = range(len(epilogue.outputs), len(epilogue.views))
    return frozenset(i for i in numbers if _bytes(epilogue.views[i]) > schedule.model.l2.size)


def is_ragged(out: View) -> bool:
    """Whether rows start or end where non-temporal stores cannot. Both kinds on one line cost a trip to memory."""
    places = out.offset, *out.strides[:-1], out.shape[-1] * out.dtype.size
    return any(place % NON_TEMPORAL_ALIGNMENT for place in places)


def prefers_non_temporal(
    schedule: Schedule,
    epilogue: Epilogue,
    compute_type: DType,
    outputs: Sequence[View],
    run: int = 0,
    by_lines: bool = False,
) -> bool:
    """Whether to use non-temporal stores: the result would not stay cached, and its lines need not be read first.

    The kernel's loops store the `outputs`, a `run` of each row at a time, or else whole rows. One that goes `by_lines`
    takes ragged rows too, if they are long.
    """
    if len(outputs) != 1:
        return False
    (out,), lanes = outputs, schedule.lanes(compute_type)
    if out.buffer.is_in_place or any(view.buffer is out.buffer for view in epilogue.inputs):
        return False
    size, run = out.dtype.size, run or out.shape[-1]
    gap = out.dtype.gap if isinstance(out.dtype, VnniGroup) else 0  # each part of a VNNI group is a store of its own
    is_aligned = out.strides[-1] == size and lanes * size >= NON_TEMPORAL_ALIGNMENT and not gap % NON_TEMPORAL_ALIGNMENT
    if is_ragged(out):
        fills_lines = by_lines and not gap and run * size >= RAGGED_LINES * LINE
    else:
        fills_lines = run * size >= NON_TEMPORAL_LINES * LINE or out.strides[-2] == run * size
    parts = max(1, schedule.written[out.buffer] / out.size)  # others may write the rest of the buffer, as in concat
    is_large = parts * (_bytes(out) + INPUT_WEIGHT * sum(map(_bytes, epilogue.inputs))) >= schedule.model.l3.size
    return is_aligned and fills_lines and is_large and epilogue_cycles(schedule.model, epilogue) < NON_TEMPORAL_CYCLES
