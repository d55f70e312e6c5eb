"""A product for each group of rows, as in a mixture of experts, and its gradients."""

from dataclasses import KW_ONLY

import numpy as np

from dnnjit.core.errors import InvalidArguments
from dnnjit.core.view import View
from dnnjit.ir.epilogue import RESULT, Epilogue, load, with_result
from dnnjit.ir.families import Contraction
from dnnjit.ir.segments import SegmentProduct
from dnnjit.ops.base import Backward, Fusing, Names, function
from dnnjit.ops.contractions import check_math_modes, each_gradient, product_types
from dnnjit.ops.gradients import aimed, incoming, place, store_sums, unread_factors
from dnnjit.ops.integers import epilogue_type, factor, scaled_sum, summing_type
from dnnjit.ops.operands import Array, Scaled, Trace, fitted, float_precision
from dnnjit.ops.output import Output

__all__ = ["grouped_matmul"]


class GroupedMatmul(Fusing):
    """a[rows of group g] @ b[g] + bias[g], for a (rows, K) and b (groups, K, N), as in a mixture of experts.

    `offsets[g]` is the end row of group g. It is read when the kernel runs, so new sizes compile nothing.

    >>> import numpy as np, dnnjit as dj
    >>> dj.grouped_matmul(np.float32([[1], [2], [3]]), np.float32([[[10]], [[0]], [[100]]]), np.int32([2, 2, 3]))
    array([[ 10.],
           [ 20.],
           [300.]], dtype=float32)
    """

    name = "grouped_matmul"
    differentiable = ("a", "b", "bias")

    a: Array
    b: Array
    offsets: Array
    bias: Array = None
    _: KW_ONLY
    fpmath: str | None = None
    accumulation: str | None = None

    def lower(self, t: Trace, output: Output) -> View:
        check_math_modes(self.fpmath, self.accumulation)
        a, b = t.operand("a", self.a), t.operand("b", self.b)
        if len(a.shape) != 2 or len(b.shape) != 3 or a.shape[1] != b.shape[1] or (a.shape[0] and not b.shape[0]):
            raise InvalidArguments(f"a is {a.shape} and b is {b.shape}; use (rows, K) and (groups, K, N)")
        offsets = t.integer_vector("offsets", self.offsets, b.shape[0], "an offset")
        (dtype, compute_type), (groups, _, columns), value = product_types(a, b), b.shape, RESULT
        bias = self.bias
        if bias is not None:
            bias = t.viewed(t.operand("bias", bias), compute_type)
            fitted(t.operand("bias", bias), (groups, columns))
            value += load(bias.broadcast((groups, columns)).insert(1))
        view = output.view((a.shape[0], columns), dtype)
        epilogue = Epilogue.of((groups, *view.shape), output.stores(t, value, view))
        if (first := factor(t, a, [1])) and (second := factor(t, b, [1])):
            placed = first.placed(lambda view: view.slice(1, 0, 1)), second.placed(lambda view: view.slice(1, 0, 1))
            epilogue, compute_type = with_result(epilogue, scaled_sum(*placed, a.shape[1])), epilogue_type(epilogue)
            rows, (weights, scales, run) = first.values, Scaled(second.values)
        else:
            compute_type = summing_type(t, compute_type, a, b)
            rows, (weights, scales, run) = t.viewed(a, compute_type), t.scaled_matrix(b, compute_type)
        t.add(
            Contraction(rows.broadcast((groups, *a.shape)), weights, epilogue, compute_type, scales, offsets, run=run)
        )
        return view


class GroupedMatmulBackward(Fusing, Backward):
    """(da, db, dbias) as for `matmul`, group by group. An empty group's gradients are 0.

    >>> import numpy as np, dnnjit as dj
    >>> a, b = np.float32([[1], [2], [4]]), np.ones((2, 1, 1), np.float32)
    >>> dj.backward.grouped_matmul(a, a, b, np.int32([2, 3]), wrt=("b",))[0].ravel()
    array([ 5., 16.], dtype=float32)
    """

    forward = GroupedMatmul

    a: Array
    b: Array
    offsets: Array
    bias: Array = None
    _: KW_ONLY
    wrt: Names = None

    def lower(self, t: Trace, output: Output) -> tuple[View, ...]:
        dy = incoming(t, self.dy, GroupedMatmul(self.a, self.b, self.offsets, self.bias).infer().shape)
        a, b = t.operand("a", self.a), t.operand("b", self.b)
        ends = t.integer_vector("offsets", self.offsets, b.shape[0], "an offset")
        compute_type, (groups, _, columns) = float_precision(a.dtype, b.dtype, dy.dtype), b.shape
        rows = t.viewed(dy, compute_type)

        def of_a(output: Output) -> View:
            return GroupedMatmul(rows, t.viewed(b, compute_type).mT, ends).lower(t, aimed(t, output, a))

        def of_b(output: Output) -> View:
            view = place(output, b)
            t.add(SegmentProduct(t.viewed(a, compute_type), rows, ends, output.epilogue(t, RESULT, view), compute_type))
            return view

        def of_bias(output: Output) -> View:
            ones, sums = t.constant(np.ones((), compute_type.numpy)), View.dense((groups, 1, columns), compute_type)
            t.add(
                SegmentProduct(ones.broadcast((a.shape[0], 1)), rows, ends, Epilogue((sums,), (RESULT,)), compute_type)
            )
            return store_sums(t, output, [(t.operand("bias", self.bias), load(sums.at(1, 0)))], (groups, columns))[0]

        return each_gradient(
            self.wrt, output, {"a": of_a, "b": of_b} | ({} if self.bias is None else {"bias": of_bias})
        )

    @property
    def unread(self) -> tuple[str, ...]:
        return (*unread_factors(self.wrt, "a", "b"), "bias")


grouped_matmul = function(GroupedMatmul)
