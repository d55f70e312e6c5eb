"""Runs a transformer block with seeded weights, checks it against float64, and times it beside NumPy."""

import math
import sys
from functools import partial

import numpy as np
from timing import race
from transformer import Affine, EncoderBlock, Weights, split_heads

import dnnjit as dj

WIDTH, HEADS, HIDDEN = 384, 12, 1536
TOKENS = (16, 128, 512)
TOLERANCE = 2e-5


def seeded_weights(random: np.random.Generator) -> Weights:
    def normal(*shape: int, scale: float) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * scale

    def linear(inputs: int, outputs: int) -> Affine:
        return Affine(normal(inputs, outputs, scale=inputs**-0.5), normal(outputs, scale=0.1))

    def norm() -> Affine:
        return Affine(1 + normal(WIDTH, scale=0.1), normal(WIDTH, scale=0.1))

    return Weights(
        heads=HEADS,
        eps=1e-5,
        activation="gelu_tanh",  # NumPy has no erf
        qkv=linear(WIDTH, 3 * WIDTH),
        projection=linear(WIDTH, WIDTH),
        attention_norm=norm(),
        up=linear(WIDTH, HIDDEN),
        down=linear(HIDDEN, WIDTH),
        output_norm=norm(),
    )


def numpy_block(w: Weights, x: np.ndarray) -> np.ndarray:
    """The same block, in the precision of x."""

    def linear(x: np.ndarray, layer: Affine) -> np.ndarray:
        return x @ layer.weight + layer.bias

    def norm(x: np.ndarray, layer: Affine) -> np.ndarray:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + w.eps) * layer.weight + layer.bias

    q, k, v = split_heads(linear(x, w.qkv), w.heads)
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    context = (powers @ v / powers.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(x.shape)
    x = norm(x + linear(context, w.projection), w.attention_norm)
    h = linear(x, w.up)
    h = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
    return norm(x + linear(h, w.down), w.output_norm)


def main(bursts: int = 3) -> None:
    random = np.random.default_rng(0)
    weights = seeded_weights(random)
    block = dj.compile(EncoderBlock(weights))
    print(f"A transformer block in f32: width {WIDTH}, {HEADS} heads, {HIDDEN} hidden units.\n")
    for tokens in TOKENS:
        x = random.standard_normal((1, tokens, WIDTH), np.float32)
        error = abs(block(x) - numpy_block(weights, x.astype(np.float64))).max()
        if not error < TOLERANCE:
            sys.exit(f"At {tokens} tokens the result is {error:.1e} away from float64's.")
        times = race({"dnnjit": partial(block, x), "NumPy": partial(numpy_block, weights, x)}, bursts)
        print(f"{tokens:4} tokens   {times}   matches float64 within {error:.0e}")


if __name__ == "__main__":
    main()
