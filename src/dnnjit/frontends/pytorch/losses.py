"""Rules for the losses whose decompositions would skip eager's checks, or misplace a NaN."""

import numpy as np

from dnnjit.expr import functions
from dnnjit.expr.node import X
from dnnjit.frontends.common.types import Maybe
from dnnjit.frontends.pytorch.conversions import typed, widened
from dnnjit.frontends.pytorch.table import AtenCall, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import binary, eltwise, gather, iota, select
from dnnjit.ops.indexing import refuse_if

MEAN, SUM = 1, 2  # a loss's `reduction`
_LEAST_VARIANCE = float(np.float32(1e-12))  # of a probability, in the gradient of its cross entropy


@rule("binary_cross_entropy")
def _cross_entropy(c: AtenCall, x: Tracer, target: Tracer, weight: Maybe = None, reduction: int = MEAN) -> Tracer:
    x, target = widened(x), widened(target)
    for name, p in (("input", x), ("target", target)):
        refuse_if(~((p >= 0) & (p <= 1)), f"all elements of {name} should be between 0 and 1")
    of_one, of_zero = (binary(eltwise(x, log), -100, "max") for log in (functions.log(X), functions.log1p(-X)))
    loss = (target - 1) * of_zero - target * of_one
    loss = loss if weight is None else loss * widened(weight)
    return loss.mean() if reduction == MEAN else loss.sum() if reduction == SUM else loss


@rule("binary_cross_entropy_backward")
def _cross_entropy_backward(
    c: AtenCall, dy: Tracer, x: Tracer, target: Tracer, weight: Maybe = None, reduction: int = MEAN
) -> Tracer:
    x = widened(x)
    dx = widened(dy) * (x - widened(target)) / binary((1 - x) * x, _LEAST_VARIANCE, "max")
    dx = dx if weight is None else dx * widened(weight)
    return dx / x.size if reduction == MEAN else dx


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(c: AtenCall, dy: Tracer, x: Tracer, target: Tracer, reduction: int, beta: float) -> Tracer:
    slope = binary(binary((widened(x) - widened(target)) / beta, -1, "max"), 1, "min")
    return slope * widened(dy) / (x.size if reduction == MEAN else 1)


@rule("nll_loss_backward nll_loss2d_backward")
def _likelihood_backward(
    c: AtenCall, dy: Tracer, x: Tracer, target: Tracer, weight: Maybe, reduction: int, ignored: int, total: Tracer
) -> Tracer:
    """Only each target's own class has a gradient. `total` is the sum of the targets' weights."""
    axis, target = min(x.ndim - 1, 1), typed(target, "s64")
    is_counted = target != ignored
    slope = -widened(dy) / widened(total) if reduction == MEAN else -widened(dy)
    if weight is not None:
        slope = slope * widened(gather(weight, select(is_counted, target, 0)))
    rows = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    target, is_counted, slope = (each.broadcast_to(target.shape).reshape(rows) for each in (target, is_counted, slope))
    classes = iota([n if each == axis else 1 for each, n in enumerate(x.shape)], axis)
    return select(is_counted & (classes == target), slope, 0.0)
