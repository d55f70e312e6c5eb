"""One row of traits for each element type."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.pickles import Reduced, as_call


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    numpy_name: str
    bits: int
    kind: Literal["float", "signed", "unsigned", "bool"]
    mantissa: int = 0
    # What a float's top exponent holds: IEEE's infinities and NaNs, one NaN, or ordinary numbers.
    specials: Literal["ieee", "nan", "none"] = "ieee"

    @property
    def size(self) -> int:
        """Bytes an element takes in an array."""
        return max(1, self.bits // 8)

    @cached_property
    def numpy(self) -> np.dtype:
        if self.numpy_name not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  (it registers its types, and takes longer to load than all the rest)
        return np.dtype(self.numpy_name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        low = -(1 << self.bits - 1) if self.kind == "signed" else 0
        return low, low + (1 << self.bits) - 1

    @property
    def bias(self) -> int:
        """Of the exponent of a float type with a sign."""
        return (1 << self.bits - self.mantissa - 2) - 1

    @property
    def least_normal(self) -> float:
        """Of a float type with a sign."""
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        """The greatest finite value."""
        if not self.is_float or not self.mantissa:
            return 2.0**127 if self.is_float else float(self.limits[1])
        top = 2 / self.least_normal * (1 if self.specials == "ieee" else 2)
        return top * (2 - 2.0**-self.mantissa * (2 if self.specials == "nan" else 1))

    def holds(self, other: "DType") -> bool:
        """Whether it has every value of another type."""
        if self is other or other.kind == "bool":
            return True
        if not self.is_float:
            return not other.is_float and self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]
        digits = other.mantissa + 1 if other.is_float else other.bits
        return digits <= self.mantissa + 1 and other.largest <= self.largest

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Reduced:
        return as_call("as_dtype", self.name)


F64 = DType("f64", "float64", 64, "float", 52)
F32 = DType("f32", "float32", 32, "float", 23)
BF16 = DType("bf16", "bfloat16", 16, "float", 7)
F16 = DType("f16", "float16", 16, "float", 10)
E5M2 = DType("f8_e5m2", "float8_e5m2", 8, "float", 2)
E4M3 = DType("f8_e4m3", "float8_e4m3fn", 8, "float", 3, "nan")
E2M1 = DType("f4_e2m1", "float4_e2m1fn", 4, "float", 1, "none")
E8M0 = DType("e8m0", "float8_e8m0fnu", 8, "float", 0, "nan")
S64 = DType("s64", "int64", 64, "signed")
S32 = DType("s32", "int32", 32, "signed")
S8 = DType("s8", "int8", 8, "signed")
U8 = DType("u8", "uint8", 8, "unsigned")
S4 = DType("s4", "int4", 4, "signed")
U4 = DType("u4", "uint4", 4, "unsigned")
BOOL = DType("bool", "bool", 1, "bool")
U16 = DType("u16", "uint16", 16, "unsigned")  # internal: it moves two bytes as one, the first lowest
S16 = DType("s16", "int16", 16, "signed")  # internal: kernels compute small integers in it

ALL = (F64, F32, BF16, F16, E5M2, E4M3, E2M1, E8M0, S64, S32, S8, U8, S4, U4, BOOL)
_NUMPY_SPELLING = re.compile(r"(?!f8$|[<=|]?a)[<=|]?[\w?]+", re.ASCII)
_NO_TYPES = (list, tuple, dict, bytes)
_BY_NAME = {t.name: t for t in ALL}
_BY_NUMPY_NAME = {t.numpy_name: t for t in ALL}


def as_dtype(given: Any, name: str = "dtype") -> DType:
    """The type that a oneDNN name, or a NumPy, ml_dtypes or torch type, stands for."""
    if isinstance(given, DType):
        return given
    if type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
    if isinstance(given, str) and (found := _BY_NAME.get(given) or _BY_NUMPY_NAME.get(given)):
        return found
    # NumPy is not asked about other text: its f8 is float64, and it evaluates what follows a comma.
    is_for_numpy = _NUMPY_SPELLING.fullmatch(given) if isinstance(given, str) else not isinstance(given, _NO_TYPES)
    with suppress(TypeError, ValueError, KeyError):
        if is_for_numpy and np.dtype(given).isnative:
            return _BY_NUMPY_NAME[np.dtype(given).name]
    text = f"{given!s:.60}" if isinstance(given, str | np.dtype | type) else shown(given)
    raise InvalidArguments(f"{name} has type {text}; use one of {', '.join(_BY_NAME)}, in native byte order")
