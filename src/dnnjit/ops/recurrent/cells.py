"""Each cell, written once. Its backward step is derived from the same formulas.

A cell is one or two parts. Each multiplies a row of values by some of the weights, adds the products to its *sums*, and
hands a new row on: to the next part, or as the new hidden state.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dnnjit.expr.functions import logistic, tanh
from dnnjit.expr.node import Expr, lift, number, walk
from dnnjit.expr.primitives import select

GATES = {"vanilla": 1, "lstm": 4, "gru": 3, "lbr_gru": 3, "augru": 3, "lbr_augru": 3}
ACTIVATIONS = ("tanh", "relu", "logistic")


def _variable(name: str) -> Expr:
    return Expr("variable", (), name)


H, C, ATTENTION, LIVE = map(_variable, ("h", "c", "attention", "live"))  # H and C are the last step's
PEEPHOLES = tuple(_variable(f"peephole {gate}") for gate in "ifo")
# First the gates', which start from the input's product and the bias. Then a product's that no gate has.
SUMS = tuple(_variable(f"sum {i}") for i in range(5))


@dataclass(frozen=True)
class Part:
    weights: str  # the operand's name
    gates: range  # of those weights
    sums: tuple[int, ...]  # that their products add to
    passed: Expr
    memory: Expr | None = None  # the new c

    @property
    def values(self) -> list[Expr]:
        return [self.passed] if self.memory is None else [self.passed, self.memory]

    @property
    def variables(self) -> list[Expr]:
        return [node for node in walk(self.values) if node.op == "variable"]


def vanilla(activation: str, alpha: float) -> list[Part]:
    z = SUMS[0]
    relu = select(z <= 0, z * number(alpha) if alpha else 0.0, z)
    return [Part("w_iter", range(1), (0,), {"tanh": tanh(z), "relu": relu, "logistic": logistic(z)}[activation])]


def lstm(peephole: bool, projection: bool) -> list[Part]:
    def gate(z: Expr, number: int, memory: Expr) -> Expr:
        return logistic(z + PEEPHOLES[number] * memory if peephole else z)

    c = gate(SUMS[1], 1, C) * C + gate(SUMS[0], 0, C) * tanh(SUMS[2])
    first = Part("w_iter", range(4), (0, 1, 2, 3), gate(SUMS[3], 2, c) * tanh(c), c)
    return [first, Part("w_projection", range(1), (4,), SUMS[4])] if projection else [first]


def gru(linear_before_reset: bool, attends: bool) -> list[Part]:
    update, reset = logistic(SUMS[0]), logistic(SUMS[1])
    update = (1 - ATTENTION) * update if attends else update
    h = update * H + (1 - update) * tanh(SUMS[2] + reset * SUMS[3] if linear_before_reset else SUMS[2])
    if linear_before_reset:
        return [Part("w_iter", range(3), (0, 1, 3), h)]
    return [Part("w_iter", range(2), (0, 1), reset * H), Part("w_iter", range(2, 3), (2,), h)]


def masked(parts: list[Part]) -> list[Part]:
    """The states stay as they are where a row's sequence has ended, or has not begun."""
    held = [part if part.memory is None else replace(part, memory=select(LIVE > 0, part.memory, C)) for part in parts]
    return [*held[:-1], replace(held[-1], passed=select(LIVE > 0, held[-1].passed, H))]


def pull_back(seeds: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """From the gradients of some formulas to those of every node below them, by the chain rule in reverse."""
    gradients = dict(seeds)
    for node in reversed(walk(seeds)):
        if node in gradients and node.args:
            for argument, share in zip(node.args, _shares(node, gradients[node])):
                if share is not None:
                    gradients[argument] = gradients[argument] + share if argument in gradients else share
    return gradients


def _shares(node: Expr, d: Expr) -> tuple[Expr | None, ...]:
    """What each of a node's arguments gets of its gradient."""
    first, last = node.args[0], node.args[-1]
    return {
        "add": (d, d),
        "sub": (d, -d),
        "mul": (d * last, d * first),
        "tanh": (d * (1 - node * node),),
        "logistic": (d * (node * (1 - node)),),
        "select": (None, select(first, d, lift(0.0)), select(first, lift(0.0), d)),
    }[node.op]
