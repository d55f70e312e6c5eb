"""Matrix products."""

from functools import reduce
from math import prod
from typing import Any

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.interop.onnx.rules import INTERNAL, RULES, Call, Value, as_type, is_real, rule


@rule("MatMul")
def matmul(node: Call, a: Value, b: Value) -> Value:
    return dj.matmul(node.narrow(a), node.narrow(b), out_dtype=a.dtype)


@rule(f"{INTERNAL}ScaledMatMul")
def scaled_matmul(node: Call, *factors: Value) -> Value:
    """(a * s) @ (b * t). Where s and t are single numbers they move past the product, so a and b are not copied."""
    (a, s), (b, t) = (sorted(pair, key=lambda x: -x.ndim) for pair in (factors[:2], factors[2:]))
    if all(scale.size == 1 and scale.ndim < 2 <= x.ndim and x.dtype == "float32" for x, scale in ((a, s), (b, t))):
        return matmul(node, a, b) * (s * t)
    return matmul(node, RULES["Mul"].function(node, a, s), RULES["Mul"].function(node, b, t))


@rule("Gemm")
def gemm(
    node: Call,
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: int = 0,
    transb: int = 0,
) -> Value:
    if a.ndim != 2:
        y = matmul(node, a.mT if transa and a.ndim > 1 else a, b.mT if transb else b) * alpha
        return y if c is None or not beta else y + c * beta
    options: dict[str, Any] = {"trans_a": bool(transa), "trans_b": bool(transb), "beta": 0 if c is None else beta}
    return dj.gemm(node.narrow(a), node.narrow(b), c, alpha=alpha, out_dtype=a.dtype, **options)


@rule("com.microsoft.FusedMatMul")
def fused_matmul(
    node: Call,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
) -> Value:
    def oriented(x: Value, batches_follow: int, is_transposed: int) -> Value:
        x = x.transpose(*range(1, x.ndim - 1), 0, x.ndim - 1) if batches_follow else x
        return x.mT if is_transposed and x.ndim > 1 else x

    y = matmul(node, oriented(a, transbatcha, transa), oriented(b, transbatchb, transb))
    return y if alpha == 1 else y * alpha


@rule("com.microsoft.MatMulNBits")
def narrow_matmul(
    node: Call,
    x: Value,
    w: Value,
    scales: Value,
    zero_points: Value = None,
    order: Value = None,
    bias: Value = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """Loading has put the scales and zero points into `w`."""
    return dj.matmul(x, node.narrow(w), bias, out_dtype=x.dtype)


Term = tuple[Value, list[Any]]  # an operand of Einsum, with a label for each axis


def _labels(text: str, spanned: int) -> list[Any]:
    """An ellipsis stands for axes that are numbered from the right."""
    before, dots, after = text.partition("...")
    return [*before, *(range(-spanned, 0) if dots else ()), *after]


def _arranged(term: Term, *groups: list[Any]) -> Value:
    """With one axis for each group of labels, and summed over the others."""
    (x, labels), kept = term, [label for group in groups for label in group]
    if summed := [axis for axis, label in enumerate(labels) if label not in kept]:
        x, labels = x.sum(summed), [label for label in labels if label in kept]
    extents = dict(zip(labels, x.shape))
    return x.transpose([labels.index(label) for label in kept]).reshape(
        [prod(map(extents.__getitem__, g)) for g in groups]
    )


def _without_repeats(x: Value, labels: list[Any]) -> Term:
    """The diagonal, for each label that comes twice."""
    for label in labels:
        if labels.count(label) > 1:
            first, second = [axis for axis, each in enumerate(labels) if each == label][:2]
            others = [axis for axis in range(x.ndim) if axis not in (first, second)]
            flat = x.transpose(*others, first, second).reshape(*(x.shape[a] for a in others), x.shape[first] ** 2)
            return _without_repeats(flat[..., :: x.shape[first] + 1], [*(labels[a] for a in others), label])
    return x, labels


@rule("Einsum")
def einsum(node: Call, *operands: Value, equation: str) -> Value:
    """From left to right, each pair as one batch of matrix products."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not all(map(is_real, operands)):
        raise Unimplemented("the operands are integers; use a float type")
    texts, extents = left.split(","), dict[Any, int]()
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
        batch, depth = ([s for s in a[1] if s in b[1] and (s in later) == is_kept] for is_kept in (True, False))
        rows, columns = ([s for s in own[1] if s not in other[1] and s in later] for own, other in ((a, b), (b, a)))
        y, labels = _arranged(a, batch, rows, depth) @ _arranged(b, batch, depth, columns), batch + rows + columns
        return y.reshape([extents[label] for label in labels]), labels

    result = reduce(contracted, range(1, len(terms)), terms[0])
    return as_type(_arranged(result, *([label] for label in wanted)), operands[0].dtype)
