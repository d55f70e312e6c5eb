"""The backward directions of the drivers, each built from its forward call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dnnjit.bench import oracles
from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.blocks import blocks
from dnnjit.bench.call import STOCHASTIC, Call, CaseArray, place
from dnnjit.bench.drivers.builder import Builder
from dnnjit.bench.dtypes import NAMES, is_integer
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.oracles import gradients, window_gradients
from dnnjit.bench.oracles.bounds import Bounds
from dnnjit.bench.slicing import slices
from dnnjit.bench.syntax.cases import Case


def laid_like(builder: Builder, model: CaseArray, values: np.ndarray) -> np.ndarray:
    """`values` in the layout of a forward operand."""
    array = place(values, [stride // model.values.itemsize * values.itemsize for stride in model.values.strides])
    builder.blocked += [(array, tag) for known, tag in builder.blocked if known is model.values]
    return array


def alike(builder: Builder, model: CaseArray, values: np.ndarray) -> CaseArray:
    """`values` in the layout and the type of a forward operand."""
    return CaseArray(laid_like(builder, model, values.astype(model.values.dtype, copy=False)), free=model.free)


def incoming(builder: Builder, forward: Call, reach: int = 4) -> CaseArray:
    """dy, in multiples of 1/4."""
    return alike(builder, forward.dst, builder.numbers(forward.dst.values.shape, forward.dst.values.dtype, reach))


def stochastic_role(case: Case) -> str:
    """The argument that may be rounded at random: the result, or a weighted layer's first gradient."""
    if case.is_forward or case.driver not in ("conv", "deconv", "ip"):
        return "dst"
    return "diff_src" if case["dir"] == "bwd_d" else "diff_weights"


def backward_call(
    builder: Builder,
    forward: Call,
    operands: Sequence[CaseArray | None],
    options: dict[str, object],
    wanted: dict[str, CaseArray],
    oracle: Callable[[BackwardCall], dict[str, Bounds]],
) -> BackwardCall:
    """`wanted` has the forward operand of each gradient. Where `options` has `wrt`, that must name the same."""
    case, (dy, *_) = builder.case, operands
    if case["attr-post-ops"] or case["attr-dropout"] or any(x.is_quantized for x in (*forward.given, forward.dst)):
        raise InvalidCase("a backward pass takes no post-ops, dropout, scales or zero points")
    integers = [x.values.dtype for x in (*wanted.values(), forward.dst) if is_integer(x.values.dtype)]
    if integers and forward.op != "shuffle":
        raise InvalidCase(f"{NAMES[integers[0]]} has no gradient")
    dst, *others = (alike(builder, model, np.broadcast_to(np.nan, model.values.shape)) for model in wanted.values())
    if case.get("inplace") and dy is not None:
        dst = replace(dy, free=False)
    role = stochastic_role(case)
    blocked = [pair for pair in builder.blocked if not any(pair[0] is x.values for x in others)]
    return BackwardCall(
        f"{forward.op}_backward",
        operands,
        dst,
        options,
        flops=forward.flops * len(wanted.keys() - {"bias"}),
        blocked=blocked,
        post_ops=[(STOCHASTIC, 1)] if role != "dst" and case["attr-rounding-mode"].get(role) == "stochastic" else [],
        peer_error=forward.peer_error,
        forward=forward,
        names=tuple(wanted),
        others=others,
        oracle=oracle,
    )


def _weighted(builder: Builder, forward: Call) -> tuple[list[CaseArray | None], dict[str, CaseArray]]:
    """For a layer of x, w and a bias: the backward operands, and those whose gradients the case asks for."""
    case, (x, w, *_), bias = builder.case, forward.given, forward.operands[2]
    if case["dir"] == "bwd_d":
        return [incoming(builder, forward, 1), x, w, None], {"x": x}
    if case["dir"] == "bwd_dw":
        raise InvalidCase("this primitive has one backward pass for the data and another for the weights")
    if bias is None and case["dir"] == "bwd_wb":
        bias = CaseArray(place(np.zeros(forward.dst.values.shape[1], "f8" if case["dt"][0] == "f64" else "f4")))
    operands = [incoming(builder, forward, 1), x, replace(w, packed=False), bias]
    return operands, {"w": w} | ({} if bias is None else {"bias": bias})


def _middle(bounds: Bounds) -> np.ndarray:
    return np.where(bounds.low == bounds.high, bounds.low, bounds.low / 2 + bounds.high / 2)


def _expected(forward: Call, results: dict[str, np.ndarray], choose: Callable[[Bounds], np.ndarray] = _middle) -> None:
    """Fills `results` with the forward call's outputs of those names."""
    for part in slices(forward, results):
        found = oracles.expect(part.call)
        for name, array in part.results.items():
            array[...] = (choose if name == "dst" else _middle)(found[name]).astype(array.dtype)


def _result(builder: Builder, forward: Call) -> CaseArray:
    result = alike(builder, forward.dst, forward.dst.values)
    _expected(forward, {"dst": result.values})
    return result


def eltwise(builder: Builder, forward: Call) -> BackwardCall:
    x, use_dst = forward.given[0], builder.case["alg"].endswith("_dst")
    if forward.options["algorithm"] == "round":
        raise InvalidCase("round has no backward pass")
    operands = [incoming(builder, forward), _result(builder, forward) if use_dst else x]
    options = forward.options | {"use_dst": use_dst}
    return backward_call(builder, forward, operands, options, {"x": x}, gradients.eltwise)


def prelu(builder: Builder, forward: Call) -> BackwardCall:
    x, w = forward.given
    return backward_call(builder, forward, [incoming(builder, forward), x, w], {}, {"x": x, "w": w}, gradients.prelu)


def softmax(builder: Builder, forward: Call) -> BackwardCall:
    exact = replace(forward, options={"axis": forward.options["axis"]})
    operands = [incoming(builder, forward), _result(builder, exact)]
    return backward_call(builder, forward, operands, exact.options, {"x": forward.given[0]}, gradients.softmax)


def shuffle(builder: Builder, forward: Call) -> BackwardCall:
    x = forward.given[0]
    return backward_call(builder, forward, [x], forward.options, {"x": x}, gradients.shuffle)


def inner_product(builder: Builder, forward: Call) -> BackwardCall:
    operands, wanted = _weighted(builder, forward)
    return backward_call(builder, forward, operands, {"wrt": tuple(wanted)}, wanted, gradients.inner_product)


def normalization(builder: Builder, forward: Call) -> BackwardCall:
    case, given, (x, scale, *rest) = builder.case, forward.options, forward.operands
    assert x is not None
    shift = rest[0] if rest else CaseArray(given["shift"]) if "shift" in given else None
    options: dict[str, object] = {name: given[name] for name in ("eps", "groups", "mean", "variance") if name in given}
    found = {name: place(np.zeros(forward.statistics_shape, np.float32)) for name in forward.statistics}
    is_positive = {"dst": np.zeros(x.values.shape, bool)} if {"A", "R"} & set(case["flags"]) else {}
    _expected(forward, found | is_positive, lambda bounds: bounds.low > 0)
    options |= found
    options |= {"scale": scale and scale.values, "shift": shift and shift.values, "global_stats": "variance" in given}
    wanted = {"x": x}
    if case["dir"] == "bwd_dw":
        wanted |= {name: operand for name, operand in (("scale", scale), ("shift", shift)) if operand}
    if is_positive:  # the mask stands for oneDNN's workspace
        options["relu"] = laid_like(builder, x, is_positive["dst"])
        wanted |= {"addend": x} if "A" in case["flags"] else {}
    options["wrt"] = tuple(wanted)
    call = backward_call(builder, forward, [incoming(builder, forward), x], options, wanted, gradients.normalization)
    # oneDNN 3.13 takes the mean of dy * scale off an RMS norm's dx, as if x had been centred. It can only be timed.
    return replace(call, peer_error=math.inf) if forward.op == "rms_norm" and "variance" not in given else call


def convolution(builder: Builder, forward: Call) -> BackwardCall:
    operands, wanted = _weighted(builder, forward)
    w, options = forward.given[1], forward.options | {"wrt": tuple(wanted)}
    if "w" in wanted and w.free:  # the layout in which the library accumulates the gradient
        order = (*range(2, w.values.ndim), 1, 0)
        wanted["w"] = replace(w, values=place(w.values.transpose(order).copy().transpose(np.argsort(order))))
    return backward_call(builder, forward, operands, options, wanted, window_gradients.convolution)


def pool(builder: Builder, forward: Call) -> BackwardCall:
    x, options, dy = forward.given[0], dict(forward.options), incoming(builder, forward)
    if options["algorithm"] == "max":  # the indices stand for oneDNN's workspace
        options["indices"] = found = laid_like(builder, dy, np.zeros(dy.values.shape, np.int32))
        window = [options[name] for name in ("kernel", "stride", "padding", "dilation")]
        for index in blocks(x.values.shape, range(2, x.values.ndim)):
            found[index[:2]] = window_gradients.winners(x.values[index].astype(np.float64), *window)
    return backward_call(builder, forward, [dy, x], options, {"x": x}, window_gradients.pool)


def resample(builder: Builder, forward: Call) -> BackwardCall:
    x, options = forward.given[0], {"algorithm": forward.options["algorithm"]}
    operands = [incoming(builder, forward), x]
    return backward_call(builder, forward, operands, options, {"x": x}, window_gradients.resample)


def lrn(builder: Builder, forward: Call) -> BackwardCall:
    x = forward.given[0]
    operands = [incoming(builder, forward), x]
    return backward_call(builder, forward, operands, forward.options, {"x": x}, window_gradients.lrn)
