"""The gradients of one operation: which are asked for, the pullback that gives them, and the function that runs it.

An operation's `vjp` reads only shapes and types, so it serves arrays, traced values and the descriptors of `plan`.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Number
from typing import NamedTuple

import numpy as np

from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import Error, InvalidArguments, Unimplemented, named_errors, shown
from dnnjit.frontends.autodiff.epilogues import float_type, natural_type, with_epilogue
from dnnjit.frontends.autodiff.saving import kept_operands, spared
from dnnjit.ops.arguments import as_tuple
from dnnjit.ops.base import Backward, Op, Run
from dnnjit.ops.convolution import Conv, is_depthwise, split_at_depthwise
from dnnjit.ops.operands import Array, Quantized, precision
from dnnjit.ops.options import as_flag
from dnnjit.ops.output import post_op_list
from dnnjit.ops.post_ops import differentiated
from dnnjit.storage import arrays
from dnnjit.storage.sparse import Sparse

Back = Callable[[Array], tuple[Array, ...]]


def _is_array(given: Array) -> bool:
    if type(given) is np.ndarray:
        return True
    return not isinstance(given, Number | np.generic | np.dtype | type) and (
        hasattr(given, "shape") or arrays.is_array(given)
    )


def _has_gradient(op: Op, name: str) -> bool:
    if name not in op.differentiable:
        return name == "post_ops"
    if hasattr(given := op.get(name), "dtype"):
        return not isinstance(given, Sparse) and float_type(given) is not None
    if isinstance(given, list | tuple):
        return name in op.lists or not op.lists
    return _is_array(given) and not isinstance(given, Quantized) and float_type(arrays.located(given)) is not None


def asked(op: Op, count: int, wrt: object) -> list[str | None]:
    """For each gradient that `back` gives, its field, or None for an array that has none. `count` came by position."""
    if wrt is None:
        return [
            name if _has_gradient(op, name) else None
            for name in op.positional[:count]
            if _is_array(given := op.get(name)) or (isinstance(given, list | tuple) and _has_gradient(op, name))
        ]
    names: list[str | None] = []
    for each in wrt if isinstance(wrt, list | tuple | range) else (wrt,):
        if isinstance(each, Integral) and not isinstance(each, bool) and -count <= int(each) < count:
            each = op.positional[int(each) % count]
        if not isinstance(each, str) or each not in op.annotations:
            raise InvalidArguments(f"wrt has {shown(each)}; use positions under {count}, or parameters' names")
        if not _has_gradient(op, each):
            floats = ", ".join(op.differentiable)
            raise InvalidArguments(f"wrt has {each}, which has no gradient; a floating-point array as {floats} has")
        names.append(each)
    return names


def checked(
    kind: type[Op], operands: Sequence[Array], options: dict[str, Array], wrt: object
) -> tuple[Op, list[str | None]]:
    """A call of an operation that has gradients, and those that are `asked` for."""
    if kind.backward is None:
        raise Unimplemented(f"{kind.name} has no gradient")
    try:
        op = kind(*operands, **options)
        names, dtype = asked(op, len(operands), wrt), op.get("out_dtype")
        for name, given in options.items():
            if op.annotations[name] is bool:
                as_flag(name, given)  # a rule may read it before any call has checked it
        if isinstance(op.out, Quantized) or (hasattr(op.out, "dtype") and not float_type(op.out)):
            raise Unimplemented("out is quantized or has an integer type, so it has no gradient; use a float type")
        if dtype is not None and not as_dtype(dtype, "out_dtype").is_float:
            raise Unimplemented(f"out_dtype is {dtype}, and an integer result has no gradient; use a float type")
        if op.get("post_ops") is not None:
            post_op_list(op.get("post_ops"))
    except Error as error:
        raise type(error)(f"vjp: {kind.name}: {error}") from None
    return op, names


def post_op_arrays(op: Op) -> list[Array]:
    """Those that have gradients, in order."""
    firsts = [
        given for step in differentiated(op.get("post_ops")) for given in step[1 : 3 if is_depthwise(step) else 2]
    ]
    return [given for given in firsts if _is_array(given) and not isinstance(given, Quantized)]


class Derived(NamedTuple):
    result: Array
    pullback: Backward | None
    wanted: tuple[str, ...]  # the fields whose gradients the pullback gives, in its order


def derive(op: Op, names: Sequence[str | None], run: Run) -> Derived:
    has_arrays = "post_ops" in names and bool(post_op_arrays(op))
    wanted = (*(name for name in op.differentiable if name in names), *(["post_ops"] if has_arrays else ()))
    if not wanted:
        return Derived(run(op), None, wanted)
    if op.dropout_of_result is None and not op.get("post_ops"):
        return Derived(*op.vjp(wanted, run), wanted)
    return Derived(*with_epilogue(op, wanted, run), wanted)


def has_depthwise(op: Op) -> bool:
    return isinstance(op, Conv) and bool(op.post_ops) and any(map(is_depthwise, post_op_list(op.post_ops)))


def _through_depthwise(op: Conv, names: Sequence[str | None]) -> tuple[Array, Back]:
    """A convolution up to its last depthwise post-op, and then that as a convolution with the rest."""
    with named_errors("vjp: conv"):
        before, parameters, after = split_at_depthwise(op.post_ops)
    natural, own = natural_type(op), [name for name in dict.fromkeys(names) if name]
    middle, first_back = differentiate(op.replace(post_ops=before, out=None, out_dtype=precision(natural)), own)
    second = op.depthwise(middle, *parameters).replace(post_ops=after)
    second = second if op.out is not None or op.out_dtype else second.replace(out_dtype=natural)
    listed = [name for name in ("w", "bias") if _is_array(x := second.get(name)) and not isinstance(x, Quantized)]
    later = [name for name in (*listed, "post_ops") if "post_ops" in names and _has_gradient(second, name)]
    result, second_back = differentiate(second, ["x", *later])

    def back(dy: Array) -> tuple[Array, ...]:
        d_middle, *others = second_back(dy)
        gradients: dict[str | None, Array] = dict(zip(own, first_back(d_middle)))
        if late := dict(zip(later, others)):
            gradients["post_ops"] = [*gradients["post_ops"], *map(late.get, listed), *late["post_ops"]]
        return tuple(map(gradients.get, names))

    return result, back


def differentiate(op: Op, names: Sequence[str | None]) -> tuple[Array, Back]:
    """Runs an operation. Also gives the function from its result's gradient to those of the named fields."""
    op = op if op.out is None or not any(names) else spared(op)
    if isinstance(op, Conv) and has_depthwise(op):
        return _through_depthwise(op, names)
    result, pullback, wanted = derive(op, names, Op.__call__)
    saved, shape = kept_operands(pullback) if pullback else None, getattr(result, "shape", None)
    lists = {name: len(op.get(name)) for name in op.lists}
    lists |= {"post_ops": len(post_op_arrays(op))} if "post_ops" in wanted else {}

    def back(dy: Array) -> tuple[Array, ...]:
        found: dict[str | None, Array] = {None: None, "post_ops": []}
        if saved:
            if shape is not None and tuple(getattr(dy, "shape", shape)) != tuple(shape):
                raise InvalidArguments(f"back: dy has shape {tuple(dy.shape)}, but {op.name} gave {tuple(shape)}")
            gradients = iter(as_tuple(_with_incoming(saved(), dy if shape is None else (dy,))()))
            for name in wanted:
                found[name] = [next(gradients) for _ in range(lists[name])] if name in lists else next(gradients)
        return tuple(map(found.get, names))

    return result, back


def _with_incoming(pullback: Backward, dy: Array) -> Backward:
    """`dy` has the gradients of some or all of the forward results."""
    takes = len(pullback.incoming)
    given = tuple(dy) if isinstance(dy, tuple) or (takes > 1 and isinstance(dy, list)) else (dy,)
    if any(extra is not None for extra in given[takes:]):
        raise Unimplemented(f"back: only the first {takes} of the results can have a gradient; give None for the rest")
    return pullback.replace(**dict(zip(pullback.incoming, given)))
