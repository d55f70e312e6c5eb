"""Data in any layout, those that strides cannot express included."""

from typing import Any

import numpy as np

from dnnjit.api import arrays
from dnnjit.compiler.program import run_now
from dnnjit.core.desc import Desc
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.core.memory import aligned_bytes, check_addressable
from dnnjit.forms.blocked import Blocked
from dnnjit.jit.llvm import LOCK


class Memory:
    """A `Desc` with a buffer: the user's own contiguous one, or a fresh one of zeros. `np.asarray` gives its values.

    >>> import numpy as np, dnnjit as dj
    >>> memory = dj.reorder(np.float32([[1, 2, 3]]), "aB4b")
    >>> memory.buffer.view(np.float32), np.asarray(memory)
    (array([1., 2., 3., 0.], dtype=float32), array([[1., 2., 3.]], dtype=float32))
    """

    __slots__ = ("_buffer", "_desc", "_leaves", "_owner")

    def __init__(self, desc: Desc, buffer: Any = None) -> None:
        if not isinstance(desc, Desc):
            raise InvalidArguments(f"Memory: desc is a {type(desc).__name__}; use a Desc")
        self._desc = desc
        if buffer is None:
            buffer = aligned_bytes(desc.nbytes)
            buffer[:] = 0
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
    def buffer(self) -> np.ndarray:
        """The bytes. Assigning to it swaps the handle."""
        return self._buffer

    @buffer.setter
    def buffer(self, given: Any) -> None:
        view = self._desc.physical()
        if view.dtype.bits == 4:
            raise Unimplemented("Memory: 4-bit types are not available yet; use an ml_dtypes array")
        check_addressable(view)
        array = arrays.as_numpy(given) if arrays.is_array(given) else None
        if array is None or not array.flags.forc or array.dtype.hasobject or array.nbytes < view.buffer.nbytes:
            raise InvalidArguments(f"Memory: {self._desc} needs a contiguous buffer of {view.buffer.nbytes} bytes")
        self._owner, self._buffer = given, array.reshape(-1, order="A").view(np.uint8)
        offset = view.offset if view.size else 0
        digits = np.ndarray(view.shape, view.dtype.numpy, self._buffer, offset, view.strides)
        self._leaves = (f"{self.shape} {self._desc.digits}", digits)

    def zero_padding(self) -> None:
        """Set the padding of the blocks to zero. Every operation does so for the `Memory` that it writes."""
        if not self._buffer.flags.writeable:
            raise InvalidArguments("Memory: the buffer is read-only, so its padding cannot be set")
        physical = self._desc.physical()
        with LOCK:
            run_now(list(Blocked(self._desc, physical).zero_padding()), {physical.buffer: self._buffer})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        padded = self._leaves[1].reshape(self._desc.padded_shape, copy=copy)
        real: Any = (*map(slice, self.shape), ...)
        return np.array(padded[real], dtype, copy=None if copy else copy)

    def __repr__(self) -> str:
        return f"Memory({self._desc})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self._desc, self._buffer[: self._desc.nbytes].copy())
