"""Convolutions of integers, and those that a dot-product instruction takes."""

from dataclasses import replace
from functools import partial
from math import prod

from dnnjit.core.dtypes import F32, F64
from dnnjit.core.view import View
from dnnjit.cpu.contraction.words import EXACT_IN_F32, as_words, summed, sums_type, with_sums
from dnnjit.cpu.schedule import Schedule
from dnnjit.expr.node import lift
from dnnjit.forms.body import RESULT, Body
from dnnjit.forms.dots import Dot
from dnnjit.forms.families import Nest
from dnnjit.forms.integers import SUM_OF_B, magnitude
from dnnjit.forms.windows import Convolution


def terms(form: Convolution) -> int:
    return prod(form.w.shape[1:-1])


def in_reals(schedule: Schedule, form: Convolution) -> Convolution:
    """A convolution of integers in a precision that holds all its sums."""
    fits = terms(form) * magnitude(form.x.dtype) * magnitude(form.w.dtype) <= EXACT_IN_F32
    return replace(form, body=with_weights_sums(schedule, form, form.body), real=form.real if fits else F64)


def in_words(schedule: Schedule, form: Convolution, dot: Dot) -> Convolution:
    x, w = as_words(schedule, form.x, -1, dot.a, True), as_words(schedule, form.w, -2, dot.b, False)
    return replace(form, x=x, w=w, real=F32, dot=dot)


def with_weights_sums(schedule: Schedule, form: Convolution, body: Body) -> Body:
    return with_sums(body, SUM_OF_B, partial(_weights_sums, schedule, form))


def _weights_sums(schedule: Schedule, form: Convolution) -> View:
    """For each output position and channel, the sum of the weights that meet no padding there."""
    (groups, _, *outputs, channels), last, real = form.body.shape, form.w.rank - 1, sums_type(terms(form))
    if not form.w.size or not any(w.is_padded(n, m) for w, n, m in zip(form.windows, form.x.shape[2:], outputs)):
        return summed(schedule, form.w, range(1, last))
    by_tap = summed(schedule, form.w, range(last - 1, last))
    order = [*range(1, last), 0, last]  # a depthwise filter has its groups in the lanes
    one, taps = View.dense((), real), View.dense(by_tap.shape, real, order)
    sums = View.dense((groups, 1, *outputs, channels), real, order)
    ones = one.broadcast((groups, 1, *form.x.shape[2:-1], 1))
    schedule.add(Nest(Body.of((), [(one, lift(1.0))]), real), Nest.copy(by_tap, taps))
    schedule.add(Convolution(ones, taps, form.windows, Body((sums,), (RESULT,)), real, "direct"))
    return sums
