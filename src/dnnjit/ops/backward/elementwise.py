"""Gradients of the element-wise operations, and of post-ops."""

from collections.abc import Callable, Sequence
from typing import Any

from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View
from dnnjit.expr.derivatives import along, derivative, gradient, gradient_from_result
from dnnjit.expr.node import Expr, X, lift, rewrite
from dnnjit.expr.primitives import equal, select
from dnnjit.ops.arithmetic import ON_REALS
from dnnjit.ops.dropout import thinned
from dnnjit.ops.epilogue import BINARY, STOCHASTIC, Output, choose, post_op_list, unary
from dnnjit.ops.gradients import incoming, store_sums, wanted
from dnnjit.ops.operands import Operand, Trace, broadcast_shape, precision
from dnnjit.ops.options import as_flag

ZERO = lift(0.0)
SHIFTS = ("add", "sub", "sum", "linear")  # the post-ops whose gradients depend on no value


def _greater(dy: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A tie shares dy, as in PyTorch."""
    share = select(equal(a, b), dy * 0.5, dy)
    return select(a < b, 0.0, share), select(b < a, 0.0, share)


# The gradients of a and b, from dy, a and b. Those of a comparison or a rounded quotient are 0.
_PAIRS: dict[str, Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]] = {
    "add": lambda dy, a, b: (dy, dy),
    "sub": lambda dy, a, b: (dy, -dy),
    "mul": lambda dy, a, b: (dy * b, dy * a),
    "div": lambda dy, a, b: (dy / b, -(dy / b) * (a / b)),
    "max": _greater,
    "min": lambda dy, a, b: _greater(dy, b, a),
    "prelu": lambda dy, x, w: (select(x > 0, dy, dy * w), select(x > 0, 0.0, dy * x)),
}


def _pair(name: str, dy: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    if name in _PAIRS:
        return _PAIRS[name](dy, a, b)
    if name not in ("pow", "mod", "fmod"):
        return ZERO, ZERO
    first, second = Expr("a"), Expr("b")
    slopes = [derivative(ON_REALS[name](first, second), variable) for variable in (first, second)]
    da, db = rewrite(slopes, {first: a, second: b}.get)
    return dy * da, dy * db


def _chosen(dy: Expr, condition: Expr) -> tuple[Expr, Expr]:
    return choose(condition, dy, ZERO), choose(condition, ZERO, dy)


def unary_gradient(
    algorithm: Any, dy: Expr, x: Expr, alpha: Any = None, beta: Any = None, from_result: bool = False
) -> Expr:
    """dy times the slope of an eltwise algorithm or a user's formula, at `x` or where its value is `x`."""
    formula = unary(algorithm, X, alpha, beta)
    if not isinstance(algorithm, Expr):
        return (gradient_from_result if from_result else gradient)(algorithm, dy, x, alpha, beta)
    if from_result:
        raise InvalidArguments("a formula's slope cannot be told from its result; give x")
    return along(formula, dy, x)


def eltwise(t: Trace, output: Output, dy: Any, x: Any, algorithm: Any, alpha: Any, beta: Any, use_dst: Any) -> View:
    x = t.operand("x", x)
    dy = incoming(t, dy, x.shape)
    value = unary_gradient(algorithm, dy.value, x.value, alpha, beta, as_flag("use_dst", use_dst))
    return store_sums(t, output, [(x, value)], x.shape)[0]


def _of_two(
    t: Trace,
    output: Output,
    dy: Any,
    operands: Sequence[Operand],
    terms: Callable[[Expr], tuple[Expr, Expr]],
    wrt: Any,
) -> tuple[View, ...]:
    """The last two operands are those that have gradients."""
    shape = broadcast_shape(*((operand.name, operand.shape) for operand in operands))
    found = {term[0].name: term for term in zip(operands[-2:], terms(incoming(t, dy, shape).value))}
    return store_sums(t, output, [found[name] for name in wanted(wrt, list(found))], shape)


def binary(t: Trace, output: Output, dy: Any, a: Any, b: Any, algorithm: Any, wrt: Any) -> tuple[View, ...]:
    a, b, name = t.operand("a", a), t.operand("b", b), one_of("algorithm", algorithm, ON_REALS)
    return _of_two(t, output, dy, [a, b], lambda dy: _pair(name, dy, a.value, b.value), wrt)


def select_between(t: Trace, output: Output, dy: Any, condition: Any, a: Any, b: Any, wrt: Any) -> tuple[View, ...]:
    operands = [t.operand("condition", condition), t.operand("a", a), t.operand("b", b)]
    return _of_two(t, output, dy, operands, lambda dy: _chosen(dy, operands[0].value), wrt)


def prelu(t: Trace, output: Output, dy: Any, x: Any, w: Any, wrt: Any) -> tuple[View, ...]:
    x, w = t.operand("x", x), t.operand("w", w)
    return _of_two(t, output, dy, [x, w], lambda dy: _pair("prelu", dy, x.value, w.value), wrt)


def dropout(t: Trace, output: Output, dy: Any, mask: Any, probability: Any) -> View:
    mask = t.operand("mask", mask)
    dy = incoming(t, dy, mask.shape)
    return store_sums(t, output, [(dy, thinned(t, dy.value, mask.value, probability, dy.dtype))], dy.shape)[0]


def differentiated(chain: Any) -> list[Sequence[Any]]:
    """The post-ops without a stochastic rounding, which a gradient passes as it does any other rounding."""
    return [step for step in post_op_list(chain) if not (isinstance(step[0], str) and step[0] == STOCHASTIC)]


def _same_shape(t: Trace, name: str, given: Any, z: Operand) -> View:
    view = t.array(name, given)
    if view.shape != z.shape:
        raise InvalidArguments(f"{name} has shape {view.shape}, but z has {z.shape}")
    return view


def post_ops(
    t: Trace, output: Output, dy: Any, z: Any, chain: Any, mask: Any, probability: Any, old: Any, use_dst: Any, wrt: Any
) -> tuple[View, ...]:
    """The forward values are computed again from z, in registers, and the gradient is taken back through them."""
    z, steps, use_dst = t.operand("z", z), differentiated(chain), as_flag("use_dst", use_dst)
    flowing, values = incoming(t, dy, z.shape).value, [z.value]
    if mask is not None:
        mask = t.operand("mask", _same_shape(t, "mask", mask, z)).value
        values = [thinned(t, z.value, mask, probability, z.dtype)]
    has_sum = any(isinstance(step[0], str) and step[0] == "sum" for step in steps)
    if old is None and has_sum and not use_dst:
        raise InvalidArguments("the sum post-op adds out's old values; give a copy of them as old=")
    old = t.viewed(z, precision(z.dtype)) if old is None else _same_shape(t, "old", old, z)
    for step in steps:
        values.append(Output(old, post_ops=[step]).stores(t, values[-1], old)[0][1])

    others: list[tuple[Operand, Expr]] = []
    for i, (name, *args) in reversed(list(enumerate(steps))):
        value, is_last, is_unary = values[i], i == len(steps) - 1, name not in (*BINARY, "prelu", "select", "sum")
        if use_dst and name not in SHIFTS and not (is_last and is_unary):
            raise InvalidArguments(f"use_dst takes only {', '.join(SHIFTS)}, and then one activation; give z")
        if is_unary:
            alpha, beta = [*args, None, None][:2]
            flowing = unary_gradient(name, flowing, z.value if use_dst else value, alpha, beta, use_dst)
        elif name != "sum":
            other, *condition = (t.operand(f"the {name} post-op's operand", arg) for arg in args)
            pair = _chosen(flowing, condition[0].value) if condition else _pair(name, flowing, value, other.value)
            flowing = pair[0]
            others[:0] = [(other, pair[1])] if isinstance(args[0], View) else []
    if mask is not None:
        flowing = thinned(t, flowing, mask, probability, z.dtype)
    terms = {"z": [(z, flowing)], "post_ops": others}
    chosen = [term for name in wanted(wrt, list(terms)) for term in terms[name]]
    if not chosen:
        raise InvalidArguments("wrt has only post_ops, and none of them has an array")
    return store_sums(t, output, chosen, z.shape)
