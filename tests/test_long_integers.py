"""Sums and products of 64-bit integers are exact, and wrap around as NumPy's do."""

import numpy as np
import pytest

import dnnjit as dj
from dnnjit.ops.indexing import refuse_if


def odd(*shape, dtype=np.int64):
    """Over the type's whole range. A product of odd numbers never becomes 0."""
    info = np.iinfo(dtype)
    return np.random.default_rng(sum(shape)).integers(info.min, info.max, shape, dtype, endpoint=True) | 1


@pytest.mark.parametrize(("algorithm", "oracle"), [("sum", np.sum), ("mul", np.prod), ("max", np.max), ("min", np.min)])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 37), 1), ((37, 19), 0), ((5, 19), 0), ((70001,), 0), ((3000, 3), 0), ((4, 1), 1)]
)
def test_reductions(algorithm, oracle, shape, axis):
    x = odd(*shape)
    np.testing.assert_array_equal(dj.reduce(x, algorithm, axis), oracle(x, axis))


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8])
def test_a_product_of_narrow_integers_in_s64(isa, dtype):
    x = odd(3, 41, dtype=dtype)
    np.testing.assert_array_equal(dj.reduce(x, "mul", 1, out_dtype="s64"), x.prod(1, np.int64))


@pytest.mark.parametrize(
    ("a", "b"),
    [((5, 37), (37, 19)), ((2, 1, 3, 4), (5, 4, 9)), ((7,), (7, 3)), ((3, 7), (7,)), ((7,), (7,)), ((2, 0), (0, 3))],
)
def test_matmul(a, b):
    a, b = odd(*a), odd(*b)
    np.testing.assert_array_equal(dj.matmul(a, b), a @ b)
    np.testing.assert_array_equal(dj.matmul(a, dj.pack(b), np.int64([2**60 + 1]).reshape(())), a @ b + (2**60 + 1))


@pytest.mark.parametrize("types", [(np.int32, np.int32), (np.int32, np.int8), (np.uint8, np.int8), (np.int8, np.int64)])
def test_matmul_of_narrow_integers_in_s64(isa, types):
    a, b = odd(5, 37, dtype=types[0]), odd(19, 37, dtype=types[1]).T
    np.testing.assert_array_equal(dj.matmul(a, b, out_dtype="s64"), a.astype(np.int64) @ b.astype(np.int64))


def test_matmul_in_s32_is_exact_where_it_cancels_and_saturates_elsewhere():
    top = 2**31 - 1
    a, b = np.int32([[top] * 4]), np.int32([[top, 1 - top, 0, 0], [top] * 4, [-top] * 4, [top, -top, 1, -1]]).T
    assert dj.matmul(a, b).tolist() == [[top, top, -top - 1, 0]]
    assert dj.matmul(a, b, post_ops=[("mul", 0.5)], out_dtype="f64")[0, 0] == top / 2


@pytest.mark.parametrize("along", [False, True])
@pytest.mark.parametrize("dtype", [np.int64, np.int8])
def test_scatter_adds(along, dtype):
    table, values, indices = odd(3, 19), odd(5, 19, dtype=dtype), np.int64([0, 2, 0, -1, 0])
    expected = table.copy()
    np.add.at(expected, indices, values)
    dj.scatter(values, np.tile(indices[:, None], 19) if along else indices, along=along, accumulate=True, out=table)
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_check_refuses_each_bad_call_before_anything_is_written(fuse):
    def divide(total, a, b):
        total += 1
        refuse_if(b == 0, "b has a zero")
        return a // b

    graph, total, a = dj.compile(divide, fuse=fuse), np.float32([0]), np.int64([7, 9])
    for _ in range(2):
        assert graph(total, a, np.int64([2, 3])).tolist() == [3, 3]
        with pytest.raises(dj.InvalidArguments, match="b has a zero"):
            graph(total, a, np.int64([2, 0]))
    assert graph(total, a[:0], a[:0]).size == 0
    assert total == 3
