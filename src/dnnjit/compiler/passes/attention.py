"""A product, any formula, a softmax and another product become attention, which never holds the scores whole.

This runs after the element-wise rules, so it does not matter how the scale, the mask or the softmax were spelled.
"""

import math
from dataclasses import replace
from itertools import permutations
from typing import Any

from dnnjit.compiler.passes.flow import Flow, Step, in_buffer
from dnnjit.compiler.passes.indexing import all_carried, carried, is_anchor
from dnnjit.compiler.passes.merging import is_map, reduced_axes, substituted, value_at
from dnnjit.compiler.passes.roundings import read_back
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.functions import log
from dnnjit.expr.node import Expr, rewrite, walk
from dnnjit.expr.primitives import Rounding, at_least, at_most, equal, select
from dnnjit.ir.attention import LOG_SUM, Attention, Scores, expression
from dnnjit.ir.epilogue import RESULT, Epilogue, load, reduced
from dnnjit.ir.families import Contraction, Form, Nest, inputs_of


def _unguarded(value: Expr) -> Expr:
    """Without the two guards by which `safe_softmax` gives zeros for a row of -inf, if it has both."""
    sums, tops = [], []

    def rule(node: Expr) -> Expr | None:
        if node.op != "select" or (inner := node.args[2]).op != "reduce":
            return None
        if inner.payload == "sum" and node is at_least(inner, 1.0):
            sums.append(inner)
            return inner
        if node is select(equal(inner, -math.inf), 0.0, inner):
            tops.append(inner)
            return inner
        return None

    (plain,) = rewrite([value], rule)
    return plain if len(sums) == len(tops) == 1 else value


def _without_nan_guard(value: Expr) -> Expr:
    """P, where the value is P with 0 in place of each NaN. Any other value as it is."""
    kept = value.args[1] if value.op == "select" else value
    return kept if value is select(equal(kept, kept), kept, 0) else value


def _voided(score: Expr, compute_type: DType) -> Expr:
    """For `Attention.has_voids`. The largest number stands for the two scores that make a softmax NaN, and no other."""
    below = compute_type.largest * (1 - 2.0 ** -(compute_type.mantissa + 1))
    return select(score < math.inf, at_most(score, below), compute_type.largest)


def _softmax_operand(value: Expr, dtype: DType) -> Expr | None:
    """S, where the value is e^(S - max S) over the sum of that.

    Attention never holds the weights, so it cannot round them. It may leave out only the roundings that come from
    spelling a softmax in the weights' own type, and no conversion.
    """

    def bare(node: Expr) -> Expr:
        return node.args[0] if node.op == "rounded" and node.payload == Rounding(dtype, False) else node

    (value,) = map(bare, rewrite([value], lambda node: node.args[0] if node.op == "keep" else None))
    if value.op == "mul" and (inverse := bare(value.args[1])).op == "div" and inverse.args[0].op == "const":
        power, (one, total) = value.args[0], inverse.args
        if one.payload != 1:
            return None
    elif value.op == "div":
        power, total = value.args
    else:
        return None
    if bare(total) is not reduced("sum", power):
        return None
    if (power := bare(power)).op not in ("exp", "exp_nonpositive") or bare(power.args[0]).op != "sub":
        return None
    score, top = bare(power.args[0]).args
    is_shifted = bare(top) in (reduced("max", score), reduced("max_skipping_nan", score))
    return score if is_shifted and all(node.op != "reduce" for node in walk([score])) else None


def _is_plain_product(form: object) -> bool:
    if not isinstance(form, Contraction) or form.ends or form.scales or len(form.epilogue.values) > 1:
        return False
    # Constant weights are packed, which serves a product better.
    return all(view.dtype.is_float and view.size and not view.buffer.constant for view in (form.a, form.b))


def _without_statistics(form: Form) -> tuple[Any, View | None]:
    """A `safe_softmax` without its store of the log-sum-exp, and where that went. Any other form as it is."""
    if not isinstance(form, Nest) or len(form.epilogue.values) != 2:
        return form, None
    for (view, weights), (sums, value) in permutations(form.epilogue.stores()):
        guards = [node for node in walk([weights]) if node.op == "select" and node.args[2].op == "reduce"]
        if len(guards) == 2 and _unguarded(weights) is not weights:
            top, total = sorted(guards, key=lambda guard: guard.args[2].payload == "sum")
            if value is top + log(total):
                return replace(form, epilogue=Epilogue.of(form.epilogue.shape, [(view, weights)])), sums
    return form, None


def _private_producer(flow: Flow, view: View, reader: int, last: int) -> int | None:
    """The step whose one result only `reader` wants, if it can wait until step `last`."""
    number = flow.producer(view.buffer, reader)
    if number is None or not flow.is_private(view.buffer, number, reader):
        return None
    step = flow[number]
    outputs = _without_statistics(step.form)[0].epilogue.outputs
    is_whole = len(outputs) == 1 and is_anchor(outputs[0]) and outputs[0].dtype is view.dtype
    is_whole = is_whole and outputs[0].buffer is view.buffer
    is_steady = not any(number < each <= last for buffer in step.reads for each in flow.writers(buffer))
    return number if is_whole and is_steady else None


def _modification(first: Contraction, softmax: Nest, weights: View) -> tuple[Epilogue, View] | None:
    """The score as a formula of the first product, and where that was stored, both with the axes of `weights`."""
    ((anchor, value),), axes = softmax.epilogue.stores(), reduced_axes(softmax)
    plain = _without_nan_guard(value)
    if not axes or len(axes) > 1 or (score := _softmax_operand(_unguarded(plain), anchor.dtype)) is None:
        return None
    score = score if plain is value else _voided(score, softmax.compute_type)
    if not anchor.dtype.is_float or anchor.dtype.bits < 16:
        return None
    if (softmax.epilogue.shape[axes[0]], anchor.strides[axes[0]]) != (weights.shape[-1], weights.strides[-1]):
        return None
    epilogue, (stored,) = expression(anchor.shape, score), first.epilogue.outputs
    if (views := all_carried(epilogue.views, anchor, weights)) is None:
        return None
    places = {view for view in views if view.buffer is stored.buffer}
    if len(places) != 1 or (place := places.pop()).dtype is not stored.dtype:
        return None
    if (product := value_at(first.epilogue, place)) is None:
        return None
    known = {place: read_back(product, stored.dtype, first.compute_type)}
    stores = substituted(replace(epilogue, views=tuple(views)).stores(), frozenset([stored.buffer]), known)
    return None if stores is None else (expression(weights.shape, stores[0][1]), place)


def _factors(first: Contraction, place: View) -> tuple[View, View] | None:
    """q and k, with the batch axes of `place`, which must keep the product's rows and columns apart."""
    stored, k_size = first.epilogue.outputs[0], first.a.shape[-1]
    rows = first.a.at(-1, 0).insert(-1).broadcast(stored.shape)
    columns = first.b.at(-2, 0).insert(-2).broadcast(stored.shape)
    sides = list(zip(all_carried((rows, columns), stored, place) or (), (first.a.strides[-1], first.b.strides[-2])))

    def with_k_size(view: View, step: int) -> View:
        return view.restride((*view.shape, k_size), (*view.strides, step))

    for (q, q_step), (k, k_step) in permutations(sides, 2):  # the scores may have been computed transposed
        if not q.strides[-1] and not k.strides[-2]:
            return with_k_size(q.at(-1, 0), q_step), with_k_size(k.at(-2, 0), k_step)
    return None


def _is_scaling(epilogue: Epilogue) -> bool:
    """Whether it multiplies one array by one number."""
    (value,) = epilogue.values
    return (
        value.op == "mul"
        and not any(arg.args for arg in value.args)
        and sum(any(v.strides) for v in epilogue.inputs) == 1
    )


def _source(flow: Flow, view: View, last: int, through_copies: bool = False) -> Epilogue:
    """The elements as a formula: that of a map which only scaled them, if its inputs are unchanged at step `last`."""
    stored, number = expression(view.shape, load(view)), flow.producer(view.buffer, last)
    if number is None or len(flow.writers(view.buffer)) > 1 or not is_map(form := flow[number].form):
        return stored
    epilogue, anchor = form.epilogue, form.epilogue.outputs[0]
    if (
        len(epilogue.values) > 1
        or any(each.dtype is not view.dtype for each in epilogue.views)
        or not is_anchor(anchor)
    ):
        return stored
    if not _is_scaling(epilogue) and not (through_copies and epilogue.values[0].op == "load"):
        return stored
    if any(number <= each <= last for source in epilogue.inputs for each in flow.writers(source.buffer)):
        return stored
    if (value := value_at(epilogue, view)) is None or (
        found := read_back(value, view.dtype, form.compute_type)
    ) is None:
        return stored
    return expression(view.shape, found)


def _shared_heads(flow: Flow, k: View, v: View, last: int) -> tuple[int, Epilogue, Epilogue]:
    """How many neighbouring heads have the same keys and values, and those without the repeats."""
    heads = k.shape[-3]
    for group in (n for n in range(heads, 1, -1) if heads % n == 0):
        sides = [_source(flow, view.split(-3, heads // group, group), last, through_copies=True) for view in (k, v)]
        if not any(view.strides[-3] for side in sides for view in side.inputs):
            keys, values = (side.map(lambda view: view.at(-3, 0)) for side in sides)
            return group, keys, values
    return 1, _source(flow, k, last), expression(v.shape, load(v))


def _attention(flow: Flow, numbers: tuple[int, int, int]) -> Attention | None:
    first, softmax, second = (_without_statistics(flow[number].form)[0] for number in numbers)
    if (
        not _is_plain_product(first)
        or not first.compute_type is softmax.compute_type is second.compute_type
        or not is_anchor(second.a)
    ):
        return None
    found = _modification(first, softmax, second.a)
    if found is None or (factors := _factors(first, found[1])) is None:
        return None
    group, k, v = _shared_heads(flow, factors[1].insert(0), second.b.insert(0), numbers[-1])

    def grouped(epilogue: Epilogue) -> Epilogue:
        return epilogue.map(lambda view: view.insert(0).split(-3, k.shape[-3], group))

    modify, no_dropout = grouped(found[0]), grouped(expression(second.a.shape, RESULT))
    scores = Scores(grouped(_source(flow, factors[0], numbers[-1])), k, v, modify, no_dropout, None, None)
    (weights,) = softmax.epilogue.values
    keeps_nan, has_voids = _unguarded(weights) is weights, _without_nan_guard(weights) is not weights
    form = Attention(scores, grouped(second.epilogue), second.compute_type, keeps_nan and not has_voids, has_voids)
    written = flow.memory(second.epilogue.outputs[0].buffer)
    return None if any(flow.memory(view.buffer) is written for view in form.operands) else form


def _with_statistics(flow: Flow, form: Attention, middle: int, last: int) -> tuple[Attention, Nest] | None:
    """The attention with its log-sum-exp, to stand at `middle`, and the map that then stores it as the softmax did."""
    (softmax, sums), second = _without_statistics(flow[middle].form), flow[last]
    assert sums is not None
    rivals = flow.readers(sums.buffer) | flow.writers(sums.buffer)
    if any(middle < number <= last for number in rivals) or not flow.can_cross(second, middle, last):
        return None
    if len(form.epilogue.outputs) > 1 or not form.epilogue.outputs[0].size:
        return None
    if (place := carried(sums, softmax.epilogue.outputs[0], second.form.a)) is None:
        return None
    rows, log_sum = place.shape[:-1], View.dense(form.epilogue.shape[:-1], form.compute_type)
    epilogue = Epilogue.of(form.epilogue.shape, [*form.epilogue.stores(), (log_sum.insert(-1), LOG_SUM)])
    value = load(in_buffer(View.dense(rows, form.compute_type), log_sum.buffer))
    store = place.at(-1, 0), select(equal(value, -math.inf), 0.0, value)  # a masked row's is 0 there
    return replace(form, epilogue=epilogue), Nest(Epilogue.of(rows, [store]), form.compute_type)


def form_attention(flow: Flow) -> None:
    for last, step in flow:
        if not _is_plain_product(step.form):
            continue
        weights = step.form.a
        if sum(view.buffer is weights.buffer for view in inputs_of(step.form)) > 1:
            continue
        if weights.buffer in flow.converted and weights.dtype is not step.form.compute_type:
            continue
        middle = _private_producer(flow, weights, last, last)
        if middle is None or not isinstance(flow[middle].form, Nest):
            continue
        for view in flow[middle].form.epilogue.inputs:
            first = _private_producer(flow, view, middle, last)
            if first is None or not (form := _attention(flow, (first, middle, last))):
                continue
            names = flow[first].names + flow[middle].names + step.names
            if len(flow[middle].writes) == 1:
                flow.put(middle, None)
                flow.put(last, Step.of(form, names))
            elif forms := _with_statistics(flow, form, middle, last):
                flow.put(last, Step.of(forms[1], flow[middle].names[-1:]))
                flow.put(middle, Step.of(forms[0], names))
            else:
                continue
            flow.put(first, None)
            break
