"""Any operation, with its gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from numbers import Integral, Number
from typing import Any

import numpy as np

from dnnjit.api import arrays, dispatch
from dnnjit.api.arguments import as_tuple, overlap, physical, rebuilt
from dnnjit.api.backward.epilogues import natural_type, with_epilogue
from dnnjit.api.backward.rules import Call, Pullback, Rule, float_type, rule_of
from dnnjit.api.backward.saving import copied, is_mutable, kept
from dnnjit.api.dispatch import named_errors
from dnnjit.api.images import conv
from dnnjit.api.memory import Memory
from dnnjit.api.movement import reorder
from dnnjit.api.primitive import Primitive, plan
from dnnjit.api.sparse import Sparse
from dnnjit.core.desc import Desc
from dnnjit.core.dtypes import as_dtype
from dnnjit.core.errors import Error, InvalidArguments, Unimplemented, shown
from dnnjit.ops.backward.elementwise import differentiated
from dnnjit.ops.convolution import is_depthwise, split_at_depthwise
from dnnjit.ops.epilogue import post_op_list
from dnnjit.ops.operands import Quantized, precision

_INNER_DROPOUT = ("attention",)  # it acts inside these, so their own rules take it


def _is_array(given: Any) -> bool:
    if type(given) is np.ndarray:
        return True
    return not isinstance(given, Number | np.generic | np.dtype | type) and (
        hasattr(given, "shape") or arrays.is_array(given)
    )


def _has_gradient(found: Rule, name: str, given: Any) -> bool:
    if name not in found.differentiable:
        return name == "post_ops"
    if hasattr(given, "dtype"):
        return not isinstance(given, Sparse) and float_type(given) is not None
    if isinstance(given, list | tuple):
        return name != "scales"
    return (
        _is_array(given) and not isinstance(given, Quantized | Sparse) and float_type(arrays.located(given)) is not None
    )


def _bind(found: Rule, operands: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(found.positional, operands))
    arguments = {**found.defaults, **given, **options}
    if len(operands) > len(found.positional):
        raise InvalidArguments(f"it takes {', '.join(found.positional)} by position, but got {len(operands)} operands")
    if arguments.keys() != found.names or not given.keys().isdisjoint(options):
        for problem, names in (
            ("it has no parameter", arguments.keys() - found.names),
            ("it lacks", found.names - arguments.keys()),
            ("it was twice given", given.keys() & options.keys()),
        ):
            if names:
                raise InvalidArguments(f"{problem} {', '.join(sorted(names))}")
    return arguments


def _asked(found: Rule, operands: Sequence[Any], arguments: dict[str, Any], wrt: Any) -> list[str | None]:
    """For each gradient that `back` gives, its parameter. None stands for an array that has no gradient."""
    if wrt is None:
        return [
            name if _has_gradient(found, name, given) else None
            for name, given in zip(found.positional, operands)
            if _is_array(given) or (isinstance(given, list | tuple) and _has_gradient(found, name, given))
        ]
    names: list[str | None] = []
    for each in wrt if isinstance(wrt, list | tuple | range) else (wrt,):
        if isinstance(each, Integral) and not isinstance(each, bool) and -len(operands) <= int(each) < len(operands):
            each = found.positional[int(each) % len(operands)]
        if not isinstance(each, str) or each not in arguments:
            raise InvalidArguments(f"wrt has {shown(each)}; use positions under {len(operands)}, or parameters' names")
        if not _has_gradient(found, each, arguments[each]):
            floats = ", ".join(found.differentiable)
            raise InvalidArguments(f"wrt has {each}, which has no gradient; a floating-point array as {floats} has")
        names.append(each)
    return names


def _memory(given: Any) -> Any:
    return arrays.located(given._leaves[1] if isinstance(given, Memory) else given)


def _spared(arguments: dict[str, Any]) -> dict[str, Any]:
    """With a copy of each operand that `out` would overwrite. The pullback reads it after the forward pass."""
    out, recording = arguments["out"], dispatch.recorder()

    def spare(given: Any) -> Any:
        if not is_mutable(given) or not is_mutable(out):
            return given
        if hasattr(recording, "nodes"):
            is_hit = recording.may_share(*(physical(recording.lift(each).view) for each in (given, out)))
            return reorder(given) if is_hit else given
        return copied(given) if overlap(_memory(given), _memory(out)) else given

    return {name: given if name == "out" else rebuilt(given, spare, (Quantized,)) for name, given in arguments.items()}


def _derive(
    op: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any], wrt: Any, apply: Callable[..., Any]
) -> tuple[Any, Pullback | None, dict[str, Any], list[str | None], tuple[str, ...]]:
    """The result, its pullback, the arguments by name, the gradients asked for, and those that the pullback gives."""
    found = rule_of(op)
    try:
        arguments = _bind(found, operands, options)
        names = _asked(found, operands, arguments, wrt)
        out, dtype = arguments.get("out"), arguments.get("out_dtype")
        if isinstance(out, Quantized) or (hasattr(out, "dtype") and not float_type(out)):
            raise Unimplemented("out is quantized or has an integer type, so it has no gradient; use a float type")
        if dtype is not None and not as_dtype(dtype, "out_dtype").is_float:
            raise Unimplemented(f"out_dtype is {dtype}, and an integer result has no gradient; use a float type")
        has_arrays = "post_ops" in names and bool(post_op_arrays(arguments))
    except Error as error:
        raise type(error)(f"vjp: {op.__name__}: {error}") from None
    wanted = (*(name for name in found.differentiable if name in names), *(["post_ops"] if has_arrays else ()))
    if not wanted:
        return apply(op, **arguments), None, arguments, names, wanted
    if out is not None and apply is _run:
        arguments = _spared(arguments)
    drop, post_ops = None if op.__name__ in _INNER_DROPOUT else arguments.get("dropout"), arguments.get("post_ops")
    if drop is None and (post_ops is None or not post_op_list(post_ops)):
        result, pullback = found.derive(Call(op, arguments, wanted, apply))
    else:
        result, pullback = with_epilogue(op, found, arguments, wanted, apply, drop)
    return result, pullback, arguments, names, wanted


def post_op_arrays(arguments: dict[str, Any]) -> list[Any]:
    """Those that have gradients, in order."""
    steps = differentiated(arguments["post_ops"])
    firsts = [given for step in steps for given in step[1 : 3 if is_depthwise(step) else 2]]
    return [given for given in firsts if _is_array(given) and not isinstance(given, Quantized)]


def _run(op: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    return op(*operands, **options)


def _has_depthwise(op: Any, options: dict[str, Any]) -> bool:
    chain = options.get("post_ops")
    return op is conv and isinstance(chain, list | tuple) and any(map(is_depthwise, post_op_list(chain)))


def _through_depthwise(op: Any, operands: Sequence[Any], options: dict[str, Any], wrt: Any) -> tuple[Any, Any]:
    """A convolution up to its last depthwise post-op, and then that as a convolution with the rest."""
    found = rule_of(op)
    with named_errors("vjp: conv"):
        arguments = _bind(found, operands, options)
        names = _asked(found, operands, arguments, wrt)
        arguments = arguments if arguments["out"] is None else _spared(arguments)
        before, (w, bias, stride, padding), after = split_at_depthwise(arguments["post_ops"])
    natural, is_typed = natural_type(op, found, arguments), arguments["out"] is not None or arguments["out_dtype"]
    own = [name for name in dict.fromkeys(names) if name]
    first = {"post_ops": before, "out": None, "out_dtype": precision(natural)}
    middle, first_back = vjp(op, wrt=own, **arguments | first)
    second = {"x": middle, "w": w, "bias": bias, "stride": stride, "padding": padding, "dilation": 1, "post_ops": after}
    second |= {"groups": max(1, middle.shape[1]), **({} if is_typed else {"out_dtype": natural})}
    listed = [name for name in ("w", "bias") if _is_array(second[name]) and not isinstance(second[name], Quantized)]
    later = [name for name in (*listed, "post_ops") if "post_ops" in names and _has_gradient(found, name, second[name])]
    result, second_back = vjp(op, wrt=["x", *later], **arguments | second)

    def back(dy: Any) -> tuple[Any, ...]:
        d_middle, *others = second_back(dy)
        gradients: dict[str | None, Any] = dict(zip(own, first_back(d_middle)))
        if late := dict(zip(later, others)):
            gradients["post_ops"] = [*gradients["post_ops"], *map(late.get, listed), *late["post_ops"]]
        return tuple(map(gradients.get, names))

    return result, back


def _leading(dy: Any, takes: int) -> Sequence[Any]:
    """The gradients that a pullback takes, from those of all results."""
    given = tuple(dy) if isinstance(dy, tuple) or (takes > 1 and isinstance(dy, list)) else (dy,)
    if any(extra is not None for extra in given[takes:]):
        raise Unimplemented(f"back: only the first {takes} of the results can have a gradient; give None for the rest")
    return (*given, *[None] * takes)[:takes]


def _arranged(names: Sequence[str | None], counts: dict[str, int | None], given: Any) -> tuple[Any, ...]:
    """From the pullback's order to the caller's. `counts` has the length of each gradient that is a list."""
    gradients = iter(as_tuple(given))
    found: dict[str | None, Any] = {None: None, "post_ops": []}
    for name, count in counts.items():
        found[name] = next(gradients) if count is None else [next(gradients) for _ in range(count)]
    return tuple(found[name] for name in names)


def vjp(op: Callable[..., Any], *operands: Any, wrt: Any = None, **options: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`op(*operands, **options)`, and `back`, which takes the result's gradient to those of the operands.

    `back(dy)` gives a tuple with one gradient for each positional array (None for one that is not floating-point), or
    for the positions and names in `wrt`. A gradient has its operand's shape and type. `back` keeps its own copy of the
    values that it needs, so later writes do not change it. `op` may also be a function from `compile`.

    >>> import numpy as np, dnnjit as dj
    >>> y, back = dj.vjp(dj.matmul, np.float32([[1, 2]]), np.float32([[3], [4]]), post_ops=["relu"])
    >>> y, back(np.float32([[1]]))[0]
    (array([[11.]], dtype=float32), array([[3., 4.]], dtype=float32))
    """
    if hasattr(op, "partitions"):
        return import_module("dnnjit.api.backward.tape").graph_vjp(op, operands, options, wrt)
    if _has_depthwise(op, options):
        return _through_depthwise(op, operands, options, wrt)
    result, pullback, arguments, names, wanted = _derive(op, operands, options, wrt, _run)
    if pullback is None:
        return result, lambda dy: _arranged(names, {}, ())
    backward, held, keywords, takes, unread = pullback
    preserved = kept(([None if i in unread else each for i, each in enumerate(held)], list(keywords.values())))
    shapes, option_names = [each if i in unread else None for i, each in enumerate(held)], list(keywords)
    shape, is_single = getattr(result, "shape", None), takes == 1 and not isinstance(result, tuple)
    arrange = None
    if names != list(wanted) or "arrays" in wanted or "post_ops" in wanted:
        lists: dict[str, Any] = {
            "arrays": arguments.get("arrays"),
            "post_ops": "post_ops" in wanted and post_op_arrays(arguments),
        }
        arrange = partial(_arranged, names, {name: len(lists[name]) if name in lists else None for name in wanted})

    def back(dy: Any) -> Any:
        values, settings = preserved()
        saved = [stand_in if value is None else value for value, stand_in in zip(values, shapes)]
        options = dict(zip(option_names, settings))
        if not is_single:
            given = backward(*_leading(dy, takes), *saved, **options)
        elif getattr(dy, "shape", shape) == shape or tuple(dy.shape) == tuple(shape or ()):
            given = backward(dy, *saved, **options)
        else:
            raise InvalidArguments(f"back: dy has shape {tuple(dy.shape)}, but {op.__name__} gave {tuple(shape or ())}")
        return arrange(given) if arrange else given if type(given) is tuple else (given,)

    return result, back


def _described(op: Callable[..., Any], *operands: Any, **options: Any) -> Desc | tuple[Desc, ...]:
    results = plan(op, *operands, **options).results
    return results if len(results) > 1 else results[0]


def backward_primitive(op: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any], wrt: Any) -> Primitive:
    """The same rule, run on descriptors."""
    if _has_depthwise(op, options):
        raise Unimplemented("conv: with a depthwise post-op, the backward pass is two primitives; use vjp")
    result, pullback, *_ = _derive(op, operands, options, wrt, _described)
    if pullback is None:
        raise InvalidArguments(f"{op.__name__}: no positional operand is a floating-point array; name one in wrt")
    incoming = result[: pullback.takes] if isinstance(result, tuple) else (result,)
    incoming = (*incoming, *[None] * pullback.takes)[: pullback.takes]
    return plan(pullback.op, *incoming, *pullback.saved, **pullback.options)
