"""The batch-reduce product, whose matrices are named at run time."""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.ir.epilogue import Epilogue
from dnnjit.ir.families import ReadsItsViews


@dataclass(frozen=True)
class BatchReduce(ReadsItsViews):
    """RESULT = sum over i of (a moved by offsets[i, 0] bytes) @ (b moved by offsets[i, 1] bytes), then the epilogue.

    An offset must be a whole number of elements from 0 to its `limits` entry. Otherwise the call is refused.
    """

    a: View
    b: View
    offsets: View
    limits: tuple[int, int]
    epilogue: Epilogue
    compute_type: DType
    # Whether b's neighbours along K share 32 bits, as a VNNI group. Its strides then hold only for the first of them.
    pack32: bool = False

    @property
    def message(self) -> str:
        (m, k), n = self.a.shape, self.b.shape[1]
        return (
            f"a pair of offsets does not place {m} x {k} inside a and {k} x {n} inside b; "
            f"use byte offsets of whole elements, up to {self.limits}"
        )
