"""Rewrites a graph's forms into fewer. Each pass takes time in proportion to the graph."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from dnnjit.compiler.constants import Use
from dnnjit.compiler.context import Context
from dnnjit.compiler.passes.attention import form_attention
from dnnjit.compiler.passes.cleaning import drop_dead, share_common, split_versions
from dnnjit.compiler.passes.flow import Flow, Step
from dnnjit.compiler.passes.folding import Folded
from dnnjit.compiler.passes.merging import inline_maps, merge_steps
from dnnjit.compiler.passes.siblings import join_siblings
from dnnjit.compiler.passes.tiling import tiled
from dnnjit.core.view import Buffer

__all__ = ["Flow", "Folded", "Step", "drop_dead", "fused", "tiled"]


def fused(
    steps: Sequence[Step],
    given: Collection[Buffer],
    results: Collection[Buffer],
    aliases: Mapping[Buffer, Buffer],
    embedded: Mapping[Buffer, np.ndarray],
    folded: Folded,
    context: Context,
) -> tuple[list[Step], list[Use]]:
    """The steps that have the same effect on the `given` buffers and the `results`, and the constants made for them."""
    flow = Flow(split_versions(steps, given), {*given, *results}, aliases)
    drop_dead(flow)
    share_common(flow)
    uses = folded.fold(flow, embedded, context)
    inline_maps(flow)
    merge_steps(flow)
    drop_dead(flow)
    form_attention(flow)
    drop_dead(flow)
    if copies := join_siblings(flow):
        flow = Flow([*copies, *(step for _, step in flow)], flow.external, aliases)
        uses += folded.fold(flow, embedded, context)
    return [step for _, step in flow], uses
