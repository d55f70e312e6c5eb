"""The right answers to a call, in NumPy's float64. Nothing here uses the library's own code."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dnnjit.bench.call import PADDING, STOCHASTIC, Call, CaseArray, RecurrentCall, spread
from dnnjit.bench.dtypes import DTYPES, EPS, F64, epsilon, is_integer, limits
from dnnjit.bench.oracles import attention, dropout, pointwise, quantization, recurrent, reductions, rows, windows
from dnnjit.bench.oracles.bounds import Bounds

WINOGRAD_ERROR = 2e-5  # of the largest output
NARROW_MATH = {"bf16": "bf16", "any": "bf16", "f16": "f16", "tf32": "f16"}  # the type with as many digits


def _is_power_of_two(values: np.ndarray | None) -> bool:
    return values is None or bool((np.frexp(values.astype(np.float64))[0] == 0.5).all())


def _as_f64(value: CaseArray | np.ndarray | None) -> Any:
    return None if value is None else value.as_f64() if isinstance(value, CaseArray) else value.astype(np.float64)


def _grouped_matmul(x: np.ndarray, w: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.concatenate([group @ weights for group, weights in zip(np.split(x, offsets[:-1]), w, strict=True)])


def _product(call: Call) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    if call.op == "matmul":
        return np.matmul
    if call.op == "grouped_matmul":
        return partial(_grouped_matmul, offsets=call.options["offsets"])
    if call.op == "inner_product":
        return lambda x, w: np.tensordot(x, w, (range(1, x.ndim), range(1, w.ndim)))
    geometry = {name: call.options[name] for name in ("stride", "padding", "dilation", "groups")}
    return partial(windows.conv if call.op == "conv" else windows.deconv, **geometry)


def _contraction(call: Call, in_f64: bool) -> Bounds:
    """Exact, unless a scale, a narrow accumulator or Winograd's algorithm rounds."""
    x, w, bias = map(_as_f64, call.operands)
    product = _product(call)
    result = Bounds.exact(product(x, w))
    term_error = 0.0
    if not all(_is_power_of_two(operand.scale) for operand in call.given):
        term_error = max(4 * EPS, epsilon(DTYPES[NARROW_MATH.get(call.options.get("fpmath", ""), "f32")]))
    if call.options.get("accumulation") in ("f16", "relaxed", "any"):
        narrow = [DTYPES["f16"]] if call.options["accumulation"] == "f16" else [x.values.dtype for x in call.given[:2]]
        term_error = max([term_error, *(epsilon(dtype) for dtype in narrow if not is_integer(dtype))])
    if term_error:
        result = result.widened(absolute=term_error * product(abs(x), abs(w)))
    on_integers = all(is_integer(operand.values.dtype) for operand in call.given[:2])
    if call.options.get("algorithm", "direct") != "direct" and not on_integers:
        result = result.widened(absolute=WINOGRAD_ERROR * abs(result.low).max(initial=0))
    if bias is None:
        return result.rounded(in_f64)
    if call.op == "grouped_matmul":
        bias = np.repeat(bias, np.diff(call.options["offsets"], prepend=0), 0)
    elif call.op != "matmul":
        bias = bias.reshape(-1, *[1] * (result.low.ndim - 2))
    return pointwise.with_constant(result.rounded(in_f64), bias, "add", in_f64)


def _normalization(call: Call) -> dict[str, Bounds]:
    options = call.options
    x, scale, shift = map(_as_f64, (*call.operands, options.get("shift"))[:3])
    mean = np.zeros(x.shape[:-1]) if call.op == "rms_norm" else _as_f64(options.get("mean"))
    statistics = options["eps"], mean, _as_f64(options.get("variance"))
    if call.op in ("layer_norm", "rms_norm"):
        return rows.normalize(x, scale, shift, *statistics)
    # Batch normalization is one group for each channel, whose statistics also span the batch.
    shape, groups = x.shape, options.get("groups", x.shape[1])
    x = x.reshape(shape[0], groups, shape[1] // groups, math.prod(shape[2:]))
    scale, shift = (None if values is None else values.reshape(groups, -1, 1) for values in (scale, shift))
    outputs = rows.normalize(x, scale, shift, *statistics, (2, 3) if call.op == "group_norm" else (0, 2, 3))
    return outputs | {"dst": outputs["dst"].reshaped(shape)}


def _shuffle(x: np.ndarray, groups: int, axis: int) -> np.ndarray:
    """Takes the first member of each group, then the second of each, and so on."""
    size = x.shape[axis] // groups
    return x.take([group * size + member for member in range(size) for group in range(groups)], axis)


def _primitive(call: Call, in_f64: bool) -> dict[str, Bounds]:
    """The outputs before dropout and post-ops."""
    op, options = call.op, call.options
    if op in ("matmul", "grouped_matmul", "inner_product", "conv", "deconv"):
        return {"dst": _contraction(call, in_f64)}
    if op.endswith("_norm"):
        return _normalization(call)
    if op == "attention":
        return attention.expect(call)
    if op == "zero_padding":
        return {"dst": Bounds.exact(call.dst.as_f64())}
    if op == "reduce":
        source = call.given[0]
        return {"dst": reductions.reduce(source.as_f64() if source.is_quantized else source.values, **options)}
    x, *others = (operand.as_f64() for operand in call.given)
    first, *rest = (Bounds.exact(values).rounded(in_f64) for values in (x, *others))
    match op:
        case "eltwise":
            name, *parameters = options.values()
            result = pointwise.eltwise(first, name, tuple(parameters), in_f64)
        case "binary":
            result = pointwise.binary(first, rest[0], options["algorithm"], in_f64)
        case "prelu":
            result = pointwise.binary(first, rest[0], "prelu", in_f64)
        case "reorder":
            result = first
        case "concat":
            result = Bounds.exact(np.concatenate([x, *others], options["axis"]))
        case "sum":
            result = reductions.weighted_sum([x, *others], options["scales"])
        case "shuffle":
            result = Bounds.exact(_shuffle(x, **options))
        case "select":
            result = pointwise.select(x, *rest)
        case "softmax" | "log_softmax":
            dtype = call.dst.values.dtype
            relaxed = options.get("accumulation", "f32") != "f32" and not is_integer(dtype)
            result = rows.softmax(x, options["axis"], op == "log_softmax", epsilon(dtype) if relaxed else 0)
        case "pool":
            result = windows.pool(x, limits(call.given[0].values.dtype)[0], **options)
        case "resample":
            result = windows.resample(x, **options)
        case _:
            result = windows.lrn(x, **options)
    return {"dst": result}


def _depthwise(x: Bounds, w: np.ndarray, bias: np.ndarray | None, stride: int, padding: int, in_f64: bool) -> Bounds:
    def convolve(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return windows.conv(values, weights, [stride] * 2, [(padding, padding)] * 2, [1, 1], len(w))

    w, middle = _as_f64(w), (x.low + x.high) / 2
    radius = (x.high - x.low) / 2 + 4 * EPS * abs(middle)
    result = Bounds.exact(convolve(middle, w)).widened(absolute=convolve(radius, abs(w)))
    return result if bias is None else pointwise.with_constant(result, bias[:, None, None], "add", in_f64)


def _post_op(x: Bounds, post_op: tuple[Any, ...], old: np.ndarray, in_f64: bool) -> Bounds:
    name, *arguments = post_op
    if name == "sum":
        scale, zero_point, dtype = arguments + [0, old.dtype][len(arguments) - 1 :]
        addend = Bounds.exact(scale * (_as_f64(old.view(dtype)) - zero_point))
        return pointwise.binary(x, addend.rounded(in_f64), "add", in_f64)
    if name == "depthwise":
        weights, bias, stride, padding = arguments
        return _depthwise(x, weights, bias, stride, padding, in_f64)
    if name == "select":
        return pointwise.select(arguments[1], x, Bounds.exact(_as_f64(arguments[0])))
    if name in pointwise.BINARY:
        return pointwise.with_constant(x, arguments[0], name, in_f64)
    return pointwise.eltwise(x, name, tuple(arguments), in_f64)


def _quantize(x: Bounds, dst: CaseArray, in_f64: bool) -> Bounds:
    if dst.scale is not None:
        x = pointwise.with_constant(x, spread(dst.scale, dst.values.shape), "div", in_f64)
        x = x if _is_power_of_two(dst.scale) else x.widened(2 * EPS)  # it may be applied as a reciprocal
    if dst.zero_point is not None:
        x = pointwise.with_constant(x, spread(dst.zero_point, dst.values.shape), "add", in_f64)
    return x


def _stored(x: Bounds, call: Call, in_f64: bool) -> dict[str, Bounds]:
    """The result on its way to the destination, and what is computed from it there."""
    outputs, dtype = {}, call.dst.values.dtype
    if call.dst.dynamic:
        x, outputs["scale"] = quantization.dynamic(x, call.dst)
    else:
        x = _quantize(x, call.dst, in_f64)
    if any(post_op[0] == STOCHASTIC for post_op in call.post_ops):
        x = quantization.stochastic(x, dtype)
    for kind in call.options.get("compensation", ()):
        outputs[kind] = quantization.compensation(x, dtype, kind, call.options["channels"])
    return outputs | {"dst": x}


def expect(call: Call) -> dict[str, Bounds]:
    """Bounds on each output of the call, before its rounding to the output's type."""
    if isinstance(call, RecurrentCall):
        return recurrent.expect(call)
    in_f64 = any(operand.values.dtype == F64 for operand in call.given)
    with np.errstate(all="ignore"):
        outputs = _primitive(call, in_f64)
        result = outputs["dst"].rounded(in_f64)
        if (drop := call.dropout) and call.op != "attention":
            kept = dropout.kept(result.low.shape, drop.probability, drop.seed, drop.offset, drop.first)
            scaled = _quantize(result, CaseArray(call.dst.values, np.array(1 - drop.probability)), in_f64)
            result = pointwise.select(kept, scaled, Bounds.exact(np.zeros(())))
            outputs["mask"] = Bounds.exact(kept.astype(np.float64))
        for post_op in call.post_ops:
            result = result if post_op[0] == STOCHASTIC else _post_op(result, post_op, call.dst.values, in_f64)
        outputs |= _stored(result, call, in_f64)
    outputs[PADDING] = Bounds.exact(np.zeros(1))
    return {name: outputs[name] for name in (*call.written(), *call.statistics, PADDING)}
