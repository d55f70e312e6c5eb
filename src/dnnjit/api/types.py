"""Names for the kinds of argument that the public functions take."""

from collections.abc import Sequence
from typing import Any, TypeAlias

Array: TypeAlias = Any  # NumPy, torch, DLPack or the buffer protocol; Packed; Quantized
PostOps: TypeAlias = Sequence[Any] | None
