"""A call's arguments as operations see them, with a view in place of each array.

The native entry point numbers a call's arrays as it meets them. `Arguments` walks in the same order, and fills the
table of handlers through which the native walk reads every other type.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from typing import Any

import numpy as np

from dnnjit.api import arrays
from dnnjit.api.memory import Memory
from dnnjit.api.sparse import Sparse
from dnnjit.compiler.constants import Packed, Use
from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import check_list
from dnnjit.core.view import View
from dnnjit.expr.node import Expr
from dnnjit.forms.blocked import stand_in
from dnnjit.forms.families import Compressed, Nest, SparseViews
from dnnjit.ops.operands import Dropout, Quantized

MAX_NESTING = 16
HANDLERS: dict[type, Any] = {
    Packed: attrgetter("_leaves"),
    Memory: attrgetter("_leaves"),
    Sparse: attrgetter("_leaves"),
    Desc: attrgetter("_key"),
    Quantized: attrgetter(*Quantized.__dataclass_fields__),
    Dropout: attrgetter(*Dropout.__dataclass_fields__),
}


def _scalar(given: np.generic) -> Any:
    return given.item()


def _check_nest(given: Any, depth: int) -> None:
    check_list(given)
    if depth > MAX_NESTING:
        raise InvalidArguments(f"an argument is nested more than {MAX_NESTING} deep")


def leaves(given: Any, depth: int = 0) -> Iterator[Any]:
    """All that lists, tuples and wrappers hold."""
    if isinstance(given, list | tuple | Quantized | Dropout):
        _check_nest(given, depth)
        for item in given if isinstance(given, list | tuple) else vars(given).values():
            yield from leaves(item, depth + 1)
    else:
        yield given


@dataclass
class Arguments:
    sources: list[tuple[View, np.ndarray] | Use] = field(default_factory=list)  # in the order of the native walk
    by_identity: list[Any] = field(default_factory=list)  # these must outlive a signature that holds their ids

    def convert(self, given: Any, depth: int = 0) -> Any:
        kind = type(given)
        if given is None or kind in (bool, int, float, str):
            return given
        _check_nest(given, depth)
        if kind in (list, tuple):
            return kind(self.convert(item, depth + 1) for item in given)
        if kind in (Quantized, Dropout):
            return kind(*(self.convert(item, depth + 1) for item in HANDLERS[kind](given)))
        if kind is Packed:
            self.sources.append(use := Use(given))
            return use.view
        if kind is Sparse:
            shape, rows, columns = self.convert(given._leaves)
            return SparseViews(shape, Compressed(*rows), Compressed(*columns))
        if kind is Memory:
            return stand_in(given.desc, self.convert(given._leaves[1]))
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
        """The arrays among the arguments, apart from those of `Packed` weights."""
        return [source[1] for source in self.sources if not isinstance(source, Use)]

    def overlaps(self, written: list[View]) -> dict[View, View | None]:
        """Checks the outputs. Gives each input that overlaps one, with that output if it is the very same elements."""
        plain = dict(source for source in self.sources if not isinstance(source, Use))
        found: dict[View, View | None] = {}
        for out in written:
            check_output(out, out in plain and plain[out].flags.writeable)
            for view, array in plain.items():
                if view is not out and overlap(plain[out], array):
                    if view in written:
                        raise InvalidArguments("two outputs overlap; give each its own memory")
                    same = (view.shape, view.strides, view.dtype.size) == (out.shape, out.strides, out.dtype.size)
                    same = same and arrays.bounds(array) == arrays.bounds(plain[out]) and view not in found
                    found[view] = out if same else None
        return found


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    (low, high), (start, end) = arrays.bounds(a), arrays.bounds(b)
    return bool(a.size and b.size and low < end and start < high)


def check_output(view: View, is_writeable: bool = True) -> None:
    if not is_writeable:
        raise InvalidArguments("out is read-only; use a writeable array")
    if view.overlaps_itself:
        raise InvalidArguments("out's elements share memory, as a broadcast array's do; use a dense array")


def copied_aside(view: View) -> tuple[Nest, View]:
    """The copy of an input that an output would overwrite too early, and the view to read in its place."""
    distinct = view.distinct()
    copy = View.dense(distinct.shape, view.dtype, view.order)
    return Nest.copy(distinct, copy), copy.broadcast(view.shape)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """An operation's results, whether it gives one or several."""
    return result if isinstance(result, tuple) else (result,)


def physical(view: View) -> View:
    """The memory behind a view, which may be a stand-in."""
    return physical(view.buffer.blocked.physical) if view.buffer.blocked else view


def rebuilt(given: Any, change: Callable[[Any], Any], into: Any = (), depth: int = 0) -> Any:
    """With `change` applied to whatever is not a list, a tuple, or a wrapper of the types `into`."""
    if type(given) in (list, tuple) or HANDLERS.get(type(given)) is tuple:
        _check_nest(given, depth)
        return type(given)(rebuilt(item, change, into, depth + 1) for item in given)
    if isinstance(given, into):
        return type(given)(*rebuilt(HANDLERS[type(given)](given), change, into, depth))
    return change(given)


def replace_views(given: Any, change: Callable[[View], View]) -> Any:
    """Converted arguments, with each view of memory changed."""

    def leaf(item: Any) -> Any:
        if not isinstance(item, View):
            return item
        blocked = item.buffer.blocked
        return stand_in(blocked.desc, change(physical(item))) if blocked else change(item)

    return rebuilt(given, leaf, (Quantized, Dropout))
