"""Recurrent networks step by step. Their gradients come from a small tape of the operations that were done."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np

from dnnjit.bench.call import RecurrentCall
from dnnjit.bench.oracles.bounds import Bounds

ERROR = 1e-5  # of an output's largest value: each step rounds, and hands its error to the next
RELU_DOUBT = 2e-6  # a sum this near 0 may fall on either side of it in f32


Index = tuple[int | slice | EllipsisType, ...]


class _Node:
    def __init__(self, tape: list[_Node], value: np.ndarray, back: Callable[..., None] = lambda d: None) -> None:
        self.tape, self.value, self.back = tape, value, back
        self.gradient: np.ndarray | float = 0.0
        tape.append(self)

    def add(self, d: np.ndarray) -> None:
        """Adds to the gradient, summing over the axes along which the value was broadcast."""
        axes = tuple(axis for axis, size in enumerate(self.value.shape) if size == 1)
        self.gradient = self.gradient + d.sum(axes, keepdims=True)

    def _of(self, value: np.ndarray, *shares: tuple[_Node, Callable[[np.ndarray], np.ndarray]]) -> _Node:
        def back(d: np.ndarray) -> None:
            for node, share in shares:
                node.add(share(d))

        return _Node(self.tape, value, back)

    def __add__(self, other: _Node) -> _Node:
        return self._of(self.value + other.value, (self, np.positive), (other, np.positive))

    def __mul__(self, other: _Node) -> _Node:
        return self._of(self.value * other.value, (self, lambda d: d * other.value), (other, lambda d: d * self.value))

    def __matmul__(self, other: _Node) -> _Node:
        shares = (self, lambda d: d @ other.value.T), (other, lambda d: self.value.T @ d)
        return self._of(self.value @ other.value, *shares)

    def _mapped(self, value: np.ndarray, slope: np.ndarray | float) -> _Node:
        return self._of(value, (self, lambda d: d * slope))

    def complement(self) -> _Node:
        return self._mapped(1 - self.value, -1)

    def tanh(self) -> _Node:
        return self._mapped(y := np.tanh(self.value), 1 - y * y)

    def logistic(self) -> _Node:
        return self._mapped(y := 1 / (1 + np.exp(-self.value)), y * (1 - y))

    def relu(self, edge: float) -> _Node:
        return self._mapped(np.maximum(self.value, 0), self.value > edge)


class _Network:
    """`edge` is where relu's slope turns from 0 to 1."""

    def __init__(self, call: RecurrentCall, edge: float) -> None:
        self.options, self.edge, self.tape = call.options, edge, list[_Node]()
        self.arrays = {name: operand.as_f64() for name, operand in call.named.items()}
        self.leaves: dict[tuple[str, Index], _Node] = {}
        self.results: list[tuple[str, Index, _Node]] = []

    def leaf(self, name: str, *index: int | EllipsisType) -> _Node:
        """A matrix or a row of an operand. `...` stands for the weights' rows."""
        if (name, index) not in self.leaves:
            self.leaves[name, index] = _Node(self.tape, np.atleast_2d(self.arrays[name][_slices(index)]))
        return self.leaves[name, index]

    def step(self, own: tuple[int, int], t: int, x: _Node, h: _Node, c: Any) -> tuple[_Node, Any]:
        def total(gate: int, recalled: _Node | None = None) -> _Node:
            given = x @ self.leaf("w_layer", *own, ..., gate) + self.leaf("bias", *own, gate)
            return given + (recalled or h @ self.leaf("w_iter", *own, ..., gate))

        def peeping(gate: int, hole: int, memory: _Node) -> _Node:
            has_holes = "w_peephole" in self.arrays
            return (total(gate) + self.leaf("w_peephole", *own, hole) * memory if has_holes else total(gate)).logistic()

        if self.options["cell"] == "vanilla":
            name = self.options["activation"]
            return total(0).relu(self.edge) if name == "relu" else getattr(total(0), name)(), None
        if self.options["cell"] == "lstm":
            c = peeping(1, 1, c) * c + peeping(0, 0, c) * total(2).tanh()
            new = peeping(3, 2, c) * c.tanh()
            return new @ self.leaf("w_projection", *own) if "w_projection" in self.arrays else new, c
        update, reset, weights = total(0).logistic(), total(1).logistic(), self.leaf("w_iter", *own, ..., 2)
        update = update * self.leaf("attention", t).complement() if "attention" in self.arrays else update
        is_linear = self.options["cell"].startswith("lbr")
        recalled = reset * (h @ weights + self.leaf("bias", *own, 3)) if is_linear else (reset * h) @ weights
        return update * h + update.complement() * total(2, recalled).tanh(), None

    def forward(self) -> dict[str, np.ndarray]:
        (layers, sides, *_), (steps, batch, _) = self.arrays["h0"].shape, self.arrays["x"].shape
        direction = self.options["direction"]
        width = self.arrays.get("w_projection", self.arrays["bias"]).shape[-1]
        for side in range(sides):
            rows, left = [self.leaf("x", t) for t in range(steps)], side * width * (direction == "concat")
            for layer in range(layers):
                h, c = self.leaf("h0", layer, side), "c0" in self.arrays and self.leaf("c0", layer, side)
                for t in reversed(range(steps)) if side or direction == "reverse" else range(steps):
                    h, c = self.step((layer, side), t, rows[t], h, c)
                    rows[t] = h
                self.results += [(name, (layer, side), node) for name, node in (("h", h), ("c", c)) if node]
            self.results += [("y", (t, ..., slice(left, left + width)), row) for t, row in enumerate(rows)]
        outputs = {"y": np.zeros((steps, batch, left + width)), "h": np.zeros((layers, sides, batch, width))}
        outputs |= {"c": np.zeros_like(self.arrays["c0"])} if "c0" in self.arrays else {}
        for name, index, node in self.results:
            outputs[name][index] += node.value
        return {"dst": outputs.pop("y"), **outputs}

    def backward(self, seeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.forward()
        for name, index, node in self.results:
            node.add(seeds[name][index].astype(np.float64))
        for node in reversed(self.tape):
            node.back(np.broadcast_to(node.gradient, node.value.shape))
        gradients = {name: np.zeros_like(array) for name, array in self.arrays.items()}
        for (name, index), node in self.leaves.items():
            gradients[name][_slices(index)] = node.gradient
        return {"dst": gradients.pop("x"), **{f"d_{name}": array for name, array in gradients.items()}}


def _slices(index: Index) -> Index:
    return tuple(slice(None) if item is ... else item for item in index)


def expect(call: RecurrentCall) -> dict[str, Bounds]:
    if call.seeds:
        edges = (RELU_DOUBT, -RELU_DOUBT) if call.options.get("activation") == "relu" else (0.0,)
        runs = [_Network(call, edge).backward(call.seeds) for edge in edges]
    else:
        runs = [_Network(call, 0.0).forward()]
    if call.dst.scale is not None:
        runs[0]["dst"] = runs[0]["dst"] / call.dst.scale + call.dst.zero_point
    bounds = {}
    for name, values in runs[0].items():
        doubt = 2 * abs(runs[-1][name] - values).max(initial=0)
        bounds[name] = Bounds.exact(values).widened(absolute=ERROR * abs(values).max(initial=0) + doubt)
    return bounds
