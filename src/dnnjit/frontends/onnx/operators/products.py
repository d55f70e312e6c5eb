"""Matrix products."""

from functools import partial, reduce
from math import prod

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments
from dnnjit.frontends.common.types import Maybe
from dnnjit.frontends.onnx.conversions import compute_type, converted, widened
from dnnjit.frontends.onnx.operators.elementwise import arithmetic
from dnnjit.frontends.onnx.rules import INTERNAL, NodeInfo, as_type, is_float, rule
from dnnjit.frontends.tracing.values import Tracer


def _product(node: NodeInfo, a: Tracer, b: Tracer) -> Tracer:
    """The product in the compute type, so that it is neither rounded nor wrapped yet."""
    return dj.matmul(node.as_quantized(a), node.as_quantized(b), out_dtype=compute_type(a))


@rule("MatMul")
def matmul(node: NodeInfo, a: Tracer, b: Tracer) -> Tracer:
    if not is_float(a):
        return as_type(_product(node, a, b), a.dtype)
    return dj.matmul(node.as_quantized(a), node.as_quantized(b), out_dtype=a.dtype)


@rule(f"{INTERNAL}ScaledMatMul")
def scaled_matmul(node: NodeInfo, a: Tracer, s: Tracer, b: Tracer, t: Tracer) -> Tracer:
    """Only sessions that an earlier release pickled have this node."""
    return matmul(node, arithmetic(node, a, s, "mul"), arithmetic(node, b, t, "mul"))


def _times(x: Tracer, factor: float) -> Tracer:
    """Integers stay exact under a whole factor."""
    return x if factor == 1 else x * (int(factor) if not is_float(x) and factor % 1 == 0 else factor)


@rule("Gemm")
def gemm(
    node: NodeInfo, a: Tracer, b: Tracer, c: Maybe = None,
    *, alpha: float = 1.0, beta: float = 1.0, transa: int = 0, transb: int = 0,
) -> Tracer:  # fmt: skip
    if a.ndim != 2 or not is_float(a):
        y = _times(_product(node, a.mT if transa and a.ndim > 1 else a, b.mT if transb else b), alpha)
        return converted(y if c is None or not beta else y + _times(widened(c), beta), a.dtype)
    gemm = partial(dj.gemm, alpha=alpha, beta=0 if c is None else beta, trans_a=bool(transa), trans_b=bool(transb))
    return gemm(node.as_quantized(a), node.as_quantized(b), c, out_dtype=a.dtype)


@rule("com.microsoft.FusedMatMul")
def fused_matmul(
    node: NodeInfo, a: Tracer, b: Tracer,
    *, alpha: float = 1.0, transa: int = 0, transb: int = 0, transbatcha: int = 0, transbatchb: int = 0,
) -> Tracer:  # fmt: skip
    def oriented(x: Tracer, batches_follow: int, is_transposed: int) -> Tracer:
        x = x.transpose(*range(1, x.ndim - 1), 0, x.ndim - 1) if batches_follow else x
        return x.mT if is_transposed and x.ndim > 1 else x

    y = _product(node, oriented(a, transbatcha, transa), oriented(b, transbatchb, transb))
    return as_type(_times(y, alpha), a.dtype)


@rule("com.microsoft.MatMulNBits")
def n_bit_matmul(
    node: NodeInfo, x: Tracer, w: Tracer, scales: Tracer, zero_points: Maybe = None, order: Maybe = None,
    bias: Maybe = None,
    *, k: int, n: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Tracer:  # fmt: skip
    """Loading has put the scales and zero points into `w`."""
    return dj.matmul(x, node.as_quantized(w), bias, out_dtype=x.dtype)


Label = str | int  # a letter, or the number of an axis under an ellipsis
Term = tuple[Tracer, list[Label]]  # an operand of Einsum, with a label for each axis


def _labels(text: str, spanned: int) -> list[Label]:
    """An ellipsis stands for axes that are numbered from the right."""
    before, dots, after = text.partition("...")
    return [*before, *(range(-spanned, 0) if dots else ()), *after]


def _arranged(term: Term, *groups: list[Label]) -> Tracer:
    """With one axis for each group of labels, and summed over the others."""
    (x, labels), kept = term, [label for group in groups for label in group]
    if summed := [axis for axis, label in enumerate(labels) if label not in kept]:
        x, labels = widened(x).sum(summed), [label for label in labels if label in kept]
    extents = dict(zip(labels, x.shape))
    shape = [prod(extents[label] for label in group) for group in groups]
    return x.transpose([labels.index(label) for label in kept]).reshape(shape)


def _without_repeats(x: Tracer, labels: list[Label]) -> Term:
    """The diagonal, for each label that comes twice."""
    for label in labels:
        if labels.count(label) > 1:
            first, second = [axis for axis, each in enumerate(labels) if each == label][:2]
            others = [axis for axis in range(x.ndim) if axis not in (first, second)]
            flat = x.transpose(*others, first, second).reshape(*(x.shape[a] for a in others), x.shape[first] ** 2)
            return _without_repeats(flat[..., :: x.shape[first] + 1], [*(labels[a] for a in others), label])
    return x, labels


@rule("Einsum")
def einsum(node: NodeInfo, *operands: Tracer, equation: str) -> Tracer:
    """From left to right, each pair as one batch of matrix products."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts, extents = left.split(","), dict[Label, int]()
    terms = [(x, _labels(text, x.ndim - len(text) + 3)) for x, text in zip(operands, texts, strict=True)]
    for x, labels in terms:
        for label, n in zip(labels, x.shape, strict=True):
            if n != 1 and extents.get(label, 1) not in (1, n):
                raise InvalidArguments(f"the axes labelled {label} have the sizes {extents[label]} and {n}")
            extents[label] = extents.get(label, 1) if n == 1 else n
    terms = [_without_repeats(x.broadcast_to([extents[label] for label in labels]), labels) for x, labels in terms]
    once = sorted(label for label in set(left) - set(",.") if left.count(label) == 1)
    wanted = _labels(right if arrow else "..." + "".join(once), sum(isinstance(label, int) for label in extents))

    def contracted(a: Term, number: int) -> Term:
        b, later = terms[number], {*wanted, *(label for _, labels in terms[number + 1 :] for label in labels)}
        batch, summed = ([s for s in a[1] if s in b[1] and (s in later) == is_kept] for is_kept in (True, False))
        rows, columns = ([s for s in own[1] if s not in other[1] and s in later] for own, other in ((a, b), (b, a)))
        y = _product(node, _arranged(a, batch, rows, summed), _arranged(b, batch, summed, columns))
        labels = batch + rows + columns
        return y.reshape([extents[label] for label in labels]), labels

    if 0 in extents.values():  # a sum of no terms, which no operand's NaN reaches
        return dj.full([extents[label] for label in wanted], 0, out_dtype=operands[0].dtype)
    result = reduce(contracted, range(1, len(terms)), terms[0])
    return as_type(_arranged(result, *([label] for label in wanted)), operands[0].dtype)
