"""The softmax and lnorm drivers, which normalise along one axis."""

from dataclasses import replace
from typing import Any

import numpy as np

from dnnjit.bench.call import Call, Operand, place
from dnnjit.bench.drivers.builder import Builder, lay_out
from dnnjit.bench.dtypes import DTYPES, F32, store
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.syntax.tags import ROW_MAJOR

LNORM_EPS = 1 / 16  # large enough that leaving it out shows
ROW_OFFSETS = (-96, 0, 96)  # e^96 overflows f32 unless the row's maximum is taken off first


def _scale_result(call: Call) -> Call:
    """In these two primitives oneDNN multiplies the result, not the input, by the source's scale."""
    src, *others = call.operands
    if src is None or src.scale is None:
        return call
    scaling = ("linear", src.scale.item(), 0.0) if not src.scale.ndim else ("mul", src.scale)
    return replace(call, operands=[replace(src, scale=None), *others], post_ops=[scaling, *call.post_ops])


def softmax(builder: Builder) -> Call:
    case = builder.case
    shape, dtype, axis = builder.with_batch(case.problem.shapes[0]), DTYPES[case["sdt"]], case["axis"]
    if axis >= len(shape):
        raise InvalidCase(f"axis {axis} of {len(shape)} dimensions")
    values = builder.numbers(shape, dtype, 4).astype(np.float64)
    if not builder.gentle:
        values += builder.random.choice(ROW_OFFSETS, (*shape[:axis], 1, *shape[axis + 1 :]))
    src = builder.operand("src", store(values, dtype), case["stag"])
    op = {"softmax": "softmax", "logsoftmax": "log_softmax"}[case["alg"]]
    options = {"axis": axis, **builder.modes("accumulation")}
    usual = ROW_MAJOR if case["stag"].free else case["stag"]
    return _scale_result(builder.finish(op, [src], options, shape, DTYPES[case["ddt"]], case["dtag"], usual))


def layer_norm(builder: Builder) -> Call:
    case, flags = builder.case, builder.case["flags"]
    shape, (source_tag, result_tag) = case.problem.shapes[0], case["tag"]
    source_type, result_type = (DTYPES[name] for name in case["dt"])
    if len(shape) < 2:
        raise InvalidCase("fewer than 2 dimensions")
    # Deviations come in opposite pairs around a whole mean, so that the sums behind both statistics are exact.
    rows, (pairs, odd) = shape[:-1], divmod(shape[-1], 2)
    half = builder.numbers((*rows, pairs), source_type, 4).astype(np.float32)
    mean = builder.random.integers(4, 8, (*rows, 1)) * (
        1 if source_type.kind == "u" else builder.random.choice((-1, 1))
    )
    values = np.concatenate([half, np.zeros((*rows, odd)), -np.roll(half, 1, -1)], -1) + mean
    src = builder.operand("src", store(values, source_type), source_tag)
    scale, shift = (
        place(builder.numbers(shape[-1:], DTYPES[case["ss_dt"]], 2)) if letter in flags else None for letter in "CH"
    )
    options: dict[str, Any] = {"eps": LNORM_EPS}
    if "G" in flags:
        layout = ROW_MAJOR if case["stat_tag"].free else case["stat_tag"]
        options["variance"] = lay_out(abs(builder.numbers(rows, F32)), layout)
        if "M" not in flags:
            options["mean"] = lay_out(builder.numbers(rows, F32), layout)
    elif case["dir"] != "fwd_i":
        options["return_stats"] = True
    operands = [src, *(None if array is None else Operand(array) for array in (scale, shift))]
    op = "layer_norm"
    if "M" in flags:
        op, operands, options = "rms_norm", operands[:2], options | ({} if shift is None else {"shift": shift})
    usual = ROW_MAJOR if source_tag.free else source_tag
    return _scale_result(builder.finish(op, operands, options, shape, result_type, result_tag, usual))
