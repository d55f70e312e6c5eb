"""The gradients of post-ops and of the dropout before them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Any

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.ops.arguments import as_tuple
from dnnjit.ops.base import Backward, Names
from dnnjit.ops.dropout import thinned
from dnnjit.ops.gradients import incoming, store_sums, wanted
from dnnjit.ops.operands import Array, Operand, PostOps, Trace, float_precision, precision
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import BINARY, STOCHASTIC, Output, post_op_list
from dnnjit.ops.slopes import chosen_gradients, pair_gradients, unary_gradient

SHIFTS = ("add", "sub", "sum", "linear")  # the post-ops whose gradients depend on no value


def differentiated(chain: PostOps) -> list[Sequence[Any]]:
    """The post-ops without a stochastic rounding, which a gradient passes as it does any other rounding."""
    return [step for step in post_op_list(chain) if not (isinstance(step[0], str) and step[0] == STOCHASTIC)]


def _same_shape(t: Trace, name: str, given: object, z: Operand) -> View:
    view = t.array(name, given)
    if view.shape != z.shape:
        raise InvalidArguments(f"{name} has shape {view.shape}, but z has {z.shape}")
    return view


class PostOpsBackward(Backward):
    """The gradient of z, an operation's result before dropout and post-ops, in one pass.

    `mask` and `probability` are the dropout's, and `old` holds what a sum post-op read. With "post_ops" in `wrt`, the
    gradient of each post-op's array is given too. With `use_dst`, `z` is the final result: that serves additions
    followed by one of the activations that `eltwise` takes so.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.post_ops(np.float32([1, 1]), np.float32([-1, 3]), ["relu", "square"])
    (array([0., 6.], dtype=float32),)
    """

    name = "backward.post_ops"

    z: Array
    post_ops: PostOps
    _: KW_ONLY
    mask: Array = None
    probability: Array = None
    old: Array = None
    use_dst: bool = False
    wrt: Names = ("z",)

    @property
    def output(self) -> Output:
        return replace(super().output, post_ops=None)

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        """The forward values are computed again from z, in registers, and the gradient is taken back through them."""
        z, steps, use_dst = t.operand("z", self.z), differentiated(self.post_ops), as_flag("use_dst", self.use_dst)
        flowing, values = incoming(t, self.dy, z.shape).value, [z.value]
        mask = self.mask
        if mask is not None:
            mask = t.operand("mask", _same_shape(t, "mask", mask, z)).value
            values = [thinned(t, z.value, mask, self.probability, z.dtype)]
        has_sum = any(isinstance(step[0], str) and step[0] == "sum" for step in steps)
        if self.old is None and has_sum and not use_dst:
            raise InvalidArguments("the sum post-op adds out's old values; give a copy of them as old=")
        old = t.viewed(z, precision(z.dtype)) if self.old is None else _same_shape(t, "old", self.old, z)
        for step in steps:
            values.append(Output(old, post_ops=[step]).stores(t, values[-1], old)[0][1])

        others: list[tuple[Operand, Expr]] = []
        for i, (name, *args) in reversed(list(enumerate(steps))):
            value, is_last, is_unary = values[i], i == len(steps) - 1, name not in (*BINARY, "prelu", "select", "sum")
            if use_dst and name not in SHIFTS and not (is_last and is_unary):
                raise InvalidArguments(f"use_dst takes only {', '.join(SHIFTS)}, and then one activation; give z")
            if is_unary:
                alpha, beta = [*args, None, None][:2]
                flowing = unary_gradient(name, flowing, z.value if use_dst else value, alpha, beta, use_dst)
            elif name != "sum":
                other, *condition = (t.operand(f"the {name} post-op's operand", arg) for arg in args)
                pair = (
                    chosen_gradients(flowing, condition[0].value)
                    if condition
                    else pair_gradients(name, flowing, value, other.value)
                )
                flowing = pair[0]
                others[:0] = [(other, pair[1])] if isinstance(args[0], View) else []
        if mask is not None:
            flowing = thinned(t, flowing, mask, self.probability, z.dtype)
        terms = {"z": [(z, flowing)], "post_ops": others}
        chosen = [term for name in wanted(self.wrt, list(terms)) for term in terms[name]]
        if not chosen:
            raise InvalidArguments("wrt has only post_ops, and none of them has an array")
        return store_sums(t, output, chosen, z.shape)


class EpilogueBackward(Backward):
    """Takes dy back through the post-ops into a temporary, and on through `inner`, in one call.

    It gives `inner`'s gradients, and then with `arrays_too` those of the post-ops' arrays.
    """

    name = "backward"

    z: Array
    inner: Backward | None
    _: KW_ONLY
    chain: PostOps
    kept: Sequence[Array]  # dropout's mask and probability, and the old values that a sum post-op read
    use_dst: bool
    arrays_too: bool

    @property
    def label(self) -> str:
        return self.inner.name if self.inner else PostOpsBackward.name

    @property
    def unread(self) -> tuple[str, ...]:
        """No caller has a z from before the post-ops."""
        return () if self.use_dst else ("z",)

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        (mask, probability, old), dy = self.kept, self.dy
        step = PostOpsBackward(
            dy, self.z, self.chain, mask=mask, probability=probability, old=old, use_dst=self.use_dst
        )
        if self.inner is None:
            return step.replace(wrt="post_ops").lower(t, output)
        wide = Output(dtype=float_precision(t.operand("z", self.z).dtype))
        dz, *others = step.replace(wrt=("z", "post_ops") if self.arrays_too else "z").lower(t, wide)
        only_adds = all(name in ("add", "sub", "sum") for name, *_ in post_op_list(self.chain))
        dz = dy if isinstance(dy, View) and mask is None and only_adds else dz  # the copy is then dead code
        return *as_tuple(self.inner.replace(dy=dz).lower(t, Output(output.out, self.inner.out_dtype))), *others
