"""The eltwise and binary drivers."""

import numpy as np

from dnnjit.bench.call import Call, Operand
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
    src = builder.operand("src", _eltwise_values(builder, shape, dtype, name, parameters), case["tag"])
    options = dict(zip(("algorithm", "alpha", "beta"), (name, *parameters)))
    return builder.finish("eltwise", [src], options, shape, dtype, case["tag"], ROW_MAJOR)


def binary(builder: Builder) -> Call:
    case, name = builder.case, builder.case["alg"]
    *shapes, result = case.problem.shapes
    types, tags = (case[flag] * 2 for flag in ("sdt", "stag"))  # one value serves both operands
    usual = ROW_MAJOR if tags[0].free else tags[0]
    operands = []
    for role, shape, dtype, tag in zip(("src", "src1"), shapes, types, tags):
        values = builder.numbers(shape, DTYPES[dtype], 12, nonzero=name == "div" and role == "src1")
        operands.append(builder.operand(role, values, tag, usual))
    op, options = "binary", {"algorithm": name}
    if name == "select":
        condition = builder.integers(shapes[2] if len(shapes) > 2 else result, DTYPES["u8"], 1).astype(np.int8)
        op, options, operands = name, {}, [Operand(lay_out(condition, usual)), *operands]
    return builder.finish(op, operands, options, result, DTYPES[case["ddt"]], case["dtag"], usual)
