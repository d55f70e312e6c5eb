"""The reorder, concat, sum, shuffle and zeropad drivers, which mostly move data."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from dnnjit.bench.call import Call, CaseArray
from dnnjit.bench.drivers.builder import Builder, Shape, check_axis, lay_out
from dnnjit.bench.dtypes import DTYPES, F32, is_integer, limits, store
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.syntax.tags import ROW_MAJOR

T = TypeVar("T")
COMPENSATIONS = {"zp_comp": "zero_point", "s8s8_comp": "s8s8"}
MAGNITUDES = (1, 20, 300, 70_000)  # the last two are beyond the 8-bit integers, and beyond f16


def _hard_to_convert(builder: Builder, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Ties, values that use every digit of the type, and values that overflow narrower types."""

    def make(block: Shape) -> np.ndarray:
        ties = builder.numbers(block, dtype, 32)
        if builder.gentle:
            return ties
        spread = builder.random.uniform(-1, 1, block) * builder.random.choice(MAGNITUDES, block)
        return np.where(builder.random.random(block) < 0.25, ties, store(np.clip(spread, *limits(dtype)), dtype))

    return builder.drawn(shape, dtype, make)


def _for_each(values: Sequence[T], count: int, flag: str) -> Sequence[T]:
    if len(values) not in (1, count):
        raise InvalidCase(f"--{flag} has {len(values)} values for {count} inputs")
    return [*values] * (count // len(values))


def _compensation(flags: str, rank: int, dtype: str) -> dict[str, object]:
    """From KIND:MASK[+KIND:MASK], where a mask has a bit for each dimension that is not summed."""
    if not flags:
        return {}
    kinds, masks = zip(*(flag.split(":") for flag in flags.split("+")))
    if dtype != "s8" or len(set(masks)) > 1 or not 0 < int(masks[0]) < 1 << rank:
        raise InvalidCase("compensation needs an s8 result, and one mask of its dimensions")
    channels = tuple(axis for axis in range(rank) if int(masks[0]) >> axis & 1)
    return {"compensation": tuple(COMPENSATIONS[kind] for kind in dict.fromkeys(kinds)), "channels": channels}


def reorder(builder: Builder) -> Call:
    case = builder.case
    shape, source_type, result_type = case.problem.shapes[0], DTYPES[case["sdt"]], DTYPES[case["ddt"]]
    if any(case[flag].free and not strides for flag, strides in zip(("stag", "dtag"), case["strides"])):
        raise InvalidCase("a reorder needs layouts other than any")
    for role, dtype in (("src", source_type), ("dst", result_type)):
        if role in case["attr-zero-points"] and not is_integer(dtype):
            raise InvalidCase(f"zero points on a floating-point {role}")
    if case["cross-engine"] != "none" and case["engine"].startswith("cpu"):  # on a device, every call crosses both ways
        raise Unsupported("a reorder between engines, without a device's --engine")
    options = _compensation(case["oflag"], len(shape), case["ddt"])
    values = _hard_to_convert(builder, shape, source_type)
    src = builder.operand("src", values, case["stag"], strides=case["strides"][0])
    return builder.finish("reorder", [src], options, shape, result_type, case["dtag"], ROW_MAJOR)


def concat(builder: Builder) -> Call:
    case, shapes = builder.case, builder.case.problem.shapes
    axis, tags = check_axis(case["axis"], shapes[0]), _for_each(case["stag"], len(shapes), "stag")
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise InvalidCase(f"the shapes differ outside axis {axis}")
    operands = [
        builder.operand(f"msrc{index}", _hard_to_convert(builder, shape, DTYPES[case["sdt"]]), tag)
        for index, (shape, tag) in enumerate(zip(shapes, tags))
    ]
    result = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    usual = tags[0].or_else(ROW_MAJOR)
    return builder.finish("concat", operands, {"axis": axis}, result, DTYPES[case["ddt"]], case["dtag"], usual)


def weighted_sum(builder: Builder) -> Call:
    case, shape, types = builder.case, builder.case.problem.shapes[0], builder.case["sdt"]
    tags, scales = (_for_each(case[flag], len(types), flag) for flag in ("stag", "scales"))
    operands = [builder.operand("", builder.numbers(shape, DTYPES[name], 100), tag) for name, tag in zip(types, tags)]
    options, usual = {"scales": store(np.array(scales), F32).tolist()}, tags[0].or_else(ROW_MAJOR)
    return builder.finish("sum", operands, options, shape, DTYPES[case["ddt"]], case["dtag"], usual)


def shuffle(builder: Builder) -> Call:
    """benchdnn gives the size of a group, and the library takes their number."""
    case = builder.case
    shape, dtype, size = builder.with_batch(case.problem.shapes[0]), DTYPES[case["dt"]], case["group"]
    axis = check_axis(case["axis"], shape)
    if not 0 < size <= shape[axis] or shape[axis] % size:
        raise InvalidCase(f"groups of {size} do not divide {shape[axis]}")
    src = builder.operand("src", _hard_to_convert(builder, shape, dtype), case["tag"])
    options = {"groups": shape[axis] // size, "axis": axis}
    return builder.finish("shuffle", [src], options, shape, dtype, case["tag"], ROW_MAJOR)


def zero_padding(builder: Builder) -> Call:
    case, tag = builder.case, builder.case["tag"]
    if tag.free:
        raise InvalidCase("padding needs a layout other than any")
    values = lay_out(builder.numbers(case.problem.shapes[0], DTYPES[case["dt"]], nonzero=True), tag)
    return Call("zero_padding", [], CaseArray(values), blocked=[(values, tag)])
