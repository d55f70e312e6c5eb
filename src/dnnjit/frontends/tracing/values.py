"""What stands for an array while a function is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from dnnjit.core.desc import Desc
from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors
from dnnjit.core.view import Shape, View
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.tracing import ufuncs, views
from dnnjit.ops.movement import reorder
from dnnjit.ops.options import as_axis
from dnnjit.ops.reduction import argmax, argmin

if TYPE_CHECKING:
    from dnnjit.frontends.tracing.recording import Recording

Operator = Callable[..., Any]
_TORCH_IN_PLACE = {"add_": "add", "sub_": "subtract", "mul_": "multiply", "div_": "divide", "__idiv__": "divide"}


def _applied(name: str, *operands: object, out: object = None) -> Any:
    traced = next(x for x in (*operands, out) if isinstance(x, Tracer))
    if dispatch.recorder() is None:
        raise InvalidArguments(f"{name}: {traced} is used outside its function; return it, and use the graph's result")
    return ufuncs.apply(name, operands, out, traced.recording.lift)


def _forward(name: str) -> Operator:
    return lambda *operands: _applied(name, *operands)


def _methods(name: str) -> tuple[Operator, Operator, Operator]:
    """An operator, its reflection, and its form in place."""
    return _forward(name), lambda a, b: _applied(name, b, a), lambda a, b: _applied(name, a, b, out=a)


def _accumulation(algorithm: str) -> Operator:
    def method(x: Tracer, axis: object = None, dtype: object = None, out: object = None, keepdims: bool = False) -> Any:
        return ufuncs.reduction(algorithm, x, axis, dtype, out, keepdims, x.recording.lift)

    return method


def _choice(algorithm: str) -> Operator:
    def method(
        x: Tracer, axis: object = None, out: object = None, keepdims: bool = False, *, dtype: object = None
    ) -> Any:
        return ufuncs.reduction(algorithm, x, axis, dtype, out, keepdims, x.recording.lift)

    return method


class Tracer:
    """An array whose shape and type are known, and whose values come only when the graph runs."""

    __slots__ = ("recording", "view")

    def __init__(self, recording: Recording, view: View) -> None:
        self.recording, self.view = recording, view

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return self.view.rank

    @property
    def size(self) -> int:
        return self.view.size

    @property
    def dtype(self) -> np.dtype:
        return self.view.dtype.numpy

    @property
    def strides(self) -> Shape:
        return self.view.strides

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a value with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[i] for i in range(len(self)))

    # Views

    def _viewed(self, name: str, change: Callable[[View], View]) -> Tracer:
        with named_errors(name):
            if self.view.buffer.blocked:
                raise InvalidArguments("the value has a blocked layout, which has no views; reorder it to a plain one")
            return Tracer(self.recording, change(self.view))

    def reshape(self, *shape: object) -> Tracer:
        """A view where strides can express it, and else a copy."""

        def change(view: View) -> View:
            extents = views.resolved_shape(view.shape, views.whole_numbers("the shape", shape))
            found = views.reshaped(view, extents)
            if found is None:
                found = views.reshaped(copy := self.copy().view, extents)
                self.recording.note_reshaped(view.buffer, copy.buffer)
            assert found is not None
            return found

        return self._viewed("reshape", change)

    def ravel(self) -> Tracer:
        return self.reshape(-1)

    def flatten(self) -> Tracer:
        return self.copy().ravel()

    def transpose(self, *axes: object) -> Tracer:
        order = tuple(reversed(range(self.ndim))) if len(axes) < 2 and all(axis is None for axis in axes) else axes
        return self._viewed("transpose", lambda view: views.permuted(view, views.whole_numbers("axes", order)))

    def swapaxes(self, first: int, second: int) -> Tracer:
        with named_errors("swapaxes"):
            axes, i, j = list(range(self.ndim)), as_axis(first, self.ndim), as_axis(second, self.ndim)
        axes[i], axes[j] = j, i
        return self.transpose(axes)

    @property
    def T(self) -> Tracer:
        return self.transpose()

    @property
    def mT(self) -> Tracer:
        return self.swapaxes(-1, -2)

    def squeeze(self, axis: int | tuple[int, ...] | None = None) -> Tracer:
        listed = axis if isinstance(axis, tuple) else [axis]
        ones = [i for i, n in enumerate(self.shape) if n == 1]
        with named_errors("squeeze"):
            dropped = ones if axis is None else [as_axis(each, self.ndim) for each in listed]
            if not set(dropped) <= set(ones):
                raise InvalidArguments(f"axis is {axis}, but the shape is {self.shape}; name axes of size 1")
        return self.reshape([n for i, n in enumerate(self.shape) if i not in dropped])

    def broadcast_to(self, *shape: object) -> Tracer:
        return self._viewed("broadcast_to", lambda view: views.broadcast(view, views.whole_numbers("shape", shape)))

    def __getitem__(self, index: object) -> Tracer:
        return self._viewed("indexing", lambda view: views.indexed(view, index))

    def __setitem__(self, index: object, value: object) -> None:
        place = self[index]
        if isinstance(value, Tracer) and value.view == place.view:  # as after `x[i] += y`
            return
        with named_errors("indexing"):
            is_literal = isinstance(value, Real | np.generic | list | tuple)
            source = self.recording.lift(ufuncs.elements(value, self.dtype) if is_literal else value)
        source = source if source.dtype == self.dtype else source.astype(self.dtype)
        reorder(source.broadcast_to(place.shape), out=place)

    def copy(self) -> Tracer:
        """A row-major copy."""
        return self.recording.copied(self)

    def astype(self, dtype: object) -> Tracer:
        """As NumPy's: a float is cut towards zero where it becomes an integer."""
        converted: Tracer = ufuncs.astype(self, dtype)
        return converted

    # Arithmetic

    __add__, __radd__, __iadd__ = _methods("add")
    __sub__, __rsub__, __isub__ = _methods("subtract")
    __mul__, __rmul__, __imul__ = _methods("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _methods("divide")
    __rpow__, __ipow__ = _methods("power")[1:]
    __matmul__, __rmatmul__, __imatmul__ = _methods("matmul")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _methods("floor_divide")
    __mod__, __rmod__, __imod__ = _methods("remainder")
    __and__, __rand__, __iand__ = _methods("bitwise_and")
    __or__, __ror__, __ior__ = _methods("bitwise_or")
    __xor__, __rxor__, __ixor__ = _methods("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _methods("left_shift")
    __rshift__, __rrshift__, __irshift__ = _methods("right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_forward, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __neg__, __pos__, __abs__, __invert__ = map(_forward, ("negative", "positive", "absolute", "invert"))
    __hash__ = object.__hash__
    sum, mean, prod = map(_accumulation, ("sum", "mean", "mul"))
    max, min, any, all = map(_choice, ("max", "min", "any", "all"))
    argmax, argmin = argmax, argmin

    def __pow__(self, exponent: object) -> Any:
        """With NumPy's two shortcuts: the square of a boolean is narrower than its power, and -inf has no root."""
        if type(exponent) is float and exponent == 0.5 and issubclass(self.dtype.type, np.floating):
            return _applied("sqrt", self)
        is_square = type(exponent) is int and exponent == 2
        return _applied("square", self) if is_square else _applied("power", self, exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        if method != "__call__" or options or ufunc.__name__ not in ufuncs.NAMES:
            raise Unimplemented(f"np.{ufunc.__name__} cannot be traced in this way; use dnnjit's operations")
        return _applied(ufunc.__name__, *operands, out=out)

    @classmethod
    def __torch_function__(cls, function: object, _: object, operands: Any = (), options: object = None) -> Any:
        """Without this, `tensor += traced` would make a new value, and leave the captured tensor as it was."""
        name = _TORCH_IN_PLACE.get(getattr(function, "__name__", ""))
        if name is None or options or len(operands) != 2:
            return NotImplemented
        return _applied(name, *operands, out=operands[0])

    def _unknown(self, *_: object, **__: object) -> NoReturn:
        raise InvalidArguments(
            f"a traced value of shape {self.shape} has no data until the graph runs, so Python and NumPy cannot read "
            "it or branch on it; use dj.select and dnnjit's other operations, with out= to write into an array"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = item = tolist = _unknown


class MemoryTracer(Tracer):
    """What stands for a `Memory`."""

    __slots__ = ("desc",)

    def __init__(self, recording: Recording, view: View, desc: Desc) -> None:
        super().__init__(recording, view)
        self.desc = desc
