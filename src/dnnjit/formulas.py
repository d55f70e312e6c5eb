"""Write your own activation or post-op, as a formula of `X`. It is compiled into the kernel like any other.

>>> import numpy as np, dnnjit as dj
>>> from dnnjit.formulas import X, select
>>> dj.eltwise(np.float32([-2, 3]), select(X > 0, X * X, 0))
array([0., 9.], dtype=float32)
"""

from dnnjit.expr.functions import cos, erf, exp, expm1, log, log1p, log2, log10, logistic, sin, tanh
from dnnjit.expr.node import X
from dnnjit.expr.primitives import equal, floor, maximum, minimum, not_equal, rint, select, sqrt

__all__ = [
    "X",
    "cos",
    "equal",
    "erf",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "log2",
    "log10",
    "logistic",
    "maximum",
    "minimum",
    "not_equal",
    "rint",
    "select",
    "sin",
    "sqrt",
    "tanh",
]
