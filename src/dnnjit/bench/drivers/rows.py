"""The softmax, lnorm, bnorm and gnorm drivers, which normalise rows of values."""

import math
from dataclasses import replace

import numpy as np

from dnnjit.bench.call import Call, CaseArray, place
from dnnjit.bench.drivers.builder import Builder, Shape, check_axis
from dnnjit.bench.dtypes import DTYPES, F32
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.syntax.tags import CHANNELS_LAST, ROW_MAJOR

DRIFT = 2.0**-27  # for each term, of a statistic that a peer sums in one chain of f32
LNORM_EPS = 1 / 16  # large enough that leaving it out shows
ROW_OFFSETS = (-96, 0, 96)  # e^96 overflows f32 unless the row's maximum is taken off first


def _scale_result(call: Call) -> Call:
    """In these primitives oneDNN multiplies the result, not the input, by the source's scale."""
    src, *others = call.operands
    if src is None or src.scale is None:
        return call
    scaling = ("linear", src.scale.item(), 0.0) if not src.scale.ndim else ("mul", src.scale)
    return replace(call, operands=[replace(src, scale=None), *others], post_ops=[scaling, *call.post_ops])


def softmax(builder: Builder) -> Call:
    case = builder.case
    shape, dtype = builder.with_batch(case.problem.shapes[0]), DTYPES[case["sdt"]]
    axis = check_axis(case["axis"], shape)

    def make(block: Shape) -> np.ndarray:
        values = builder.numbers(block, dtype, 4).astype(np.float64)
        rows = (*block[:axis], 1, *block[axis + 1 :])
        return values if builder.gentle else values + builder.random.choice(ROW_OFFSETS, rows)

    src = builder.operand("src", builder.drawn(shape, dtype, make, [axis]), case["stag"])
    op = {"softmax": "softmax", "logsoftmax": "log_softmax"}[case["alg"]]
    options = {"axis": axis, **builder.modes("accumulation")}
    usual = case["stag"].or_else(ROW_MAJOR)
    return _scale_result(builder.finish(op, [src], options, shape, DTYPES[case["ddt"]], case["dtag"], usual))


def _balanced(builder: Builder, rows: Shape, length: int, dtype: np.dtype) -> np.ndarray:
    """Deviations in opposite pairs around a whole mean, so that the sums behind both statistics are exact."""
    pairs, odd = divmod(length, 2)

    def make(block: Shape) -> np.ndarray:
        own = block[:-1]
        half = builder.numbers((*own, pairs), dtype, 4).astype(np.float32)
        mean = builder.random.integers(4, 8, (*own, 1)) * (1 if dtype.kind == "u" else builder.random.choice((-1, 1)))
        return np.concatenate([half, np.zeros((*own, odd)), -np.roll(half, 1, -1)], -1) + mean

    return builder.drawn((*rows, length), dtype, make, [len(rows)])


def _scale_and_shift(builder: Builder, count: int) -> list[CaseArray | None]:
    flags, dtype = builder.case["flags"], DTYPES[builder.case.get("ss_dt", "f32")]
    return [CaseArray(place(builder.numbers((count,), dtype, 2))) if letter in flags else None for letter in "CH"]


def _statistics(builder: Builder, rows: Shape, eps: float) -> dict[str, object]:
    """The options that give the statistics, or that ask for them."""
    case = builder.case
    options: dict[str, object] = {"eps": float(np.float32(eps))}
    if "G" in case["flags"]:
        layout = case.get("stat_tag", ROW_MAJOR).or_else(ROW_MAJOR)
        options["variance"] = builder.array(abs(builder.numbers(rows, F32)), layout)
        if "M" not in case["flags"]:
            options["mean"] = builder.array(builder.numbers(rows, F32), layout)
    elif case["dir"] != "fwd_i":
        options["return_stats"] = True
    return options


def layer_norm(builder: Builder) -> Call:
    case = builder.case
    shape, (source_tag, result_tag) = case.problem.shapes[0], case["tag"]
    source_type, result_type = (DTYPES[name] for name in case["dt"])
    if len(shape) < 2:
        raise InvalidCase("fewer than 2 dimensions")
    src = builder.operand("src", _balanced(builder, shape[:-1], shape[-1], source_type), source_tag)
    scale, shift = _scale_and_shift(builder, shape[-1])
    op, operands, options = "layer_norm", [src, scale, shift], _statistics(builder, shape[:-1], LNORM_EPS)
    if "M" in case["flags"]:
        op, operands, options = "rms_norm", [src, scale], options | ({"shift": shift.values} if shift else {})
    usual = source_tag.or_else(ROW_MAJOR)
    return _scale_result(builder.finish(op, operands, options, shape, result_type, result_tag, usual))


def batch_norm(builder: Builder) -> Call:
    case, flags = builder.case, builder.case["flags"]
    (shape, _), dtype, tag = builder.image_shapes(), DTYPES[case["dt"]], case["tag"]
    batch, channels, *space = shape
    values = _balanced(builder, (channels,), batch * math.prod(space), dtype).reshape(channels, batch, *space)
    operands = [builder.operand("src", values.swapaxes(0, 1), tag, CHANNELS_LAST), *_scale_and_shift(builder, channels)]
    options = _statistics(builder, (channels,), case.problem.sizes["eps"])
    fused: list[tuple[object, ...]] = [("relu", 0.0)] if {"A", "R"} & set(flags) else []
    if "A" in flags:
        fused.insert(0, ("add", builder.array(builder.numbers(shape, dtype, 2), tag.or_else(CHANNELS_LAST))))
    call = builder.finish("batch_norm", operands, options, shape, dtype, tag, CHANNELS_LAST)
    return replace(call, post_ops=[*fused, *call.post_ops], peer_error=DRIFT * batch * math.prod(space))


def group_norm(builder: Builder) -> Call:
    case, sizes = builder.case, builder.case.problem.sizes
    (shape, _), (source_tag, result_tag), groups = builder.image_shapes(), case["tag"], sizes["g"]
    source_type, result_type = (DTYPES[name] for name in case["dt"])
    if not groups:
        raise InvalidCase("no groups")
    rows, usual = (shape[0], groups), source_tag.or_else(CHANNELS_LAST)
    values = _balanced(builder, rows, math.prod(shape[1:]) // groups, source_type).reshape(shape)
    operands = [builder.operand("src", values, source_tag, usual), *_scale_and_shift(builder, shape[1])]
    options = {"groups": groups} | _statistics(builder, rows, sizes["eps"])
    call = builder.finish("group_norm", operands, options, shape, result_type, result_tag, usual)
    return _scale_result(replace(call, peer_error=DRIFT * math.prod(shape[1:]) / groups))
