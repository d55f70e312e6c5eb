"""Resize and Upsample. Coordinates are worked out in f32, step by step as in ONNX Runtime, since that decides ties."""

from collections.abc import Callable, Sequence
from math import floor, isfinite
from typing import Annotated, Any

import numpy as np

import dnnjit as dj
from dnnjit.core.errors import InvalidArguments, Unimplemented
from dnnjit.frontends.common.indexing import along
from dnnjit.frontends.common.types import Ints
from dnnjit.frontends.onnx.conversions import compute_type
from dnnjit.frontends.onnx.rules import NodeInfo, Only, as_type, constant, is_float, rule
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ops.options import as_axis

LONGEST_RESIZED = 1 << 22  # an axis's taps are tabulated
NEAR_TIE = np.float32(1e-6)  # ONNX Runtime takes a fraction within this of a half for a tie


def _symmetric(p: np.ndarray, n: np.float32, s: np.float32) -> np.ndarray:
    offset = n / 2 * (1 - len(p) / (n * s))
    return (offset + (p.astype(np.float64) + 0.5) / s - 0.5).astype(np.float32)


def _nearest(places: np.ndarray, tie: int) -> np.ndarray:
    """A tie goes to its floor plus `tie`."""
    below = np.floor(places)
    beyond = places - below - 0.5
    return below + np.where(abs(beyond) <= NEAR_TIE, tie, beyond > 0)


# Where the outputs p lie in an input of n, for a scale s. Unrounded, there would be n * s of them.
_COORDINATES: dict[str, Callable[[np.ndarray, np.float32, np.float32], np.ndarray]] = {
    "half_pixel": lambda p, n, s: (p + 0.5) / s - 0.5,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda p, n, s: (p + 0.5) / s - 0.5 if len(p) > 1 else p * 0.0,
    "align_corners": lambda p, n, s: p * (n - 1) / max(len(p) - 1, 1),
    "asymmetric": lambda p, n, s: p / s,
    "tf_half_pixel_for_nn": lambda p, n, s: (p + 0.5) / s,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: _nearest(places, 0),
    "round_prefer_ceil": lambda places: _nearest(places, 1),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _linear_taps(places: np.ndarray, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs around each place, and their weights, each of shape (taps, outputs).

    A place on an input takes half of it twice, since a weight of 0 would turn an infinity into NaN.
    """
    places = places.clip(0, extent - 1)
    below, above = np.floor(places), np.ceil(places)
    share = np.where(below == above, 0.5, places - below)
    return np.stack([below, above]), np.stack([1 - share, share])


def _cubic_taps(places: np.ndarray, extent: int, a: float, exclude_outside: int) -> tuple[np.ndarray, np.ndarray]:
    """As `_linear_taps`. The cubic has the slope `a` at a distance of 1."""
    indices = np.floor(places) + np.arange(-1, 3)[:, None]
    d = abs(indices - places)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < extent))
        weights /= weights.sum(0)
    return indices.clip(0, extent - 1), weights


def _resized_axes(
    x: Tracer, scales: Any, sizes: Ints | None, axes: Ints | None, policy: str
) -> dict[int, tuple[int, np.float32]]:
    """The new size and the scale of each axis that changes. Where no size does, x is only copied."""
    axes = [as_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    extents = [x.shape[axis] for axis in axes]
    if not sizes:
        sizes = [floor(np.float32(n) * np.float32(scale)) for n, scale in zip(extents, scales, strict=True)]
    else:
        scales = [np.float32(size) / np.float32(n) if n else 1 for size, n in zip(sizes, extents, strict=True)]
        if policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(axes)
            sizes = [floor(float(np.float32(n) * scale) + 0.5) for n, scale in zip(extents, scales)]
    if min(scales, default=1) <= 0 or any(size and not n for size, n in zip(sizes, extents)):
        raise InvalidArguments(f"the sizes {extents} are to become {sizes}; use scales above 0, and keep an empty axis")
    changes = {axis: (size, np.float32(scale)) for axis, size, scale in zip(axes, sizes, scales) if scale != 1}
    if any(size > LONGEST_RESIZED for size, _ in changes.values()):
        raise InvalidArguments(f"the new sizes are {sizes}; use up to {LONGEST_RESIZED}")
    return changes if sizes != extents else {}


def _is_centred(places: np.ndarray, extent: int, mode: str) -> bool:
    """Whether they are the places of `dj.resample`: the same inputs, or for a blend the same but for f32's rounding."""
    centres = (np.arange(len(places)) + 0.5) * extent / len(places)
    if mode == "nearest":
        return np.array_equal(places, np.floor(centres))
    return bool((abs(places + 0.5 - centres) <= 2**-22 * (centres + 0.5)).all())


@rule("Resize", static=["roi", "scales", "sizes"])
def resize(
    node: NodeInfo, x: Tracer, roi: Sequence[float] | None = None, scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *, mode: Annotated[str, Only("nearest", "linear", "cubic")] = "nearest",
    coordinate_transformation_mode: Annotated[str, Only(*_COORDINATES)] = "half_pixel",
    nearest_mode: str = "round_prefer_floor", axes: Ints | None = None, cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0, extrapolation_value: float = 0.0, antialias: Annotated[int, Only(0)] = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tracer:  # fmt: skip
    if node.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    if mode != "nearest" and not is_float(x):
        raise Unimplemented(f"x is {x.dtype}; use a float type, or the mode 'nearest'")
    if not isfinite(cubic_coeff_a):
        raise InvalidArguments(f"cubic_coeff_a is {cubic_coeff_a}; use a finite number")
    changes = _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
    shape = [changes[axis][0] if axis in changes else n for axis, n in enumerate(x.shape)]
    if 0 in shape:
        return dj.full(shape, 0, out_dtype=x.dtype)
    locate, places = _COORDINATES[coordinate_transformation_mode], {}
    for axis, (size, scale) in changes.items():
        places[axis] = locate(np.arange(size, dtype=np.float32), np.float32(x.shape[axis]), scale)
        if mode == "nearest":
            rounding = "ceil" if node.opset < 11 and scale < 1 else nearest_mode  # as in ONNX Runtime
            places[axis] = _ROUNDINGS[rounding](places[axis]).clip(0, x.shape[axis] - 1)
    is_image = 2 < x.ndim < 6 and is_float(x) and min(changes, default=0) > 1 and mode != "cubic"
    if is_image and all(_is_centred(found, x.shape[axis], mode) for axis, found in places.items()):
        return dj.resample(x, shape[2:], mode)
    y, wide = x, compute_type(x)
    for axis, found in places.items():
        if mode == "nearest":
            y = dj.gather(y, constant(found, np.int64), axis)
            continue
        n, found = x.shape[axis], found.astype(np.float64)
        taps = _linear_taps(found, n) if mode == "linear" else _cubic_taps(found, n, cubic_coeff_a, exclude_outside)
        rows = (dj.gather(y, constant(indices, np.int64), axis, out_dtype=wide) for indices in taps[0])
        y = dj.sum([row * along(constant(weights, wide), axis, x.ndim) for row, weights in zip(rows, taps[1])])
    return as_type(y, x.dtype)


@rule("Upsample", static=["scales"])
def upsample(
    node: NodeInfo, x: Tracer, scales: Sequence[float], *, mode: Annotated[str, Only("nearest", "linear")] = "nearest"
) -> Tracer:
    return resize(node, x, scales, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
