"""Dropout as a pure function of a seed, so that `checkpoint` finds the same mask again.

A graph draws one seed for each dropout from PyTorch's generator, before anything else runs. So what it takes from the
generator, and every mask, are the same however the graph is cut, and whether or not it records gradients.
"""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from dnnjit.core.dtypes import DType
from dnnjit.frontends.pytorch import nodes as kinds
from dnnjit.frontends.pytorch.nodes import example
from dnnjit.frontends.pytorch.table import AtenCall, name_of, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.functions import binary, dropout
from dnnjit.ops.operands import Array

DRAW = "dnnjit::seeds.default"

_LIBRARY = torch.library.Library("dnnjit", "FRAGMENT")
_LIBRARY.define("seeds(int count, Device device) -> Tensor")
_LIBRARY.define("dropout(Tensor x, float p, Tensor seeds, int index) -> (Tensor, Tensor)")


def draw(count: int, device: torch.device) -> torch.Tensor:
    return torch.empty(count, dtype=torch.int64, device=device).random_()


def _masked(x: Array, mask: Array, scale: float, dtype: DType | None = None) -> Array:
    """A product, as in eager: a NaN or an infinity that is dropped gives NaN."""
    return binary(x, mask, "mul", post_ops=[("mul", float(scale))], out_dtype=dtype)


def _dropout(x: Array, p: float, seeds: Array, index: int) -> tuple[Array, Array]:
    """On tensors or on traced values."""
    mask = dropout(x, p, seed=seeds[index], return_mask=True)[1]
    return _masked(x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


def _dropout_between_regions(x: torch.Tensor, p: float, seeds: torch.Tensor, index: int) -> Sequence[torch.Tensor]:
    y, mask = _dropout(x.detach(), p, seeds, index)
    return y, mask.view(torch.bool)


_LIBRARY.impl("seeds", draw, "CompositeExplicitAutograd")
_LIBRARY.impl("dropout", _dropout_between_regions, "CompositeExplicitAutograd")
rule("dnnjit::dropout")(lambda c, *arguments: _dropout(*arguments))


@rule("native_dropout_backward")
def _dropout_backward(c: AtenCall, dy: Tracer, mask: Tracer, scale: float) -> Tracer:
    return _masked(dy, mask, scale, c.dtype)


def replayed_example(node: Node) -> object:
    """The example value, which AOTAutograd omits, of a random operator that is run again from a saved state."""
    (state, operator, *arguments), options = map_arg((node.args, node.kwargs), example)
    with state.fake_mode:
        return operator(*arguments, **options)


def seed_dropouts(graph: torch.fx.Graph, nodes: Iterable[Node]) -> None:
    """Rewrites the dropouts among the nodes. The seeds are saved for the backward pass, and never drawn again."""
    by_device: dict[torch.device, list[Node]] = {}
    for node in nodes:
        if name_of(node) == "aten::native_dropout.default" and not kinds.obstacle(node):
            by_device.setdefault(example(node)[0].device, []).append(node)
    for device, dropouts in by_device.items():
        with graph.inserting_before(dropouts[0]):
            seeds = graph.call_function(torch.ops.dnnjit.seeds.default, (len(dropouts), device))
        with example(dropouts[0])[0].fake_mode:
            seeds.meta["val"] = torch.empty(len(dropouts), dtype=torch.int64, device=device)
        seeds.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "is_forward"}
        for index, node in enumerate(dropouts):
            x, p, is_training = node.args
            node.target = torch.ops.dnnjit.dropout.default
            node.args = x, 0.0 if is_training is False else p, seeds, index
