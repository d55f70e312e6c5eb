"""Winograd's minimal filters along one axis, derived from their interpolation points.

m outputs of an r-tap filter are `outputs @ ((filters @ w) * (inputs @ x))`, with m + r - 1 products and not m r. This
is the transpose of multiplying two polynomials by evaluating them at that many points, one of them infinity.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from itertools import pairwise
from math import hypot, prod

from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.view import even_length
from dnnjit.jit.values import Type, Value

Matrix = tuple[tuple[Fraction, ...], ...]

# For each number of products, the magnitudes of the pairs of opposite points beside 0. They are dyadic, so that the
# input and output transforms have exact coefficients, and spread evenly around 1 in ratio, which keeps the error low.
# An odd number of products has one more point that stands alone.
_PAIRS = {1: (), 2: (), 3: (), 4: ("1",), 5: ("3/4",), 6: ("5/8", "3/2"), 7: ("1/2", "9/8"), 8: ("1/2", "1", "2")}
_ALONE = {3: "1", 5: "2", 7: "9/4"}
MOST_PRODUCTS = max(_PAIRS)
ERROR_BOUND = 1e-5  # half of what is promised, relative to the largest output: the model is a mean, and data vary
# Where one channel is far louder than the rest, a convolution's largest error is up to 3.5 times the model's.
CHANNEL_ERROR_BOUND = 5.5e-6
CHAINS = (64, 32, 16)  # Channels are summed in pieces of at most so many: an addition rounds at the sum's size so far.


@dataclass(frozen=True, eq=False)
class Transform:
    inputs: Matrix  # B transposed
    filters: Matrix  # G
    outputs: Matrix  # A transposed

    @property
    def size(self) -> int:
        return len(self.outputs)

    @property
    def products(self) -> int:
        return len(self.inputs)

    @property
    def span(self) -> int:
        return len(self.inputs[0])

    @property
    def is_exact(self) -> bool:
        """Whether it only adds and subtracts, but for halving the filters."""
        units = all(abs(c) in (0, 1) for matrix in (self.inputs, self.outputs) for row in matrix for c in row)
        return units and all(abs(2 * c) in (0, 1, 2) for row in self.filters for c in row)

    @property
    def whole_filters(self) -> Matrix:
        """An exact transform's G, doubled to whole numbers, so that the results are twice too large."""
        return tuple(tuple(2 * c for c in row) for row in self.filters)

    @cached_property
    def growth(self) -> float:
        """How many times larger the rounding error of the worst output is than a direct sum's, for random data."""
        sizes = [hypot(*g) * hypot(*b) for g, b in zip(self.filters, self.inputs)]
        return max(hypot(*(a * s for a, s in zip(row, sizes))) for row in self.outputs) / len(self.filters[0]) ** 0.5

    @cached_property
    def work(self) -> tuple[float, float]:
        """About how many instructions the input and the output transform of one line take."""
        inputs, outputs = (sum(c != 0 for row in matrix for c in row) for matrix in (self.inputs, self.outputs))
        return 0.55 * inputs, 0.65 * outputs


def expected_error(transforms: Sequence[Transform], chain: float) -> float:
    """The f32 error relative to the largest result.

    A `chain` of additions rounds, and the last transform magnifies it.
    """
    return float(2**-24 * 0.45 * (chain + 24) ** 0.5 * prod(t.growth for t in transforms))


def chain_of(transforms: Sequence[Transform], channels: int) -> tuple[int, float]:
    """The longest pieces of a sum over channels that keep the bound, or else the shortest; and their error."""
    chains = [int(even_length(channels, most)) for most in CHAINS]
    errors = [(chain, expected_error(transforms, chain + (channels - 1) // chain)) for chain in chains]
    return next((each for each in errors if each[1] <= CHANNEL_ERROR_BOUND), errors[-1])


def _unit(index: int, length: int) -> list[Fraction]:
    return [Fraction(i == index) for i in range(length)]


def _with_roots(roots: Sequence[Fraction], length: int) -> list[Fraction]:
    coefficients = _unit(0, length)
    for root in roots:
        coefficients = [lower - root * own for lower, own in zip([Fraction(0), *coefficients], coefficients)]
    return coefficients


def _dense(size: int, taps: int) -> tuple[list[list[Fraction]], ...]:
    """The rows of the input and filter transforms and the columns of the output transform, one for each product."""
    if taps == 1:
        identity = [_unit(i, size) for i in range(size)]
        return identity, [[Fraction(1)]] * size, identity
    if size == 1:
        identity = [_unit(i, taps) for i in range(taps)]
        return identity, identity, [[Fraction(1)]] * taps
    n = size + taps - 1
    points = [Fraction(0), *(sign * Fraction(p) for p in _PAIRS[n] for sign in (1, -1))]
    points += [Fraction(_ALONE[n])] if n in _ALONE else []
    others = [[q for q in points if q != p] for p in points]
    inputs = [*(_with_roots(roots, n) for roots in others), _with_roots(points, n)]
    filters = [[p**t / prod(p - q for q in roots) for t in range(taps)] for p, roots in zip(points, others)]
    outputs = [[p**i for i in range(size)] for p in points]
    return inputs, [*filters, _unit(taps - 1, taps)], [*outputs, _unit(size - 1, size)]


@cache
def transform(size: int, taps: int, stride: int = 1) -> Transform:
    """F(size, taps). With a stride, the taps fall into that many phases, each a dense filter on a subsampled input."""
    inputs, filters, outputs = (list[tuple[Fraction, ...]]() for _ in range(3))
    for phase in range(min(stride, taps)):
        for b, g, a in zip(*_dense(size, len(range(phase, taps, stride)))):
            for rows, row, length in ((inputs, b, (size - 1) * stride + taps), (filters, g, taps)):
                spread = [Fraction(0)] * length
                spread[phase::stride] = (row + [Fraction(0)] * length)[: len(spread[phase::stride])]
                rows.append(tuple(spread))
            outputs.append(tuple(a))
    return Transform(tuple(inputs), tuple(filters), tuple(zip(*outputs)))


def _mirrors(lines: Sequence[Sequence[Fraction]]) -> dict[int, int]:
    """Neighbours that differ only in some signs, as those of opposite points do."""
    return {
        i: i + 1
        for i, (a, b) in enumerate(pairwise(lines))
        if a != b and list(map(abs, a)) == list(map(abs, b)) and any(x and x == y for x, y in zip(a, b))
    }


def _sum(v: Vectors, terms: Sequence[tuple[Fraction, Value]]) -> Value:
    (scale, total), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * float(scale)
    for scale, value in rest:
        if abs(scale) == 1:
            total = total + value if scale == 1 else total - value
        else:
            total = v.fma(value, float(scale), total) if value.type.is_float else value * int(scale) + total
    return total


def apply(v: Vectors, matrix: Matrix, values: Sequence[Value], integer: Type | None = None) -> list[Value]:
    """`matrix @ values`, whose bits may be `integer`s. Opposite points share the sums of their even and odd powers."""
    if integer is not None:
        lanes = integer.times(8 * v.target.vector_bytes // integer.bits)
        return [result.bitcast(v.type) for result in apply(v, matrix, [value.bitcast(lanes) for value in values])]
    rows = [list(zip(row, values)) for row in matrix]
    for i, j in _mirrors(list(zip(*matrix))).items():
        for row, coefficients in zip(rows, matrix):
            both = values[i] + values[j] if coefficients[i] == coefficients[j] else values[i] - values[j]
            row[i], row[j] = (coefficients[i], both), (Fraction(0), both)
    results: dict[int, Value] = {}
    for i, j in _mirrors(matrix).items():
        even, odd = ([term for term, (c, _) in zip(rows[i], rows[j]) if (term[0] == c) == same] for same in (1, 0))
        scale = odd[-1][0]
        shared, flipped = _sum(v, even), _sum(v, [(c / scale, value) for c, value in odd])
        results[i], results[j] = (_sum(v, [(Fraction(1), shared), (sign * scale, flipped)]) for sign in (1, -1))
    return [results[i] if i in results else _sum(v, row) for i, row in enumerate(rows)]
