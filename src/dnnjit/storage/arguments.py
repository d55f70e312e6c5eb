"""A call's arguments as operations see them, with a view in place of each array.

The native entry point numbers a call's arrays as it meets them. `Arguments` walks in the same order, and fills the
table of handlers through which the native walk reads every other type.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from typing import Any, TypeAlias, cast

import numpy as np

from dnnjit.compiler.constants import Packed, Use
from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.ir.blocked import logical_view
from dnnjit.ir.families import Compressed, SparseViews
from dnnjit.ops.arguments import check_nesting
from dnnjit.ops.base import Op, Outputs
from dnnjit.ops.operands import Array, Dropout, Quantized
from dnnjit.storage import arrays
from dnnjit.storage.memory import Memory
from dnnjit.storage.sparse import Sparse

Source: TypeAlias = tuple[View, np.ndarray] | Use  # an array with its view, or packed weights
HANDLERS: dict[type, Callable[[Any], Any]] = {
    Outputs: tuple,
    dict: lambda given: tuple(given.items()),
    Packed: attrgetter("_leaves"),
    Memory: attrgetter("_leaves"),
    Sparse: attrgetter("_leaves"),
    Desc: attrgetter("_key"),
    Quantized: attrgetter(*Quantized.__dataclass_fields__),
    Dropout: attrgetter(*Dropout.__dataclass_fields__),
}


def _scalar(given: np.generic) -> Any:
    return given.item()


@dataclass
class Arguments:
    sources: list[Source] = field(default_factory=list)  # in the order of the native walk
    by_identity: list[object] = field(default_factory=list)  # these must outlive a signature that holds their ids
    signature: list[object] = field(default_factory=list)  # for a device: all that a plan could depend on
    immutable: set[int] = field(default_factory=set)  # the ids of arrays that never change

    def convert(self, given: Array, depth: int = 0) -> Array:
        first, converted, mark = len(self.sources), self._converted(given, depth), cast(object, None)
        if isinstance(given, Memory):
            mark = given._leaves[0]
        elif isinstance(given, Sparse):
            self.immutable.update(id(source[1]) for source in self.sources[first:] if not isinstance(source, Use))
        elif isinstance(converted, View):
            mark = converted.dtype, converted.shape, converted.strides
        elif isinstance(converted, list | tuple | dict):
            mark = tuple(converted) if isinstance(converted, dict) else len(converted)
        elif isinstance(converted, float):
            mark = converted.hex()
        elif converted is given or isinstance(given, np.generic):
            mark = converted if isinstance(converted, Hashable) else object()
        self.signature.append((type(converted), mark))
        return converted

    def _converted(self, given: Array, depth: int) -> Array:
        kind = type(given)
        if given is None or kind in (bool, int, float, str):
            return given
        check_nesting(given, depth)
        if kind in (list, tuple, Outputs):
            return kind(self.convert(item, depth + 1) for item in given)
        if kind in (Quantized, Dropout):
            return kind(*(self.convert(item, depth + 1) for item in HANDLERS[kind](given)))
        if kind is dict:
            return {key: self.convert(item, depth + 1) for key, item in given.items()}
        if isinstance(given, Op):
            HANDLERS[kind] = attrgetter(*kind.annotations)
            return given.map(lambda item: self.convert(item, depth + 1))
        if kind is Packed:
            self.sources.append(use := Use(given))
            return use.view
        if kind is Sparse:
            shape, rows, columns = self.convert(given._leaves)
            return SparseViews(shape, Compressed(*rows), Compressed(*columns))
        if kind is Memory:
            return logical_view(given.desc, self.convert(given._leaves[1]))
        if isinstance(given, np.generic):
            HANDLERS[kind] = _scalar
            return given.item()
        if isinstance(given, list | tuple) and type(given).__iter__ in (list.__iter__, tuple.__iter__):
            HANDLERS[kind] = tuple  # such as torch.Size
            return self.convert(tuple(given), depth + 1)
        if isinstance(given, np.dtype):
            HANDLERS[kind] = attrgetter("num", "byteorder")
        elif isinstance(given, type | Expr | DType | Enum) or (kind.__module__, kind.__name__) == ("torch", "dtype"):
            HANDLERS[kind] = id
            self.by_identity.append(given)
        elif arrays.is_array(given):
            array = arrays.located(given)
            if kind not in HANDLERS and kind is not np.ndarray:
                HANDLERS[kind] = arrays.tensor_handler(kind) if arrays.is_tensor(given) else arrays.as_numpy
            self.sources.append((view := View.of(array), array))
            return view
        return given

    @property
    def memory(self) -> list[Any]:
        return memory_of(self.sources)


def memory_of(sources: list[Source]) -> list[np.ndarray]:
    """The arrays, apart from those of `Packed` weights."""
    return [source[1] for source in sources if not isinstance(source, Use)]


def view_of_array(array: Array) -> tuple[View, np.ndarray]:
    (walk := Arguments()).convert(array)
    (source,) = walk.sources
    assert not isinstance(source, Use)
    return source


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    (low, high), (start, end) = arrays.bounds(a), arrays.bounds(b)
    return bool(a.size and b.size and low < end and start < high)
