"""Data in any layout, those that strides cannot express included."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import U8
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.memory import aligned_bytes, check_addressable
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.view import Shape, View
from dnnjit.ops.base import Op
from dnnjit.ops.operands import Trace
from dnnjit.ops.output import Output
from dnnjit.storage import arrays
from dnnjit.storage.engine import Engine


class _ZeroPadding(Op):
    name = "zero_pad"

    def lower(self, t: Trace, output: Output) -> View:
        t.forms += output.out.buffer.blocked.zero_padding()
        return output.out


class Memory:
    """A `Desc` with a buffer: the user's own contiguous one, or a fresh one of zeros. `np.asarray` gives its values.

    With `engine`, the fresh buffer is on that device. A 4-bit type has two values a byte, the first in the low half.

    >>> import numpy as np, dnnjit as dj
    >>> memory = dj.reorder(np.float32([[1, 2, 3]]), "aB4b")
    >>> memory.buffer.view(np.float32), np.asarray(memory)
    (array([1., 2., 3., 0.], dtype=float32), array([[1., 2., 3.]], dtype=float32))
    """

    __slots__ = ("__weakref__", "_buffer", "_desc", "_leaves", "_owner", "_placed")
    _placed: tuple[object, ...]

    def __init__(self, desc: Desc, buffer: object = None, engine: Engine | None = None) -> None:
        if not isinstance(desc, Desc):
            raise InvalidArguments(f"Memory: desc is a {type(desc).__name__}; use a Desc")
        if engine is not None and (not isinstance(engine, Engine) or buffer is not None):
            raise InvalidArguments("Memory: engine says where to make a fresh buffer; give an Engine or a buffer")
        self._desc = desc
        if buffer is None:
            buffer = aligned_bytes(desc.nbytes)
            buffer[:] = 0
            if engine is not None and (device := engine._device()):
                from dnnjit.backends.gpu.program import uploaded

                buffer = device.wrap(uploaded(device, [buffer])[0])
        self.buffer = buffer

    @property
    def desc(self) -> Desc:
        return self._desc

    @property
    def shape(self) -> tuple[int, ...]:
        return self._desc.shape

    @property
    def dtype(self) -> np.dtype:
        return self._desc.dtype

    @property
    def buffer(self) -> Any:
        """The bytes, or on a device the array that holds them. Assigning to it swaps the handle."""
        self._pin()
        return self._buffer if isinstance(self._buffer, np.ndarray) else self._owner

    @buffer.setter
    def buffer(self, given: Any) -> None:
        parts = self._parts(given)
        if not arrays.is_tensor(given):
            self._owner, (self._buffer, self._leaves) = given, parts
            return
        # The alias keeps this storage whatever the tensor is given later. A resize moves its bytes: see `__getattr__`.
        self._owner, self._placed = given.detach(), (given.data_ptr(), given.untyped_storage().nbytes(), *parts)
        for name in ("_buffer", "_leaves"):
            with suppress(AttributeError):
                delattr(self, name)

    def __getattr__(self, name: str) -> Any:
        """Over a tensor, the bytes are looked for where its storage has them now."""
        if name not in ("_buffer", "_leaves"):
            raise AttributeError(f"a Memory has no attribute {name!r}")
        if (now := (self._owner.data_ptr(), self._owner.untyped_storage().nbytes())) != self._placed[:2]:
            self._placed = *now, *self._parts(self._owner)
        return self._placed[2 if name == "_buffer" else 3]

    def _pin(self) -> None:
        """A NumPy view cannot follow a resize. As after `tensor.numpy()`, PyTorch refuses any from now on."""
        if arrays.is_tensor(self._owner) and self._owner.is_cpu:
            self._owner.new_empty(0, dtype=sys.modules["torch"].uint8).set_(self._owner.untyped_storage()).numpy()

    def _parts(self, given: object) -> tuple[Any, tuple[str, Any]]:
        """A buffer's bytes, and what the native walk reads."""
        view, nbytes = self._desc.physical(), self._desc.nbytes
        check_addressable(view)
        array = arrays.located(given) if arrays.is_array(given) else None
        if array is None or not array.flags.forc or array.dtype.hasobject or array.nbytes < nbytes:
            raise InvalidArguments(f"Memory: {self._desc} needs a contiguous buffer of {nbytes} bytes")
        is_here = isinstance(array, np.ndarray)
        data = array.reshape(-1, order="A").view(np.uint8) if is_here else array.viewed(np.uint8, (array.nbytes,), (1,))

        def part(shape: Shape, dtype: Any, offset: int, strides: Shape) -> Any:
            return (
                np.ndarray(shape, dtype, data, offset, strides)
                if is_here
                else data.viewed(dtype, shape, strides, offset)
            )

        offset = view.offset if view.size else 0
        if view.dtype.bits == 4:  # the bytes say nothing of the layout, so the signature must
            return data, (str(self._desc._key), part((nbytes - offset // 2,), np.uint8, offset // 2, (1,)))
        digits = part(view.shape, view.dtype.numpy, offset, view.strides)
        return data, (f"{self.shape} {self._desc.digits}", digits)

    def _maker(self) -> Callable[[], "Memory"]:
        """Makes others like this one, uninitialised, with none of the checks."""
        desc, (key, model) = self._desc, self._leaves
        fresh = arrays.allocator(View.dense((desc.nbytes,), U8), False)
        layout = model.shape, model.dtype, model.strides

        def make() -> Memory:
            memory = object.__new__(Memory)
            memory._desc, memory._owner = desc, (data := fresh())
            memory._buffer, memory._leaves = data, (key, np.ndarray(layout[0], layout[1], data, 0, layout[2]))
            return memory

        return make

    def mapped(self) -> AbstractContextManager[np.ndarray]:
        """oneDNN's `map_data` and `unmap_data`: in a `with`, the buffer's bytes on the host, to read and write.

        >>> import numpy as np, dnnjit as dj
        >>> memory = dj.Memory(dj.Desc((2,), "f32"))
        >>> with memory.mapped() as data:
        ...     data.view(np.float32)[1] = 5
        >>> np.asarray(memory)
        array([0., 5.], dtype=float32)
        """
        if isinstance(self._buffer, np.ndarray):
            return nullcontext(self.buffer[: self._desc.nbytes])
        from dnnjit.backends.gpu.program import mapped

        return mapped(self._buffer, self._desc.nbytes)

    def zero_padding(self) -> None:
        """Set the padding of the blocks to zero. Every operation does so for the `Memory` that it writes."""
        if not self._buffer.flags.writeable:
            raise InvalidArguments("Memory: the buffer is read-only, so its padding cannot be set")
        if self._desc.is_blocked:
            _ZeroPadding(out=self)()

    def _digits(self, copy: bool | None) -> np.ndarray:
        view, stored = self._desc.physical(), np.asarray(self._leaves[1], copy=False if copy is False else None)
        if view.dtype.bits != 4:
            return stored
        if copy is False:
            raise ValueError("Memory: an array holds one 4-bit value a byte, so it must be a copy")
        codes = np.stack([stored & 15, stored >> 4], -1)
        return np.ndarray(view.shape, view.dtype.numpy, codes, view.offset % 2 if view.size else 0, view.strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not copy:
            self._pin()
        padded = self._digits(copy).reshape(self._desc.padded_shape, copy=copy)
        real: Any = (*map(slice, self.shape), ...)
        return np.array(padded[real], dtype, copy=None if copy else copy)

    def __repr__(self) -> str:
        return f"Memory({self._desc})"

    def __reduce__(self) -> Reduced:
        return as_call("Memory", self._desc, np.asarray(self._buffer)[: self._desc.nbytes].copy())
