"""Nested containers as a flat list of leaves and a hashable outline."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from dnnjit.compiler.constants import Packed
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import check_list
from dnnjit.storage.sparse import Sparse

MAX_DEPTH = 32
LEAF = None
# That of a leaf is LEAF, that of a container (type, keys, children), and that of a static value (type, value, None).
Outline: TypeAlias = "tuple[Any, Any, tuple[Outline, ...] | None] | None"


class _Borrowed:
    """In an outline, the type of a weak reference that stands for its object."""


def flatten(
    given: Any, is_leaf: Callable[[object], bool], leaves: list[object], weak: bool = False, depth: int = 0
) -> Outline:
    """The outline of `given`, whose leaves are appended to `leaves`. Sequences, dicts and dataclasses are opened.

    A `weak` outline does not keep a `Packed` alive.
    """
    if is_leaf(given):
        leaves.append(given)
        return LEAF
    if depth > MAX_DEPTH:
        raise InvalidArguments(f"an argument or result is nested more than {MAX_DEPTH} deep")
    kind = type(given)
    keys: Hashable
    if isinstance(given, list | tuple):
        if kind is list and given and type(given[0]) is list:
            check_list(given)
        keys, items = None, given
    elif isinstance(given, dict):
        keys, items = tuple(given), list(given.values())
    elif dataclasses.is_dataclass(kind):
        keys = tuple(field.name for field in dataclasses.fields(kind))
        keys += tuple(key for key in getattr(given, "__dict__", ()) if key not in keys and not hasattr(kind, key))
        items = [getattr(given, key) for key in keys]
    elif kind is Sparse and all(map(is_leaf, given._leaves[1])):
        keys, items = ("_leaves",), [given._leaves]
    elif kind is Packed and weak:
        return _Borrowed, weakref.ref(given), None
    elif kind is float or issubclass(kind, np.floating):
        return kind, float(given).hex(), None  # its digits tell 0.0 from -0.0, and match a NaN
    else:
        return kind, given, None
    return kind, keys, tuple([flatten(item, is_leaf, leaves, weak, depth + 1) for item in items])


def leaves_of(given: object, is_leaf: Callable[[object], bool]) -> list[Any]:
    flatten(given, is_leaf, leaves := list[object]())
    return leaves


def mapped(change: Callable[[Any], object], given: object, is_leaf: Callable[[object], bool]) -> Any:
    """With each leaf changed."""
    outline = flatten(given, is_leaf, leaves := list[object]())
    return unflatten(outline, map(change, leaves))


def borrowed(outline: Outline) -> Iterator[Packed]:
    """Each `Packed` of a weak outline."""
    if outline is None:
        return
    kind, keys, children = outline
    if kind is _Borrowed:
        yield keys()
    for child in children or ():
        yield from borrowed(child)


def constants(outline: Outline) -> Iterator[object]:
    """The values that an outline has fixed, and the types of its containers."""
    if outline is not None and outline[0] is not _Borrowed:
        kind, keys, children = outline
        yield keys if children is None else kind
        for child in children or ():
            yield from constants(child)


def unflatten(outline: Outline, leaves: Iterator[object]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, children = outline
    if kind is _Borrowed:
        return keys()
    if children is None:
        return kind(float.fromhex(keys)) if kind is float or issubclass(kind, np.floating) else keys
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if issubclass(kind, dict):
        rebuilt = kind.__new__(kind)
        rebuilt.update(zip(keys, items))
        return rebuilt
    rebuilt = object.__new__(kind)  # a constructor's checks were made on the original
    for key, item in zip(keys, items):
        object.__setattr__(rebuilt, key, item)
    return rebuilt
