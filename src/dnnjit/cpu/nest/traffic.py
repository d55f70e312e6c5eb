"""What a nest does about memory where its operands outgrow the caches: prefetches, and stores around the caches."""

from collections.abc import Sequence

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.core.words import Word
from dnnjit.cpu.formula import formula_cycles
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.vectors import STREAM_ALIGNMENT
from dnnjit.forms.body import Body
from dnnjit.isa.target import LINE

FAR_SHARE, AHEAD_BYTES = 2, 4096  # operands over this share of the last cache are prefetched, so far ahead
STREAMED_CYCLES, STREAMED_LINES = 16, 8  # the most for a vector that waits for memory, and the least in a run


def _bytes(view: View) -> int:
    return view.distinct().size * view.dtype.size


def is_far(schedule: Schedule, body: Body) -> bool:
    return sum(map(_bytes, body.views)) > schedule.target.caches.l3 // FAR_SHARE


def far_inputs(schedule: Schedule, body: Body) -> frozenset[int]:
    """The numbers of the views that are worth prefetching. A small one that repeats stays in the cache."""
    numbers = range(len(body.outputs), len(body.views)) if is_far(schedule, body) else ()
    return frozenset(i for i in numbers if _bytes(body.views[i]) > schedule.target.caches.l2)


def rows_align(out: View) -> bool:
    """Whether all rows are aligned for stores around the caches, if the first is."""
    return not any(stride % STREAM_ALIGNMENT for stride in out.strides[:-1])


def streams(schedule: Schedule, body: Body, real: DType, outputs: Sequence[View], run: int = 0) -> bool:
    """Whether to write around the caches: the result would not stay there, and its lines need not be read first.

    The kernel's loops store the `outputs`, a `run` of each row at a time, or else whole rows.
    """
    if len(outputs) != 1 or any(view.buffer is outputs[0].buffer for view in body.inputs):
        return False
    (out,), lanes = outputs, schedule.lanes(real)
    size, run = out.dtype.size, run or out.shape[-1]
    gap = out.dtype.gap if isinstance(out.dtype, Word) else 0  # each part of a word is a store of its own
    is_aligned = out.strides[-1] == size and lanes * size >= STREAM_ALIGNMENT and not gap % STREAM_ALIGNMENT
    fills_lines = run * size >= STREAMED_LINES * LINE or (out.strides[-2] == run * size and not run % lanes)
    parts = max(1, schedule.written[out.buffer] / out.size)  # others may write the rest of the buffer, as in concat
    is_large = parts * sum(map(_bytes, body.views)) >= schedule.target.caches.l3
    return is_aligned and fills_lines and is_large and formula_cycles(body) < STREAMED_CYCLES
