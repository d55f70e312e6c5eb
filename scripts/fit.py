"""Fits every polynomial of the transcendental functions and writes src/dnnjit/expr/coefficients.py.

Run `python scripts/fit.py`. It needs mpmath and takes under a minute.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import mpmath as mp  # type: ignore[import-untyped]

Real: TypeAlias = Any  # an mpmath number

mp.mp.prec = 320
OUTPUT = Path(__file__).parent.parent / "src/dnnjit/expr/coefficients.py"
PRECISION = {32: 24, 64: 53}
POINTS_A_COEFFICIENT = 10
ROUNDS = 30


@dataclass(frozen=True)
class Problem:
    """P(x) / Q(x) ~ function(x) on an interval, with the least maximum of weight(x) times the error. Q is monic."""

    name: str
    formula: str
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[Real, Real]
    degree: int
    first: float | None = None  # P(0), where it must be exact
    denominator_degree: int = 0


def fit(problem: Problem, precision: int) -> tuple[list[Real], list[Real], Real]:
    """P, Q and the weighted error, with every coefficient rounded to `precision` bits.

    Least squares on P - f Q, divided by the last round's Q (Sanathanan and Koerner) and reweighted by the last round's
    error (Lawson), tends to the minimax fit. Coefficients are then rounded one by one, and the rest fitted again.
    """
    terms = problem.degree + 1
    size = terms + problem.denominator_degree
    count, (low, high) = POINTS_A_COEFFICIENT * size + 40, problem.interval
    xs = [low + (high - low) * mp.sinpi((i + 0.5) / (2 * mp.mpf(count))) ** 2 for i in range(count)]
    ys, weights = [problem.function(x) for x in xs], [problem.weight(x) for x in xs]
    columns = [[x**j for x in xs] for j in range(terms)]
    columns += [[-y * x**j for x, y in zip(xs, ys)] for j in range(problem.denominator_degree)]
    target = [y * x**problem.denominator_degree for x, y in zip(xs, ys)]
    fixed = {} if problem.first is None else {0: mp.mpf(problem.first)}

    def solve(gram: list[list[Real]], right: list[Real]) -> list[Real]:
        free = [j for j in range(size) if j not in fixed]
        rest = [right[i] - mp.fsum(gram[i][j] * c for j, c in fixed.items()) for i in free]
        solved = dict(zip(free, mp.lu_solve([[gram[i][j] for j in free] for i in free], rest))) | fixed
        return [solved[j] for j in range(size)]

    def measure(c: list[Real]) -> tuple[list[Real], list[Real]]:
        qs = [mp.polyval([*c[terms:], 1][::-1], x) for x in xs]
        return qs, [abs(w * (mp.polyval(c[:terms][::-1], x) / q - y)) for x, y, w, q in zip(xs, ys, weights, qs)]

    emphasis, qs = [1] * count, [1] * count
    for step in range(ROUNDS):
        scales = [e * (w / q) ** 2 for e, w, q in zip(emphasis, weights, qs)]
        scaled = [[s * value for s, value in zip(scales, column)] for column in columns]
        gram, right = [[mp.fdot(a, b) for b in columns] for a in scaled], [mp.fdot(a, target) for a in scaled]
        qs, errors = measure(solve(gram, right))
        if step >= 5:  # Q has settled
            worst = max(errors)
            emphasis = [e * (error / worst + 0.01) for e, error in zip(emphasis, errors)]
    for j in sorted(set(range(size)) - set(fixed), key=lambda j: j if j < terms else j - terms):
        exact = solve(gram, right)[j]
        with mp.workprec(precision):
            fixed[j] = +exact
    rounded = [fixed[j] for j in range(size)]
    return rounded[:terms], [*rounded[terms:], 1], max(measure(rounded)[1])


def problems(bits: int) -> list[Problem]:
    def by_width(f32: Any, f64: Any) -> Any:
        return f32 if bits == 32 else f64

    r_max = mp.ln2 / 2 * 1.001  # the reduction's quotient is itself rounded
    s_max = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)
    width = mp.sqrt(2 * mp.ln2)  # at a times this, the normal density falls as 2^(-a^2)
    return [
        Problem("EXP", "e^r", mp.exp, lambda r: mp.exp(-r), (-r_max, r_max), by_width(5, 11), first=1),
        Problem("EXP2", "2^r", lambda r: 2**r, lambda r: 2**-r, (-0.5, 0.5), by_width(5, 11), first=1),
        Problem(
            "EXPM1",
            "(e^r - 1 - r) / r^2",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
            (-r_max, r_max),
            by_width(4, 9),
        ),
        Problem(
            "COTH",
            "r coth(r / 2) of z = r^2",
            lambda z: mp.sqrt(z) * mp.coth(mp.sqrt(z) / 2),
            lambda z: 0.5,
            (0, r_max**2),
            by_width(2, 5),
            first=2,
        ),
        Problem(
            "ATANH",
            "(atanh(s) - s - s^3 / 3) / s^5 of z = s^2",
            lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
            lambda z: z**2,
            (0, s_max**2),
            by_width(2, 7),
        ),
        Problem(
            "ERF",
            "erf(x) / x - 1 of z = x^2 <= 1",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: 1,
            (0, 1),
            by_width(6, 12),
        ),
        Problem(
            "NORMAL_TAIL",
            "log2(erfc(a / sqrt(2))) / a as (numerator, denominator, greatest a)",
            lambda a: mp.log(2 * mp.ncdf(-a), 2) / a,
            lambda a: mp.ln2 * a * mp.ncdf(-a) * (2 + a),  # relative near 0, then gelu's absolute error
            (0, by_width(6.0, 9.0)),
            by_width(3, 8),
            denominator_degree=by_width(2, 7),
        ),
        Problem(
            "GELU_SLOPE",
            "(2^(a^2) gelu'(-a sqrt(2 ln 2)) - 1/2) / a as (numerator, denominator, greatest a)",
            lambda a: (2 ** (a * a) * (mp.ncdf(-a * width) - a * width * mp.npdf(a * width)) - 0.5) / a,
            lambda a: a * (2 ** (-a * a) + 1e-6),  # the slope's absolute error, and loosely its relative one
            (0, by_width(11.27, 31.985)),  # a^2 rounds to the exponent's bias
            by_width(3, 8),
            denominator_degree=by_width(3, 8),
        ),
    ]


def table(coefficients: list[Real], indent: int) -> list[str]:
    """A tuple, one coefficient a line."""
    lines = ["(", *(f"    {float(c)!r}," for c in coefficients), "),"]
    return [" " * indent + line for line in lines]


def main() -> None:
    lines = [
        '"""Polynomials for each width of real, the constant term first. Written by scripts/fit.py: do not edit.',
        "",
        "An error is the fit's own, weighted as the result feels it, in units of 2^-24 or 2^-53.",
        '"""',
    ]
    for pair in zip(*map(problems, PRECISION)):
        lines += ["", f"# {pair[0].formula}", f"{pair[0].name} = {{"]
        for (bits, precision), problem in zip(PRECISION.items(), pair):
            p, q, error = fit(problem, precision)
            lines.append(f"    {bits}: (  # error {float(error * 2**precision):.2g}")
            if problem.denominator_degree:
                lines += [*table(p, 8), *table(q, 8), f"        {problem.interval[1]},", "    ),"]
            else:
                lines += table(p, 4)[1:]
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
