"""Scaled dot-product attention."""

import math

import numpy as np

from dnnjit.bench.call import Call
from dnnjit.bench.dtypes import EPS
from dnnjit.bench.oracles import dropout
from dnnjit.bench.oracles.bounds import Bounds

ROUNDINGS = 8  # in epsilons: the exponentials, the two sums and the division


def expect(call: Call) -> dict[str, Bounds]:
    """An error in a score is a relative error in its weight, so the bound grows with the terms of the scores."""
    q, k, v, *mask = (operand.real() for operand in call.given)
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    q = q * float(call.options.get("scale", 1 / math.sqrt(q.shape[-1] or 1)))
    scores, terms = q @ k.swapaxes(-1, -2) + sum(mask), abs(q) @ abs(k).swapaxes(-1, -2)
    if causal := call.options.get("causal"):
        queries, keys = scores.shape[-2:]
        scores[..., ~np.tri(queries, keys, keys - queries if causal == "bottom_right" else 0, bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.finfo(np.float64).max))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)  # the greatest weight is 1, unless all are 0
    outputs = {}
    if drop := call.dropout:
        kept = dropout.kept(weights.shape, drop.probability, drop.seed, drop.offset)
        weights, outputs["mask"] = np.where(kept, weights / (1 - drop.probability), 0), Bounds.exact(kept * 1.0)
    error = EPS * ((weights * (ROUNDINGS + terms)) @ abs(v))
    return outputs | {"dst": Bounds.exact(weights @ v).widened(absolute=error)}
