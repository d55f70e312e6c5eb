"""The checked operands of attention, and its scores as formulas."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, sqrt

from dnnjit.core.dtypes import BOOL, F32, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import Shape, View
from dnnjit.expr.functions import tanh
from dnnjit.expr.node import Expr, lift, number
from dnnjit.ir.attention import LOG_SUM, RUN_UNIT, Attention, Scores, expression
from dnnjit.ir.epilogue import NOWHERE, RESULT, Epilogue, Store
from dnnjit.ops.dropout import dropped
from dnnjit.ops.indexing import integers
from dnnjit.ops.operands import Operand, Trace, broadcast_shape, fitted, float_precision, result_type
from dnnjit.ops.options import as_real, describe
from dnnjit.ops.output import Output, choose, order_like, unary

Modification = Callable[[Expr], Expr]  # of a score; its operands broadcast to (..., heads, queries, keys)
ALIGNMENTS = ("top_left", "bottom_right")


@dataclass(frozen=True)
class AttentionProblem:
    """Checked operands. Arrays of two dimensions count as one head."""

    q: Operand
    k: Operand
    v: Operand
    outer: Shape  # the batch, and the heads of k and v
    group: int

    @staticmethod
    def of(t: Trace, *given: object) -> "AttentionProblem":
        q, k, v = operands = [t.operand(name, operand) for name, operand in zip("qkv", given)]
        for operand in operands:
            if len(operand.shape) < 2 or not (operand.dtype and operand.dtype.is_float):
                found = f"{operand.shape} in {operand.dtype}" if operand.dtype else "a number"
                raise InvalidArguments(f"{operand.name} is {found}; use floats or a Quantized, (..., tokens, width)")
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
            raise InvalidArguments(f"{shapes}; q and k must have one width, and k and v one number of tokens")
        *batch, shared = broadcast_shape(("the heads of k", k.shape[:-2] or (1,)), ("v", v.shape[:-2]))
        batch_shape = broadcast_shape(("the batches of q", q.shape[:-3]), ("k and v", tuple(batch)))
        heads = q.shape[-3] if q.shape[:-2] and q.shape[-3] != 1 else shared
        if heads % shared if shared else heads:
            raise InvalidArguments(f"q has {heads} heads, but k and v have {shared}; use a multiple of theirs")
        return AttentionProblem(q, k, v, (*batch_shape, shared), heads // shared if shared else 1)

    @property
    def rows(self) -> Shape:
        """The result's shape without its width."""
        rank = max(len(operand.shape) for operand in (self.q, self.k, self.v))
        return (*self.outer[:-1], self.outer[-1] * self.group, self.q.shape[-2])[1 - rank :]

    @property
    def dtype(self) -> DType:
        return result_type(self.q, self.k, self.v)

    @property
    def compute_type(self) -> DType:
        return float_precision(self.dtype)

    def grouped(self, view: View) -> View:
        """A view of (*rows, n) with its heads as two axes."""
        return (view if view.rank > 2 else view.insert(0)).split(-3, self.outer[-1], self.group)

    def by_query(self, width: int, value: Expr) -> Epilogue:
        return expression((*self.rows, width), value).map(self.grouped)

    def _by_key(self, t: Trace, operand: Operand) -> Epilogue:
        """Scales for groups of a row's columns are read where they are, since a cache is too large to repeat them."""
        shape = (*self.outer, *operand.shape[-2:])

        def direct(view: View) -> View:
            found = t.repeated.get(view.buffer)
            if not found or list(found.lengths) != [found.wide.rank - 1]:
                return view
            (length,) = found.lengths.values()
            if length % RUN_UNIT or shape[-1] % length:
                return view
            return found.source.broadcast((*shape[:-1], shape[-1] // length))

        return expression(shape, operand.value).map(direct)

    def scale(self, t: Trace, given: object) -> Expr:
        if given is None:
            return number(1 / sqrt(self.q.shape[-1] or 1))
        scale = t.operand("scale", given)
        if any(n != 1 for n in scale.shape):
            raise InvalidArguments(f"scale is {describe(given)}; use a number, or a 0-d array")
        return fitted(scale, (*self.rows, 1))

    def scores(
        self, t: Trace, scale: Expr, modify: Modification, causal: object, key_length: object, dropout: object
    ) -> tuple[Scores, list[Store]]:
        """Also gives the store of dropout's mask, if one is wanted."""
        shape = (*self.rows, self.k.shape[-2])
        kept, mask = (RESULT, []) if dropout is None else dropped(t, dropout, RESULT, View(NOWHERE, F32, shape, ()))
        k, v = (self._by_key(t, operand) for operand in (self.k, self.v))
        q = self.by_query(self.q.shape[-1], self.q.value * scale)
        changes = (self.by_query(shape[-1], value) for value in (modify(RESULT), kept))
        return Scores(q, k, v, next(changes), next(changes), _alignment(causal), self._length(t, key_length)), mask

    def _length(self, t: Trace, given: object) -> View | None:
        if given is None:
            return None
        length, batch = integers(t, "key_length", given), self.outer[:-1]
        if length.size != 1 and length.shape != batch:
            raise InvalidArguments(f"key_length has shape {length.shape}; use one number, or the batch's shape {batch}")
        return (length.restride((), ()) if length.size == 1 else length.insert(-1)).broadcast(self.outer)


def _alignment(causal: object) -> str | None:
    if isinstance(causal, str) and causal in ALIGNMENTS:
        return causal
    if not isinstance(causal, int) or causal not in (0, 1):
        raise InvalidArguments(f"causal is {describe(causal)}; use False, True, 'top_left' or 'bottom_right'")
    return "top_left" if causal else None


def reshaping(softcap: float | None, score: object) -> Modification:
    """The user's formula, and then the cap."""
    if softcap is not None and not 0 < as_real("softcap", softcap) < inf:
        raise InvalidArguments(f"softcap is {softcap}; use a positive number, or None")
    if score is not None and not isinstance(score, Expr):
        raise InvalidArguments(f"score is {describe(score)}; use a formula of dnnjit.formulas.X")

    def reshape(value: Expr) -> Expr:
        value = value if score is None else unary(score, value)
        return value if softcap is None else tanh(value * number(1 / softcap)) * number(softcap)

    return reshape


def masking(t: Trace, problem: AttentionProblem, given: object, before: Modification) -> Modification:
    if given is None:
        return before
    mask = t.operand("mask", given)
    value = fitted(mask, (*problem.rows, problem.k.shape[-2]))
    if mask.dtype is BOOL:
        return lambda score: choose(value, before(score), lift(-inf))
    if mask.dtype and not mask.dtype.is_float:
        raise InvalidArguments(f"mask has type {mask.dtype}; use bool to choose keys, or floats to add to the scores")
    return lambda score: before(score) + value


def log_sums(t: Trace, problem: AttentionProblem, scores: Scores) -> View:
    """Each query's log-sum-exp alone, from a pass over one column of zeros."""
    unused, log_sum = (View.dense((*problem.rows, 1), problem.compute_type) for _ in range(2))
    epilogue = Epilogue.of(unused.shape, [(unused, RESULT), (log_sum, LOG_SUM)]).map(problem.grouped)
    zeros, plain = expression((*scores.v.shape[:-1], 1), lift(0.0)), expression(scores.dropout.shape, RESULT)
    t.add(Attention(replace(scores, v=zeros, dropout=plain), epilogue, problem.compute_type))
    return log_sum.at(-1, 0)


def attend(
    t: Trace,
    output: Output,
    problem: AttentionProblem,
    scale: object,
    modify: Modification,
    causal: object = False,
    key_length: object = None,
    return_stats: bool = False,
) -> View | tuple[View, View]:
    """With any `modify` between the scaled product and the softmax. `output`'s dropout acts on the weights."""
    scores, masks = problem.scores(t, problem.scale(t, scale), modify, causal, key_length, output.dropout)
    shape = (*problem.rows, problem.v.shape[-1])
    view = output.view(shape, problem.dtype, order_like(problem.q, len(shape)))
    stores = replace(output, dropout=None).stores(t, RESULT, view)
    log_sum = View.dense(problem.rows, problem.compute_type)
    if return_stats and not shape[-1]:
        return view, log_sums(t, problem, scores)
    epilogue = Epilogue.of(shape, [*stores, (log_sum.insert(-1), LOG_SUM)] if return_stats else stores)
    t.add(Attention(scores, epilogue.map(problem.grouped), problem.compute_type))
    if masks:
        t.map(masks[0][0].shape, masks)
    return (view, log_sum) if return_stats else view
