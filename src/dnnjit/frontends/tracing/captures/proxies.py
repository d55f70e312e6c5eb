"""What stands in a captured NumPy array's place while a function is traced, to see what NumPy does with it.

Views and cheap, exact arithmetic give another proxy, which has both NumPy's result and a traced value. Where that
reaches an operation, the graph computes it on each call. Anything else *reads* the array: NumPy's result is then a
constant of the trace, and the guard compares the array's values. A write in place always goes into the graph.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dnnjit.compiler.program import address_of
from dnnjit.core.errors import Error
from dnnjit.core.view import View
from dnnjit.frontends.tracing.captures.survey import NUMPY_ARRAYS
from dnnjit.frontends.tracing.captures.usage import Usage, untraceable
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.storage import arrays

# NumPy's functions, methods and attributes, by name.
_LAYOUT = {
    *("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags", "device", "len", "__dlpack_device__"),
    *("result_type", "can_cast", "empty_like", "zeros_like", "ones_like", "iscomplexobj", "isrealobj", "repr", "str"),
}
_VIEWS = {
    *("getitem", "T", "mT", "real", "view", "reshape", "ravel", "squeeze", "expand_dims", "broadcast_to", "diagonal"),
    *("transpose", "permute_dims", "matrix_transpose", "swapaxes", "moveaxis", "rollaxis", "flip", "fliplr", "flipud"),
    *("split", "array_split", "hsplit", "vsplit", "unstack", "atleast_1d", "atleast_2d", "atleast_3d"),
}
_COPIES = {"copy", "astype", "flatten", "reshape", "ravel"}
_EXACT = {"add", "subtract", "multiply", "divide", "negative", "absolute", "square", "sqrt", "maximum", "minimum"}
_WRITES = {"setitem", "fill", "copyto"}


@dataclass(eq=False)
class _Origin:
    """The memory that a proxy shares with its views: a captured array's own, or that of a result from `sources`."""

    array: np.ndarray
    sources: frozenset[int]  # the ids of captured arrays
    tracer: Tracer | None = None  # of a result
    is_read: bool = False  # NumPy may have written a result since, so only its own values count


def _mapped(change: Callable[["Proxy"], Any], given: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)(_mapped(change, item) for item in given)
    if type(given) is dict:
        return {key: _mapped(change, item) for key, item in given.items()}
    return change(given) if type(given) is Proxy else given


def unwrapped(given: object) -> Any:
    return _mapped(lambda proxy: proxy._array, given)


def _assign(target: Any, value: object) -> None:
    target[...] = value


def _forwarded(name: str, function: Callable[..., object]) -> Callable[..., Any]:
    return lambda self, *operands, **options: self._apply(name, function, (self, *operands), options)


class Proxy(NDArrayOperatorsMixin):
    """To another thread, and after the trace, it is only its array."""

    __slots__ = ("_array", "_origin", "_usage")
    _array: np.ndarray
    _origin: _Origin
    _usage: Usage

    def __init__(self, usage: Usage, array: np.ndarray, origin: _Origin) -> None:
        for name, value in zip(self.__slots__, (array, origin, usage)):
            object.__setattr__(self, name, value)

    @staticmethod
    def of(usage: Usage, array: np.ndarray) -> "Proxy":
        return Proxy(usage, array, _Origin(array, frozenset([id(array)])))

    def lifted(self, usage: Usage) -> Any:
        """For an operation: a traced value, or else the array."""
        origin = self._origin
        if usage is not self._usage or origin.tracer is None or origin.is_read:
            return self._array
        offset = address_of(self._array) - address_of(origin.array) if self._array.size else 0
        return Tracer(usage.recording, replace(View.of(self._array), buffer=origin.tracer.view.buffer, offset=offset))

    def _is_written(self) -> bool:
        if (tracer := self._origin.tracer) is None or self._origin.is_read:
            return self._usage.is_written(self._array)
        return tracer.view.buffer in self._usage.recording.overwritten

    def _apply(
        self, name: str, function: Callable[..., object], operands: Sequence[object], options: dict[str, Any]
    ) -> Any:
        def by_numpy() -> Any:
            return function(*unwrapped(operands), **unwrapped(options))

        usage, found, first = self._usage, list[Proxy](), operands[0] if operands else None
        if not usage.is_tracing:
            return by_numpy()
        _mapped(found.append, (operands, options))
        found = [proxy for proxy in found if proxy._usage is usage]
        if name in _LAYOUT:
            return by_numpy()
        is_traced = any(isinstance(operand, Tracer) for operand in operands)
        is_method = len(found) == 1 and found[0] is first
        if name in _VIEWS and is_method and not is_traced and (views := self._as_views(by_numpy())) is not None:
            return views
        out = first if name in _WRITES else options.get("out")
        target = out[0] if type(out) is tuple else out
        writes_capture = type(target) is Proxy and target._origin.tracer is None
        if is_traced or writes_capture or any(proxy._is_written() for proxy in found):
            traced = self._in_graph(name, function, operands, options)
            return target if target is not None and traced is not None else traced
        has_numbers = all(type(each) is Proxy or isinstance(each, int | float | np.generic) for each in operands)
        if target is None and ((name in _EXACT and has_numbers) or (name in _COPIES and is_method)):
            result = by_numpy()
            with suppress(Error):
                paired = self._paired(result, self._in_graph(name, function, operands, options), found)
                if paired is not None:
                    return paired
        for proxy in found:
            proxy._origin.is_read = True
            for source in proxy._origin.sources:
                usage.read(source)
        return by_numpy()

    def _in_graph(self, name: str, function: Any, operands: Sequence[object], options: dict[str, Any]) -> Any:
        operands, options = _mapped(self._usage.recording.lift, (tuple(operands), options))
        try:
            return (_assign if name in ("fill", "copyto") else function)(*operands, **options)
        except (AttributeError, TypeError) as error:
            raise untraceable(f"NumPy's {name}") from error

    def _as_views(self, result: Any) -> Any:
        """Proxies for a view of this one, or for several. None if the result is anything else."""
        if isinstance(result, list | tuple):
            parts = [self._as_views(part) for part in result]
            return None if any(part is None for part in parts) else type(result)(parts)
        if type(result) not in NUMPY_ARRAYS or result.dtype != self._array.dtype:
            return None
        (low, high), (start, end) = arrays.bounds(result), arrays.bounds(self._array)
        return Proxy(self._usage, result, self._origin) if not result.size or start <= low < high <= end else None

    def _paired(self, result: Any, tracer: Tracer, operands: Sequence["Proxy"]) -> "Proxy | None":
        """A proxy for a result, if the graph gives it in the same type and layout, and in memory of its own."""
        if type(result) not in NUMPY_ARRAYS or not isinstance(tracer, Tracer):
            return None
        ours, theirs = tracer.view, View.of(result)
        is_alike = (ours.dtype, ours.shape, ours.offset) == (theirs.dtype, theirs.shape, 0)
        is_alike = is_alike and all(n == 1 or a == b for n, a, b in zip(ours.shape, ours.strides, theirs.strides))
        if not is_alike or any(np.may_share_memory(result, proxy._array) for proxy in operands):
            return None
        sources = frozenset().union(*(proxy._origin.sources for proxy in operands))
        return Proxy(self._usage, result, _Origin(result, sources, tracer))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._array)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array_"):  # without the memory's own interfaces, NumPy must call __array__
            raise AttributeError(name)
        if callable(getattr(self._array, name)):
            method = _forwarded(name, lambda array, *operands, **options: getattr(array, name)(*operands, **options))
            return method.__get__(self)
        return self._apply(name, operator.attrgetter(name), (self,), {})

    def __setattr__(self, name: str, value: object) -> None:
        if self._usage.is_tracing and self._origin.tracer is None:
            raise untraceable(f"setting {name}")
        setattr(np.asarray(self), name, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Any:
        return self._apply(
            ufunc.__name__ if method == "__call__" else method, getattr(ufunc, method), operands, options
        )

    def __array_function__(self, function: Any, _: object, operands: Sequence[object], options: dict[str, Any]) -> Any:
        return self._apply(function.__name__, getattr(function, "_implementation", function), operands, options)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        if self._usage.is_tracing and self._is_written():
            raise untraceable("reading an array that the graph has written")
        found: np.ndarray = self._apply("asarray", np.asarray, (self,), {"dtype": dtype, "copy": copy})
        return found

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: object, value: Any) -> None:
        is_view = type(value) is Proxy and value._origin is self._origin and type(place := self[index]) is Proxy
        if not (is_view and place._array.__array_interface__ == value._array.__array_interface__):  # after x[i] += y
            self._apply("setitem", operator.setitem, (self, index, value), {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    __hash__ = None  # type: ignore[assignment]
    __getitem__, __len__ = _forwarded("getitem", operator.getitem), _forwarded("len", len)
    __contains__, __index__ = _forwarded("in", operator.contains), _forwarded("index", operator.index)
    __bool__, __int__, __float__ = (_forwarded(kind.__name__, kind) for kind in (bool, int, float))
    __repr__, __str__, __format__ = (_forwarded(each.__name__, each) for each in (repr, str, format))
    __copy__, __deepcopy__ = _forwarded("copy", lambda array: array.copy()), _forwarded("deepcopy", deepcopy)
    __dlpack__ = _forwarded("DLPack", lambda array, **options: array.__dlpack__(**options))
