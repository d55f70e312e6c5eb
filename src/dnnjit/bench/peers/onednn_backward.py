"""oneDNN's backward primitives. Each is made with a forward one as its hint, which also fills any workspace."""

import ctypes
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.call import Contender
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers import onednn_api as api
from dnnjit.bench.peers import onednn_forward as forwards
from dnnjit.bench.peers.frameworks import lookup
from dnnjit.bench.peers.onednn_api import Handle, type_code
from dnnjit.bench.peers.onednn_forward import Creation, Setup, descriptor_of, filters, forward_creation

BACKWARD, BACKWARD_DATA = 128, 160
DIFF_DST = 145
GRADIENTS = {"x": 129, "addend": 130, "w": 161, "bias": 169, "scale": 255, "shift": 256}
FROM_DST = {name: 0x100 + i for i, name in enumerate(("relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2"))}


def dy(setup: Setup) -> Handle | None:
    return setup.operand(DIFF_DST, setup.call.operands[0])


def gradient(setup: Setup, call: BackwardCall, name: str) -> Handle | None:
    """The descriptor of a gradient, if the call gives it. That of free weights is free too."""
    operand = call.gradients.get(name)
    return setup.operand(GRADIENTS[name], operand and replace(operand, packed=name == "w" and operand.free))


def _eltwise(setup: Setup, call: BackwardCall) -> Creation:
    use_dst = call.options["use_dst"]
    algorithm = setup.algorithm(FROM_DST if use_dst else api.ELTWISE)
    data = setup.operand(api.DST if use_dst else api.SRC, call.operands[1])
    return "eltwise_backward", algorithm, gradient(setup, call, "x"), dy(setup), data, *setup.floats("alpha", "beta")


def _prelu(setup: Setup, call: BackwardCall) -> Creation:
    saved = setup.operand(api.SRC, call.operands[1]), setup.operand(api.WEIGHTS, call.operands[2])
    slopes = setup.operand(GRADIENTS["w"], call.gradients["w"])
    return "prelu_backward", *saved, gradient(setup, call, "x"), slopes, dy(setup)


def _softmax(setup: Setup, call: BackwardCall) -> Creation:
    descs = gradient(setup, call, "x"), dy(setup), setup.operand(api.DST, call.operands[1])
    return "softmax_backward", api.SOFTMAX[call.forward.op], *descs, call.options["axis"]


def _shuffle(setup: Setup, call: BackwardCall) -> Creation:
    return "shuffle_backward", gradient(setup, call, "x"), dy(setup), *forwards.shuffle_parameters(setup)


def _inner_product(setup: Setup, call: BackwardCall) -> Creation:
    _, x, w, _ = call.operands
    if "x" in call.names:
        return "inner_product_backward_data", gradient(setup, call, "x"), setup.operand(api.WEIGHTS, w), dy(setup)
    gradients = gradient(setup, call, "w"), gradient(setup, call, "bias")
    return "inner_product_backward_weights", setup.operand(api.SRC, x), *gradients, dy(setup)


def _convolution(setup: Setup, call: BackwardCall) -> Creation:
    options, transposed = call.options, call.forward.op == "deconv"
    name = "deconvolution" if transposed else "convolution"
    algorithm = setup.algorithm(api.DECONVOLUTION if transposed else api.CONVOLUTION)
    tail = dy(setup), *setup.window("stride")
    if "x" in call.names:
        weights = setup.operand(api.WEIGHTS, filters(setup, call.given[2], options["groups"], transposed))
        return f"{name}_backward_data", algorithm, gradient(setup, call, "x"), weights, *tail
    if id(call.dst.values) in setup.copies.by_id:
        raise Unsupported("a gradient of blocked weights")
    dw = filters(setup, call.dst, options["groups"], transposed)
    gradients = setup.operand(GRADIENTS["w"], replace(dw, packed=dw.free)), gradient(setup, call, "bias")
    return f"{name}_backward_weights", algorithm, setup.operand(api.SRC, call.operands[1]), *gradients, *tail


def _pool(setup: Setup, call: BackwardCall) -> Creation:
    geometry = setup.window("stride", "kernel")
    return "pooling_backward", setup.algorithm(api.POOLING), gradient(setup, call, "x"), dy(setup), *geometry


def _resample(setup: Setup, call: BackwardCall) -> Creation:
    return "resampling_backward", setup.algorithm(api.RESAMPLING), None, gradient(setup, call, "x"), dy(setup)


def _lrn(setup: Setup, call: BackwardCall) -> Creation:
    descs = gradient(setup, call, "x"), dy(setup), setup.operand(api.SRC, call.operands[1])
    return "lrn_backward", setup.algorithm(api.LRN), *descs, *forwards.lrn_parameters(setup)


def _normalization(setup: Setup, call: BackwardCall) -> Creation:
    op, options = call.forward.op, call.options
    flags = api.RMS_NORM * (op == "rms_norm") | api.GLOBAL_STATS * options["global_stats"]
    flags |= api.FUSE_ADD_RELU if "addend" in call.names else api.FUSE_RELU * ("relu" in options)
    affine = type_code(np.dtype(np.float32))
    for name, flag in (("scale", api.USE_SCALE), ("shift", api.USE_SHIFT)):
        if options[name] is not None:
            flags, affine = flags | flag, type_code(options[name].dtype)
    for name, number in (("scale", api.SCALE), ("mean", api.MEAN), ("variance", api.VARIANCE)):
        if options.get(name) is not None:
            statistics = setup.array(number, options[name])
    dx, *_ = (gradient(setup, call, name) for name in call.names)
    direction = BACKWARD if {"scale", "shift"} & set(call.names) else BACKWARD_DATA
    head, tail = (direction, dx, dy(setup), setup.operand(api.SRC, call.operands[1])), (options["eps"], flags)
    if op == "batch_norm":
        return "batch_normalization_backward", *head, *tail
    if op == "group_norm":
        return "group_normalization_backward", *head, ctypes.c_int64(options["groups"]), *tail
    return "layer_normalization_backward_v2", *head, statistics, affine, affine, *tail


# By the forward operation's name. The hint and the attributes follow what each gives.
PRIMITIVES: dict[str, Callable[[Setup, BackwardCall], Creation]] = {
    "eltwise": _eltwise,
    "prelu": _prelu,
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    "shuffle": _shuffle,
    "inner_product": _inner_product,
    **dict.fromkeys(("conv", "deconv"), _convolution),
    "pool": _pool,
    "resample": _resample,
    "lrn": _lrn,
    **dict.fromkeys(("layer_norm", "rms_norm", "batch_norm", "group_norm"), _normalization),
}


def contender(call: BackwardCall, free_activations: bool) -> Contender:
    hinted = Setup(call.forward.fresh(), free_activations)
    name, _, *arguments = forward_creation(hinted)
    hint = descriptor_of(hinted, (name, api.TRAINING, *arguments))
    forward = api.DnnlPrimitive(hint, hinted.arrays, hinted.free)
    forward.compute()
    setup = Setup(call, free_activations)
    descriptor = descriptor_of(setup, (*lookup(PRIMITIVES, call.forward.op)(setup, call), hint))
    primitive = api.DnnlPrimitive(descriptor, setup.arrays, setup.free, forward, GRADIENTS.values())

    others = dict(zip(call.statistics, (x.values for x in call.others)))
    return primitive.contender(lambda: setup.copies.written() | others)
