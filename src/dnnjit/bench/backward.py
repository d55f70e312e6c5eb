"""A backward case: one call of `dnnjit.backward`, built on the forward call whose gradients it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dnnjit.bench.call import PADDING, Call, CaseArray, place, true_bytes
from dnnjit.bench.oracles.bounds import Bounds
from dnnjit.bench.oracles.quantization import stochastic


@dataclass(frozen=True, kw_only=True)
class BackwardCall(Call):
    """`dnnjit.backward.<forward.op>(*operands, **options, out=dst)`, where the first operand is dy.

    `dst` is the first gradient. The library allocates the `others`, which a peer writes to the arrays here.
    """

    forward: Call
    names: Sequence[str]  # of the operands whose gradients it gives
    others: Sequence[CaseArray] = field(default_factory=tuple)
    oracle: Callable[[BackwardCall], dict[str, Bounds]]  # for each of `names`; it may give more

    @property
    def statistics(self) -> tuple[str, ...]:
        return tuple(f"diff_{name}" for name in self.names[1:])

    @property
    def gradients(self) -> dict[str, CaseArray]:
        return dict(zip(self.names, (self.dst, *self.others), strict=True))

    def fresh(self) -> Self:
        return replace(super().fresh(), others=[replace(x, values=place(x.values)) for x in self.others])

    def traffic(self) -> tuple[int, int]:
        read, written = super().traffic()
        return read, written + sum(true_bytes(x.values) for x in self.others)

    def expected(self) -> dict[str, Bounds]:
        found = self.oracle(self)
        if self.post_ops:  # a stochastic rounding
            found[self.names[0]] = stochastic(found[self.names[0]], self.dst.values.dtype)
        padding = {PADDING: Bounds.exact(np.zeros(1))}
        return {label: found[name] for label, name in zip(("dst", *self.statistics), self.names)} | padding
