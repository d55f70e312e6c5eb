"""Scaled dot-product attention and its gradients."""

from dataclasses import KW_ONLY, replace
from math import inf
from numbers import Number

from dnnjit.core.dtypes import BOOL, S32
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.derivatives import derivative
from dnnjit.expr.node import Expr, lift, number
from dnnjit.expr.primitives import equal, select, to_real
from dnnjit.ir.attention import AttentionGradients, Scores
from dnnjit.ir.epilogue import RESULT, load, reduced
from dnnjit.ops.base import Backward, Fusing, Names, Results, Run, Typed, function
from dnnjit.ops.gradients import destinations, incoming, place, store_sum, wanted
from dnnjit.ops.movement import Reorder
from dnnjit.ops.operands import Array, Dropout, Operand, Trace
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import Output
from dnnjit.ops.scores import AttentionProblem, Modification, attend, log_sums, masking, reshaping

__all__ = ["attention"]

COARSE_LOG_SUM = 32  # the rounding of a greater one shows in the weights


def _unless_empty(log_sum: View) -> Expr:
    return select(equal(load(log_sum), -inf), 0.0, load(log_sum))


def _refined(
    t: Trace, problem: AttentionProblem, scores: Scores, modify: Modification, log_sum: View
) -> tuple[Scores, View]:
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
        results.append(view := place(own, operands[name]))
        if name in sums:
            value = load(sums[name]) * scale if name == "q" else load(sums[name])
            store_sum(t, own, view, value, sums[name].shape)
        else:
            t.map(view.shape, own.stores(t, lift(0.0), view))
    return tuple(results)


class _Attending(Typed):
    _: KW_ONLY
    causal: bool | str = False
    scale: float | Array = None
    softcap: float | None = None
    score: Expr | None = None
    key_length: Array = None
    dropout: Dropout | None = None


class Attend(_Attending, Fusing):
    """softmax(scale * q @ k.T + mask) @ v, for arrays of (batch, heads, tokens, width), in linear memory.

    q may have a multiple of k's and v's heads. `scale` is 1 / sqrt(width) by default. A boolean `mask` is true where
    a query sees a key, and one that sees none gives zeros. With `causal`, query i sees the keys up to i, or for
    "bottom_right" the last query sees up to the last key. Before the mask, each score s goes through the formula
    `score`, and then becomes softcap * tanh(s / softcap). `key_length`, one integer or one for each batch, says how
    many of the keys exist. `dropout` acts on the softmax. `return_stats` also gives each query's log-sum-exp.

    >>> import numpy as np, dnnjit as dj
    >>> x = np.zeros((1, 1, 2, 4), np.float32)
    >>> dj.attention(x, x, np.float32([[[[2], [4]]]]), causal=True)
    array([[[[2.],
             [3.]]]], dtype=float32)
    """

    name = "attention"
    differentiable = ("q", "k", "v", "mask")
    written = "dropout"
    saves_result = True

    q: Array
    k: Array
    v: Array
    mask: Array = None
    _: KW_ONLY
    return_stats: bool = False

    def lower(self, t: Trace, output: Output) -> Results:
        problem = AttentionProblem.of(t, self.q, self.k, self.v)
        modify = masking(t, problem, self.mask, reshaping(self.softcap, self.score))
        return_stats = as_flag("return_stats", self.return_stats)
        return attend(t, output, problem, self.scale, modify, self.causal, self.key_length, return_stats)

    @property
    def dropout_of_result(self) -> None:
        """Its dropout acts on the softmax."""

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        y, log_sum = run(self.replace(return_stats=True))
        # The draws are made again, and by then the caller may have moved on to the next step's.
        if drop := self.dropout:
            seed, offset = (n if isinstance(n, Number | None) else run(Reorder(n)) for n in (drop.seed, drop.offset))
            drop = replace(drop, seed=seed, offset=offset)
        return (y, log_sum) if self.return_stats else y, self.pullback(wanted, y=y, log_sum=log_sum, dropout=drop)


class AttentionBackward(_Attending, Backward):
    """(dq, dk, dv), from the `y` and `log_sum` that `attention(..., return_stats=True)` gave for the same options.

    With weights P and dS = P * (dy @ v.T - sum(y * dy)): dv = P.T @ dy, dk = scale dS.T @ q and dq = scale dS @ k.
    Memory is linear, unless `wrt` names "mask", whose gradient is dS.

    >>> import numpy as np, dnnjit as dj
    >>> x = np.zeros((2, 1), np.float32)
    >>> y, log_sum = dj.attention(x, x, x, causal=True, return_stats=True)
    >>> dj.backward.attention(x + 1, x, x, x, y, log_sum, causal=True, wrt=("v",))[0].round(4)
    array([[1.5],
           [0.5]], dtype=float32)
    """

    forward = Attend

    q: Array
    k: Array
    v: Array
    y: Array
    log_sum: Array
    mask: Array = None
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        problem, reshape = AttentionProblem.of(t, self.q, self.k, self.v), reshaping(self.softcap, self.score)
        rows, compute_type, (keys, value_width) = problem.rows, problem.compute_type, problem.v.shape[-2:]
        scale, modify = problem.scale(t, self.scale), masking(t, problem, self.mask, reshape)
        scores, _ = problem.scores(t, scale, modify, self.causal, self.key_length, self.dropout)
        dy, y = (incoming(t, given, (*rows, value_width), name) for given, name in ((self.dy, "dy"), (self.y, "y")))
        log_sum = self.log_sum
        if (log_sum := t.array("log_sum", log_sum)).shape != rows:
            raise InvalidArguments(f"log_sum has shape {log_sum.shape}; use what return_stats gives, of shape {rows}")
        operands = {"q": problem.q, "k": problem.k, "v": problem.v}
        if self.mask is not None:
            operands["mask"] = t.operand("mask", self.mask)
        outputs = destinations(output, wanted(("q", "k", "v") if self.wrt is None else self.wrt, list(operands)))
        if 0 in (*rows, keys, value_width):
            return _results(t, outputs, operands, {}, scale)

        shapes = {"v": scores.v.shape, "k": scores.k.shape, "q": (*rows, problem.q.shape[-1])}
        if self.mask is not None and operands["mask"].dtype is not BOOL:
            scores, log_sum = _refined(t, problem, scores, modify, log_sum)
            shapes |= {"mask": (*rows, keys)} if "mask" in outputs else {}
        sums = {name: View.dense(shape, compute_type) for name, shape in shapes.items()}
        offset = View.dense(rows, compute_type)
        store_sum(t, Output(), offset.insert(-1), y.value * dy.value, dy.shape)
        log_sum, offset = (problem.grouped(view.insert(-1)).at(-1, 0) for view in (log_sum, offset))
        slope = problem.by_query(keys, derivative(reshape(RESULT), RESULT))
        grouped = tuple(view if name in ("k", "v") else problem.grouped(view) for name, view in sums.items())
        t.add(
            AttentionGradients(
                scores, slope, problem.by_query(value_width, dy.value), log_sum, offset, grouped, compute_type
            )
        )
        return _results(t, outputs, operands, sums, scale)


attention = function(Attend)
