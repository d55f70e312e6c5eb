"""From Dynamo's graph, through AOTAutograd, to regions."""

import operator
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node

from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.frontends.common.weights import as_weight_scheme
from dnnjit.frontends.pytorch import aliasing, seeds
from dnnjit.frontends.pytorch import nodes as kinds
from dnnjit.frontends.pytorch.freezing import Snapshots, WeightSample
from dnnjit.frontends.pytorch.nodes import example
from dnnjit.frontends.pytorch.regions import GraphState, assembled
from dnnjit.frontends.pytorch.reports import GRAPHS, Fallback, GraphReport
from dnnjit.frontends.pytorch.table import RULES, name_of
from dnnjit.ops.options import as_flag, as_integer

# Operators that PyTorch rewrites into those of the table, at no loss: fusion makes each one step again.
DECOMPOSED = """
    addcdiv addcmul binary_cross_entropy_with_logits celu elu
    elu_backward eye glu glu_backward hardshrink hardswish_backward hardtanh_backward huber_loss
    huber_loss_backward leaky_relu_backward lerp linspace log_sigmoid_backward log_sigmoid_forward logsumexp mse_loss
    mse_loss_backward nan_to_num nll_loss_forward nll_loss2d_forward
    pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward roll smooth_l1_loss
    softplus softplus_backward softshrink threshold unsafe_split unsafe_split_with_sizes
    _weight_norm_interface xlogy
"""
_CHECKS = ("aten::_assert_tensor_metadata.default",)  # of what was settled while tracing
_IMAGE_RANK = 4
Runner = Callable[..., object]
Boxed = Callable[[list[object]], object]  # AOTAutograd's calling convention: the arguments in one list


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    weights: str | None = None
    patience: int = 16

    @staticmethod
    def of(given: Mapping[str, object]) -> "Options":
        for name in given:
            one_of("an option", name, Options.__dataclass_fields__)
        weights = as_weight_scheme(given.get("weights"))
        freeze = as_flag("freeze", given.get("freeze", weights is not None))
        if weights and not freeze:
            raise InvalidArguments(f"weights is {weights!r}, which is a snapshot, but freeze is False; leave it out")
        return Options(freeze, weights, as_integer("patience", given.get("patience", Options.patience), 0))


def _for_floats(rewrite: Callable[..., object], *arguments: object, **options: Any) -> object:
    """PyTorch's rewriting of `linspace` counts in f32 where its kernel counts in f64, which changes some integers."""
    return rewrite(*arguments, **options) if (options.get("dtype") or torch.float).is_floating_point else NotImplemented


@cache
def _decompositions() -> dict[torch._ops.OpOverload, Callable[..., object]]:
    found = get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED.split()])
    found |= {op: partial(_for_floats, found[op]) for op in found if op.overloadpacket is torch.ops.aten.linspace}
    return {op: rewrite for op, rewrite in found.items() if f"aten::{op.__name__}" not in RULES}


def _is_constant(node: Node, given: torch.Tensor) -> bool:
    """Parameters, and the statistics of batch norms that do not update them. Other buffers may be state.

    A table that is only looked up gains nothing from a snapshot, and its rows are often written one at a time.
    """
    if not torch.is_tensor(given) or kinds.obstacle(node) or not given.numel() or any(map(kinds.mutates, node.users)):
        return False
    if all(name_of(user) == "aten::embedding.default" for user in node.users):
        return False
    is_statistic = all(name_of(user) == "aten::_native_batch_norm_legit_no_training.default" for user in node.users)
    return isinstance(given, torch.nn.Parameter) or (is_statistic and given.ndim == 1)


def _is_image(node: Node) -> bool:
    return isinstance(node, torch.fx.Node) and torch.is_tensor(example(node)) and example(node).ndim >= _IMAGE_RANK


def _in_any_layout(kind: str, inputs: Sequence[Node], saved: Sequence[Node], refused: Collection[Node]) -> set[Node]:
    """Saved images stay channels-last from one pass to the other, unless PyTorch looks at them on the way."""
    if kind == "backward":
        return set(filter(_is_image, inputs))

    def is_hidden(node: Node) -> bool:
        """Whether no view of it, and no operator of PyTorch's, depends on its layout."""
        users = [user for user in node.users if user.op != "output"]
        views = [user for user in users if kinds.is_free(user)]
        return all(user not in saved and is_hidden(user) if user in views else user not in refused for user in users)

    return {node for node in saved if _is_image(node) and node.op != "placeholder" and is_hidden(node)}


def _prepare(module: GraphModule) -> None:
    """Rewrites the graph so that every node has an example, and nothing reads a write."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.op == "get_attr":
            node.meta["constant"] = operator.attrgetter(node.target)(module)
            node.meta.setdefault("val", node.meta["constant"])
        elif name_of(node) in _CHECKS:
            graph.erase_node(node)
        elif name_of(node) == kinds.WRITE and all(user.op == "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
        elif name_of(node) == "run_with_rng_state":
            node.meta["val"] = seeds.replayed_example(node)
    aliasing.return_views_of_inputs(graph)
    seeds.seed_dropouts(graph, graph.nodes)


def _lowered(kind: str, graph: torch.fx.Graph, options: Options, visible: int, arguments: Sequence[object]) -> Boxed:
    start, report = time.perf_counter(), GraphReport(kind)
    inputs, (outputs,) = graph.find_nodes(op="placeholder"), graph.output_node().args
    draws = [node for node in graph.nodes if name_of(node) == seeds.DRAW]
    calls = (node for node in graph.nodes if node.op == "call_function")
    work = [node for node in calls if not kinds.is_free(node) and node not in draws]
    operators = [node for node in work if node.target is not operator.getitem]
    refused = dict.fromkeys(aliasing.with_visible_gaps(graph), "its result has gaps or an offset")
    refused |= {node: reason for node in operators if (reason := kinds.refusal(node))}
    context = GraphState(report, options.patience, options.weights)
    if kind != "inference":
        saved = outputs if kind == "forward" else ()
        context.any_layout = _in_any_layout(kind, inputs, saved, refused) - set(outputs[:visible])
    elif options.freeze:
        context.frozen = {node for node, given in zip(inputs, arguments) if _is_constant(node, given)}
    run, report.regions = assembled(work, [*inputs, *draws], outputs, refused, context)
    report.operators, report.seconds = len(operators), time.perf_counter() - start
    GRAPHS.append(report)
    is_frozen, snapshots, constants = [node in context.frozen for node in inputs], Snapshots(), WeightSample()
    drawers = [partial(seeds.draw, *node.args) for node in draws]

    def call(arguments: list[object]) -> object:
        snapshot = snapshots.of(list(compress(arguments, is_frozen))) if context.frozen else constants
        return run(snapshot, *arguments, *[draw() for draw in drawers])

    return call


def _in_eager(module: GraphModule, reason: str) -> Runner:
    """Dynamo's graph as it is, with a report at its first call."""

    @cache
    def note() -> None:
        GRAPHS.append(report := GraphReport("eager"))
        report.note(Fallback("a whole graph", reason, True))

    def run(*arguments: object) -> object:
        note()
        return module(*arguments)

    return run


def compiled(module: GraphModule, examples: Sequence[object], options: Options) -> Runner:
    if aliasing.restrides_written_memory(module):
        return _in_eager(module, "as_strided reaches into the storage of a tensor that the graph writes")
    if aliasing.allocates_gaps(module):
        return _in_eager(module, "empty_strided makes a tensor with gaps")
    written: set[int] = set()
    with aliasing.inputs_kept_apart():
        run = _through_autograd(module, examples, options, written)
    overlaps = aliasing.OverlapGuard(module, examples, written)
    if not overlaps.is_needed:
        return run
    eager = _in_eager(module, "an input that it writes shares elements with another")
    return lambda *arguments: (eager if overlaps(arguments) else run)(*arguments)


def _through_autograd(module: GraphModule, examples: Sequence[object], options: Options, written: set[int]) -> Runner:
    """Adds to `written` the positions of the arguments that the graph writes."""
    visible = 0  # how many of the forward graph's outputs are not merely saved

    def partition(joint: GraphModule, *arguments: object, num_fwd_outputs: int, **rest: object) -> object:
        nonlocal visible
        visible = num_fwd_outputs
        if options.freeze:
            warnings.warn("dnnjit freezes no graph that records gradients; call it under torch.no_grad()", stacklevel=2)
        forward = [node for node in joint.graph.nodes if node.meta.get("partitioner_tag") == "is_forward"]
        seeds.seed_dropouts(joint.graph, forward)
        roles = joint.graph.output_node().meta["desc"][:visible]
        halves = default_partition(joint, *arguments, num_fwd_outputs=num_fwd_outputs, **rest)
        halves[0].graph.output_node().meta.setdefault("desc", roles)  # lost where it saves a generator's state
        return halves

    def compiler(kind: str, traced: GraphModule, _: Sequence[object]) -> Boxed:
        """The graph is cut at its first call, when real tensors tell which inputs are parameters."""
        run = None
        _prepare(traced)
        written.update(aliasing.written_arguments(traced.graph) if kind != "backward" else ())

        def boxed(arguments: list[object]) -> object:
            nonlocal run
            run = run or _lowered(kind, traced.graph, options, visible, arguments)
            return run(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    return aot_autograd(
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=partial(compiler, "backward"),
        inference_compiler=partial(compiler, "inference"),
        partition_fn=partition,
        decompositions=_decompositions(),
        keep_inference_input_mutations=True,
    )(module, examples)
