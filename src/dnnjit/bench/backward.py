"""A backward case: one call of `dnnjit.backward`, built on the forward call whose gradients it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dnnjit.bench.call import PADDING, STOCHASTIC, Argument, Call, place, true_bytes
from dnnjit.bench.dtypes import NAMES, is_integer
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.oracles.bounds import Bounds
from dnnjit.bench.oracles.quantization import stochastic
from dnnjit.bench.syntax.cases import Case

if TYPE_CHECKING:  # the drivers import this module
    from dnnjit.bench.drivers.builder import Builder


@dataclass(frozen=True, kw_only=True)
class BackwardCall(Call):
    """`dnnjit.backward.<forward.op>(*operands, **options, out=dst)`, where the first operand is dy.

    `dst` is the first gradient. The library allocates the `others`, which a peer writes to the arrays here.
    """

    forward: Call
    names: Sequence[str]  # of the operands whose gradients it gives
    others: Sequence[Argument] = field(default_factory=tuple)
    oracle: Callable[[BackwardCall], dict[str, Bounds]]  # for each of `names`; it may give more

    @property
    def statistics(self) -> tuple[str, ...]:
        return tuple(f"diff_{name}" for name in self.names[1:])

    @property
    def gradients(self) -> dict[str, Argument]:
        return dict(zip(self.names, (self.dst, *self.others), strict=True))

    def fresh(self) -> Any:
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


def laid_like(builder: Builder, model: Argument, values: np.ndarray) -> np.ndarray:
    """`values` in the layout of a forward operand."""
    array = place(values, [stride // model.values.itemsize * values.itemsize for stride in model.values.strides])
    builder.blocked += [(array, tag) for known, tag in builder.blocked if known is model.values]
    return array


def alike(builder: Builder, model: Argument, values: np.ndarray) -> Argument:
    """In its type too."""
    return Argument(laid_like(builder, model, values.astype(model.values.dtype, copy=False)), free=model.free)


def incoming(builder: Builder, forward: Call, reach: int = 4) -> Argument:
    """dy, in quarters."""
    return alike(builder, forward.dst, builder.numbers(forward.dst.values.shape, forward.dst.values.dtype, reach))


def stochastic_role(case: Case) -> str:
    """The argument that may be rounded at random: the result, or a weighted layer's first gradient."""
    if case.is_forward or case.driver not in ("conv", "deconv", "ip"):
        return "dst"
    return "diff_src" if case["dir"] == "bwd_d" else "diff_weights"


def backward_call(
    builder: Builder,
    forward: Call,
    operands: Sequence[Argument | None],
    options: dict[str, Any],
    wanted: dict[str, Argument],
    oracle: Callable[[BackwardCall], dict[str, Bounds]],
) -> BackwardCall:
    """`wanted` has the forward operand of each gradient. Where `options` has `wrt`, that must name the same."""
    case, (dy, *_) = builder.case, operands
    if case["attr-post-ops"] or case["attr-dropout"] or any(x.is_quantized for x in (*forward.given, forward.dst)):
        raise InvalidCase("a backward pass takes no post-ops, dropout, scales or zero points")
    integers = [x.values.dtype for x in (*wanted.values(), forward.dst) if is_integer(x.values.dtype)]
    if integers and forward.op != "shuffle":
        raise InvalidCase(f"{NAMES[integers[0]]} has no gradient")
    dst, *others = (alike(builder, model, np.broadcast_to(np.nan, model.values.shape)) for model in wanted.values())
    if case.get("inplace") and dy is not None:
        dst = replace(dy, free=False)
    role = stochastic_role(case)
    blocked = [pair for pair in builder.blocked if not any(pair[0] is x.values for x in others)]
    return BackwardCall(
        f"{forward.op}_backward",
        operands,
        dst,
        options,
        flops=forward.flops * len(wanted.keys() - {"bias"}),
        blocked=blocked,
        post_ops=[(STOCHASTIC, 1)] if role != "dst" and case["attr-rounding-mode"].get(role) == "stochastic" else [],
        peer_error=forward.peer_error,
        forward=forward,
        names=tuple(wanted),
        others=others,
        oracle=oracle,
    )


def weighted_gradients(builder: Builder, forward: Call) -> tuple[Argument | None, dict[str, Argument]]:
    """For a layer of x, w and a bias: the bias, and the operands whose gradients the case's direction asks for."""
    case, (x, w, bias) = builder.case, forward.operands
    assert x is not None
    assert w is not None
    if case["dir"] == "bwd_d":
        return None, {"x": x}
    if case["dir"] == "bwd_dw":
        raise InvalidCase("this primitive has one backward pass for the data and another for the weights")
    if bias is None and case["dir"] == "bwd_wb":
        bias = Argument(place(np.zeros(forward.dst.values.shape[1], "f8" if case["dt"][0] == "f64" else "f4")))
    return bias, {"w": w} | ({} if bias is None else {"bias": bias})
