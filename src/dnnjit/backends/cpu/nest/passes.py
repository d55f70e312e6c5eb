"""The order in which an epilogue with reductions is computed: one pass over the reduced axes for each depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dnnjit.expr.node import Expr, walk
from dnnjit.ir.epilogue import LEAVES


@dataclass(frozen=True)
class Pass:
    invariants: list[Expr]  # the same all along the reduced axes: computed before the pass
    saves: list[Expr]  # `keep` nodes that this pass is the first to compute
    recalls: list[Expr]  # `keep` nodes that an earlier pass saved
    reductions: list[Expr]  # as a rule none in the last pass, which stores


def depths(roots: Sequence[Expr]) -> dict[Expr, int]:
    """For each node, how many reductions must finish, one after another, before it is known."""
    depth: dict[Expr, int] = {}
    for node in walk(roots):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "reduce")
    return depth


def varying(roots: Sequence[Expr], leaf_varies: Callable[[Expr], bool]) -> set[Expr]:
    """The nodes that change along the reduced axes."""
    found: set[Expr] = set()
    for node in walk(roots):
        if leaf_varies(node) if node.op in LEAVES else node.op != "reduce" and found.intersection(node.args):
            found.add(node)
    return found


def ride_along(stored: Sequence[Expr], everything: Sequence[Expr]) -> bool:
    """Whether there is one pass of reductions, and `stored` needs none of them, so that this pass can store it too."""
    depth = depths(everything)
    return bool(stored) and max(depth.values()) == 1 and not any(depth[value] for value in stored)


def passes(stored: Sequence[Expr], everything: Sequence[Expr], varies: set[Expr]) -> list[Pass]:
    """The passes that reduce for `everything`, and a last one that computes `stored`."""
    depth = depths(everything)
    deepest, result, saved = max(depth.values()), [], set[Expr]()
    is_single = ride_along(stored, everything)
    for level in range(1, deepest + 2 - is_single):
        reductions = [node for node, d in depth.items() if node.op == "reduce" and d == level]
        roots = [node.args[0] for node in reductions] + ([*stored] if is_single or not reductions else [])
        nodes = walk(roots, lambda node: node not in varies or node in saved)
        keeps = [node for node in nodes if node.op == "keep" and node in varies]
        invariants = [node for node in nodes if node not in varies and node.op != "const"]
        saves = [node for node in keeps if node not in saved and reductions]
        result.append(Pass(invariants, saves, [node for node in keeps if node in saved], reductions))
        saved.update(saves)
    return result
