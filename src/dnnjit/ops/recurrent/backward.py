"""A recurrent network's backward pass.

For each track, a recurrence runs the cell's parts in reverse and leaves the gradient of every sum on a tape. The
gradients of the weights and of the input are then single products over all the steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View
from dnnjit.expr.node import Expr, lift
from dnnjit.ir.epilogue import RESULT, Epilogue, Store, load
from dnnjit.ir.families import Contraction
from dnnjit.ir.recurrence import Recurrence, Term, gate_result
from dnnjit.ops import gradients
from dnnjit.ops.base import Backward, Fusing, Names
from dnnjit.ops.gradients import destinations
from dnnjit.ops.operands import Array, Trace
from dnnjit.ops.options import describe
from dnnjit.ops.output import Output
from dnnjit.ops.recurrent import cells
from dnnjit.ops.recurrent.cells import Part
from dnnjit.ops.recurrent.forward import RecurrentOp, Rnn
from dnnjit.ops.recurrent.network import (
    OPERANDS,
    Network,
    Tapes,
    Track,
    live_steps,
    stage,
    step_inputs,
    where_live,
    workspace_shape,
)

ZERO = lift(0.0)


class _Incoming(Backward):
    incoming = ("dy", "dh", "dc")

    dh: Array
    dc: Array
    workspace: Array


class RnnBackward(RecurrentOp, Fusing, _Incoming):
    """The gradients of sum(dy * y) + sum(dh * h) + sum(dc * c), for (y, h, c) = `dnnjit.rnn` of the same arguments.

    `workspace` is what `return_workspace=True` gave, and is left as it is. `dy`, `dh` and `dc` may be None for zeros.
    `wrt` names the operands, and is by default all that are given, in the order of the parameters.
    `add_to` maps some of those names to arrays: each has its gradient added in place, and is given in its stead.

    >>> import numpy as np, dnnjit as dj
    >>> x, w = np.float32([[[1]], [[2]]]), np.ones((1, 1, 1, 1, 1), np.float32)
    >>> y, _, _, saved = dj.rnn(x, w, w, cell="vanilla", activation="relu", return_workspace=True)
    >>> dx, _, _ = dj.backward.rnn(np.ones_like(y), None, None, saved, x, w, w, cell="vanilla", activation="relu")
    >>> dx.ravel()
    array([2., 1.], dtype=float32)
    """

    forward = Rnn
    written = "add_to"

    _: KW_ONLY
    wrt: Names = None
    add_to: Mapping[str, Array] | None = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        net = self.network(t)
        names, shape = gradients.wanted(self.wrt, list(net.operands)), workspace_shape(net)
        fits = isinstance(self.workspace, View) and (self.workspace.shape, self.workspace.dtype) == (
            shape,
            net.compute_type,
        )
        if not fits or not (self.workspace.is_dense and self.workspace.merge(0, 3)):
            raise InvalidArguments(
                f"workspace is {describe(self.workspace)}; use what return_workspace=True gave: "
                f"{shape} in {net.compute_type}, row-major"
            )
        if not net.has_memory and isinstance(self.dc, View) and self.dc.size:
            raise InvalidArguments("dc is given, but only an 'lstm' has a c; use None")
        shapes = {"dy": net.y_shape, "dh": net.h_shape, "dc": net.c_shape}
        seeds = {
            name: t.viewed(gradients.incoming(t, given, shape, name), net.compute_type)
            for (name, shape), given in zip(shapes.items(), (self.dy, self.dh, self.dc))
            if given is not None
        }
        results = {name: gradients.place(out, net.operands[name]) for name, out in destinations(output, names).items()}
        # Each track writes its own part of a gradient, so what `out=` asks for is done to the whole afterwards.
        first, places = results[names[0]], dict(results)
        if is_indirect := output.out is not None or bool(output.post_ops):
            places[names[0]] = View.dense(first.shape, net.compute_type, first.order)
        if net.steps and net.batch:
            _Pass(t, net, places, seeds).run(Tapes(net, self.workspace))
        else:
            for name, view in places.items():
                seed = seeds.get({"h0": "dh", "c0": "dc"}.get(name, ""))
                t.map(view.shape, [(view, load(seed) if seed and seed.shape == view.shape else ZERO)])
        if is_indirect:
            t.map(first.shape, output.stores(t, load(places[names[0]]), first))
        for name, total in self._totals(output, names).items():
            if total.shape != (gradient := results.pop(name)).shape:
                raise InvalidArguments(f"add_to[{name!r}] has shape {total.shape}, but {name} has {gradient.shape}")
            t.map(total.shape, [(total, load(total) + load(gradient))])
        return tuple(results.values())

    def _totals(self, output: Output, names: Sequence[str]) -> dict[str, View]:
        if self.add_to is None:
            return {}
        if type(self.add_to) is not dict or not all(n in names and isinstance(x, View) for n, x in self.add_to.items()):
            raise InvalidArguments(
                f"add_to is {describe(self.add_to)}; use a dict of arrays, by any of {', '.join(names)}"
            )
        if output != Output():
            raise InvalidArguments("add_to goes with no out, out_dtype or post_ops; leave them out")
        return self.add_to

    def prepared(self) -> Self:
        return self.replace(add_to=dict(self.add_to)) if isinstance(self.add_to, Mapping) else self

    def public(self, result: tuple[Array, ...]) -> tuple[Array, ...]:
        if not self.add_to:
            return result
        fresh = iter(result)
        names = gradients.wanted(self.wrt, [name for name in OPERANDS if self.get(name) is not None])
        return tuple(self.add_to[name] if name in self.add_to else next(fresh) for name in names)


@dataclass(frozen=True)
class _Slopes:
    """One track's gradients."""

    sums: View  # (steps, batch, gate, unit): of the gates' sums
    products: list[View]  # for each part, (steps, batch, gate, unit): of its product
    later: View  # the first part's, from the step that follows
    carried: dict[Expr, View]  # of the last step's h and c, by every way but the first part's product
    spread: dict[Expr, View]  # of the peepholes and the attention, before they are summed


class _Pass:
    def __init__(self, t: Trace, net: Network, places: Mapping[str, View], seeds: Mapping[str, View]) -> None:
        self.t, self.net, self.places, self.seeds = t, net, places, seeds
        self.live = live_steps(t, net)
        self.inputs = step_inputs(t, net, self.live)
        names = ("w_layer", *(part.weights for part in net.parts))
        self.weights = {name: t.viewed(net.operands[name], net.compute_type) for name in dict.fromkeys(names)}

    def run(self, tapes: Tapes) -> None:
        t, net, x = self.t, self.net, self.net.operands["x"]
        if self.live is not None:
            x = replace(x, value=where_live(self.live, x.value), view=None)
        source, dy = t.viewed(x, net.compute_type), self.seeds.get("dy")
        dx, attention = ZERO, ZERO
        for side in range(len(net.reverses)):
            above = dy.slice(2, side * net.width, net.width) if dy and net.direction == "concat" else dy
            for layer in reversed(range(net.layers)):
                track = tapes.tracks[layer][side]
                slopes = self._recur(track, above)
                self._states(track, slopes)
                self._parameters(track, slopes, tapes.tracks[layer - 1][side].rows[-1] if layer else source)
                if cells.ATTENTION in slopes.spread:
                    attention += self._summed(load(slopes.spread[cells.ATTENTION]), (net.steps, net.batch, 1))
                is_dx = not layer and side == len(net.reverses) - 1 and "x" in self.places
                above = self.places["x"] if is_dx else net.rows(net.steps, source.shape[2])
                value = RESULT if layer or dx is ZERO else RESULT + dx
                self._multiply(self._flat(slopes.sums, 2), self._transposed(track, None), above, value)
            dx = load(above) if above else ZERO
        if view := self.places.get("attention"):
            t.map(view.shape, [(view, attention)])

    def _flat(self, view: View, axis: int) -> View:
        """With an axis and the next as one."""
        return self.t.joined(view, axis, axis + 2)

    def _transposed(self, track: Track, part: Part | None) -> View:
        """A part's weights, or the input's, as (gate and unit, k)."""
        own = track.weights(part, self.weights[part.weights]).move(0, 1) if part else track.of(self.weights["w_layer"])
        return self._flat(own, 1).mT

    def _multiply(self, a: View, b: View, result: View, value: Expr = RESULT) -> None:
        a, b = (view.broadcast(result.shape[:-2] + view.shape[-2:]) for view in (a, b))
        self.t.add(Contraction(a, b, Epilogue.of(result.shape, [(result, value)]), self.net.compute_type))

    def _summed(self, value: Expr, shape: Shape) -> Expr:
        total = View.dense(shape, self.net.compute_type)
        gradients.store_sum(self.t, Output(), total, value, (self.net.steps, self.net.batch, self.net.hidden))
        return load(total)

    def _tapes(self, track: Track) -> _Slopes:
        net, steps = self.net, self.net.steps

        def tape(gates: int, units: int) -> View:
            return net.rows(steps + 1, gates * units).split(2, gates, units)

        sums, whole = tape(net.gates, net.hidden), []
        for part, passed in zip(net.parts, track.rows[1:]):
            is_shared = part.sums[-1] < net.gates
            whole.append(
                sums.slice(2, part.sums[0], len(part.sums)) if is_shared else tape(len(part.sums), passed.shape[2])
            )
        later = whole[0].slice(0, not track.is_reversed, steps)
        carried = {}
        for name, seed, units in [(cells.H, "dh", net.width), (cells.C, "dc", net.hidden)][: 1 + net.has_memory]:
            carried[name] = view = net.rows(1, units).at(0, 0)
            self.t.map(view.shape, [(view, load(track.of(self.seeds[seed])) if seed in self.seeds else ZERO)])
        spread = [*cells.PEEPHOLES] * ("w_peephole" in self.places) + [cells.ATTENTION] * ("attention" in self.places)
        own, *each = (view.slice(0, track.is_reversed, steps) for view in (sums, *whole))
        return _Slopes(own, each, later, carried, {name: net.rows(steps, net.hidden) for name in spread})

    def _recur(self, track: Track, dy: View | None) -> _Slopes:
        net, slopes, stages = self.net, self._tapes(track), []
        for number, part in reversed(list(enumerate(net.parts))):
            # What a part passed on was multiplied by the next part, which for the last is the next step's first.
            is_last, passed = number == len(net.parts) - 1, gate_result(0)
            a = self._flat(slopes.later if is_last else slopes.products[number + 1], 2)
            b = self._transposed(track, net.parts[0 if is_last else number + 1]).insert(0)
            if is_last and net.steps == 1:  # nothing is multiplied, and the weights may be of another width
                a, b = a.slice(2, 0, 0), a.restride((1, 0, net.width), (0, 0, 0))
            if is_last:
                passed += load(slopes.carried[cells.H])
                passed += where_live(self.live, load(dy)) if dy else ZERO
            seeds = [passed, *(load(slopes.carried[cells.C]) for _ in part.values[1:])]
            found = cells.pull_back(dict(zip(part.values, seeds)))
            stores = self._stores(slopes, {name: found[name] for name in part.variables if name in found}, is_last)
            stages.append(
                replace(stage([Term(a, b)], stores, self.inputs(track), not track.is_reversed), starts_idle=is_last)
            )
        self.t.add(Recurrence(tuple(stages), net.compute_type))
        return slopes

    def _stores(self, slopes: _Slopes, found: Mapping[Expr, Expr], is_last: bool) -> list[Store]:
        """Where the gradients of one part's variables go. No two parts read the same sum."""
        net = self.net
        tapes = [(cells.SUMS[gate], slopes.sums.at(2, gate)) for gate in range(net.gates)]
        for part, product in zip(net.parts, slopes.products):
            tapes += [(cells.SUMS[which], product.at(2, gate)) for gate, which in enumerate(part.sums)]
        tapes += [*slopes.spread.items(), *list(slopes.carried.items())[1:]]
        stores = [(view, found[name]) for name, view in dict.fromkeys(tapes) if name in found]
        h = slopes.carried[cells.H]
        if is_last:
            stores.append((h, found.get(cells.H, ZERO)))
        elif cells.H in found:
            stores.append((h, load(h) + found[cells.H]))
        return stores

    def _states(self, track: Track, slopes: _Slopes) -> None:
        net = self.net
        if view := self.places.get("h0"):
            value = RESULT + load(slopes.carried[cells.H]) if net.start_width == net.width else RESULT
            first = self._flat(track.first(slopes.products[0]), 1)
            self._multiply(first, self._transposed(track, net.parts[0]), track.of(view), value)
        if view := self.places.get("c0"):
            self.t.map(view.shape[2:], [(track.of(view), load(slopes.carried[cells.C]))])

    def _parameters(self, track: Track, slopes: _Slopes, source: View) -> None:
        net, places = self.net, self.places
        if view := places.get("w_layer"):
            self._correlate(source, slopes.sums, track.of(view))
        for part, rows, product in zip(net.parts, track.rows, slopes.products):
            if view := places.get(part.weights):
                self._correlate(rows, product, track.weights(part, view).move(0, 1))
        sums: list[tuple[View, View]] = []
        if view := places.get("bias"):
            sums.append((track.of(view).slice(0, 0, net.gates), slopes.sums))
            sums += [(track.of(view).at(0, net.gates), slopes.products[0].at(2, 2))] if net.sums > net.gates else []
        if view := places.get("w_peephole"):
            sums += [(track.of(view).at(0, i), slopes.spread[name]) for i, name in enumerate(cells.PEEPHOLES)]
        for total, tape in sums:
            gradients.store_sum(self.t, Output(), total, load(tape), tape.shape)

    def _correlate(self, rows: View, slopes: View, result: View) -> None:
        """result[k, gate, unit] = the sum over steps and batch of rows[k] * slopes[gate, unit]."""
        a, b = self._flat(rows, 0).mT, self._flat(slopes, 0)
        if (matrix := result.merge(1, 3)) is not None:
            self._multiply(a, self._flat(b, 1), matrix)
        else:
            self._multiply(a, b.move(1, 0), result.move(1, 0))
