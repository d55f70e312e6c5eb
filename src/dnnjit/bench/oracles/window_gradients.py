"""The backward passes of convolution, pooling, resampling and LRN: each tap hands dy back to what it read."""

from functools import reduce

import numpy as np

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.oracles import WINOGRAD_ERROR, windows
from dnnjit.bench.oracles.bounds import Bounds
from dnnjit.bench.oracles.gradients import SUM_ERROR
from dnnjit.bench.oracles.windows import Padding, Sizes, crop, pad, taps


def weight_gradient(wide: np.ndarray, narrow: np.ndarray, kernel: Sizes, options: dict) -> np.ndarray:
    """For each tap, the products of `narrow`'s channels with those of `wide` in the same group."""

    def rows(array: np.ndarray) -> np.ndarray:
        return array.swapaxes(0, 1).reshape(options["groups"], array.shape[1] // options["groups"], array[:, 0].size)

    left, result = rows(narrow), np.zeros((narrow.shape[1], wide.shape[1] // options["groups"], *kernel))
    for tap, view in taps(pad(wide, options["padding"]), kernel, options["stride"], options["dilation"]):
        result[(..., *tap)] = (left @ rows(view).swapaxes(1, 2)).reshape(result.shape[:2])
    return result


def convolution(call: BackwardCall) -> dict[str, Bounds]:
    """The data is whole numbers and quarters, so direct sums are exact."""
    (dy, x, w), options = (operand.as_f64() for operand in call.given[:3]), call.options
    stride, padding, dilation, groups = (options[name] for name in ("stride", "padding", "dilation", "groups"))
    transposed = call.forward.op == "deconv"
    if "w" in call.names:
        found = {"w": weight_gradient(*((dy, x) if transposed else (x, dy)), w.shape[2:], options)}
    elif transposed:
        found = {"x": windows.conv(dy, w, stride, padding, dilation, groups)}
    else:
        full = windows.deconv(dy, w, stride, [(0, 0)] * len(stride), dilation, groups)
        edges = zip(padding, full.shape[2:], x.shape[2:])
        found = {"x": crop(full, [(before, made - before - n) for (before, _), made, n in edges])}
    error = 0 if options["algorithm"] == "direct" else WINOGRAD_ERROR
    bounds = {name: Bounds.exact(a).widened(absolute=error * abs(a).max(initial=0)) for name, a in found.items()}
    return bounds | {"bias": Bounds.exact(dy.sum((0, *range(2, dy.ndim))))}


def winners(x: np.ndarray, kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> np.ndarray:
    """The position in its image of each window's first maximum, or -1."""
    positions = pad(np.arange(np.prod(x.shape[2:])).reshape(x.shape[2:]), padding, -1)
    largest, found = np.array(-np.inf), np.array(-1)
    seen = (taps(array, kernel, stride, dilation) for array in (pad(x, padding, -np.inf), positions))
    for (_, values), (_, places) in zip(*seen):
        wins = (values > largest) | (found < 0)
        largest, found = np.where(wins, values, largest), np.where(wins, places, found)
    return found


def pool(call: BackwardCall) -> dict[str, Bounds]:
    (dy, x), options = (operand.as_f64() for operand in call.given[:2]), call.options
    padding, window = options["padding"], [options[name] for name in ("kernel", "stride", "dilation")]
    if options["algorithm"] == "max":
        found, flat = winners(x, window[0], window[1], padding, window[2]), np.zeros((*x.shape[:2], x[0, 0].size + 1))
        np.add.at(flat, (*np.indices(dy.shape, sparse=True)[:2], found), dy)
        return {"x": Bounds.exact(flat[..., :-1].reshape(x.shape))}
    ones = pad(np.ones(x.shape[2:]), padding, float(options["algorithm"] == "avg_include_padding"))
    count = reduce(np.add, (view for _, view in taps(ones, *window)))

    def spread(shares: np.ndarray) -> np.ndarray:
        total = np.zeros(x.shape[:2] + ones.shape)
        for _, view in taps(total, *window):
            view += shares
        return crop(total, padding)

    return {"x": Bounds.exact(spread(dy / count)).widened(absolute=SUM_ERROR * spread(abs(dy) / count))}


def resample(call: BackwardCall) -> dict[str, Bounds]:
    """As in the forward pass, the coordinates may be exact or in f32."""
    dy, shape, algorithm = call.given[0].as_f64(), call.dst.values.shape, call.options["algorithm"]

    def spread(values: np.ndarray, coordinates: type[np.floating]) -> np.ndarray:
        for axis, (n, m) in enumerate(zip(shape[2:], dy.shape[2:]), 2):
            unit = np.eye(n)[None]
            if algorithm == "linear":
                matrix = windows.interpolate(unit, [m], coordinates)
            else:
                matrix = windows.resample(unit, [m], algorithm).low
            values = np.moveaxis(np.moveaxis(values, axis, -1) @ matrix[0].T, -1, axis)
        return values

    return {"x": windows.in_either_precision(spread, dy, SUM_ERROR)}


def lrn(call: BackwardCall) -> dict[str, Bounds]:
    (dy, x), options = (operand.as_f64() for operand in call.given), call.options
    size, algorithm, beta = options["size"], options["algorithm"], options["beta"]
    squares, summands = windows.neighbours(x * x, size, algorithm)
    base = options["k"] + options["alpha"] * squares / summands
    own = dy * base**-beta
    factor = 2 * beta * options["alpha"] / summands * x
    shares = own * x / base
    shared, magnitude = (windows.neighbours(terms, size, algorithm)[0] for terms in (shares, abs(shares)))
    return {"x": Bounds.exact(own - factor * shared).widened(absolute=SUM_ERROR * (abs(own) + abs(factor) * magnitude))}
