"""What happens between an operation's own result and memory: dropout, post-ops, quantization and the one rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import F32, S64, DType, as_dtype
from dnnjit.core.errors import InvalidArguments, one_of
from dnnjit.core.memory import check_addressable, check_size
from dnnjit.core.view import Shape, View
from dnnjit.expr.activations import ACTIVATIONS, activation
from dnnjit.expr.node import COMPARISON_OPS, Expr, X, number, rewrite, substitute, walk
from dnnjit.expr.primitives import equal, maximum, minimum, not_equal, select, to_real
from dnnjit.ir.blocked import logical_view, memory_of
from dnnjit.ir.epilogue import Epilogue, Store, load
from dnnjit.ir.families import Nest
from dnnjit.ops.dropout import masked, stochastic_rounding
from dnnjit.ops.operands import Operand, PostOps, Quantized, Trace, fitted
from dnnjit.ops.options import as_flag, as_real, describe
from dnnjit.ops.scales import Rounding, write_dynamic

MAX_POST_OPS = 32
MAX_FORMULA_NODES = 1000
STOCHASTIC = "stochastic_round"

BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "min": minimum,
    "max": maximum,
    "ge": lambda a, b: to_real(a >= b),
    "gt": lambda a, b: to_real(a > b),
    "le": lambda a, b: to_real(a <= b),
    "lt": lambda a, b: to_real(a < b),
    "eq": lambda a, b: to_real(equal(a, b)),
    "ne": lambda a, b: to_real(not_equal(a, b)),
}
_CONDITIONS = (*COMPARISON_OPS, "and", "or", "xor", "not")
_NOT_FOR_USERS = ("shl", "shr")


def prelu(x: Expr, slope: Expr) -> Expr:
    return select(x < 0, x * slope, x)


def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
    return select(not_equal(condition, 0), a, b)


def unary(algorithm: object, x: Expr, alpha: object = None, beta: object = None) -> Expr:
    """An eltwise algorithm by name, or a user's formula of `X`."""
    if not isinstance(algorithm, Expr):
        alpha, beta = (p if p is None else as_real(name, p) for name, p in (("alpha", alpha), ("beta", beta)))
        return activation(one_of("algorithm", algorithm, ACTIVATIONS), x, alpha, beta)
    if alpha is not None or beta is not None:
        raise InvalidArguments("a formula takes no alpha or beta; write the numbers into it")
    return substitute(_checked(algorithm), X, x)


def _checked(formula: Expr) -> Expr:
    """A user's formula with its conditions and reals kept apart: a condition counts as 1 or 0, and the reverse."""
    if len(nodes := walk([formula])) > MAX_FORMULA_NODES:
        raise InvalidArguments(f"the formula has {len(nodes)} operations; at most {MAX_FORMULA_NODES} are allowed")

    def as_number(node: Expr) -> Expr:
        return to_real(node) if node.op in _CONDITIONS else node

    def typed(node: Expr) -> Expr:
        if node.op in _NOT_FOR_USERS:
            raise InvalidArguments("a formula works on reals, which have no shifts; multiply by a power of two")
        tests = len(node.args) if node.op in _CONDITIONS[4:] else int(node.op in ("select", "to_real"))
        args = [a if a.op in _CONDITIONS else not_equal(a, 0) for a in node.args[:tests]]
        return Expr(node.op, (*args, *map(as_number, node.args[tests:])), node.payload)

    return as_number(rewrite([formula], typed)[0])


def view_of(desc: Desc) -> View:
    """A fresh buffer in a layout."""
    return logical_view(desc, memory_of(desc)) if desc.is_blocked else desc.physical()


@dataclass(frozen=True)
class Output:
    """The keywords that every operation takes."""

    out: Any = None
    dtype: object = None
    post_ops: PostOps = None
    dropout: object = None
    layout: Desc | None = None  # of a fresh result
    order: Shape | None = None  # of a fresh result's axes, where a graph chooses it
    # Where `out` has dynamic scales, the operation writes a temporary, and its rounding waits here for `finish`.
    postponed: list[Rounding] = field(default_factory=list, compare=False)

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.out, Quantized) and as_flag("out.dynamic", self.out.dynamic)

    @property
    def is_plain(self) -> bool:
        """Whether the value is stored as it is."""
        return not self.post_ops and self.dropout is None and not isinstance(self.out, Quantized)

    def like(self, desc: Desc) -> "Output":
        if self.dtype is not None and as_dtype(self.dtype, "out_dtype").numpy != desc.dtype:
            raise InvalidArguments(f"out_dtype is {self.dtype}, but the result's Desc is {desc}; give only one of them")
        return replace(self, dtype=desc.dtype, layout=None if desc.is_any else desc)

    def view(self, shape: Shape, dtype: DType, order: Shape | None = None, copied_type: DType | None = None) -> View:
        """Where the result goes. `dtype` and `order` are those of a fresh one."""
        asked = None if self.dtype is None else as_dtype(self.dtype, "out_dtype")
        if self.out is None and self.layout is not None:
            view = view_of(self.layout.resolved(shape))
            if view.offset or view.overlaps_itself:
                raise InvalidArguments(f"{self.layout} has an offset or shared elements; give a Memory of it as out=")
        elif self.out is None:
            view = View.dense(shape, asked or dtype, self.order or order)
        else:
            view = self.out.values if isinstance(self.out, Quantized) else self.out
            if not isinstance(view, View) or view.buffer.constant:
                raise InvalidArguments(f"out is {describe(view)}; use a writeable array")
            if view.shape != shape:
                raise InvalidArguments(f"out has shape {view.shape}, but the result has {shape}")
            if asked not in (None, view.dtype):
                raise InvalidArguments(f"out has type {view.dtype}, but out_dtype is {asked}; give only one of them")
        check_size(view.buffer.nbytes, f"the result of shape {shape}", is_local=False)
        check_addressable(view)
        if view.dtype is S64 and (view.dtype is not copied_type or self.post_ops):
            raise InvalidArguments(f"a result cannot have type {view.dtype}; use f32 or s32")
        return View.dense(shape, F32, view.order) if self.is_dynamic else view

    def stores(self, t: Trace, value: Expr, view: View) -> list[Store]:
        """The stores that take `value` to `view`, which comes first."""
        others: list[Store] = []
        if self.dropout is not None:
            value, others = masked(t, self.dropout, value, view)
        value, rounding = self.unrounded(t, value, self.out.values if self.is_dynamic else view)
        if self.is_dynamic:
            self.postponed.extend([rounding] if rounding else [])
            return [(view, value), *others]
        if isinstance(self.out, Quantized):
            scale, zero_point = t.quantization("out", self.out, view.shape)
            value = value / scale if zero_point is None else value / scale + zero_point
        return [(view, rounding(value) if rounding else value), *others]

    def unrounded(self, t: Trace, value: Expr, view: View) -> tuple[Expr, Rounding | None]:
        """The value after the post-ops, and the rounding that the last one may ask for: it follows `out`'s scale."""
        post_ops, rounding = post_op_list(self.post_ops), None
        if post_ops and isinstance(name := post_ops[-1][0], str) and name == STOCHASTIC and len(post_ops[-1]) == 2:
            rounding = stochastic_rounding(t, post_ops.pop()[1], view)
        for post_op in post_ops:
            value = self._post_op(t, post_op, value, view)
        return value, rounding

    def finish(self, t: Trace, result: Any) -> Any:
        """The operation's result, after dynamic scales are computed from it."""
        if not self.is_dynamic:
            return result
        first, *others = result if isinstance(result, tuple) else [result]
        if first.buffer is self.out.values.buffer:
            raise InvalidArguments("this operation computes no scales; give out's, or quantize its result")
        value, last = load(first), t.forms[-1] if t.forms else None
        if isinstance(last, Nest) and last.epilogue.outputs == (first.broadcast(first.shape),):
            ((_, formula),) = last.epilogue.stores()
            value = formula if formula.op == "load" else value  # a mere copy is not made
        write_dynamic(t, value, self.out, *self.postponed[:1])
        return (self.out.values, *others) if isinstance(result, tuple) else self.out.values

    def epilogue(self, t: Trace, value: Expr, view: View) -> Epilogue:
        return Epilogue.of(view.shape, self.stores(t, value, view))

    def _post_op(self, t: Trace, post_op: Sequence[object], value: Expr, view: View) -> Expr:
        name, *args = post_op

        def operands(*labels: str) -> list[Expr]:
            if len(args) != len(labels):
                raise InvalidArguments(f"the post-op {name!r} is written ({name!r}, {', '.join(labels)})")
            return [fitted(t.operand(f"the {name} post-op's {label}", a), view.shape) for label, a in zip(labels, args)]

        if not isinstance(name, Expr):
            one_of("a post-op", name, [*ACTIVATIONS, *BINARY, "prelu", "select", "sum", STOCHASTIC])
        if name == STOCHASTIC:
            raise InvalidArguments(f"the post-op {name!r} comes last, and is written ({name!r}, seed)")
        if name in BINARY:
            return BINARY[name](value, *operands("operand"))
        if name == "prelu":
            return prelu(value, *operands("slopes"))
        if name == "select":
            other, condition = operands("other", "condition")
            return choose(condition, value, other)
        if len(args) > (3 if name == "sum" else 2):
            raise InvalidArguments(f"the post-op {describe(name)} has too many parameters")
        return self._sum(value, view, *args) if name == "sum" else unary(name, value, *args)

    def _sum(self, value: Expr, view: View, scale: object = 1, zero_point: object = 0, dtype: object = None) -> Expr:
        if self.out is None:
            raise InvalidArguments("the sum post-op adds out's old values; give out=")
        if self.is_dynamic:
            raise InvalidArguments("the sum post-op adds out's old values, which new scales would change; use add")
        scale, zero_point = as_real("sum's scale", scale), as_real("sum's zero point", zero_point)
        stored = view.dtype if dtype is None else as_dtype(dtype, "sum's type")
        if stored.size != view.dtype.size:
            raise InvalidArguments(f"sum's type is {stored}, but out is {view.dtype}; use a type of the same size")
        old = load(replace(view, dtype=stored))
        old = old - number(zero_point) if zero_point else old
        return value if scale == 0 else value + (old if scale == 1 else old * number(scale))


def post_op_list(post_ops: PostOps) -> list[Sequence[Any]]:
    """Each post-op as a name or formula, followed by its parameters."""
    if post_ops is None:
        return []
    if not isinstance(post_ops, list | tuple):
        raise InvalidArguments(f"post_ops is {describe(post_ops)}; use a list, such as ['relu', ('add', other)]")
    if len(post_ops) > MAX_POST_OPS:
        raise InvalidArguments(f"there are {len(post_ops)} post-ops; at most {MAX_POST_OPS} are allowed")
    return [item if isinstance(item, list | tuple) and item else [item] for item in post_ops]


def order_like(first: Operand, rank: int) -> Shape:
    """The axes of a fresh result, outermost first: the first operand's order, under any axes that it lacks."""
    extra = rank - len(first.shape)
    return (*range(extra), *(axis + extra for axis in first.order))
