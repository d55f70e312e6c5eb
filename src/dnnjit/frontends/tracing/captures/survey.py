"""The places that a function can reach: cells, globals, defaults, attributes and items, also of what it calls."""

import gc
import weakref
from array import array
from collections import ChainMap, UserDict, UserList, UserString, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dnnjit.frontends.tracing.captures.names import ANY_ATTRIBUTE, UNREAD, WHOLE, Use, is_library, uses_of
from dnnjit.ops.operands import Dropout, Quantized

MANY_ITEMS = 16  # a longer list or dict of plain values is compared in one piece
NUMPY_ARRAYS = (np.ndarray, np.memmap)
PLAIN = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, Enum)
ABSENT = object()
# Python's own code reads the items of these from their attributes, and its code is not surveyed.
_WRAPPED_CONTAINERS = (UserDict, UserList, UserString, ChainMap, weakref.WeakValueDictionary, weakref.WeakKeyDictionary)
_NEVER_CALLED = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__str__", "__del__")


class Place(NamedTuple):
    """An item or attribute, with the value that the survey found there."""

    owner: Any
    key: Any
    value: Any
    is_attribute: bool

    def get(self) -> Any:
        try:
            return getattr(self.owner, self.key) if self.is_attribute else self.owner[self.key]
        except (AttributeError, LookupError, ValueError):
            return ABSENT

    def put(self, value: object) -> None:
        if not self.is_attribute:
            self.owner[self.key] = value
        else:  # a frozen dataclass refuses `setattr`
            (setattr if isinstance(self.owner, type) else object.__setattr__)(self.owner, self.key, value)


class Survey:
    """All that `roots` can reach through the attributes in `uses`. The code that it meets adds to those."""

    def __init__(self, roots: Iterable[Any], uses: dict[str, Use]) -> None:
        self.uses = uses
        self.places: dict[tuple[int, Any], Place] = {}
        self.arrays: dict[int, Any] = {}  # by their ids
        self.sized: dict[int, Any] = {}  # the containers to which an added entry would matter
        self.tables: dict[int, Any] = {}  # the containers that are compared in one piece
        self.has_code = False
        self._waiting, seen = deque((root, WHOLE) for root in roots), dict[tuple[int, Use], Any]()
        while self._waiting:
            value, use = self._waiting.popleft()
            if not issubclass(type(value), PLAIN) and (id(value), use) not in seen:
                seen[id(value), use] = value
                self._visit(value, use)

    @staticmethod
    def complete(roots: Iterable[Any]) -> "Survey":
        """Surveys again until no name is new."""
        uses: dict[str, Use] = {}
        while True:
            known, survey = dict(uses), Survey(roots, uses)
            if uses == known:
                return survey

    def _follow(self, *values: object) -> None:
        self._waiting.extend((value, WHOLE) for value in values)

    def _place(self, owner: object, key: object, use: Use | None, is_attribute: bool = False) -> None:
        """A place that the code does not read matters only for the arrays in it, which `+=` may write."""
        if use is None or (value := Place(owner, key, None, is_attribute).get()) is ABSENT:
            return
        if use or issubclass(type(value), list | dict | tuple) or hasattr(type(value), "__dlpack__"):
            self.places[id(owner), key] = Place(owner, key, value, is_attribute)
            self._waiting.append((value, use))

    def _visit(self, value: Any, use: Use) -> None:
        """It goes by types alone, since an unknown object may do anything when it is asked for an attribute."""
        kind = type(value)
        if hasattr(kind, "__dlpack__"):
            self.arrays[id(value)] = value
        elif issubclass(kind, list | dict | deque | tuple | set | frozenset):
            self._container(value, use)
            self._members(kind)
        elif issubclass(kind, bytearray | array):
            self.tables |= {id(value): value} if use else {}
        elif kind is MappingProxyType:
            self._waiting.append((gc.get_referents(value)[0], use))
        elif issubclass(kind, weakref.ref):
            self._follow(weakref.ref.__call__(value))
        elif kind is FunctionType:
            self._function(value)
        elif kind in (MethodType, BuiltinMethodType):
            self._follow(value.__self__, getattr(value, "__func__", None))
        elif kind is partial:
            self._follow(value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property, cached_property):
            self._follow(*(getattr(value, name, None) for name in ("__func__", "fget", "fset", "func")))
        elif issubclass(kind, ModuleType):
            for name in () if is_library(value.__name__) else self.uses.keys() & vars(value).keys():
                self._place(vars(value), name, self.uses[name])
        elif issubclass(kind, type):
            self._members(value, _NEVER_CALLED[3:])
        else:
            self._instance(value)

    def _container(self, value: Any, use: Use) -> None:
        items = list(value.values() if isinstance(value, dict) else value)
        is_table = len(items) > MANY_ITEMS and all(issubclass(type(item), PLAIN) for item in items)
        if isinstance(value, tuple | frozenset):
            self._follow(*items)
        elif None in use and (is_table or isinstance(value, set)):
            self.tables[id(value)] = value
        elif not isinstance(value, set):
            if use:
                self.sized[id(value)] = value
            for key in list(value) if isinstance(value, dict) else range(len(items)):
                self._place(value, key, WHOLE if None in use or key in use else UNREAD)

    def _function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if is_library(function.__globals__.get("__name__")):  # it may be a decorator's, around the user's own
            for cell in cells:
                with suppress(ValueError):
                    self._follow(*filter(callable, [cell.cell_contents]))
            return
        self.has_code, defaults = True, function.__defaults__ or ()
        defaulted = code.co_varnames[: code.co_argcount][code.co_argcount - len(defaults) :]
        own = uses_of(code, frozenset((*defaulted, *(function.__kwdefaults__ or ()))))
        self.uses |= {name[1:]: use | self.uses.get(name[1:], UNREAD) for name, use in own.items() if name[0] == "."}
        for name, cell in zip(code.co_freevars, cells):
            self._place(cell, "cell_contents", own.get(name), True)
        for name in own.keys() - {*code.co_freevars, *defaulted}:
            self._place(function.__globals__, name, own[name])
        if defaults:
            self.places[id(function), "__defaults__"] = Place(function, "__defaults__", defaults, True)
            self._waiting.extend((value, own[name]) for name, value in zip(defaulted, defaults) if name in own)
        for name in function.__kwdefaults__ or ():
            self._place(function.__kwdefaults__, name, own.get(name))

    def _instance(self, value: object) -> None:
        kind, attributes = type(value), {}
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        if kind.__module__.startswith("dnnjit.") and kind not in (Quantized, Dropout):
            return self._follow(attributes.get("function"))  # that of a graph
        self._follow(attributes.get("__wrapped__"))
        is_open = kind.__module__ in ("types", "argparse") or not is_library(kind.__module__)
        is_container = issubclass(kind, (Quantized, Dropout, *_WRAPPED_CONTAINERS))
        otherwise = WHOLE if is_container or (is_open and ANY_ATTRIBUTE in self.uses) else None
        if is_open:
            self.sized[id(attributes)] = attributes
        for name, entry in list(attributes.items()):
            if name in ("_modules", "_parameters", "_buffers"):  # a torch module keeps its attributes in these
                self._place(attributes, name, WHOLE)
            else:
                self._place(attributes, name, self.uses.get(name, UNREAD if type(entry) is np.ndarray else otherwise))
        for base in kind.__mro__:
            for name, member in list(vars(base).items()) if "__slots__" in vars(base) else ():
                if type(member) is MemberDescriptorType:
                    self._place(value, name, self.uses.get(name, otherwise), True)
        self._members(kind)

    def _members(self, kind: type, skipped: tuple[str, ...] = _NEVER_CALLED) -> None:
        """The methods and data of a class of the user's."""
        hidden = set(skipped)
        for base in (base for base in kind.__mro__ if not is_library(base.__module__)):
            for name, member in list(vars(base).items()):
                is_special = name.startswith("__") and name.endswith("__")
                if hasattr(type(member), "__get__"):
                    if name not in skipped and (is_special or name in self.uses or ANY_ATTRIBUTE in self.uses):
                        self._follow(member)
                elif not is_special and name not in hidden:
                    self._place(base, name, self.uses.get(name), True)
                hidden.add(name)
