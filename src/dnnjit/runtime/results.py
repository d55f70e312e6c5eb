"""Makes a call's NumPy results through NumPy's C interface, which parses no arguments."""

import ctypes
import struct

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from dnnjit.core.memory import ALIGNMENT
from dnnjit.core.view import View
from dnnjit.jit.kernel import Module
from dnnjit.jit.values import I32, I64, PTR, VOID, Int, Value
from dnnjit.runtime.entry import BYTES, DATA, WRITEABLE

_PLACES = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}  # in NumPy's table of functions
_BYTE = np.dtype(np.uint8)

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def numpy_functions() -> dict[str, int]:
    capsule = _multiarray_umath._ARRAY_API
    table = ctypes.cast(capsule_pointer(capsule, None), ctypes.POINTER(ctypes.c_size_t))
    return {name: table[place] for name, place in _PLACES.items()}


def recipe(view: View, aligned: bool) -> bytes:
    """For `empty`. An aligned array is a view of a longer one of bytes; any other must be dense."""
    room = view.buffer.nbytes + ALIGNMENT if aligned else 0
    words = (id(np.ndarray), id(_BYTE), room, id(view.dtype.numpy), view.rank, *view.shape, *view.strides)
    return struct.pack(f"{len(words)}q", *words)


def define(module: Module) -> None:
    """Adds `empty(recipe, refuse)`, with the METH_FASTCALL convention. Where memory is short, `refuse()` raises."""
    k = module.function("empty", PTR, PTR, PTR, I64)
    words, refuse = k.load(PTR, k.parameters[1]) + BYTES, k.load(PTR, k.parameters[1] + 8)
    kind, byte, descr = (k.load(PTR, words + 8 * i) for i in (0, 1, 3))
    room, rank, shape, nothing = words + 16, k.load(I64, words + 32), words + 40, k.constant(PTR, 0)

    def new(descr: Value, rank: Int, shape: Value, strides: Value, data: Value, owner: Value) -> Value:
        k.call("Py_IncRef", VOID, descr)  # the array takes a reference
        flags = k.select(data.eq(0), k.constant(I32, 0), WRITEABLE)
        rank = k.index(rank).resize(I32)
        array = k.call("PyArray_NewFromDescr", PTR, kind, descr, rank, shape, strides, data, flags, nothing)
        with k.when(array.eq(0)):
            k.call("Py_DecRef", VOID, owner)
            k.call("PyErr_Clear", VOID)
            k.ret(k.call("PyObject_CallNoArgs", PTR, refuse))
        return array

    with k.when(k.load(I64, room).eq(0)):
        k.ret(new(descr, rank, shape, shape + 8 * rank, nothing, nothing))
    raw = new(byte, 1, room, nothing, nothing, nothing)
    start = (k.load(I64, raw + DATA) + (ALIGNMENT - 1)) & -ALIGNMENT
    array = new(descr, rank, shape, shape + 8 * rank, start.cast("inttoptr", PTR), raw)
    k.call("PyArray_SetBaseObject", I32, array, raw)
    k.ret(array)
