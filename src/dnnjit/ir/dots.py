"""Dot-product instructions, as rows of a table."""

from dataclasses import dataclass, replace

from dnnjit.core.dtypes import S32, DType
from dnnjit.core.vnni import LANE_BITS


@dataclass(frozen=True)
class Dot:
    """Adds to each 32-bit lane of sums the products of the `group_size` values that the lane holds in `a` and in `b`.

    Integers are summed in s32, and floats in f32.
    """

    a: DType
    b: DType
    intrinsic: str = ""  # LLVM's name; with none, the definition is written out in plain IR
    # "dot" takes the sums too. "pairs" gives the products' sums alone. "halves" gives two saturated 16-bit sums a lane.
    # "last" is "dot" with the sums as the last operand. "scalable" is "dot" on SVE's types.
    style: str = "dot"
    then: str = ""  # for "halves": the intrinsic of the "pairs" row that adds them
    limit: int = 0  # the greatest magnitude in `b` with which it is exact; 0 for any
    swapped: bool = False  # whether the instruction takes `b` first
    lanes: int = 0  # of the instruction, where it is narrower than the target's vectors
    mmla: str = ""  # the intrinsic that takes two steps at once, for two rows by two columns
    outer: str = ""  # the one that takes one step for four rows by four columns, in an accumulator
    in_pairs: bool = False  # whether a packed `b` is read from the "pairs" row's panels, so that one copy serves both
    untried: bool = False  # never run by this project: it is checked against its definition before its first use

    @property
    def group_size(self) -> int:
        return LANE_BITS // self.a.bits

    @property
    def transposed(self) -> "Dot":
        """For the product of the operands' transposes."""
        return replace(self, a=self.b, b=self.a, swapped=not self.swapped)


PLAIN = Dot(S32, S32)  # an integer multiply and an add, which every CPU has
