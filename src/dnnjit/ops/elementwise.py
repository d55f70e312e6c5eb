"""Operations that compute each element from the same element of their operands, and their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY

from dnnjit.core.dtypes import BOOL, F64, S64, DType
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View
from dnnjit.expr.node import Expr, lift
from dnnjit.expr.primitives import to_real
from dnnjit.ops.arithmetic import (
    COMPARISONS,
    ON_INTEGERS,
    ON_REALS,
    UNARY_ON_INTEGERS,
    exactly,
    is_whole,
    saturated,
    unwrapped,
)
from dnnjit.ops.base import Backward, Fusing, Names, Typed, function
from dnnjit.ops.gradients import incoming, store_sums, wanted
from dnnjit.ops.operands import Array, Dropout, Operand, Trace, broadcast_shape, result_type
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import BINARY, Output, choose, order_like, unary
from dnnjit.ops.output import prelu as leaky
from dnnjit.ops.slopes import chosen_gradients, pair_gradients, unary_gradient

__all__ = ["binary", "eltwise", "prelu", "select"]


def _result(output: Output, operands: Sequence[Operand], dtype: DType) -> View:
    shape = broadcast_shape(*((operand.name, operand.shape) for operand in operands))
    first = next((operand for operand in operands if operand.shape), operands[0])
    return output.view(shape, dtype, order_like(first, len(shape)), copied_type=S64)


def _store_integer(t: Trace, output: Output, value: Expr, view: View, wraps: bool = False) -> View:
    """With `wraps`, the bits that an integer type has no room for are lost. Without it, the value saturates."""
    if output.is_plain:
        t.map(view.shape, [(view, value if wraps and not view.dtype.is_float else saturated(value, view.dtype))])
    else:
        t.map(view.shape, output.stores(t, to_real(value), view), F64)
    return view


def _is_long(*views: object) -> bool:
    """Whether any has a type that f64, in which other integers are computed, does not hold."""
    return any(isinstance(view, View) and view.dtype is S64 for view in views)


def _of_two(
    t: Trace,
    output: Output,
    dy: object,
    operands: Sequence[Operand],
    terms: Callable[[Expr], tuple[Expr, Expr]],
    wrt: Names,
) -> tuple[View, ...]:
    """The last two operands are those that have gradients."""
    shape = broadcast_shape(*((operand.name, operand.shape) for operand in operands))
    found = {term[0].name: term for term in zip(operands[-2:], terms(incoming(t, dy, shape).value))}
    return store_sums(t, output, [found[name] for name in wanted(wrt, list(found))], shape)


class _Eltwise(Typed):
    x: Array
    algorithm: str | Expr
    alpha: float | None = None
    beta: float | None = None


class Eltwise(_Eltwise, Fusing):
    """f(x) for one of oneDNN's activations, or for a formula of `dnnjit.formulas.X`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.eltwise(np.float32([-1, 3, 9]), "clip", 0, 6)
    array([0., 3., 6.], dtype=float32)
    """

    name = "eltwise"
    differentiable = ("x",)
    written = "dropout"
    wraps = False  # whether integers lose the bits that their type has no room for, and do not saturate

    _: KW_ONLY
    dropout: Dropout | None = None

    def lower(self, t: Trace, output: Output) -> View:
        is_exact = (
            (self.wraps or _is_long(self.x)) and isinstance(self.algorithm, str) and self.algorithm in UNARY_ON_INTEGERS
        )
        x = t.operand("x", self.x, any_type=is_exact)
        value = unary(self.algorithm, x.value, self.alpha, self.beta)
        view = output.view(x.shape, result_type(x), x.order, copied_type=S64 if is_exact else None)
        if is_exact:
            return _store_integer(
                t, output, UNARY_ON_INTEGERS[str(self.algorithm)](exactly(t, "x", x.view)), view, self.wraps
            )
        t.map(x.shape, output.stores(t, value, view))
        return view


class EltwiseBackward(_Eltwise, Backward):
    """dy * f'(x). With `use_dst`, `x` is the forward result: that serves relu, tanh, elu, sqrt, logistic, exp, clip_v2.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.eltwise(np.float32([5, 5]), np.float32([-1, 3]), "relu")
    array([0., 5.], dtype=float32)
    """

    forward = Eltwise

    _: KW_ONLY
    use_dst: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        x = t.operand("x", self.x)
        dy = incoming(t, self.dy, x.shape)
        value = unary_gradient(
            self.algorithm, dy.value, x.value, self.alpha, self.beta, as_flag("use_dst", self.use_dst)
        )
        return store_sums(t, output, [(x, value)], x.shape)[0]


class Binary(Fusing):
    """add, sub, mul, div, min or max of a and b, or the comparison ge, gt, le, lt, eq or ne as 1 and 0.

    Beyond oneDNN's there are pow, floor_div and mod (as in Python), trunc_div and fmod (as in C), logical_and,
    logical_or and logical_xor, and on the bits of integers: and, or, xor, shl and shr.

    >>> import numpy as np, dnnjit as dj
    >>> dj.binary(np.float32([[1], [2]]), np.float32([10, 20]), "add")
    array([[11., 21.],
           [12., 22.]], dtype=float32)
    """

    name = "binary"
    differentiable = ("a", "b")
    wraps = False  # as for `Eltwise`

    a: Array
    b: Array
    algorithm: str

    def lower(self, t: Trace, output: Output) -> View:
        operands = [
            t.operand("a", self.a, any_type=_is_long(self.a)),
            t.operand("b", self.b, any_type=_is_long(self.b)),
        ]
        algorithm = one_of("algorithm", self.algorithm, {**ON_REALS, **ON_INTEGERS})
        are_whole = is_whole(self.a) and is_whole(self.b)
        if algorithm not in ON_REALS and not are_whole:
            raise InvalidArguments(
                f"{algorithm} works on the bits of integers and booleans; cast a and b to such a type"
            )
        view = _result(output, operands, BOOL if algorithm.startswith("logical") else result_type(*operands))
        if are_whole and algorithm in COMPARISONS and _is_long(self.a, self.b):
            value = BINARY[algorithm](exactly(t, "a", self.a), exactly(t, "b", self.b))
        elif (
            are_whole
            and algorithm in ON_INTEGERS
            and (algorithm not in BINARY or self.wraps or _is_long(self.a, self.b, view))
        ):
            value = ON_INTEGERS[algorithm](exactly(t, "a", self.a), exactly(t, "b", self.b))
            if algorithm == "pow" and not self.wraps and not _is_long(self.a, self.b, view):
                rough = ON_REALS[algorithm](operands[0].value, operands[1].value)
                value = unwrapped(value, choose(to_real(operands[1].value < 0), lift(0.0), rough))
                t.map(view.shape, output.stores(t, value, view), F64)
                return view
            return _store_integer(t, output, value, view, self.wraps or algorithm == "shl")
        else:
            value = ON_REALS[algorithm](operands[0].value, operands[1].value)
        t.map(view.shape, output.stores(t, value, view), F64 if algorithm.endswith(("mod", "_div")) else None)
        return view


class BinaryBackward(Backward):
    """(da, db), each summed over the axes along which its operand broadcasts. A tie of min or max shares dy.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.binary(np.float32([1, 1]), np.float32([2, 3]), np.float32([10]), "mul")
    (array([10., 10.], dtype=float32), array([5.], dtype=float32))
    """

    forward = Binary

    a: Array
    b: Array
    algorithm: str
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        a, b, name = t.operand("a", self.a), t.operand("b", self.b), one_of("algorithm", self.algorithm, ON_REALS)
        return _of_two(t, output, self.dy, [a, b], lambda dy: pair_gradients(name, dy, a.value, b.value), self.wrt)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("a", "b") if isinstance(self.algorithm, str) and self.algorithm in ("add", "sub") else ()


class Select(Fusing):
    """a where the condition is not zero, else b.

    >>> import numpy as np, dnnjit as dj
    >>> dj.select(np.array([True, False]), np.float32([1, 2]), -1)
    array([ 1., -1.], dtype=float32)
    """

    name = "select"
    differentiable = ("a", "b")
    selectors = ("condition",)

    condition: Array
    a: Array
    b: Array

    def lower(self, t: Trace, output: Output) -> View:
        named = (("condition", self.condition), ("a", self.a), ("b", self.b))
        operands = [t.operand(name, given, any_type=_is_long(given)) for name, given in named]
        view = _result(output, operands, result_type(*operands[1:]))
        if is_whole(self.a) and is_whole(self.b) and _is_long(self.a, self.b, view):
            return _store_integer(
                t, output, choose(operands[0].value, exactly(t, "a", self.a), exactly(t, "b", self.b)), view
            )
        t.map(view.shape, output.stores(t, choose(*(operand.value for operand in operands)), view))
        return view


class SelectBackward(Backward):
    """(da, db): dy goes to the side that was chosen. Of `a` and `b`, only the shapes and types are read.

    >>> import numpy as np, dnnjit as dj
    >>> dy = np.float32([1, 2])
    >>> dj.backward.select(dy, np.array([True, False]), dy, dy, wrt=("b",))
    (array([0., 2.], dtype=float32),)
    """

    forward = Select

    condition: Array
    a: Array
    b: Array
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        operands = [t.operand("condition", self.condition), t.operand("a", self.a), t.operand("b", self.b)]
        return _of_two(t, output, self.dy, operands, lambda dy: chosen_gradients(dy, operands[0].value), self.wrt)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("a", "b")


class Prelu(Fusing):
    """x where it is not negative, else w * x, with NumPy's broadcasting.

    >>> import numpy as np, dnnjit as dj
    >>> dj.prelu(np.float32([-4, 4]), np.float32([0.25]))
    array([-1.,  4.], dtype=float32)
    """

    name = "prelu"
    differentiable = ("x", "w")
    typed_by = ("x",)

    x: Array
    w: Array

    def lower(self, t: Trace, output: Output) -> View:
        x, w = t.operand("x", self.x), t.operand("w", self.w)
        view = _result(output, [x, w], result_type(x))
        t.map(view.shape, output.stores(t, leaky(x.value, w.value), view))
        return view


class PreluBackward(Backward):
    """(dx, dw): dy and 0 where x is positive, else dy * w and dy * x, summed to w's shape.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.prelu(np.float32([1, 1]), np.float32([-4, 4]), np.float32([0.25]))
    (array([0.25, 1.  ], dtype=float32), array([-4.], dtype=float32))
    """

    forward = Prelu

    x: Array
    w: Array
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        x, w = t.operand("x", self.x), t.operand("w", self.w)
        return _of_two(t, output, self.dy, [x, w], lambda dy: pair_gradients("prelu", dy, x.value, w.value), self.wrt)


eltwise = function(Eltwise)
binary = function(Binary)
select = function(Select)
prelu = function(Prelu)
