"""The product whose K is cut into groups at run time: a grouped matmul's weight gradient."""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.ir.epilogue import Epilogue
from dnnjit.ir.families import ReadsItsViews


@dataclass(frozen=True)
class SegmentProduct(ReadsItsViews):
    """RESULT[g, m, n] = sum over the rows r from ends[g - 1] to ends[g] of a[r, m] * b[r, n], then the epilogue."""

    a: View
    b: View
    ends: View
    epilogue: Epilogue
    compute_type: DType
