"""The matmul, ip, conv and deconv drivers. Their data is whole numbers, so every order of summation is exact."""

import math
import re
from dataclasses import replace
from functools import partial

import numpy as np

from dnnjit.bench.call import Call, CaseArray, place
from dnnjit.bench.drivers.builder import Builder, Shape, masked, window_options
from dnnjit.bench.dtypes import DTYPES, limits
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.syntax.tags import ABSTRACT, CHANNELS_LAST, ROW_MAJOR, Tag, tag

EXACT_SUM = 2**20  # f32 holds 24 bits, and the scales of both operands can spread the terms over 4
MODES = ("fpmath", "accumulation")
USUAL_SPARSITY = 0.9  # the share of zeros, where an encoding names none


def _factors(builder: Builder, source: Shape, weights: Shape, k: int, usual: Tag) -> tuple[CaseArray, CaseArray]:
    """Both operands, as large as keeps a sum of `k` products exact, and mostly within the result's range."""
    case, k = builder.case, max(k, 1)
    source_type, weights_type, result_type = (DTYPES[name] for name in case["dt"])
    typical_sum = limits(result_type)[1] / 4
    square = min(EXACT_SUM / k, 3 * typical_sum / math.sqrt(k))  # terms have an rms of reach^2 / 3
    reach = min(max(int(math.sqrt(square)), 2), 127)
    density = (3 * min(typical_sum, EXACT_SUM) / reach**2) ** 2 / k

    def make(block: Shape) -> np.ndarray:
        w = builder.integers(block, weights_type, reach)
        if density < 1:
            w *= builder.random.random(block, np.float32) < max(density, 2 / k)
        # Without VNNI, oneDNN halves these weights or saturates.
        if builder.gentle and case["dt"][:2] == ("s8", "s8"):
            w = w // 4 * 2 if reach > 4 else w * 2
        return w

    x = builder.drawn(source, source_type, lambda block: builder.integers(block, source_type, reach))
    w, strides = builder.drawn(weights, weights_type, make), case["strides"]
    src = builder.operand("src", x, case["stag"], usual, strides[0])
    wei = builder.operand("wei", w, case["wtag"], ROW_MAJOR, strides[1])
    return src, replace(wei, packed=wei.free)


def _bias(builder: Builder, shape: Shape) -> CaseArray | None:
    case = builder.case
    name = case["bia-dt"]
    if name == "undef" and case.get("dir") == "fwd_b":
        name = "f64" if case["dt"][0] == "f64" else "f32"
    return None if name == "undef" else CaseArray(place(builder.numbers(shape, DTYPES[name])))


def _finish(builder: Builder, op: str, operands: list, options: dict, shape: Shape, usual: Tag, flops: float) -> Call:
    case = builder.case
    options = options | builder.modes(*MODES)
    return builder.finish(op, operands, options, shape, DTYPES[case["dt"][2]], case["dtag"], usual, flops)


def _check_run_time_masks(case: Case, rank: int) -> None:
    source, weights = (mask & (1 << rank) - 1 for mask in case["runtime_dims_masks"])
    batch, rows, columns = (1 << rank - 2) - 1, 1 << rank - 2, 1 << rank - 1
    if source & batch != weights & batch or bool(source & columns) != bool(weights & rows):
        raise InvalidCase("the run-time masks disagree on a shared dimension")
    result = source & ~columns | weights & columns
    if any(mask and case[flag].free for mask, flag in ((source, "stag"), (weights, "wtag"), (result, "dtag"))):
        raise InvalidCase("run-time dimensions need a layout other than any")


def _group_sizes(case: Case) -> list[int]:
    """From DIMENSION:COUNT:SIZE+SIZE+...[:LARGEST]. The last field is a hint, for which the library has no use."""
    a, b, _ = case.problem.shapes
    dimension, count, listed, *_ = case["grouped"].split(":")
    sizes = [int(size) for size in listed.split("+")]
    if int(dimension):
        raise Unsupported("groups along a dimension other than the rows")
    if (len(a), len(b)) != (2, 3) or not int(count) == len(sizes) == b[0] or sum(sizes) != a[0]:
        raise InvalidCase("--grouped needs MxK:GxKxN, with G sizes that add up to M")
    return sizes


def _grouped_matmul(builder: Builder) -> Call:
    case, sizes = builder.case, _group_sizes(builder.case)
    a, b, result = case.problem.shapes
    if case["encoding"].strip(":") or case["bia_mask"] != 2:
        raise Unsupported("sparse operands, or a bias mask other than 2, with --grouped")
    operands = [*_factors(builder, a, b, a[1], ROW_MAJOR), _bias(builder, (b[0], b[2]))]
    options = {"offsets": place(np.cumsum(sizes, dtype=np.int32)), **builder.modes(*MODES)}
    dtype, flops = DTYPES[case["dt"][2]], 2 * math.prod(result) * a[1]
    call = builder.finish("grouped_matmul", operands, options, result, dtype, case["dtag"], ROW_MAJOR, flops)
    post_ops = list(call.post_ops)
    for index, spec in enumerate(case["attr-post-ops"]):
        if spec.name == "mul" and spec.tensors[0].policy == 0:  # one factor for each group
            factors = builder.numbers((b[0], 1), DTYPES[spec.tensors[0].dtype], 4)
            post_ops[index] = "mul", place(np.repeat(factors, sizes, 0))
    return replace(call, post_ops=post_ops)


def _thin_out(builder: Builder, operand: CaseArray, spec: str) -> tuple[CaseArray, float]:
    """Zeroes values as ENCODING[+SPARSITY] asks, and also gives the share that is left."""
    if not spec:
        return operand, 1
    encoding, _, written = spec.partition("+")
    if not re.fullmatch(r"(0*\.[0-9]+|0+\.?|1(\.0*)?)?", written):
        raise InvalidCase(f"the sparsity {written} is not between 0 and 1")
    if operand.values.ndim != 2 or operand.is_quantized:
        raise Unsupported("batched or quantized sparse operands")
    sparsity = float(written or USUAL_SPARSITY)
    np.copyto(operand.values, 0, "unsafe", builder.random.random(operand.values.shape, np.float32) < sparsity)
    return replace(operand, encoding=encoding, packed=False), 1 - sparsity


def matmul(builder: Builder) -> Call:
    case = builder.case
    if case["grouped"]:
        return _grouped_matmul(builder)
    a, b, result = case.problem.shapes
    if len(a) != len(b):
        raise InvalidCase("shapes of different ranks need --grouped")
    _check_run_time_masks(case, len(a))
    *encodings, of_result = (case["encoding"] or "::").split(":")
    if of_result or all(encodings):
        raise Unsupported("a sparse result, or two sparse operands")
    operands, shares = zip(*map(partial(_thin_out, builder), _factors(builder, a, b, a[-1], ROW_MAJOR), encodings))
    bias, flops = _bias(builder, masked(result, case["bia_mask"])), 2 * math.prod((*result, a[-1], *shares))
    return _finish(builder, "matmul", [*operands, bias], {}, result, ROW_MAJOR, flops)


def inner_product(builder: Builder) -> Call:
    source, (batch, channels, *_) = builder.image_shapes()
    k = math.prod(source[1:])
    operands = [*_factors(builder, source, (channels, *source[1:]), k, CHANNELS_LAST), _bias(builder, (channels,))]
    return _finish(builder, "inner_product", operands, {}, (batch, channels), ROW_MAJOR, 2 * batch * channels * k)


def _library_filters(builder: Builder, weights: CaseArray, grouped: bool, transposed: bool) -> CaseArray:
    """From oneDNN's ([G,] OC/G, IC/G, ...) to (OC, IC/G, ...), or to (IC, OC/G, ...) for deconvolution."""

    def convert(array: np.ndarray) -> np.ndarray:
        array = array if grouped else array[None]
        array = array.swapaxes(1, 2) if transposed else array
        return array.reshape(-1, *array.shape[2:])

    def convert_factors(factors: np.ndarray | None) -> np.ndarray | None:
        if factors is None or not factors.ndim:
            return factors
        groups = weights.values.shape[:grouped]
        return convert(np.broadcast_to(factors, groups + factors.shape[grouped:])).copy()

    scale, zero_point = convert_factors(weights.scale), convert_factors(weights.zero_point)
    values, layout = convert(weights.values), builder.case["wtag"]
    if layout.blocked and not grouped:
        values = builder.array(values, tag(layout.spelled(values.ndim, "ba" + ABSTRACT[2:])) if transposed else layout)
    return replace(weights, values=values, scale=scale, zero_point=zero_point)


def convolution(builder: Builder) -> Call:
    case = builder.case
    axes, grouped, transposed = case.problem.axes, bool(case.problem.sizes["g"]), case.driver == "deconv"
    if not axes:
        raise InvalidCase("no spatial dimension")
    source, result = builder.image_shapes()
    groups = case.problem.sizes["g"] or 1
    filters = (result[1] // groups, source[1] // groups, *(axis.kernel for axis in axes))
    k = math.prod(filters[1:])
    src, wei = _factors(builder, source, (groups, *filters) if grouped else filters, k, CHANNELS_LAST)
    options = window_options(axes, "stride", "padding", "dilation")
    options["groups"] = groups
    options["algorithm"] = {"wino": "winograd"}.get(case["alg"], case["alg"])
    positions = math.prod((source if transposed else result)[2:])
    operands = [src, _library_filters(builder, wei, grouped, transposed), _bias(builder, result[1:2])]
    flops = 2 * result[0] * result[1] * positions * k
    return _finish(builder, case.driver, operands, options, result, CHANNELS_LAST, flops)
