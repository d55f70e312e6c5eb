"""The native entry point: a memo from a call's signature to its program.

`call(operation, outputs, *arguments)` walks its arguments once. It writes down everything that planning could depend
on (types, shapes, strides, options, overlap with an output) and collects the arrays' addresses. If the memo has that
signature, the program runs with no Python in between. If not, the call goes to Python, which plans it.

The walk reads NumPy arrays, None, booleans, ints, floats, strings, lists and tuples itself. For any other type, the
table of handlers holds a function that gives something it can read, or for a torch tensor `(DLPack's C function,
a test for tensors that need a closer look)`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dnnjit.jit.kernel import Kernel, Module
from dnnjit.jit.values import DOUBLE, I8, I32, I64, PTR, VOID, Int, Type, Value
from dnnjit.runtime.execute import FIRST_SLOT, REFUSED

MAX_WORDS, MAX_ARRAYS, MAX_KEPT, MAX_DEPTH = 8192, 1024, 3072, 8  # a larger call is planned each time
_MAX_RANK = 64  # NumPy's
_HAS_STRONG_GETTERS = sys.version_info >= (3, 13)  # every earlier Python has a GIL


# The words in the builtins' `self`. No address is compiled in, so that the code can be cached. "settings" is a number
# that identifies the settings in force, "state" is the thread pool's, and "error" is `dnnjit.Error`.
ENVIRONMENT = ("settings", "state", "memo", "handlers", "miss", "error")
# These objects' addresses follow them.
KNOWN: dict[str, object] = {kind.__name__: kind for kind in (np.ndarray, int, float, str, list, tuple, bool)}
KNOWN |= {"none": None, "true": True}


class MemoEntry(NamedTuple):
    """A value of the memo, whose key is the signature's hash."""

    signature: bytes
    program: bytes
    allocators: tuple[Callable[[], object], ...]  # each makes an array of the result
    several: bool  # whether the result is a tuple: `out`, if there is one, and then the new arrays
    take_out: Callable[..., object] | None  # gives `out` from `outputs`; None where they are the same
    keep: Any  # the front end's plan, which must live as long as the program
    refuse: Callable[[], object]  # raises the error of a program that a check has ended


# CPython's and NumPy's structures
_HEAD = object.__basicsize__
_TYPE, BYTES, _ITEMS = _HEAD - 8, bytes.__basicsize__ - 1, tuple.__basicsize__
DATA, _RANK, _SHAPE, _STRIDES, _DESCR, _FLAGS = (_HEAD + offset for offset in (0, 8, 16, 24, 40, 48))
_DESCR_KIND, _DESCR_SIZE, WRITEABLE = _HEAD + 8, _HEAD + 24, 0x400

# The walk's own state
_WORD_COUNT, _ARRAY_COUNT, _KEPT_COUNT, _SLOTS = 0, 8, 16, 24
_BOUNDS = _SLOTS + 8 * (FIRST_SLOT + MAX_ARRAYS)
_KEPT = _BOUNDS + 16 * MAX_ARRAYS
_WORDS = _KEPT + 8 * MAX_KEPT
_WALK_BYTES = _WORDS + 8 * (MAX_WORDS + 2 * _MAX_RANK + 8)


@dataclass
class _Walk:
    k: Kernel
    environment: Value
    state: Value

    def get(self, name: str) -> Value:
        return self.k.load(PTR, self.environment + 8 * (*ENVIRONMENT, *KNOWN).index(name))

    def count(self, counter: int) -> Value:
        return self.k.load(I64, self.state + counter)

    def _append(self, counter: int, start: int, *values: Int) -> None:
        count = self.count(counter)
        for i, value in enumerate(values):
            self.k.store(value, self.state + start + 8 * (count + i))
        self.k.store(count + len(values), self.state + counter)

    def write(self, *words: Int) -> None:
        self._append(_WORD_COUNT, _WORDS, *words)

    def keep(self, owned: Value) -> None:
        """Hold a reference until the call ends: without the GIL, another thread could drop the last one."""
        self._append(_KEPT_COUNT, _KEPT, owned)

    def hold(self, borrowed: Value) -> None:
        self.k.call("Py_IncRef", VOID, borrowed)
        self.keep(borrowed)

    def entry_of(self, table: str, key: Value) -> Value:
        """A dict's value, kept, or null. Without a GIL, a borrowed one could be freed before it is held."""
        k = self.k
        if _HAS_STRONG_GETTERS:
            k.call("PyDict_GetItemRef", I32, self.get(table), key, place := k.local(8))
            self.keep(value := k.load(PTR, place))
        else:
            self.hold(value := k.call("PyDict_GetItem", PTR, self.get(table), key))
        return value

    def item_of(self, kind: str, sequence: Value, index: Value) -> Value:
        """A new reference to an item of a "List" or a "Tuple", or null where a list has become shorter."""
        if kind == "List" and _HAS_STRONG_GETTERS:
            return self.k.call("PyList_GetItemRef", PTR, sequence, index)
        self.k.call("Py_IncRef", VOID, item := self.k.call(f"Py{kind}_GetItem", PTR, sequence, index))
        return item

    def release(self) -> None:
        for i in self.k.loop(self.count(_KEPT_COUNT)):
            self.k.call("Py_DecRef", VOID, self.k.load(PTR, self.state + _KEPT + 8 * i))

    def made(self, function: str, *arguments: Int) -> Value:
        """Keeps what a function of Python's makes, or else returns with its exception."""
        with self.k.when((result := self.k.call(function, PTR, *arguments)).eq(0)):
            self.release()
            self.k.ret(result)
        self.keep(result)
        return result

    def release_on_error(self) -> None:
        """Where an exception is set, return with it."""
        with self.k.when(self.k.call("PyErr_Occurred", PTR).ne(0)):
            self.release()
            self.k.ret(self.k.constant(PTR, 0))

    def array(self, data: Value, rank: Value, shape: Value, strides: Value, unit: Int, size: Value) -> None:
        """Shape, strides (in `unit` bytes), address and bounds."""
        k = self.k
        low, high = k.var(data), k.var(data + size)
        for axis in k.loop(rank):
            extent, stride = k.load(I64, shape + 8 * axis), k.load(I64, strides + 8 * axis)
            self.write(extent, stride)
            reach = (extent - 1) * stride * unit
            low.value += k.min(reach, 0)
            high.value += k.max(reach, 0)
        number = self.count(_ARRAY_COUNT)
        k.store(low.value, self.state + _BOUNDS + 16 * number)
        k.store(high.value, self.state + _BOUNDS + 16 * number + 8)
        self._append(_ARRAY_COUNT, _SLOTS + 8 * FIRST_SLOT, data)

    def visit(self, item: Value, depth: Int) -> Value:
        """Whether `item` could be read."""
        return self.k.call("visit", I64, self.environment, self.state, item, depth).ne(0)


def define(module: Module) -> None:
    """Adds `call` and `signature`, both with the METH_FASTCALL convention."""
    _define_visit(module)
    _define_describe(module)
    _define_call(module)
    k = module.function("signature", PTR, PTR, PTR, I64)
    walk, key = _described(k)
    walk.release_on_error()
    walk.release()
    words = k.select(key.eq(0), 0, walk.count(_WORD_COUNT))
    k.store(key, walk.state + _WORDS - 8)  # the hash, then the words
    k.ret(k.call("PyBytes_FromStringAndSize", PTR, walk.state + _WORDS - 8, 8 + 8 * words))


def _define_visit(module: Module) -> None:
    k = module.function("visit", I64, PTR, PTR, PTR, I64)
    environment, state, item, depth = k.parameters
    walk, kind = _Walk(k, environment, state), k.load(PTR, item + _TYPE)

    def done() -> None:
        k.ret(k.index(1))

    def fail_if(condition: Value) -> None:
        with k.when(condition):
            k.call("PyErr_Clear", VOID)  # Python meets the same error, and explains it
            k.ret(k.index(0))

    def called(function: Value) -> Value:
        """`function(item)`. An error that is not ours stays set: it may come from a signal's handler."""
        result = k.call("PyObject_CallOneArg", PTR, function, item)
        with k.when(result.eq(0)):
            fail_if(k.call("PyErr_ExceptionMatches", I32, walk.get("error")).ne(0))
            k.ret(k.index(0))
        walk.keep(result)
        return result

    limits = ((_WORD_COUNT, MAX_WORDS), (_ARRAY_COUNT, MAX_ARRAYS), (_KEPT_COUNT, MAX_KEPT - 8))
    for counter, limit in limits:
        fail_if(walk.count(counter) >= limit)
    with k.when(item.eq(walk.get("none")) | kind.eq(walk.get("bool"))):
        walk.write(item)
        done()
    with k.when(kind.eq(walk.get("ndarray"))):
        rank, descr = k.load(I32, item + _RANK).resize(I64), k.load(PTR, item + _DESCR)
        writeable = k.load(I32, item + _FLAGS).resize(I64) & WRITEABLE
        walk.write(rank | writeable, k.load(I64, descr + _DESCR_KIND))  # kind, byte order and type number
        shape, strides = k.load(PTR, item + _SHAPE), k.load(PTR, item + _STRIDES)
        walk.array(k.load(I64, item + DATA), rank, shape, strides, 1, k.load(I64, descr + _DESCR_SIZE))
        with k.when(depth > 0):
            walk.hold(item)
        done()
    walk.write(kind)
    with k.when(kind.eq(walk.get("str"))):
        walk.write(k.call("PyObject_Hash", I64, item))
        done()
    with k.when(kind.eq(walk.get("float"))):
        walk.write(k.call("PyFloat_AsDouble", DOUBLE, item))
        done()
    with k.when(kind.eq(walk.get("int"))):
        overflow = k.local(4)
        walk.write(k.call("PyLong_AsLongLongAndOverflow", I64, item, overflow))
        fail_if(k.load(I32, overflow).ne(0))
        done()
    fail_if(depth >= MAX_DEPTH)
    for name in ("Tuple", "List"):
        with k.when(kind.eq(walk.get(name.lower()))):
            length = k.call(f"Py{name}_Size", I64, item)
            walk.write(length)
            for i in k.loop(length):
                element = walk.item_of(name, item, i)
                fail_if(element.eq(0))
                is_read = walk.visit(element, depth + 1)
                k.call("Py_DecRef", VOID, element)
                with k.when(~is_read):
                    k.ret(k.index(0))
            done()

    handler = walk.entry_of("handlers", kind)
    fail_if(handler.eq(0))
    walk.hold(item)
    with k.when(k.load(PTR, handler + _TYPE).ne(walk.get("tuple"))):
        k.ret(walk.visit(called(handler), depth + 1).resize(I64))
    describe, is_special = (k.call("PyTuple_GetItem", PTR, handler, i) for i in range(2))
    fail_if(k.call("PyObject_IsTrue", I32, called(is_special)).ne(0))
    tensor = k.local(48)  # a DLTensor: data, device, rank, type, shape, strides, offset
    fail_if(k.call(k.call("PyLong_AsVoidPtr", PTR, describe), I32, item, tensor).ne(0))

    def field(type: Type, offset: int) -> Value:
        return k.load(type, tensor + offset)

    rank, size = field(I32, 16).resize(I64), field(I8, 21).resize(I64) >> 3
    fail_if((rank > _MAX_RANK) | field(I64, 0).eq(0))
    walk.write(field(I64, 8), field(I64, 16))
    walk.array(field(I64, 0) + field(I64, 40), rank, field(PTR, 24), field(PTR, 32), size, size)
    done()


def _define_describe(module: Module) -> None:
    """The hash of a call's signature, or 0 where it has none."""
    k = module.function("describe", I64, PTR, PTR, PTR, I64)
    environment, state, arguments, count = k.parameters
    walk, outputs = _Walk(k, environment, state), k.var(0)
    for counter in (_WORD_COUNT, _ARRAY_COUNT, _KEPT_COUNT):
        k.store(0, state + counter)
    walk.write(walk.get("settings"), k.load(PTR, arguments))
    for i in k.loop(1, count):
        with k.when(~walk.visit(k.load(PTR, arguments + 8 * i), 0)):
            k.ret(k.index(0))
        outputs.value = k.select(i.eq(1), walk.count(_ARRAY_COUNT), outputs.value)
    for i in k.loop(outputs.value):
        for j in k.loop(i + 1, walk.count(_ARRAY_COUNT)):
            (low, high), (start, end) = ([k.load(I64, state + _BOUNDS + 16 * n + o) for o in (0, 8)] for n in (i, j))
            with k.when((low < end) & (start < high)):
                with k.when(walk.count(_WORD_COUNT) >= MAX_WORDS):
                    k.ret(k.index(0))
                walk.write(i << 32 | j << 1 | low.eq(start).resize(I64))
    key = k.var(0)
    for i in k.loop(walk.count(_WORD_COUNT)):  # the terms do not wait for each other
        mixed = (k.load(I64, state + _WORDS + 8 * i) ^ i * 0x9E3779B97F4A7C15) * 0xD6E8FEB86659FD93
        key.value += (mixed ^ mixed.shift_down(32)) * 0xD6E8FEB86659FD93
    k.ret(key.value.shift_down(4) | 1)


def _described(k: Kernel) -> tuple[_Walk, Value]:
    builtin_self, arguments, count = k.parameters
    walk = _Walk(k, k.call("PyByteArray_AsString", PTR, builtin_self), k.local(_WALK_BYTES))
    return walk, k.call("describe", I64, walk.environment, walk.state, arguments, count)


def _define_call(module: Module) -> None:
    k = module.function("call", PTR, PTR, PTR, I64)
    _, arguments, count = k.parameters
    (walk, key), nothing = _described(k), k.constant(PTR, 0)

    def plan_if(condition: Value) -> None:
        with k.when(condition):
            walk.release_on_error()
            walk.release()
            k.ret(k.call("PyObject_Vectorcall", PTR, walk.get("miss"), arguments, count, nothing))

    plan_if(key.eq(0))
    number = k.call("PyLong_FromLongLong", PTR, key)
    plan_if(number.eq(0))
    entry = walk.entry_of("memo", number)
    k.call("Py_DecRef", VOID, number)
    plan_if(entry.eq(0))
    fields = {name: k.load(PTR, entry + _ITEMS + 8 * i) for i, name in enumerate(MemoEntry._fields)}
    signature, program = fields["signature"], fields["program"]
    length = 8 * walk.count(_WORD_COUNT)
    plan_if(k.load(I64, signature + _HEAD).ne(length))
    plan_if(k.call("memcmp", I32, signature + BYTES, walk.state + _WORDS, length).ne(0))

    result = _result(walk, fields, k.load(PTR, arguments + 8), plan_if)
    status = k.call("execute", I64, walk.get("state"), program + BYTES, walk.state + _SLOTS)
    with k.when(status.eq(REFUSED)):
        k.call("PyObject_CallNoArgs", PTR, fields["refuse"])
    plan_if(status.ne(0))  # without an exception, nothing was written: Python meets the trouble and explains it
    k.call("Py_IncRef", VOID, result)
    walk.release()
    k.ret(result)


def _result(walk: _Walk, entry: dict[str, Value], outputs: Value, plan_if: Callable[[Value], None]) -> Value:
    """What the call will return. Its new arrays join the walk's."""
    k, result = walk.k, walk.k.var(outputs)
    with k.when(entry["take_out"].ne(walk.get("none"))):
        result.value = walk.made("PyObject_CallOneArg", entry["take_out"], outputs)
    out, count = result.value, k.load(I64, entry["allocators"] + _HEAD)
    first, several = out.ne(walk.get("none")).resize(I64), entry["several"].eq(walk.get("true"))

    def put(place: Int, item: Value) -> None:
        k.call("Py_IncRef", VOID, item)
        k.call("PyTuple_SetItem", I32, result.value, place, item)

    with k.when(several):
        result.value = walk.made("PyTuple_New", first + count)
        with k.when(first.ne(0)):
            put(0, out)
    for i in k.loop(count):
        array = walk.made("PyObject_CallNoArgs", k.load(PTR, entry["allocators"] + _ITEMS + 8 * i))
        plan_if(~walk.visit(array, 0))
        with k.when(several):
            put(first + i, array)
        result.value = k.select(several, result.value, array)
    return result.value
