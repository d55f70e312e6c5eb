"""A BERT-style encoder block on dnnjit: `compile` makes it four products, attention and two norms."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import dnnjit as dj


class Affine(NamedTuple):
    """x @ weight + bias in a linear layer, and x * weight + bias in a norm."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Weights:
    heads: int
    eps: float
    activation: str
    qkv: Affine  # the three projections side by side, so that they are one product
    projection: Affine
    attention_norm: Affine
    up: Affine
    down: Affine
    output_norm: Affine


def split_heads(qkv: np.ndarray, heads: int) -> np.ndarray:
    """A view of (batch, tokens, 3 * width) as (3, batch, heads, tokens, width of a head)."""
    return qkv.reshape(*qkv.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4)


class EncoderBlock:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.qkv, self.projection, self.up, self.down = (
            Affine(dj.pack(layer.weight), layer.bias)
            for layer in (weights.qkv, weights.projection, weights.up, weights.down)
        )

    def __call__(self, x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """x is (batch, tokens, width). `mask` is False for the keys that are hidden."""
        w = self.weights
        q, k, v = split_heads(dj.matmul(x, *self.qkv), w.heads)
        # A result is laid out like its first operand, so each token's heads end up side by side, as they are in q.
        context = dj.attention(q, k, v, mask).swapaxes(1, 2).reshape(x.shape)
        x = dj.layer_norm(dj.matmul(context, *self.projection) + x, *w.attention_norm, eps=w.eps)
        hidden = dj.eltwise(dj.matmul(x, *self.up), w.activation)
        return dj.layer_norm(dj.matmul(hidden, *self.down) + x, *w.output_norm, eps=w.eps)
