"""Intel's AMX: eight tile registers of 16 x 16 VNNI groups, and a product of two that adds to a third.

It is a `Dot` applied to a whole register: C[i, j] += dot(A[i, k], B[k, j]) over k. A `Dot` without an intrinsic is
emitted as that definition instead, on registers that are kept on the stack.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from dnnjit.backends.cpu.dots import multiply_add
from dnnjit.ir.dots import Dot
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.values import FLOAT, I8, VOID, Int, Value

SIDE, ROW_BYTES, REGISTERS = 16, 64, 8
REGISTER_BYTES = SIDE * ROW_BYTES
ROW = FLOAT.times(SIDE)
# Palette 1; from byte 16 each register's bytes a row, in 16 bits; from byte 48 its rows.
_CONFIGURATION = [1, *[0] * 15, *[ROW_BYTES, 0] * REGISTERS, *[0] * 16, *[SIDE] * REGISTERS, *[0] * 8]


class MatrixUnit:
    def __init__(self, k: Kernel, dot: Dot) -> None:
        self.k, self.dot = k, dot
        self._memory = None if dot.intrinsic else k.local(REGISTERS * REGISTER_BYTES)

    @contextmanager
    def configured(self) -> Iterator["MatrixUnit"]:
        """Loads the tile configuration, which another library may have changed before the kernel or at a safepoint."""
        self._configure()
        with self.k.after_safepoints(self._configure):
            yield self
        if self._memory is None:
            self.k.call("llvm.x86.tilerelease", VOID)

    def _configure(self) -> None:
        if self._memory is None:
            self.k.call("llvm.x86.ldtilecfg", VOID, self.k.table(I8, _CONFIGURATION))

    def _issue(self, name: str, registers: list[int], *rest: Int) -> None:
        self.k.call(name, VOID, *(self.k.constant(I8, number) for number in registers), *rest)

    def _row(self, register: int, i: Int) -> Value:
        assert self._memory is not None
        return self._memory + register * REGISTER_BYTES + i * ROW_BYTES

    def clear(self, register: int) -> None:
        if self._memory is None:
            return self._issue("llvm.x86.tilezero", [register])
        for i in self.k.loop(SIDE):
            self.k.store(self.k.constant(ROW, 0), self._row(register, i))

    def load(self, register: int, address: Value, stride: Int = ROW_BYTES) -> None:
        if self._memory is None:
            return self._issue("llvm.x86.tileloadd64", [register], address, stride)
        for i in self.k.loop(SIDE):
            self.k.store(self.k.load(ROW, address + i * stride), self._row(register, i))

    def store(self, register: int, address: Value, stride: Int = ROW_BYTES) -> None:
        if self._memory is None:
            return self._issue("llvm.x86.tilestored64", [register], address, stride)
        for i in self.k.loop(SIDE):
            self.k.store(self.k.load(ROW, self._row(register, i)), address + i * stride)

    def multiply_add(self, c: int, a: int, b: int) -> None:
        if self._memory is None:
            return self._issue(self.dot.intrinsic, [c, a, b])
        k = self.k
        for i in k.loop(SIDE):
            total = k.var(k.load(ROW, self._row(c, i)))
            for p in k.loop(SIDE):
                left, right = k.load(FLOAT, self._row(a, i) + 4 * p).splat(SIDE), k.load(ROW, self._row(b, p))
                total.value = multiply_add(self.dot, left, right, total.value)
            k.store(total.value, self._row(c, i))
