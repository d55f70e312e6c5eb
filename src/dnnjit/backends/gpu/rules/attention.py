"""Attention and its gradients, a band of queries at a time, so that memory grows only in proportion to the keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf, prod

from dnnjit.backends.gpu.elements import Write, evaluated, fold, read, write, written
from dnnjit.backends.gpu.indexing import ZERO, Index, argument, both, digits, where
from dnnjit.backends.gpu.kernels import COLUMN, ROW
from dnnjit.backends.gpu.rules.contracting import Finish, GemmInput, ImplicitGemm, Loader, launch
from dnnjit.backends.gpu.rules.nests import check_range, lanes_for
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.core.dtypes import DType
from dnnjit.core.view import Shape, View
from dnnjit.expr import functions
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import equal, select
from dnnjit.ir.attention import LOG_SUM, Attention, AttentionGradients, Scores
from dnnjit.ir.epilogue import RESULT, Epilogue
from dnnjit.ir.families import Nest

BAND = 256  # queries of each head whose scores are held at once


@dataclass(frozen=True)
class _Band:
    """An index here is (*outer, group, query within the band, key or column)."""

    schedule: Schedule
    scores: Scores
    compute_type: DType
    first: Expr
    shape: Shape  # of its scores

    def absolute(self, index: Index) -> list[Expr]:
        """With the query counted from the very first."""
        return [*index[:-2], self.first + index[-2], index[-1]]

    def value(self, epilogue: Epilogue, index: Index, result: Expr = RESULT) -> Expr:
        return evaluated(epilogue, self.compute_type, self.absolute(index), {RESULT: result})[0]

    def element(self, keys: Epilogue, index: Index) -> Expr:
        """Of k or v, which have no axis of queries."""
        return evaluated(keys, self.compute_type, index, {})[0]

    def length(self, index: Index) -> Expr:
        lengths = self.scores.length
        return read(lengths, index[: lengths.rank], integer=True) if lengths else argument(self.shape[-1])

    def sees(self, index: Index) -> Expr:
        (query, key), length, causal = self.absolute(index)[-2:], self.length(index), self.scores.causal
        last = query + length - argument(self.scores.q.shape[-2]) if causal == "bottom_right" else query
        return both(*([key < length] if self.scores.length else []), *([key <= last] if causal else []))

    @property
    def hides(self) -> bool:
        return bool(self.scores.causal or self.scores.length)

    def against_keys(self, queries: Epilogue, keys: Epilogue, finish: Finish) -> None:
        """queries @ keys.T"""
        a = GemmInput(lambda i, t: self.value(queries, [*i[:-1], *t]), self.compute_type, True)
        b = GemmInput(lambda i, t: self.element(keys, [*i[:-3], i[-1], *t]), self.compute_type, True)
        self._launch(ImplicitGemm.of("attention", self.shape, 2, queries.shape[-1:], a, b, self.compute_type), finish)

    def over_keys(self, weights: View, keys: Epilogue, finish: Finish) -> None:
        """weights @ keys"""
        a = GemmInput(lambda i, t: read(weights, [*i[:-1], *t]), self.compute_type, True)
        b = GemmInput(lambda i, t: self.element(keys, [*i[:-3], *t, i[-1]]), self.compute_type, False)
        shape = (*self.shape[:-1], keys.shape[-1])
        gemm = ImplicitGemm.of("attention", shape, 2, self.shape[-1:], a, b, self.compute_type)
        self._launch(gemm, finish, lambda i, t: self.sees([*i[:-1], *t]))

    def over_queries(self, weights: View, queries: Epilogue, total: View) -> None:
        """total += weights.T @ queries"""
        a = GemmInput(lambda i, t: read(weights, [*i[:-2], *t, i[-2]]), self.compute_type, False)
        b = GemmInput(lambda i, t: self.value(queries, [*i[:-2], *t, i[-1]]), self.compute_type, False)

        def finish(index: Index, part: Expr) -> list[Write]:
            return [write(total, index, read(total, index) + part)]

        gemm = ImplicitGemm.of("attention", total.shape, 1, self.shape[-3:-1], a, b, self.compute_type)
        self._launch(gemm, finish, lambda i, t: self.sees([*i[:-2], *t, i[-2]]))

    def _launch(self, gemm: ImplicitGemm, finish: Finish, sees: Loader | None = None) -> None:
        launch(self.schedule, replace(gemm, present=sees if self.hides else None), finish, range(len(gemm.shape)))


def check_length(schedule: Schedule, scores: Scores) -> None:
    if scores.length:
        check_range(schedule, scores.length, *scores.allowed)


def _bands(schedule: Schedule, scores: Scores, compute_type: DType) -> Iterator[_Band]:
    *heads, queries, keys = scores.modify.shape
    for first in range(0, queries, BAND):
        yield _Band(schedule, scores, compute_type, argument(first), (*heads, min(BAND, queries - first), keys))


def attention_rule(schedule: Schedule, form: Attention) -> None:
    check_length(schedule, form.scores)
    for band in _bands(schedule, form.scores, form.compute_type):
        _attend(band, form)


def normalized(form: Attention, weighted: Expr, largest: Expr, total: Expr) -> Expr:
    """A query's result, from its sum of weighted values, its largest score and its sum of weights."""
    if form.has_voids:
        return select(equal(total, 0) | equal(largest, form.compute_type.largest), weighted * 0, weighted / total)
    return weighted / total if form.keeps_nan else select(equal(total, 0), 0, weighted / total)


def _attend(band: _Band, form: Attention) -> None:
    scores, (*heads, keys) = form.scores, band.shape
    weights, most, total = (View.dense(shape, form.compute_type) for shape in (band.shape, heads, heads))

    def scored(index: Index, product: Expr) -> list[Write]:
        return [write(weights, index, where(band.sees(index), band.value(scores.modify, index, product), -inf))]

    band.against_keys(scores.q, scores.k, scored)
    row = digits(ROW, heads)
    score = read(weights, [*row, COLUMN])
    largest = fold("max_skipping_nan", COLUMN, ZERO, argument(keys), score)
    shift = select(equal(largest, -inf), 0, largest)
    weight = functions.exp(score - shift)
    writes = [write(most, row, shift), write(total, row, fold("sum", COLUMN, ZERO, argument(keys), weight))]
    if keys:
        writes.append(write(weights, [*row, COLUMN], band.value(scores.dropout, [*row, COLUMN], weight)))
    lanes = lanes_for(prod(heads), keys, True)
    band.schedule.map("softmax", form.compute_type, writes, prod(heads), max(keys, 1), lanes)

    def finish(index: Index, weighted: Expr) -> list[Write]:
        top, divisor = read(most, index[:-1]), read(total, index[:-1])
        result, log_sum = normalized(form, weighted, top, divisor), top + functions.log(divisor)
        return written(form.epilogue, form.compute_type, band.absolute(index), {RESULT: result, LOG_SUM: log_sum})

    band.over_keys(weights, scores.v, finish)


def attention_gradients_rule(schedule: Schedule, form: AttentionGradients) -> None:
    check_length(schedule, form.scores)
    for view in form.gradients[:2]:
        schedule.add(Nest.fill(view, 0.0, form.compute_type))
    for band in _bands(schedule, form.scores, form.compute_type):
        _differentiate(band, form)


def _differentiate(band: _Band, form: AttentionGradients) -> None:
    scores, (dv, dk, dq, *d_scores) = form.scores, form.gradients
    products, weights, slopes = (View.dense(band.shape, form.compute_type) for _ in range(3))
    band.against_keys(scores.q, scores.k, lambda index, product: [write(products, index, product)])

    def weighed(index: Index, d_weight: Expr) -> list[Write]:
        product, query = read(products, index), band.absolute(index)[:-1]
        score = band.value(scores.modify, index, product)
        counts = both(band.sees(index), ~equal(score, -inf))
        weight = functions.exp(score - read(form.log_sum, query))
        d_score = weight * (band.value(scores.dropout, index, d_weight) - read(form.offset, query))
        return [
            write(weights, index, where(counts, band.value(scores.dropout, index, weight), 0)),
            write(slopes, index, where(counts, d_score * band.value(form.slope, index, product), 0)),
            *(write(view, band.absolute(index), where(counts, d_score, 0)) for view in d_scores),
        ]

    band.against_keys(form.dy, scores.v, weighed)
    band.over_queries(weights, form.dy, dv)
    band.over_queries(slopes, scores.q, dk)
    band.over_keys(slopes, scores.k, lambda index, total: [write(dq, band.absolute(index), total)])
