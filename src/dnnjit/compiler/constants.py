"""Constant weights. Laying them out is a node of the program that runs once, while planning."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from dnnjit.backends.cpu.schedule import Layout
from dnnjit.compiler.context import Context
from dnnjit.core.dtypes import F64, S8
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import aligned_bytes, allocate
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.view import Buffer, View
from dnnjit.core.vnni import in_elements
from dnnjit.ir.families import Form
from dnnjit.jit.llvm import LOCK
from dnnjit.machine.target import SAFE_WEIGHT

_PLAIN = "plain"
_tokens: dict[Hashable, int] = {}
_next_token = count()
MAX_TOKENS = 1 << 14


@dataclass(frozen=True)
class _Chained:
    """The way back from a layout of all of another layout. `between` is the first one's copy, as the second read it."""

    first: Any
    between: View
    second: Layout

    def restore(self, laid: View, source: View) -> list[Form]:
        copy = self.first.allocate(source)
        return [
            *self.second.restore(laid, replace(self.between, buffer=copy.buffer)),
            *self.first.restore(copy, source),
        ]


Sources = dict[Hashable, tuple[View, Layout | _Chained]]  # the copies from which the weights can be restored


class Packed:
    """An immutable snapshot of weights, made by `pack`. It is laid out for each use on first need."""

    __slots__ = ("__weakref__", "_copies", "_identity", "_leaves", "_magnitude", "_plain", "_read", "_sources")

    def __init__(self, array: np.ndarray) -> None:
        if not isinstance(array, np.ndarray):
            raise InvalidArguments(f"Packed: got a {type(array).__name__}; use dj.pack(w)")
        given = View.of(array)
        self._plain = View.dense(given.shape, given.dtype, given.order)
        snapshot = allocate(self._plain)
        snapshot[...] = array
        is_small = (
            given.dtype is S8 and snapshot.size and -SAFE_WEIGHT <= snapshot.min() <= snapshot.max() <= SAFE_WEIGHT
        )
        self._magnitude = SAFE_WEIGHT if is_small else None
        self._copies: dict[Hashable, tuple[View, np.ndarray]] = {}
        self._sources: Sources = {}
        self._identity: object = None  # unique, once a program depends on these very values
        self._read: set[Hashable] = set()  # the layouts that some program reads
        self._hold({_PLAIN: (self._plain, snapshot)}, {})

    def _hold(self, copies: dict[Hashable, tuple[View, np.ndarray]], sources: Sources) -> None:
        # Weights with equal tokens hold the same layouts in the same order, so they share their memo entries.
        if len(_tokens) > MAX_TOKENS:
            _tokens.clear()
        key = (self._plain.dtype, self._plain.shape, self._plain.strides, self._magnitude, self._identity, *copies)
        leaves = (_tokens.setdefault(key, next(_next_token)), *(array for _, array in copies.values()))
        self._copies, self._sources, self._leaves = copies, sources, leaves  # no call, so no interrupt, parts these

    @property
    def shape(self) -> tuple[int, ...]:
        return self._plain.shape

    @property
    def ndim(self) -> int:
        return self._plain.rank

    @property
    def dtype(self) -> np.dtype:
        return self._plain.dtype.numpy

    @property
    def nbytes(self) -> int:
        """The memory that it holds now."""
        return sum(array.nbytes for _, array in self._copies.values())

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("packed weights can only be read through a copy")
        with LOCK:
            return np.array(self._unpacked(), dtype)

    def __reduce__(self) -> Reduced:
        return as_call("Packed", np.asarray(self))

    def _unpacked(self) -> np.ndarray:
        if _PLAIN in self._copies:
            return self._copies[_PLAIN][1]
        plain = allocate(self._plain)
        for key, (source, layout) in self._sources.items():
            laid, data = self._copies[key]
            Context.current().run(layout.restore(laid, source), {laid.buffer: data, self._plain.buffer: plain})
        return plain

    # For the compiler, which holds LOCK

    def _fold_source(self) -> np.ndarray:
        """The values, for a constant that is computed from them. No other weights may then share their programs."""
        if self._identity is None:
            self._identity = object()
            self._hold(self._copies, self._sources)
        return self._unpacked()

    def _lay_out(self, source: View, layout: Layout, parent: Hashable, context: Context) -> Hashable:
        """The key of `source`, a part of the copy `parent`, in a layout.

        The snapshot goes once the layouts hold all of it, exactly.
        """
        key: Hashable = (parent, source.dtype, source.shape, source.strides, source.offset, layout)
        if key not in self._copies:
            source, laid = replace(source, buffer=self._plain.buffer), layout.allocate(source)
            data = aligned_bytes(laid.buffer.nbytes)
            held = self._unpacked() if parent == _PLAIN else self._copies[parent][1]
            context.run(layout.fill(source, laid), {source.buffer: held, laid.buffer: data})
            copies, sources = {**self._copies, key: (laid, data)}, self._sources
            is_exact = laid.dtype in (source.dtype, F64) or in_elements(source).dtype.bits < 32
            restores = is_exact and layout.restore(laid, source)
            if restores and parent in sources and in_elements(source).size == self._copies[parent][0].size:
                (origin, first), sources = sources[parent], {k: v for k, v in sources.items() if k != parent}
                sources[key] = origin, _Chained(first, source, layout)
            elif restores and parent == _PLAIN and not self._is_covered_by(sources):
                sources = {**sources, key: (source, layout)}
                if self._is_covered_by(sources):
                    del copies[_PLAIN]
            self._hold(copies, sources)
        return key

    def _is_covered_by(self, layouts: Sources) -> bool:
        """Whether every element can be restored from the layouts."""
        sources, size = [in_elements(source) for source, _ in layouts.values()], self._plain.dtype.size
        if len(sources) < 2:
            return bool(sources) and sources[0].distinct().size == self._plain.size
        held = np.zeros(self._plain.size, bool)
        for view in sources:
            np.ndarray(view.shape, bool, held, view.offset // size, [s // size for s in view.strides])[...] = True
        return bool(held.all())


class Use:
    """One place where a `Packed` stands among a call's arguments. Another call may have other weights in each."""

    def __init__(self, packed: Packed) -> None:
        self.packed, self.view = packed, replace(packed._plain, buffer=Buffer(packed._plain.buffer.nbytes, self))
        self._buffers: dict[Hashable, Buffer] = {_PLAIN: self.view.buffer}
        self._recipes: dict[Hashable, tuple[View, Layout, Hashable]] = {}

    @property
    def magnitude(self) -> int | None:
        """A bound on the weights that is tighter than their type's, and holds for all that share their programs."""
        return self.packed._magnitude

    def laid_out(self, source: View, layout: Layout, context: Context) -> View:
        """`source`, a part of `view` or of an earlier layout, in a layout."""
        parent = next((key for key, buffer in self._buffers.items() if buffer is source.buffer), _PLAIN)
        key = self.packed._lay_out(source, layout, parent, context)
        self._recipes[key] = source, layout, parent
        laid = self.packed._copies[key][0]
        return replace(laid, buffer=self._buffers.setdefault(key, Buffer(laid.buffer.nbytes, self)))

    def restore_if(self, used: Collection[Buffer], context: Context) -> None:
        """Bring the snapshot back where a program reads it, and drop a layout that only led to another."""
        packed = self.packed
        for key, recipe in self._recipes.items():
            if self._buffers[key] in used:
                packed._read.add(packed._lay_out(*recipe, context))  # another use may just have dropped it
        parents = {parent for _, _, parent in self._recipes.values()}
        if spare := parents - {_PLAIN, *packed._sources, *packed._read}:
            packed._hold({key: copy for key, copy in packed._copies.items() if key not in spare}, packed._sources)
        if self.view.buffer in used and _PLAIN not in packed._copies:
            packed._hold({**packed._copies, _PLAIN: (packed._plain, packed._unpacked())}, packed._sources)

    def arrays(self) -> list[tuple[Buffer, np.ndarray]]:
        """Each array that a call passes, with the buffer that means it."""
        return [(self._buffers.get(key) or Buffer(), data) for key, (_, data) in self.packed._copies.items()]
