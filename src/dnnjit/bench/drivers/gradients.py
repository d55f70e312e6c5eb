"""The backward directions of the eltwise, prelu, softmax, shuffle, ip and norm drivers, each from its forward call."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dnnjit.bench import oracles
from dnnjit.bench.backward import BackwardCall, alike, backward_call, incoming, laid_like, weighted_gradients
from dnnjit.bench.call import Argument, Call, place
from dnnjit.bench.drivers.builder import Builder
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.oracles import gradients
from dnnjit.bench.oracles.bounds import Bounds
from dnnjit.bench.slicing import slices


def _middle(bounds: Bounds) -> np.ndarray:
    return np.where(bounds.low == bounds.high, bounds.low, bounds.low / 2 + bounds.high / 2)


def _expected(forward: Call, results: dict[str, np.ndarray], choose: Callable[[Bounds], np.ndarray] = _middle) -> None:
    """Fills `results` with the forward call's outputs of those names."""
    for part in slices(forward, results):
        found = oracles.expect(part.call)
        for name, array in part.results.items():
            array[...] = (choose if name == "dst" else _middle)(found[name]).astype(array.dtype)


def _result(builder: Builder, forward: Call) -> Argument:
    result = alike(builder, forward.dst, forward.dst.values)
    _expected(forward, {"dst": result.values})
    return result


def eltwise(builder: Builder, forward: Call) -> BackwardCall:
    x, use_dst = forward.given[0], builder.case["alg"].endswith("_dst")
    if forward.options["algorithm"] == "round":
        raise InvalidCase("round has no backward pass")
    operands = [incoming(builder, forward), _result(builder, forward) if use_dst else x]
    return backward_call(
        builder, forward, operands, forward.options | {"use_dst": use_dst}, {"x": x}, gradients.eltwise
    )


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
    (x, w, *_), (bias, wanted) = forward.given, weighted_gradients(builder, forward)
    operands = [incoming(builder, forward, 1), x, replace(w, packed=w.packed and "x" in wanted), bias]
    return backward_call(builder, forward, operands, {"wrt": tuple(wanted)}, wanted, gradients.inner_product)


def normalization(builder: Builder, forward: Call) -> BackwardCall:
    case, given, (x, scale, *rest) = builder.case, forward.options, forward.operands
    assert x is not None
    shift = rest[0] if rest else Argument(given["shift"]) if "shift" in given else None
    options: dict[str, Any] = {name: given[name] for name in ("eps", "groups", "mean", "variance") if name in given}
    shape = x.values.shape
    rows = {"batch_norm": shape[1:2], "group_norm": (shape[0], given.get("groups", 1))}.get(forward.op, shape[:-1])
    found = {name: place(np.zeros(rows, np.float32)) for name in forward.statistics}
    is_positive = {"dst": np.zeros(shape, bool)} if {"A", "R"} & set(case["flags"]) else {}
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
