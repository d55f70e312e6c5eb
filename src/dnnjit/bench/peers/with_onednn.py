"""oneDNN as a peer: weights reordered beforehand, and activations in whichever layout it runs fastest."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.blocking import BlockedCopies, BlockedCopy
from dnnjit.bench.call import Argument, Call, Contender
from dnnjit.bench.drivers.recurrent import RecurrentCall
from dnnjit.bench.dtypes import is_integer, is_nibble
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers import onednn_api as api
from dnnjit.bench.peers import onednn_recurrent
from dnnjit.bench.peers.frameworks import lookup
from dnnjit.bench.peers.onednn_api import Handle, describe, dims, invoke, type_code
from dnnjit.bench.syntax.tags import ABSTRACT, tag

Creation = tuple[Any, ...]  # a primitive's name, then its arguments after the engine and before the attributes
CHOOSE_ACTIVATIONS = ("conv", "deconv")  # these may prefer blocked activations


def _mask(array: np.ndarray, shape: tuple[int, ...]) -> int:
    return sum(1 << axis for axis, count in enumerate(array.shape) if count > 1 or shape[axis] == 1)


class Setup:
    """Collects the arrays and attributes of one primitive."""

    def __init__(self, call: Call, free_activations: bool) -> None:
        self.call, self.free_activations = call, free_activations
        self.copies, self.post_ops = BlockedCopies(call), list(call.post_ops)
        self.arrays: dict[int, np.ndarray | BlockedCopy] = {}
        self.descs: list[Handle | None] = []  # keeps alive those that only a C array points to
        self.free: set[int] = set()
        self.statistics: dict[str, np.ndarray] = {}
        self.attributes = Handle("primitive_attr")

    def array(self, number: int, values: np.ndarray) -> Handle:
        self.arrays[number] = self.copies.by_id.get(id(values), values)
        return describe(self.arrays[number], number in self.free)

    def _factors(self, kind: str, number: int, factors: np.ndarray, shape: tuple[int, ...]) -> None:
        groups = [size // count if count > 1 else 1 for size, count in zip(shape[-2:], factors.shape[-2:])]
        groups = groups if max(groups, default=1) > 1 else []
        mask = _mask(factors, shape) if factors.size > 1 else 0
        layout = (mask, len(groups), dims(groups), type_code(factors.dtype))
        invoke(f"primitive_attr_set_{kind}", self.attributes, number, *layout)
        self.arrays[number | (api.SCALES if kind == "scales" else api.ZERO_POINTS)] = factors.ravel()

    def operand(self, number: int, operand: Argument | None) -> Handle | None:
        if operand is None:
            return None
        for kind, factors in (("scales", operand.scale), ("zero_points", operand.zero_point)):
            if factors is not None:
                self._factors(kind, number, factors, operand.values.shape)
        if operand.packed or (operand.free and self.free_activations):
            self.free.add(number)
        return self.array(number, operand.values)

    def sources(self) -> ctypes.Array:
        self.descs = [self.operand(number, x) for number, x in enumerate(self.call.operands, api.MULTIPLE_SRC)]
        return (ctypes.c_void_p * len(self.descs))(*(desc._as_parameter_ for desc in self.descs if desc))

    def src(self) -> Handle | None:
        return self.operand(api.SRC, self.call.operands[0])

    def dst(self) -> Handle | None:
        return self.operand(api.DST, self.call.dst)

    def weighted(self, weights: Argument | None) -> Creation:
        return self.src(), self.operand(api.WEIGHTS, weights), self.operand(api.BIAS, self.call.operands[2]), self.dst()

    def _post_op(self, chain: Handle, base: int, name: str, *arguments: Any) -> None:
        if name == "sum":
            scale, zero_point, dtype = list(arguments) + [0, None][len(arguments) - 1 :]
            invoke("post_ops_append_sum", chain, scale, zero_point, type_code(dtype))
        elif name == "prelu":
            slopes = arguments[0]
            invoke("post_ops_append_prelu", chain, _mask(slopes, self.call.dst.values.shape))
            self.array(base | api.WEIGHTS, np.ascontiguousarray(np.moveaxis(slopes, 1, -1)))
        elif name in api.BINARY:
            descs = [self.array(base | number, array) for number, array in zip((api.SRC_1, api.SRC_2), arguments)]
            invoke("post_ops_append_binary_v2", chain, api.BINARY[name], *[*descs, None][:2])
        elif name in api.ELTWISE:
            invoke("post_ops_append_eltwise", chain, api.ELTWISE[name], *(*arguments, 0.0, 0.0)[:2])
        else:
            raise Unsupported(f"the {name} post-op")

    def set_attributes(self) -> None:
        call, chain = self.call, Handle("post_ops")
        for position, post_op in enumerate(self.post_ops, 1):
            self._post_op(chain, api.POST_OP * position, *post_op)
        invoke("primitive_attr_set_post_ops", self.attributes, chain)
        integers = [is_integer(operand.values.dtype) for operand in call.given[:2]]
        decompress = call.flops > 0 and integers == [False, True]
        mode = api.FPMATH[call.options.get("fpmath", "strict")]
        invoke("primitive_attr_set_fpmath_mode_v2", self.attributes, mode, int(decompress))
        accumulation = api.ACCUMULATION[call.options.get("accumulation", "strict")]
        invoke("primitive_attr_set_accumulation_mode", self.attributes, accumulation)
        if dropout := call.dropout:
            mask = None if dropout.mask is None else self.array(api.DROPOUT_MASK, dropout.mask)
            invoke("primitive_attr_set_dropout_v2", self.attributes, mask, api.TYPES["s64"], int(dropout.offset > 0), 0)
            self.array(api.DROPOUT_PROBABILITY, np.array([dropout.probability], np.float32))
            self.array(api.DROPOUT_SEED, np.array([dropout.seed], np.int64))
            self.array(api.DROPOUT_OFFSET, np.array([dropout.offset], np.int64))


def window(options: dict[str, Any]) -> Creation:
    before, after = zip(*options["padding"])
    return dims(step - 1 for step in options["dilation"]), dims(before), dims(after)


def filters(plan: Setup, weights: Argument, groups: int, transposed: bool) -> Argument:
    """In oneDNN's shape: a view of the same memory, unless they are packed."""

    def regroup(array: Any) -> Any:
        if array is None or not array.ndim:
            return array
        array = array.reshape(min(groups, len(array)), -1, *array.shape[1:])
        array = array.swapaxes(1, 2) if transposed else array
        return array if groups > 1 else array[0]

    values = regroup(weights.values)
    values = np.ascontiguousarray(values) if weights.packed else values
    if copy := plan.copies.by_id.get(id(weights.values)):
        swapped = tag(copy.tag.spelled(values.ndim, "ba" + ABSTRACT[2:])) if transposed else copy.tag
        plan.copies.by_id[id(values)] = BlockedCopy(values, swapped)
    return replace(weights, values=values, scale=regroup(weights.scale), zero_point=regroup(weights.zero_point))


def _convolution(plan: Setup, options: dict[str, Any]) -> Creation:
    transposed = plan.call.op == "deconv"
    weights = filters(plan, plan.call.given[1], options["groups"], transposed)
    name = "deconvolution_forward" if transposed else "convolution_forward"
    algorithm = (api.DECONVOLUTION if transposed else api.CONVOLUTION)[options["algorithm"]]
    return name, api.INFERENCE, algorithm, *plan.weighted(weights), dims(options["stride"]), *window(options)


def _eltwise(plan: Setup, options: dict[str, Any]) -> Creation:
    parameters = options.get("alpha", 0.0), options.get("beta", 0.0)
    direction = api.TRAINING if plan.call.dropout else api.INFERENCE
    return "eltwise_forward", direction, api.ELTWISE[options["algorithm"]], plan.src(), plan.dst(), *parameters


def _binary(plan: Setup, options: dict[str, Any]) -> Creation:
    *condition, a, b = plan.call.operands
    sources = [plan.operand(*pair) for pair in zip((api.SRC, api.SRC_1, api.SRC_2), (a, b, *condition, None))]
    return "binary_v2", api.BINARY[options.get("algorithm", "select")], *sources, plan.dst()


def _softmax(plan: Setup, options: dict[str, Any]) -> Creation:
    direction = api.TRAINING if plan.call.dropout else api.INFERENCE
    return "softmax_forward", direction, api.SOFTMAX[plan.call.op], plan.src(), plan.dst(), options["axis"]


def _normalization(plan: Setup, options: dict[str, Any]) -> Creation:
    call = plan.call
    scale, shift = [*(x.values if x else None for x in call.operands[1:]), options.get("shift")][:2]
    flags = api.RMS_NORM * (call.op == "rms_norm") | api.GLOBAL_STATS * ("variance" in options)
    affine_type, statistics_desc = np.dtype(np.float32), None
    for number, flag, array in ((api.SCALE, api.USE_SCALE, scale), (api.SHIFT, api.USE_SHIFT, shift)):
        if array is not None:
            plan.array(number, array)
            flags, affine_type = flags | flag, array.dtype
    shape = call.dst.values.shape
    rows = {"batch_norm": shape[1:2], "group_norm": (shape[0], options.get("groups", 1))}.get(call.op, shape[:-1])
    plan.statistics = {name: np.zeros(rows, np.float32) for name in call.statistics}
    for number, name in ((api.MEAN, "mean"), (api.VARIANCE, "variance")):
        if (array := options.get(name, plan.statistics.get(name))) is not None:
            statistics_desc = plan.array(number, array)
    direction = api.TRAINING if plan.statistics else api.INFERENCE
    head = direction, plan.src(), plan.dst()
    if call.op == "batch_norm":
        return "batch_normalization_forward", *head, options["eps"], flags | _fuse_relu(plan)
    if call.op == "group_norm":
        return "group_normalization_forward", *head, ctypes.c_int64(options["groups"]), options["eps"], flags
    return "layer_normalization_forward_v2", *head, statistics_desc, type_code(affine_type), options["eps"], flags


def _fuse_relu(plan: Setup) -> int:
    """Turns the leading post-ops into a flag of batch normalization, where there is one for them."""
    match plan.post_ops:
        case [("add", other), ("relu", 0.0), *rest]:
            plan.post_ops = rest
            plan.array(api.SRC_1, other)
            return api.FUSE_ADD_RELU
        case [("relu", 0.0), *rest]:
            plan.post_ops = rest
            return api.FUSE_RELU
    return 0


def _sum(plan: Setup, options: dict[str, Any]) -> Creation:
    scales = options["scales"]
    return "sum", plan.dst(), len(scales), (ctypes.c_float * len(scales))(*scales), plan.sources()


def _shuffle(plan: Setup, options: dict[str, Any]) -> Creation:
    size = ctypes.c_int64(plan.call.dst.values.shape[options["axis"]] // options["groups"])
    return "shuffle_forward", api.TRAINING, plan.src(), plan.dst(), options["axis"], size


def _reduce(plan: Setup, options: dict[str, Any]) -> Creation:
    parameters = options.get("p", 0.0), options.get("eps", 0.0)
    return "reduction", api.REDUCTION[options["algorithm"]], plan.src(), plan.dst(), *parameters


def _prelu(plan: Setup, _: dict[str, Any]) -> Creation:
    return "prelu_forward", api.INFERENCE, plan.src(), plan.operand(api.WEIGHTS, plan.call.operands[1]), plan.dst()


def _pool(plan: Setup, options: dict[str, Any]) -> Creation:
    geometry = dims(options["stride"]), dims(options["kernel"]), *window(options)
    return "pooling_forward", api.INFERENCE, api.POOLING[options["algorithm"]], plan.src(), plan.dst(), *geometry


def _resample(plan: Setup, options: dict[str, Any]) -> Creation:
    return "resampling_forward", api.INFERENCE, api.RESAMPLING[options["algorithm"]], None, plan.src(), plan.dst()


def _lrn(plan: Setup, options: dict[str, Any]) -> Creation:
    parameters = ctypes.c_int64(options["size"]), options["alpha"], options["beta"], options["k"]
    return "lrn_forward", api.INFERENCE, api.LRN[options["algorithm"]], plan.src(), plan.dst(), *parameters


PRIMITIVES: dict[str, Callable[[Setup, dict[str, Any]], Creation]] = {
    "matmul": lambda plan, _: ("matmul", *plan.weighted(plan.call.operands[1])),
    "inner_product": lambda plan, _: ("inner_product_forward", api.INFERENCE, *plan.weighted(plan.call.operands[1])),
    "conv": _convolution,
    "deconv": _convolution,
    "eltwise": _eltwise,
    "binary": _binary,
    "select": _binary,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "layer_norm": _normalization,
    "rms_norm": _normalization,
    "batch_norm": _normalization,
    "group_norm": _normalization,
    "reorder": lambda plan, _: ("reorder", plan.src(), api.ENGINE, plan.dst(), api.ENGINE),
    "concat": lambda plan, options: ("concat", plan.dst(), len(plan.call.operands), options["axis"], plan.sources()),
    "sum": _sum,
    "shuffle": _shuffle,
    "reduce": _reduce,
    "prelu": _prelu,
    "pool": _pool,
    "resample": _resample,
    "lrn": _lrn,
}


def forward_creation(plan: Setup) -> Creation:
    return lookup(PRIMITIVES, plan.call.op)(plan, plan.call.options)


def descriptor_of(plan: Setup, creation: Creation) -> Handle:
    name, *arguments = creation
    plan.set_attributes()
    stem, marker, version = name.partition("_v")
    maker = f"{stem}_primitive_desc_create{marker}{version}"
    engine = [] if name == "reorder" else [api.ENGINE]  # a reorder names one for each side
    return Handle("primitive_desc", *engine, *arguments, plan.attributes, maker=maker)


def _contender(call: Call, free_activations: bool) -> Contender:
    plan = Setup(call, free_activations)
    primitive = api.DnnlPrimitive(descriptor_of(plan, forward_creation(plan)), plan.arrays, plan.free)

    def results() -> dict[str, np.ndarray]:
        primitive.compute()
        return plan.copies.written() | plan.statistics

    return Contender(primitive.name, primitive.run, results)


def _zero_padding(call: Call) -> Contender:
    """oneDNN has no primitive for this, only a function that it exports for its own tests."""
    copies = BlockedCopies(call)
    run = partial(invoke, "impl_zero_pad", api.memory(copies.outputs[0]), api.STREAM)
    copies.soil_outputs()

    def results() -> dict[str, np.ndarray]:
        run()
        return copies.written()

    return Contender("zero_pad", run, results)


def prepare(call: Call) -> list[Contender]:
    if is_nibble(call.dst.values.dtype):
        raise Unsupported("a 4-bit result")
    if isinstance(call, BackwardCall):
        return import_module("dnnjit.bench.peers.onednn_backward").prepare(call)  # it builds on this module
    if isinstance(call, RecurrentCall):
        return onednn_recurrent.prepare(call.fresh())
    if call.op == "zero_padding":
        return [_zero_padding(call.fresh())]
    return in_each_layout(call, lambda free: _contender(call.fresh(), free))


def in_each_layout(forward: Call, contender: Callable[[bool], Contender]) -> list[Contender]:
    """With the case's activations and, where oneDNN may prefer others, with its own."""
    contenders, refusal = [], Unsupported()
    may_choose = forward.op in CHOOSE_ACTIVATIONS and (forward.given[0].free or forward.dst.free)
    for free_activations in (False, True)[: 1 + may_choose]:
        try:
            contenders.append(contender(free_activations))
        except Unsupported as error:
            refusal = error
    if not contenders:
        raise refusal
    return contenders
