"""Carries out a call through dnnjit's public interface."""

from functools import partial
from typing import Any

import numpy as np

import dnnjit
from dnnjit.bench.call import Call, Contender, Operand
from dnnjit.bench.errors import Unsupported


def _public(name: str) -> Any:
    if not hasattr(dnnjit, name):
        raise Unsupported(f"dnnjit has no {name}")
    return getattr(dnnjit, name)


def _factor(array: np.ndarray | None, otherwise: float | None) -> Any:
    return otherwise if array is None else array if array.ndim else array.item()


def _argument(operand: Operand | None) -> Any:
    if operand is None:
        return None
    value: Any = operand.values
    if operand.is_quantized:
        value = _public("Quantized")(value, _factor(operand.scale, 1.0), _factor(operand.zero_point, None))
    return _public("pack")(value) if operand.packed else value


def prepare(call: Call) -> list[Contender]:
    function, call = _public(call.op), call.fresh()
    keywords = call.options | {"out": _argument(call.dst)}
    if call.post_ops:
        keywords["post_ops"] = [post_op if len(post_op) > 1 else post_op[0] for post_op in call.post_ops]
    if dropout := call.dropout:
        keywords["dropout"] = _public("Dropout")(dropout.probability, dropout.seed, dropout.offset, dropout.mask)
    run = partial(function, *map(_argument, call.operands), **keywords)

    def results() -> dict[str, np.ndarray]:
        returned = run()
        return call.written() | (dict(zip(call.statistics, returned[1:], strict=True)) if call.statistics else {})

    return [Contender("dnnjit", run, results)]
