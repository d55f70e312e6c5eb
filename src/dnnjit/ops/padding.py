"""Padding and running sums, which both work along axes from their ends, and their gradients."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from dnnjit.core.dtypes import S64
from dnnjit.core.errors import InvalidArguments, Unimplemented, one_of
from dnnjit.core.view import View
from dnnjit.ir.epilogue import RESULT
from dnnjit.ir.families import Nest, Scan
from dnnjit.ops.arithmetic import saturated
from dnnjit.ops.base import Backward, Run, Typed, function
from dnnjit.ops.operands import Array, Trace, precision
from dnnjit.ops.options import as_axis, as_flag, as_integer
from dnnjit.ops.output import Output
from dnnjit.ops.tensors import fill, plain_view
from dnnjit.ops.windows import Padding, as_pairs

__all__ = ["cumsum", "pad"]

PAD_MODES = ("constant", "edge", "reflect", "wrap")


def pairs_of(padding: Padding, rank: int) -> list[tuple[int, int]]:
    return [(as_integer("padding", before), as_integer("padding", after)) for before, after in as_pairs(padding, rank)]


def _reversed(view: View, axis: int) -> View:
    return view.slice(axis, max(view.shape[axis] - 1, 0), view.shape[axis], -1)


def _extend(t: Trace, line: View, axis: int, n: int, mode: str) -> None:
    """Fills an axis from its first n elements. Once a whole period is there, each copy doubles the periods."""
    total = line.shape[axis]

    def copy(source: int, step: int, start: int, count: int) -> None:
        views = line.slice(axis, source, count, step), line.slice(axis, start, count)
        t.add(Nest.copy(*(_reversed(view, axis) if line.strides[axis] < 0 else view for view in views)))

    if not n:
        raise InvalidArguments(f"axis {axis} has no elements for {mode} padding to repeat; use constant padding")
    if mode == "edge" or n == 1:
        copy(n - 1, 0, n, total - n)
        return
    filled, period = n, n
    if mode == "reflect":
        filled, period = min(total, 2 * n - 1), 2 * n - 2
        copy(n - 2, -1, n, filled - n)
    while filled < total:
        shift = filled // period * period
        count = min(shift, total - filled)
        copy(filled - shift, 1, filled, count)
        filled += count


class Pad(Typed):
    """x with borders, as `np.pad`: "constant", "edge", "reflect" or "wrap". Negative padding cuts first.

    `padding` is one number, or a number or a `(before, after)` pair for every dimension.

    >>> import numpy as np, dnnjit as dj
    >>> dj.pad(np.float32([1, 2, 3]), [(2, 1)], "reflect")
    array([3., 2., 1., 2., 3., 2.], dtype=float32)
    """

    name = "pad"
    differentiable = ("x",)

    x: Array
    padding: int | Sequence[int | Sequence[int]]
    mode: str = "constant"
    value: Array = 0

    def lower(self, t: Trace, output: Output) -> View:
        """The inside is copied. Then each axis in turn grows to its full length, so that corners come out right."""
        x, mode = t.array("x", self.x, any_type=True), one_of("mode", self.mode, PAD_MODES)
        pairs = pairs_of(self.padding, x.rank)
        for axis, (before, after) in enumerate(pairs):
            if (left := x.shape[axis] + min(before, 0) + min(after, 0)) < 0:
                raise InvalidArguments(f"padding ({before}, {after}) cuts more than axis {axis} has: {x.shape[axis]}")
            x = x.slice(axis, -min(before, 0), left)
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
        view = plain_view(output, tuple(n + sum(pair) for n, pair in zip(x.shape, pairs)), x.dtype, x.order)

        def grown(axes: int) -> View:
            part = view
            for axis in range(axes, x.rank):
                part = part.slice(axis, pairs[axis][0], x.shape[axis])
            return part

        t.add(Nest.copy(x, grown(0)))
        for axis, (before, after) in enumerate(pairs):
            n, whole = x.shape[axis], grown(axis + 1)
            for count, first, step in ((before, before + n - 1, -1), (after, before, 1)):
                if count and mode == "constant":
                    fill(t, whole.slice(axis, 0 if step < 0 else before + n, count), self.value)
                elif count:
                    _extend(t, whole.slice(axis, first, n + count, step), axis, n, mode)
        return view

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        if isinstance(self.mode, str) and self.mode in PAD_MODES and self.mode != "constant":
            raise Unimplemented(f"vjp: pad: mode is {self.mode}; only constant padding has a gradient")
        return super().vjp(wanted, run)


class PadBackward(Backward):
    """For constant padding: dy without its borders, and with zeros where the forward call cut.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.pad(np.float32([1, 2, 3]), [(1, -1)])
    array([2., 3., 0.], dtype=float32)
    """

    forward = Pad

    padding: int | Sequence[int | Sequence[int]]

    def lower(self, t: Trace, output: Output) -> View:
        dy = t.array("dy", self.dy)
        return Pad(dy, [(-before, -after) for before, after in pairs_of(self.padding, dy.rank)]).lower(t, output)


class Cumsum(Typed):
    """y[i] = x[0] + ... + x[i] along an axis, or from the other end. Integers and booleans give s64.

    >>> import numpy as np, dnnjit as dj
    >>> dj.cumsum(np.array([True, False, True]))
    array([1, 1, 2])
    """

    name = "cumsum"
    differentiable = ("x",)

    x: Array
    axis: int = -1
    _: KW_ONLY
    reverse: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        x = t.array("x", self.x, any_type=True)
        axis, reverse = as_axis(self.axis, x.rank), as_flag("reverse", self.reverse)
        view = plain_view(output, x.shape, x.dtype if x.dtype.is_float else S64, x.order)
        epilogue = output.epilogue(t, RESULT if x.dtype.is_float else saturated(RESULT, view.dtype), view)

        def arranged(operand: View) -> View:
            others = [each for each in x.order if each != axis]
            return (_reversed(operand, axis) if reverse else operand).permute([*others, axis]).insert(0).mT

        t.add(Scan(arranged(x), epilogue.map(arranged), precision(x.dtype, view.dtype)))
        return view


class CumsumBackward(Backward):
    """The running sums of dy from the other end.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.cumsum(np.float32([1, 2, 4]))
    array([7., 6., 4.], dtype=float32)
    """

    forward = Cumsum

    axis: int = -1
    _: KW_ONLY
    reverse: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        return Cumsum(self.dy, self.axis, reverse=not as_flag("reverse", self.reverse)).lower(t, output)


pad = function(Pad)
cumsum = function(Cumsum)
