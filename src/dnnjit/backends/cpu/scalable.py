"""Vectors as LLVM's types for whole SVE and RISC-V registers. The conversions cost nothing."""

from collections.abc import Sequence

from dnnjit.jit.kernel import Kernel, Var
from dnnjit.jit.values import Type, Value

# The bits for each unit of vscale, by LLVM's constraint for SVE's and RISC-V's registers.
GRANULES = {"w": 128, "^vr": 64}


def widened(vector: Value, granule: int = 128) -> Value:
    """A fixed-width vector as a scalable one, whose register holds a multiple of `granule` bits."""
    element = vector.type.element
    type = Type(f"<vscale x {granule // (16 if element == 'bfloat' else vector.type.bits)} x {element}>")
    name = f"llvm.vector.insert.{vector.type.lanes}{element}"  # LLVM corrects the suffix
    return vector.k.call(name, type, Value(vector.k, type, "poison"), vector, 0)


def narrowed(register: Value, type: Type) -> Value:
    return register.k.call(f"llvm.vector.extract.{type.suffix}", type, register, 0)


def fma(a: Value, b: Value, c: Value) -> Value:
    """An FMA into `c`'s register. Left to choose, LLVM overwrites a factor, and copies the accumulators to and fro."""
    total, *factors = map(widened, (c, a, b))
    lanes = 128 // a.type.bits
    every = Value(a.k, Type(f"<vscale x {lanes} x i1>"), "splat (i1 true)")
    name = f"llvm.aarch64.sve.fmla.nx{a.type.times(lanes).suffix}"
    return narrowed(a.k.call(name, total.type, every, total, *factors), a.type)


def pin(k: Kernel, variables: Sequence[Var], constraint: str) -> None:
    """As `Kernel.pin`."""
    registers = [Var(widened(var.value, GRANULES[constraint])) for var in variables]
    k.pin(registers, constraint)
    for var, register in zip(variables, registers):
        var.value = narrowed(register.value, var.value.type)
