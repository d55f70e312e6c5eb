"""Reads and writes at indices that are known only when the kernel runs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf, prod
from numbers import Integral
from typing import Any

import numpy as np

from dnnjit.core.dtypes import F32, F64, S32, S64, DType
from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import MAX_RANK, Shape, View
from dnnjit.expr.node import lift
from dnnjit.expr.primitives import not_equal, select, to_real
from dnnjit.ir.epilogue import RESULT, Epilogue, load, load_integer, position, reduced
from dnnjit.ir.indexed import Indexed
from dnnjit.ops.base import Backward, Fusing, Op, Run, function
from dnnjit.ops.operands import Array, Quantized, Trace, broadcast_shape, fitted, precision
from dnnjit.ops.options import as_axis, as_flag, as_group, as_integer, describe
from dnnjit.ops.output import Output

__all__ = ["gather", "scatter"]

LONGEST_CHAIN = 2048  # of plain additions to one element. Even equal terms then stay within about 3e-5 of their sum


def integers(t: Trace, name: str, given: object) -> View:
    """An array of indices or lengths. Python's whole numbers, alone or in lists, count as s64."""
    if isinstance(given, Integral | list | tuple):
        try:
            array = np.array(given)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind == "i" or not array.size:
            return t.constant(array.astype(np.int64))
    if not isinstance(given, View) or given.dtype not in (S32, S64):
        found = f"an array of {given.dtype}" if isinstance(given, View) else describe(given)
        raise InvalidArguments(f"{name} is {found}; use s32 or s64 integers")
    return given


@dataclass(frozen=True)
class _Selection:
    """The elements that some indices pick from a table."""

    table: Shape
    axis: int
    indices: View  # with the rank of `shape`
    shape: Shape

    @staticmethod
    def of(t: Trace, table: Shape, indices: object, axis: object, along: bool) -> "_Selection":
        indices, axis = integers(t, "indices", indices), as_axis(axis, len(table))
        if not as_flag("along", along):
            before, after = table[:axis], table[axis + 1 :]
            if len(shape := (*before, *indices.shape, *after)) > MAX_RANK:
                raise InvalidArguments(f"the indices pick {len(shape)} dimensions; at most {MAX_RANK} are allowed")
            return _Selection(table, axis, indices.extended(len(after)), shape)
        if indices.rank != len(table):
            raise InvalidArguments(f"indices has shape {indices.shape}; with along=True, use {len(table)} dimensions")
        others = (*table[:axis], 1, *table[axis + 1 :])
        return _Selection(table, axis, indices, broadcast_shape(("the other axes", others), ("indices", indices.shape)))

    def origin(self, view: View) -> View:
        """A view of the table's rank at index 0, with axes of size 1 in place of the indexed one."""
        view = view.at(self.axis, 0)
        while view.rank < len(self.shape):
            view = view.insert(self.axis)
        return view

    def read(self, t: Trace, table: View, epilogue: Epilogue) -> None:
        source = self.origin(table).broadcast(epilogue.shape)
        steps = (table.strides[self.axis], *[0] * len(epilogue.views))
        compute_type = precision(table.dtype, *(view.dtype for view in epilogue.views))
        t.add(
            Indexed(
                source,
                self.indices.broadcast(epilogue.shape),
                steps,
                self.table[self.axis],
                epilogue,
                compute_type,
                False,
            )
        )

    def write(self, t: Trace, source: View, epilogue: Epilogue, is_whole: bool = False) -> None:
        """`epilogue` has the table's shape."""
        steps = (0, *(view.strides[self.axis] for view in epilogue.views))
        compute_type = precision(source.dtype, *(view.dtype for view in epilogue.views))
        epilogue = epilogue.map(lambda view: self.origin(view).broadcast(self.shape))
        source, indices = source.broadcast(self.shape), self.indices.broadcast(self.shape)
        t.add(Indexed(source, indices, steps, self.table[self.axis], epilogue, compute_type, True, is_whole))

    @property
    def depth(self) -> int:
        """How many positions may name one element."""
        return prod(self.shape) // max(prod(n for axis, n in enumerate(self.table) if axis != self.axis), 1)

    def sums(self, t: Trace, terms: View, compute_type: DType) -> View:
        """For each element of the table, the sum of the terms that name it, or -0. Kahan's method stops any drift."""
        sums, excess = View.dense(self.table, compute_type), View.dense(self.table, compute_type)
        t.map(self.table, [(sums, lift(-0.0)), (excess, lift(0.0))], compute_type)
        term = RESULT - load(excess)
        total = load(sums) + term
        added_too_much = select(abs(total) < inf, total - load(sums) - term, 0.0)
        self.write(t, terms, Epilogue.of(self.table, [(sums, total), (excess, added_too_much)]))
        return sums

    def pooled(self, t: Trace, terms: View, compute_type: DType) -> View:
        """The terms, with the sum of all that share an index in the place of the last of them, and -0 in the others'.

        It is for indices that pick whole slices, and takes no time or memory in proportion to the slices of the table.
        """
        extent, picks = self.table[self.axis], self.indices.shape[: self.indices.rank + self.axis + 1 - len(self.table)]
        numbers, last, slots = (View.dense(shape, S64) for shape in (picks, (extent,), picks))
        t.map(picks, [(numbers, position(picks, numbers.element_strides))], F64)
        places = _Selection((extent,), 0, self.indices.restride(picks, self.indices.strides[: len(picks)]), picks)
        places.write(t, numbers, Epilogue((last,), (RESULT,)))
        places.read(t, last, Epilogue((slots,), (RESULT,)))
        table = (*self.table[: self.axis], slots.size, *self.table[self.axis + 1 :])
        sums = _Selection.of(t, table, slots, self.axis, False).sums(t, terms, compute_type)
        return View(sums.buffer, compute_type, self.shape, View.dense(self.shape, compute_type).strides)

    def add(self, t: Trace, terms: View, table: View, along: bool) -> None:
        """table += terms, for floats. No long chain of additions, and none in a short float, is made in the table."""
        compute_type = precision(terms.dtype, table.dtype)
        if self.depth > (LONGEST_CHAIN if table.dtype in (F32, F64) else 1):
            if along or self.table[self.axis] <= self.depth:
                t.map(self.table, [(table, load(table) + load(self.sums(t, terms, compute_type)))], compute_type)
                return
            terms = self.pooled(t, terms, compute_type)
        self.write(t, terms, Epilogue.of(self.table, [(table, load(table) + RESULT)]))

    def quantized(self, t: Trace, x: Quantized) -> Quantized:
        """The picked elements, still quantized."""
        parts = x.values, x.scale, x.zero_point, x.global_scale
        values, scale, zero_point, global_scale = (self._part(t, part) for part in parts)
        group, ones = as_group("x.group", x.group, len(self.table)), [1] * (len(self.shape) - len(self.table) + 1)
        group = group and (*group[: self.axis], *ones, *group[self.axis + 1 :])
        return Quantized(values, scale, zero_point, global_scale, group)

    def _part(self, t: Trace, part: object) -> Any:
        if not isinstance(part, View) or part.size == 1:
            return part.restride((), ()) if isinstance(part, View) else part
        if part.shape[self.axis] == 1:
            return self.origin(part)
        shape = broadcast_shape(("a part of x", self.origin(part).shape), ("indices", self.indices.shape))
        self.read(t, part, Epilogue((picked := View.dense(shape, part.dtype),), (RESULT,)))
        return picked


def _picks_parts(x: Quantized, selection: _Selection, along: bool) -> bool:
    """Whether a table's scales can be picked as its values are, so that only the picked elements are decoded."""
    extent = selection.table[selection.axis]
    parts = [part for part in (x.scale, x.zero_point, x.global_scale) if isinstance(part, View) and part.size > 1]
    return not along and extent > 1 and all(part.shape[selection.axis] in (1, extent) for part in parts)


class Gather(Fusing):
    """y[a, i, b] = x[a, indices[i], b], as `np.take`. With `along`, x[a, indices[a, i, b], b], as `np.take_along_axis`.

    A negative index counts from the end. One outside the axis is an error, and then nothing is written.

    >>> import numpy as np, dnnjit as dj
    >>> dj.gather(np.float32([[1, 2], [3, 4], [5, 6]]), np.int64([2, 0]))
    array([[5., 6.],
           [1., 2.]], dtype=float32)
    """

    name = "gather"
    differentiable = ("x",)

    x: Array
    indices: Array
    axis: int = 0
    _: KW_ONLY
    along: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        table = t.operand("x", self.x, any_type=True)
        selection, dtype = _Selection.of(t, table.shape, self.indices, self.axis, self.along), table.dtype or F32
        view = output.view(selection.shape, dtype, copied_type=dtype)
        if isinstance(self.x, Quantized) and _picks_parts(self.x, selection, self.along):
            t.map(view.shape, output.stores(t, t.operand("x", selection.quantized(t, self.x)).value, view))
        else:
            selection.read(t, t.viewed(table, dtype), output.epilogue(t, RESULT, view))
        return view

    def vjp(self, wanted: tuple[str, ...], run: Run) -> tuple[Array, Backward]:
        return run(self), self.pullback(wanted, shape=tuple(self.x.shape))


class GatherBackward(Backward):
    """dx[a, j, b] = the sum of dy[a, i, b] over indices[i] == j, taken in order, for an x of `shape`.

    >>> import numpy as np, dnnjit as dj
    >>> dj.backward.gather(np.float32([1, 2, 4]), np.int64([2, 0, 2]), (3,))
    array([2., 0., 5.], dtype=float32)
    """

    forward = Gather

    indices: Array
    shape: Sequence[int]
    axis: int = 0
    _: KW_ONLY
    along: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        if not isinstance(self.shape, list | tuple) or len(self.shape) > MAX_RANK:
            raise InvalidArguments(f"shape is {describe(self.shape)}; use the shape of gather's x")
        dy, shape = t.operand("dy", self.dy), tuple(as_integer("a dimension", n, 0) for n in self.shape)
        selection, compute_type = _Selection.of(t, shape, self.indices, self.axis, self.along), precision(dy.dtype)
        if dy.shape != selection.shape:
            raise InvalidArguments(f"dy has shape {dy.shape}, but the result of gather has {selection.shape}")
        view = output.view(shape, dy.dtype or F32)
        # The caller's array is written only once the indices have passed, and a short type is rounded only once.
        direct = output.out is None and view.dtype is compute_type and not output.post_ops
        sums = view if direct else View.dense(shape, compute_type)
        t.map(shape, [(sums, lift(0.0))], compute_type)
        selection.add(t, t.viewed(dy, compute_type), sums, self.along)
        if not direct:
            t.map(shape, output.stores(t, load(sums), view))
        return view


class Scatter(Op):
    """out[a, indices[i], b] = values[a, i, b], in place: it writes what `gather` would read, and nothing else.

    Of equal indices the last counts, or with `accumulate` all are added to `out`. `values` is broadcast.

    >>> import numpy as np, dnnjit as dj
    >>> cache = np.zeros((3, 2), np.float32)
    >>> dj.scatter(np.float32([[1, 2]]), np.int64([1]), out=cache)
    array([[0., 0.],
           [1., 2.],
           [0., 0.]], dtype=float32)
    """

    name = "scatter"

    values: Array
    indices: Array
    axis: int = 0
    _: KW_ONLY
    along: bool = False
    accumulate: bool = False

    def lower(self, t: Trace, output: Output) -> View:
        table = output.out.values if isinstance(output.out, Quantized) else output.out
        if not isinstance(table, View):
            raise InvalidArguments(f"out is {describe(table)}; give the array that is written to as out=")
        if output.is_dynamic:
            raise InvalidArguments(
                "out has dynamic scales; quantize the values, and scatter their values and their scales"
            )
        values = self.values
        if table.dtype in (S32, S64) and isinstance(values, Integral):
            values = integers(t, "values", int(values))
        values = t.operand("values", values, any_type=True)
        selection = _Selection.of(t, table.shape, self.indices, self.axis, self.along)
        fitted(values, selection.shape)
        view = output.view(table.shape, table.dtype, copied_type=table.dtype)
        terms, accumulate = t.viewed(values, values.dtype or F64), as_flag("accumulate", self.accumulate)
        if accumulate and output.is_plain and table.dtype.is_float:
            selection.add(t, terms, view, self.along)
        elif accumulate and table.dtype is S64 and output.is_plain and not terms.dtype.is_float:
            selection.write(t, terms, Epilogue.of(view.shape, [(view, load_integer(view) + RESULT)]), is_whole=True)
        else:
            value = RESULT + t.operand("out", output.out, any_type=True).value if accumulate else RESULT
            selection.write(t, terms, output.epilogue(t, value, view))
        return view


class RefuseIf(Op):
    """For front ends: raises `InvalidArguments` with the message, on each call where any element is not zero.

    In a graph it is checked as an index is, before anything is written in place, though no step reads its result.

    >>> import numpy as np
    >>> refuse_if(np.int32([4, 2]) == 0, "an integer is divided by zero")
    """

    name = "refuse_if"

    condition: Array
    message: str

    def lower(self, t: Trace, output: Output) -> View:
        """A gather from a table of one element, whose index is 1, and so out of range, where any element is true."""
        condition = t.operand("condition", self.condition, any_type=True)
        index, view = View.dense((), S32), output.view((), F32)
        found = reduced("max", to_real(not_equal(condition.value, 0))) if prod(condition.shape) else lift(0.0)
        shape = condition.shape if prod(condition.shape) else ()
        t.map(shape, [(index, found)], precision(condition.dtype), tuple(range(len(shape))))
        table = t.constant(np.zeros((), np.float32))
        t.add(Indexed(table, index, (0, 0), 1, Epilogue((view,), (RESULT,)), F32, False, message=str(self.message)))
        return view


gather = function(Gather)
scatter = function(Scatter)
refuse_if = function(RefuseIf)
