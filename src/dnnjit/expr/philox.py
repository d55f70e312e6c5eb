"""The Philox4x32-10 generator (Salmon and others, 2011), on 32-bit words held in 64-bit lanes."""

from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import equal, select, to_integer, to_real

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _halves(value: Expr) -> tuple[Expr, Expr]:
    return value & _WORD, value >> 32 & _WORD


def philox(counter: tuple[Expr, ...], key: tuple[Expr, ...]) -> tuple[Expr, ...]:
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (_halves(c * m) for c, m in zip(counter[::2], _MULTIPLIERS))
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = tuple(word + step & _WORD for word, step in zip(key, _KEY_STEPS))
    return counter


def uniform(index: Expr, seed: Expr) -> Expr:
    """A float from 0 up to 1, in steps of 2^-24, for each pair of 64-bit integers."""
    word = philox((*_halves(index), *_halves(seed)), _halves(seed))[0]
    return to_real(to_integer(word >> 8, 32)) * 2.0**-24


def block(first: Expr, seed: Expr, offset: Expr | None) -> tuple[Expr, ...]:
    """32 random bits for each of the elements `first` to `first + 3` of oneDNN's stream. `first` is a multiple of 4.

    Without an offset, oneDNN 3.13 lays out the counter differently, and gives all four elements the same word.
    """
    if offset is not None:
        return philox((*_halves(offset), *_halves(first)), _halves(seed))
    low = first & _WORD
    return (philox((low, low + 1, low, low + 3), (seed & _WORD,) * 2)[2],) * 4


def draw(index: Expr, seed: Expr, offset: Expr | None) -> Expr:
    """The word of one element, for a kernel that cannot share a block among neighbours."""
    words = block(index & ~3, seed, offset)
    even, odd = (select(equal(index & 2, 0), words[i], words[i + 2]) for i in range(2))
    return select(equal(index & 1, 0), even, odd)
