"""oneDNN's micro-kernels: the batch-reduce product, and the transform that lays B out for it.

They run on the calling thread's own core. The caller does the blocking and the threading.
"""

from dataclasses import KW_ONLY, dataclass, field
from math import prod
from typing import Any

import numpy as np

from dnnjit.core.dtypes import BOOL, E8M0, F32, F64, S32, S64, DType, as_dtype
from dnnjit.core.errors import InvalidArguments, named_errors, one_of
from dnnjit.core.memory import check_size
from dnnjit.core.pickles import ByState
from dnnjit.core.view import ceil_div
from dnnjit.ops.base import router
from dnnjit.ops.operands import Array, DTypeLike, PostOps
from dnnjit.ops.options import as_flag, as_integer, as_real
from dnnjit.ops.output import post_op_list
from dnnjit.ops.ukernel import BatchReduceGemm, Matrix, PackPanels

__all__ = ["Brgemm", "Transform"]

PANEL_WIDTHS = (16, 32, 48, 64)
LARGEST_SIZE = 1 << 28  # the product of two sizes and an element's must stay within 64 bits


def _size(name: str, given: object, least: int = 1) -> int:
    if (size := as_integer(name, given, least)) > LARGEST_SIZE:
        raise InvalidArguments(f"{name} is {size}; at most {LARGEST_SIZE} is allowed")
    return size


def _type(name: str, given: object) -> DType:
    if (dtype := as_dtype(given, name)) in (BOOL, E8M0, S64):
        raise InvalidArguments(f"{name} is {dtype}, which no arithmetic takes; use f32 or s32")
    return dtype


def _matrix(rows: int, columns: int, name: str, leading: object, dtype: DType) -> Matrix:
    return Matrix(rows, columns, columns if leading is None else _size(name, leading, columns), dtype)


def _shared(name: str, given: object, dtype: DType) -> int:
    """How many of B's rows lie interleaved in one."""
    return max(1, 4 // dtype.size) if one_of(name, given, ("no_trans", "pack32")) == "pack32" else 1


def _zeros(matrix: Matrix) -> np.ndarray:
    check_size(matrix.span * matrix.dtype.size)
    return np.zeros(matrix.span, matrix.dtype.numpy)


def _pairs(offsets: object) -> Any:
    if not isinstance(offsets, list | tuple):
        return offsets
    try:
        return np.array(offsets).astype(np.int64, casting="safe")
    except (TypeError, ValueError):
        raise InvalidArguments("brgemm: offsets is not a list of pairs of whole numbers") from None


@dataclass(frozen=True, eq=False)
class Brgemm(ByState):
    """C = alpha * sum of A_i @ B_i + beta * C, or D = post_ops(that * a_scale * b_scale) / d_scale + d_zero_point.

    `add_c` stands for a `beta` of 1. A's and B's zero points are taken off their elements before the products.

    Each A_i is m x k and each B_i is k x n. All matrices are row-major, and a leading dimension, in elements,
    defaults to the row's length. C's type defaults to that of the sums, and D's to C's. With a `b_layout`
    of "pack32", B_i[k, n] is element `(k // v * ldb + n) * v + k % v`, where v elements fill 32 bits.

    >>> import numpy as np
    >>> from dnnjit.ukernel import Brgemm
    >>> a, b, c = np.float32([1, 2, 3, 4]), np.float32([10, 100]), np.empty(1, np.float32)
    >>> Brgemm(1, 1, 2, batch_size=2).execute(a, b, [(0, 0), (8, 0)], c)
    array([640.], dtype=float32)
    """

    m: int
    n: int
    k: int
    batch_size: int = 1
    _: KW_ONLY
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    ldd: int | None = None
    a_dtype: DTypeLike = "f32"
    b_dtype: DTypeLike = "f32"
    b_layout: str = "no_trans"
    c_dtype: DTypeLike = None
    d_dtype: DTypeLike = None
    add_c: bool = False
    alpha: float = 1
    beta: float | None = None
    post_ops: PostOps = None
    _description: tuple[Any, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        with named_errors("brgemm"):
            m, n, k, batch = (_size(name, getattr(self, name)) for name in ("m", "n", "k", "batch_size"))
            a, b = _type("a_dtype", self.a_dtype), _type("b_dtype", self.b_dtype)
            sums = F64 if F64 in (a, b) else F32 if a.is_float or b.is_float else S32
            c = sums if self.c_dtype is None else _type("c_dtype", self.c_dtype)
            d = c if self.d_dtype is None else _type("d_dtype", self.d_dtype)
            shared, ldb = _shared("b_layout", self.b_layout, b), _matrix(k, n, "ldb", self.ldb, b).leading
            matrices = [_matrix(m, k, "lda", self.lda, a), Matrix(ceil_div(k, shared), n * shared, ldb * shared, b)]
            matrices += [_matrix(m, n, "ldc", self.ldc, c), _matrix(m, n, "ldd", self.ldd, d)]
            post_op_list(self.post_ops)
            beta = float(as_flag("add_c", self.add_c)) if self.beta is None else as_real("beta", self.beta)
            if self.add_c and beta != 1:
                raise InvalidArguments(f"beta is {beta}, but add_c means a beta of 1; give only one of them")
            # Plain tuples, which the native entry point reads without calling back into Python.
            object.__setattr__(
                self, "_description", (batch, (as_real("alpha", self.alpha), beta), *map(tuple, matrices))
            )

    @staticmethod
    def b_pack_type(a_dtype: DTypeLike = "f32", b_dtype: DTypeLike = "f32") -> str:
        """The layout that B needs: "no_trans", which is plain rows, serves every pair of types."""
        with named_errors("brgemm"):
            _type("a_dtype", a_dtype), _type("b_dtype", b_dtype)
        return "no_trans"

    @property
    def scratchpad_size(self) -> int:
        """The bytes of scratchpad that `execute` needs: none, since the sums stay in registers."""
        return 0

    def finalize(self) -> bool:
        """Whether this CPU can run the kernel. It can run every one that the constructor accepts."""
        return True

    def generate(self, **scales: Array) -> None:
        """Compiles the kernel now, and not in the first `execute`, by running it on zeros.

        `scales` are `execute`'s scales and zero points. The kernel writes D where one of those, `post_ops`, `d_dtype`
        or `ldd` is given, and else C.
        """
        batch, _, *matrices = self._description
        a, b, c, d = (_zeros(Matrix(*matrix)) for matrix in matrices)
        into_d = any(item is not None for item in (self.post_ops, self.d_dtype, self.ldd, *scales.values()))
        check_size(16 * batch, "brgemm: the batch of offsets")
        offsets = np.zeros((batch, 2), np.int64)
        self.execute(a, b, offsets, c, d if into_d else None, **scales)

    def set_hw_context(self) -> None:
        """Readies this thread's matrix registers. No kernel uses any, so it does nothing."""

    @staticmethod
    def release_hw_context() -> None:
        """The inverse of `set_hw_context`."""

    def execute(
        self,
        a: Array,
        b: Array,
        offsets: Array,
        c: Array,
        d: Array = None,
        *,
        a_scale: Array = None,
        b_scale: Array = None,
        d_scale: Array = None,
        a_zero_point: Array = None,
        b_zero_point: Array = None,
        d_zero_point: Array = None,
        post_ops: PostOps = None,
        scratchpad: Array = None,
    ) -> Array:
        """Writes and returns `c`. With a `d`, it applies the scales and post-ops, and writes and returns only that.

        A_i and B_i start `offsets[i]` bytes into `a` and `b`, which are C-contiguous and of any shape. `offsets` is an
        int64 array of shape (batch_size, 2), read when the kernel runs, or a list of pairs. `c` and `d` are contiguous
        too, or are m x n blocks of wider arrays. `post_ops` replaces the kernel's own, to give other operands.
        """
        if type(offsets) is not np.ndarray:
            offsets = _pairs(offsets)
        if d is not None:
            post_ops = self.post_ops if post_ops is None else post_ops
            if c is None:
                raise InvalidArguments("brgemm: c is None; use an array")
        elif post_ops is None and a_scale is None and b_scale is None and d_scale is None and d_zero_point is None:
            c, d = None, c
        else:
            raise InvalidArguments("brgemm: scales and post-ops apply on the way to D; give d, which may be c itself")
        scales = a_scale, b_scale, d_scale, a_zero_point, b_zero_point, d_zero_point
        return router.call(BatchReduceGemm, d, a, b, offsets, c, scales, self._description, post_ops)


@dataclass(frozen=True, eq=False)
class Transform(ByState):
    """Copies B, k x n, into panels of `out_ld` columns: a `Brgemm` reads each with `ldb=out_ld`.

    `in_pack_type` is "no_trans", or "trans" where the input holds n rows of k. Panel j starts at element
    `j * k * out_ld`, and the last one is filled up with zeros. An `out_pack_type` of "pack32" interleaves the rows for
    that `b_layout`, and fills k up to whole groups too.

    >>> import numpy as np
    >>> from dnnjit.ukernel import Transform
    >>> Transform(2, 3, "trans", out_ld=16).execute(np.float32([[1, 2], [3, 4], [5, 6]]))[0, :, :4]
    array([[1., 3., 5., 0.],
           [2., 4., 6., 0.]], dtype=float32)
    """

    k: int
    n: int
    in_pack_type: str = "no_trans"
    _: KW_ONLY
    in_ld: int | None = None
    out_ld: int = 64
    out_pack_type: str = "no_trans"
    in_dtype: DTypeLike = "f32"
    out_dtype: DTypeLike = None
    _description: tuple[Any, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        with named_errors("transform"):
            k, n, width = (_size(name, getattr(self, name)) for name in ("k", "n", "out_ld"))
            if width not in PANEL_WIDTHS:
                raise InvalidArguments(f"out_ld is {width}; use one of {PANEL_WIDTHS}")
            transposed = one_of("in_pack_type", self.in_pack_type, ("no_trans", "trans")) == "trans"
            source = _type("in_dtype", self.in_dtype)
            result = source if self.out_dtype is None else _type("out_dtype", self.out_dtype)
            rows, columns = (n, k) if transposed else (k, n)
            stored = _matrix(rows, columns, "in_ld", self.in_ld, source)
            shared = _shared("out_pack_type", self.out_pack_type, result)
            packed = ceil_div(n, width), ceil_div(k, shared), width, shared
            object.__setattr__(self, "_description", (tuple(stored), transposed, packed, result))

    def generate(self) -> None:
        """Compiles the kernel now, and not in the first `execute`, by running it on zeros."""
        self.execute(_zeros(Matrix(*self._description[0])))

    def execute(self, b: Array, out: Array = None) -> Array:
        """Writes and returns `out`, by default fresh, of shape (panels, k, out_ld) or (panels, k / v, out_ld, v)."""
        if out is None:
            *_, shape, dtype = self._description
            check_size(prod(shape) * dtype.size)
            out = np.empty(shape if self.out_pack_type == "pack32" else shape[:3], dtype.numpy)
        return router.call(PackPanels, out, b, *self._description)
