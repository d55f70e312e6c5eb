"""Carries out a call through dnnjit's public interface."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

import dnnjit
from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.blocking import BlockedCopies, BlockedCopy
from dnnjit.bench.call import TAKE_A_LIST, Call, CaseArray, Contender, RecurrentCall
from dnnjit.bench.drivers import brgemm, recurrent
from dnnjit.bench.graphs import driver as graphs
from dnnjit.ops.operands import Array

T = TypeVar("T")
Memories = Mapping[int, dnnjit.Memory]  # for each array that has a blocked copy, by the array's id


def bound(function: Callable[..., T], *operands: object, **options: object) -> Callable[[], T]:
    """The call as a user would write it. `partial` copies its keywords each time, a third of a short call's cost."""
    names = {f"_{number}": operand for number, operand in enumerate(operands)}
    spelled = ", ".join([*names, *(f"{name}={name}" for name in options)])
    return eval(f"lambda: _function({spelled})", {"_function": function, **names, **options})


def _factor(array: np.ndarray | None, otherwise: float | None) -> np.ndarray | float | None:
    return otherwise if array is None else array if array.ndim else array.item()


def _memory(copy: BlockedCopy) -> dnnjit.Memory:
    return dnnjit.Memory(dnnjit.Desc(copy.values.shape, copy.values.dtype, copy.tag.text), copy.buffer)


def _sparse(dense: np.ndarray, encoding: str) -> dnnjit.Sparse:
    if encoding == "packed":
        return dnnjit.Sparse.packed(dense)
    rows, columns = (indices.astype(np.int32) for indices in np.nonzero(dense))
    if encoding == "coo":
        return dnnjit.Sparse.coo(dense[rows, columns], rows, columns, dense.shape)
    row_starts = np.searchsorted(rows, range(len(dense) + 1)).astype(np.int32)
    return dnnjit.Sparse.csr(dense[rows, columns], columns, row_starts, dense.shape)


def _argument(memories: Memories, item: object) -> Array:
    if not isinstance(item, CaseArray):
        return memories.get(id(item), item)
    value = _sparse(item.values, item.encoding) if item.encoding else _argument(memories, item.values)
    if item.is_quantized:
        scale, zero_point = _factor(item.scale, 1.0), _factor(item.zero_point, None)
        value = dnnjit.Quantized(value, scale, zero_point, dynamic=item.dynamic, reductions=item.reductions)
    return dnnjit.pack(value) if item.packed else value


def _bind(call: Call, memories: Memories) -> Callable[[], Any]:
    argument = partial(_argument, memories)
    if call.op == "zero_padding":
        return argument(call.dst).zero_padding
    keywords = {name: argument(value) for name, value in (call.options | {"out": call.dst}).items()}
    if call.post_ops:
        keywords["post_ops"] = [(name, *map(argument, rest)) if rest else name for name, *rest in call.post_ops]
    if drop := call.dropout:
        keywords["dropout"] = dnnjit.Dropout(drop.probability, drop.seed, drop.offset or None, argument(drop.mask))
    operands = [*map(argument, call.operands)]
    if isinstance(call, BackwardCall):
        return bound(getattr(dnnjit.backward, call.forward.op), *operands, **keywords)
    if call.op == "group_norm":
        operands.insert(1, keywords.pop("groups"))
    if call.op == "grouped_matmul":
        operands.insert(2, keywords.pop("offsets"))
    return bound(getattr(dnnjit, call.op), *([operands] if call.op in TAKE_A_LIST else operands), **keywords)


def prepare(call: Call) -> list[Contender]:
    if isinstance(call, brgemm.BatchCall):
        return brgemm.prepare(call)
    if isinstance(call, graphs.GraphCall):
        return graphs.prepare(call)
    call = call.fresh()
    if isinstance(call, RecurrentCall):
        return recurrent.prepare(call, partial(_argument, {}))
    copies = BlockedCopies(call)
    run = _bind(call, {key: _memory(copy) for key, copy in copies.by_id.items()})
    copies.soil_outputs()

    def read(returned: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return copies.written() | (dict(zip(call.statistics, returned[1:], strict=True)) if call.statistics else {})

    return [Contender.of("dnnjit", run, read)]
