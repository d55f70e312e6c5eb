"""PyTorch's float64 autograd, as the oracle of `vjp`."""

import ml_dtypes
import numpy as np
import pytest

import dnnjit as dj
from support.arrays import DENSE, normal, wide

torch = pytest.importorskip("torch")

ROUNDINGS = 64  # in epsilons of the largest gradient: a backward pass sums, and its terms cancel


def tensor(array):
    return torch.tensor(wide(array).copy(), requires_grad=True)


def assert_near(got, want, like, scale=1):
    """Within the arithmetic's error of the largest value (or of `scale`), and one rounding to the type of `like`."""
    want = want.detach().numpy()
    assert (tuple(got.shape), got.dtype) == (want.shape, like.dtype)
    arithmetic = np.finfo(np.float64 if like.dtype == np.float64 else np.float32).eps
    largest = np.abs(want).max(initial=scale, where=np.isfinite(want))
    np.testing.assert_allclose(
        wide(got), want, float(ml_dtypes.finfo(like.dtype).eps), ROUNDINGS * arithmetic * largest
    )


def expected(reference, dy, arrays):
    leaves = [tensor(array) for array in arrays]
    result = reference(*leaves)
    total = (result * torch.tensor(wide(dy).copy())).sum() + sum(leaf.flatten()[:0].sum() for leaf in leaves)
    return result, torch.autograd.grad(total, leaves)


def check(op, reference, *operands, layout=DENSE, scale=1, **options):
    """`reference` takes a tensor for each positional array."""
    arrays = [np.asarray(x) for x in operands if isinstance(x, np.ndarray | dj.Packed)]
    y, back = dj.vjp(op, *operands, **options)
    dy = normal(*y.shape, dtype=y.dtype, layout=layout, seed=99)
    result, gradients = expected(reference, dy, arrays)
    assert_near(y, result, y, scale)
    for got, want, array in zip(back(dy), gradients, arrays, strict=True):
        assert_near(got, want, array, scale)
