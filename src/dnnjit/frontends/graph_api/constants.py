"""The cache of constant tensors: their packed copies, and all that a partition computes from those alone."""

import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from dnnjit.compiler.constants import Packed
from dnnjit.compiler.program import address_of
from dnnjit.core import settings
from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.pickles import ByState
from dnnjit.frontends.tracing.compiled import Compiled
from dnnjit.jit.llvm import LOCK
from dnnjit.ops.operands import Array
from dnnjit.storage import arrays
from dnnjit.storage.packing import pack

MEGABYTE = 1 << 20
_VARIABLE = "GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY"


@dataclass(frozen=True)
class ConstantCacheInfo(ByState):
    entries: int
    megabytes: float
    capacity: float  # in megabytes


@dataclass(frozen=True)
class _Entry:
    program: Compiled
    packed: Sequence[Packed]
    watchers: Sequence[weakref.ref[object]]


_entries: dict[Hashable, _Entry] = {}
_capacity: float | None = None


def capacity() -> float:
    global _capacity
    if _capacity is None:
        text = settings.variable(_VARIABLE) or ""
        if not isinstance(text, settings.Tolerated) and not re.fullmatch(r"((cpu|gpu):[0-9]{1,15};?)*", text):
            raise InvalidArguments(f"DNNJIT_{_VARIABLE} is {shown(text)}; use megabytes, as in cpu:1024")
        found = re.findall(r"(?<![a-z])cpu:\s*\+?([0-9]+)", text.lower())
        _capacity = float(found[-1]) if found else inf
    return _capacity


def _held() -> int:
    return sum(packed.nbytes for entry in list(_entries.values()) for packed in entry.packed)


def configure(megabytes: object) -> ConstantCacheInfo:
    """Any new capacity empties the cache."""
    global _capacity
    if megabytes is not None:
        if not isinstance(megabytes, int | float) or not megabytes >= 0:
            raise InvalidArguments(f"capacity is {shown(megabytes)}; use megabytes, 0 for no cache, or math.inf")
        with LOCK:
            _capacity = inf if megabytes >= 2**60 else float(megabytes)
            _entries.clear()
    return ConstantCacheInfo(len(_entries), _held() / MEGABYTE, capacity())


def _owner(given: Array) -> object:
    """What keeps an array's memory alive. Slicing an array anew for each call gives other objects of one owner."""
    if arrays.is_tensor(given):
        return given.untyped_storage()
    return arrays.base_of(given) if isinstance(given, np.ndarray) else given


def cached(user: object, constants: Sequence[Array], build: Callable[[Sequence[Packed]], Compiled]) -> Compiled | None:
    """What `build` made of packed copies of these very arrays, or None where the cache has no room for them.

    An entry ends with its user or with any of its arrays, so no later array at the same address meets it.
    """
    owners, views = [user, *map(_owner, constants)], [arrays.as_numpy(given) for given in constants]
    key = *map(id, owners), *((address_of(view), view.shape, view.strides, view.dtype) for view in views)
    if entry := _entries.get(key):
        return entry.program
    with LOCK:
        if _held() + sum(view.nbytes for view in views) > capacity() * MEGABYTE or not capacity():
            return None
        try:
            watchers = [weakref.ref(owner, lambda _: _entries.pop(key, None)) for owner in owners]
        except TypeError:  # nothing would tell of this owner's end
            return None
        packed = [pack(view) for view in views]
        _entries[key] = entry = _Entry(build(packed), packed, watchers)
    return entry.program
