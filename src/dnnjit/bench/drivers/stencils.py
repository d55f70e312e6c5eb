"""The pool, resampling and lrn drivers."""

from collections.abc import Mapping
from dataclasses import replace

from dnnjit.bench.call import Call
from dnnjit.bench.drivers.builder import Builder, window_options
from dnnjit.bench.dtypes import DTYPES
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.syntax.problems import Axis
from dnnjit.bench.syntax.tags import CHANNELS_LAST

POOLING = {"avg_np": "avg_exclude_padding", "avg_p": "avg_include_padding"}
LRN = {"across": "across_channels", "within": "within_channel"}


def _unary(builder: Builder, op: str, options: Mapping[str, object], source_type: str, result_type: str) -> Call:
    if op != "lrn" and not builder.case.problem.axes:
        raise InvalidCase("no spatial dimension")
    (source, result), tag = builder.image_shapes(), builder.case["tag"]
    src = builder.operand("src", builder.numbers(source, DTYPES[source_type], 32), tag, CHANNELS_LAST)
    return builder.finish(op, [src], options, result, DTYPES[result_type], tag, CHANNELS_LAST)


def _has_empty_window(axis: Axis) -> bool:
    starts = (index * axis.stride - axis.padding[0] for index in range(axis.result))
    windows = (range(start, start + axis.reach, axis.dilation) for start in starts)
    return any(not any(0 <= tap < axis.source for tap in taps) for taps in windows)


def pool(builder: Builder) -> Call:
    case, axes = builder.case, builder.case.problem.axes
    algorithm = POOLING.get(case["alg"], case["alg"])
    options = {"algorithm": algorithm} | window_options(axes, "kernel", "stride", "padding", "dilation")
    call = _unary(builder, "pool", options, *case["dt"])
    if algorithm == "avg_exclude_padding" and any(map(_has_empty_window, axes)):
        raise InvalidCase("an average without padding over a window that holds only padding")
    return call


def resample(builder: Builder) -> Call:
    case = builder.case
    options = {"size": tuple(axis.result for axis in case.problem.axes), "algorithm": case["alg"]}
    call = _unary(builder, "resample", options, case["sdt"], case["ddt"])
    # oneDNN computes coordinates in f32, so its weights lose digits along a long axis.
    return replace(call, peer_error=2.0**-22 * max(options["size"]) * (case["alg"] == "linear"))


def lrn(builder: Builder) -> Call:
    case, sizes = builder.case, builder.case.problem.sizes
    if case["attr-post-ops"]:
        raise Unsupported("post-ops on lrn")
    options = {"size": sizes["ls"], "algorithm": LRN[case["alg"]]} | {key: sizes[key] for key in ("alpha", "beta", "k")}
    return _unary(builder, "lrn", options, case["dt"], case["dt"])
