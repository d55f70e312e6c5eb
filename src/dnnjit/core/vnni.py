"""VNNI groups: neighbours along K as one 32-bit element, so that a dot instruction looks like an FMA to its kernel."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from dnnjit.core.dtypes import F32, DType
from dnnjit.core.view import View

LANE_BITS = 32


@dataclass(frozen=True, eq=False)
class VnniGroup(DType):
    """`count` elements, which a load turns into the bits of one f32 lane, each as an `operand`.

    Where `operand` has the element's width and the other sign, the load moves the values by half their range.
    """

    element: DType = F32
    operand: DType = F32
    gap: int = 0  # bytes from one part to the next, where they are not neighbours in memory. A part has `size` bytes

    @property
    def count(self) -> int:
        return LANE_BITS // self.operand.bits

    @property
    def parts(self) -> int:
        return self.count * self.element.size // self.size

    @property
    def offset(self) -> int:
        """What a load adds to each element."""
        return 0 if self.element.is_float else value_offset(self.element, self.operand)

    @property
    def zero(self) -> float:
        """The f32 whose bits a load makes of zeros."""
        return float(np.full(self.count, self.offset, self.operand.numpy).view(np.float32)[0])

    @property
    def is_ready(self) -> bool:
        """Whether a load leaves its bits as they are."""
        return self.bits == LANE_BITS and not self.offset and self.element.bits >= 8

    @property
    def compact(self) -> "VnniGroup":
        return vnni_group(self.element, self.operand)

    def __repr__(self) -> str:
        return self.name


def is_as(dtype: DType, compute_type: DType) -> bool:
    """Whether elements go into a kernel's lanes unchanged."""
    return dtype is compute_type or (isinstance(dtype, VnniGroup) and dtype.is_ready)


def value_offset(element: DType, operand: DType) -> int:
    """The least shift that brings every value of one integer type into the range of another."""
    (low, high), (least, most) = element.limits, operand.limits
    return max(least - low, 0) or min(most - high, 0)


@cache
def vnni_group(element: DType, operand: DType, gap: int = 0, together: int = 1) -> VnniGroup:
    """The type of a VNNI group. With a `gap`, it is in parts of `together` adjacent elements."""
    count = LANE_BITS // operand.bits
    bits = 8 * element.size * (together if gap else count)
    return VnniGroup(f"{element}x{count}", f"uint{bits}", bits, "float", element=element, operand=operand, gap=gap)


def in_vnni_groups(view: View, axis: int, operand: DType) -> View:
    """The view with `axis` counted in VNNI groups, whose size must divide its extent."""
    count, step = LANE_BITS // operand.bits, view.strides[axis]
    dtype = vnni_group(view.dtype, operand, 0 if step == view.dtype.size or count == 1 else step)
    return replace(view.slice(axis, 0, view.shape[axis] // count, count), dtype=dtype)


def in_elements(view: View) -> View:
    """A view of VNNI groups with one more axis, for their elements. Any other view is left as it is."""
    if not isinstance(dtype := view.dtype, VnniGroup):
        return view
    step = dtype.gap or dtype.element.size
    return View(view.buffer, dtype.element, (*view.shape, dtype.count), (*view.strides, step), view.offset)
