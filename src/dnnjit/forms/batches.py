"""The batch-reduce product, whose matrices are named at run time."""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.forms.body import Body


@dataclass(frozen=True)
class BatchReduce:
    """RESULT = sum over i of (a moved by offsets[i, 0] bytes) @ (b moved by offsets[i, 1] bytes), then the body.

    An offset must be a whole number of elements from 0 to its `limits` entry. Where one is not, nothing is computed.
    `status`, one s64, receives the number of the first such pair counted from 1, or else 0.
    """

    a: View
    b: View
    offsets: View
    limits: tuple[int, int]
    status: View
    body: Body
    real: DType

    @property
    def operands(self) -> tuple[View, ...]:
        return self.a, self.b, self.offsets
