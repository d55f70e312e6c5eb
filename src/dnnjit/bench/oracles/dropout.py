"""oneDNN's dropout stream."""

import math

import numpy as np

WORD = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter: list[np.ndarray], key: tuple[int, int]) -> list[np.ndarray]:
    """Philox4x32-10 on uint64 arrays, of which the low 32 bits count."""
    c0, c1, c2, c3 = (word & WORD for word in counter)
    for step in range(10):
        k0, k1 = ((word + step * increment) & WORD for word, increment in zip(key, KEY_STEPS))
        a, b = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & WORD, (a >> 32) ^ c3 ^ k1, a & WORD
    return [c0, c1, c2, c3]


def kept(shape: tuple[int, ...], probability: float, seed: int, offset: int, first: int = 0) -> np.ndarray:
    """Which elements dropout keeps, bit for bit as oneDNN 3.13 decides.

    Let i be an element's row-major index from `first`, x = i & ~3, and lo and hi the 32-bit halves of a 64-bit number.
    The element is kept where r > (2^32 - 1) * probability, with r one word of Philox4x32-10:

    - offset != 0: word i & 3, for counter (lo(offset), hi(offset), lo(x), hi(x)) and key (lo(seed), hi(seed));
    - offset == 0: word 2, for counter (x, x + 1, x, x + 3) and key (lo(seed), lo(seed)). Four neighbours share it.
    """
    count = math.prod(shape)
    x = np.arange(first & ~3, first + count, 4, dtype=np.uint64)
    if offset:
        halves = [np.full_like(x, half) for half in (offset & WORD, offset >> 32 & WORD)]
        words = philox([*halves, x, x >> 32], (seed, seed >> 32))
    else:
        words = [philox([x, x + 1, x, x + 3], (seed, seed))[2]] * 4
    return np.stack(words, -1).ravel()[first & 3 :][:count].reshape(shape) > WORD * probability
