"""Attention in PyTorch's float64, spelled out, so that autograd gives its gradients too."""

import numpy as np
import torch

from dnnjit.bench.oracles.dropout import kept
from support.arrays import wide


def tensor(array):
    return torch.tensor(wide(array), requires_grad=True)


def attend(q, k, v, mask=None, *, causal=False, scale=None, softcap=None, score=None, key_length=None, dropout=None):
    """For tensors, with a boolean mask as an array. Gives the result, the log-sum-exp and the size of the terms."""
    if q.ndim > 2 and k.ndim > 2 and q.shape[-3] > 1:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    q = q * (max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale))
    scores, (queries, keys) = q @ k.mT, (q.shape[-2], k.shape[-2])
    scores = scores if score is None else score(scores)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    length = np.reshape(keys if key_length is None else key_length, (-1, 1, 1, 1) if np.ndim(key_length) else ())
    seen = np.arange(keys) < length
    if causal:
        shift = length - queries if causal == "bottom_right" else 0
        seen = seen & (np.arange(keys) <= np.arange(queries)[:, None] + shift)
    if isinstance(mask, np.ndarray):
        seen = seen & mask
    elif mask is not None:
        scores = scores + mask
    scores = torch.where(torch.tensor(seen), scores, -np.inf)
    empty = (scores == -np.inf).all(-1, keepdim=True)
    weights = torch.where(empty, 0, torch.where(empty, 0, scores).softmax(-1))
    if dropout:
        probability = float(np.float32(dropout.probability))
        keep = kept(tuple(weights.shape), probability, dropout.seed, dropout.offset)
        weights = weights * torch.tensor(keep) / (1 - probability)
    # An error in a score is a relative error in its weight.
    terms = (weights * (1 + (abs(q) @ abs(k).mT).nan_to_num(0, 0) / 4)) @ abs(v)
    return weights @ v, scores.logsumexp(-1), terms.detach().numpy()


def expected(q, k, v, mask=None, **options):
    """For arrays: the result, and the magnitude for `assert_close`."""
    mask = mask if mask is None or mask.dtype == bool else tensor(mask)
    result, _, terms = attend(*map(tensor, (q, k, v)), mask, **options)
    return result.detach().numpy(), terms
