"""A recurrent network's operands, checked, and the tapes on which its steps leave their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from dnnjit.core.dtypes import F64, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import Shape, View, round_up
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.primitives import select, to_real
from dnnjit.ir.epilogue import Epilogue, Store, load, position, rewrite_stores
from dnnjit.ir.recurrence import Stage, Term
from dnnjit.ops.operands import Operand, Trace, float_precision
from dnnjit.ops.options import as_real
from dnnjit.ops.recurrent import cells
from dnnjit.ops.recurrent.cells import Part

OPERANDS = ("x", "w_layer", "w_iter", "bias", "h0", "c0", "w_peephole", "w_projection", "attention")
DIRECTIONS = {"forward": (False,), "reverse": (True,), "concat": (False, True), "sum": (False, True)}  # which run back
ROW_UNIT = 16  # elements. Long rows are an odd number of these apart, so that they fall in different sets of a cache
LONG_ROW = 128
# From this batch on, one step repays fetching the input's weights, so long as they come from a cache. Multiplying x
# step by step then spares the sums of all steps their trip through memory.
STEPWISE_BATCH, STEPWISE_WEIGHTS = 24, 2 << 20  # rows, and elements of both matrices
MOST_LAYERS = 256  # each is planned by itself


@dataclass(frozen=True)
class Network:
    operands: Mapping[str, Operand]  # those that were given
    parts: Sequence[Part]
    direction: str
    compute_type: DType
    steps: int
    batch: int
    layers: int
    gates: int
    hidden: int  # units of a gate, and of c
    width: int  # of h
    lengths: View | None

    @property
    def reverses(self) -> tuple[bool, ...]:
        return DIRECTIONS[self.direction]

    @property
    def sums(self) -> int:
        """Of `hidden` units each: the gates', and a linear-before-reset cell's one more."""
        return max(self.gates, self.parts[0].sums[-1] + 1)

    @property
    def is_stepwise(self) -> bool:
        """Whether the input's product is a term of the recurrence, and not one product over all steps before it."""
        x, *weights = (self.operands[name] for name in OPERANDS[:3])
        are_floats = not any(operand.is_integer or operand.quantized for operand in (x, *weights))
        fits = sum(prod(operand.shape[2:]) for operand in weights) <= STEPWISE_WEIGHTS
        return are_floats and fits and self.sums == self.gates and self.steps > 1 and self.batch >= STEPWISE_BATCH

    @property
    def has_memory(self) -> bool:
        return self.parts[0].memory is not None

    @property
    def start_width(self) -> int:
        """Of h0. With one step it may differ from h's."""
        return self.operands["w_iter"].shape[2]

    @property
    def y_shape(self) -> Shape:
        return self.steps, self.batch, self.width * (2 if self.direction == "concat" else 1)

    @property
    def h_shape(self) -> Shape:
        return self.layers, len(self.reverses), self.batch, self.width

    @property
    def c_shape(self) -> Shape:
        """Empty for a cell that has no c."""
        return *self.h_shape[:3], self.hidden * self.has_memory

    def rows(self, steps: int, units: int, take: Callable[[Shape], View] | None = None) -> View:
        """(steps, batch, units), in fresh memory or in what `take` gives."""
        shape = steps, self.batch, round_up(units, ROW_UNIT) | ROW_UNIT if units >= LONG_ROW else units
        return (take(shape) if take else View.dense(shape, self.compute_type)).slice(2, 0, units)


def network(
    t: Trace, given: Sequence[object], lengths: object, cell: str, direction: str, activation: object, alpha: object
) -> Network:
    """`given` has one item for each of `OPERANDS`."""
    gates = cells.GATES[one_of("cell", cell, cells.GATES)]
    directions = len(DIRECTIONS[one_of("direction", direction, DIRECTIONS)])
    found = {name: t.operand(name, a) for i, (name, a) in enumerate(zip(OPERANDS, given)) if i < 3 or a is not None}
    parts = _parts(cell, found, activation, alpha)
    if len(found["x"].shape) != 3:
        raise InvalidArguments(f"x has shape {found['x'].shape}; use (steps, batch, channels)")
    for name in ("w_layer", "w_iter"):
        if len(found[name].shape) != 5 or 0 in found[name].shape:
            raise InvalidArguments(f"{name} has shape {found[name].shape}; use (layers, directions, in, gates, out)")
    (steps, batch, channels), (layers, *_, hidden) = found["x"].shape, found["w_layer"].shape
    width = max(1, (*found["w_projection"].shape, 1)[:4][-1]) if "w_projection" in found else hidden
    parts = parts if lengths is None else cells.masked(parts)
    reads_h = any(cells.H in part.variables for part in parts)
    start = found["w_iter"].shape[2] if steps <= 1 and not reads_h else width
    stack, biases = (layers, directions), gates + cell.startswith("lbr")
    shapes = {
        "w_layer": ((*stack, channels, gates, hidden), "layers, directions, x's channels, gates, out"),
        "w_iter": ((*stack, start, gates, hidden), "layers, directions, h's channels, gates, out"),
        "bias": ((*stack, biases, hidden), "layers, directions, gates, out"),
        "h0": ((*stack, batch, start), "layers, directions, batch, h's channels"),
        "c0": ((*stack, batch, hidden), "layers, directions, batch, out"),
        "w_peephole": ((*stack, 3, hidden), "layers, directions, 3, out"),
        "w_projection": ((*stack, hidden, width), "layers, directions, out, h's channels"),
        "attention": ((steps, batch, 1), "steps, batch, 1"),
    }
    for name, (shape, axes) in shapes.items():
        if name in found and found[name].shape != shape:
            raise InvalidArguments(
                f"{name} has shape {found[name].shape}, but cell={cell!r} and direction={direction!r} "
                f"on x {found['x'].shape} need {shape}: ({axes})"
            )
    if layers > MOST_LAYERS:
        raise InvalidArguments(f"w_layer has {layers} layers; at most {MOST_LAYERS} are allowed in one call")
    if layers > 1 and channels != width:
        raise InvalidArguments(f"x has {channels} channels and h has {width}; with {layers} layers they must be equal")
    compute_type = float_precision(*(operand.dtype for operand in found.values()))
    if lengths is not None:
        lengths = t.integer_vector("lengths", lengths, batch, "a length")
    return Network(found, parts, direction, compute_type, steps, batch, layers, gates, hidden, width, lengths)


def _parts(cell: str, found: Mapping[str, Operand], activation: object, alpha: object) -> list[Part]:
    for name in ("c0", "w_peephole", "w_projection"):
        if name in found and cell != "lstm":
            raise InvalidArguments(f"{name} is given, but cell is {cell!r}; only 'lstm' takes it")
    if ("attention" in found) != (attends := cell.endswith("augru")):
        raise InvalidArguments(
            f"cell is {cell!r}, which " + ("needs attention=, (steps, batch, 1)" if attends else "takes no attention")
        )
    if activation is not None and cell != "vanilla":
        raise InvalidArguments(f"activation is given, but cell is {cell!r}; only 'vanilla' takes it")
    if alpha is not None and activation != "relu":
        raise InvalidArguments("alpha is relu's slope below 0; give activation='relu', or leave it out")
    if cell == "vanilla":
        activation = one_of("activation", "tanh" if activation is None else activation, cells.ACTIVATIONS)
        return cells.vanilla(activation, 0.0 if alpha is None else as_real("alpha", alpha))
    if cell == "lstm":
        return cells.lstm("w_peephole" in found, "w_projection" in found)
    return cells.gru(cell.startswith("lbr"), attends)


@dataclass(frozen=True)
class Track:
    """What one layer leaves in one direction. Every tape is (steps, batch, units), in the order of x's steps."""

    layer: int
    side: int
    is_reversed: bool
    sums: View  # (steps, batch, sum, unit)
    rows: tuple[View, ...]  # what each part multiplies, which starts with the last step's h; then the new h
    memory: tuple[View, ...]  # the last step's c and the new one, if there is any

    def of(self, stacked: View) -> View:
        return stacked.at(0, self.layer).at(0, self.side)

    def first(self, tape: View) -> View:
        return tape.at(0, tape.shape[0] - 1 if self.is_reversed else 0)

    def last(self, tape: View) -> View:
        return tape.at(0, 0 if self.is_reversed else tape.shape[0] - 1)

    def weights(self, part: Part, stacked: View) -> View:
        """A part's share of the weights, or of anything in their shape, as (gate, k, unit)."""
        own = self.of(stacked)
        return (own.insert(0) if own.rank == 2 else own.move(1, 0)).slice(0, part.gates.start, len(part.gates))


class Tapes:
    """Each layer's tracks. To be kept for the backward pass, they are cut from a workspace."""

    def __init__(self, net: Network, workspace: View | None) -> None:
        self.size, steps, sides, kept = 0, net.steps, len(net.reverses), workspace is not None

        def take(shape: Shape) -> View:
            start, self.size = self.size, self.size + round_up(prod(shape), ROW_UNIT)
            assert workspace is not None
            return workspace.restride(shape, View.dense(shape, net.compute_type).strides, start * net.compute_type.size)

        def rows(count: int, units: int) -> View:
            return net.rows(count, units, take if kept else None)

        self.tracks: list[list[Track]] = []
        for layer in range(net.layers):
            # One tape holds both directions' h, with the one's start before it and the other's after.
            self.joined = rows(steps + 2, sides * net.width)
            self.tracks.append([])
            for side, is_reversed in enumerate(net.reverses):
                h, before = self.joined.slice(2, side * net.width, net.width), 2 * is_reversed
                previous = h.slice(0, before, steps) if net.start_width == net.width else rows(steps, net.start_width)
                between = [rows(steps, net.hidden) if kept else _every_step(net, net.hidden) for _ in net.parts[1:]]
                memory: tuple[View, ...] = ()
                if net.has_memory and kept:
                    c = rows(steps + 1, net.hidden)
                    memory = c.slice(0, is_reversed, steps), c.slice(0, not is_reversed, steps)
                elif net.has_memory:
                    memory = (_every_step(net, net.hidden),) * 2
                units = net.sums * net.hidden
                sums = rows(steps, units) if kept or not net.is_stepwise else _every_step(net, units)
                sums = sums.split(2, net.sums, net.hidden)
                track = Track(layer, side, is_reversed, sums, (previous, *between, h.slice(0, 1, steps)), memory)
                self.tracks[-1].append(track)
        self.joined = self.joined.slice(0, 1, steps)


def workspace_shape(net: Network) -> Shape:
    """It follows x's steps and batch, so that a plan can leave those open. A long sequence never touches its end."""
    return net.steps, net.batch, Tapes(replace(net, steps=1, batch=1), View.dense((), net.compute_type)).size


def _every_step(net: Network, units: int) -> View:
    """One step's rows, which the next writes over."""
    return net.rows(1, units).broadcast((net.steps, net.batch, units))


def live_steps(t: Trace, net: Network) -> Expr | None:
    """With lengths: 1 at the steps that a row's sequence has, else 0."""
    if net.lengths is None:
        return None
    shape = net.steps, net.batch
    live = View.dense(shape, net.compute_type)
    t.map(shape, [(live, to_real(to_real(position(shape, (1, 0))) < load(net.lengths)))], F64)
    return load(live.insert(2))


def where_live(live: Expr | None, value: Expr) -> Expr:
    return value if live is None else select(live > 0, value, lift(0.0))


def step_inputs(t: Trace, net: Network, live: Expr | None) -> Callable[[Track], dict[Expr, Expr]]:
    """For a track, where each of the cell's variables is read once its step is done."""
    shared = {} if live is None else {cells.LIVE: live}
    if "attention" in net.operands:
        shared[cells.ATTENTION] = where_live(live, net.operands["attention"].value)
    peepholes = t.viewed(net.operands["w_peephole"], net.compute_type) if "w_peephole" in net.operands else None

    def inputs(track: Track) -> dict[Expr, Expr]:
        found = {**shared, cells.H: load(track.rows[0])}
        found |= {cells.SUMS[i]: load(track.sums.at(2, i)) for i in range(net.sums)}
        found |= {cells.C: load(track.memory[0])} if track.memory else {}
        if peepholes:
            found |= {name: load(track.of(peepholes).at(0, i)) for i, name in enumerate(cells.PEEPHOLES)}
        return found

    return inputs


def stage(terms: Sequence[Term], stores: Sequence[Store], inputs: Mapping[Expr, Expr], is_reversed: bool) -> Stage:
    """With `inputs` in place of the cell's variables, and the steps in the order in which they run."""
    epilogue = Epilogue.of((*terms[0].a.shape[:2], terms[0].b.shape[2]), rewrite_stores(stores, inputs.get))

    def ordered(view: View) -> View:
        return view.slice(0, view.shape[0] - 1, view.shape[0], -1) if is_reversed else view

    return Stage(tuple(Term(ordered(a), b) for a, b in terms), epilogue.map(ordered))
