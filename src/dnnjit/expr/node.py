"""The expression graph.

Nodes are interned, so equal expressions are one object and hash in constant time. They carry no type: a back end
evaluates floats in the compute type, and a Python number takes the type of the operand that it meets.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from numbers import Integral, Rational, Real
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.pickles import Reduced, as_call

Like: TypeAlias = "Expr | float"

_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Like], Expr]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


COMPARISON_OPS = ("lt", "le", "eq", "ne")


class Expr:
    """A formula of array elements. `==` compares formulas; `equal(a, b)` compares their values."""

    __slots__ = ("__weakref__", "args", "op", "payload")
    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators
    op: str
    args: tuple[Expr, ...]
    payload: Any

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), payload: object = None) -> Expr:
        key = (op, args, repr(payload) if isinstance(payload, int | float) else payload)  # repr tells 0, 0.0 and -0.0
        node = _interned.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.args, node.payload = op, args, payload
            node = _interned.setdefault(key, node)  # only now whole, for another thread or after an interrupt
        return node

    def __reduce__(self) -> Reduced:
        return as_call("Expr", self.op, self.args, self.payload)

    def __repr__(self) -> str:
        return f"<Expr {self.op} of {len(walk([self]))} nodes>"

    def __bool__(self) -> bool:
        raise InvalidArguments("an Expr has no truth value until its kernel runs; use select(condition, a, b)")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")  # >> keeps the sign


def lift(value: Like) -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, Real):
        raise InvalidArguments(f"an Expr combines with numbers and other Exprs, not with {type(value).__name__}")
    if isinstance(value, Rational) and abs(int(value)).bit_length() > 1023:
        raise InvalidArguments(f"an Expr cannot combine with {shown(value)}; use a number that f64 can hold")
    return Expr("const", (), int(value) if isinstance(value, Integral) else float(value))


def apply(op: str, *args: Like, payload: object = None) -> Expr:
    return Expr(op, tuple(map(lift, args)), payload)


def number(value: float) -> Expr:
    """A float that reaches the kernel as an argument, so that a new value compiles nothing."""
    return Expr("number", (), float(value))


X = Expr("x")  # the value that a user's formula acts on


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node below `roots` once, each after its arguments. Where `stop` holds, the node counts as a leaf."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in order:
            continue
        if expanded or not node.args or (stop and stop(node)):
            order[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr | None]) -> tuple[Expr, ...]:
    """`roots`, with `rule` applied to every node from the leaves up. None keeps a node."""
    roots = tuple(roots)
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        rebuilt = Expr(node.op, tuple(new[arg] for arg in node.args), node.payload) if node.args else node
        replacement = rule(rebuilt)
        new[node] = rebuilt if replacement is None else replacement
    return tuple(new[root] for root in roots)


def substitute(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite([root], lambda node: new if node is old else None)[0]
