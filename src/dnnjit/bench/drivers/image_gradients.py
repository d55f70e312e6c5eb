"""The backward directions of the conv, deconv, pool, resampling and lrn drivers, each from its forward call."""

from dataclasses import replace

import numpy as np

from dnnjit.bench.backward import BackwardCall, backward_call, incoming, laid_like, weighted_gradients
from dnnjit.bench.blocks import blocks
from dnnjit.bench.call import Call, place
from dnnjit.bench.drivers.builder import Builder
from dnnjit.bench.oracles import window_gradients


def convolution(builder: Builder, forward: Call) -> BackwardCall:
    (x, w, *_), (bias, wanted) = forward.given, weighted_gradients(builder, forward)
    operands = [incoming(builder, forward, 1), x, replace(w, packed=w.packed and "x" in wanted), bias]
    options = forward.options | {"wrt": tuple(wanted)}
    if "w" in wanted and w.free:  # the layout in which the sums are made
        order = (*range(2, w.values.ndim), 1, 0)
        wanted["w"] = replace(w, values=place(w.values.transpose(order).copy().transpose(np.argsort(order))))
    return backward_call(builder, forward, operands, options, wanted, window_gradients.convolution)


def pool(builder: Builder, forward: Call) -> BackwardCall:
    x, options, dy = forward.given[0], dict(forward.options), incoming(builder, forward)
    if options["algorithm"] == "max":  # the indices stand for oneDNN's workspace
        options["indices"] = found = laid_like(builder, dy, np.zeros(dy.values.shape, np.int32))
        window = [options[name] for name in ("kernel", "stride", "padding", "dilation")]
        for index in blocks(x.values.shape, range(2, x.values.ndim)):
            found[index[:2]] = window_gradients.winners(x.values[index].astype(np.float64), *window)
    return backward_call(builder, forward, [dy, x], options, {"x": x}, window_gradients.pool)


def resample(builder: Builder, forward: Call) -> BackwardCall:
    x, options = forward.given[0], {"algorithm": forward.options["algorithm"]}
    operands = [incoming(builder, forward), x]
    return backward_call(builder, forward, operands, options, {"x": x}, window_gradients.resample)


def lrn(builder: Builder, forward: Call) -> BackwardCall:
    x = forward.given[0]
    operands = [incoming(builder, forward), x]
    return backward_call(builder, forward, operands, forward.options, {"x": x}, window_gradients.lrn)
