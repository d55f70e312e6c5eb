"""Operations that move elements, and their gradients."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Any

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import F64, S32
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.view import View
from dnnjit.expr.node import lift
from dnnjit.ir.epilogue import RESULT, load, reduced, with_result
from dnnjit.ops.base import Backward, Fusing, Results, function
from dnnjit.ops.gradients import incoming, store_sums
from dnnjit.ops.operands import Array, Operand, Trace, precision, result_type
from dnnjit.ops.options import as_axis, as_integer, axis_set, describe
from dnnjit.ops.output import Output

__all__ = ["concat", "reorder", "shuffle"]

COMPENSATIONS = {"zero_point": -1.0, "s8s8": -128.0}


def listed_operands(t: Trace, arrays: Any, any_type: bool = False) -> list[Operand]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise InvalidArguments(f"arrays is {describe(arrays)}; use a list of one or more arrays")
    return [t.operand(f"arrays[{i}]", array, any_type) for i, array in enumerate(arrays)]


class Reorder(Fusing):
    """A copy in another layout or type. `layout` is a tag, strides or a `Desc`; a blocked one gives a `Memory`.

    For int8 weights, `compensation` adds an s32 array to the result for each of "zero_point" and "s8s8": -1 and -128
    times the sum of the stored values, over every axis but `channels`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.reorder(np.zeros((1, 3, 2, 2), np.float32), "nhwc").strides
    (48, 4, 24, 12)
    """

    name = "reorder"
    differentiable = ("x",)
    descriptions = ("layout",)
    moves_memory = True

    x: Array
    layout: str | Sequence[int] | Desc | None = None
    _: KW_ONLY
    compensation: str | Sequence[str] | None = None
    channels: int | Sequence[int] = 0

    def lower(self, t: Trace, output: Output) -> Results:
        x = t.operand("x", self.x, any_type=True)
        if self.layout is not None and output.out is not None:
            raise InvalidArguments("out has a layout of its own; give only one of out and layout")
        if isinstance(self.layout, Desc):
            output = output.like(self.layout)
        elif self.layout is not None:
            output = output.like(Desc(x.shape, output.dtype or result_type(x), self.layout))
        view = output.view(x.shape, result_type(x), x.order, copied_type=x.view.dtype if x.view else None)
        t.map(x.shape, output.stores(t, x.value, view))
        return view if self.compensation is None else (view, *self._sums(t, output, view))

    def _sums(self, t: Trace, output: Output, view: View) -> list[View]:
        """For each kind of compensation, a multiple of the stored values' sums over all axes but `channels`."""
        kinds = self.compensation if isinstance(self.compensation, list | tuple) else [self.compensation]
        factors = [COMPENSATIONS[one_of("compensation", kind, COMPENSATIONS)] for kind in kinds]
        if output.is_dynamic:
            raise InvalidArguments("compensation needs out's scales to be given, not dynamic")
        if view.dtype.is_float or view.dtype.bits > 8:
            raise InvalidArguments(f"compensation is for integer weights, but the result is {view.dtype}; use s8")
        kept = axis_set(self.channels, view.rank)
        summed = tuple(axis for axis in range(view.rank) if axis not in kept)
        shape = tuple(1 if axis in summed else n for axis, n in enumerate(view.shape))
        results = [View.dense(shape, S32) for _ in factors]
        total = reduced("sum", load(view)) if view.size else lift(0.0)
        if stores := [(result, total * factor) for result, factor in zip(results, factors)]:
            t.map(view.shape if view.size else shape, stores, F64, summed)
        return [result.permute(sorted(kept)) for result in results]


class ReorderBackward(Backward):
    """dy, in x's type and order of axes.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.reorder(np.float16([1, 2]), np.zeros(2, np.float32))
    array([1., 2.], dtype=float32)
    """

    forward = Reorder

    x: Array

    def lower(self, t: Trace, output: Output) -> View:
        x = t.operand("x", self.x)
        return store_sums(t, output, [(x, incoming(t, self.dy, x.shape).value)], x.shape)[0]

    @property
    def unread(self) -> tuple[str, ...]:
        return ("x",)


class Concat(Fusing):
    """The arrays end to end along an axis. Wrap one in `Quantized` to scale it.

    >>> import numpy as np, dnnjit as dj
    >>> dj.concat([np.float32([1]), np.float32([2, 3])])
    array([1., 2., 3.], dtype=float32)
    """

    name = "concat"
    differentiable = ("arrays",)
    lists = ("arrays",)

    arrays: Sequence[Array]
    axis: int = 0

    def lower(self, t: Trace, output: Output) -> View:
        first, *_ = parts = listed_operands(t, self.arrays, any_type=True)
        axis = as_axis(self.axis, len(first.shape))
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in parts:
            if len(part.shape) != len(first.shape) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
                raise InvalidArguments(
                    f"{part.name} is {part.shape} and arrays[0] is {first.shape}; only axis {axis} may differ"
                )
        shape, dtype = (*before, sum(part.shape[axis] for part in parts), *after), result_type(*parts)
        view = output.view(shape, dtype, first.order, copied_type=dtype)
        epilogue, start = output.epilogue(t, RESULT, view), 0
        for part in parts:
            views = tuple(operand.slice(axis, start, part.shape[axis]) for operand in epilogue.views)
            copy = with_result(replace(epilogue, views=views), part.value).map(lambda v: v.permute(view.order))
            t.map(copy.shape, copy.stores())
            start += part.shape[axis]
        return view


class ConcatBackward(Backward):
    """dy cut along an axis, into parts with the arrays' shapes and types.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.concat(np.float32([1, 2, 3]), [np.zeros(1, np.float32), np.zeros(2, np.float32)])
    (array([1.], dtype=float32), array([2., 3.], dtype=float32))
    """

    forward = Concat

    arrays: Sequence[Array]
    axis: int = 0

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        dy = incoming(t, self.dy, Concat(self.arrays, self.axis).infer().shape)
        whole = t.viewed(dy, precision(dy.dtype))
        axis = as_axis(self.axis, len(dy.shape))
        start = 0
        views = list[View]()
        for part in (t.operand("a part", array) for array in self.arrays):
            value = load(whole.slice(axis, start, part.shape[axis]))
            views += store_sums(t, Output() if views else output, [(part, value)], part.shape)
            start += part.shape[axis]
        return tuple(views)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("arrays",)


class Shuffle(Fusing):
    """Cuts an axis into `groups` runs and interleaves them: y[i * groups + g] = x[g * (C / groups) + i].

    >>> import numpy as np, dnnjit as dj
    >>> dj.shuffle(np.float32([[0, 1, 2, 3, 4, 5]]), 2)
    array([[0., 3., 1., 4., 2., 5.]], dtype=float32)
    """

    name = "shuffle"
    differentiable = ("x",)

    x: Array
    groups: int
    axis: int = 1

    def lower(self, t: Trace, output: Output) -> View:
        x, groups = t.operand("x", self.x), as_integer("groups", self.groups, 1)
        axis = as_axis(self.axis, len(x.shape))
        members, rest = divmod(x.shape[axis], groups)
        if rest:
            raise InvalidArguments(f"x has {x.shape[axis]} along axis {axis}, which groups={groups} does not divide")
        view = output.view(x.shape, result_type(x), x.order)
        source = t.viewed(x, precision(x.dtype)).split(axis, groups, members).move(axis, axis + 1)
        epilogue = output.epilogue(t, RESULT, view).map(lambda operand: operand.split(axis, members, groups))
        t.map(epilogue.shape, with_result(epilogue, load(source)).stores())
        return view


class ShuffleBackward(Backward):
    """The inverse of `shuffle`: dx[g * (C / groups) + i] = dy[i * groups + g].

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.shuffle(np.float32([[0, 3, 1, 4, 2, 5]]), 2)
    array([[0., 1., 2., 3., 4., 5.]], dtype=float32)
    """

    forward = Shuffle

    groups: int
    axis: int = 1

    def lower(self, t: Trace, output: Output) -> View:
        """Shuffling by the size of a group undoes shuffling by their number."""
        shape, groups = t.operand("dy", self.dy).shape, as_integer("groups", self.groups, 1)
        members, rest = divmod(extent := shape[as_axis(self.axis, len(shape))], groups)
        if rest:
            raise InvalidArguments(f"dy has {extent} along axis {self.axis}, which groups={groups} does not divide")
        return Shuffle(self.dy, max(members, 1), self.axis).lower(t, output)


reorder = function(Reorder)
concat = function(Concat)
shuffle = function(Shuffle)
