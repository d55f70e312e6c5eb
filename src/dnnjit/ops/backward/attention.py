"""The gradients of attention."""

from dataclasses import replace
from math import inf
from typing import Any

from dnnjit.core.dtypes import BOOL, S32
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.derivatives import derivative
from dnnjit.expr.node import Expr, lift, number
from dnnjit.expr.primitives import equal, select, to_real
from dnnjit.forms.attention import AttentionGradients, Scores
from dnnjit.forms.body import RESULT, load, reduced
from dnnjit.ops import gradients
from dnnjit.ops.attention import Modification, Problem, log_sums, masking, reshaping
from dnnjit.ops.epilogue import Output
from dnnjit.ops.operands import Operand, Trace

COARSE_LOG_SUM = 32  # the rounding of a greater one shows in the weights


def _unless_empty(log_sum: View) -> Expr:
    return select(equal(load(log_sum), -inf), 0.0, load(log_sum))


def _refined(t: Trace, problem: Problem, scores: Scores, modify: Modification, log_sum: View) -> tuple[Scores, View]:
    """Scores less their log-sum-exp, and the log-sum-exp of those: what its rounding lost.

    A row that a mask lowers by 1e9 has a log-sum-exp that no longer tells its weights. This second pass over the keys
    is given a length of 0 in every head that has no such row.
    """
    keys, first = scores.k.shape[-2], _unless_empty(log_sum.insert(-1))
    scores = replace(scores, modify=problem.by_query(keys, modify(RESULT) - first))
    by_head, length = problem.grouped(log_sum.insert(-1)).at(-1, 0), View.dense(problem.outer, S32)
    coarse = reduced("max", to_real(abs(_unless_empty(by_head)) > COARSE_LOG_SUM))
    whole = load(scores.length.insert(-1).insert(-1)) if scores.length else number(keys)
    rank = by_head.rank
    t.map(by_head.shape, [(length.insert(-1).insert(-1), coarse * whole)], reduced=(rank - 2, rank - 1))
    rest = log_sums(t, problem, replace(scores, length=length))
    t.map(rest.shape, [(finite := View.dense(rest.shape, rest.dtype), _unless_empty(rest))])
    return scores, finite


def _results(
    t: Trace, outputs: dict[str, Output], operands: dict[str, Operand], sums: dict[str, View], scale: Expr
) -> tuple[View, ...]:
    """Each gradient is summed over the axes along which its operand is broadcast. One without sums is 0."""
    results = []
    for name, own in outputs.items():
        results.append(view := gradients.place(own, operands[name]))
        if name in sums:
            value = load(sums[name]) * scale if name == "q" else load(sums[name])
            gradients.store_sum(t, own, view, value, sums[name].shape)
        else:
            t.map(view.shape, own.stores(t, lift(0.0), view))
    return tuple(results)


def attention(
    t: Trace,
    output: Output,
    dy: Any,
    q: Any,
    k: Any,
    v: Any,
    y: Any,
    log_sum: Any,
    mask: Any,
    causal: Any,
    scale: Any,
    softcap: Any,
    score: Any,
    key_length: Any,
    dropout: Any,
    wrt: Any,
) -> tuple[View, ...]:
    problem, reshape = Problem.of(t, q, k, v), reshaping(softcap, score)
    rows, real, (keys, value_width) = problem.rows, problem.real, problem.v.shape[-2:]
    scale, modify = problem.scale(t, scale), masking(t, problem, mask, reshape)
    scores, _ = problem.scores(t, scale, modify, causal, key_length, dropout)
    dy, y = (gradients.incoming(t, given, (*rows, value_width), name) for given, name in ((dy, "dy"), (y, "y")))
    if (log_sum := t.array("log_sum", log_sum)).shape != rows:
        raise InvalidArguments(f"log_sum has shape {log_sum.shape}; use what return_stats gives, of shape {rows}")
    operands = {"q": problem.q, "k": problem.k, "v": problem.v}
    if mask is not None:
        operands["mask"] = t.operand("mask", mask)
    outputs = gradients.outputs(output, gradients.wanted(("q", "k", "v") if wrt is None else wrt, list(operands)))
    if 0 in (*rows, keys, value_width):
        return _results(t, outputs, operands, {}, scale)

    shapes = {"v": scores.v.shape, "k": scores.k.shape, "q": (*rows, problem.q.shape[-1])}
    if mask is not None and operands["mask"].dtype is not BOOL:
        scores, log_sum = _refined(t, problem, scores, modify, log_sum)
        shapes |= {"mask": (*rows, keys)} if "mask" in outputs else {}
    sums, offset = {name: View.dense(shape, real) for name, shape in shapes.items()}, View.dense(rows, real)
    gradients.store_sum(t, Output(), offset.insert(-1), y.value * dy.value, dy.shape)
    log_sum, offset = (problem.grouped(view.insert(-1)).at(-1, 0) for view in (log_sum, offset))
    slope = problem.by_query(keys, derivative(reshape(RESULT), RESULT))
    grouped = tuple(view if name in ("k", "v") else problem.grouped(view) for name, view in sums.items())
    t.add(AttentionGradients(scores, slope, problem.by_query(value_width, dy.value), log_sum, offset, grouped, real))
    return _results(t, outputs, operands, sums, scale)
