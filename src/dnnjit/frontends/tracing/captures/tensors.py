"""Sees what PyTorch does with captured tensors while a function is traced. It is loaded only where there are any."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dnnjit.frontends.tracing.captures.usage import Usage, untraceable
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.storage.arrays import storage_id

_LAYOUT = {"size", "dim", "numel", "stride", "storage_offset", "element_size", "len", "hash", "repr", "dlpack_device"}
_LAYOUT |= {"untyped_storage", "get", "unpack_dual", "empty_like", "zeros_like", "ones_like"}
_WRITES = {"set", "setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior", "ixor", "imod"}


class TensorWatch(TorchFunctionMode):
    """A view is free, a write is refused unless its operand is traced, and anything else reads the tensor."""

    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage, self._keys = usage, defaultdict[int | None, list[int]](list)
        for key, array in usage.captured.items():
            if storage := storage_id(array):
                self._keys[storage].append(key)

    def __torch_function__(self, function: Any, _: object, operands: Sequence[object] = (), options: Any = None) -> Any:
        usage, options, spelled = self._usage, options or {}, getattr(function, "__name__", "")
        name, leaves = spelled.strip("_"), tree_leaves((operands, options))
        is_free = name in _LAYOUT or name.startswith(("is_", "new_"))
        if is_free or not usage.is_tracing or any(isinstance(leaf, Tracer) for leaf in leaves):
            return function(*operands, **options)
        captured = [leaf for leaf in leaves if storage_id(leaf) in self._keys]
        in_place = spelled == f"{name}_" or name in _WRITES or options.get("inplace")
        if captured and storage_id(operands[0] if in_place and operands else options.get("out")) in self._keys:
            raise untraceable(f"PyTorch's {name}")
        result = function(*operands, **options)
        parts = result if isinstance(result, tuple) else (result,)
        for tensor in captured:
            if any(storage_id(part) != storage_id(tensor) for part in parts):
                if usage.is_written(tensor):
                    raise untraceable(f"PyTorch's {name}")
                for key in self._keys[storage_id(tensor)]:
                    usage.read(key)
        return result
