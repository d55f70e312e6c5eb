"""Kernels that reduce, and may go on to use the result: sums, softmax and the norms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod

from dnnjit.backends.cpu.epilogues import REDUCERS, BoundEpilogue, Combine, Ref, tree
from dnnjit.backends.cpu.nest.passes import Pass, passes, varying
from dnnjit.backends.cpu.runs import Run, is_, share
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.expr.functions import expand
from dnnjit.expr.node import Expr, walk
from dnnjit.ir.epilogue import INTEGER_REDUCTIONS, REDUCTIONS, Epilogue
from dnnjit.jit.kernel import Kernel, Var
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import I64, Int, Type, Value
from dnnjit.machine.model import LINE
from dnnjit.machine.target import Target

HELD_VECTORS = 2  # vectors of scratch for a value that is held between passes, whose lanes may be 64 bits wide
CHAIN_VECTORS = 512  # a longer run is summed in blocks, since rounding errors grow with the length of a chain
CHAIN_LINES = 32  # for the same reason, the rows of the inner axes are summed in groups of this many

Known = Mapping[Expr, Sequence[Value]]
Slots = Callable[[Expr], Value]  # where each node's vector is kept
Places = Callable[[Int], Slots]  # for each vector of a row


@dataclass(frozen=True, kw_only=True)
class Reduction(Spec):
    """The epilogue's axes are `outer`, then `inner`, then the lanes'. Every inner axis is reduced."""

    compute_type: DType
    epilogue: BoundEpilogue
    outer: tuple[Int, ...]
    inner: tuple[Int, ...]
    columns: Run  # the lanes' axis, in vectors
    unroll: int
    units: Int
    tasks: Int

    def _analyse(self, epilogue: BoundEpilogue, reduced: slice) -> tuple[list[Pass], list[int], list[int]]:
        moves = [not all(is_(stride, 0) for stride in ref.strides[reduced]) for ref in epilogue.refs]
        return _analysed(epilogue.values, moves)


def _analysed(values: Sequence[Expr], moves: Sequence[bool]) -> tuple[list[Pass], list[int], list[int]]:
    """The passes, the outputs that the last one stores, and those that have one value for all reduced indices."""
    full, summaries = ([i for i in range(len(values)) if moves[i] == m] for m in (True, False))
    varies = varying(values, lambda leaf: moves[leaf.payload])
    return passes([values[i] for i in full], values, varies), full, summaries


def _held_nodes(steps: Sequence[Pass]) -> list[Expr]:
    return list(dict.fromkeys(node for step in steps for node in (*step.invariants, *step.reductions)))


@lru_cache(maxsize=1024)
def _held_count(values: tuple[Expr, ...], moves: tuple[bool, ...], bits: int, fused: bool) -> int:
    return len(_held_nodes(_analysed(expand(values, bits, fused), moves)[0]))


def held_bytes(epilogue: Epilogue, compute_type: DType, target: Target, reduced: range) -> int:
    """The scratch for one item of `_Held`. It is counted in primitives, since one function may have many invariants."""
    moves = tuple(any(view.strides[axis] for axis in reduced) for view in epilogue.views)
    return _held_count(epilogue.values, moves, compute_type.bits, target.fused) * HELD_VECTORS * target.vector_bytes


def _visit(
    v: Vectors,
    here: BoundEpilogue,
    step: Pass,
    stores: list[int],
    count: int,
    invariants: Known,
    slots: Sequence[Slots],
) -> list[list[Value]]:
    """One tile of a pass, with a row for each of `slots`. Stores its outputs, and returns its reductions' terms."""
    known = {node: [value] * len(slots) for node, (value,) in invariants.items()}
    known |= {node: [v.load(slot(node)) for slot in slots] for node in step.recalls}
    roots = [*(node.args[0] for node in step.reductions), *step.saves, *(here.values[i] for i in stores)]
    results = iter(here.evaluate(v, roots, len(slots), count, known))
    terms = [next(results) for _ in step.reductions]
    for node in step.saves:
        for value, slot in zip(next(results), slots):
            replace(v, non_temporal=False).store(value, slot(node))
    for i in stores:
        here.refs[i].write(v, next(results), count)
    return terms


def _slots(v: Vectors, start: Value, nodes: Sequence[Expr], number: Int, vectors: int = 1) -> Slots:
    """In an array that holds `vectors` for each of `nodes` in each of its items, the places of item `number`."""
    return lambda node: start + (number * len(nodes) + nodes.index(node)) * vectors * v.target.vector_bytes


def _store(v: Vectors, here: BoundEpilogue, outputs: list[int], count: int, known: Known) -> None:
    for i, vectors in zip(outputs, here.evaluate(v, [here.values[i] for i in outputs], 1, count, known)):
        here.refs[i].write(v, vectors, count)


def _identity(v: Vectors, reduction: Expr) -> Value:
    identity = REDUCTIONS[reduction.payload]
    return v.k.constant(v.type.of(I64), identity) if reduction.payload in INTEGER_REDUCTIONS else v.constant(identity)


class _Held:
    """Values that are held in scratch between passes: each item has a vector for each invariant and each reduction."""

    def __init__(self, v: Vectors, scratch: Value, steps: Sequence[Pass], items: Int) -> None:
        self.v, self.scratch, self.types = v, scratch, dict[Expr, Type]()
        self.nodes = _held_nodes(steps)
        self.end = scratch + items * len(self.nodes) * HELD_VECTORS * v.target.vector_bytes

    def place(self, node: Expr, item: Int) -> Value:
        return _slots(self.v, self.scratch, self.nodes, item, HELD_VECTORS)(node)

    def recall(self, nodes: Sequence[Expr], item: Int) -> dict[Expr, list[Value]]:
        return {node: [self.v.k.load(self.types.get(node, self.v.type), self.place(node, item))] for node in nodes}

    def put(self, node: Expr, item: Int, value: Value) -> None:
        self.v.k.store(value, self.place(node, item))
        self.types[node] = value.type

    def prepare(self, here: BoundEpilogue, step: Pass, count: int, done: Sequence[Expr], item: Int) -> None:
        """Computes a pass's invariants from the reductions that are `done`."""
        for node, (value,) in zip(
            step.invariants, here.evaluate(self.v, step.invariants, 1, count, self.recall(done, item))
        ):
            self.put(node, item, value)


@dataclass(frozen=True, kw_only=True)
class AlongLanes(Reduction):
    """The lanes' axis is reduced too. A unit is one outer index, whose partial results stay in registers.

    What follows a reduction is a long chain of latencies, so a `band` of neighbouring units take each pass together.
    """

    is_long: bool  # whether a row has more than CHAIN_VECTORS
    by_row: frozenset[int]  # the operands that differ from one unit to the next
    band: Int
    non_temporal: bool  # whether the last pass uses non-temporal stores

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue = v.k, self.epilogue.prepared(v)
        steps, full, summaries = self._analyse(epilogue, slice(len(self.outer), None))
        held, saved = _Held(v, scratch, steps, self.band), [node for step in steps for node in step.saves]
        for band, rows in self._bands(k, epilogue, task):
            done: list[Expr] = []
            for step in steps if full else steps[:-1]:
                for i in k.loop(rows) if step.invariants else ():
                    held.prepare(band.at(i).folded(v), step, 1, done, i)
                for i in k.loop(rows):
                    savings = partial(_slots, v, held.end + i * self._kept_bytes(v, len(saved)), saved)
                    fetches, stores = len(steps) > 2 and step is steps[1], full if step is steps[-1] else []
                    row, invariants = band.at(i), held.recall(step.invariants, i)
                    for writer in v.non_temporal_if(
                        self.non_temporal and bool(stores), row.refs[min(full, default=0)].address
                    ):
                        totals = self._sweep(writer, row, step, stores, invariants, savings, fetches)
                        for node, total in zip(step.reductions, totals):
                            held.put(node, i, total)
                done += step.reductions
            for i in k.loop(rows) if summaries else ():
                _store(v, band.at(i).folded(v), summaries, 1, held.recall(done, i))
        v.fence(self.non_temporal)

    def _kept_bytes(self, v: Vectors, nodes: int) -> Int:
        return nodes * prod(self.inner) * self.columns.total * v.target.vector_bytes

    def _bands(self, k: Kernel, epilogue: BoundEpilogue, task: Value) -> Iterator[tuple[BoundEpilogue, Int]]:
        """A task's units in runs along the last outer axis, which becomes the epilogue's first."""
        first, last = share(task, self.tasks, self.units)
        unit = k.var(first)
        with k.forever() as leave:
            *index, top = k.digits(unit.value, self.outer)
            rows = k.min(self.band, k.min(last - unit.value, self.outer[-1] - top))
            yield epilogue.at(*index).moved(top, *[0] * len(self.inner), 0), rows
            unit.value += rows
            leave(unit.value >= last)

    def _sweep(
        self,
        v: Vectors,
        row: BoundEpilogue,
        step: Pass,
        stores: list[int],
        invariants: Known,
        savings: Places,
        fetches: bool,
    ) -> list[Value]:
        """One pass over a unit. Gives its reductions, each in every lane."""
        k, reducers = v.k, [(_identity(v, node), REDUCERS[node.payload][1]) for node in step.reductions]
        wholes = [k.var(identity) for identity, _ in reducers]
        for tiles, totals in self._blocks(v, row, wholes, reducers):
            chains = [[k.var(identity) for _ in range(self.unroll)] for identity, _ in reducers]
            for here, number, vectors, count in tiles:
                if fetches and vectors > 1:
                    self._prefetch(v, here, vectors)
                slots = [savings(number + i) for i in range(vectors)]
                terms = _visit(v, here, step, stores, count, invariants, slots)
                for (identity, combine), own, column in zip(reducers, chains, terms):
                    for chain, term in zip(own, column):
                        term = term if count == v.lanes else k.select(v.below(count), term, identity)
                        chain.value = combine(chain.value, term)
            for (_, combine), total, own in zip(reducers, totals, chains):
                block = tree(combine, [chain.value for chain in own])
                total.value = combine(total.value, block) if self.inner or self.is_long else block
        return [v.across(combine, total.value) for (_, combine), total in zip(reducers, wholes)]

    def _prefetch(self, v: Vectors, here: BoundEpilogue, vectors: int) -> None:
        """A middle pass finds its row in the cache, so it fetches this row's outputs and the next band's inputs."""
        for i, (ref, whole) in enumerate(zip(here.refs, self.epilogue.refs)):
            if (
                i in self.by_row
                and is_(ref.strides[-1], ref.dtype.size)
                and not (self.non_temporal and i < len(here.values))
            ):
                start = ref.address + (self.band * whole.strides[len(self.outer) - 1] if i >= len(here.values) else 0)
                for offset in range(0, vectors * v.lanes * ref.dtype.size, LINE):
                    v.k.prefetch(start + offset)

    def _blocks(
        self, v: Vectors, row: BoundEpilogue, wholes: Sequence[Var], reducers: Sequence[tuple[Value, Combine]]
    ) -> Iterator[tuple[Iterator[tuple[BoundEpilogue, Int, int, int]], Sequence[Var]]]:
        """Runs of the reduced axes that are summed on their own first, each with the totals that it is to join."""
        k, total, lines = v.k, self.columns.total, prod(self.inner)
        for first in k.loop(0, lines, CHAIN_LINES) if self.inner else [0]:
            group = [k.var(identity) for identity, _ in reducers] if self.inner else wholes
            for i in k.loop(first, k.min(first + CHAIN_LINES, lines)) if self.inner else [0]:
                line = row.at(*k.digits(i, self.inner)).folded(v)
                for start in k.loop(0, total, CHAIN_VECTORS) if self.is_long else [0]:
                    stop = start + CHAIN_VECTORS if self.is_long else total
                    yield self._tiles(v, line, i * total, start, stop), group
            for (_, combine), whole, part in zip(reducers, wholes, group) if self.inner else ():
                whole.value = combine(whole.value, part.value)

    def _tiles(
        self, v: Vectors, line: BoundEpilogue, first: Int, start: Int, stop: Int
    ) -> Iterator[tuple[BoundEpilogue, Int, int, int]]:
        """A few vectors at a time: their operands, the first one's number, how many, and their length."""
        k, steps, rest = v.k, self.columns.steps, self.columns.rest
        end = k.min(stop, steps) if self.is_long else steps
        grouped = end // self.unroll * self.unroll
        for low, high, step in ((start, grouped, self.unroll), (grouped, end, 1)):
            for j in k.loop(low, high, step):
                yield line.moved(j, 0), first + j, step, v.lanes
        if rest:
            with k.when(not self.is_long or stop > steps):
                yield line.moved(steps, 0), first + steps, 1, rest


@dataclass(frozen=True, kw_only=True)
class AcrossLanes(Reduction):
    """Each lane has a result of its own.

    A unit is a strip of `width` vectors. Its rows are read in memory order, `unroll` at a time, and the partial
    results wait in scratch. A width that is compiled in is the whole row, and keeps them in registers.
    """

    width: Int
    prefetch_distance: Int  # rows from one that is read to one that is prefetched; None for no prefetch
    is_gapless: bool  # whether each row of a strip follows the last in memory
    far: frozenset[int]  # the operands whose next unit the second pass prefetches, since its own is in the cache
    non_temporal: bool  # whether the last pass uses non-temporal stores

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, epilogue = v.k, self.epilogue.prepared(v)
        steps, full, summaries = self._analyse(epilogue, slice(len(self.outer), -1))
        held, saved = _Held(v, scratch, steps, self.width), [node for step in steps for node in step.saves]
        for unit in k.loop(*share(task, self.tasks, self.units)):
            *index, strip = k.digits(unit, [*self.outer, ceil_div(self.columns.total, self.width)])
            left, done = strip * self.width, list[Expr]()
            block = epilogue.at(*index).moved(left * v.lanes)
            for step in steps if full else steps[:-1]:
                for j, count in self._strip(v, left):
                    held.prepare(block.moved(j * v.lanes), step, count, done, j)
                    for node in step.reductions:
                        held.put(node, j, _identity(v, node))
                stores, address = full if step is steps[-1] else [], block.refs[min(full, default=0)].address
                for writer in v.non_temporal_if(self.non_temporal and bool(stores), address):
                    self._sweep(writer, block, left, step, stores, held, saved, steps.index(step))
                done += step.reductions
            for j, count in self._strip(v, left) if summaries else ():
                _store(v, block.moved(j * v.lanes), summaries, count, held.recall(done, j))
        v.fence(self.non_temporal)

    def _sweep(
        self,
        v: Vectors,
        block: BoundEpilogue,
        left: Int,
        step: Pass,
        stores: list[int],
        held: _Held,
        saved: Sequence[Expr],
        order: int,
    ) -> None:
        """One pass over a unit."""
        k, combines = v.k, [REDUCERS[node.payload][1] for node in step.reductions]

        def recalled(j: Int) -> tuple[Known, list[Var]]:
            return held.recall(step.invariants, j), [
                k.var(total) for (total,) in held.recall(step.reductions, j).values()
            ]

        def put_back(j: Int, totals: Sequence[Var]) -> None:
            for node, total in zip(step.reductions, totals):
                held.put(node, j, total.value)

        in_registers = [recalled(j) for j in range(self.width)] if isinstance(self.width, int) else []
        for here, number, rows in self._rows(v, block):
            for j, count in self._strip(v, left):
                slots = [_slots(v, held.end, saved, number * self.width + j * rows + i) for i in range(rows)]
                if order == 0 and self.prefetch_distance is not None and rows > 1:
                    later = here.moved(self.prefetch_distance, 0).refs
                    self._prefetch(v, later[len(here.values) :] if self.non_temporal else later, rows, j)
                if order == 1 and rows > 1:
                    self._prefetch(v, [self._in_next_unit(here, i) for i in sorted(self.far)], rows, j)
                invariants, totals = in_registers[j] if in_registers else recalled(j)
                terms = _visit(v, here.moved(j * v.lanes), step, stores, count, invariants, slots)
                for combine, total, column in zip(combines, totals, terms):
                    total.value = combine(total.value, tree(combine, column))
                if not in_registers:
                    put_back(j, totals)
        for j, (_, totals) in enumerate(in_registers):
            put_back(j, totals)

    def _in_next_unit(self, here: BoundEpilogue, number: int) -> Ref:
        ref = here.refs[number]
        return replace(ref, address=ref.address + self.epilogue.refs[number].strides[len(self.outer) - 1])

    def _prefetch(self, v: Vectors, later: Sequence[Ref], rows: int, j: Int) -> None:
        """Vector j's share of a later run of rows: in the order of memory, where that is one run."""
        for ref in later:
            if is_(ref.strides[-2], 0) or is_(ref.strides[-1], 0):
                continue
            length = rows * v.lanes * ref.dtype.size
            in_order = (ref.address + j * length + offset for offset in range(0, length, LINE))
            for address in in_order if self.is_gapless else (ref.moved(i, j * v.lanes).address for i in range(rows)):
                v.k.prefetch(address, 2)

    def _strip(self, v: Vectors, left: Int) -> Iterator[tuple[Int, int]]:
        if isinstance(self.width, int):
            yield from enumerate([v.lanes] * self.columns.steps + [self.columns.rest] * bool(self.columns.rest))
            return
        for j, count in self.columns.each(v.k, v.lanes, left, left + self.width):
            yield j - left, count

    def _rows(self, v: Vectors, block: BoundEpilogue) -> Iterator[tuple[BoundEpilogue, Int, int]]:
        """Runs of the reduced axes' rows: the operands, the first one's number, and how many."""
        k, (*above, extent) = v.k, self.inner
        for i in k.loop(prod(above)):
            plane, grouped = block.at(*k.digits(i, above)), extent // self.unroll * self.unroll
            for start, stop, step in [(0, grouped, self.unroll), (grouped, extent, 1)][: 1 + (self.unroll > 1)]:
                for row in k.loop(start, stop, step):
                    yield plane.moved(row, 0), i * extent + row, step


def keep_count(values: Sequence[Expr]) -> int:
    return sum(node.op == "keep" for node in walk(values))
