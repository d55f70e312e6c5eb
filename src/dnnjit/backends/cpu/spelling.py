"""How `Expr`'s primitives are emitted for CPUs."""

import operator
from collections.abc import Callable, Mapping, Sequence

from dnnjit.backends.cpu.formats import decode, encode, nearest_even
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import BF16, F32, DType
from dnnjit.core.view import even_length
from dnnjit.expr.node import Expr, walk
from dnnjit.expr.primitives import OPERANDS
from dnnjit.jit.values import DOUBLE, Type, Value, float_type


def _to_real(v: Vectors, i: Value) -> Value:
    if not v.compute_type.is_float:
        return i.resize(v.type)
    return i.cast("uitofp" if i.type.bits == 1 else "sitofp", v.type)


def _divide(v: Vectors, a: Value, b: Value) -> Value:
    """LLVM 22 takes 0 / 0 for 0 in lanes that it knows to be padding, and then drops the mask that hides their NaN."""
    if not v.target.machine.triple.startswith("s390x"):  # LLVM's back end for s390x aborts on the fence
        return v.k.intrinsic("arithmetic.fence", a / b)
    with v.k.scope():
        ratio = v.k.var(a / b)
        if ratio.value.type == v.type:
            v.settle([ratio])
        return ratio.value


def _to_integer(x: Value, width: int) -> Value:
    return x.cast("fptosi", Type(f"i{width}")) if x.type.is_float else x.resize(Type(f"i{width}"))


def _rounded(v: Vectors, x: Value, dtype: DType) -> Value:
    if dtype is not BF16 or x.type.bits != F32.bits:
        return decode(v.target, encode(v.target, x, dtype), dtype, v.type)
    # A bf16 is the upper half of an f32, so it can stay there. A carry out of the largest one gives infinity.
    code = x.bitcast(x.type.as_integer)
    return v.k.select(x.ne(x), x, (code + (code >> 16 & 1) + 0x7FFF & -0x10000).bitcast(x.type))


_OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "quotient": lambda a, b: a.k.pure(a.type, f"sdiv {a}, {b.text}"),
    "eq": Value.eq,
    "ne": Value.ne,
    "bits": lambda x: x.bitcast(x.type.as_integer),
    "from_bits": lambda i: i.bitcast(float_type(i.type.bits, i.type.lanes)),
    "as_f64": lambda x: x.resize(DOUBLE) if x.type.is_float else x.cast("sitofp", DOUBLE),
    "sqrt": lambda x: x.k.intrinsic("sqrt", x),
    "floor": lambda x: x.k.intrinsic("floor", x),
}
_WITH_TARGET: dict[str, Callable[..., Value]] = {
    "fma": Vectors.fma,
    "div": _divide,
    "rint": lambda v, x: nearest_even(v.target, x),
    "to_real": _to_real,
    "narrow": lambda v, x: x.resize(v.type),
}


def _typed(v: Vectors, args: list[Value | float]) -> list[Value]:
    """Numbers take the type of the operands beside them, or the compute type where they stand alone."""
    model = next((arg for arg in args if isinstance(arg, Value)), v.constant(0))
    return [model.like(arg) for arg in args]


def _rarely(v: Vectors, expression: Expr, condition: Value, usual: Value, *operands: Value) -> Value:
    with v.k.scope():
        result = v.k.var(usual)
        with v.k.when(v.any(condition), rare=True):
            ((value,),) = evaluate(v, [expression], {leaf: [x] for leaf, x in zip(OPERANDS, operands)}, 1)
            result.value = v.k.select(condition, value, usual)
        return result.value


def _spell(v: Vectors, node: Expr, args: list[Value | float]) -> Value:
    if node.op == "rarely":
        return _rarely(v, node.payload, *(_typed(v, [arg])[0] for arg in args))
    if node.op == "select":
        return v.k.select(_typed(v, args[:1])[0], *_typed(v, args[1:]))
    if node.op == "to_integer":
        return _to_integer(_typed(v, args)[0], node.payload)
    if node.op == "rounded":
        return _rounded(v, _typed(v, args)[0], node.payload.dtype)
    if node.op in _WITH_TARGET:
        return _WITH_TARGET[node.op](v, *_typed(v, args))
    return _OPERATORS[node.op](*_typed(v, args))


def evaluate(v: Vectors, roots: Sequence[Expr], known: Mapping[Expr, Sequence[Value]], rows: int) -> list[list[Value]]:
    """For each root, its vector in each row. `known` gives at least the leaves.

    An expression is one long dependency chain, so a few rows take each step together: as many as the registers hold.
    """
    nodes = [node for node in walk(roots, known.__contains__) if node not in known]
    results: list[list[Value]] = [[] for _ in roots]
    together = even_length(rows, v.target.registers // 4)
    for first in range(0, rows, together):
        group = range(first, min(rows, first + together))
        values: list[dict[Expr, Value | float]] = [{node: column[i] for node, column in known.items()} for i in group]
        for node in nodes:
            for row in values:
                row[node] = node.payload if node.op == "const" else _spell(v, node, [row[arg] for arg in node.args])
        for root, column in zip(roots, results):
            column += [_typed(v, [row[root]])[0] for row in values]
    return results
