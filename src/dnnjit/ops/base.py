"""An operation as one object, and the public function that is made from its class.

A subclass of `Op` declares its parameters as fields, as a dataclass does, and its docstring is the function's. An
instance is one call. Its operands may be arrays, traced values, descriptors, or the views that `lower` takes.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, ParamSpec, Self, TypeAlias, cast, dataclass_transform

from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.view import View
from dnnjit.ops.operands import Array, Dropout, DTypeLike, PostOps, Quantized, Trace
from dnnjit.ops.output import Output

Results: TypeAlias = View | tuple[View, ...]
Names: TypeAlias = str | Sequence[str] | None
Run: TypeAlias = "Callable[[Op], Array]"  # evaluates an operation: on arrays, on traced values or on descriptors
Parameters = ParamSpec("Parameters")


class Outputs(tuple[Array, ...]):
    """All that a call writes: `out`, the field that its operation calls `written`, and perhaps a scratchpad.

    Where there is only `out`, that stands in its place.
    """


def split_outputs(outputs: Array) -> Outputs:
    return Outputs((*outputs, None, None)[:3] if isinstance(outputs, Outputs) else (outputs, None, None))


def written_arrays(outputs: Array) -> list[Array]:
    """The first stands for `out`. Some may be None."""
    out, other, scratchpad = split_outputs(outputs)
    scales = (out.scale, out.zero_point) if isinstance(out, Quantized) and out.dynamic else ()
    others = other.values() if type(other) is dict else other if type(other) is list else [other]
    masks = (each.mask if isinstance(each, Dropout) else each for each in others)
    return [out.values if isinstance(out, Quantized) else out, *scales, *masks, scratchpad]


class Router:
    """`call(callee, outputs, *arguments)` takes every call. `dispatch` sets it, to native code where it can."""

    __slots__ = ("call",)
    call: Callable[..., Array]


router = Router()
KINDS: dict[str, "type[Op]"] = {}  # by name


@dataclass_transform()
class _Fields:
    """A dataclass's fields, without the code that it would compile for each of a hundred classes."""

    annotations: ClassVar[dict[str, object]] = {}  # of all fields, the positional ones first
    positional: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[dict[str, object]] = {}

    def __init_subclass__(cls) -> None:
        fields: tuple[dict[str, object], dict[str, object]] = {}, {}
        for base in reversed(cls.__mro__[: cls.__mro__.index(_Fields)]):
            is_keyword = False
            for name, annotation in inspect.get_annotations(base).items():
                is_keyword |= annotation is KW_ONLY
                if annotation is not KW_ONLY and getattr(annotation, "__origin__", None) is not ClassVar:
                    fields[is_keyword][name] = annotation
        last = {name: fields[1].pop(name) for name in ("post_ops", "out", "out_dtype") if name in fields[1]}
        cls.positional, cls.annotations = tuple(fields[0]), fields[0] | fields[1] | last
        cls.defaults = {name: getattr(cls, name) for name in cls.annotations if hasattr(cls, name)}

    def __init__(self, *operands: object, **options: object) -> None:
        given, names = dict(zip(self.positional, operands)), self.annotations.keys()
        self.__dict__ = {**self.defaults, **given, **options}
        if len(operands) > len(given):
            raise InvalidArguments(f"it takes {', '.join(given)} by position, but got {len(operands)} operands")
        if vars(self).keys() != names or not given.keys().isdisjoint(options):
            problems = {
                "it has no parameter": vars(self).keys() - names,
                "it lacks": names - vars(self).keys(),
                "it was twice given": given.keys() & options.keys(),
            }
            raise InvalidArguments(next(f"{text} {', '.join(sorted(own))}" for text, own in problems.items() if own))

    @classmethod
    def of(cls, fields: dict[str, object]) -> Self:
        """With no check of the names."""
        made = object.__new__(cls)
        made.__dict__ = fields
        return made

    def replace(self, **changes: object) -> Self:
        return self.of(vars(self) | changes)

    def map(self, change: Callable[[Array], Array], names: Iterable[str] | None = None) -> Self:
        """With the fields that are named, or all, changed."""
        own = vars(self)
        return self.of(own | {name: change(own[name]) for name in (self.annotations if names is None else names)})

    def get(self, name: str | None) -> Array:
        """A field, or None where this operation has none of that name."""
        return self.__dict__.get(name or "")


class Op(_Fields):
    name: ClassVar[str]
    written: ClassVar[str | None] = None  # the field, beside `out`, whose arrays it writes
    descriptions: ClassVar[tuple[str, ...]] = ()  # the fields in which a `Desc` is an option, and stands for no operand
    takes_images: ClassVar[bool] = False  # so a first operand of the layout "any" is channels-last
    prefers_channels_last: ClassVar[bool] = False  # for its result, where a graph is free to choose
    moves_memory: ClassVar[bool] = False  # it sets its result's layout, and may copy between host and device
    prefers_numpy_nibbles: ClassVar[bool] = False  # torch has no 4-bit type, so such a result is then a NumPy array

    differentiable: ClassVar[tuple[str, ...]] = ()  # the fields that have gradients
    backward: ClassVar["type[Backward] | None"] = None
    saves_result: ClassVar[bool] = False  # whether the gradients need the result, as it was before any post-op
    lists: ClassVar[tuple[str, ...]] = ()  # those of them that are lists of operands
    typed_by: ClassVar[tuple[str, ...]] = ()  # the fields that decide the result's type, if not all required operands
    selectors: ClassVar[tuple[str, ...]] = ()  # the fields that only choose, and so pass no gradient on

    _: KW_ONLY
    out: Array = None

    _arguments: ClassVar[tuple[str, ...]]  # the fields that a call passes after its outputs
    _function: ClassVar["Callable[..., Array] | None"]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._arguments = tuple(name for name in cls.annotations if name not in ("out", cls.written))
        cls._function = None
        if "name" in vars(cls):
            KINDS.setdefault(cls.name, cls)

    def __reduce__(self) -> Reduced:
        return as_call("op_named", self.name, vars(self))

    def lower(self, t: Trace, output: Output) -> Results:
        """Checks the call, and adds to `t` the forms that compute it into `output`. It sees views, and never data."""
        raise NotImplementedError

    def infer(self) -> View:
        """Checks the call, and gives a view with the shape and type of its first result."""
        results = self.lower(Trace(), Output())
        return results[0] if isinstance(results, tuple) else results

    def vjp(self, wanted: tuple[str, ...], run: Run) -> "tuple[Array, Backward]":
        """The result, and the operation that takes its gradient to those of the `wanted` fields.

        A rule reads only shapes and types. Post-ops, and the dropout just before them, are not its concern.
        """
        return run(self), self.pullback(wanted)

    def pullback(self, wanted: tuple[str, ...], **saved: object) -> "Backward":
        """`backward`, without its incoming gradients. It gets the fields that the two share, and what is `saved`."""
        if (backward := self.backward) is None:
            raise Unimplemented(f"{self.name} has no gradient")
        own, first = vars(self) | {"wrt": wanted}, self.differentiable[0]
        fields = {name: own[name] for name in backward.annotations if name in own}
        fields |= {
            name: None for name in (*backward.incoming, "out", "out_dtype", "post_ops") if name in backward.annotations
        }
        if first not in fields:  # a gradient has its operand's type
            fields["out_dtype"] = getattr(own[first], "dtype", "f32")
        return backward.of(backward.defaults | fields | saved)

    def as_arguments(self) -> tuple[list[Array], dict[str, Array]]:
        """The operands and the options that would make it, without those that have their defaults."""
        options = {name: self.get(name) for name in self.annotations if name not in self.positional}
        options = {name: value for name, value in options.items() if value is not self.defaults.get(name, self)}
        return [*map(self.get, self.positional)], options

    @property
    def label(self) -> str:
        """What reports call it."""
        return self.name

    @property
    def output(self) -> Output:
        """A plan or a graph may have set a fresh result's `_layout` or `_order`, which are no fields."""
        dropout = self.get("dropout") if self.written == "dropout" else None
        output = Output(self.out, self.get("out_dtype"), self.get("post_ops"), dropout, order=self.get("_order"))
        return output if self.get("_layout") is None else output.like(self.get("_layout"))

    @property
    def dropout_of_result(self) -> Dropout | None:
        return self.get("dropout") if self.written == "dropout" else None

    @property
    def counters(self) -> list[Array]:
        """The seed and the offset of its random draws."""
        dropout = self.get("dropout")
        return [dropout.seed, dropout.offset] if isinstance(dropout, Dropout) else []

    @property
    def outputs(self) -> Array:
        other = self.written and self.__dict__[self.written]
        return self.out if other is None else Outputs((self.out, other))

    @property
    def arguments(self) -> list[Array]:
        return [*map(vars(self).__getitem__, self._arguments)]

    @classmethod
    def bound(cls, outputs: Array, arguments: Sequence[Array]) -> Self:
        """The inverse of `outputs` and `arguments`."""
        out, other, _ = split_outputs(outputs)
        return cls.of(dict(zip(cls._arguments, arguments), out=out) | ({cls.written: other} if cls.written else {}))

    def prepared(self) -> Self:
        """As it is to be run, where that differs from how it was called."""
        return self

    def public(self, result: Array) -> Array:
        """What the caller gets, from the arrays of `lower`'s results."""
        return result

    def __call__(self) -> Array:
        op = self.prepared()
        return op.public(router.call(type(op), op.outputs, *op.arguments))


class Typed(Op):
    _: KW_ONLY
    out_dtype: DTypeLike = None


class Fusing(Typed):
    _: KW_ONLY
    post_ops: PostOps = None


class Backward(Typed):
    """Gives the gradients of `forward`'s operands: one alone, or a tuple in the order of `wrt`."""

    forward: ClassVar["type[Op] | None"] = None
    incoming: ClassVar[tuple[str, ...]] = ("dy",)  # the fields for the gradients of the forward results

    dy: Array

    def __init_subclass__(cls) -> None:
        if forward := vars(cls).get("forward"):
            cls.name, forward.backward = f"backward.{forward.name}", cls
        super().__init_subclass__()

    @property
    def unread(self) -> tuple[str, ...]:
        """The saved fields that need no copy, since only their shapes and types are read."""
        return ()


def function(kind: Callable[Parameters, Op]) -> Callable[Parameters, Array]:
    """An operation's public function. It makes no object, unless the class overrides `prepared` or `public`."""
    cls = cast(type[Op], kind)
    if cls._function is None:
        *package, name = f"dnnjit.{cls.name}".split(".")
        keywords = [field for field in cls.annotations if field not in cls.positional]
        outputs = f"out if {cls.written} is None else _Outputs((out, {cls.written}))" if cls.written else "out"
        body = f"_router.call(_cls, {outputs}, {', '.join(cls._arguments)})"
        if (cls.prepared, cls.public) != (Op.prepared, Op.public):
            body = f"_cls.of({{{', '.join(f'{field!r}: {field}' for field in cls.annotations)}}})()"
        scope: dict[str, Any] = {"__name__": ".".join(package), "_router": router, "_cls": cls, "_Outputs": Outputs}
        exec(f"def {name}({', '.join([*cls.positional, '*', *keywords])}): return {body}", scope)
        made = scope[name]
        made.__defaults__ = tuple(cls.defaults[field] for field in cls.positional if field in cls.defaults)
        made.__kwdefaults__ = {field: cls.defaults[field] for field in keywords if field in cls.defaults}
        made.__doc__, made.__annotations__, made.op = cls.__doc__, dict(cls.annotations), cls
        cls._function = made
    return cast(Callable[Parameters, Array], cls._function)


def op_of(given: object) -> type[Op]:
    """The class of a public function."""
    kind = given.__dict__.get("op") if inspect.isfunction(given) else None
    if not (isinstance(kind, type) and issubclass(kind, Op)):
        raise InvalidArguments(f"op is {shown(given)}; use one of dnnjit's operations, such as dj.matmul")
    return kind
