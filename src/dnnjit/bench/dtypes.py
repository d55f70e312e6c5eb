"""benchdnn's data type names, and the facts about each type that filling and comparing need."""

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f4_e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "s64": np.dtype(np.int64),
    "s32": np.dtype(np.int32),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "s4": np.dtype(ml_dtypes.int4),
    "u4": np.dtype(ml_dtypes.uint4),
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
F32, F64 = DTYPES["f32"], DTYPES["f64"]
EPS = float(np.finfo(np.float32).eps)


def is_integer(dtype: np.dtype) -> bool:
    return NAMES[dtype][0] in "su"


def is_nibble(dtype: np.dtype) -> bool:
    return NAMES.get(dtype) in ("s4", "u4", "f4_e2m1")


def limits(dtype: np.dtype) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    info = ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)
    return float(info.min), float(info.max)


def epsilon(dtype: np.dtype) -> float:
    """The spacing of values just above 1."""
    return 1.0 if is_integer(dtype) else float(ml_dtypes.finfo(dtype).eps)


def whole_range(dtype: np.dtype) -> tuple[int, int]:
    """The range in which the type holds every integer."""
    if is_integer(dtype):
        low, high = limits(dtype)
        return int(low), int(high)
    reach = int(2 / epsilon(dtype))
    return -reach, reach


def store(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds to nearest even; integers saturate."""
    with np.errstate(all="ignore"):
        if is_integer(dtype) and values.dtype.kind == "f":
            values = np.clip(np.rint(values), *limits(dtype))
        return values.astype(dtype)


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Bytes that hold two of a flat array's 4-bit values each, the first in the low half."""
    nibbles = np.pad(values.view(np.uint8) & 15, (0, values.size % 2))
    return nibbles[::2] | nibbles[1::2] << 4


def unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], -1).ravel()
