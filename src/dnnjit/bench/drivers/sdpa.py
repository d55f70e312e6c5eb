"""The sdpa driver. Its problems give the keys transposed: (batch, heads, width, tokens)."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.call import Call, CaseArray, place
from dnnjit.bench.drivers.builder import UNWRITTEN, Builder, Shape
from dnnjit.bench.drivers.gradients import alike, backward_call, incoming
from dnnjit.bench.dtypes import DTYPES, F32, is_integer, store
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.oracles import attention
from dnnjit.bench.syntax.tags import ROW_MAJOR

HIDDEN_SHARE = 0.2  # of a mask's elements are -inf
BACKWARD_PRODUCTS = 5  # against the forward pass's two
GIVEN_SCALE = 0.75  # times the default one, so that using the default shows


def _check(q: Shape, k: Shape, v: Shape) -> None:
    if not len(q) == len(k) == len(v) >= 3 or q[-1] != k[-2] or k[-1] != v[-2]:
        raise InvalidCase("the shapes are not those of queries, transposed keys and values")
    batches_fit = all(n in (1, own) for shape in (k, v) for n, own in zip(shape[:-3], q))
    if not batches_fit or k[-3] != v[-3] or not k[-3] or q[-3] % k[-3]:
        raise InvalidCase("the keys' and values' batch or heads do not serve the queries'")


def _mask(builder: Builder, scores: Shape) -> CaseArray | None:
    kind, dtype = builder.case["mask"], DTYPES[builder.case["mdt"]]
    if not kind.startswith("buffer"):
        return None
    if is_integer(dtype):
        raise InvalidCase("a mask of integers")
    varying = {"buffer": len(scores), "buffer_2d": 2, "buffer_1d": 1}[kind]
    values = builder.numbers((1,) * (len(scores) - varying) + scores[-varying:], dtype, 2).astype(np.float32)
    if not builder.gentle and dtype.itemsize > 1:
        values[builder.random.random(values.shape) < HIDDEN_SHARE] = -np.inf
    return CaseArray(place(store(values, dtype)))


def _operand(builder: Builder, shape: Shape, dtype: np.dtype, tag: str) -> CaseArray:
    values = builder.array(builder.numbers(shape, dtype, 2), builder.case[tag].or_else(ROW_MAJOR))
    return CaseArray(values, np.array(0.5, F32) if is_integer(dtype) else None)


def sdpa(builder: Builder) -> Call:
    case, shapes = builder.case, builder.case.problem.shapes
    _check(*shapes)
    if len(case["dt"]) not in (1, 4):
        raise InvalidCase("neither one type nor four: queries, keys, values and result")
    *types, result_type = (DTYPES[name] for name in case["dt"] * (4 // len(case["dt"])))
    if case["ktag"].blocked:
        raise Unsupported("blocked keys")
    q, k, v = (_operand(builder, *parts) for parts in zip(shapes, types, ("qtag", "ktag", "vtag")))
    *rows, width = shapes[0]
    scores, shape = (*rows, shapes[1][-1]), (*rows, shapes[2][-1])
    options: dict[str, object] = {}
    if case["mask"].startswith("causal"):
        options["causal"] = case["mask"].removeprefix("causal_")
    if case["scale"] != "library":
        options["scale"] = place(np.array(GIVEN_SCALE / math.sqrt(width or 1), F32))
    flops = 2 * math.prod(scores) * (width + shape[-1]) / (2 if "causal" in options else 1)
    operands = [q, replace(k, values=k.values.swapaxes(-1, -2)), v, _mask(builder, scores)]
    call = builder.finish("attention", operands, options, shape, result_type, case["dtag"], ROW_MAJOR, flops)
    if call.dropout and call.dropout.mask is not None:  # it acts on the weights
        return replace(call, dropout=replace(call.dropout, mask=place(np.full(scores, UNWRITTEN, np.uint8))))
    return call


def backward(builder: Builder, forward: Call) -> BackwardCall:
    (q, k, v, *mask), found = forward.given, attention.softmax(forward)
    y = alike(builder, forward.dst, found.weights @ found.v)
    log_sum = CaseArray(place(found.log_sum.astype(np.float64 if q.values.itemsize == 8 else np.float32)))
    operands, wanted = [incoming(builder, forward, 2), q, k, v, y, log_sum, *mask], {"q": q, "k": k, "v": v}
    call = backward_call(builder, forward, operands, forward.options, wanted, partial(attention.gradients, forward))
    return replace(call, flops=BACKWARD_PRODUCTS * forward.flops / 2)
