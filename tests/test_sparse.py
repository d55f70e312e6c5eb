"""Sparse operands of matmul."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.arrays import SIZES, guarded, is_untouched, layouts, normal, operands, poisoned, wide, written
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj

ENCODINGS = ("csr", "coo", "packed")
TWO = np.float32([1, 2])
either_side = pytest.mark.parametrize("left", [True, False], ids=["left", "right"])


def thin(*shape, density=0.3, dtype=np.float32):
    """With an empty first row and an empty first column."""
    kept = np.random.default_rng(shape).random(shape) < density
    kept[:1] = kept[:, :1] = False
    return np.where(kept, normal(*shape), 0).astype(dtype)


def encoded(dense, encoding="csr"):
    rows, columns = np.nonzero(dense)
    values = guarded(dense[rows, columns])
    if encoding == "csr":
        row_starts = np.searchsorted(rows, range(len(dense) + 1))
        return dj.Sparse.csr(values, guarded(columns), guarded(row_starts), dense.shape)
    if encoding == "coo":  # in no useful order
        return dj.Sparse.coo(values[::-1], guarded(rows)[::-1], guarded(columns)[::-1], dense.shape)
    return dj.Sparse.packed(guarded(dense))


def problem(left, rows=19, depth=37, width=45, dtype=np.float32):
    """Both factors in dense form, and as they are passed."""
    if left:
        a, b = thin(rows, depth, dtype=dtype), normal(depth, width, dtype=dtype)
        return (a, b), (encoded(a), b)
    a, b = normal(rows, depth, dtype=dtype), thin(depth, width, dtype=dtype)
    return (a, b), (a, encoded(b))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_tells_what_it_holds(encoding):
    dense = thin(7, 9)
    matrix = encoded(dense, encoding)
    assert (matrix.shape, matrix.dtype, matrix.nnz) == ((7, 9), np.float32, np.count_nonzero(dense))
    assert_equal(np.asarray(matrix), dense)


@either_side
def test_a_product_with_a_bias(isa, left):
    (dense, factors), bias = problem(left), normal(45)
    assert_close(written(lambda out: dj.matmul(*factors, bias, out=out), (19, 45)), *oracles.matmul(*dense, bias))


@either_side
@settings(max_examples=8)
@given(st.data())
def test_any_sizes_and_layouts(left, data):
    rows, depth, width = (data.draw(st.sampled_from(SIZES[::-1])) for _ in range(3))
    dense = thin(*((rows, depth) if left else (depth, width)), density=data.draw(st.sampled_from([0.3, 1, 0.03])))
    matrix = encoded(dense, data.draw(st.sampled_from(ENCODINGS)))
    other, order = data.draw(operands((depth, width) if left else (rows, depth))), 1 if left else -1
    other_given, layout = dj.pack(other) if data.draw(st.booleans()) else other, data.draw(layouts(2, output=True))
    got = written(lambda out: dj.matmul(*(matrix, other_given)[::order], out=out), (rows, width), layout=layout)
    assert_close(got, *oracles.matmul(*(dense, other)[::order]))


@either_side
@pytest.mark.parametrize("sizes", [(0, 5, 3), (4, 0, 3), (4, 5, 0), (4, 1, 3)])
def test_a_matrix_with_no_elements_gives_the_bias(left, sizes):
    (dense, factors), bias = problem(left, *sizes), normal(sizes[2])
    assert_close(dj.matmul(*factors, bias), *oracles.matmul(*dense, bias))


@either_side
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_other_floats(left, dtype):
    dense, factors = problem(left, dtype=dtype)
    got = dj.matmul(*factors)
    assert got.dtype == dtype
    assert_close(got, *oracles.matmul(*dense))


def test_integers_are_exact(isa):
    a, b = np.full((3, 1001), 255, np.uint8), np.full((1001, 5), -127, np.int8)
    b[::7], b[:, 0] = 0, -128
    assert_equal(dj.matmul(a, dj.Sparse.packed(b), out_dtype=np.int32), wide(a) @ wide(b))


@either_side
def test_post_ops(left):
    (dense, factors), rows, old = problem(left), normal(19, 1), normal(19, 45, seed=1)
    want, magnitude = oracles.matmul(*dense)
    got = dj.matmul(*factors, post_ops=["relu", ("add", rows), ("sum", 0.5)], out=guarded(old))
    assert_close(got, np.maximum(want, 0) + rows + 0.5 * wide(old), magnitude + abs(rows) + abs(old))


@either_side
def test_a_nan_spreads_only_through_stored_elements(left):
    (a, b), factors = problem(left)
    (b if left else a.T)[[0, 5], 3] = np.nan
    stored = (a != 0)[:, :, None] if left else b != 0
    terms = np.where(stored, wide(a)[:, :, None] * b, 0)
    assert 0 < np.isnan(terms.sum(1)).sum() < 19
    assert_close(dj.matmul(*factors), terms.sum(1), abs(terms).sum(1))


@either_side
def test_the_same_bits_on_any_threads(left):
    dense, factors = problem(left, 210, 300, 190)
    assert_close(same_on_any_threads(lambda: dj.matmul(*factors)), *oracles.matmul(*dense))


@either_side
def test_out_may_be_the_dense_operand(left):
    dense, factors = problem(left, 33, 33, 33)
    want = oracles.matmul(*dense)
    assert_close(dj.matmul(*factors, out=factors[left]), *want)


def test_matrices_of_one_shape_and_count_are_not_confused():
    b = normal(9, 5)
    for dense in (thin(7, 9), thin(7, 9)[::-1, ::-1], 2 * thin(7, 9)):
        assert_close(dj.matmul(encoded(dense), b), *oracles.matmul(dense, b))


def test_it_is_a_snapshot():
    values, columns, row_starts = TWO.copy(), np.int32([1, 0]), np.int32([0, 1, 2])
    matrix = dj.Sparse.csr(values, columns, row_starts, (2, 2))
    values[:], columns[:], row_starts[:] = 9, 10**9, -1
    assert_equal(dj.matmul(matrix, np.eye(2, dtype=np.float32)), [[0, 1], [2, 0]])


def test_repeated_positions_add_up():
    matrix = dj.Sparse.coo(TWO, [1, 1], [0, 0], (2, 2))
    assert_equal(np.asarray(matrix), [[0, 0], [3, 0]])
    assert_equal(dj.matmul(matrix, np.eye(2, dtype=np.float32)), [[0, 0], [3, 0]])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["csr_array", "csr_matrix", "coo_array", "to_sparse_csr", "to_sparse_coo"])
def test_scipys_and_torchs_matrices(form):
    dense, b = thin(19, 37), normal(37, 45)
    if form.startswith("to_"):
        matrix = getattr(pytest.importorskip("torch").from_numpy(dense), form)()
    else:
        matrix = getattr(pytest.importorskip("scipy.sparse"), form)(dense)
    assert_close(dj.matmul(dj.Sparse(matrix), b), *oracles.matmul(dense, b))


@pytest.mark.parametrize(
    ("encoding", "arguments"),
    [
        ("csr", (TWO, [0, 3], [0, 1, 2], (2, 3))),
        ("csr", (TWO, [0, -1], [0, 1, 2], (2, 3))),
        ("csr", (TWO, [0, 2**32], [0, 1, 2], (2, 3))),
        ("csr", (TWO, [0, 1], [0, 3, 2], (2, 3))),
        ("csr", (TWO, [0, 1], [1, 1, 2], (2, 3))),
        ("csr", (TWO, [0, 1], [0, 1, 3], (2, 3))),
        ("csr", (TWO, [0, 1], [0, 2], (2, 3))),
        ("csr", (TWO, [0], [0, 1, 2], (2, 3))),
        ("csr", (TWO, [0.5, 1], [0, 1, 2], (2, 3))),
        ("coo", (TWO, [0, 2], [0, 1], (2, 3))),
        ("coo", (TWO, [0, -1], [0, 1], (2, 3))),
        ("coo", (TWO, [0], [0, 1], (2, 3))),
        ("coo", (TWO, [0, 1], [0, 1], (2, 3, 1))),
        ("coo", (TWO, [0, 1], [0, 1], (2, -3))),
        ("coo", (TWO, [0, 1], [0, 1], None)),
        ("packed", (TWO,)),
        ("packed", ("text",)),
    ],
)
def test_a_bad_matrix_is_refused(encoding, arguments):
    with pytest.raises(dj.InvalidArguments, match="Sparse"):
        getattr(dj.Sparse, encoding)(*arguments)


@either_side
def test_shapes_that_do_not_fit_are_refused_with_nothing_written(left):
    (_, (a, _)), (_, (_, b)), out = problem(left), problem(left, depth=36), poisoned((19, 45))
    with pytest.raises(dj.InvalidArguments, match="matmul"):
        dj.matmul(a, b, out=out)
    assert is_untouched(out)
