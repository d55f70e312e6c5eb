"""The rnn driver: `dnnjit.rnn`, and `dnnjit.backward.rnn` on the workspace that it leaves."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import dnnjit
from dnnjit.bench.call import CaseArray, Contender, RecurrentCall
from dnnjit.bench.drivers.builder import Builder, Shape, lay_out
from dnnjit.bench.dtypes import DTYPES, is_integer, store
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.syntax.tags import ROW_MAJOR, Tag
from dnnjit.ops.operands import Array

CELLS = {"vanilla_rnn": ("vanilla", 1), "vanilla_lstm": ("lstm", 4), "vanilla_gru": ("gru", 3)}
CELLS |= {"lbr_gru": ("lbr_gru", 3), "vanilla_augru": ("augru", 3), "lbr_augru": ("lbr_augru", 3)}
DIRECTIONS = {"left2right": "forward", "right2left": "reverse", "concat": "concat", "sum": "sum"}
MATRICES = ("w_layer", "w_iter", "w_projection")
DATA_SCALE = 1 / 64  # of 8-bit x, h0 and y
REQUANTIZED = 0.1  # oneDNN rounds h to 8 bits at every step


def _types(cfg: str) -> dict[str, np.dtype]:
    """A configuration is the data's type and perhaps the bias's, or those of h0, x, h and y beside s8 weights."""
    names = re.findall(r"f32|bf16|f16|[su]8", cfg)
    if len(names) <= 2 and not is_integer(DTYPES[names[0]]):
        kinds = {"h0": names[0], "x": names[0], "y": names[0], "w": names[0], "c0": names[0], "bias": names[-1]}
    elif len(names) == 4 and is_integer(DTYPES[names[1]]):
        kinds = {"h0": names[0], "x": names[1], "y": names[3], "w": "s8", "c0": "f32", "bias": "f32"}
    else:
        raise InvalidCase(f"no such configuration as {cfg}")
    return {kind: DTYPES[name] for kind, name in kinds.items()}


def _shapes(case: Case) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Of the operands, and of y, h and c."""
    (cell, gates), sizes = CELLS[case["alg"]], case.problem.sizes
    layers, steps, batch = (case[name] or sizes[name] for name in ("l", "t", "mb"))
    start, channels, hidden = sizes["sic"], sizes["slc"] or sizes["sic"], sizes["dhc"] or sizes["sic"]
    width, stack = sizes["dic"] or hidden, (layers, 2 if case["direction"] in ("concat", "sum") else 1)
    has_extras = case["with-peephole"] or case["with-projection"]
    faults = {
        "only an LSTM has peepholes or a projection": cell != "lstm" and has_extras,
        "dic differs from dhc without a projection": width != hidden and not case["with-projection"],
        "sic differs from dic in a GRU, or over several steps": start != width and (steps > 1 or gates == 3),
        "slc differs from dic over several layers": layers > 1 and channels != width,
        "no layers": not layers,
    }
    for fault, found in faults.items():
        if found:
            raise InvalidCase(fault)
    memory = cell == "lstm" and (*stack, batch, hidden)
    operands = {
        "x": (steps, batch, channels),
        "w_layer": (*stack, channels, gates, hidden),
        "w_iter": (*stack, start, gates, hidden),
        "bias": (*stack, gates + cell.startswith("lbr"), hidden),
        "h0": (*stack, batch, start),
        "c0": memory,
        "w_peephole": case["with-peephole"] and (*stack, 3, hidden),
        "w_projection": case["with-projection"] and (*stack, hidden, width),
        "attention": cell.endswith("augru") and (steps, batch, 1),
    }
    results = {"y": (steps, batch, width << (case["direction"] == "concat")), "h": (*stack, batch, width), "c": memory}
    return {n: s for n, s in operands.items() if s}, {n: s for n, s in results.items() if s}


def _uniform(builder: Builder, shape: Shape) -> np.ndarray:
    return builder.integers(shape, DTYPES["s32"], 2**14) / 2**14


def _data(builder: Builder, values: np.ndarray, dtype: np.dtype, tag: Tag) -> CaseArray:
    """Activations or states. Without trivial strides, each row has a gap after it."""
    zero_point = np.array(128.0 * (dtype.kind == "u"))
    gap = not builder.case["trivial-strides"]
    values = store(values / DATA_SCALE + zero_point if is_integer(dtype) else values, dtype)
    array = lay_out(np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, gap)]), tag.or_else(ROW_MAJOR))
    array = array[..., : values.shape[-1]]
    return CaseArray(array, np.array(DATA_SCALE), zero_point) if is_integer(dtype) else CaseArray(array)


def _matrices(builder: Builder, shape: Shape, dtype: np.dtype, tag: Tag, scales: dict[Shape, np.ndarray]) -> CaseArray:
    """Small enough that no sum grows from step to step. oneDNN has one set of scales for both of the gates' weights."""
    reach, layout = shape[2] ** -0.5, tag.or_else(ROW_MAJOR) if len(shape) == 5 else ROW_MAJOR
    if not is_integer(dtype):
        return CaseArray(lay_out(store(_uniform(builder, shape) * reach, dtype), layout), packed=tag.free)
    columns = (1, 1, 1, *shape[3:]) if builder.case["scaling"] == "per_oc" else ()
    scale = scales.setdefault(shape[3:], np.array(builder.random.uniform(0.5, 1, columns) * reach / 64, np.float32))
    return CaseArray(lay_out(builder.integers(shape, dtype, 64).astype(dtype), layout), scale, packed=tag.free)


def rnn(builder: Builder) -> RecurrentCall:
    case, types = builder.case, _types(builder.case["cfg"])
    (shapes, results), (source_tag, weights_tag, result_tag) = _shapes(case), case["tag"]
    if case["prop"] not in ("fwd_i", "fwd_d", "bwd_dw") or (is_integer(types["w"]) and case["prop"] != "fwd_i"):
        raise InvalidCase(f"{case['prop']} with {case['cfg']}")
    if case["attr-post-ops"] or case["attr-dropout"] or builder.unused:
        raise InvalidCase("an RNN has no post-ops, dropout, or scales but those of --scaling")
    if any(tag.blocked for tag in case["tag"]):
        raise Unsupported("blocked layouts in the rnn driver")
    operands, scales = list[CaseArray](), dict[Shape, np.ndarray]()
    for name, shape in shapes.items():
        if name in MATRICES:
            operands.append(_matrices(builder, shape, types["w"], weights_tag, scales))
        elif name in ("x", "h0", "c0"):
            tag = source_tag if name == "x" else ROW_MAJOR
            operands.append(_data(builder, _uniform(builder, shape), types[name], tag))
        elif name == "attention":
            # oneDNN's backward pass is the derivative of its forward one only where the attention is 0.
            reach = case.is_forward or not builder.gentle
            operands.append(CaseArray(store(abs(_uniform(builder, shape)) * reach, types["c0"])))
        else:
            operands.append(CaseArray(store(_uniform(builder, shape), types["bias"])))
    options = {"cell": CELLS[case["alg"]][0], "direction": DIRECTIONS[case["direction"]], **builder.modes("fpmath")}
    if options["cell"] == "vanilla":
        if case["activation"] == "undef":
            raise InvalidCase("a vanilla cell without an activation")
        options["activation"] = case["activation"]
    products = sum(x.values.size for name, x in zip(shapes, operands) if name in MATRICES)
    call = RecurrentCall(
        "rnn",
        operands,
        _data(builder, np.full(results["y"], 1.75), types["y"], result_tag),
        options,
        flops=2 * products * shapes["x"][0] * shapes["x"][1],
        peer_error=REQUANTIZED if is_integer(types["w"]) else 0,
        names=tuple(shapes),
        trains=case["prop"] != "fwd_i",
        overwrites="O" in case["flags"],
    )
    if case.is_forward:
        return call
    seeds = {name: store(_uniform(builder, shape), types["x"]) for name, shape in results.items()}
    dx = _data(builder, np.full(shapes["x"], np.nan), types["x"], source_tag)
    return replace(call, dst=dx, seeds=seeds, flops=2 * call.flops)


def prepare(call: RecurrentCall, argument: Callable[[CaseArray], Array]) -> list[Contender]:
    """`argument` converts an operand for the library. The forward pass of a backward call is not timed."""
    keywords = {name: argument(operand) for name, operand in call.named.items()} | call.options
    out, others = argument(call.dst), ("h", "c") if "c0" in call.names else ("h",)
    if call.seeds:
        workspace = dnnjit.rnn(**keywords, return_workspace=True)[3]
        run = partial(dnnjit.backward.rnn, *map(call.seeds.get, "yhc"), workspace, **keywords, out=out)
    else:
        run = partial(dnnjit.rnn, **keywords, return_workspace=call.trains, out=out)

    names = [f"d_{name}" for name in call.names[1:]] if call.seeds else others
    return [Contender.of("dnnjit", run, lambda returned: dict(zip(names, returned[1:])) | call.written())]
