"""Rewrites a product of narrow operands in VNNI groups, which the ordinary kernels take with a dot instruction."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import F32, F64, S32, DType
from dnnjit.core.view import View, round_up
from dnnjit.core.vnni import LANE_BITS, in_vnni_groups, value_offset
from dnnjit.expr.node import Expr, walk
from dnnjit.expr.primitives import as_f64, bits, to_integer, to_real
from dnnjit.ir.dots import PLAIN, Dot
from dnnjit.ir.epilogue import RESULT, Epilogue, load, load_integer, with_result
from dnnjit.ir.families import Nest
from dnnjit.ir.integers import is_byte, magnitude, mentions, with_sum

EXACT_IN_F32, EXACT_IN_S32 = 1 << 24, (1 << 31) - 1
_EXACT_STEPS = ("result", "load", "const", "add", "sub", "lt", "select")


def choose_dot(
    schedule: Schedule, a: View, b: View, k_size: int, suits: Callable[[Dot], bool] = lambda dot: True
) -> Dot | None:
    """The quickest dot instruction that `suits` the caller, and is exact for these operands over `k_size` terms."""
    dots = list(filter(suits, schedule.target.dots))
    if not (is_byte(a.dtype) and is_byte(b.dtype)):
        fitting = [dot for dot in dots if (dot.a, dot.b) == (a.dtype, b.dtype) and dot.a.is_float]
        return next(filter(schedule.trusts, fitting), None)
    if k_size * 255 * magnitude(b.dtype) > EXACT_IN_S32 or k_size * 255 > EXACT_IN_F32:
        return None
    largest = min(magnitude(b.dtype), getattr(b.buffer.constant, "magnitude", None) or magnitude(b.dtype))
    integers = [dot for dot in dots if not (dot.a.is_float or value_offset(b.dtype, dot.b))]
    exact = [dot for dot in integers if not dot.limit or largest <= dot.limit]
    # Among equally quick instructions, one that takes A as it is needs no compensation.
    exact.sort(key=lambda dot: (-dot.group_size, value_offset(a.dtype, dot.a) != 0))
    return next(filter(schedule.trusts, exact), PLAIN)


@dataclass(frozen=True)
class Padded:
    """A dense copy with zeros at the end of one axis. For constants it is made once."""

    axis: int
    extent: int
    order: tuple[int, ...]

    def allocate(self, source: View) -> View:
        shape = [self.extent if axis == self.axis else n for axis, n in enumerate(source.shape)]
        return View.dense(shape, source.dtype, self.order)

    def fill(self, source: View, laid: View) -> list[Nest]:
        own = source.shape[self.axis]
        zeros = laid.slice(self.axis, own, self.extent - own)
        return [Nest.copy(source, laid.slice(self.axis, 0, own)), Nest.fill(zeros, 0.0)]

    def restore(self, laid: View, source: View) -> list[Nest]:
        return [Nest.copy(laid.slice(self.axis, 0, source.shape[self.axis]), source)]


def vnni_operand(schedule: Schedule, view: View, axis: int, operand: DType, contiguous: bool) -> View:
    """`axis` in VNNI groups.

    It is copied first if it needs padding with zeros, or has gaps and must be `contiguous`.
    """
    count, extent, axis = LANE_BITS // operand.bits, view.shape[axis], axis % view.rank
    has_gaps = view.strides[axis] != view.dtype.size and count > 1
    if extent % count or (has_gaps and (contiguous or not view.strides[axis])):
        shape = [n if other == axis or view.strides[other] else 1 for other, n in enumerate(view.shape)]
        source = view.restride(shape, view.strides)
        order = [*(other for other in view.order if other != axis), axis] if contiguous else view.order
        copy = schedule.lay_out(source, Padded(axis, round_up(extent, count), tuple(order)))
        view = copy.broadcast([*view.shape[:axis], copy.shape[axis], *view.shape[axis + 1 :]])
    return in_vnni_groups(view, axis, operand)


@dataclass(frozen=True)
class Sums:
    """Weights summed over some axes, which are kept with extent 1. For constants it is done once."""

    axes: tuple[int, ...]
    dtype: DType

    def allocate(self, source: View) -> View:
        return View.dense([1 if axis in self.axes else n for axis, n in enumerate(source.shape)], self.dtype)

    def fill(self, source: View, laid: View) -> list[Nest]:
        if not source.size:
            return [Nest.fill(laid, 0.0, self.dtype)]
        return [Nest.reduce("sum", source, laid, self.dtype, self.axes)]

    def restore(self, laid: View, source: View) -> list[Nest]:
        return []


def sums_type(terms: int) -> DType:
    """The narrowest float that holds a sum of `terms` bytes exactly."""
    return F32 if terms * 255 <= EXACT_IN_F32 else F64


def summed(schedule: Schedule, view: View, axes: range) -> View:
    """The view summed over `axes`, which are kept with extent 1. What the view broadcasts is summed only once."""
    kept = [n if view.strides[axis] or axis in axes else 1 for axis, n in enumerate(view.shape)]
    layout = Sums(tuple(axes), sums_type(prod(view.shape[axis] for axis in axes)))
    sums = schedule.lay_out(view.restride(kept, view.strides), layout)
    return sums.broadcast([1 if axis in axes else n for axis, n in enumerate(view.shape)])


def integer_sum(schedule: Schedule, a: DType, dot: Dot, b: View, axes: range) -> Expr:
    """The s32 sum, from the bits of a kernel's f32 lanes.

    Where the instruction takes `a` with the other sign, its values are shifted by an offset. The compensation subtracts
    that offset times the sum of `b` over the `axes`.
    """
    if not (offset := value_offset(a, dot.a)):
        return bits(RESULT)
    return bits(RESULT) - to_integer(load(summed(schedule, b, axes)) * offset, LANE_BITS)


def is_raw(epilogue: Epilogue) -> bool:
    """Whether it stores integer sums as they are."""
    return epilogue.values == (RESULT,) and epilogue.outputs[0].dtype is S32


def _only_picks(epilogue: Epilogue) -> bool:
    """Whether each s32 result is its sum or a whole constant, as after a relu."""
    nodes = walk(epilogue.values)
    are_whole = all(node.payload in range(-128, 128) for node in nodes if node.op == "const")
    is_choice = all(node.op in ("lt", "select") and RESULT in node.args[-2:] for node in nodes if node.args)
    leaves = {node.op for node in nodes if not node.args}
    return epilogue.outputs[0].dtype is S32 and are_whole and is_choice and leaves - {"const"} == {"result"}


def in_f64(epilogue: Epilogue, total: Expr) -> Epilogue | None:
    """Rewrites an epilogue of a few exact steps, such as a bias and a relu, to compute in f64 inside an f32 kernel."""
    stores = epilogue.stores()
    nodes = walk(value for _, value in stores)
    if any(node.op not in _EXACT_STEPS or (node.op == "load" and node.payload.dtype.bits > 32) for node in nodes):
        return None
    if any(node.op in ("add", "sub", "select") and all(arg.op == "const" for arg in node.args[-2:]) for node in nodes):
        return None  # a step on constants alone has no operand to make it f64

    def widened(node: Expr) -> Expr | None:
        if node.op == "load":
            return as_f64(node if node.payload.dtype.is_float else load_integer(node.payload))
        return as_f64(total) if node is RESULT else None

    return epilogue.rewritten(widened)


def with_integer_sums(
    schedule: Schedule, epilogue: Epilogue, compute_type: DType, total: Expr, plan: Callable[[Epilogue], None]
) -> None:
    """Calls `plan` with an epilogue whose RESULT is `total`, an `integer_sum`."""
    if _only_picks(epilogue):
        plan(with_result(epilogue, total))
    elif compute_type is F32:
        plan(with_sum(epilogue, as_f64(total), to_real(total)))
    elif (widened := in_f64(epilogue, total)) is not None:
        plan(widened)
    else:  # f64 takes twice the registers, so a longer epilogue is a pass of its own
        sums = View.dense(epilogue.shape, S32, epilogue.outputs[0].order)
        plan(Epilogue.of(epilogue.shape, [(sums, total)]))
        schedule.add(Nest(with_result(epilogue, load(sums)), compute_type))


def with_sums(epilogue: Epilogue, leaf: Expr, sums: Callable[[], View]) -> Epilogue:
    """The epilogue with `leaf`, an operand's sum for zero points, read from memory. It is computed only if used."""
    return with_result(epilogue, as_f64(load(sums())), leaf) if mentions(epilogue, leaf) else epilogue
