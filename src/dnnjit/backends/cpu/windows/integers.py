"""Convolutions of integers, and those that a dot-product instruction takes."""

from dataclasses import replace
from functools import partial
from math import prod

from dnnjit.backends.cpu.contraction.vnni import (
    EXACT_IN_F32,
    in_f64,
    is_raw,
    summed,
    sums_type,
    vnni_operand,
    with_sums,
)
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.windows.direct import is_padded
from dnnjit.core.dtypes import F32, F64, DType
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import number
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import RESULT, Epilogue
from dnnjit.ir.families import Nest
from dnnjit.ir.integers import SUM_OF_A, SUM_OF_B, TERMS, magnitude
from dnnjit.ir.windows import Convolution


def terms(form: Convolution) -> int:
    return prod(form.w.shape[1:-1])


def in_floats(schedule: Schedule, form: Convolution) -> Convolution:
    """A convolution of integers, in a float type that holds all its sums exactly."""
    fits = terms(form) * magnitude(form.x.dtype) * magnitude(form.w.dtype) <= EXACT_IN_F32
    epilogue = with_window_sums(schedule, form, form.epilogue)
    if fits and form.compute_type is F64 and (widened := epilogue if is_raw(epilogue) else in_f64(epilogue, RESULT)):
        return replace(form, epilogue=widened, compute_type=F32)
    return replace(form, epilogue=epilogue, compute_type=form.compute_type if fits else F64)


def in_vnni_groups(schedule: Schedule, form: Convolution, dot: Dot) -> Convolution:
    x, w = vnni_operand(schedule, form.x, -1, dot.a, True), vnni_operand(schedule, form.w, -2, dot.b, False)
    return replace(form, x=x, w=w, compute_type=F32, dot=dot)


def with_window_sums(schedule: Schedule, form: Convolution, epilogue: Epilogue) -> Epilogue:
    """The epilogue with the sums that compensate for zero points."""
    for leaf, sums in ((SUM_OF_A, _input_sums), (SUM_OF_B, _weights_sums), (TERMS, _counts)):
        epilogue = with_sums(epilogue, leaf, partial(sums, schedule, form))
    return epilogue


def _filled(schedule: Schedule, value: float, shape: Shape, compute_type: DType) -> View:
    cell = View.dense((), compute_type)
    schedule.add(Nest(Epilogue.of((), [(cell, number(value))]), compute_type))
    return cell.broadcast(shape)


def _window_sums(schedule: Schedule, form: Convolution, pixels: View, taps: View) -> View:
    """The convolution of one channel, over the form's windows."""
    last, compute_type = form.epilogue.outputs[0].rank - 1, sums_type(terms(form))
    shape = (*pixels.shape[:2], *form.epilogue.shape[2:-1], taps.shape[-1])
    order = [*range(1, last), 0, last]  # a depthwise filter has its groups in the lanes
    sums, filters = View.dense(shape, compute_type, order), View.dense(taps.shape, compute_type, order)
    schedule.add(Nest.copy(taps, filters))
    schedule.add(Convolution(pixels, filters, form.windows, Epilogue((sums,), (RESULT,)), compute_type, "direct"))
    return sums


def _weights_sums(schedule: Schedule, form: Convolution) -> View:
    """For each output position and channel, the sum of the weights that meet no padding there."""
    groups, last = form.epilogue.shape[0], form.w.rank - 1
    if not is_padded(form):
        return summed(schedule, form.w, range(1, last))
    ones = _filled(schedule, 1.0, (groups, 1, *form.x.shape[2:-1], 1), sums_type(terms(form)))
    return _window_sums(schedule, form, ones, summed(schedule, form.w, range(last - 1, last)))


def _input_sums(schedule: Schedule, form: Convolution) -> View:
    """For each output position and group, the sum of the inputs under the window."""
    by_pixel = form.x if form.x.shape[-1] == 1 else summed(schedule, form.x, range(form.x.rank - 1, form.x.rank))
    ones = _filled(schedule, 1.0, (*form.w.shape[:-2], 1, 1), sums_type(terms(form)))
    return _window_sums(schedule, form, by_pixel, ones)


def _counts(schedule: Schedule, form: Convolution) -> View:
    """For each output position, the number of terms that meet no padding."""
    compute_type = sums_type(terms(form))
    if not is_padded(form):
        return _filled(schedule, float(terms(form)), (), compute_type)
    channels = _filled(schedule, float(form.x.shape[-1]), (1, *form.w.shape[1:-2], 1, 1), compute_type)
    return _window_sums(schedule, form, _filled(schedule, 1.0, (1, 1, *form.x.shape[2:-1], 1), compute_type), channels)
