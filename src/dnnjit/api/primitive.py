"""oneDNN's create-once, run-many level."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from dnnjit.api import arrays, dispatch
from dnnjit.api.arguments import Arguments, as_tuple, leaves, physical, rebuilt
from dnnjit.api.dispatch import Capture, named_errors
from dnnjit.api.engine import Engine, Stream, current_device
from dnnjit.api.memory import Memory
from dnnjit.api.planning import Operation, Outputs, trace_call
from dnnjit.api.sparse import Sparse
from dnnjit.compiler import kernels
from dnnjit.compiler.constants import Packed
from dnnjit.compiler.program import Bound, schedule
from dnnjit.core.desc import Desc
from dnnjit.core.errors import Error, InvalidArguments, Unimplemented, shown
from dnnjit.core.view import Buffer, Shape, View
from dnnjit.jit import disk, llvm
from dnnjit.ops.epilogue import Output, view_of
from dnnjit.ops.operands import Dropout, Quantized, Trace
from dnnjit.ops.options import describe
from dnnjit.runtime.native import runtime

# What a run-time dimension is tried as, so that every kernel that it can need is compiled at once.
MIDDLE_SIZES = range(65, 256)
TRIAL_SIZES = (*range(64, 0, -1), *MIDDLE_SIZES, *(int(256 * 1.2**i) for i in range(32)))
MOST_TRIAL_KERNELS = 48  # past these, further ones are compiled on first need
MOST_TRIAL_STEPS = 1000  # launches in all trials: past these, the middle sizes would take seconds, and are left out
_IMAGES = ("conv", "deconv", "pool", "resample", "lrn", "batch_norm", "group_norm")


class Candidate(NamedTuple):
    impl: str
    refused: str | None  # why; None for the one that runs


@dataclass(frozen=True)
class _Hole:
    """Stands for an operand in an operation's arguments."""

    number: int


def _is_operand(given: Any) -> bool:
    return isinstance(given, Desc | Packed | Memory | Quantized | Sparse) or (
        arrays.is_array(given) and not arrays.is_scalar(given)
    )


def _has_desc(given: Any) -> bool:
    return any(isinstance(leaf, Desc) for leaf in leaves(given))


def _check(name: str, expected: Any, given: Any) -> None:
    """`expected` is an operand's `Desc`, alone or in a `Quantized`, or a list of such."""
    if isinstance(expected, Quantized):
        if not isinstance(given, Quantized):
            raise InvalidArguments(f"{name} is {describe(given)}, but the plan has a Quantized; give its scale too")
        _check(name, expected.values, given.values)
    elif isinstance(expected, list):
        if not isinstance(given, list | tuple) or len(given) != len(expected):
            raise InvalidArguments(f"{name} is {describe(given)}, but the plan has a list of {len(expected)}")
        for i, pair in enumerate(zip(expected, given)):
            _check(f"{name}[{i}]", *pair)
    elif expected is not None and (given is not None or 0 not in expected.shape):  # None may stand for no elements
        fits = isinstance(given, View) and given.rank == expected.ndim and given.dtype.numpy == expected.dtype
        if not fits or any(n not in (None, m) for n, m in zip(expected.shape, given.shape)):
            found = f"{given.shape} in {given.dtype}" if isinstance(given, View) else describe(given)
            raise InvalidArguments(f"{name} is {found}, but the plan has {expected}")


def _desc_of(given: Any) -> Any:
    if isinstance(given, Quantized):
        return Quantized(_desc_of(given.values), None)
    if isinstance(given, list | tuple):
        return [_desc_of(item) for item in given]
    if isinstance(given, Desc | Memory):
        return given if isinstance(given, Desc) else given.desc
    view = Arguments().convert(given) if not isinstance(given, View) else given
    if not isinstance(view, View):
        return None
    if view.buffer.blocked:
        return view.buffer.blocked.desc
    if view.buffer.constant:
        return Desc(view.shape, view.dtype, "any")
    return Desc(view.shape, view.dtype, [abs(stride) // view.dtype.size for stride in view.strides])


def _on_device(forms: Sequence[Any], external: set[Buffer], operands: Arguments) -> Any:
    is_remote = current_device() or any(arrays.engine_of(s[1]) for s in operands.sources if isinstance(s, tuple))
    return import_module("dnnjit.api.devices").planned(forms, external, operands) if is_remote else None


@dataclass(frozen=True)
class _Template:
    """A call with holes for its operands. It holds no array, since the memo keeps it alive."""

    describe: Callable[..., Any]
    arguments: Sequence[Any]
    descs: Sequence[Any]
    positional: int  # how many of the holes are positional operands
    open: Sequence[int]  # the holes that the plan has no data for
    out: Any

    def filled(self, given: Sequence[Any], bound: Sequence[Any], check: bool = False) -> Sequence[Any]:
        """The arguments that the planned function itself would pass."""
        every = [*range(self.positional), *(n for n in self.open if n >= self.positional)]
        if len(given) not in (len(every), len(self.open)):
            counts = " or ".join(map(str, sorted({len(every), len(self.open)})))
            raise InvalidArguments(f"the plan takes {counts} operands, but got {len(given)}")
        values = list(bound)
        for i, (number, operand) in enumerate(zip(every if len(given) == len(every) else self.open, given)):
            if check:
                _check(f"operand {i}", self.descs[number], operand)
            values[number] = operand
        return rebuilt(self.arguments, lambda a: values[a.number] if isinstance(a, _Hole) else a)

    def __call__(self, t: Trace, output: Output, given: Sequence[Any], bound: Sequence[Any]) -> Any:
        out_dtype, post_ops, *rest = self.filled(given, bound, check=True)
        output = replace(output, dtype=out_dtype, post_ops=post_ops)
        if self.out is not None and (output.out is not None or isinstance(self.out, Quantized)):
            _check("out", self.out, output.out)
        elif self.out is not None:
            output = output.like(self.out)
        return self.describe(t, output, *rest)


class Primitive:
    """An operation, checked and compiled for its operands. It is made by `plan`, and many threads may call it.

    A call gives every positional operand, or only those that were planned as a `Desc`. The others keep the arrays
    that `plan` was given, which are read afresh each time.
    """

    def __init__(
        self, op: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any], impl: str = ""
    ) -> None:
        self._recipe, holes = (op, tuple(operands), options), list[Any]()

        def hole(operand: Any) -> _Hole:
            holes.append(operand)
            return _Hole(len(holes) - 1)

        options = dict(options)
        out, self._dropout = options.pop("out", None), options.get("dropout")
        if op.__name__ == "dropout" and options.get("mask") is not None:  # written, so it is no operand
            self._dropout = Dropout(None, None, None, options.pop("mask"))
        marked = [hole(a) if any(map(_is_operand, leaves(a))) else a for a in operands]
        positional, layout = len(holes), {"layout": options.pop("layout")} if "layout" in options else {}
        if op.__name__ == "reorder" and len(operands) > 1 and isinstance(operands[1], Desc):
            marked[1], positional = holes.pop(), 1
        options = {name: rebuilt(a, lambda x: hole(x) if _is_operand(x) else x) for name, a in options.items()}
        try:
            operation, _, arguments = op(*marked, **{**options, **layout, "out": Capture()})
        except TypeError as error:
            raise InvalidArguments(f"plan: {error}") from None

        self.name = operation.name
        self._assemble = operation.assemble and partial(operation.assemble, arguments)
        with named_errors(self.name), llvm.LOCK:
            holes = [rebuilt(a, partial(self._chosen, i), into=Quantized) for i, a in enumerate(holes)]
            self._out = None if out is None or _has_desc(out) else out
            self._bound = tuple(None if _has_desc(operand) else operand for operand in holes)
            unbound = [i for i, operand in enumerate(self._bound) if operand is None]
            out = rebuilt(out, partial(self._chosen, 0), into=Quantized)
            if (out_desc := _desc_of(out)) is None and out is not None:
                raise InvalidArguments(f"out is {describe(out)}; use an array or a Desc")
            descs = [_desc_of(operand) for operand in holes]
            template = _Template(
                operation.describe, Arguments().convert(arguments), descs, positional, unbound, out_desc
            )
            varies = any(isinstance(leaf, Desc) and None in leaf.shape for leaf in leaves(holes))
            self._operation = Operation(self.name, template, varies, impl=impl)
            self._kernels: dict[kernels.Loaded, None] = {}
            # A run-time dimension may have to equal another operand's, or an option.
            extents = [n for d in leaves(descs) if isinstance(d, Desc) for n in d.shape] + [*leaves(arguments)]
            sizes = (*TRIAL_SIZES, *sorted({n for n in extents if type(n) is int and n > 0}), TRIAL_SIZES[0])
            self._open = [holes[i] for i in unbound]
            self._compile(self._open, out, sizes if varies else (1,))
            self.descs: tuple[Any, ...] = (
                *rebuilt(descs, lambda d: d.values if isinstance(d, Quantized) else d),
                *self._results,
            )
            kernels.trim()
            if impl and all(launch.name != impl for launch in self._example.schedule.launches):
                raise Unimplemented(f"impl is {shown(impl)}, which cannot serve this call; use one of its `candidates`")

    def _chosen(self, number: int, given: Any) -> Any:
        """For "any", the fastest layout: channels-last for images, else row-major."""
        if not isinstance(given, Desc) or not given.is_any:
            return given
        return Desc(given.shape, given.dtype, "axb" if self.name in _IMAGES and not number and given.ndim else None)

    def _compile(self, described: Sequence[Any], out: Any, sizes: Sequence[int]) -> None:
        """Plan at each size, and keep what the queries tell of the first."""

        def sized(size: int, given: Any) -> Any:
            if not isinstance(given, Desc):
                return given
            return view_of(given.resolved([size if n is None else n for n in given.shape]))

        shapes, steps, self._scratchpad = list[list[Shape]](), 0, 0
        for turn, size in enumerate(sizes, 1):
            if steps > MOST_TRIAL_STEPS and size in MIDDLE_SIZES:
                continue
            walked, fit = Arguments(), partial(sized, size)
            outputs = Outputs((rebuilt(walked.convert(out), fit, into=Quantized), walked.convert(self._dropout)))
            arguments = [
                None,
                None,
                rebuilt(walked.convert(described), fit, into=Quantized),
                walked.convert(self._bound),
            ]
            with suppress(*([Error] if shapes or turn < len(sizes) else [])):  # not every size suits every operation
                trace, result = trace_call(self._operation, outputs, arguments)
                views = as_tuple(result)
                found = [leaf for leaf in leaves([outputs, arguments, views]) if isinstance(leaf, View)]
                external = {*trace.embedded, *(physical(view).buffer for view in found)}
                program = _on_device(trace.forms, external, walked)
                bound = Bound.of(schedule([] if program else trace.forms, self._operation.steady, self._operation.impl))
                self._kernels |= {kernel: None for kernel, _ in bound.calls}
                steps += len(bound.calls)
                if not shapes:
                    self._example, self._program, self._results = bound, program, [_desc_of(view) for view in views]
                shapes.append([view.shape for view in views])
                self._scratchpad = max(self._scratchpad, bound.workspace(external))
            if len(self._kernels) > MOST_TRIAL_KERNELS or (len(shapes) > 1 and self._program):
                break
        if len(shapes) > 1:
            varying = [[ns[0] if len(set(ns)) == 1 else None for ns in zip(*seen)] for seen in zip(*shapes)]
            self._results = [Desc(shape, d.dtype, d.tag or None) for shape, d in zip(varying, self._results)]
            self._results[0] = out if isinstance(out, Desc) else self._results[0]

    def __call__(self, *operands: Any, out: Any = None, scratchpad: Any = None, stream: Stream | None = None) -> Any:
        if stream is not None and not isinstance(stream, Stream):
            raise InvalidArguments(f"{self.name}: stream is a {type(stream).__name__}; use a Stream")
        outputs = self._out if out is None else out
        if scratchpad is not None or self._dropout is not None:
            outputs = Outputs((outputs, self._dropout, scratchpad))
        if stream is None or (stream.queue is None and not current_device()):
            result = dispatch.call(self._operation, outputs, None, None, operands, self._bound)
        else:
            with stream:
                result = dispatch.call(self._operation, outputs, None, None, operands, self._bound)
        return result if self._assemble is None else self._assemble(result)

    @property
    def results(self) -> tuple[Desc, ...]:
        """The descriptors of what a call gives: the last of `descs`."""
        return tuple(self._results)

    @property
    def impl(self) -> str:
        """The kernel that does most of the work, and its instruction set."""
        return str((self._program or self._example.schedule).impl)

    @property
    def engine(self) -> Engine:
        """That which it was compiled for: its operands', or the stream's in which it was planned."""
        return Engine(self._program.device.kind, self._program.device.index) if self._program else Engine()

    @property
    def candidates(self) -> list[Candidate]:
        return [Candidate(self.impl, None), *(Candidate(*refusal) for refusal in self._example.schedule.refused)]

    def next_impl(self) -> "Primitive | None":
        """The same call on the next of the default plan's `candidates` that can serve it. None after the last."""
        op, operands, options = self._recipe
        first = plan(op, *operands, **options) if self._operation.impl else self
        names = list(dict.fromkeys(candidate.impl.partition(":")[0] for candidate in first.candidates))
        for name in names[names.index(self._operation.impl) + 1 if self._operation.impl in names else 1 :]:
            with suppress(Unimplemented):
                return plan(op, *operands, impl=name, **options)
        return None

    @property
    def scratchpad_size(self) -> int:
        """The bytes that `scratchpad=` needs, at the planned layouts and threads."""
        return self._scratchpad

    def assembly(self) -> str:
        """On a device, the kernels' source."""
        if self._program:
            return "\n".join(map(self._program.device.listing, self._program.launches))
        planned = self._example.schedule
        with llvm.LOCK:
            return "\n".join(
                llvm.assembly(str(kernels.trace(launch.spec, planned.target, kernel.baked)), planned.target.machine)
                for launch, (kernel, _) in zip(planned.launches, self._example.calls)
            )

    def cache_blob(self) -> bytes:
        """Its machine code, for `plan(..., cache_blob=)` in another process. Load only blobs that you trust."""
        return disk.to_blob([runtime().compiled, *(kernel.compiled for kernel in self._kernels)])

    def backward(self, wrt: Any = None) -> "Primitive":
        """The primitive that gives the gradients that `vjp` would, as one of `dnnjit.backward`'s operations.

        It takes the result's gradient and then what that operation needs of the forward pass, which `descs` lists.
        """
        return import_module("dnnjit.api.vjp").backward_primitive(*self._recipe, wrt)

    def __repr__(self) -> str:
        return f"Primitive({self.name}, {self.impl})"

    def __reduce__(self) -> tuple[Any, ...]:
        op, operands, options = self._recipe
        return partial(plan, impl=self._operation.impl, **options), (op, *operands)


def plan(
    op: Callable[..., Any], *operands: Any, cache_blob: bytes | None = None, impl: str | None = None, **options: Any
) -> Primitive:
    """Check and compile `op(*operands, **options)` now, to run later. Any array, `out` too, may be a `Desc`.

    `impl` names one of the `candidates`, to run in place of that which is estimated to be the quickest.

    >>> import numpy as np, dnnjit as dj
    >>> layer = dj.plan(dj.matmul, dj.Desc((None, 2), "f32"), dj.pack(np.float32([[1], [10]])))
    >>> layer(np.float32([[1, 2], [3, 4]]))
    array([[21.],
           [43.]], dtype=float32)
    """
    if not str(getattr(op, "__module__", "")).startswith("dnnjit.api.") or "out" not in (
        getattr(op, "__kwdefaults__", None) or ()
    ):
        raise InvalidArguments(f"plan: op is {shown(op)}; use one of dnnjit's operations, such as dj.matmul")
    if cache_blob is not None and not isinstance(cache_blob, bytes):
        raise InvalidArguments(f"plan: cache_blob is a {type(cache_blob).__name__}; use what cache_blob() returned")
    if not isinstance(impl, str | None):
        raise InvalidArguments(f"plan: impl is {shown(impl)}; use a name from a Primitive's `candidates`")
    with llvm.LOCK, disk.offered(cache_blob or b""):
        runtime()
        return Primitive(op, operands, options, (impl or "").partition(":")[0])
