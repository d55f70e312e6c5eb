"""The batch-reduce product, whose matrices are named at run time."""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.ir.epilogue import Epilogue


@dataclass(frozen=True)
class BatchReduce:
    """RESULT = sum over i of (a moved by offsets[i, 0] bytes) @ (b moved by offsets[i, 1] bytes), then the body.

    An offset must be a whole number of elements from 0 to its `limits` entry. Otherwise the call is refused.
    """

    a: View
    b: View
    offsets: View
    limits: tuple[int, int]
    epilogue: Epilogue
    compute_type: DType
    pack32: bool = (
        False  # whether b's neighbours along k share 32 bits. Its strides then hold only for the first of them
    )

    @property
    def operands(self) -> tuple[View, ...]:
        return self.a, self.b, self.offsets

    @property
    def message(self) -> str:
        (m, k), n = self.a.shape, self.b.shape[1]
        return (
            f"a pair of offsets does not place {m} x {k} inside a and {k} x {n} inside b; "
            f"use byte offsets of whole elements, up to {self.limits}"
        )
