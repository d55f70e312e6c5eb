"""GEMM on a matrix unit (AMX): blocks of 2 x 2 accumulator tiles, from the same packed B as the vector kernel."""

from dataclasses import dataclass
from itertools import product
from math import prod

from dnnjit.backends.cpu.contraction.blocking import REFETCH_CYCLES, choose_parts
from dnnjit.backends.cpu.contraction.panels import Panels, in_panels, panel_lines, panel_width
from dnnjit.backends.cpu.contraction.tile import Lines, finish
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.matrix_unit import REGISTER_BYTES, ROW, ROW_BYTES, SIDE, MatrixUnit
from dnnjit.backends.cpu.runs import Run, share
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import Contraction
from dnnjit.jit.specs import Spec, constant, runtime, specialized
from dnnjit.jit.values import Int, Value

BLOCK = 2 * SIDE  # rows and columns of a block of accumulators
A, B = 4, 6  # the first tile register of each operand. The accumulators have those below


def matrix_dot(schedule: Schedule, form: Contraction) -> Dot | None:
    """The matrix unit's instruction for a product that fills its registers and has a row-major result."""
    (m, n), out = form.epilogue.shape[-2:], form.epilogue.outputs[0]
    if form.ends or form.scales or min(m, n) < BLOCK or out.strides[-1] != out.dtype.size:
        return None
    rows = [dot for dot in schedule.target.matrices if (dot.a, dot.b) == (form.a.dtype, form.b.dtype)]
    return next((dot for dot in rows if form.a.shape[-1] >= SIDE * dot.group_size and schedule.trusts(dot)), None)


@dataclass(frozen=True, kw_only=True)
class MatrixGemm(Spec):
    compute_type: DType
    a: Ref  # (batch..., m, k), in VNNI groups
    b: Ref  # (batch..., panel, k, column)
    epilogue: BoundEpilogue
    batch: tuple[Int, ...]
    batches: Int
    rows: Int
    groups: Run
    steps: Int  # whole tile registers along K
    rest: int  # the VNNI groups that remain after them
    chunk: Int
    panel: int
    parts: tuple[Int, Int, Int]  # tasks along the batch, N and M
    instruction: Dot

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, (across, along, down) = v.k, self.epilogue.prepared(v), v.k.digits(task, self.parts)
        left, right = share(along, self.parts[1], self.groups.total)
        blocks, accumulators = share(down, self.parts[2], ceil_div(self.rows, BLOCK)), k.local(4 * REGISTER_BYTES)
        with MatrixUnit(k, self.instruction).configured() as unit:
            for number in k.loop(*share(across, self.parts[0], self.batches)) if self.batch else [0]:
                index = k.digits(number, self.batch)
                a, b, out = self.a.at(*index), self.b.at(*index), epilogue.at(*index)
                for first in k.loop(left, right, self.chunk):
                    for block in k.loop(*blocks):
                        # The last block moves up to stay inside A, and stores only the rows that are new.
                        top = k.min(block * BLOCK, self.rows - BLOCK)
                        for group, columns in self.groups.each(k, BLOCK, first, k.min(first + self.chunk, right)):
                            lines = panel_lines(v, b, self.panel, BLOCK, group, columns)
                            self._multiply(v, unit, a.moved(top, 0), lines, accumulators)
                            for i in k.loop(block * BLOCK - top, BLOCK):
                                row = [v.load(accumulators + (2 * i + j) * ROW_BYTES) for j in range(len(lines.starts))]
                                finish(v, out.moved(top + i, group * BLOCK), [row], columns)

    def _multiply(self, v: Vectors, unit: MatrixUnit, a: Ref, b: Lines, accumulators: Value) -> None:
        """Multiplies one block, and stores it row by row at `accumulators`."""
        k, pairs = v.k, list(product(range(2), range(len(b.starts))))

        def step(rows: Value, down: Int, columns: list[Value], along: Int) -> None:
            for i, j in pairs:
                if j == 0:
                    unit.load(A + i, rows + i * SIDE * down, down)
                if i == 0:
                    unit.load(B + j, columns[j], along)
                unit.multiply_add(2 * i + j, A + i, B + j)

        for i, j in pairs:
            unit.clear(2 * i + j)
        for p in k.loop(self.steps, hot=True):
            step(a.address + p * ROW_BYTES, a.strides[0], [start + p * SIDE * b.step for start in b.starts], b.step)
        if self.rest:  # both sides are padded with zeros, in `accumulators`
            for i in k.loop(BLOCK, hot=True):  # no safepoint may come while the tile registers hold accumulators
                row = v.load(a.moved(i, 0).address + self.steps * ROW_BYTES, count=self.rest)
                v.store(row, accumulators + i * ROW_BYTES)
            padded = [accumulators + (2 + j) * REGISTER_BYTES for j in range(len(b.starts))]
            for (start, to), p in product(zip(b.starts, padded), range(SIDE)):
                row = v.load(start + (self.steps * SIDE + p) * b.step) if p < self.rest else k.constant(ROW, 0)
                v.store(row, to + p * ROW_BYTES)
            step(accumulators, ROW_BYTES, padded, ROW_BYTES)
        for i, j in pairs:
            unit.store(2 * i + j, accumulators + 2 * i * REGISTER_BYTES + j * ROW_BYTES, 2 * ROW_BYTES)


def plan_matrices(schedule: Schedule, form: Contraction) -> None:
    """The operands are in VNNI groups, and A's are contiguous along K."""
    (*batch, m, n), k_size, target = form.epilogue.shape, form.a.shape[-1], schedule.target
    assert form.dot is not None
    panel, extents = panel_width(target, SIDE, n), (prod(batch), ceil_div(n, BLOCK), ceil_div(m, BLOCK))
    epilogue = 2 * BLOCK * (1 + epilogue_cycles(schedule.model, form.epilogue))
    cycles = prod(extents) * (4 * ceil_div(k_size, SIDE) * schedule.model.matrix_latency + epilogue)
    chunk = max(1, target.model.l2.size // 2 // (4 * k_size * BLOCK))  # groups of B that stay in L2 while A passes
    fetch = k_size * BLOCK * REFETCH_CYCLES
    parts = choose_parts(schedule, cycles, extents, 1, fetch, fetch + BLOCK * schedule.model.false_sharing_latency)
    spec = MatrixGemm(
        compute_type=form.compute_type,
        a=Ref.of(form.a, len(batch)),
        b=in_panels(schedule, form.b, Panels(panel)),
        epilogue=BoundEpilogue.of(form.epilogue, len(batch)),
        batch=tuple(map(runtime, batch)),
        batches=runtime(prod(batch)),
        rows=runtime(m),
        groups=Run.of(n, BLOCK, constant),
        steps=specialized(k_size // SIDE),
        rest=k_size % SIDE,
        chunk=runtime(chunk),
        panel=panel,
        parts=(runtime(parts[0]), runtime(parts[1]), runtime(parts[2])),
        instruction=form.dot,
    )
    schedule.launch(spec, prod(parts), cycles, name="gemm_amx")
