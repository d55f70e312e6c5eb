"""oneDNN's backward primitives. Each is made with a forward one as its hint, which also fills any workspace."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.call import Contender
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers import onednn_api as api
from dnnjit.bench.peers.frameworks import lookup
from dnnjit.bench.peers.onednn_api import Handle, dims, type_code
from dnnjit.bench.peers.with_onednn import (
    Creation,
    Setup,
    descriptor_of,
    filters,
    forward_creation,
    in_each_layout,
    window,
)

BACKWARD, BACKWARD_DATA = 128, 160
DIFF_DST = 145
GRADIENTS = {"x": 129, "addend": 130, "w": 161, "bias": 169, "scale": 255, "shift": 256}
FROM_DST = {name: 0x100 + i for i, name in enumerate(("relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2"))}


def dy(plan: Setup) -> Handle | None:
    return plan.operand(DIFF_DST, plan.call.operands[0])


def gradient(plan: Setup, call: BackwardCall, name: str) -> Handle | None:
    """The descriptor of a gradient, if the call gives it. That of free weights is free too."""
    operand = call.gradients.get(name)
    return plan.operand(GRADIENTS[name], operand and replace(operand, packed=name == "w" and operand.free))


def _eltwise(plan: Setup, call: BackwardCall) -> Creation:
    options = call.options
    algorithm = (FROM_DST if options["use_dst"] else api.ELTWISE)[options["algorithm"]]
    data = plan.operand(api.DST if options["use_dst"] else api.SRC, call.operands[1])
    parameters = options.get("alpha", 0.0), options.get("beta", 0.0)
    return "eltwise_backward", algorithm, gradient(plan, call, "x"), dy(plan), data, *parameters


def _prelu(plan: Setup, call: BackwardCall) -> Creation:
    saved = plan.operand(api.SRC, call.operands[1]), plan.operand(api.WEIGHTS, call.operands[2])
    slopes = plan.operand(GRADIENTS["w"], call.gradients["w"])
    return "prelu_backward", *saved, gradient(plan, call, "x"), slopes, dy(plan)


def _softmax(plan: Setup, call: BackwardCall) -> Creation:
    descs = gradient(plan, call, "x"), dy(plan), plan.operand(api.DST, call.operands[1])
    return "softmax_backward", api.SOFTMAX[call.forward.op], *descs, call.options["axis"]


def _shuffle(plan: Setup, call: BackwardCall) -> Creation:
    axis = call.options["axis"]
    size = ctypes.c_int64(call.dst.values.shape[axis] // call.options["groups"])
    return "shuffle_backward", gradient(plan, call, "x"), dy(plan), axis, size


def _inner_product(plan: Setup, call: BackwardCall) -> Creation:
    _, x, w, _ = call.operands
    if "x" in call.names:
        return "inner_product_backward_data", gradient(plan, call, "x"), plan.operand(api.WEIGHTS, w), dy(plan)
    gradients = gradient(plan, call, "w"), gradient(plan, call, "bias")
    return "inner_product_backward_weights", plan.operand(api.SRC, x), *gradients, dy(plan)


def _convolution(plan: Setup, call: BackwardCall) -> Creation:
    options, transposed = call.options, call.forward.op == "deconv"
    name = "deconvolution" if transposed else "convolution"
    algorithm = (api.DECONVOLUTION if transposed else api.CONVOLUTION)[options["algorithm"]]
    tail = dy(plan), dims(options["stride"]), *window(options)
    if "x" in call.names:
        weights = plan.operand(api.WEIGHTS, filters(plan, call.given[2], options["groups"], transposed))
        return f"{name}_backward_data", algorithm, gradient(plan, call, "x"), weights, *tail
    if id(call.dst.values) in plan.copies.by_id:
        raise Unsupported("a gradient of blocked weights")
    dw = filters(plan, call.dst, options["groups"], transposed)
    gradients = plan.operand(GRADIENTS["w"], replace(dw, packed=dw.free)), gradient(plan, call, "bias")
    return f"{name}_backward_weights", algorithm, plan.operand(api.SRC, call.operands[1]), *gradients, *tail


def _pool(plan: Setup, call: BackwardCall) -> Creation:
    options = call.options
    geometry = dims(options["stride"]), dims(options["kernel"]), *window(options)
    return "pooling_backward", api.POOLING[options["algorithm"]], gradient(plan, call, "x"), dy(plan), *geometry


def _resample(plan: Setup, call: BackwardCall) -> Creation:
    return "resampling_backward", api.RESAMPLING[call.options["algorithm"]], None, gradient(plan, call, "x"), dy(plan)


def _lrn(plan: Setup, call: BackwardCall) -> Creation:
    options = call.options
    descs = gradient(plan, call, "x"), dy(plan), plan.operand(api.SRC, call.operands[1])
    parameters = ctypes.c_int64(options["size"]), options["alpha"], options["beta"], options["k"]
    return "lrn_backward", api.LRN[options["algorithm"]], *descs, *parameters


def _normalization(plan: Setup, call: BackwardCall) -> Creation:
    op, options = call.forward.op, call.options
    flags = api.RMS_NORM * (op == "rms_norm") | api.GLOBAL_STATS * options["global_stats"]
    flags |= api.FUSE_ADD_RELU if "addend" in call.names else api.FUSE_RELU * ("relu" in options)
    affine = type_code(np.dtype(np.float32))
    for name, flag in (("scale", api.USE_SCALE), ("shift", api.USE_SHIFT)):
        if options[name] is not None:
            flags, affine = flags | flag, type_code(options[name].dtype)
    for name, number in (("scale", api.SCALE), ("mean", api.MEAN), ("variance", api.VARIANCE)):
        if options.get(name) is not None:
            statistics = plan.array(number, options[name])
    dx, *_ = (gradient(plan, call, name) for name in call.names)
    direction = BACKWARD if {"scale", "shift"} & set(call.names) else BACKWARD_DATA
    head, tail = (direction, dx, dy(plan), plan.operand(api.SRC, call.operands[1])), (options["eps"], flags)
    if op == "batch_norm":
        return "batch_normalization_backward", *head, *tail
    if op == "group_norm":
        return "group_normalization_backward", *head, ctypes.c_int64(options["groups"]), *tail
    return "layer_normalization_backward_v2", *head, statistics, affine, affine, *tail


# By the forward operation's name. The hint and the attributes follow what each gives.
PRIMITIVES: dict[str, Callable[[Setup, BackwardCall], Creation]] = {
    "eltwise": _eltwise,
    "prelu": _prelu,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "shuffle": _shuffle,
    "inner_product": _inner_product,
    "conv": _convolution,
    "deconv": _convolution,
    "pool": _pool,
    "resample": _resample,
    "lrn": _lrn,
    **dict.fromkeys(("layer_norm", "rms_norm", "batch_norm", "group_norm"), _normalization),
}


def _contender(call: BackwardCall, free_activations: bool) -> Contender:
    ahead = Setup(call.forward.fresh(), free_activations)
    name, _, *arguments = forward_creation(ahead)
    hint = descriptor_of(ahead, (name, api.TRAINING, *arguments))
    forward = api.DnnlPrimitive(hint, ahead.arrays, ahead.free)
    forward.compute()
    plan = Setup(call, free_activations)
    descriptor = descriptor_of(plan, (*lookup(PRIMITIVES, call.forward.op)(plan, call), hint))
    primitive = api.DnnlPrimitive(descriptor, plan.arrays, plan.free, forward, GRADIENTS.values())

    def results() -> dict[str, Any]:
        primitive.compute()
        return plan.copies.written() | dict(zip(call.statistics, (x.values for x in call.others)))

    return Contender(primitive.name, primitive.run, results)


def prepare(call: BackwardCall) -> list[Contender]:
    return in_each_layout(call.forward, lambda free: _contender(call.fresh(), free))
