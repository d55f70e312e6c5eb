"""The Graph operations that combine many elements: products, windows and norms, with their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np

from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles import WINOGRAD_ERROR, windows
from dnnjit.bench.oracles.bounds import Number
from dnnjit.bench.oracles.graphs.elements import Attributes, Rule, add, channel_axis, on_axis
from dnnjit.bench.oracles.graphs.estimates import SUM_ERROR, Estimate, bilinear, linear, probed
from dnnjit.bench.oracles.window_gradients import weight_gradient

Axes = tuple[int, ...]
WIDEST = 1 << 22  # elements of a matrix that are widened at once


def _matmul(a: Attributes, x: Estimate, w: Estimate, bias: Estimate | None = None) -> Estimate:
    x, w = (
        operand.moved(lambda values: values.mT) if a.get(name) and len(operand.shape) > 1 else operand
        for operand, name in ((x, "transpose_a"), (w, "transpose_b"))
    )
    if len(w.shape) == 2 and (step := max(1, WIDEST // max(1, w.shape[0]))) < w.shape[1]:
        columns = (w.moved(itemgetter(np.s_[:, at : at + step])) for at in range(0, w.shape[1], step))
        parts = [bilinear(np.matmul, x, part, a["precision"]) for part in columns]
        y = Estimate(*(np.concatenate([getattr(part, name) for part in parts], -1) for name in ("value", "error")))
    else:
        y = bilinear(np.matmul, x, w, a["precision"])
    return y if bias is None else add(y, bias)


def _images(count: int, rule: Rule) -> Rule:
    """A rule for (N, C, *spatial), whose first `count` inputs and first result are images in the `data_format`."""

    def in_format(a: Attributes, *inputs: Estimate) -> list[Estimate]:
        images = [x.moved(lambda values: np.moveaxis(values, channel_axis(a), 1)) for x in inputs[:count]]
        first, *rest = [found] if isinstance(found := rule(a, *images, *inputs[count:]), Estimate) else found
        return [first.moved(lambda values: np.moveaxis(values, 1, channel_axis(a))), *rest]

    return in_format


def _image_shape(a: Attributes, name: str) -> tuple[int, ...]:
    return np.moveaxis(np.broadcast_to(0, a[name]), channel_axis(a), 1).shape


def _filter_order(a: Attributes, rank: int) -> list[int]:
    return [rank - 1, rank - 2, *range(rank - 2)] if a.get("weights_format", "X")[0] == "X" else list(range(rank))


def _each(a: Attributes, name: str, rank: int, default: int) -> list[int]:
    return list(a.get(name) or [default] * rank)[:rank]


def _geometry(a: Attributes, sizes: Sequence[int], kernel: Sequence[int], transposed: bool = False) -> dict[str, Any]:
    stride, dilation = (_each(a, name, len(sizes), 1) for name in ("strides", "dilations"))
    padding = list(zip(*(_each(a, name, len(sizes), 0) for name in ("pads_begin", "pads_end"))))
    mode = a.get("auto_pad", "None").upper()
    for axis, (n, k, s, d) in enumerate(zip(sizes, kernel, stride, dilation)) if mode != "NONE" else ():
        inputs, outputs = (n * s, n) if transposed else (n, math.ceil(n / s))
        total = 0 if mode == "VALID" else max(0, (outputs - 1) * s + (k - 1) * d + 1 - inputs)
        padding[axis] = (total // 2, total - total // 2)[:: 1 if mode == "SAME_UPPER" else -1]
    return {"stride": stride, "padding": padding, "dilation": dilation}


def _convolved(product: Callable[..., np.ndarray], a: Attributes, x: Estimate, w: Estimate) -> Estimate:
    y = bilinear(partial(product, groups=a.get("groups", 1)), x, w, a["precision"])
    return y.widened(0, WINOGRAD_ERROR * abs(y.value).max(initial=0))


def _convolution(mode: str, a: Attributes, x: Estimate, w: Estimate, bias: Estimate | None = None) -> Estimate:
    w = w.moved(lambda values: values.transpose(_filter_order(a, values.ndim)))
    sizes = _image_shape(a, "dst_shape")[2:] if mode == "data" else x.shape[2:]
    options = _geometry(a, sizes, w.shape[2:], mode == "transposed")
    for axis, (before, after) in enumerate(options["padding"]):
        stride, dilation = options["stride"][axis], options["dilation"][axis]
        span = (x.shape[2 + axis] - 1) * stride + (w.shape[2 + axis] - 1) * dilation + 1
        extra = _each(a, "output_padding", len(sizes), 0)[axis] if mode == "transposed" else 0
        options["padding"][axis] = before, span - before - sizes[axis] if mode == "data" else after - extra
    y = _convolved(partial(windows.conv if mode == "plain" else windows.deconv, **options), a, x, w)
    return y if bias is None else add(y, on_axis(bias, 1, len(y.shape)))


def _weights_gradient(a: Attributes, x: Estimate, dy: Estimate) -> Estimate:
    x, dy = (each.moved(lambda values: np.moveaxis(values, channel_axis(a), 1)) for each in (x, dy))
    order = _filter_order(a, len(x.shape))
    shape = [a["weights_shape"][axis] for axis in order]
    options = _geometry(a, x.shape[2:], shape[2:])

    def product(x: np.ndarray, dy: np.ndarray, groups: int) -> np.ndarray:
        return weight_gradient(x, dy, shape[2:], options | {"groups": groups})

    return _convolved(product, a, x, dy).moved(lambda values: values.transpose(np.argsort(order)))


class _Windows:
    """A pooling's taps. Rounding up adds room after the padding, which no average counts."""

    def __init__(self, a: Attributes, sizes: Sequence[int]) -> None:
        self.a, self.sizes, options = a, sizes, _geometry(a, sizes, a["kernel"])
        self.padding, self.steps, self.room = options["padding"], (options["stride"], options["dilation"]), []
        for n, k, s, d, (before, after) in zip(sizes, a["kernel"], *self.steps, self.padding):
            last = (slack := n + before + after - (k - 1) * d - 1) + -slack % s
            self.room.append((0, -slack % s if a.get("rounding_type") == "ceil" and last < n + before else 0))

    def padded(self, x: np.ndarray, value: float, beyond: float) -> np.ndarray:
        return windows.pad(windows.pad(x, self.padding, value), self.room, beyond)

    def taps(self, padded: np.ndarray) -> list[np.ndarray]:
        return [view for _, view in windows.taps(padded, self.a["kernel"], *self.steps)]

    def total(self, padded: np.ndarray) -> np.ndarray:
        return reduce(np.add, self.taps(padded))

    def counts(self) -> np.ndarray:
        return self.total(self.padded(np.ones(self.sizes), float(not self.a["exclude_pad"]), 0))

    def scattered(self, shares: Sequence[np.ndarray]) -> np.ndarray:
        dx = self.padded(np.zeros((*shares[0].shape[:2], *self.sizes)), 0, 0)
        for view, share in zip(self.taps(dx), shares):
            view += share
        return windows.crop(windows.crop(dx, self.room), self.padding)

    def maximum(self, x: np.ndarray) -> np.ndarray:
        return reduce(np.maximum, self.taps(self.padded(x, -np.inf, -np.inf)))


def _max_pool(a: Attributes, x: Estimate) -> Estimate:
    return Estimate.of(x.bounds.map(_Windows(a, x.shape[2:]).maximum))


def _average_pool(a: Attributes, x: Estimate) -> Estimate:
    pool = _Windows(a, x.shape[2:])
    return linear(lambda values: pool.total(pool.padded(values, 0, 0)) / pool.counts(), x)


def _max_pool_gradient(a: Attributes, x: Estimate, dy: Estimate) -> Estimate:
    """Of equal maxima, the first takes it all."""
    pool, winners = _Windows(a, x.shape[2:]), []
    best, is_open = pool.maximum(x.value), np.ones(dy.shape, bool)
    for view in pool.taps(pool.padded(x.value, -np.inf, -np.inf)):
        winners.append(is_open & (view == best))
        is_open &= ~winners[-1]
    return linear(lambda values: pool.scattered([values * winner for winner in winners]), dy)


def _average_pool_gradient(a: Attributes, dy: Estimate) -> Estimate:
    pool = _Windows(a, _image_shape(a, "src_shape")[2:])
    return linear(lambda values: pool.scattered([values / pool.counts()] * math.prod(a["kernel"])), dy)


def _interpolate(a: Attributes, x: Estimate, dy: Estimate | None = None) -> Estimate:
    """A matrix for each axis, or for the gradient its transpose."""
    sizes, matrices = a.get("sizes") or [int(n * scale) for n, scale in zip(x.shape[2:], a["scales"])], []
    for n, m in zip(x.shape[2:], sizes):
        centres = np.clip((np.arange(m)[:, None] + 0.5) * n / m - 0.5, 0, n - 1)
        nearest = (2 * np.arange(m)[:, None] + 1) * n // (2 * m) == np.arange(n)
        matrices.append(nearest * 1.0 if a["mode"] == "nearest" else np.maximum(1 - abs(centres - np.arange(n)), 0))

    def applied(values: np.ndarray) -> np.ndarray:
        for matrix in matrices:
            values = np.tensordot(values, matrix, (2, int(dy is None)))
        return values

    return linear(applied, dy or x)


def _standardized(
    x: np.ndarray, axes: Axes, eps: float, gamma: Number = 1, beta: Number = 0, *, given: Sequence[Any] = ()
) -> list[Estimate]:
    """y, the mean and the variance."""
    mean, variance = given or (x.mean(axes, keepdims=True), x.var(axes, keepdims=True))
    variance = np.square(x).mean(axes, keepdims=True) if variance is None else variance
    gain, size = gamma / np.sqrt(variance + eps), abs(x).mean(axes, keepdims=True)
    y = Estimate((x - mean) * gain + beta, SUM_ERROR * ((abs(x) + abs(mean) + size) * abs(gain) + abs(beta)))
    statistics = Estimate(mean, SUM_ERROR * size), Estimate(variance).widened(SUM_ERROR)
    return [y, *(each.moved(lambda values: values.squeeze(axes)) for each in statistics if np.ndim(each.stored))]


def _norm_gradients(saved: list[np.ndarray], gamma: Number, eps: float, axes: Axes, summed: Axes) -> list[Estimate]:
    """dx, dgamma and dbeta, from the `saved` x, dy, mean and variance."""
    x, dy, mean, variance = saved
    gain = 1 / np.sqrt(variance + eps)

    def gradients(h: np.ndarray, dy: np.ndarray, g: np.ndarray, sign: int) -> list[np.ndarray]:
        means = g.mean(axes, keepdims=True) + h * (g * h).mean(axes, keepdims=True)
        return [(g + sign * means) * gain, (dy * h).sum(summed), dy.sum(summed)]

    sizes = gradients((abs(x) + abs(mean)) * gain, abs(dy), abs(dy * gamma), 1)
    return [Estimate(d, SUM_ERROR * size) for d, size in zip(gradients((x - mean) * gain, dy, dy * gamma, -1), sizes)]


def _batch_norm(kind: str, a: Attributes, *inputs: Estimate) -> list[Estimate]:
    def computed(x: np.ndarray, *others: np.ndarray) -> list[Estimate]:
        axes, eps = (0, *range(2, x.ndim)), a["epsilon"]
        shaped = [each.reshape(1, -1, *[1] * (x.ndim - 2)) if each.ndim == 1 else each for each in others]
        if kind == "inference":
            return _standardized(x, axes, eps, shaped[0], shaped[1], given=shaped[2:])[:1]
        if kind == "backward":
            return _norm_gradients([x, *shaped[:3]], shaped[3] if shaped[3:] else 1, eps, axes, axes)
        y, *batch = _standardized(x, axes, eps, *shaped[2:])
        kept = a.get("momentum", 0.5)
        running = [
            Estimate(kept * old + (1 - kept) * new.value, new.error + 4 * EPS * (abs(old) + abs(new.value)))
            for old, new in zip(others, batch)
        ]
        return [y, *running, *batch]

    return probed(computed, inputs)


def _row_norm(kind: str, a: Attributes, *inputs: Estimate) -> list[Estimate]:
    def computed(x: np.ndarray, *others: np.ndarray) -> list[Estimate]:
        first, eps = a.get("begin_norm_axis", -1) % x.ndim, a.get("epsilon", 1e-5)
        axes, count = tuple(range(first, x.ndim)), math.prod(x.shape[first:])

        def shaped(each: np.ndarray) -> np.ndarray:
            return each.reshape(x.shape[first:]) if each.size == count else each

        if kind == "backward":
            dy, mean, variance, *affine = others
            gamma = shaped(affine[0]) if a.get("use_affine", 1) else 1
            mean, variance = (np.expand_dims(each, axes) for each in (mean, variance))
            dx, *rest = _norm_gradients([x, dy, mean, variance], gamma, eps, axes, tuple(range(first)))
            return [dx, *(d.moved(lambda values: values.reshape(affine[0].shape if affine else -1)) for d in rest)]

        if kind == "layer":
            return _standardized(x, axes, eps, *map(shaped, others))
        y, squares = _standardized(x, axes, eps, shaped(others[0]) if others else 1, given=(0.0, None))
        return [y, Estimate((squares.value + eps) ** -0.5).widened(SUM_ERROR)]

    return probed(computed, inputs)


def _group_norm(a: Attributes, *inputs: Estimate) -> list[Estimate]:
    def computed(x: np.ndarray, *affine: np.ndarray) -> list[Estimate]:
        grouped = x.reshape(len(x), a["groups"], x.shape[1] // a["groups"], math.prod(x.shape[2:]))
        gamma, beta = [each.reshape(a["groups"], -1, 1) for each in affine] or (1, 0)
        y, *statistics = _standardized(grouped, (2, 3), a.get("epsilon", 1e-5), gamma, beta)
        return [y.moved(lambda values: values.reshape(x.shape)), *statistics]

    return probed(computed, inputs)


RULES: dict[str, Rule] = {
    "MatMul": _matmul,
    **dict.fromkeys(("Convolution", "ConvTransposeBackwardData"), _images(1, partial(_convolution, "plain"))),
    "ConvTranspose": _images(1, partial(_convolution, "transposed")),
    "ConvolutionBackwardData": _images(1, partial(_convolution, "data")),
    "ConvolutionBackwardWeights": _weights_gradient,
    "ConvTransposeBackwardWeights": lambda a, x, dy: _weights_gradient(a, dy, x),
    "MaxPool": _images(1, _max_pool),
    "AvgPool": _images(1, _average_pool),
    "MaxPoolBackward": _images(2, _max_pool_gradient),
    "AvgPoolBackward": _images(1, _average_pool_gradient),
    "Interpolate": _images(1, _interpolate),
    "InterpolateBackward": _images(2, _interpolate),
    "BatchNormInference": _images(1, partial(_batch_norm, "inference")),
    "BatchNormForwardTraining": _images(1, partial(_batch_norm, "training")),
    "BatchNormTrainingBackward": _images(2, partial(_batch_norm, "backward")),
    "LayerNorm": partial(_row_norm, "layer"),
    "RMSNorm": partial(_row_norm, "rms"),
    "LayerNormBackward": partial(_row_norm, "backward"),
    "GroupNorm": _images(1, _group_norm),
}
