"""Checks, on the CPU itself, the dot-product instructions that no machine or emulator has run for this project."""

import ctypes
import warnings
from dataclasses import replace

import numpy as np

from dnnjit.backends.cpu.dots import multiply_add
from dnnjit.backends.cpu.matrix_unit import REGISTER_BYTES, MatrixUnit
from dnnjit.core.dtypes import DType
from dnnjit.ir.dots import Dot
from dnnjit.jit import disk, llvm
from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import FLOAT, PTR, VOID, Value
from dnnjit.machine.target import Target

TRIALS = 64  # vectors of operands
_agreed: dict[Dot, bool] = {}


def is_proven(target: Target, dot: Dot) -> bool:
    """Whether a dot instruction computes its definition on this CPU. An untried one is checked once in a process."""
    if dot.untried and dot.intrinsic and dot not in _agreed:
        _agreed[dot] = agrees(target, dot)
    return _agreed.get(dot, True)


def _operands(dtype: DType, nbytes: int, random: np.random.Generator) -> np.ndarray:
    """Any integers; or floats whose products and sums are exact, whatever their order."""
    if not dtype.is_float:
        return random.integers(0, 256, nbytes, np.uint8)
    return random.integers(-100, 100, nbytes // dtype.size).astype(dtype.numpy)


def _apply(k: Kernel, dot: Dot, size: int, left: Value, right: Value, accumulators: Value) -> None:
    if dot.style != "matrix":
        for at in k.loop(0, TRIALS * size, size):
            vectors = (k.load(FLOAT.times(size // 4), p + at) for p in (left, right, accumulators))
            k.store(multiply_add(dot, *vectors), accumulators + at)
        return
    with MatrixUnit(k, dot).configured() as unit:
        for at in k.loop(0, TRIALS * size, REGISTER_BYTES):
            for register, place in enumerate((accumulators, left, right)):
                unit.load(register, place + at)
            unit.multiply_add(0, 1, 2)
            unit.store(0, accumulators + at)


def comparison(target: Target, dot: Dot) -> Module:
    """`kernel(a, b, sums, other_sums)`: the instruction adds to the first, and its definition to the second."""
    size, module = target.vector_bytes, Module(target.attributes)
    k = module.function("kernel", VOID, PTR, PTR, PTR, PTR)
    left, right, *places = k.parameters
    for row, place in zip((dot, replace(dot, intrinsic="")), places):
        _apply(k, row, size, left, right, place)
    return module


def agrees(target: Target, dot: Dot) -> bool:
    size, random = target.vector_bytes, np.random.default_rng(0)
    library = llvm.Library(disk.object_code(str(comparison(target, dot)), target.machine).code, ["kernel"])
    first, second = (_operands(dtype, TRIALS * size, random) for dtype in (dot.a, dot.b))
    if dot.a.is_float and dot.a.mantissa > 7:  # f16's subnormals must count
        first[: size // 2] *= 2.0**-24
    accumulators = np.zeros((2, TRIALS * size // 4), np.float32)
    accumulators[:, accumulators.shape[1] // 2 :] = 3
    arrays = first, second, *accumulators
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(library["kernel"])(*(array.ctypes.data for array in arrays))
    if accumulators[0].tobytes() != accumulators[1].tobytes():
        warnings.warn(f"dnnjit: {dot.intrinsic} does not compute what was expected, and is not used", stacklevel=1)
        return False
    return True
