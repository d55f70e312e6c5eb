"""What stands for an array while a function is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from dnnjit.api.dispatch import named_errors
from dnnjit.api.elementwise import binary, eltwise
from dnnjit.api.movement import reduce, reorder
from dnnjit.api.products import matmul
from dnnjit.api.tensors import argmax, argmin, cast
from dnnjit.api.tracing import views
from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import BOOL, F32, as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.core.view import Shape, View
from dnnjit.ops.options import as_axis

if TYPE_CHECKING:
    from dnnjit.api.tracing.recording import Recording

Operator = Callable[..., Any]
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "max", "min", "floor_div", "mod", "fmod")
_TORCH_IN_PLACE = {"add_": "add", "sub_": "subtract", "mul_": "multiply", "div_": "divide", "__idiv__": "divide"}


def _binary(algorithm: str, dtype: Any = None) -> Operator:
    def operator(a: Any, b: Any, out: Any = None) -> Any:
        wanted = dtype or (_mixed_type(a, b) if algorithm in _ARITHMETIC else None)
        return binary(a, b, algorithm, out=out, out_dtype=wanted if out is None else None)

    return operator


def _mixed_type(*operands: Any) -> Any:
    """As in NumPy, integers and a float give a float. None where the operands are not so mixed."""
    types = [as_dtype(x.dtype) for x in operands if hasattr(x, "dtype") and not isinstance(x, np.generic)]
    floats = [dtype for dtype in types if dtype.is_float]
    if len(floats) == len(types):
        return None
    return floats[0] if floats else F32 if any(isinstance(x, float | np.floating) for x in operands) else None


def _unary(algorithm: Any) -> Operator:
    return lambda x, out=None: eltwise(x, algorithm, out=out)


def _divide(a: Any, b: Any, out: Any = None) -> Any:
    """As in NumPy, the quotient of integers is a float."""
    is_whole = not any(as_dtype(x.dtype).is_float for x in (a, b) if hasattr(x, "dtype"))
    return _binary("div", F32 if is_whole else None)(a, b, out)


def _power(x: Any, exponent: Any, out: Any = None) -> Any:
    if not isinstance(exponent, Real) or not as_dtype(x.dtype).is_float:
        return _binary("pow")(x, exponent, out)
    return eltwise(x, "pow", 1.0, float(exponent), out=out)


def _invert(x: Any, out: Any = None) -> Any:
    dtype = as_dtype(x.dtype)
    return binary(x, -1 if dtype.kind == "signed" else dtype.limits[1], "xor", out=out)


# By the name of NumPy's ufunc, which reaches the same operator.
OPERATORS: dict[str, Operator] = {
    "add": _binary("add"),
    "subtract": _binary("sub"),
    "multiply": _binary("mul"),
    "divide": _divide,
    "power": _power,
    "maximum": _binary("max"),
    "minimum": _binary("min"),
    "less": _binary("lt", BOOL),
    "less_equal": _binary("le", BOOL),
    "greater": _binary("gt", BOOL),
    "greater_equal": _binary("ge", BOOL),
    "equal": _binary("eq", BOOL),
    "not_equal": _binary("ne", BOOL),
    "matmul": matmul,
    "floor_divide": _binary("floor_div"),
    "remainder": _binary("mod"),
    "left_shift": _binary("shl"),
    "right_shift": _binary("shr"),
    **{f"bitwise_{name}": _binary(name) for name in ("and", "or", "xor")},
    **{name: _binary(name) for name in ("fmod", "logical_and", "logical_or", "logical_xor")},
    "invert": _invert,
    "logical_not": lambda x, out=None: _binary("eq", BOOL)(x, 0, out),
    "negative": _unary("neg"),
    "absolute": _unary("abs"),
    "rint": _unary("round"),
    **{
        name: _unary(name)
        for name in ("exp", "log", "sqrt", "square", "tanh", "sin", "cos", "floor", "ceil", "trunc", "sign")
    },
}


def _forward(name: str) -> Operator:
    return lambda *operands: OPERATORS[name](*operands)


def _methods(name: str) -> tuple[Operator, Operator, Operator]:
    """An operator, its reflection, and its form in place."""
    return _forward(name), lambda a, b: OPERATORS[name](b, a), lambda a, b: OPERATORS[name](a, b, out=a)


def _reduction(algorithm: str) -> Operator:
    def method(x: Any, axis: Any = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None) -> Any:
        return reduce(x, algorithm, axis, keepdims=keepdims, out_dtype=dtype, out=out)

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

    def reshape(self, *shape: Any) -> Tracer:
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

    def transpose(self, *axes: Any) -> Tracer:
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

    def broadcast_to(self, *shape: Any) -> Tracer:
        return self._viewed("broadcast_to", lambda view: views.broadcast(view, views.whole_numbers("shape", shape)))

    def __getitem__(self, index: Any) -> Tracer:
        return self._viewed("indexing", lambda view: views.indexed(view, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        place = self[index]
        if isinstance(value, Tracer) and value.view == place.view:  # as after `x[i] += y`
            return
        source = self.recording.lift(self._element(value) if isinstance(value, Real | np.generic) else value)
        source = source if source.dtype == self.dtype else source.astype(self.dtype)
        reorder(source.broadcast_to(place.shape), out=place)

    def _element(self, number: Any) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                return np.asarray(number, self.dtype)
        except (OverflowError, TypeError, ValueError):
            raise InvalidArguments(f"indexing: the value is {shown(number)}, which {self.dtype} cannot hold") from None

    def copy(self) -> Tracer:
        """A row-major copy."""
        return self.recording.copied(self)

    def astype(self, dtype: Any) -> Tracer:
        """As NumPy's: a float is cut towards zero where it becomes an integer."""
        converted: Tracer = cast(self, dtype)
        return converted

    # Arithmetic

    __add__, __radd__, __iadd__ = _methods("add")
    __sub__, __rsub__, __isub__ = _methods("subtract")
    __mul__, __rmul__, __imul__ = _methods("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _methods("divide")
    __pow__, __rpow__, __ipow__ = _methods("power")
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
    __neg__, __abs__, __invert__ = map(_forward, ("negative", "absolute", "invert"))
    __pos__ = copy
    __hash__ = object.__hash__
    sum, mean, max, min, prod = map(_reduction, ("sum", "mean", "max", "min", "mul"))
    any, all = map(_reduction, ("any", "all"))
    argmax, argmin = argmax, argmin

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        if method != "__call__" or options or ufunc.__name__ not in OPERATORS:
            raise Unimplemented(f"np.{ufunc.__name__} cannot be traced in this way; use dnnjit's operations")
        return OPERATORS[ufunc.__name__](*operands, out=out)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any = (), options: Any = None) -> Any:
        """Without this, `tensor += traced` would make a new value, and leave the captured tensor as it was."""
        name = _TORCH_IN_PLACE.get(getattr(function, "__name__", ""))
        if name is None or options or len(operands) != 2:
            return NotImplemented
        return OPERATORS[name](*operands, out=operands[0])

    def _unknown(self, *_: Any, **__: Any) -> NoReturn:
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
