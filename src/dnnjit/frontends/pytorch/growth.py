"""Which of a region's nodes depend on sizes that change from call to call, as a growing cache's length does."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from dnnjit.frontends.pytorch.nodes import example, is_free

Symbols = frozenset[object]  # SymPy's
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _symbols(given: object) -> Symbols:
    if isinstance(given, list | tuple):
        return frozenset().union(*map(_symbols, given))
    return frozenset(free_symbols(given) if isinstance(given, (torch.Tensor, *_SYMBOLIC)) else ())


def dependents(nodes: Sequence[Node], symbols: Symbols) -> list[Node]:
    """The nodes whose plans depend on any of the symbols, through their operands, views of those, or results."""

    @cache
    def mentions(node: Node) -> bool:
        is_own = not symbols.isdisjoint(_symbols(example(node)))
        return is_own or (is_free(node) and any(map(mentions, node.all_input_nodes)))

    return [node for node in nodes if any(map(mentions, (node, *node.all_input_nodes)))]


class Growth:
    """Watches the sizes of the calls that have no plan."""

    def __init__(self, inputs: Sequence[Node], ignored: Collection[Node]) -> None:
        self._places: list[tuple[int, int | None, Symbols]] = []  # an argument, its axis, and what that size is made of
        for number, node in enumerate(inputs):
            given: Any = () if node in ignored else example(node)
            sizes = dict[int | None, object](enumerate(given.shape) if torch.is_tensor(given) else [(None, given)])
            self._places += [(number, axis, symbols) for axis, size in sizes.items() if (symbols := _symbols(size))]
        self._sizes: list[int] | None = None
        self.changed: Symbols = frozenset()  # by the latest call that changed any
        self.repeats = 0  # calls in a row with the latest sizes

    def note(self, arguments: Sequence[Any]) -> None:
        sizes = [arguments[i] if axis is None else arguments[i].shape[axis] for i, axis, _ in self._places]
        before, self._sizes = self._sizes, sizes
        changes = [place[2] for place, old, new in zip(self._places, before or sizes, sizes) if old != new]
        self.changed = frozenset().union(*changes) or self.changed
        self.repeats = 1 if changes else self.repeats + 1
