"""Sums over neighbouring channels of a blocked layout. A neighbour is a shuffle of two vectors of the same pixel."""

from dataclasses import dataclass

from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, epilogue_cycles
from dnnjit.backends.cpu.nest.strips import Strips
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.ir.windows import ChannelSums
from dnnjit.jit.specs import Spec, runtime
from dnnjit.jit.values import I64, Int, Value

STRIP_ROWS = 128  # each block is read for both of its neighbours too, so three strips stay in L1


@dataclass(frozen=True, kw_only=True)
class SumChannels(Spec):
    """The middle axis of the strips counts the blocks."""

    compute_type: DType
    x: Ref
    epilogue: BoundEpilogue
    strips: Strips
    block: int
    width: int  # channels of a vector
    channels: Int
    reach: int
    squares: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue, vectors = v.k, self.epilogue.prepared(v), ceil_div(self.block, self.width)
        beyond = ceil_div(self.reach, self.width)
        for (*index, block, top), rows in self.strips.each(k, task):
            out, image = epilogue.at(*index, block).moved(top, 0), self.x.at(*index).moved(top, 0)
            sources = {j: self._source(v, image, block, j) for j in range(-beyond, vectors + beyond)}
            for row in k.loop(rows, hot=True):
                terms = {j: self._term(v, x.moved(row, 0), count, mask) for j, (x, count, mask) in sources.items()}
                for j in range(vectors):
                    first, *others = (self._shifted(v, terms, j, by) for by in range(-self.reach, self.reach + 1))
                    out.moved(row, j * self.width).tile(v, 1, sources[j][1], [sum(others, first)])

    def _source(self, v: Vectors, image: Ref, block: Int, number: int) -> tuple[Ref, int, Value]:
        """A vector by its number from the start of a block: its place, its length, and a mask of the channels that
        exist.
        """
        k, vectors = v.k, ceil_div(self.block, self.width)
        away, j = divmod(number, vectors)
        lanes = k.constant(I64.times(v.lanes), range(v.lanes))
        channel = lanes + k.index((block * vectors + number) * self.width).splat(v.lanes)
        is_valid = (channel >= 0) & (channel < k.index(self.channels).splat(v.lanes))
        x = image.at(k.clamp(block + away, 0, self.strips.middle - 1)).moved(j * self.width)
        return x, min(self.width, self.block - j * self.width), is_valid.cast("sext", v.type.as_integer)

    def _term(self, v: Vectors, x: Ref, count: int, mask: Value) -> Value:
        value = (v.load(x.address, x.dtype, count, x.strides[-1]).bitcast(mask.type) & mask).bitcast(v.type)
        return value * value if self.squares else value

    def _shifted(self, v: Vectors, terms: dict[int, Value], number: int, by: int) -> Value:
        away, start = divmod(by, self.width)
        if not start:
            return terms[number + away]
        places = (divmod(start + lane % self.width, self.width) for lane in range(v.lanes))
        return terms[number + away].shuffle([side * v.lanes + lane for side, lane in places], terms[number + away + 1])


def plan_channel_sums(schedule: Schedule, form: ChannelSums) -> None:
    (*outer, blocks, _, block), lanes = form.epilogue.shape, schedule.lanes(form.compute_type)
    cycles = form.x.size / min(block, lanes) * (4 + 2 * form.reach + epilogue_cycles(schedule.model, form.epilogue))
    strips, tasks = Strips.of(schedule, form.epilogue.shape, STRIP_ROWS, cycles)
    spec = SumChannels(
        compute_type=form.compute_type,
        x=Ref.of(form.x, len(outer) + 1),
        epilogue=BoundEpilogue.of(form.epilogue, len(outer) + 1),
        strips=strips,
        block=block,
        width=min(block, lanes) if blocks > 1 else lanes,
        channels=runtime(form.channels),
        reach=form.reach,
        squares=form.squares,
    )
    schedule.launch(spec, tasks, cycles, name="channel_sums")
