"""oneDNN's forward primitives, with their arrays and attributes."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dnnjit.bench.blocking import BlockedCopies, BlockedCopy
from dnnjit.bench.call import Call, CaseArray
from dnnjit.bench.dtypes import is_integer
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers import onednn_api as api
from dnnjit.bench.peers.frameworks import lookup
from dnnjit.bench.peers.onednn_api import Handle, describe, dims, invoke, type_code
from dnnjit.bench.syntax.tags import ABSTRACT, tag

Creation = tuple[object, ...]  # a primitive's name, then its arguments after the engine and before the attributes


def _mask(array: np.ndarray, shape: tuple[int, ...]) -> int:
    return sum(1 << axis for axis, count in enumerate(array.shape) if count > 1 or shape[axis] == 1)


class Setup:
    """Collects the arrays and attributes of one primitive."""

    def __init__(self, call: Call, free_activations: bool) -> None:
        self.call, self.options, self.free_activations = call, call.options, free_activations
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

    def operand(self, number: int, operand: CaseArray | None) -> Handle | None:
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

    def unary(self) -> Creation:
        return self.src(), self.dst()

    def weighted(self, weights: CaseArray | None) -> Creation:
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

    def window(self, *lists: str) -> Creation:
        """The named lists of the options, and then the dilation and the padding on each side."""
        (before, after), dilation = zip(*self.options["padding"]), (step - 1 for step in self.options["dilation"])
        return *(dims(self.options[name]) for name in lists), dims(dilation), dims(before), dims(after)

    def algorithm(self, codes: Mapping[str, int]) -> int:
        return codes[self.options["algorithm"]]

    def floats(self, *names: str) -> Creation:
        return tuple(self.options.get(name, 0.0) for name in names)


def filters(setup: Setup, weights: CaseArray, groups: int, transposed: bool) -> CaseArray:
    """In oneDNN's shape: a view of the same memory, unless they are packed."""

    def regroup(array: Any) -> Any:
        if array is None or not array.ndim:
            return array
        array = array.reshape(min(groups, len(array)), -1, *array.shape[1:])
        array = array.swapaxes(1, 2) if transposed else array
        return array if groups > 1 else array[0]

    values = regroup(weights.values)
    values = np.ascontiguousarray(values) if weights.packed else values
    if copy := setup.copies.by_id.get(id(weights.values)):
        swapped = tag(copy.tag.spelled(values.ndim, "ba" + ABSTRACT[2:])) if transposed else copy.tag
        setup.copies.by_id[id(values)] = BlockedCopy(values, swapped)
    return replace(weights, values=values, scale=regroup(weights.scale), zero_point=regroup(weights.zero_point))


def _convolution(setup: Setup) -> Creation:
    transposed = setup.call.op == "deconv"
    weights = filters(setup, setup.call.given[1], setup.options["groups"], transposed)
    name = "deconvolution_forward" if transposed else "convolution_forward"
    algorithm = setup.algorithm(api.DECONVOLUTION if transposed else api.CONVOLUTION)
    return name, api.INFERENCE, algorithm, *setup.weighted(weights), *setup.window("stride")


def _eltwise(setup: Setup) -> Creation:
    direction, parameters = api.TRAINING if setup.call.dropout else api.INFERENCE, setup.floats("alpha", "beta")
    return "eltwise_forward", direction, setup.algorithm(api.ELTWISE), *setup.unary(), *parameters


def _binary(setup: Setup) -> Creation:
    *condition, a, b = setup.call.operands
    sources = [setup.operand(*pair) for pair in zip((api.SRC, api.SRC_1, api.SRC_2), (a, b, *condition, None))]
    return "binary_v2", api.BINARY[setup.options.get("algorithm", "select")], *sources, setup.dst()


def _softmax(setup: Setup) -> Creation:
    direction = api.TRAINING if setup.call.dropout else api.INFERENCE
    return "softmax_forward", direction, api.SOFTMAX[setup.call.op], *setup.unary(), setup.options["axis"]


def _normalization(setup: Setup) -> Creation:
    call, options = setup.call, setup.options
    scale, shift = [*(x.values if x else None for x in call.operands[1:]), options.get("shift")][:2]
    flags = api.RMS_NORM * (call.op == "rms_norm") | api.GLOBAL_STATS * ("variance" in options)
    affine_type, statistics_desc = np.dtype(np.float32), None
    for number, flag, array in ((api.SCALE, api.USE_SCALE, scale), (api.SHIFT, api.USE_SHIFT, shift)):
        if array is not None:
            setup.array(number, array)
            flags, affine_type = flags | flag, array.dtype
    setup.statistics = {name: np.zeros(call.statistics_shape, np.float32) for name in call.statistics}
    for number, name in ((api.MEAN, "mean"), (api.VARIANCE, "variance")):
        if (array := options.get(name, setup.statistics.get(name))) is not None:
            statistics_desc = setup.array(number, array)
    direction = api.TRAINING if setup.statistics else api.INFERENCE
    head = direction, *setup.unary()
    if call.op == "batch_norm":
        return "batch_normalization_forward", *head, options["eps"], flags | _fuse_relu(setup)
    if call.op == "group_norm":
        return "group_normalization_forward", *head, ctypes.c_int64(options["groups"]), options["eps"], flags
    return "layer_normalization_forward_v2", *head, statistics_desc, type_code(affine_type), options["eps"], flags


def _fuse_relu(setup: Setup) -> int:
    """Turns the leading post-ops into a flag of batch normalization, where there is one for them."""
    match setup.post_ops:
        case [("add", other), ("relu", 0.0), *rest]:
            setup.post_ops = rest
            setup.array(api.SRC_1, other)
            return api.FUSE_ADD_RELU
        case [("relu", 0.0), *rest]:
            setup.post_ops = rest
            return api.FUSE_RELU
    return 0


def _sum(setup: Setup) -> Creation:
    scales = setup.options["scales"]
    return "sum", setup.dst(), len(scales), (ctypes.c_float * len(scales))(*scales), setup.sources()


def _pool(setup: Setup) -> Creation:
    geometry = setup.window("stride", "kernel")
    return "pooling_forward", api.INFERENCE, setup.algorithm(api.POOLING), *setup.unary(), *geometry


def shuffle_parameters(setup: Setup) -> Creation:
    """The axis, and the size of a group."""
    axis = setup.options["axis"]
    return axis, ctypes.c_int64(setup.call.dst.values.shape[axis] // setup.options["groups"])


def lrn_parameters(setup: Setup) -> Creation:
    return ctypes.c_int64(setup.options["size"]), *setup.floats("alpha", "beta", "k")


PRIMITIVES: dict[str, Callable[[Setup], Creation]] = {
    "matmul": lambda p: ("matmul", *p.weighted(p.call.operands[1])),
    "inner_product": lambda p: ("inner_product_forward", api.INFERENCE, *p.weighted(p.call.operands[1])),
    **dict.fromkeys(("conv", "deconv"), _convolution),
    "eltwise": _eltwise,
    **dict.fromkeys(("binary", "select"), _binary),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("layer_norm", "rms_norm", "batch_norm", "group_norm"), _normalization),
    "reorder": lambda p: ("reorder", p.src(), api.ENGINE, p.dst(), api.ENGINE),
    "concat": lambda p: ("concat", p.dst(), len(p.call.operands), p.options["axis"], p.sources()),
    "sum": _sum,
    "shuffle": lambda p: ("shuffle_forward", api.TRAINING, *p.unary(), *shuffle_parameters(p)),
    "reduce": lambda p: ("reduction", p.algorithm(api.REDUCTION), *p.unary(), *p.floats("p", "eps")),
    "prelu": lambda p: ("prelu_forward", api.INFERENCE, p.src(), p.operand(api.WEIGHTS, p.call.operands[1]), p.dst()),
    "pool": _pool,
    "resample": lambda p: ("resampling_forward", api.INFERENCE, p.algorithm(api.RESAMPLING), None, *p.unary()),
    "lrn": lambda p: ("lrn_forward", api.INFERENCE, p.algorithm(api.LRN), *p.unary(), *lrn_parameters(p)),
}


def forward_creation(setup: Setup) -> Creation:
    return lookup(PRIMITIVES, setup.call.op)(setup)


def descriptor_of(setup: Setup, creation: Creation) -> Handle:
    name, *arguments = creation
    setup.set_attributes()
    stem, marker, version = str(name).partition("_v")
    maker = f"{stem}_primitive_desc_create{marker}{version}"
    engine = [] if name == "reorder" else [api.ENGINE]  # a reorder names one for each side
    return Handle("primitive_desc", *engine, *arguments, setup.attributes, maker=maker)
