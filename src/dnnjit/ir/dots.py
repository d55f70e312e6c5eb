"""Dot instructions, described as data."""

from dataclasses import dataclass, replace

from dnnjit.core.dtypes import S32, DType
from dnnjit.core.vnni import LANE_BITS


@dataclass(frozen=True)
class Dot:
    """Adds to each 32-bit lane of an accumulator the products of the `group_size` values that the lane holds in `a` and
    in `b`.

    Integers are summed in s32, and floats in f32.
    """

    a: DType
    b: DType
    intrinsic: str = ""  # LLVM's name; with none, the definition is written out in plain IR
    # "dot" takes the accumulator first, and "last" takes it last. "scalable" is "dot" on SVE's types. "pairs" gives
    # only the sums of the products. "halves" gives two saturated 16-bit sums a lane. "matrix" is a matrix unit's.
    style: str = "dot"
    then: str = ""  # for "halves": the intrinsic of the "pairs" instruction that adds them
    limit: int = 0  # the greatest magnitude in `b` with which it is exact; 0 for any
    swapped: bool = False  # whether the instruction takes `b` first
    lanes: int = 0  # of the instruction, where it is narrower than the target's vectors
    mmla: str = ""  # the intrinsic that takes two steps of K at once, for an MMLA tile of 2 x 2
    outer: str = ""  # the intrinsic that takes one step of K for a tile of 4 x 4, in an MMA accumulator
    # Whether a packed `b` is read from the "pairs" instruction's panels, so that one copy serves both.
    in_pairs: bool = False
    untried: bool = False  # never run by this project: it is checked against its definition before its first use

    @property
    def group_size(self) -> int:
        return LANE_BITS // self.a.bits

    @property
    def transposed(self) -> "Dot":
        """For the product of the operands' transposes."""
        return replace(self, a=self.b, b=self.a, swapped=not self.swapped)


PLAIN = Dot(S32, S32)  # an integer multiply and an add, which every CPU has
