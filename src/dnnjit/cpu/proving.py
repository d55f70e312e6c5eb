"""Checks, on the CPU itself, the dot-product instructions that no machine or emulator has run for this project."""

import ctypes
import warnings
from dataclasses import replace

import numpy as np

from dnnjit.core.dtypes import DType
from dnnjit.cpu.dots import multiply_add
from dnnjit.forms.dots import Dot
from dnnjit.isa.target import Target
from dnnjit.jit import disk, llvm
from dnnjit.jit.kernel import Module
from dnnjit.jit.values import FLOAT, PTR, VOID

TRIALS = 64  # vectors of operands
_proven: dict[tuple[str, tuple[Dot, ...]], tuple[Dot, ...]] = {}


def proven(target: Target) -> Target:
    """Without each untried row whose results differ from its definition's. Each is tried once in a process."""
    if not any(dot.untried for dot in target.dots):
        return target
    if (key := (target.name, target.dots)) not in _proven:
        _proven[key] = tuple(dot for dot in target.dots if not dot.untried or _agrees(target, dot))
    return replace(target, dots=_proven[key])


def _operands(dtype: DType, nbytes: int, random: np.random.Generator) -> np.ndarray:
    """Any integers; or floats whose products and sums are exact, whatever their order."""
    if not dtype.is_float:
        return random.integers(0, 256, nbytes, np.uint8)
    return random.integers(-100, 100, nbytes // dtype.size).astype(dtype.numpy)


def _agrees(target: Target, dot: Dot) -> bool:
    size, module = target.vector_bytes, Module(target.attributes)
    k, vector = module.function("kernel", VOID, PTR, PTR, PTR, PTR), FLOAT.times(size // 4)
    left, right, *places = k.parameters
    for at in k.loop(0, TRIALS * size, size):
        a, b = k.load(vector, left + at), k.load(vector, right + at)
        for row, place in zip((dot, replace(dot, intrinsic="")), places):
            k.store(multiply_add(row, a, b, k.load(vector, place + at)), place + at)
    library, random = (
        llvm.Library(disk.object_code(str(module), target.machine).code, ["kernel"]),
        np.random.default_rng(0),
    )
    first, second = (_operands(dtype, TRIALS * size, random) for dtype in (dot.a, dot.b))
    if dot.a.is_float and dot.a.mantissa > 7:  # f16's subnormals must count
        first[: size // 2] *= 2.0**-24
    sums = np.zeros((2, TRIALS * size // 4), np.float32)
    sums[:, size:] = 3
    arrays = first, second, *sums
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(library["kernel"])(*(array.ctypes.data for array in arrays))
    if sums[0].tobytes() != sums[1].tobytes():
        warnings.warn(f"dnnjit: {dot.intrinsic} does not compute what was expected, and is not used", stacklevel=1)
        return False
    return True
