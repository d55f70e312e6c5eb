"""Any operation, with its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from dnnjit.api.backward.rules import Call, Pullback, Rule, rule_of
from dnnjit.core.errors import InvalidArguments


def _run(op: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    return op(*operands, **options)


def vjp(op: Callable[..., Any], *operands: Any, wrt: Any = None, **options: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`op(*operands, **options)`, and the function from its gradient to those of the operands.

    >>> import numpy as np, dnnjit as dj
    """
    found: Rule = rule_of(op)
    arguments = {**found.defaults, **dict(zip(found.positional, operands)), **options}
    positions: Sequence[Any] = [i for i, a in enumerate(operands) if hasattr(a, "shape")] if wrt is None else wrt
    names = [found.positional[i] if isinstance(i, int) else i for i in positions]
    wanted = tuple(name for name in names if name in found.differentiable)
    if not wanted:
        raise InvalidArguments("vjp: no operand has a gradient")
    pullback: Pullback
    result, pullback = found.derive(Call(op, arguments, wanted, _run))

    def back(dy: Any) -> Any:
        given = pullback.op(*(dy if pullback.takes > 1 else (dy,)), *pullback.saved, **pullback.options)
        by_name = dict(zip(wanted, given if isinstance(given, tuple) else (given,)))
        return tuple(by_name.get(name) for name in names)

    return result, back
