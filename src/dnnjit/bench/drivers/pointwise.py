"""The eltwise, binary and prelu drivers."""

from functools import partial

import numpy as np

from dnnjit.bench.call import Call, CaseArray
from dnnjit.bench.drivers.builder import Builder, Shape, eltwise_arguments, lay_out
from dnnjit.bench.dtypes import DTYPES, is_integer, store
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.syntax.tags import ROW_MAJOR

INTEGER_ALGORITHMS = ("relu", "linear", "clip")
OVERFLOW_EDGES = (22.0, 44.0, 88.0)  # where e^4x, e^2x and e^x leave f32


def _eltwise_values(builder: Builder, shape: Shape, dtype: np.dtype, name: str, corners: list[float]) -> np.ndarray:
    """Whole, small, large and nearly overflowing values, the algorithm's corners, and for exp and log the limits."""
    if is_integer(dtype):
        return builder.numbers(shape, dtype, 100)
    whole = builder.integers(shape, DTYPES["s8"], 10)
    fraction = builder.random.uniform(-1, 1, shape)
    if builder.gentle:
        return store(4 * abs(fraction) + 0.25 if name in ("log", "sqrt", "pow") else 4 * fraction, dtype)
    limits = [np.inf, -np.inf, np.nan] if name in ("exp", "log") else []
    edges = np.copysign(builder.random.choice(OVERFLOW_EDGES, shape), whole) + fraction
    special = builder.random.choice([0.0, *corners, *limits], shape)
    kinds = [whole, whole / 2, 10 * whole, fraction / 16, fraction, 5 * fraction, edges, special]
    return store(np.choose(builder.random.integers(0, len(kinds), shape), kinds), dtype)


def eltwise(builder: Builder) -> Call:
    case = builder.case
    shape, dtype = builder.with_batch(case.problem.shapes[0]), DTYPES[case["dt"]]
    name, *parameters = eltwise_arguments(case["alg"], case["alpha"], case["beta"])
    if (name == "round" and case["dt"] != "f32") or (is_integer(dtype) and name not in INTEGER_ALGORITHMS):
        raise InvalidCase(f"{name} is not defined on {case['dt']}")
    make = partial(_eltwise_values, builder, dtype=dtype, name=name, corners=parameters)
    src = builder.operand("src", builder.drawn(shape, dtype, make), case["tag"])
    options = dict(zip(("algorithm", "alpha", "beta"), (name, *parameters)))
    return builder.finish("eltwise", [src], options, shape, dtype, case["tag"], ROW_MAJOR)


def binary(builder: Builder) -> Call:
    case, name = builder.case, builder.case["alg"]
    *shapes, result = case.problem.shapes
    types, tags = (case[flag] * 2 for flag in ("sdt", "stag"))  # one value serves both operands
    usual = tags[0].or_else(ROW_MAJOR)
    operands = []
    for role, shape, dtype, tag in zip(("src", "src1"), shapes, types, tags):
        values = builder.numbers(shape, DTYPES[dtype], 12, nonzero=name == "div" and role == "src1")
        operands.append(builder.operand(role, values, tag, usual))
    op, options = "binary", {"algorithm": name}
    if name == "select":
        condition = builder.integers(shapes[2] if len(shapes) > 2 else result, DTYPES["u8"], 1).astype(np.int8)
        op, options, operands = name, {}, [CaseArray(lay_out(condition, usual)), *operands]
    return builder.finish(op, operands, options, result, DTYPES[case["ddt"]], case["dtag"], usual)


def prelu(builder: Builder) -> Call:
    case, (shape, slopes) = builder.case, builder.case.problem.shapes
    slopes += (1,) * (len(shape) - len(slopes))
    if len(slopes) > len(shape) or any(count not in (1, size) for count, size in zip(slopes, shape)):
        raise InvalidCase("the weights do not broadcast to the source")
    (source_type, slope_type), (source_tag, slope_tag) = (DTYPES[name] for name in case["sdt"]), case["stag"]
    usual = source_tag.or_else(ROW_MAJOR)
    src = builder.operand("src", builder.numbers(shape, source_type, 32), source_tag)
    wei = builder.operand("wei", builder.numbers(slopes, slope_type, 4, nonzero=True), slope_tag, usual)
    return builder.finish("prelu", [src, wei], {}, shape, source_type, source_tag, usual)
