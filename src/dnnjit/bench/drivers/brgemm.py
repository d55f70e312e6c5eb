"""The brgemm driver. To the oracle and the peers, a batch is one product whose K is that of all its members."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dnnjit.bench.call import Call, CaseArray, Contender, place
from dnnjit.bench.drivers import contractions
from dnnjit.bench.drivers.builder import Builder
from dnnjit.bench.dtypes import DTYPES, F32, F64, is_integer
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.syntax.attributes import DYNAMIC_POLICIES
from dnnjit.bench.syntax.cases import Case, FlagValue
from dnnjit.ukernel import Brgemm

UNREAD = 7  # fills the gaps between rows, so that reading one changes the result


@dataclass(frozen=True)
class BatchCall(Call):
    """The matmul's bias stands for `initial` and `bias` together, and its source's scale holds alpha too."""

    batch: int = 1
    leading: tuple[int, ...] = ()  # of A, B and D
    initial: np.ndarray | None = None  # C's values, where they are added
    bias: list[np.ndarray] = field(default_factory=list)
    alpha: float = 1
    beta: float = 0
    a_scale: np.ndarray | None = None


def _sum_type(a: CaseArray, b: CaseArray) -> np.dtype:
    types = a.values.dtype, b.values.dtype
    return DTYPES["s32"] if all(map(is_integer, types)) else F64 if F64 in types else F32


def brgemm(builder: Builder) -> Call:
    case = builder.case
    if len(case.problem.shapes[0]) != 2 or len(case.problem.shapes[1]) != 2 or not case["bs"]:
        raise InvalidCase("a batch is one or more products of two matrices")
    if case["attr-dropout"] or any(spec.policy in DYNAMIC_POLICIES for spec in case["attr-scales"].values()):
        raise Unsupported("dropout and dynamic scales are no part of the micro-kernel")
    (m, k), (_, n), _ = case.problem.shapes
    leading = tuple(given[0] if given else least for given, least in zip(case["ld"], (k, n, n)))
    if 0 in (m, n, k) or any(given < least for given, least in zip(leading, (k, n, n))):
        raise InvalidCase("an empty matrix, or a leading dimension shorter than a row")
    whole_k, strides = case["bs"] * k, FlagValue("", ((), (), (leading[2], 1)))
    problem = replace(case.problem, shapes=((m, whole_k), (whole_k, n), (m, n)))
    builder.case = Case("matmul", case.chosen | {"strides": strides}, problem)
    call = contractions.matmul(builder)
    a, b, *others = call.given
    parameters = [(part, axis) for x, axis in ((a, 1), (b, 0)) for part in (x.scale, x.zero_point)]
    if any(part is not None and part.ndim and part.shape[axis] > 1 for part, axis in parameters):
        raise Unsupported("scales or zero points that vary along K")
    alpha, beta = (float(np.float32(case[name])) for name in ("alpha", "beta"))
    initial = place(builder.numbers((m, n), _sum_type(a, b))) if case["beta"] else None
    bias = [operand.values for operand in others]
    terms = [array.astype(F64) for array in bias]
    if initial is not None:
        terms.append(beta * CaseArray(CaseArray(initial, a.scale).as_f64(), b.scale).as_f64())
    addend = CaseArray(place(np.asarray(sum(terms)).astype(F32))) if terms else None
    scaled = a if alpha == 1 else replace(a, scale=np.asarray(alpha * (1 if a.scale is None else a.scale), F32))
    batched = BatchCall(**vars(call), batch=case["bs"], leading=leading, initial=initial, bias=bias)
    return replace(batched, operands=[scaled, b, addend], alpha=alpha, beta=beta, a_scale=a.scale)


def _stacked(blocks: list[np.ndarray], leading: int) -> tuple[np.ndarray, np.ndarray]:
    """The blocks in one array, the last first so that the offsets matter, and the byte offset of each."""
    stack = np.full((len(blocks), len(blocks[0]), leading), UNREAD, blocks[0].dtype)
    stack[::-1, :, : blocks[0].shape[1]] = blocks
    return place(stack), np.arange(len(blocks), dtype=np.int64)[::-1] * stack[0].nbytes


def prepare(call: Call) -> list[Contender]:
    """Carries the call out through `dnnjit.ukernel`."""
    call = call.fresh()
    assert isinstance(call, BatchCall)
    (a, b), (lda, ldb, ldd), dst = call.given[:2], call.leading, call.dst.values
    left, left_offsets = _stacked(np.split(a.values, call.batch, 1), lda)
    right, right_offsets = _stacked(np.split(b.values, call.batch, 0), ldb)
    scales: dict[str, Any] = {"a_scale": call.a_scale, "b_scale": b.scale, "d_scale": call.dst.scale}
    scales |= {f"{name}_zero_point": operand.zero_point for name, operand in zip("abd", (a, b, call.dst))}
    post_ops = [*(("add", bias) for bias in call.bias), *call.post_ops]
    c = np.zeros(dst.shape, _sum_type(a, b)) if call.initial is None else call.initial
    into_d = bool(post_ops) or c.dtype != dst.dtype or any(scale is not None for scale in scales.values())
    if not into_d and call.initial is not None:
        dst[...] = c
    (m, n), k = dst.shape, a.values.shape[1] // call.batch
    types: dict[str, Any] = {"a_dtype": left.dtype, "b_dtype": right.dtype, "d_dtype": dst.dtype}
    leading: dict[str, Any] = {"lda": lda, "ldb": ldb, "ldd" if into_d else "ldc": ldd}
    kernel = Brgemm(m, n, k, call.batch, alpha=call.alpha, beta=call.beta, post_ops=post_ops, **(types | leading))
    offsets = np.stack([left_offsets, right_offsets], 1)
    run = partial(kernel.execute, left, right, offsets, *((c, dst) if into_d else (dst,)), **scales)

    return [Contender.of("dnnjit", run, lambda _: call.written())]
