"""`python -m support.mma LEVEL`: its instructions for squares of sums give the bits that vectors give."""

import sys
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

import dnnjit as dj
from dnnjit.backends.cpu.contraction import mma
from dnnjit.machine.target import TARGETS
from support.emulators import emulate

BF16 = ml_dtypes.bfloat16
# Odd rows, odd steps and short vectors. Few columns put A's rows in the lanes, which swaps the operands.
PRODUCTS = [("u1", "i1", 13, 140, 21), ("u1", "i1", 32, 76, 5), (BF16, BF16, 11, 70, 18), ("f4", "f4", 15, 35, 18)]


def results():
    random = np.random.default_rng(0)
    for left, right, m, k, n in PRODUCTS:
        a, b = (
            (random.integers(0, 256, shape) if dtype in ("u1", "i1") else random.normal(size=shape)).astype(dtype)
            for shape, dtype in (((m, k), left), ((k, n), right))
        )
        out = np.empty((m, n), "i4" if left == "u1" else "f4", order="F" if n < 8 else "C")
        dj.matmul(a, b, out=out)
        want = a.astype(np.float64) @ b.astype(np.float64)
        np.testing.assert_allclose(out, want, rtol=0, atol=0 if left == "u1" else k * 2.0**-20)
        yield out.tobytes()


def main(name):
    level = TARGETS[name]
    with emulate(name), mock.patch.object(mma, "unit_for", wraps=mma.unit_for) as asked:
        in_squares = list(results())
    assert {dot.swapped for (_, dot), _ in asked.call_args_list if dot and not dot.a.is_float} == {False, True}
    plain = replace(level, outer="", dots=tuple(replace(dot, mmla="", outer="") for dot in level.dots))
    with mock.patch.dict(TARGETS, {name: plain}), emulate(name):
        assert list(results()) == in_squares


if __name__ == "__main__":
    main(*sys.argv[1:])
