"""The format of pickles. Each names one public loader, a format version and a kind of object, but no private module.

Version 0 named the modules of its time, and `_OldModules` leads from those to today's.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, TypeAlias

from dnnjit.core.errors import Unimplemented

VERSION = 1
Reduced: TypeAlias = tuple[object, ...]

# The kinds that are not public names, and the modules that have them.
_PRIVATE = {
    "as_dtype": "core.dtypes",
    "op_named": "ops.functions",
    "Compiled": "frontends.tracing.compiled",
    "Exported": "frontends.export.objects",
    "Session": "frontends.onnx.session",
    **dict.fromkeys(("Model", "Port", "Node", "Body"), "frontends.onnx.model"),
    "Prepared": "frontends.onnx.backend",
    "Network": "frontends.graph_api.network",
    "CompiledPartition": "frontends.graph_api.partitions",
    "ConstantCacheInfo": "frontends.graph_api.constants",
    **dict.fromkeys(("_Function", "_FunctionPartition"), "frontends.graph_api.functions"),
    **dict.fromkeys(("Fallback", "GraphReport", "Report"), "frontends.pytorch.reports"),
    **dict.fromkeys(("Brgemm", "Transform"), "ukernel"),
}


def _maker(kind: str) -> Any:
    return resolve_name(f"dnnjit.{_PRIVATE[kind]}:{kind}" if kind in _PRIVATE else f"dnnjit:{kind}")


def unpickle(version: int, kind: str, arguments: tuple[object, ...] | None = None, **options: object) -> object:
    """What every pickle of dnnjit's calls. Without `arguments` it gives an empty object, which the pickle then fills.

    >>> import pickle, dnnjit as dj
    >>> b"unpickle" in pickle.dumps(dj.Desc((2, 3), "f32"))
    True
    """
    if version > VERSION:
        raise Unimplemented(f"this pickle has format {version}, and this dnnjit reads up to {VERSION}; upgrade dnnjit")
    return object.__new__(_maker(kind)) if arguments is None else _maker(kind)(*arguments, **options)


unpickle.__module__ = "dnnjit"


def as_call(kind: str, *arguments: object, **options: Any) -> Reduced:
    """For `__reduce__`: the object is what `kind` makes of these."""
    return partial(unpickle, **options) if options else unpickle, (VERSION, kind, arguments)


class ByState:
    """Pickles as its class's name and its attributes. A user's subclass pickles as any Python class does."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not type(self).__module__.startswith("dnnjit."):
            return super().__reduce_ex__(protocol)
        return unpickle, (VERSION, type(self).__name__), self.__getstate__()


def _old_plan(op: Any, *operands: object, impl: str = "", **options: Any) -> object:
    """The gradient through post-ops had a function of its own, which took the inner operation's arguments too."""
    if op is not None:
        return _maker("plan")(op, *operands, impl=impl, **options)
    own = {name: options.pop(name) for name in ("chain", "kept", "use_dst", "arrays_too")}
    inner = options.pop("pullback")
    inner = inner and inner.op(None, *operands[2:], **options)
    return _maker("Primitive")("backward", (*operands[:2], inner), own, impl)


def _moved(module: str, name: str) -> object:
    """What a pickle of version 0 means by a name."""
    if name.startswith("__"):
        raise AttributeError(name)
    for old, new in (("dnnjit.interop.", "dnnjit.frontends."), ("dnnjit.api.opset.", "dnnjit.frontends.graph_api.")):
        if module.startswith(old):
            return getattr(import_module(module.replace(old, new, 1)), name)
    if name in ("plan", "through_epilogue"):
        return _old_plan if name == "plan" else None
    return _maker(f"backward.{name}" if module.startswith("dnnjit.api.backward.") else name)


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_old = name.split(".")[:2] in (["dnnjit", "api"], ["dnnjit", "interop"])
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_moved, module.__name__)


sys.meta_path.append(_OldModules())
