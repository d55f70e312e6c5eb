"""How CPUs spell `Expr`'s primitives."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from dnnjit.cpu.vectors import Vectors
from dnnjit.expr.node import Expr, walk
from dnnjit.jit.values import DOUBLE, Type, Value, float_type


def _to_real(v: Vectors, i: Value) -> Value:
    return i.cast("uitofp" if i.type.bits == 1 else "sitofp", v.type)


def _to_integer(x: Value, width: int) -> Value:
    return x.cast("fptosi", Type(f"i{width}")) if x.type.is_float else x.resize(Type(f"i{width}"))


_OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": Value.eq,
    "ne": Value.ne,
    "bits": lambda x: x.bitcast(x.type.as_integer),
    "from_bits": lambda i: i.bitcast(float_type(i.type.bits, i.type.lanes)),
    "as_f64": lambda x: x.resize(DOUBLE),
    "sqrt": lambda x: x.k.intrinsic("sqrt", x),
    "rint": lambda x: x.k.intrinsic("roundeven", x),
    "floor": lambda x: x.k.intrinsic("floor", x),
}
_WITH_TARGET: dict[str, Callable[..., Value]] = {
    "fma": Vectors.fma,
    "to_real": _to_real,
    "narrow": lambda v, x: x.resize(v.type),
}


def _typed(v: Vectors, args: list[Any]) -> list[Value]:
    """Numbers take the type of the operands beside them, or are reals where they stand alone."""
    model = next((arg for arg in args if isinstance(arg, Value)), v.constant(0))
    return [model.like(arg) for arg in args]


def evaluate(v: Vectors, roots: Iterable[Expr], known: Callable[[Expr], Value | None]) -> list[Value]:
    """The vectors of `roots`. `known` is asked for each node, once, and must give the leaves."""
    roots = list(roots)
    values: dict[Expr, Any] = {}

    def settled(node: Expr) -> bool:
        if node not in values:
            values[node] = node.payload if node.op == "const" else known(node)
        return values[node] is not None

    for node in walk(roots, settled):
        if settled(node):
            continue
        args = [values[arg] for arg in node.args]
        if node.op == "select":
            values[node] = v.k.select(args[0], *_typed(v, args[1:]))
        elif node.op == "to_integer":
            values[node] = _to_integer(_typed(v, args)[0], node.payload)
        elif node.op in _WITH_TARGET:
            values[node] = _WITH_TARGET[node.op](v, *_typed(v, args))
        else:
            values[node] = _OPERATORS[node.op](*_typed(v, args))
    return [_typed(v, [values[root]])[0] for root in roots]
