"""Kernels that measure the machine's peak FMA throughput and its bandwidths."""

from dataclasses import dataclass

from dnnjit.backends.cpu.epilogues import tree
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import VOID, Int, Value
from dnnjit.machine.target import Target


def _consume(v: Vectors, values: list[Value]) -> None:
    v.k.emit(VOID, f"store volatile {tree(Value.__add__, values)}, {v.k.local(v.target.vector_bytes)}")


@dataclass(frozen=True, kw_only=True)
class FmaProbe(Spec):
    compute_type: DType
    data: Int
    steps: Int

    def flops(self, target: Target) -> int:
        """The floating-point operations in one step."""
        return 2 * (target.registers - 4) * target.vector_bytes // self.compute_type.size

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        accumulators = [v.k.var(v.constant(1 + i)) for i in range(v.target.registers - 4)]
        factor = v.k.select(v.load(self.data).eq(1), v.constant(0.25), 0.5)  # unknown to the compiler
        for _ in v.k.loop(self.steps):
            for total in accumulators:
                total.value = v.fma(total.value, factor, factor)
        _consume(v, [total.value for total in accumulators])


@dataclass(frozen=True, kw_only=True)
class StreamProbe(Spec):
    """Each task reads its own `length` bytes, or copies their first half to their second."""

    compute_type: DType
    data: Int
    length: Int
    repeats: Int
    copy: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, size, start, half = v.k, v.target.vector_bytes, self.data + task * self.length, self.length // 2
        accumulators = [k.var(v.constant(0)) for _ in range(8)]
        for _ in k.loop(self.repeats):
            for offset in k.loop(0, half, 4 * size):
                for i in range(4):
                    first, second = start + offset + i * size, start + half + offset + i * size
                    if self.copy:
                        v.store(v.load(first), second)
                    else:
                        accumulators[i].value += v.load(first)
                        accumulators[4 + i].value += v.load(second)
        _consume(v, [total.value for total in accumulators])
