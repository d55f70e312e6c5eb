"""The batch-reduce product: each tile of sums stays in registers while the whole batch passes through it."""

from dataclasses import dataclass, replace

from dnnjit.core.dtypes import F32, DType
from dnnjit.core.view import ceil_div
from dnnjit.core.words import in_words, value_offset
from dnnjit.cpu.contraction.blocking import tile_shape
from dnnjit.cpu.contraction.tile import Lines, Tile, finish, lane_counts
from dnnjit.cpu.contraction.words import EXACT_IN_S32
from dnnjit.cpu.formula import Formula, Ref
from dnnjit.cpu.runs import RowTiles, Run
from dnnjit.cpu.schedule import Schedule
from dnnjit.cpu.vectors import Vectors
from dnnjit.forms.batches import BatchReduce
from dnnjit.forms.dots import PLAIN, Dot
from dnnjit.forms.integers import is_byte, magnitude
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, fixed, given, loose
from dnnjit.jit.values import DOUBLE, I64, Int, Value


@dataclass(frozen=True)
class Brgemm(Spec):
    real: DType
    a: Ref  # (m, k)
    b: Ref  # (k, n)
    offsets: Ref  # (batch, 2)
    limits: tuple[Int, Int]
    status: Ref
    formula: Formula  # (m, n)
    batch: Int
    rows: RowTiles
    width: int  # columns of a group
    groups: Run
    depth: int
    instruction: Dot | None  # with one, a and b are words of integers

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula, fault = v.k, self.formula.prepared(v), self._first_fault(v.k)
        k.store(fault, self.status.address)
        with k.when(fault.eq(0)):
            for group, columns in self.groups.each(k, self.width):
                for _, row, height in self.rows.each(k, 0, self.rows.count):
                    sums = self._sums(v, row, height, group * self.width, columns)
                    finish(v, formula.moved(row, group * self.width), sums, columns)

    def _pair(self, k: Kernel, number: Int) -> list[Value]:
        return [k.load(I64, self.offsets.moved(number, side).address) for side in (0, 1)]

    def _first_fault(self, k: Kernel) -> Value:
        fault = k.var(0)
        for later in k.loop(self.batch):
            number = self.batch - 1 - later
            for offset, limit, ref in zip(self._pair(k, number), self.limits, (self.a, self.b)):
                wrong = (
                    (offset < 0) | (offset > limit) | (offset & (0 if self.instruction else ref.dtype.size - 1)).ne(0)
                )
                fault.value = k.select(wrong, number + 1, fault.value)
        return fault.value

    def _sums(self, v: Vectors, row: Int, height: int, left: Int, columns: int) -> list[list[Value]]:
        exact, v = v, replace(v, real=F32) if self.instruction else v
        a, b, counts = self.a.moved(row, 0), self.b.moved(left), lane_counts(v, columns)
        tile = Tile(v, height, len(counts), self.instruction)
        for number in v.k.loop(self.batch):
            # The offset is added first, so that the lines are constant displacements from one register.
            first_row, first_column = (ref.address + by for ref, by in zip((a, b), self._pair(v.k, number)))
            rows = Lines([first_row + i * a.strides[0] for i in range(height)], a.strides[1], a.dtype)
            starts = [first_column + j * b.strides[1] for j in range(0, columns, v.lanes)]
            tile.multiply(rows, Lines(starts, b.strides[0], b.dtype, counts), self.depth)
        if self.instruction is None:
            return tile.values()
        halves = range(exact.lanes), range(exact.lanes, v.lanes)
        integers = [[total.bitcast(v.type.as_integer) for total in row] for row in tile.values()]
        return [[total.shuffle(half).cast("sitofp", DOUBLE) for total in row for half in halves] for row in integers]


def _dot(schedule: Schedule, form: BatchReduce) -> Dot | None:
    """For integers: the quickest row that takes both operands where they lie, as they are."""
    a, b, depth = form.a.dtype, form.b.dtype, form.a.shape[1]
    if not (is_byte(a) and is_byte(b)) or depth * form.offsets.shape[0] * magnitude(a) * magnitude(b) > EXACT_IN_S32:
        return None
    whole = (dot for dot in schedule.target.dots if not (dot.a.is_float or dot.limit or depth % dot.depth))
    unmoved = (dot for dot in whole if not (value_offset(a, dot.a) or value_offset(b, dot.b)))
    return next(filter(schedule.trusts, unmoved), PLAIN)


def plan_batch_reduce(schedule: Schedule, form: BatchReduce) -> None:
    """One task, on the caller's thread: whoever calls a micro-kernel does the blocking and the threading."""
    if dot := _dot(schedule, form):
        form = replace(form, a=in_words(form.a, 1, dot.a), b=in_words(form.b, 0, dot.b))
    (m, n), depth, batch = form.body.shape, form.a.shape[1], form.offsets.shape[0]
    lanes = schedule.lanes(F32 if dot else form.real)
    most, vectors = tile_shape(schedule.target, m, ceil_div(n, lanes), dot=dot)
    spec = Brgemm(
        form.real,
        Ref.exact(form.a),
        Ref.exact(form.b),
        Ref.exact(form.offsets),
        (given(form.limits[0]), given(form.limits[1])),
        Ref.exact(form.status),
        Formula.of(form.body),
        loose(batch),
        RowTiles.of(m, most),
        vectors * lanes,
        Run.of(n, vectors * lanes, fixed),
        depth,
        dot,
    )
    schedule.launch(spec, 1, batch * depth * m * ceil_div(n, lanes) / 2)
