"""The part of oneDNN's C interface that the peer uses. The constants are fixed by its version 3 ABI."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from dnnjit.bench.blocking import BlockedCopy
from dnnjit.bench.call import Contender
from dnnjit.bench.dtypes import NAMES, is_nibble, pack_nibbles
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers.onednn_loader import load


def _numbered(first: int, names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), first)}


TYPES = _numbered(1, "f16 bf16 f32 s32 s8 u8 f64 boolean f8_e5m2 f8_e4m3 s4 u4 e8m0 f4_e2m1 f4_e3m0 s64")
ELTWISE = _numbered(0x20, "relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic exp gelu_tanh")
ELTWISE |= _numbered(0x2C, "swish log clip clip_v2 pow gelu_erf round mish hardswish")
BINARY = _numbered(0x1FFF0, "add mul max min div sub ge gt le lt eq ne select")
CONVOLUTION = _numbered(1, "direct winograd auto")
DECONVOLUTION = _numbered(0xA, "direct winograd") | {"auto": 0xA}
POOLING = {"max": 0x1FF, "avg_include_padding": 0x2FF, "avg_exclude_padding": 0x3FF}
LRN = {"across_channels": 0xAFF, "within_channel": 0xBFF}
RESAMPLING = _numbered(0x2FFF0, "nearest linear")
REDUCTION = _numbered(0x2FFF2, "max min sum mul mean norm_lp_max norm_lp_sum norm_lp_power_p_max norm_lp_power_p_sum")
SOFTMAX = _numbered(0x30000, "softmax log_softmax")
FPMATH = _numbered(0, "strict bf16 f16 any tf32")
ACCUMULATION = _numbered(0, "strict relaxed any s32 f32 f16")
TRAINING, INFERENCE = 64, 96
GLOBAL_STATS, USE_SCALE, USE_SHIFT, FUSE_RELU, FUSE_ADD_RELU, RMS_NORM = 1, 2, 4, 8, 16, 32
SRC, SRC_1, SRC_2, DST, WEIGHTS, BIAS, MEAN, VARIANCE, SCALE, SHIFT = 1, 2, 3, 17, 33, 41, 49, 50, 51, 52
DROPOUT_OFFSET, DROPOUT_MASK, DROPOUT_PROBABILITY, DROPOUT_SEED = 507, 509, 510, 511
WORKSPACE, MULTIPLE_SRC, SCALES, ZERO_POINTS, POST_OP = 64, 1024, 4096, 8192, 32768
_CPU, _IN_ORDER, _TAG_ANY, _ALLOCATE = 1, 1, 1, -1
_QUERY_NAME, _QUERY_ARGUMENT = 8, 255
_REFUSALS = {2: "invalid arguments", 3: "unimplemented"}

library = load()
library.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
library.dnnl_fmt_tag2str.restype = ctypes.c_char_p
library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t


def invoke(function: str, *arguments: object) -> None:
    """Calls `dnnl_<function>`. A Python float is passed as a C float."""
    converted = (ctypes.c_float(value) if isinstance(value, float) else value for value in arguments)
    if not hasattr(library, f"dnnl_{function}"):
        raise Unsupported(f"this oneDNN has no dnnl_{function}")
    status = getattr(library, f"dnnl_{function}")(*converted)
    if status in _REFUSALS:
        raise Unsupported(f"oneDNN's {function}: {_REFUSALS[status]}")
    if status:
        raise RuntimeError(f"dnnl_{function} returned status {status}")


class Handle:
    """Owns one oneDNN object of a `kind`, made by `dnnl_<kind>_create` or by `maker`."""

    def __init__(self, kind: str, *arguments: object, maker: str = "", keep: object = None) -> None:
        self._as_parameter_, self.keep = ctypes.c_void_p(), keep
        invoke(maker or f"{kind}_create", ctypes.byref(self._as_parameter_), *arguments)
        weakref.finalize(self, getattr(library, f"dnnl_{kind}_destroy"), self._as_parameter_).atexit = False


invoke("set_primitive_cache_capacity", 0)  # each primitive is made once, and a full cache has crashed at exit
ENGINE = Handle("engine", _CPU, ctypes.c_size_t(0))
STREAM = Handle("stream", ENGINE, _IN_ORDER)


def dims(values: Iterable[int]) -> ctypes.Array:
    return (ctypes.c_int64 * 12)(*values)


def type_code(dtype: np.dtype | None) -> int:
    return 0 if dtype is None else TYPES[NAMES[dtype]]


@cache
def _tag_codes() -> dict[str, int]:
    """The format tags that this oneDNN lists, by their abstract spelling."""
    names = (library.dnnl_fmt_tag2str(code).decode() for code in itertools.count())
    return _numbered(0, " ".join(itertools.takewhile(lambda name: "unknown" not in name, names)))


def describe(array: np.ndarray | BlockedCopy, free: bool = False) -> Handle:
    """The array's memory descriptor, or one that leaves the layout to oneDNN."""
    code = _TAG_ANY if free else 0
    if isinstance(array, BlockedCopy):
        spelling, array = array.tag.spelled(array.values.ndim), array.values
        if not (code := code or _tag_codes().get(spelling, 0)):
            raise Unsupported(f"oneDNN lists no tag {spelling}")
    head = (array.ndim, dims(array.shape), type_code(array.dtype))
    if code:
        return Handle("memory_desc", *head, code, maker="memory_desc_create_with_tag")
    strides = dims(stride // array.itemsize for stride in array.strides)
    return Handle("memory_desc", *head, strides, maker="memory_desc_create_with_strides")


def memory(array: np.ndarray | BlockedCopy) -> Handle:
    if isinstance(array, BlockedCopy):
        data = array.buffer
    elif is_nibble(array.dtype):
        span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, array.strides))
        nibbles = np.zeros(span, np.uint8)
        np.ndarray(array.shape, np.uint8, nibbles, 0, array.strides)[...] = array.view(np.uint8)
        data = pack_nibbles(nibbles)
    else:
        data = array
    return Handle("memory", describe(array), ENGINE, ctypes.c_void_p(data.ctypes.data), keep=data)


class _Argument(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("memory", ctypes.c_void_p))


def _executor(descriptor: Handle, memories: dict[int, Handle]) -> Callable[[], int]:
    entries = [_Argument(number, handle._as_parameter_) for number, handle in memories.items()]
    table = (_Argument * len(entries))(*entries)
    primitive = Handle("primitive", descriptor, keep=memories)
    run = partial(library.dnnl_primitive_execute, primitive._as_parameter_, STREAM._as_parameter_, len(memories), table)
    vars(run)["primitive"] = primitive
    return run


Descriptor = Handle | ctypes.c_void_p  # a memory descriptor: our own, or one that a primitive owns


def _reorder(source_desc: Descriptor, source: Handle, target_desc: Descriptor, target: Handle) -> Callable[[], int]:
    arguments = (source_desc, ENGINE, target_desc, ENGINE, None)
    descriptor = Handle("primitive_desc", *arguments, maker="reorder_primitive_desc_create")
    return _executor(descriptor, {SRC: source, DST: target})


def _execute(step: Callable[[], int]) -> None:
    if status := step():
        raise RuntimeError(f"dnnl_primitive_execute returned status {status}")


def _wanted(descriptor: Handle, number: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(library.dnnl_primitive_desc_query_md(descriptor, _QUERY_ARGUMENT, number))


class DnnlPrimitive:
    """A primitive whose arrays have been brought, once, into the layouts that it asked for."""

    def __init__(
        self,
        descriptor: Handle,
        arrays: Mapping[int, np.ndarray | BlockedCopy],
        free: set[int],
        forward: "DnnlPrimitive | None" = None,
        written: Collection[int] = (DST,),
    ) -> None:
        """A backward primitive reads the workspace of its `forward` one."""
        memories = {number: memory(array) for number, array in arrays.items()}
        if library.dnnl_memory_desc_get_size(workspace := _wanted(descriptor, WORKSPACE)):
            self.workspace: Handle = (
                forward.workspace if forward else Handle("memory", workspace, ENGINE, ctypes.c_void_p(_ALLOCATE))
            )
            memories[WORKSPACE] = self.workspace
        self._restore: list[Callable[[], int]] = []
        for number in free:
            wanted = _wanted(descriptor, number)
            plain_desc, plain = describe(arrays[number]), memories[number]
            if not library.dnnl_memory_desc_equal(wanted, plain_desc):
                memories[number] = Handle("memory", wanted, ENGINE, ctypes.c_void_p(_ALLOCATE))
                _execute(_reorder(plain_desc, plain, wanted, memories[number]))
                if number in written:
                    self._restore.append(_reorder(wanted, memories[number], plain_desc, plain))
        name = ctypes.c_char_p()
        invoke("primitive_desc_query", descriptor, _QUERY_NAME, 0, ctypes.byref(name))
        self.name = (name.value or b"").decode()
        self.run = _executor(descriptor, memories)

    def compute(self) -> None:
        """Runs, and leaves the result in the caller's array."""
        for step in (self.run, *self._restore):
            _execute(step)

    def contender(self, outputs: Callable[[], dict[str, np.ndarray]]) -> Contender:
        checked = Contender.of(self.name, self.compute, lambda _: outputs())
        return replace(checked, run=self.run)  # only the primitive itself is timed
