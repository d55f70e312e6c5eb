"""Other libraries' arrays as NumPy arrays over the same memory, and results in the caller's own kind."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dnnjit.core.dtypes import BF16, E4M3, E5M2, E8M0, as_dtype
from dnnjit.core.errors import InvalidArguments, Unimplemented, out_of_memory
from dnnjit.core.memory import check_size
from dnnjit.core.view import View
from dnnjit.jit.llvm import LOCK
from dnnjit.runtime.native import runtime
from dnnjit.runtime.results import capsule_pointer, recipe
from dnnjit.storage.engine import back_end

ALIGNED_FROM = 4 << 10  # bytes: a smaller result loses less to split cache lines than aligning it would cost
SURELY_AVAILABLE = 64 << 10
_DLTENSOR_FROM_OBJECT = 5  # the place of `dltensor_from_py_object_no_sync`, in words, in DLPack 1's exchange table
_TYPE_CODE = {b"dltensor": 20, b"dltensor_versioned": 52}  # its offset in each kind of capsule
_GPU_DEVICES = (2, 10, 13)  # DLPack's numbers for CUDA, ROCm and CUDA's managed memory
_UNSIGNED, _SHORT_FLOATS = 1, {4: BF16, 10: E4M3, 12: E5M2, 14: E8M0}


def is_tensor(given: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(given, torch.Tensor)


def is_scalar(given: object) -> bool:
    return isinstance(given, np.generic)


def engine_of(given: Any) -> str | None:
    """The kind of engine whose memory holds an array, if that is not the CPU."""
    if is_tensor(given):
        return "cuda" if given.device.type in ("cuda", "xpu") else None
    if type(given).__module__ == "dnnjit.backends.gpu.device":
        return str(given.device.kind)
    if (opencl := sys.modules.get("pyopencl.array")) and isinstance(given, opencl.Array):
        return "opencl"
    if "dpctl" in sys.modules and hasattr(type(given), "__sycl_usm_array_interface__"):
        return "sycl"
    with suppress(BufferError, TypeError, ValueError, RuntimeError, AttributeError):
        return "cuda" if given.__dlpack_device__()[0] in _GPU_DEVICES else None
    return None


def located(given: object) -> Any:
    """An array's own memory: as a NumPy array, or as a `DeviceArray`."""
    if type(given) is np.ndarray or type(given).__module__ == "dnnjit.backends.gpu.device":
        return given
    if not (kind := engine_of(given)):
        return as_numpy(given)
    if is_tensor(given):
        _check_tensor(given)
    return back_end(kind).locate(given)


def bounds(array: Any) -> tuple[int, int]:
    """The first byte of what `located` gave, and the end. No two devices share a number, nor any with the host."""
    return byte_bounds(array) if isinstance(array, np.ndarray) else array.bounds


def base_of(array: np.ndarray) -> np.ndarray:
    """The array of which this one is a view, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def storage_id(given: Any) -> int | None:
    """A number that a dense tensor shares with its views. None for anything else."""
    return id(given.untyped_storage()) if is_tensor(given) and given.layout == sys.modules["torch"].strided else None


def is_array(given: Any) -> bool:
    if isinstance(given, np.ndarray) or hasattr(given, "__dlpack__") or engine_of(given):
        return not isinstance(given, type)
    try:
        memoryview(given).release()
    except (TypeError, ValueError):
        return False
    return True


def as_numpy(given: Any) -> np.ndarray:
    if is_tensor(given):
        return _from_torch(given)
    if isinstance(given, np.ndarray):
        if hasattr(given, "mask"):
            raise InvalidArguments("an operand is a masked array, whose mask would be ignored; use its filled()")
        return np.asarray(given)
    if kind := engine_of(given):
        raise Unimplemented(f"an array is on a device ({kind}), where this cannot use it; move it to the CPU")
    try:
        if not hasattr(given, "__dlpack__"):
            return np.asarray(memoryview(given))
        if given.__dlpack_device__()[0] != 1:
            raise Unimplemented(f"a {type(given).__name__} is on another device; move it to the CPU")
        return _from_dlpack(given)
    except Unimplemented:
        raise
    except (BufferError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise InvalidArguments(f"a {type(given).__name__} cannot be read as an array: {error}") from error


def _from_dlpack(producer: Any) -> np.ndarray:
    """NumPy refuses DLPack's short floats, so those are relabelled as unsigned integers on the way in."""
    found: list[np.dtype] = []

    def export(**options: object) -> Any:
        capsule = producer.__dlpack__(**options)
        name = b"dltensor_versioned" if "dltensor_versioned" in repr(capsule) else b"dltensor"
        code = ctypes.c_uint8.from_address(capsule_pointer(capsule, name) + _TYPE_CODE[name])
        if code.value in _SHORT_FLOATS:
            found.append(_SHORT_FLOATS[code.value].numpy)
            code.value = _UNSIGNED
        return capsule

    array = np.from_dlpack(SimpleNamespace(__dlpack__=export, __dlpack_device__=producer.__dlpack_device__))
    return array.view(found[0]) if found else array


def _check_tensor(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidArguments(
            "a tensor records gradients, which would be dropped; call under torch.no_grad(), or train through "
            "torch.compile(model, backend='dnnjit')"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unimplemented(f"a tensor is {tensor.layout} on {tensor.device}; use a dense tensor")
    if tensor.is_neg():
        raise InvalidArguments("a tensor is a lazily negated view; use its resolve_neg()")
    if _has_tangent(tensor):
        raise InvalidArguments("a tensor has a forward-mode gradient, which would be dropped; use its primal")


def _from_torch(tensor: Any) -> np.ndarray:
    _check_tensor(tensor)
    if not tensor.is_cpu:
        raise Unimplemented(f"a tensor is on {tensor.device}; use a dense tensor on the CPU")
    dtype = as_dtype(tensor.dtype, "a tensor")
    strides = tuple(stride * dtype.size for stride in tensor.stride())
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype.numpy)
    reach = (tensor.storage_offset() + 1) * dtype.size + sum((n - 1) * s for n, s in zip(tensor.shape, strides))
    try:
        address = tensor.data_ptr() if (storage := tensor.untyped_storage()).nbytes() >= reach else 0
    except (RuntimeError, NotImplementedError):
        address = 0
    if not address:
        raise InvalidArguments("a tensor has no memory of its own to read, as when it is traced or freed")
    # Not `tensor.numpy()`, which has no short floats, and would stop the tensor from ever being resized.
    interface = {"version": 3, "data": (address, False), "shape": tuple(tensor.shape), "strides": strides}
    # The storage is held, since the tensor may be given another.
    holder = SimpleNamespace(storage=storage, __array_interface__=interface | {"typestr": f"|V{dtype.size}"})
    return np.asarray(holder).view(dtype.numpy)


def _has_tangent(tensor: object) -> bool:
    forward = sys.modules["torch"].autograd.forward_ad
    return bool(forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None)


def tensor_handler(kind: type) -> Any:
    """For the native walk: DLPack's function that describes a tensor, and a test for those that it must not take."""
    torch = sys.modules["torch"]
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None or kind not in (torch.Tensor, torch.nn.Parameter):
        return as_numpy
    table = ctypes.cast(capsule_pointer(capsule, b"dlpack_exchange_api"), ctypes.POINTER(ctypes.c_uint64))
    if table[0] & 0xFFFFFFFF != 1 or not table[_DLTENSOR_FROM_OBJECT]:
        return as_numpy
    recording, forward = torch.is_grad_enabled, torch.autograd.forward_ad

    def needs_python(tensor: Any) -> Any:
        return (tensor.requires_grad and recording()) or tensor.is_neg() or forward._current_level >= 0

    return table[_DLTENSOR_FROM_OBJECT], needs_python


def allocator(view: View, as_tensor: bool) -> Callable[[], Any]:
    """Makes an uninitialised result."""
    check_size(view.buffer.nbytes, f"the result of shape {view.shape}")
    if as_tensor:
        torch = sys.modules["torch"]
        dtype = getattr(torch, view.dtype.numpy_name, None)
        if dtype is None or view.dtype.bits == 4:
            raise InvalidArguments(f"torch has no {view.dtype} tensors; give a NumPy array as out=")
        strides = view.element_strides
        make = partial(torch.empty_strided, view.shape, strides, dtype=dtype, device="cpu")
        return make if view.buffer.nbytes < SURELY_AVAILABLE else partial(_or_out_of_memory, make)
    with LOCK:
        empty = runtime().empty
    return partial(empty, recipe(view, view.buffer.nbytes >= ALIGNED_FROM or not view.is_dense), _refuse)


def _refuse() -> None:
    raise out_of_memory()


def _or_out_of_memory(make: Callable[[], object]) -> Any:
    try:
        return make()
    except RuntimeError as error:
        raise out_of_memory() from error


def mark_written(given: Any) -> Any:
    """Tell autograd that a tensor has changed, as its own in-place operations do. Gives it back."""
    if is_tensor(given) and not given.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(given)
    return given
