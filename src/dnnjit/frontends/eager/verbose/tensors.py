"""Operands and attributes as oneDNN's verbose lines spell them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from numbers import Real
from string import ascii_lowercase
from typing import Any

import numpy as np

from dnnjit.compiler.constants import Packed, Use
from dnnjit.core.dtypes import BOOL, F32, U8, as_dtype
from dnnjit.core.view import Shape, View, ceil_div
from dnnjit.expr.activations import ACTIVATIONS, parameters
from dnnjit.ops.operands import Quantized
from dnnjit.ops.options import as_group
from dnnjit.ops.output import BINARY, post_op_list
from dnnjit.storage import arrays
from dnnjit.storage.memory import Memory
from dnnjit.storage.sparse import Sparse


def dims(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Tensor:
    """What a line says of an operand."""

    view: View
    blocked: str = ""  # the tag, where strides cannot express the layout
    is_packed: bool = False
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    encoding: str = ""  # of a sparse or grouped operand
    group: Shape = ()  # the lengths that a `Quantized` names, in any order: the shapes do not tell a short last group's

    @staticmethod
    def of(given: object) -> Tensor:
        if isinstance(given, Quantized):
            scale, zero_point = (None if p is None else Tensor.of(p) for p in (given.scale, given.zero_point))
            values = Tensor.of(given.values)
            lengths = as_group("group", given.group, values.view.rank)
            return replace(values, scale=scale, zero_point=zero_point, group=lengths or ())
        if isinstance(given, Packed):
            return Tensor(Use(given).view, is_packed=True)
        if isinstance(given, Sparse):  # it is held as CSR, whatever it was made from
            return Tensor(View.dense(given.shape, as_dtype(given.dtype)), encoding="csr")
        if isinstance(given, Real | np.generic | list | tuple):
            return Tensor(View.dense(np.array(given).shape, F32))
        if isinstance(given, Memory) and given.desc.is_blocked:
            return Tensor(View.dense(given.shape, as_dtype(given.dtype)), given.desc.tag)
        if isinstance(given, Memory):
            return Tensor(given.desc.physical())
        return Tensor(View.of(arrays.located(given)))

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def dtype(self) -> str:
        return (U8 if self.view.dtype is BOOL else self.view.dtype).name

    @property
    def mask(self) -> int:
        """A bit for each dimension that is not broadcast."""
        return sum(1 << axis for axis, n in enumerate(self.shape) if n != 1)

    @property
    def tag(self) -> str:
        return self.blocked or "".join(ascii_lowercase[axis] for axis in self.view.order)

    def map(self, change: Callable[[View], View]) -> Tensor:
        """With its axes changed, and those of its scales and zero points alike."""
        scale, zero_point = (p.map(change) if p and p.view.size > 1 else p for p in (self.scale, self.zero_point))
        view = change(self.view)
        blocked = self.blocked if view.shape == self.shape else ""
        return replace(self, view=view, blocked=blocked, scale=scale, zero_point=zero_point)

    def padded(self, rank: int) -> Tensor:
        """With at least `rank` axes, as broadcasting adds them."""
        return self.map(lambda view: view.broadcast((1,) * (rank - view.rank) + view.shape))

    def reshaped(self, shape: Shape) -> Tensor:
        """As a dense tensor, where the shape is another."""
        return self if shape == self.shape else Tensor(View.dense(shape, self.view.dtype), is_packed=self.is_packed)

    def spelled(self, role: str) -> str:
        """ROLE:TYPE:FLAGS:blocked:TAG:STRIDES:f0, with the strides only where the tag does not imply them."""
        if self.encoding:
            return f"{role}:{self.dtype}::sparse:{self.encoding}::f0"
        view = self.view
        dense = View.dense(view.shape, view.dtype, view.order)
        strides = [own if n > 1 else usual for n, own, usual in zip(view.shape, view.strides, dense.strides)]
        shown = dims([s // view.dtype.size for s in strides]) if view.size and tuple(strides) != dense.strides else ""
        return f"{role}:{self.dtype}:{'a' * self.is_packed}:blocked:{self.tag}:{shown}:f0"

    def _run(self, extent: int, count: int) -> int:
        """The length of each of `count` groups along an axis."""
        return next((length for length in self.group if ceil_div(extent, length) == count < extent), extent // count)

    def factors(self, role: str, name: str) -> str:
        """ROLE:MASK:TYPE[:GROUPS] for its "scale" or "zero_point"."""
        factor: Tensor = getattr(self, name)
        groups = [self._run(n, own) if own > 1 else 1 for n, own in zip(self.shape[-2:], factor.shape[-2:])]
        dtype = "s32" if name == "zero_point" and factor.view.dtype.is_float else factor.dtype
        return f"{role}:{factor.mask}:{dtype}" + (f":{dims(groups)}" if len(groups) == 2 and prod(groups) > 1 else "")


def activation(algorithm: object, alpha: Any = None, beta: Any = None) -> tuple[str, float, float]:
    """oneDNN's name for it, with its alpha and beta."""
    if not isinstance(algorithm, str):
        return "eltwise_formula", 0, 0
    values = parameters(algorithm, alpha, beta)
    return f"eltwise_{algorithm}", values.get("alpha", 0), values.get("beta", 0)


def _trimmed(name: str, values: Sequence[Any], defaults: Sequence[object]) -> str:
    values = list(values)
    while values and values[-1] == defaults[len(values) - 1]:
        values.pop()
    return ":".join([name, *(value if isinstance(value, str) else f"{float(value):g}" for value in values)])


def _post_op(post_op: Sequence[Any], fit: Callable[[Any], Tensor]) -> str:
    name, *args = post_op
    if not isinstance(name, str) or name in ACTIVATIONS:
        spelled, *numbers = activation(name, *args)
        return _trimmed(spelled, numbers, (0, 0))
    if name == "sum":
        return _trimmed(name, [*args[:2], *(t and as_dtype(t).name for t in args[2:])], (1, 0, None))
    if name == "depthwise":
        weights, _, stride, padding = args
        stride, padding = (np.ravel(given)[0] for given in (stride, padding))
        return f"dw:k{Tensor.of(weights).shape[-1]}s{stride}p{padding}"
    if name == "prelu":
        return _trimmed(name, [fit(args[0]).mask], (0,))
    if name in BINARY or name == "select":
        operand = fit(args[0])
        tag = f":{operand.tag}" if operand.mask.bit_count() > 1 else ""
        return f"binary_{name}:{operand.dtype}:{operand.mask}{tag}"
    return name


def post_ops(given: Any, fit: Callable[[Any], Tensor]) -> list[str]:
    """`fit` gives an operand the axes of the primitive's destination."""
    return [_post_op(post_op, fit) for post_op in post_op_list(given)]
