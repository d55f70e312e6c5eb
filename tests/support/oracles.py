"""Operations in float64 NumPy. Each gives `(want, magnitude)`, as `assert_close` takes them."""

import numpy as np

from dnnjit.bench.oracles import pointwise
from support.arrays import wide

BINARY = {name: function for name, function in pointwise.BINARY.items() if name != "prelu"}


@np.errstate(all="ignore")
def matmul(a, b, bias=None):
    a, b, bias = wide(a), wide(b), 0 if bias is None else wide(bias)
    return a @ b + bias, abs(a) @ abs(b) + abs(bias)


@np.errstate(all="ignore")
def log_softmax(x, axis=-1):
    shifted = wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)), 1


def softmax(x, axis=-1):
    want = np.exp(log_softmax(x, axis)[0])
    return want, want * -np.log(np.fmax(want, 1e-300)) / 4 + want  # exp magnifies the rounding of x - max(x)


@np.errstate(all="ignore")
def statistics(x, centre=True):
    """The mean and the variance along the last axis, which is kept."""
    x = wide(x)
    mean = x.sum(-1, keepdims=True) / x.shape[-1] if centre else 0
    return mean, ((x - mean) ** 2).sum(-1, keepdims=True) / x.shape[-1]


@np.errstate(all="ignore")
def layer_norm(x, scale=None, shift=None, eps=1e-5, centre=True):
    mean, variance = statistics(x, centre)
    scale, shift = 1 if scale is None else wide(scale), 0 if shift is None else wide(shift)
    gain = scale / np.sqrt(variance + eps)
    terms = abs(wide(x) - mean) + (np.sqrt(variance) if centre else 0)
    if np.asarray(x).dtype == np.float64:  # this oracle's own mean is no more exact than that
        terms = terms + abs(mean)
    return (wide(x) - mean) * gain + shift, terms * abs(gain) + abs(shift)


def rms_norm(x, scale=None, shift=None, eps=1e-5):
    return layer_norm(x, scale, shift, eps, centre=False)
