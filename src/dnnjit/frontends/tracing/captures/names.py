"""Which variables, attributes and keys a piece of code may read, by their names.

Too many names cost only a needless trace, and too few would miss a change. So any use counts as a read of the whole
value, but for three that are easy to recognise: `state["key"]`, a tally such as `calls += 1`, and `log.append(x)`.
"""

import dis
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType

Use = frozenset[str | None]  # the keys that are read, where None stands for the whole value
WHOLE: Use = frozenset([None])
UNREAD: Use = frozenset()
ANY_ATTRIBUTE = "__dict__"  # among the names where code may compute that of an attribute

_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_FAST")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_BY_TEXT = {"getattr", "hasattr", "attrgetter", "methodcaller"}
_STANDARD_FOLDER = sysconfig.get_path("stdlib")


def _use(name: str, after: Sequence[dis.Instruction]) -> Use:
    """Of a value that has just been loaded, from the instructions that follow."""
    if not after:
        return WHOLE
    first, *rest = after
    if first.opname not in _CONSTANTS or len(rest) < 2:
        return WHOLE
    if rest[0].opname == rest[1].opname == "COPY":  # value[key] += ...
        return UNREAD
    if rest[0].argrepr in ("+", "+=") and rest[1].opname in _STORES and rest[1].argval == name:
        return UNREAD
    is_item = rest[0].opname == "BINARY_SUBSCR" or rest[0].argrepr == "[]"
    return frozenset([first.argval]) if is_item and isinstance(first.argval, str) else WHOLE


def _is_given_a_name(after: Sequence[dis.Instruction]) -> bool:
    """Whether a call of `getattr` has a literal for its second argument."""
    rest = [each for each in after if each.opname not in ("PUSH_NULL", *_ATTRIBUTES)][1:3]
    is_literal = len(rest) == 2 and rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str)
    return is_literal and rest[1].opname in ("PRECALL", "CALL", *_CONSTANTS)


@lru_cache(maxsize=4096)
def uses_of(code: CodeType, defaulted: frozenset[str] = frozenset()) -> dict[str, Use]:
    """By the code and the functions inside it. Of its own variables, only the `defaulted` parameters count.

    An attribute's name starts with a dot.
    """
    found: dict[str, Use] = defaultdict(frozenset)
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP")]
    for i, step in enumerate(steps):
        name, after = step.argval, steps[i + 1 : i + 6]
        key = f".{name}" if step.opname in (*_ATTRIBUTES, "STORE_ATTR") else name
        if step.opname in _STORES[:3]:
            found[key] |= UNREAD
        elif step.opname in _ATTRIBUTES and (steps[i - 1].opname, steps[i - 1].arg) == ("COPY", 1):
            found[key] |= UNREAD  # owner.name += ...
        elif after and after[0].opname in _ATTRIBUTES and after[0].argval == "append":
            continue
        elif step.opname in (*_VARIABLES, *_ATTRIBUTES):
            found[key] |= _use(name, after)
            if name in ("vars", "asdict", "astuple") or (name == "getattr" and not _is_given_a_name(after)):
                found[f".{ANY_ATTRIBUTE}"] = WHOLE
        elif "LOAD_FAST" in step.opname:  # one instruction may load two
            *earlier, last = name if isinstance(name, tuple) else (name,)
            for each in defaulted.intersection([*earlier, last]):
                found[each] |= WHOLE if each in earlier else _use(each, after)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for name, use in uses_of(constant).items():
                found[name] |= use
        elif isinstance(constant, str) and not _BY_TEXT.isdisjoint(code.co_names):
            found |= {f".{part}": WHOLE for part in constant.split(".")}
    return dict(found)


def _imports_us(module: ModuleType) -> bool:
    values = list(vars(module).values())
    homes = [value.__name__ for value in values if type(value) is ModuleType]
    homes += [value.__module__ for value in values if type(value) is FunctionType]
    return any(str(home).partition(".")[0] == "dnnjit" for home in homes)


@lru_cache(maxsize=4096)
def is_library(module: str | None) -> bool:
    """Whether a module is Python's, dnnjit's, or of an installed package that does not use dnnjit."""
    package = str(module).partition(".")[0]
    if package != module:
        return is_library(package)
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in ("dnnjit", "torch", "numpy", "__main__") or not isinstance(file, str):
        return package in ("dnnjit", "torch", "numpy", *sys.stdlib_module_names)
    if "site-packages" not in file and "dist-packages" not in file:
        return file.startswith(_STANDARD_FOLDER)
    siblings = (each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package)
    return not any(type(each) is ModuleType and _imports_us(each) for each in siblings)
