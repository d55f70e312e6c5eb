"""What a `vjp` rule is given, and what it gives back.

A rule runs the forward pass and names the one backward operation that finishes the job. It reads only the shapes and
types of its operands, so the same rule serves arrays, the tracers of `compile` and the descriptors of `plan`.
"""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any, NamedTuple

from dnnjit.api.backward import MODULES
from dnnjit.core.dtypes import DType, as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.jit.llvm import imported


class Pullback(NamedTuple):
    """`op(dy, *saved, **options)` gives the wanted gradients: one alone, or a tuple in the order of `Call.wanted`."""

    op: Callable[..., Any]
    saved: tuple[Any, ...]
    options: Mapping[str, Any]
    takes: int = 1  # how many of the forward results have a gradient: they are `op`'s first operands, and may be None
    unread: tuple[int, ...] = ()  # positions in `saved` that need no copy: only a shape counts, or no caller has it


class Call:
    """A forward call. Every parameter of the operation is an attribute, with its default where none was given.

    `out` overlaps no operand. Post-ops, and the dropout that comes just before them, are not the rule's concern.
    """

    __slots__ = ("__dict__", "_op", "apply", "wanted")

    def __init__(
        self, op: Callable[..., Any], arguments: dict[str, Any], wanted: tuple[str, ...], apply: Callable[..., Any]
    ) -> None:
        self.__dict__, self._op = arguments, op
        self.wanted = wanted  # the names of the operands whose gradients are asked for: one or more
        self.apply = apply  # `apply(op, *operands, **options)` runs any operation; under `plan` it gives descriptors

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self._op.__name__} has no parameter {name!r}")

    def run(self, **changes: Any) -> Any:
        """The forward operation's result, with some of its arguments changed."""
        return self.apply(self._op, **{**self.__dict__, **changes} if changes else self.__dict__)

    def options(self, *names: str) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in names}

    def unread_factors(self, first: str, second: str) -> tuple[int, ...]:
        """Of a product's two saved factors, each is read only for the other's gradient."""
        return tuple(position for position, other in enumerate((second, first)) if other not in self.wanted)

    def typed_as(self, name: str) -> dict[str, Any]:
        """The option for a gradient of its operand's type, for a backward operation that never sees the operand."""
        return {"out_dtype": getattr(self.__dict__[name], "dtype", "f32")}


Derive = Callable[[Call], tuple[Any, Pullback]]


class Rule(NamedTuple):
    derive: Derive
    differentiable: tuple[str, ...]  # the parameters that have gradients
    saves_result: bool  # whether the pullback reads the result, which must then be free of post-ops
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    names: frozenset[str]  # of all parameters


_RULES: dict[Callable[..., Any], Rule] = {}


def rule(op: Callable[..., Any], *differentiable: str, saves_result: bool = False) -> Callable[[Derive], Derive]:
    """Registers a function from a `Call` of the public function `op` to its result and `Pullback`."""
    parameters = signature(op).parameters.values()
    positional = tuple(p.name for p in parameters if p.kind is Parameter.POSITIONAL_OR_KEYWORD)
    defaults = {p.name: p.default for p in parameters if p.default is not Parameter.empty}

    def register(derive: Derive) -> Derive:
        _RULES[op] = Rule(
            derive, differentiable, saves_result, positional, defaults, frozenset(p.name for p in parameters)
        )
        return derive

    return register


def rule_of(op: Any) -> Rule:
    try:
        return _RULES[op]
    except (KeyError, TypeError):
        pass
    home = getattr(op, "__module__", None)
    if not callable(op) or not isinstance(home, str) or not home.startswith("dnnjit.api."):
        raise InvalidArguments(f"op is {shown(op)}; use one of dnnjit's operations, such as dj.matmul")
    name = getattr(op, "__name__", repr(op))
    if name in MODULES:
        imported(MODULES[name])
    if op not in _RULES:
        raise Unimplemented(f"{home.split('.')[2]}.{name} has no gradient")
    return _RULES[op]


_FLOAT_TYPES: dict[Any, DType | None] = {}


def float_type(given: Any) -> DType | None:
    """The type of a floating-point array, tracer or descriptor. None for anything else."""
    dtype = getattr(given, "dtype", None)
    if dtype is None:
        return None
    if dtype not in _FLOAT_TYPES:
        found = as_dtype(dtype, "an array")
        _FLOAT_TYPES[dtype] = found if found.is_float else None
    return _FLOAT_TYPES[dtype]
