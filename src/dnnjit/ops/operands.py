"""What operations receive: views, and the wrappers that give them more meaning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dnnjit.core.dtypes import E8M0, F32, F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import check_list
from dnnjit.core.pickles import ByState
from dnnjit.core.view import MAX_RANK, Buffer, Shape, View, ceil_div
from dnnjit.expr.node import Expr, number, walk
from dnnjit.ir.epilogue import Epilogue, Store, load
from dnnjit.ir.families import Form, Nest
from dnnjit.ops.groups import Repeated, without_repeats
from dnnjit.ops.options import as_group, as_integer, as_real, describe

# An operand is duck-typed: NumPy, torch, DLPack or the buffer protocol; a wrapper; a traced value; a `Desc`; a `View`.
Array: TypeAlias = Any
DTypeLike: TypeAlias = object  # oneDNN's name, or a type of NumPy, ml_dtypes or torch
PostOps: TypeAlias = Sequence[Any] | None


@dataclass(frozen=True, eq=False)
class Quantized(ByState):
    """Stands for `(values - zero_point) * scale * global_scale`, as an operand or as `out=`.

    `scale` and `zero_point` are scalars, or have `values`' rank with each dimension dividing `values`'. `group`, one
    length or one for each axis, says instead how many neighbours share a scale, and the last group may then be shorter.

    With `dynamic`, an operation that has it as `out=` computes and writes the scales and zero points too.
    `reductions` are oneDNN's precomputed sums of the values, for each run of the last axis.

    >>> import numpy as np, dnnjit as dj
    >>> dj.eltwise(dj.Quantized(np.uint8([0, 10, 20]), 0.5, 10), "relu")
    array([0., 0., 5.], dtype=float32)
    """

    values: Any
    scale: Any
    zero_point: object = None
    global_scale: object = None
    group: Any = None
    dynamic: bool = False
    reductions: object = None

    @property
    def shape(self) -> Shape:
        values = self.values
        return tuple(values.shape if hasattr(values, "shape") else from_list("Quantized: values", values).shape)


@dataclass(frozen=True, eq=False)
class Dropout(ByState):
    """Zeroes each result with `probability` and scales the rest by 1 / (1 - probability), before the post-ops.

    `probability`, `seed` and `offset` may be 0-d arrays, which are read when the kernel runs. `mask`, a u8 array of
    the result's shape, is set to 1 where the result was kept. The stream is oneDNN's with an offset. An `offset` of
    None gives its stream without one, in which each four neighbours share a draw.
    """

    probability: object
    seed: object
    offset: object = 0
    mask: object = None


@dataclass(frozen=True)
class Operand:
    """An array or a number, checked. `value` reads it, broadcast as NumPy would."""

    name: str
    shape: Shape
    dtype: DType | None  # None for a Python number, which has no say in the result's type
    value: Expr
    view: View | None = None  # where `value` is a plain load
    order: Shape = ()
    is_integer: bool = False  # as it is stored
    quantized: Quantized | None = None  # its `group` is None, or a length for each axis if a last group is shorter


class Scaled(NamedTuple):
    """A matrix, with a `Contraction`'s `scales` and `run`."""

    values: View
    scales: tuple[View, ...] = ()
    run: int = 0


@dataclass
class Trace:
    """The forms of one call."""

    forms: list[Form] = field(default_factory=list)
    embedded: dict[Buffer, np.ndarray] = field(default_factory=dict)
    repeated: dict[Buffer, Repeated] = field(default_factory=dict)

    def constant(self, array: np.ndarray) -> View:
        """An array that the program carries with it, so it may depend only on the call's signature."""
        view = View.of(array)
        self.embedded[view.buffer] = array
        return view

    def add(self, form: Form) -> None:
        self.forms.append(form)

    def map(
        self, shape: Shape, stores: Sequence[Store], compute_type: DType | None = None, reduced: Shape = ()
    ) -> None:
        nest = Nest(Epilogue.of(shape, stores), compute_type or precision(*stored_types(stores)), reduced)
        for part in without_repeats(nest, self.repeated):
            self.add(part)

    def array(self, name: str, given: object, any_type: bool = False) -> View:
        view = self.constant(from_list(name, given)) if isinstance(given, list | tuple | Real) else given
        if not isinstance(view, View):
            raise InvalidArguments(f"{name} is {describe(given)}; use an array")
        if view.rank > MAX_RANK:
            raise InvalidArguments(f"{name} has {view.rank} dimensions; at most {MAX_RANK} are allowed")
        if view.dtype in (S64, E8M0) and not any_type:
            raise InvalidArguments(
                f"{name} has type {view.dtype}, which this operation does not take; convert it to f32 or s32"
            )
        return view

    def operand(self, name: str, given: object, any_type: bool = False) -> Operand:
        if isinstance(given, Real):
            return Operand(name, (), None, number(as_real(name, given)))
        if not isinstance(given, Quantized):
            view = self.array(name, given, any_type)
            return Operand(name, view.shape, view.dtype, load(view), view, view.order, not view.dtype.is_float)
        values = self.array(f"{name}.values", given.values)
        scale, zero_point = self.quantization(name, given, values.shape)
        if given.reductions is not None:
            self._check_reductions(f"{name}.reductions", given.reductions, values.shape)
        value = (load(values) if zero_point is None else load(values) - zero_point) * scale
        return Operand(
            name,
            values.shape,
            values.dtype if values.dtype is F64 else F32,
            value,
            None,
            values.order,
            not values.dtype.is_float,
            replace(given, group=self._uneven_group(name, given, values.shape)),
        )

    def quantization(self, name: str, given: Quantized, shape: Shape) -> tuple[Expr, Expr | None]:
        """The whole scale and the zero point, for each element."""
        group = as_group(f"{name}.group", given.group, len(shape))
        scale = self._parameter(f"{name}.scale", given.scale, shape, group)
        if given.global_scale is not None:
            scale *= self._parameter(f"{name}.global_scale", given.global_scale, shape, group)
        if given.zero_point is None:
            return scale, None
        return scale, self._parameter(f"{name}.zero_point", given.zero_point, shape, group)

    def _parameter(self, name: str, given: object, shape: Shape, group: Shape | None) -> Expr:
        if isinstance(given, Real):
            return number(as_real(name, given))
        view = self.array(name, given, any_type=True)
        if not (lengths := group_lengths(name, view.shape, shape, group)):
            return load(view)
        # Any form can read a value for each element. `map` does without it, and what nothing reads is not computed.
        extents = [shape[axis] if axis in lengths else n for axis, n in enumerate(view.shape)]
        wide = View.dense(extents, precision(view.dtype) if view.dtype.is_float else view.dtype, view.order)
        self.repeated[wide.buffer] = repeated = Repeated(wide, view, lengths)
        for nest in repeated.fill():
            self.add(nest)
        return load(wide)

    def _uneven_group(self, name: str, given: Quantized, shape: Shape) -> Shape | None:
        """The group's lengths, unless the parameters' shapes say all that they do."""
        group = as_group(name, given.group, len(shape))
        for part in (given.scale, given.zero_point, given.global_scale) if group else ():
            own = () if part is None else self.array(name, part, any_type=True).shape
            if any(shape[axis] % length for axis, length in group_lengths(name, own, shape, group).items()):
                return group
        return None

    def _check_reductions(self, name: str, given: object, shape: Shape) -> None:
        view = self.array(name, given)
        fits = view.rank == len(shape) > 0 and view.shape[:-1] == shape[:-1] and not shape[-1] % max(view.shape[-1], 1)
        if view.dtype is not S32 or not fits:
            raise InvalidArguments(
                f"{name} is {view.dtype} of shape {view.shape}; use s32 sums of equal runs along the rows of {shape}"
            )

    def scaled_matrix(self, operand: Operand, compute_type: DType, transposed: bool = False) -> Scaled:
        """A product's right-hand side. Quantized weights stay as they are, wherever a kernel can decode them."""
        given, axis = operand.quantized, -1 if transposed else -2
        if not (given and isinstance(given.values, View) and given.values.size and given.values.rank >= 2):
            return Scaled(self.viewed(operand, compute_type))
        parts = [p for p in (given.scale, given.global_scale, given.zero_point) if p is not None]
        runs = {view.shape[axis] for p in parts if (view := self.array(operand.name, p, True)).size > 1} or {1}
        shape, run = list(operand.shape), 0
        shape[axis] = max(runs)
        if given.group and shape[axis] not in (1, operand.shape[axis]):
            run = given.group[axis]
            given = replace(given, group=[1 if a == len(shape) + axis else n for a, n in enumerate(given.group)])
        if any(shape[axis] % count for count in runs) or (given.group and len(runs - {1}) > 1):
            return Scaled(self.viewed(operand, compute_type))
        views = []
        for value in self.quantization(operand.name, given, tuple(shape)):
            if value is not None and value.op != "load":
                views.append(View.dense(shape, compute_type))
                self.map(tuple(shape), [(views[-1], value)], compute_type)
            elif value is not None:
                views.append(value.payload.broadcast(shape))
        return Scaled(given.values, tuple(view.mT if transposed else view for view in views), run)

    def viewed(self, operand: Operand, compute_type: DType) -> View:
        """The operand in memory, computed first if it is a formula."""
        if operand.view is not None:
            return operand.view
        view = View.dense(operand.shape, compute_type, operand.order)
        self.map(view.shape, [(view, operand.value)], compute_type)
        return view

    def shaped(self, name: str, given: object, shape: Shape, x: Operand) -> View:
        """An operand in memory, whose shape follows from x's."""
        operand = self.operand(name, given)
        if operand.shape != shape:
            raise InvalidArguments(f"{name} has shape {operand.shape}, but x {x.shape} needs {shape}")
        return self.viewed(operand, precision(x.dtype))

    def integer_vector(self, name: str, given: object, length: int, item: str) -> View:
        """So many offsets or lengths, from an array or a list. `item` names one of them."""
        if isinstance(given, list | tuple):
            given = self.constant(np.array([as_integer(item, n) for n in given], np.int64))
        if not isinstance(given, View) or given.shape != (length,) or given.dtype not in (S32, S64):
            raise InvalidArguments(f"{name} is {describe(given)}; use an s32 or s64 array of shape {(length,)}")
        return given

    def joined(self, view: View, start: int, stop: int) -> View:
        """With axes `start` to `stop` as one, through a copy where no stride steps through them."""
        if (joined := view.merge(start, stop)) is not None:
            return joined
        copy = View.dense(view.shape, view.dtype)
        self.add(Nest.copy(view, copy))
        return self.joined(copy, start, stop)


def group_lengths(name: str, own: Shape, shape: Shape, group: Shape | None) -> dict[int, int]:
    """For a parameter of shape `own`: the axes that it neither follows nor is broadcast along, and its groups there."""
    if all(n == 1 for n in own) and len(own) <= len(shape):
        return {}
    axes = [axis for axis, (count, n) in enumerate(zip(own, shape)) if count not in (1, n)]
    if group is None:
        if len(own) != len(shape) or any(not own[axis] or shape[axis] % own[axis] for axis in axes):
            raise InvalidArguments(f"{name} has shape {own}; use a scalar, a shape that divides {shape}, or group=")
        return {axis: max(1, shape[axis] // own[axis]) for axis in axes}
    if len(own) != len(shape) or any(own[axis] != ceil_div(shape[axis], group[axis]) for axis in axes):
        counts = tuple(map(ceil_div, shape, group))
        raise InvalidArguments(
            f"{name} has shape {own}, but {shape} in groups of {group} has {counts} of them; "
            "along each axis, use that number, 1 or the values' own"
        )
    return {axis: group[axis] for axis in axes}


def broadcast_shape(*named: tuple[str, Shape]) -> Shape:
    result = [1] * max(len(shape) for _, shape in named)
    for _, shape in named:
        for axis, n in enumerate(shape, len(result) - len(shape)):
            if n != 1 and result[axis] not in (1, n):
                shapes = " and ".join(f"{name} {shape}" for name, shape in named)
                raise InvalidArguments(f"{shapes} do not broadcast: each dimension must be equal, or 1")
            result[axis] = result[axis] if n == 1 else n
    return tuple(result)


def broadcasts_to(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(n in (1, m) for n, m in zip(own[::-1], shape[::-1]))


def fitted(operand: Operand, shape: Shape) -> Expr:
    """The value of an operand that must broadcast to `shape` without enlarging it."""
    if not broadcasts_to(operand.shape, shape):
        raise InvalidArguments(f"{operand.name} has shape {operand.shape}, which does not broadcast to {shape}")
    return operand.value


def result_type(*operands: Operand) -> DType:
    """The first float's type, or f64 if any has it. With no floats, the type that all share, else s32 or s64."""
    types = [operand.dtype for operand in operands if operand.dtype]
    floats = [dtype for dtype in types if dtype.is_float]
    if floats:
        return F64 if F64 in floats else floats[0]
    return F32 if not types else types[0] if len(set(types)) == 1 else S64 if S64 in types else S32


def precision(*dtypes: DType | None) -> DType:
    """The narrowest compute type that holds every one of the types exactly."""
    return F64 if F64 in dtypes or S32 in dtypes or S64 in dtypes else F32


def float_precision(*dtypes: DType | None) -> DType:
    """The narrowest compute type that holds the floats among the types. Integers have no say."""
    return F64 if F64 in dtypes else F32


def float_or_f32(dtype: DType | None) -> DType:
    """The type of a result that has fractions, from its operand's."""
    return dtype if dtype and dtype.is_float else F32


def from_list(name: str, given: object) -> np.ndarray:
    """Python's numbers have no width, so they count as f32."""
    check_list(given, f"the list {name}", with_arrays=True)
    try:
        array = np.array(given)
        if array.dtype.kind in "biuf":
            with np.errstate(over="ignore"):
                return array.astype(np.float32) if array.dtype.kind != "b" else array
    except (ValueError, TypeError):
        pass
    raise InvalidArguments(f"{name} is a list that is not a rectangle of numbers; use an array")


def stored_types(stores: Sequence[Store]) -> list[DType]:
    """The type of everything that the stores read or write as a real."""
    loads = [node.payload for node in walk(value for _, value in stores) if node.op == "load"]
    return [view.dtype for view in (*loads, *(view for view, _ in stores))]
