"""Attention's gradients against PyTorch's autograd in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.arrays import normal, transposed, wide
from support.attention import attend, tensor
from support.checks import assert_close, assert_equal, same_on_any_threads

import dnnjit as dj
from dnnjit.formulas import X


def heads(queries, keys, width=16, value_width=16, dtype=np.float32):
    shapes = (4, queries, width), (2, keys, width), (2, keys, value_width)
    return [normal(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def check(*arrays, oracle=None, **options):
    """Each gradient is a sum of terms that cancel, so its error is measured against the largest."""
    y, back = dj.vjp(dj.attention, *arrays, **options)
    dy = normal(*y.shape, dtype=y.dtype, seed=9)
    tensors = [array if array.dtype == bool else tensor(array) for array in arrays]
    want, _, terms = attend(*tensors, **options | (oracle or {}))
    assert_close(y, want.detach(), terms)
    wanted = torch.autograd.grad(want, [x for x in tensors if torch.is_tensor(x)], torch.tensor(wide(dy)))
    for array, got, gradient in zip(arrays, back(dy), wanted):
        assert got.dtype == array.dtype
        assert_close(got, gradient, 2 * max(np.abs(gradient.numpy()).max(initial=0), 1))


def test_odd_sizes(isa, real):
    for queries, keys in [(2, 2), (7, 145), (65, 33), (130, 300)]:
        check(*heads(queries, keys, 13, 21, real), causal="bottom_right")


@pytest.mark.parametrize("causal", [False, True])
def test_causal_or_not(causal):
    for queries, keys in [(1, 1), (1, 40), (64, 144), (200, 50), (50, 400)]:
        check(*heads(queries, keys), causal=causal)


@pytest.mark.parametrize("shape", [(2, 4, 70, 150), (2, 1, 1, 150), (70, 150)])
def test_masks_and_their_gradients(shape):
    mask = normal(*shape, seed=5)
    mask[..., 3] = -np.inf
    mask[(0,) * (len(shape) - 1)] = -np.inf
    check(*heads(70, 150), mask, causal=True)
    check(*heads(70, 150), mask > 0)


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("queries", [2, 40])
def test_a_row_that_a_mask_lowers_as_a_whole(low, queries):
    (q, k, v), mask = heads(queries, 50), np.zeros((2, 1, queries, 50), np.float32)
    mask[0, 0, 1] = low
    q[0, :, 1] = 0  # f32 loses such a row's scores, where the oracle would keep them
    y, back = dj.vjp(dj.attention, q, k, v, mask, causal="bottom_right")
    tensors = [*map(tensor, (q, k, v))]
    wanted = torch.autograd.grad(attend(*tensors, causal="bottom_right")[0], tensors, torch.tensor(wide(y)))
    for got, want in zip(back(y), wanted):
        assert_close(got, want, 2 * max(float(abs(want).max()), 1))


def test_cap_formula_scale_and_length():
    options = {"scale": np.array(0.3, np.float32), "softcap": 2, "key_length": np.int32([150, 3])}
    check(*heads(40, 300), score=X * X, oracle={"score": torch.square}, **options)


def test_dropout():
    check(*heads(70, 150), dropout=dj.Dropout(0.25, 7, 1))


def test_broadcast_operands_and_other_layouts():
    check(
        normal(2, 3, 20, 8, layout=transposed(4)),
        normal(1, 1, 30, 8, layout=transposed(4)),
        normal(30, 5, seed=1)[None],
    )
    check(normal(20, 8), normal(30, 8, seed=1), normal(30, 5, seed=2))


def test_short_floats_round_once():
    arrays = heads(20, 30, dtype=ml_dtypes.bfloat16)
    y, log_sum = dj.attention(*arrays, return_stats=True, out_dtype=np.float32)
    dy, tensors = normal(*y.shape), [*map(tensor, arrays)]
    wanted = torch.autograd.grad(attend(*tensors)[0], tensors, torch.tensor(wide(dy)))
    for got, want in zip(dj.backward.attention(dy, *arrays, y, log_sum), wanted, strict=True):
        assert got.dtype == ml_dtypes.bfloat16
        assert_close(got, want, 2 * float(abs(want).max()))


@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (5, 5, 0), (5, 5, 8, 0)])
def test_empty_dimensions(sizes):
    arrays = heads(*sizes)
    y, back = dj.vjp(dj.attention, *arrays)
    dq, dk, dv = back(np.ones_like(y))
    assert_equal(dq, 0 * arrays[0])
    assert_equal(dk, 0 * arrays[1])
    assert_close(dv, np.full(dv.shape, 2.0 * (0 not in sizes[:2])))


def test_the_same_bits_on_any_threads():
    arrays = heads(300, 600)
    y, log_sum = dj.attention(*arrays, causal=True, return_stats=True)

    def gradients():
        return np.concatenate([g.ravel() for g in dj.backward.attention(y, *arrays, y, log_sum, causal=True)])

    assert np.isfinite(same_on_any_threads(gradients)).all()


def test_memory_is_linear():
    x, log_sum = dj.Desc((1, 1, 32768, 64), "f32"), dj.Desc((1, 1, 32768), "f32")
    with dj.config(threads=2):
        assert dj.plan(dj.backward.attention, x, x, x, x, x, log_sum).scratchpad_size < 100e6


def test_bad_input():
    q, k, v = heads(5, 9)
    y, log_sum = dj.attention(q, k, v, return_stats=True)
    for arguments, message in [((k, q, k, v, y, log_sum), "dy has shape"), ((y, q, k, v, y, y), "log_sum has shape")]:
        with pytest.raises(dj.InvalidArguments, match=message):
            dj.backward.attention(*arguments)
    with pytest.raises(dj.InvalidArguments, match="wrt"):
        dj.backward.attention(y, q, k, v, y, log_sum, wrt=("mask",))
