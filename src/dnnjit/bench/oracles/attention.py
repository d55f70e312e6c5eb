"""Scaled dot-product attention. An error in a score is a relative error in its weight."""

import math
from typing import NamedTuple

import numpy as np

from dnnjit.bench.call import Call
from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles import dropout
from dnnjit.bench.oracles.bounds import Bounds

ROUNDINGS = 8  # in epsilons: the exponentials, the two sums and the division


class SoftmaxTerms(NamedTuple):
    q: np.ndarray
    k: np.ndarray  # this and v are repeated for each query head
    v: np.ndarray
    scale: float
    weights: np.ndarray
    errors: np.ndarray  # of the weights
    log_sum: np.ndarray


def softmax(call: Call) -> SoftmaxTerms:
    q, k, v, *mask = (operand.as_f64() for operand in call.given)
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = float(call.options.get("scale", 1 / math.sqrt(q.shape[-1] or 1)))
    scores, terms = scale * q @ k.swapaxes(-1, -2) + sum(mask), scale * abs(q) @ abs(k).swapaxes(-1, -2)
    if causal := call.options.get("causal"):
        queries, keys = scores.shape[-2:]
        scores[..., ~np.tri(queries, keys, keys - queries if causal == "bottom_right" else 0, bool)] = -np.inf
    most = scores.max(-1, keepdims=True, initial=-np.finfo(np.float64).max)
    weights = np.exp(scores - most)
    total = weights.sum(-1, keepdims=True)
    weights /= np.maximum(total, 1)  # the greatest weight is 1, unless all are 0
    return SoftmaxTerms(q, k, v, scale, weights, EPS * weights * (ROUNDINGS + terms), (most + np.log(total))[..., 0])


def expect(call: Call) -> dict[str, Bounds]:
    found, gains, outputs = softmax(call), np.ones(()), {}
    if drop := call.dropout:
        kept = dropout.kept(found.weights.shape, drop.probability, drop.seed, drop.offset)
        gains, outputs["mask"] = np.where(kept, 1 / np.float64(1 - drop.probability), 0), Bounds.exact(kept * 1.0)
    result = Bounds.exact(found.weights * gains @ found.v)
    return outputs | {"dst": result.widened(absolute=found.errors * gains @ abs(found.v))}


def gradients(forward: Call, call: Call) -> dict[str, Bounds]:
    """From the rounded y that the call is given."""
    found, (dy, _, k, v, y, *_) = softmax(forward), (operand.as_f64() for operand in call.given)

    def through_softmax(weights: np.ndarray, dy: np.ndarray, v: np.ndarray, y: np.ndarray) -> np.ndarray:
        return found.scale * weights * (dy @ v.swapaxes(-1, -2) - (dy * y).sum(-1, keepdims=True))

    def by_key(a: np.ndarray, b: np.ndarray, model: np.ndarray) -> np.ndarray:
        """a.T @ b, summed over each group of heads and each broadcast batch."""
        heads = model.shape[-3], a.shape[-3] // model.shape[-3]
        each = (a.swapaxes(-1, -2) @ b).reshape(*a.shape[:-3], *heads, *model.shape[-2:]).sum(-3)
        return each.sum(tuple(axis for axis, n in enumerate(model.shape[:-3]) if n == 1), keepdims=True)

    ds = through_softmax(found.weights, dy, found.v, y)
    ds_errors = through_softmax(found.errors, abs(dy), abs(found.v), -abs(y))
    return {
        "q": Bounds.exact(ds @ found.k).widened(absolute=ds_errors @ abs(found.k)),
        "k": Bounds.exact(by_key(ds, found.q, k)).widened(absolute=by_key(ds_errors, abs(found.q), k)),
        "v": Bounds.exact(by_key(found.weights, dy, v)).widened(absolute=by_key(found.errors, abs(dy), v)),
    }
