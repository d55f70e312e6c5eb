"""Resampling and its gradient."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, replace

import numpy as np

from dnnjit.core.dtypes import F32, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.ir.epilogue import RESULT, Epilogue, load, with_result
from dnnjit.ir.families import Nest
from dnnjit.ir.windows import Interpolation, Taps
from dnnjit.ops.base import Backward, Fusing, function
from dnnjit.ops.gradients import place, saved
from dnnjit.ops.operands import Array, Operand, Trace, precision
from dnnjit.ops.options import as_real
from dnnjit.ops.output import Output
from dnnjit.ops.pooling import check_tables, collect, listed, summing_precision
from dnnjit.ops.windows import LARGEST_OPTION, PerAxis, channels_last, for_each_axis, per_axis, spatial_rank

__all__ = ["resample"]

LONG_ROW = 8  # pixels that fill the lanes


def sample_taps(inputs: int, outputs: int, linear: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """With half-pixel centres, output o lies at input ((2 o + 1) inputs - outputs) / (2 outputs)."""
    check_tables(outputs * (1 + linear))
    doubled = (2 * np.arange(outputs, dtype=np.int64)[:, None] + 1) * inputs
    if not linear or inputs in (1, outputs):
        return doubled // (2 * outputs), None
    left, beyond = np.divmod(np.maximum(doubled - outputs, 0), 2 * outputs)
    weights = np.hstack([2 * outputs - beyond, beyond]) / (2 * outputs)
    return np.hstack([left, np.minimum(left + 1, inputs - 1)]), weights


def _taps(t: Trace, inputs: int, outputs: int, linear: bool, compute_type: DType) -> Taps:
    indices, weights = sample_taps(inputs, outputs, linear)
    return Taps(t.constant(indices), None if weights is None else t.constant(weights.astype(compute_type.numpy)))


def _resampled_extents(x: Operand, size: object, factors: object) -> Shape:
    if (size is None) == (factors is None):
        raise InvalidArguments("give the result's size or factors=, and only one of them")
    if factors is None:
        return per_axis("size", size, spatial_rank(x))
    reals = [as_real("factors", factor) for factor in for_each_axis("factors", factors, spatial_rank(x))]
    with np.errstate(all="ignore"):
        extents = np.array(x.shape[2:], np.float32) * np.array(reals, np.float32)
    if not all(1 <= n <= LARGEST_OPTION for n in extents):
        raise InvalidArguments(f"factors is {reals}, which must take each of {x.shape[2:]} to 1 to {LARGEST_OPTION}")
    return tuple(map(int, extents))


def _repeated(source: View, epilogue: Epilogue) -> Epilogue:
    """The nearest samples at whole factors: each spatial axis is two, and the source ignores the second."""
    views = list(epilogue.views)
    for axis in reversed(range(2, source.rank)):
        inputs = source.shape[axis]
        views = [view.split(axis, inputs, view.shape[axis] // inputs) for view in views]
        source = source.insert(axis + 1)
    return with_result(replace(epilogue, views=tuple(views)), load(source))


class Resample(Fusing):
    """The image at another size, "nearest" or "linear". Output p lies at input (p + 1/2) * old / new - 1/2.

    In place of `size`, `factors` gives each new extent as old * factor, computed in f32 and rounded down.

    >>> import numpy as np, dnnjit as dj
    >>> dj.resample(np.float32([[[0, 4]]]), 4, "linear")
    array([[[0., 1., 3., 4.]]], dtype=float32)
    """

    name = "resample"
    differentiable = ("x",)
    takes_images = True

    x: Array
    size: PerAxis | None = None
    algorithm: str = "nearest"
    _: KW_ONLY
    factors: float | Sequence[float] | None = None

    def lower(self, t: Trace, output: Output) -> View:
        x, linear = t.operand("x", self.x), one_of("algorithm", self.algorithm, ("nearest", "linear")) == "linear"
        extents, compute_type = _resampled_extents(x, self.size, self.factors), precision(x.dtype)
        if not all(x.shape[2:]):
            raise InvalidArguments(f"x has shape {x.shape}, so there is nothing to sample")
        view = output.view(x.shape[:2] + extents, x.dtype or F32, x.order)
        source, epilogue = t.viewed(x, compute_type), output.epilogue(t, RESULT, view)
        is_planar = (
            view.order[-1] != 1 and x.shape[-1] >= LONG_ROW and not (source.buffer.blocked or view.buffer.blocked)
        )
        if is_planar and not linear and not any(m % n for n, m in zip(x.shape[2:], extents)):
            t.add(Nest(_repeated(source, epilogue), compute_type))
            return view
        taps = tuple(_taps(t, n, m, linear, compute_type) for n, m in zip(x.shape[2:], extents))
        t.add(Interpolation(channels_last(source), taps, epilogue.map(channels_last), compute_type))
        return view


class ResampleBackward(Fusing, Backward):
    """Each input's gradient is the sum of dy over the outputs that took it, times the weight that it had there.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.resample(np.float32([[[1, 4, 0, 0]]]), (1, 1, 2), "linear")
    array([[[4., 1.]]], dtype=float32)
    """

    forward = Resample

    x: Array
    algorithm: str = "nearest"

    def lower(self, t: Trace, output: Output) -> View:
        dy, linear = t.operand("dy", self.dy), one_of("algorithm", self.algorithm, ("nearest", "linear")) == "linear"
        x = saved(t, "x", self.x, dy, False)
        if spatial_rank(x) != spatial_rank(dy) or x.shape[:2] != dy.shape[:2] or not all(x.shape[2:] + dy.shape[2:]):
            raise InvalidArguments(
                f"dy {dy.shape} is no resampling of x {x.shape}: only the spatial extents may differ"
            )
        repeats = [ceil_div(m, n) * (1 + linear) for n, m in zip(x.shape[2:], dy.shape[2:])]
        compute_type, lists = summing_precision(precision(x.dtype, dy.dtype), repeats), []
        place(output, x)  # refuses a size that no table could be made for
        for n, m in zip(x.shape[2:], dy.shape[2:]):
            sources, weights = sample_taps(n, m, linear)
            results = np.repeat(np.arange(m), sources.shape[1])
            flat = None if weights is None else weights.ravel().astype(compute_type.numpy)
            lists.append(listed(t, n, sources.ravel(), results, flat))
        return collect(t, output, x, dy, lists, compute_type)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("x",)


resample = function(Resample)
