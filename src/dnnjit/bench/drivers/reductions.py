"""The reduction driver. Its data makes sums and products exact in any order."""

import math

import numpy as np

from dnnjit.bench.call import Call
from dnnjit.bench.drivers.builder import Builder, Shape
from dnnjit.bench.dtypes import DTYPES, is_integer, limits, store
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.syntax.tags import ROW_MAJOR

EXACT_TERMS = 2**16  # the square of a multiple of 1/4 up to 4 takes 8 of f32's 24 bits
LARGE_FACTORS = 4  # how many factors of a product, on average, are not 1 or -1


def _values(builder: Builder, shape: Shape, dtype: np.dtype, algorithm: str, count: int) -> np.ndarray:
    values, random = builder.numbers(shape, dtype, 4), builder.random
    if algorithm in ("max", "min"):  # a bell curve, so that the extremes of long rows still differ
        return store(np.clip(random.normal(128 * (dtype.kind == "u"), 25, shape), *limits(dtype)), dtype)
    if algorithm == "mul":
        factors = random.choice((2,) if is_integer(dtype) else (0.5, 2), shape)
        sizes = np.where(random.random(shape) * count < min(LARGE_FACTORS, count / 2), factors, 1.0)
        return store(np.copysign(sizes, values.astype(np.float32)), dtype)
    if count > EXACT_TERMS:
        values[random.random(shape, np.float32) * count > EXACT_TERMS] = 0
    return values


def reduction(builder: Builder) -> Call:
    case, algorithm, dtype = builder.case, builder.case["alg"], DTYPES[builder.case["sdt"]]
    source, result = case.problem.shapes
    axes = tuple(axis for axis, (before, after) in enumerate(zip(source, result)) if before != after)
    if len(source) != len(result) or not axes or any(result[axis] != 1 for axis in axes):
        raise InvalidCase("the result's shape must be the source's, with some dimensions reduced to 1")
    options: dict[str, object] = {"algorithm": algorithm, "axis": axes, "keepdims": True}
    if algorithm.startswith("norm"):
        if is_integer(dtype) or case["p"] < 1:
            raise InvalidCase("a norm needs floats and a p of at least 1")
        options |= {name: float(np.float32(case[name])) for name in ("p", "eps")}
    count = math.prod(source[axis] for axis in axes)
    values = builder.drawn(source, dtype, lambda block: _values(builder, block, dtype, algorithm, count))
    src, usual = builder.operand("src", values, case["stag"]), case["stag"].or_else(ROW_MAJOR)
    return builder.finish("reduce", [src], options, result, DTYPES[case["ddt"]], case["dtag"], usual)
