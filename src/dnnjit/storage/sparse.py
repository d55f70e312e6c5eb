"""Sparse matrices, for `matmul`."""

from typing import Any

import numpy as np

from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import InvalidArguments, shown
from dnnjit.core.memory import check_size
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.ops.operands import from_list
from dnnjit.ops.options import as_integer, describe
from dnnjit.storage import arrays

ENTRY_BYTES = 32  # for each stored element: its indices and value, by rows and by columns


def _array(name: str, given: object, rank: int = 1) -> np.ndarray:
    if not arrays.is_array(given) and not isinstance(given, list | tuple):
        raise InvalidArguments(f"Sparse: {name} is {describe(given)}; use an array")
    array = arrays.as_numpy(given) if arrays.is_array(given) else from_list(name, given)
    if array.ndim != rank:
        raise InvalidArguments(f"Sparse: {name} has {array.ndim} dimensions; use {rank}")
    check_size(array.size * (ENTRY_BYTES if rank == 1 else array.itemsize), f"Sparse: {name}")
    return array


def _indices(name: str, given: Any, count: int, bound: int) -> np.ndarray:
    listed = isinstance(given, list | tuple)
    array = np.array([as_integer(f"Sparse: {name}", i) for i in given], np.int64) if listed else _array(name, given)
    if array.dtype.kind not in "iu" or array.size != count or (count and not 0 <= array.min() <= array.max() < bound):
        raise InvalidArguments(f"Sparse: {name} must be {count} whole numbers, from 0 to {bound - 1}")
    return array.astype(np.int32 if bound <= 2**31 else np.int64)


def _matrix_shape(shape: object) -> tuple[int, int]:
    if not isinstance(shape, list | tuple) or len(shape) != 2:
        raise InvalidArguments(f"Sparse: shape is {shown(shape)}; use (rows, columns)")
    rows, columns = (as_integer("Sparse: a dimension", n, 0) for n in shape)
    check_size(24 * (rows + columns), f"Sparse: the index of shape {(rows, columns)}")
    return rows, columns


def _compressed(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    order = np.lexsort((columns, rows))
    return np.searchsorted(rows[order], np.arange(count + 1)), columns[order], values[order]


class Sparse:
    """An immutable snapshot of a SciPy or torch matrix in CSR or COO form, as either operand of `matmul`.

    An element that is not stored adds no term. One that is stored twice counts twice. The snapshot is held by rows
    and by columns.

    >>> import numpy as np, dnnjit as dj
    >>> dj.matmul(dj.Sparse.coo(np.float32([2]), [0], [1], (2, 2)), np.float32([10, 20]))
    array([40.,  0.], dtype=float32)
    """

    __slots__ = ("_leaves",)
    _leaves: tuple[tuple[int, int], tuple[np.ndarray, ...], tuple[np.ndarray, ...]]

    def __init__(self, matrix: Any) -> None:
        layout = str(getattr(matrix, "layout", ""))
        if arrays.is_tensor(matrix) and layout == "torch.sparse_csr":
            made = Sparse.csr(matrix.values(), matrix.col_indices(), matrix.crow_indices(), matrix.shape)
        elif arrays.is_tensor(matrix) and layout == "torch.sparse_coo" and matrix.sparse_dim() == matrix.dim() == 2:
            matrix = matrix.coalesce()
            made = Sparse.coo(matrix.values(), matrix.indices()[0], matrix.indices()[1], matrix.shape)
        elif hasattr(matrix, "tocoo"):
            matrix = matrix.tocoo()
            made = Sparse.coo(matrix.data, matrix.row, matrix.col, matrix.shape)
        else:
            raise InvalidArguments(f"Sparse: got {describe(matrix)}; use a SciPy or torch matrix, or Sparse.packed")
        self._leaves = made._leaves

    @staticmethod
    def coo(values: object, rows: object, columns: object, shape: object) -> "Sparse":
        """`values[i]` lies at `(rows[i], columns[i])`, in any order."""
        values, (height, width) = _array("values", values), _matrix_shape(shape)
        as_dtype(values.dtype, "Sparse: values")
        rows, columns = _indices("rows", rows, values.size, height), _indices("columns", columns, values.size, width)
        made = object.__new__(Sparse)
        made._leaves = (
            (height, width),
            _compressed(rows, columns, values, height),
            _compressed(columns, rows, values, width),
        )
        return made

    @staticmethod
    def csr(values: object, columns: object, row_starts: object, shape: object) -> "Sparse":
        """Row i holds `values[j]` in `columns[j]`, for j from `row_starts[i]` to `row_starts[i + 1]`."""
        values, (height, _) = _array("values", values), _matrix_shape(shape)
        starts = _indices("row_starts", row_starts, height + 1, values.size + 1)
        if starts[0] or starts[-1] != values.size or (np.diff(starts) < 0).any():
            raise InvalidArguments(f"Sparse: row_starts must rise from 0 to {values.size}")
        return Sparse.coo(values, np.repeat(np.arange(height), np.diff(starts)), columns, shape)

    @staticmethod
    def packed(dense: object) -> "Sparse":
        """The elements of a dense matrix that are not zero."""
        dense = _array("the matrix", dense, 2)
        as_dtype(dense.dtype, "Sparse: the matrix")
        rows, columns = np.nonzero(dense)
        return Sparse.coo(dense[rows, columns], rows, columns, dense.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return self._leaves[0]

    @property
    def dtype(self) -> np.dtype:
        return self._leaves[1][2].dtype

    @property
    def nnz(self) -> int:
        return self._leaves[1][2].size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a sparse matrix can only be read through a copy")
        check_size(self.shape[0] * self.shape[1] * self.dtype.itemsize, "Sparse: the dense matrix")
        (starts, columns, values), dense = self._leaves[1], np.zeros(self.shape, self.dtype)
        np.add.at(dense, (np.repeat(np.arange(self.shape[0]), np.diff(starts)), columns), values)
        return np.asarray(dense, dtype)

    def __repr__(self) -> str:
        return f"Sparse(shape={self.shape}, dtype={self.dtype}, nnz={self.nnz})"

    def __reduce__(self) -> Reduced:
        starts, columns, values = self._leaves[1]
        return as_call("Sparse.csr", values, columns, starts, self.shape)
