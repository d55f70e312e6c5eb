"""Fuzzers of the public functions' arguments."""

import inspect
from functools import cache

import numpy as np
from support.arrays import guarded

import dnnjit as dj
from fuzzing import seeds
from fuzzing.mutations import anything, brief, each_leaf, is_plain, mutated, resized
from fuzzing.seeds import Call


@cache
def operations():
    return [*seeds.FORWARD, *seeds.backward_calls()]


@cache
def _object_calls():
    return [(name, call) for name, calls in seeds.object_calls().items() for call in calls]


def _fresh(value):
    return each_leaf(value, lambda x: x.copy() if type(x) is np.ndarray else x)


def _spoilt(draw, call, may_add=True):
    """With one or two arguments changed, or given where the call had left them out."""
    function, (arguments, options) = call.function, _fresh([list(call.arguments), call.options])
    parameters = list(inspect.signature(function).parameters.values())[len(arguments) :] if may_add else []
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for _ in range(draw.choice((1, 1, 1, 2))):
        place = draw.choice([*range(len(arguments)), *options] * 2 + list(defaults))
        if isinstance(place, int):
            arguments[place] = mutated(draw, arguments[place])
        elif place == "out" and place not in options:  # an operand, so that they overlap
            options[place] = arguments[0] if draw.random() < 0.4 else mutated(draw, arguments[0])
        else:
            options[place] = mutated(draw, options.get(place, defaults.get(place)))
    return Call(function, arguments, options)


def _text(call, name=None):
    name = name or "backward." * ("backward" in call.function.__module__) + call.function.__name__
    return f"{name}({brief(call.arguments)}, {brief(call.options)})"


def _on_guard_pages(call):
    """Each plain array ends where a read or a write past it would end the process."""
    copies = {}

    def moved(x):
        if not (is_plain(x) and x.flags.carray and x.flags.owndata):
            return x
        return copies.setdefault(id(x), guarded(x))

    return Call(call.function, *each_leaf([call.arguments, call.options], moved))


def _made(call):
    """A refused call must leave `out` as it was."""
    out = call.options.get("out")
    before = out.tobytes() if type(out) is np.ndarray and out.size < 10**5 else None
    try:
        return call.function(*call.arguments, **call.options)
    except dj.Error:
        assert before is None or out.tobytes() == before, "a refused call wrote to out"
        raise
    except TypeError:
        if call.function is not dj.export or not any(call.arguments[0] is own for own in (int, len)):
            raise
        raise dj.InvalidArguments("the error is the exported function's own") from None


@cache
def _result(number):
    return _made(Call(*_fresh(list(operations()[number]))))


def calls(draw):
    call = operations()[number := draw.randrange(len(operations()))]
    if "out" not in call.options and draw.random() < 0.3 and type(result := _result(number)) is np.ndarray:
        call = call._replace(options=call.options | {"out": np.full_like(result, 77)})
    call = _on_guard_pages(_spoilt(draw, call))
    return _text(call), lambda: _made(call)


def sizes(draw):
    function, *given = draw.choice(operations())
    call = _on_guard_pages(Call(function, *resized(draw, _fresh(given))))
    return _text(call), lambda: _made(call)


def _planned(draw, call):
    def described(x):
        if type(x) is not np.ndarray or draw.random() < 0.3:
            return x
        shape = [None if draw.random() < 0.02 else n for n in x.shape]
        return dj.Desc(shape, x.dtype, draw.choice((None, "any")))

    operands = [described(x) for x in call.arguments]
    primitive = dj.plan(call.function, *operands, **call.options)
    given = [x for x, operand in zip(call.arguments, operands) if isinstance(operand, dj.Desc)]
    primitive(*(mutated(draw, x) if draw.random() < 0.2 else x for x in given))
    return primitive.backward()


def _differentiated(draw, call):
    wrt = draw.choice((None, None, None, [0], anything(draw)))
    result, back = dj.vjp(call.function, *call.arguments, **{"wrt": wrt, **call.options})
    return back(mutated(draw, result) if draw.random() < 0.5 else result)


def _compiled(draw, call):
    if draw.random() < 0.5:
        return dj.compile(lambda: call.function(*call.arguments, **call.options))()
    return dj.compile(call.function)(*call.arguments, **call.options)


def _verbosely(draw, call):
    with dj.config(verbose="all"):
        return _made(call)


def transforms(draw):
    """The same calls, through `plan`, `vjp` and `compile`, and with a log."""
    way = draw.choice((_planned, _differentiated, _compiled, _verbosely))
    call = draw.choice(seeds.FORWARD if way is _differentiated else operations())
    is_resized = draw.random() < 0.2
    call = Call(call.function, *resized(draw, _fresh(list(call[1:])))) if is_resized else _spoilt(draw, call)
    return f"{way.__name__[1:]} {_text(call)}", lambda: way(draw, call)


def objects(draw):
    name, call = draw.choice(_object_calls())
    call = _spoilt(draw, call, may_add=False)
    return _text(call, f"{name}.{getattr(call.function, '__name__', '')}"), lambda: _made(call)
