"""BRGEMM, the batch-reduce product: a tile of accumulators stays in registers while the whole batch is added to it."""

from dataclasses import dataclass, replace

from dnnjit.backends.cpu import formats
from dnnjit.backends.cpu.contraction.blocking import tile_shape
from dnnjit.backends.cpu.contraction.tile import Lines, Tile, finish, lane_counts
from dnnjit.backends.cpu.contraction.vnni import choose_dot
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref
from dnnjit.backends.cpu.runs import RowTiles, Run
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import F32, DType
from dnnjit.core.view import ceil_div
from dnnjit.core.vnni import in_vnni_groups, value_offset, vnni_group
from dnnjit.ir.batches import BatchReduce
from dnnjit.ir.dots import Dot
from dnnjit.jit.kernel import Kernel
from dnnjit.jit.specs import Spec, constant, runtime, specialized
from dnnjit.jit.values import DOUBLE, I64, Int, Value


def _pair(k: Kernel, offsets: Ref, number: Int) -> list[Value]:
    return [k.load(I64, offsets.moved(number, side).address) for side in (0, 1)]


@dataclass(frozen=True, kw_only=True)
class CheckOffsets(Spec):
    """Refuses an offset that is no whole number of elements from 0 to its limit."""

    compute_type: DType
    offsets: Ref
    batch: Int
    limits: tuple[Int, ...]
    sizes: tuple[int, int]  # bytes of an element of a, and of b

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k = v.k
        for number in k.loop(self.batch):
            for offset, limit, size in zip(_pair(k, self.offsets, number), self.limits, self.sizes):
                with k.when((offset < 0) | (offset > limit) | (offset & size - 1).ne(0), rare=True):
                    k.store(1, scratch)


class _Pack32(Lines):
    """B in oneDNN's pack32 layout, where neighbours along K share 32 bits.

    K is a constant, so `copy` tells a step's place among them.
    """

    def vector(self, v: Vectors, address: Value, number: int, copy: int = 0) -> Value:
        if (shared := 4 // self.dtype.size) == 1:
            return super().vector(v, address, number)
        place, count = copy % shared, self.counts[number] * shared
        raw = v.k.load(formats.storage(self.dtype).times(count), address - place * self.step)
        return formats.decode(v.target, raw.shuffle(range(place, count, shared)).padded(v.lanes), self.dtype, v.type)


@dataclass(frozen=True, kw_only=True)
class Brgemm(Spec):
    compute_type: DType
    a: Ref  # (m, k)
    b: Ref  # (k, n)
    offsets: Ref  # (batch, 2)
    epilogue: BoundEpilogue  # (m, n)
    batch: Int
    rows: RowTiles
    width: int  # columns of a group
    groups: Run
    k_size: int
    instruction: Dot | None  # with a dot instruction, a and b are VNNI groups of integers
    pack32: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue = v.k, self.epilogue.prepared(v)
        for group, columns in self.groups.each(k, self.width):
            for _, row, height in self.rows.each(k, 0, self.rows.count):
                accumulators = self._accumulate(v, row, height, group * self.width, columns)
                finish(v, epilogue.moved(row, group * self.width), accumulators, columns)

    def _accumulate(self, v: Vectors, row: Int, height: int, left: Int, columns: int) -> list[list[Value]]:
        exact, v = v, replace(v, compute_type=F32) if self.instruction else v
        a, b, counts = self.a.moved(row, 0), self.b.moved(left), lane_counts(v, columns)
        tile = Tile(v, height, len(counts), self.instruction)
        for number in v.k.loop(self.batch):
            # The offset is added first, so that the lines are constant displacements from one register.
            first_row, first_column = (ref.address + by for ref, by in zip((a, b), _pair(v.k, self.offsets, number)))
            rows = Lines([first_row + i * a.strides[0] for i in range(height)], a.strides[1], a.dtype)
            starts = [first_column + j * b.strides[1] for j in range(0, columns, v.lanes)]
            tile.multiply(rows, (_Pack32 if self.pack32 else Lines)(starts, b.strides[0], b.dtype, counts), self.k_size)
        if self.instruction is None:
            return tile.values()
        halves = range(exact.lanes), range(exact.lanes, v.lanes)
        integers = [[total.bitcast(v.type.as_integer) for total in row] for row in tile.values()]
        return [[total.shuffle(half).cast("sitofp", DOUBLE) for total in row for half in halves] for row in integers]


def _dot(schedule: Schedule, form: BatchReduce) -> Dot | None:
    """A dot instruction for integers that needs no padding and no offset, since nothing supplies the compensation."""
    a, k_size = form.a.dtype, form.a.shape[1]

    def takes_as_they_are(dot: Dot) -> bool:
        return not (dot.a.is_float or dot.limit or k_size % dot.group_size or value_offset(a, dot.a))

    return choose_dot(schedule, form.a, form.b, k_size * form.offsets.shape[0], takes_as_they_are)


def plan_batch_reduce(schedule: Schedule, form: BatchReduce) -> None:
    """One task, on the caller's thread: whoever calls a micro-kernel does the blocking and the threading."""
    offsets, sizes = Ref.exact(form.offsets), (form.a.dtype.size, form.b.dtype.size)
    check = CheckOffsets(
        compute_type=F32,
        offsets=offsets,
        batch=runtime(form.offsets.shape[0]),
        limits=tuple(map(runtime, form.limits)),
        sizes=sizes,
    )
    schedule.check(check, form.message)
    if dot := _dot(schedule, form):
        b = in_vnni_groups(form.b, 0, dot.b)
        b = replace(b, dtype=vnni_group(form.b.dtype, dot.b)) if form.pack32 else b
        form = replace(form, a=in_vnni_groups(form.a, 1, dot.a), b=b)
    (m, n), k_size, batch = form.epilogue.shape, form.a.shape[1], form.offsets.shape[0]
    lanes = schedule.lanes(F32 if dot else form.compute_type)
    most, vectors = tile_shape(schedule.target, m, ceil_div(n, lanes), dot=dot)
    spec = Brgemm(
        compute_type=form.compute_type,
        a=Ref.exact(form.a),
        b=Ref.exact(form.b),
        offsets=offsets,
        epilogue=BoundEpilogue.of(form.epilogue),
        batch=specialized(batch),
        rows=RowTiles.of(m, most),
        width=vectors * lanes,
        groups=Run.of(n, vectors * lanes, constant),
        k_size=k_size,
        instruction=dot,
        pack32=form.pack32,
    )
    schedule.launch(spec, 1, batch * k_size * m * ceil_div(n, lanes) * schedule.model.fma_cycles)
