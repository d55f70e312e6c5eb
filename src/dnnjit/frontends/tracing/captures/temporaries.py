"""Arrays that the function made itself, as with `np.zeros`, and that the graph writes or returns.

They must start anew on each call, unlike an array that someone else holds too. The two are told apart by letting go of
the memory, and seeing whether it ends.
"""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from dnnjit.compiler.program import address_of
from dnnjit.storage import arrays
from dnnjit.storage.memory import Memory

Rebuild = Callable[[Any], Any]  # makes the same view of an owner, or of a copy of that


def _numpy_view(shape: Any, dtype: Any, offset: int, strides: Any, owner: np.ndarray) -> np.ndarray:
    return np.ndarray(shape, dtype, owner.ravel("K").view(np.uint8), offset, strides)


def _torch_view(dtype: object, layout: tuple[Any, ...], storage: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _owned(given: Any) -> tuple[Any, Rebuild] | None:
    """What owns an array's memory. None where that is another library."""
    if type(given) is Memory:
        if (found := _owned(given._owner)) is None:
            return None
        desc, buffer = given.desc, found[1]
        return found[0], lambda owner: Memory(desc, buffer(owner))
    if arrays.is_tensor(given) and (storage := given.untyped_storage()).resizable():
        return storage, partial(_torch_view, given.dtype, (given.storage_offset(), given.shape, given.stride()))
    if type(given) is not np.ndarray or not given.size or not given.flags.writeable:
        return None
    if not (owner := arrays.base_of(given)).flags.owndata:
        return None
    if given is owner:
        return owner, lambda owner: owner
    return owner, partial(_numpy_view, given.shape, given.dtype, address_of(given) - address_of(owner), given.strides)


def _copied(owner: Any) -> Any:
    return owner.copy("K") if isinstance(owner, np.ndarray) else owner.clone()


def _anew(model: object, views: Collection[Rebuild]) -> list[Any]:
    owner = _copied(model)
    return [view(owner) for view in views]


def _groups(captured: list[Any], numbers: Collection[int], exposed: Collection[int]) -> list[Any]:
    """For each owner with an exposed slot: a weak reference to it, a copy, and the views of it by their slots."""
    owners, views = {}, defaultdict[int, dict[int, Rebuild]](dict)
    for number in numbers:
        if found := _owned(captured[number]):
            owners[id(found[0])], views[id(found[0])][number] = found
    chosen = [key for key in owners if any(number in exposed for number in views[key])]
    return [(weakref.ref(owners[key]), _copied(owners[key]), views[key]) for key in chosen]


def temporaries(
    captured: list[Any], numbers: Collection[int], exposed: Collection[int]
) -> Iterator[tuple[list[int], Callable[[], list[Any]]]]:
    """Among those `numbers` of `captured`, each group over one temporary, and the function that makes it anew."""
    groups = _groups(captured, numbers, exposed) if any(number in exposed for number in numbers) else []
    objects = {number: weakref.ref(captured[number]) for _, _, views in groups for number in views}
    for number in objects:
        captured[number] = None
    if any(reference() is not None for reference, _, _ in groups):
        gc.collect()  # the function's frames may be in a cycle
    for reference, model, views in groups:
        if (owner := reference()) is None:
            yield list(views), partial(_anew, model, list(views.values()))
            owner = _copied(model)
        for number, view in views.items():
            captured[number] = view(owner) if (own := objects[number]()) is None else own
