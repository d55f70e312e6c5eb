"""A recurrent network's forward pass: for each layer and direction, the input's product and then the recurrence."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, replace
from typing import Any

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift, rewrite
from dnnjit.ir.epilogue import load
from dnnjit.ir.recurrence import Recurrence, Term, gate_result
from dnnjit.ops.base import Backward, Run, Typed, function
from dnnjit.ops.contractions import check_math_modes
from dnnjit.ops.operands import Array, Operand, Quantized, Trace, float_or_f32, result_type
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import Output
from dnnjit.ops.products import Matmul
from dnnjit.ops.recurrent import cells
from dnnjit.ops.recurrent.network import (
    OPERANDS,
    Network,
    Tapes,
    Track,
    live_steps,
    network,
    stage,
    step_inputs,
    where_live,
    workspace_shape,
)

Weights = tuple[View, Expr | None]  # values, and the scale of their columns, in the same shape

__all__ = ["rnn"]


class RecurrentOp(Typed):
    x: Array
    w_layer: Array
    w_iter: Array
    bias: Array = None
    h0: Array = None
    c0: Array = None
    _: KW_ONLY
    cell: str
    direction: str = "forward"
    w_peephole: Array = None
    w_projection: Array = None
    attention: Array = None
    lengths: Array = None
    activation: str | None = None
    alpha: float | None = None
    fpmath: str | None = None

    def network(self, t: Trace) -> Network:
        check_math_modes(self.fpmath, None)
        return network(
            t, [*map(self.get, OPERANDS)], self.lengths, self.cell, self.direction, self.activation, self.alpha
        )


class Rnn(RecurrentOp):
    """h[t] = cell(x[t] @ w_layer + bias, h[t - 1] @ w_iter), through every layer. Gives (y, h, c).

    `x` is (steps, batch, channels), the weights are (layers, directions, in, gates, out), and the states are
    (layers, directions, batch, channels). `y` is the last layer's h at every step. `c` is None but for an LSTM.

    `cell` is "vanilla" (with `activation` "tanh", "relu" or "logistic"), "lstm" (gates i, f, c, o), or "gru",
    "lbr_gru", "augru" or "lbr_augru" (gates u, r, o). `direction` is "forward", "reverse", "concat" or "sum"; each
    direction runs all the layers by itself. Past a row's `lengths`, `y` is 0 and the states do not change.
    `return_workspace` adds a fourth result, for `backward.rnn`.

    >>> import numpy as np, dnnjit as dj
    >>> w = np.ones((1, 1, 1, 1, 1), np.float32)
    >>> y, h, c = dj.rnn(np.float32([[[1]], [[2]], [[3]]]), w, w, cell="vanilla", activation="relu")
    >>> y.ravel(), h.ravel(), c
    (array([1., 3., 6.], dtype=float32), array([6.], dtype=float32), None)
    """

    name = "rnn"
    differentiable = OPERANDS

    _: KW_ONLY
    return_workspace: bool = False

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        net, keep = self.network(t), as_flag("return_workspace", self.return_workspace)
        x, found = net.operands["x"], net.operands
        dtype = float_or_f32(result_type(x, found["w_layer"], found["w_iter"]))
        y = output.view(net.y_shape, dtype, x.order)
        h = Output().view(net.h_shape, float_or_f32(found["h0"].dtype) if "h0" in found else dtype)
        c = Output().view(net.c_shape, float_or_f32(found["c0"].dtype) if "c0" in found else dtype)
        workspace = Output().view(workspace_shape(net), net.compute_type) if keep else None
        tapes, results = Tapes(net, workspace), (y, h, c, workspace) if workspace else (y, h, c)
        if not net.steps or not net.batch:
            output.stores(t, lift(0.0), y)
            for name, state in (("h0", h), ("c0", c)):
                fits = name in found and found[name].shape == state.shape
                t.map(state.shape, [(state, found[name].value if fits else lift(0.0))])
            return results

        live = live_steps(t, net)
        inputs, first = step_inputs(t, net, live), x.quantized or x.view
        # The backward pass multiplies what lies past a row's end by 0, so that must be finite.
        is_scattered = (
            not x.view or x.dtype is not net.compute_type or x.view.strides[2] not in (0, net.compute_type.size)
        )
        if (live is not None and keep) or (net.is_stepwise and is_scattered):
            first = net.rows(net.steps, x.shape[2])
            t.map(x.shape, [(first, where_live(live, x.value))], net.compute_type)
        weights = {part.weights: _column_scaled(t, found[part.weights], net.compute_type) for part in net.parts}
        w_layer = _divisible(t, found["w_layer"], net.compute_type)
        bias = t.viewed(found["bias"], net.compute_type) if "bias" in found else None
        starts = [t.viewed(found[name], net.compute_type) if name in found else None for name in ("h0", "c0")]
        for layer, tracks in enumerate(tapes.tracks):
            for track in tracks:
                source = tapes.tracks[layer - 1][track.side].rows[-1] if layer else first
                if not net.is_stepwise:
                    _multiply_input(t, net, track, source, w_layer, bias and track.of(bias))
                for start, tape in zip(starts, (track.rows[0], *track.memory[:1])):
                    t.map(tape.shape[1:], [(track.first(tape), load(track.of(start)) if start else lift(0.0))])
                t.add(_recurrence(net, track, source, inputs(track), weights, bias and track.of(bias), keep))
                for state, tape in zip((h, c), (track.rows[-1], *track.memory[1:])):
                    t.map(tape.shape[1:], [(track.of(state), load(track.last(tape)))])
        ends = [load(track.rows[-1]) for track in tapes.tracks[-1]]
        value = ends[0] + ends[1] if net.direction == "sum" else load(tapes.joined)
        t.map(y.shape, output.stores(t, where_live(live, value), y))
        return results

    def public(self, result: tuple[Array, ...]) -> tuple[Array, ...]:
        """With None for the empty c of a cell that has none."""
        return result if self.cell == "lstm" else (*result[:2], None, *result[3:])

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        results = run(self.replace(return_workspace=True))
        return results if self.return_workspace else results[:3], self.pullback(wanted, workspace=results[3])


def _divisible(t: Trace, operand: Operand, compute_type: DType) -> View | Quantized:
    """Weights whose every array can be cut along the values' axes. Others are expanded."""
    given = operand.quantized
    if not given or given.group is not None or any(isinstance(part, list | tuple) for part in vars(given).values()):
        return t.viewed(operand, compute_type)
    return replace(given, reductions=None)


def _column_scaled(t: Trace, operand: Operand, compute_type: DType) -> Weights:
    """Quantized weights stay as they are where their scale can wait for the sums."""
    given = _divisible(t, operand, compute_type)
    if isinstance(given, View):
        return given, None
    if given.zero_point is None:
        scales = [view for view in (given.scale, given.global_scale) if isinstance(view, View) and view.size > 1]
        if all(view.shape[2] == 1 for view in scales):
            return given.values, t.quantization(operand.name, given, operand.shape)[0]
    return t.viewed(operand, compute_type), None


def _changed(given: Any, change: Callable[[View], View | None]) -> Any:
    """A view, or each array of a `Quantized` that has the values' axes, changed. None if any change gives that."""
    if isinstance(given, View):
        return change(given)
    parts = {name: view for name, view in vars(given).items() if isinstance(view, View)}
    changed = {
        name: change(view) if view.size > 1 or name == "values" else view.restride((), ())
        for name, view in parts.items()
    }
    return None if None in changed.values() else replace(given, **changed)


def _multiply_input(t: Trace, net: Network, track: Track, source: object, w_layer: object, bias: View | None) -> None:
    """The gates' sums start as x w_layer + bias. That is a `matmul`, with all its ways for integers."""
    layers, sides, _, gates, hidden = net.operands["w_layer"].shape
    sums, bias = track.sums.slice(2, 0, gates), bias and bias.slice(0, 0, gates)

    def own(view: View) -> View:
        return view.at(0, track.layer * view.shape[0] // layers).at(0, track.side * view.shape[1] // sides)

    def side_by_side(view: View) -> View | None:
        return view.merge(view.rank - 2, view.rank) if view.shape[-2:] in ((1, 1), (gates, hidden)) else None

    weights = _changed(w_layer, own)
    matrix, row = _changed(weights, side_by_side), bias and side_by_side(bias)
    if isinstance(source, View) and not source.dtype.is_float:
        source = Quantized(source, 1.0)  # so that the product is a real
    if matrix and (row or not bias):
        Matmul(source, matrix, row).lower(t, Output(side_by_side(sums)))
    else:  # one product for each gate
        weights = _changed(weights, lambda view: view.move(1, 0).insert(1))
        Matmul(source, weights, bias and bias.insert(1).insert(1)).lower(t, Output(sums.move(2, 0)))


def _recurrence(
    net: Network,
    track: Track,
    source: Any,
    inputs: dict[Expr, Expr],
    weights: Mapping[str, Weights],
    bias: View | None,
    keep: bool,
) -> Recurrence:
    stages = []
    for number, part in enumerate(net.parts):
        (values, scale), totals = weights[part.weights], {}
        for gate, which in enumerate(part.sums):
            total, name = gate_result(gate), cells.SUMS[which]
            if scale is not None:
                total *= _gate_scale(track, part, scale, values, gate)
            if which < net.gates and not net.is_stepwise:
                total += inputs[name]
            elif which < net.sums and bias:
                total += load(bias.at(0, which))
            totals[name] = total
        stores = list(zip((track.rows[number + 1], *track.memory[1:]), part.values))
        later = [name for other in net.parts[number + 1 :] for name in other.variables]
        saved = [which for which in part.sums if which < net.sums and (keep or cells.SUMS[which] in later)]
        stores += [(track.sums.at(2, which), cells.SUMS[which]) for which in saved]
        terms = [Term(track.rows[number], track.weights(part, values))]
        if net.is_stepwise and part.weights == "w_iter" and (w_layer := net.operands["w_layer"].view):
            terms.insert(0, Term(source, track.weights(part, w_layer)))
        stages.append(stage(terms, stores, inputs | totals, track.is_reversed))
    return Recurrence(tuple(stages), net.compute_type, None if track.layer or track.side else net.lengths)


def _gate_scale(track: Track, part: cells.Part, scale: Expr, values: View, gate: int) -> Expr:
    def narrowed(node: Expr) -> Expr | None:
        if node.op != "load":
            return None
        return load(track.weights(part, node.payload.broadcast(values.shape)).at(0, gate).at(0, 0))

    return rewrite([scale], narrowed)[0]


rnn = function(Rnn)
