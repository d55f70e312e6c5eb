"""Kernels that reduce, and may go on to use the result: sums, softmax and the norms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from dnnjit.core.dtypes import DType
from dnnjit.core.view import ceil_div
from dnnjit.cpu.formula import REDUCERS, Formula, tree
from dnnjit.cpu.nest.passes import Pass, passes, varying
from dnnjit.cpu.runs import Run, is_, share
from dnnjit.cpu.vectors import Vectors
from dnnjit.expr.node import Expr, walk
from dnnjit.isa.target import LINE
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Type, Value

HELD_VECTORS = 2  # the room for a value that waits between rows: its lanes may be 64 bits wide
CHAIN_VECTORS = 512  # a longer run is summed in blocks, since rounding errors grow with the length of a chain

Known = Mapping[Expr, Sequence[Value]]
Slots = Callable[[Expr], Value]  # where each node's vector is kept


@dataclass(frozen=True)
class Reduction(Spec):
    """The formula's axes are `outer`, then `inner`, then the lanes'. Every inner axis is reduced."""

    real: DType
    formula: Formula
    outer: tuple[Int, ...]
    inner: tuple[Int, ...]
    columns: Run  # the lanes' axis, in vectors
    unroll: int
    units: Int
    tasks: Int

    def _analyse(self, formula: Formula, reduced: slice) -> tuple[list[Pass], list[int], list[int]]:
        """The passes, the outputs that the last one stores, and those that have one value for all reduced indices."""
        moves = [not all(is_(stride, 0) for stride in ref.strides[reduced]) for ref in formula.refs]
        full, summaries = ([i for i in range(len(formula.values)) if moves[i] == m] for m in (True, False))
        varies = varying(formula.values, lambda leaf: moves[leaf.payload])
        return passes([formula.values[i] for i in full], formula.values, varies), full, summaries


def _visit(
    v: Vectors, here: Formula, step: Pass, stores: list[int], count: int, fixed: Known, slots: Sequence[Slots]
) -> list[list[Value]]:
    """A tile of a pass, with a row for each of `slots`: stores what it should, and gives its reductions' terms."""
    known = {node: [value] * len(slots) for node, (value,) in fixed.items()}
    known |= {node: [v.load(slot(node)) for slot in slots] for node in step.recalls}
    roots = [*(node.args[0] for node in step.reductions), *step.saves, *(here.values[i] for i in stores)]
    results = iter(here.evaluate(v, roots, len(slots), count, known))
    terms = [next(results) for _ in step.reductions]
    for node in step.saves:
        for value, slot in zip(next(results), slots):
            v.store(value, slot(node))
    for i in stores:
        here.refs[i].write(v, next(results), count)
    return terms


def _slots(v: Vectors, start: Value, nodes: Sequence[Expr], number: Int, vectors: int = 1) -> Slots:
    """In an array that holds `vectors` for each of `nodes` in each of its items, the places of item `number`."""
    return lambda node: start + (number * len(nodes) + nodes.index(node)) * vectors * v.target.vector_bytes


def _store(v: Vectors, here: Formula, outputs: list[int], count: int, known: Known) -> None:
    for i, vectors in zip(outputs, here.evaluate(v, [here.values[i] for i in outputs], 1, count, known)):
        here.refs[i].write(v, vectors, count)


@dataclass(frozen=True)
class AlongLanes(Reduction):
    """The lanes' axis is reduced too. A unit is one outer index, whose partial results stay in registers."""

    is_long: bool  # whether a row has more than CHAIN_VECTORS
    by_row: frozenset[int]  # the operands that differ from one unit to the next

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula = v.k, self.formula.prepared(v)
        steps, full, summaries = self._analyse(formula, slice(len(self.outer), None))
        saved = [node for step in steps for node in step.saves]
        for unit in k.loop(*share(task, self.tasks, self.units)):
            row = formula.at(*k.digits(unit, self.outer))
            origin, results = row.folded(v), dict[Expr, list[Value]]()
            for step in steps if full else steps[:-1]:
                fixed = dict(zip(step.fixed, origin.evaluate(v, step.fixed, 1, 1, results)))
                reducers = [REDUCERS[node.payload] for node in step.reductions]
                totals = [k.var(v.constant(identity)) for identity, _ in reducers]
                for tiles in self._blocks(v, row):
                    partial = [[k.var(v.constant(identity)) for _ in range(self.unroll)] for identity, _ in reducers]
                    for here, number, vectors, count in tiles:
                        if len(steps) > 2 and step is steps[1] and vectors > 1:
                            self._prefetch(v, here, vectors)
                        slots = [_slots(v, scratch, saved, number + i) for i in range(vectors)]
                        terms = _visit(v, here, step, full if step is steps[-1] else [], count, fixed, slots)
                        for (identity, combine), chains, column in zip(reducers, partial, terms):
                            for chain, term in zip(chains, column):
                                term = term if count == v.lanes else k.select(v.below(count), term, identity)
                                chain.value = combine(chain.value, term)
                    for (_, combine), total, chains in zip(reducers, totals, partial):
                        block = tree(combine, [chain.value for chain in chains])
                        total.value = combine(total.value, block) if self.inner or self.is_long else block
                for node, (_, combine), total in zip(step.reductions, reducers, totals):
                    results[node] = [v.across(combine, total.value)]
            _store(v, origin, summaries, 1, results)

    def _prefetch(self, v: Vectors, here: Formula, vectors: int) -> None:
        """A middle pass finds its row in the cache, so it fetches this row's outputs and the next one's inputs."""
        for i, (ref, whole) in enumerate(zip(here.refs, self.formula.refs)):
            if self.outer and i in self.by_row and is_(ref.strides[-1], ref.dtype.size):
                start = ref.address + (whole.strides[len(self.outer) - 1] if i >= len(here.values) else 0)
                for offset in range(0, vectors * v.lanes * ref.dtype.size, LINE):
                    v.k.prefetch(start + offset)

    def _blocks(self, v: Vectors, row: Formula) -> Iterator[Iterator[tuple[Formula, Int, int, int]]]:
        """Runs of the reduced axes that are summed on their own first."""
        k, total = v.k, self.columns.total
        for i in k.loop(prod(self.inner)):
            line = row.at(*k.digits(i, self.inner)).folded(v)
            for start in k.loop(0, total, CHAIN_VECTORS) if self.is_long else [0]:
                yield self._tiles(v, line, i * total, start, start + CHAIN_VECTORS if self.is_long else total)

    def _tiles(
        self, v: Vectors, line: Formula, first: Int, start: Int, stop: Int
    ) -> Iterator[tuple[Formula, Int, int, int]]:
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


@dataclass(frozen=True)
class AcrossLanes(Reduction):
    """Each lane has a result of its own.

    A unit is a strip of `width` vectors. Its rows are read in memory order, `unroll` at a time, and the partial
    results wait in scratch.
    """

    width: Int
    prefetch: bool

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        k, formula = v.k, self.formula.prepared(v)
        steps, full, summaries = self._analyse(formula, slice(len(self.outer), -1))
        held = list(dict.fromkeys(node for step in steps for node in (*step.fixed, *step.reductions)))
        saved = [node for step in steps for node in step.saves]
        savings, types = scratch + self.width * len(held) * HELD_VECTORS * v.target.vector_bytes, dict[Expr, Type]()

        def places(j: Int) -> Slots:
            return _slots(v, scratch, held, j, HELD_VECTORS)

        def recall(nodes: Sequence[Expr], j: Int) -> dict[Expr, list[Value]]:
            return {node: [k.load(types.get(node, v.type), places(j)(node))] for node in nodes}

        for unit in k.loop(*share(task, self.tasks, self.units)):
            *index, strip = k.digits(unit, [*self.outer, ceil_div(self.columns.total, self.width)])
            left, done = strip * self.width, list[Expr]()
            block = formula.at(*index).moved(left * v.lanes)
            for step in steps if full else steps[:-1]:
                for j, count in self._strip(v, left):
                    slot = places(j)
                    values = block.moved(j * v.lanes).evaluate(v, step.fixed, 1, count, recall(done, j))
                    for node, (value,) in zip(step.fixed, values):
                        k.store(value, slot(node))
                        types[node] = value.type
                    for node in step.reductions:
                        v.store(v.constant(REDUCERS[node.payload][0]), slot(node))
                for here, number, rows in self._rows(v, block):
                    for j, count in self._strip(v, left):
                        slots = [_slots(v, savings, saved, number * self.width + j * rows + i) for i in range(rows)]
                        if self.prefetch and step is steps[0] and rows > 1:
                            self._prefetch(v, here.moved(rows, j * v.lanes), rows)
                        stores, fixed = full if step is steps[-1] else [], recall(step.fixed, j)
                        terms = _visit(v, here.moved(j * v.lanes), step, stores, count, fixed, slots)
                        for node, column in zip(step.reductions, terms):
                            combine, place = REDUCERS[node.payload][1], places(j)(node)
                            v.store(combine(v.load(place), tree(combine, column)), place)
                done += step.reductions
            for j, count in self._strip(v, left) if summaries else ():
                _store(v, block.moved(j * v.lanes), summaries, count, recall(done, j))

    def _prefetch(self, v: Vectors, later: Formula, rows: int) -> None:
        """The next run of rows. A strip's rows are too short for the hardware's prefetcher to gain on them."""
        for ref in later.refs[len(later.values) :]:
            for row in range(rows) if not is_(ref.strides[-2], 0) else ():
                v.k.prefetch(ref.moved(row, 0).address, 2)

    def _strip(self, v: Vectors, left: Int) -> Iterator[tuple[Int, int]]:
        for j, count in self.columns.each(v.k, v.lanes, left, left + self.width):
            yield j - left, count

    def _rows(self, v: Vectors, block: Formula) -> Iterator[tuple[Formula, Int, int]]:
        """Runs of the reduced axes' rows: the operands, the first one's number, and how many."""
        k, (*above, extent) = v.k, self.inner
        for i in k.loop(prod(above)):
            plane, grouped = block.at(*k.digits(i, above)), extent // self.unroll * self.unroll
            for start, stop, step in ((0, grouped, self.unroll), (grouped, extent, 1)):
                for row in k.loop(start, stop, step):
                    yield plane.moved(row, 0), i * extent + row, step


def keep_count(values: Sequence[Expr]) -> int:
    return sum(node.op == "keep" for node in walk(values))
