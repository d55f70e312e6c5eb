"""`Memory` of 4-bit types: two values a byte."""

import pickle

import numpy as np
import pytest
from support.arrays import guarded, normal, wide
from support.checks import assert_close, assert_equal

import dnnjit as dj
from dnnjit.core.dtypes import E2M1, S4, U4


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 16, shape, np.uint8).view(dtype.numpy)


def memory(shape, dtype, layout=None):
    desc = dj.Desc(shape, dtype.name, layout)
    return dj.Memory(desc, guarded(np.full(desc.nbytes, 0x77, np.uint8)))


def test_the_first_value_is_the_low_half():
    held = dj.reorder(np.float32([1, 2, -1]), out=memory((3,), S4))
    assert held.buffer.tolist() == [0x21, 0x7F]


@pytest.mark.parametrize("dtype", [S4, U4, E2M1], ids=str)
@pytest.mark.parametrize("layout", ["ab", "ba", "aB8b", (71, 1)], ids=str)
def test_values_go_in_and_out(isa, dtype, layout):
    values, held = codes(dtype, 5, 67), memory((5, 67), dtype, layout)
    assert dj.reorder(values, out=held) is held
    assert_equal(held, values)
    assert_equal(dj.reorder(held, out_dtype="f32"), values)
    assert_equal(pickle.loads(pickle.dumps(held)), values)


def test_a_blocked_result_is_a_memory_with_zeros_in_its_padding():
    held = dj.reorder(np.float32([[1, 2, 3]]), "aB8b", out_dtype="u4")
    assert held.buffer.tolist() == [0x21, 3, 0, 0]
    held.buffer[1:] = 0xF3
    held.zero_padding()
    assert held.buffer.tolist() == [0x21, 3, 0, 0]


def test_a_sub_memory_leaves_its_neighbours():
    whole, want = memory((4, 9), U4), np.full((4, 9), 7)
    part = dj.Memory(whole.desc.sub_memory((2, 3), (1, 2)), whole.buffer)
    want[1:3, 2:5] = values = codes(U4, 2, 3)
    dj.reorder(values, out=part)
    assert_equal(whole, want)
    assert_equal(dj.reorder(part), values)


def test_layouts_of_one_size_are_told_apart_and_may_overlap():
    values, rows = codes(S4, 6, 6), memory((6, 6), S4)
    dj.reorder(values, out=rows)
    columns = dj.Memory(dj.Desc((6, 6), "s4", "ba"), rows.buffer)
    assert_equal(dj.reorder(rows), values)
    assert_equal(dj.reorder(columns), values.T)
    assert_equal(dj.reorder(rows, out=columns), values)


def test_weights_in_a_memory():
    a, values = normal(3, 64), codes(S4, 64, 9)
    held = dj.reorder(values, out=memory(values.shape, S4, "ba"))
    for weights in (dj.Quantized(held, 0.5), dj.pack(dj.Quantized(held, 0.5))):
        assert_close(dj.matmul(a, weights), wide(a) @ wide(values) / 2, 256)
