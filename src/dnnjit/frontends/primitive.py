"""oneDNN's create-once, run-many level."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dnnjit.compiler import kernels
from dnnjit.compiler.constants import Packed
from dnnjit.compiler.context import Context
from dnnjit.compiler.graph import Overlaps, memory_in
from dnnjit.compiler.pipeline import Pipeline
from dnnjit.core.desc import Desc
from dnnjit.core.errors import Error, InvalidArguments, Unimplemented, named_errors, shown
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.view import Shape, View
from dnnjit.frontends.eager.invocation import pipeline_of
from dnnjit.jit import disk, llvm
from dnnjit.ops.arguments import as_tuple, leaves, rebuilt
from dnnjit.ops.base import Names, Op, Outputs, op_of, router, split_outputs
from dnnjit.ops.functions import KINDS
from dnnjit.ops.operands import Array, Quantized
from dnnjit.ops.options import describe
from dnnjit.ops.output import view_of
from dnnjit.runtime.native import runtime
from dnnjit.storage import arrays
from dnnjit.storage.arguments import Arguments
from dnnjit.storage.engine import Engine, Stream, current_device
from dnnjit.storage.memory import Memory
from dnnjit.storage.sparse import Sparse

if TYPE_CHECKING:
    from dnnjit.backends.gpu.program import DeviceProgram

# What a run-time dimension is tried as, so that every kernel that it can need is compiled at once.
MIDDLE_SIZES = range(65, 256)
TRIAL_SIZES = (*range(64, 0, -1), *MIDDLE_SIZES, *(int(256 * 1.2**i) for i in range(32)))
MOST_TRIAL_KERNELS = 48  # past these, further ones are compiled on first need
MOST_TRIAL_STEPS = 1000  # launches in all trials: past these, the middle sizes would take seconds, and are left out


class Candidate(NamedTuple):
    impl: str
    refused: str | None  # why; None for the one that runs


@dataclass(frozen=True)
class _Hole:
    """Stands for an operand in an operation's arguments."""

    number: int


def _is_operand(given: object) -> bool:
    return isinstance(given, Desc | Packed | Memory | Quantized | Sparse) or (
        arrays.is_array(given) and not arrays.is_scalar(given)
    )


def _has_desc(given: object) -> bool:
    return any(isinstance(leaf, Desc) for leaf in leaves(given))


def _check(name: str, expected: Array, given: Array) -> None:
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
        if hasattr(given, "view") and isinstance(given.view, View):  # a traced value
            given = given.view
        given = given if isinstance(given, View) else Arguments().convert(given)
        fits = isinstance(given, View) and given.rank == expected.ndim and given.dtype.numpy == expected.dtype
        if not fits or any(n not in (None, m) for n, m in zip(expected.shape, given.shape)):
            found = f"{given.shape} in {given.dtype}" if isinstance(given, View) else describe(given)
            raise InvalidArguments(f"{name} is {found}, but the plan has {expected}")


def _desc_of(given: object) -> Any:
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


@dataclass(frozen=True, eq=False)
class _Template:
    """An operation with holes for its operands. It holds no array, since the memo keeps it alive."""

    op: Op
    descs: Sequence[Array]
    positional: int  # how many of the holes are positional operands
    open: Sequence[int]  # the holes that the plan has no data for
    out: Array  # its `Desc`, alone or in a `Quantized`

    @property
    def name(self) -> str:
        return self.op.label

    def bound(self, outputs: Array, arguments: Sequence[Array]) -> Op:
        """A call's arguments are the operands that it gives, and those that the plan has."""
        (given, values), (out, written, _) = map(list, arguments), split_outputs(outputs)
        every = [*range(self.positional), *(n for n in self.open if n >= self.positional)]
        if len(given) not in (len(every), len(self.open)):
            counts = " or ".join(map(str, sorted({len(every), len(self.open)})))
            raise InvalidArguments(f"the plan takes {counts} operands, but got {len(given)}")
        for i, (number, operand) in enumerate(zip(every if len(given) == len(every) else self.open, given)):
            _check(f"operand {i}", self.descs[number], operand)
            values[number] = operand
        op = rebuilt(self.op, lambda a: values[a.number] if isinstance(a, _Hole) else a)
        op = op.replace(out=out, **({op.written: written} if op.written else {}))
        if self.out is not None and (out is not None or isinstance(self.out, Quantized)):
            _check("out", self.out, out)
        elif self.out is not None:
            op = op.replace(_layout=self.out)
        return op


def _with_holes(kind: type[Op], operands: Sequence[Array], options: dict[str, Array]) -> tuple[Op, list[Array], int]:
    """The operation with a hole for each operand, those operands, and how many of them came by position."""
    holes: list[Array] = []

    def hole(operand: Array) -> _Hole:
        holes.append(operand)
        return _Hole(len(holes) - 1)

    def whole(given: Array) -> Array:
        if isinstance(given, Op):
            return given.map(whole, given.positional)
        return hole(given) if any(map(_is_operand, leaves(given))) else given

    try:
        op = kind(*operands, **options)
    except InvalidArguments as error:
        raise InvalidArguments(f"plan: {kind.name}: {error}") from None
    skipped, first = {"out", kind.written, *kind.descriptions}, kind.positional[: len(operands)]
    op, count = op.map(whole, [name for name in first if name not in skipped]), len(holes)
    names = [name for name in (*first, *options) if name not in skipped]
    op = op.map(lambda given: rebuilt(given, lambda x: hole(x) if _is_operand(x) else x), names)
    return op.replace(**dict.fromkeys(filter(None, ("out", kind.written)))), holes, count


def _on_device(pipeline: Pipeline, operands: Arguments) -> "DeviceProgram | None":
    """The kernels for the device that the call would run on, if there is one."""
    if not current_device() and all(isinstance(array, np.ndarray) for array in operands.memory):
        return None
    from dnnjit.frontends.eager import devices

    graph, device = pipeline.graph, devices.device_of(operands.memory)
    passed = [*(view.buffer for view in graph.slots), *(use.view.buffer for use in graph.uses.values())]
    return devices.program_for(device, replace(pipeline, folded=None), Overlaps(), passed) if device else None


class Primitive:
    """An operation, checked and compiled for its operands. It is made by `plan`, and many threads may call it.

    A call gives every positional operand, or only those that were planned as a `Desc`. The others keep the arrays
    that `plan` was given, which are read afresh each time.
    """

    def __init__(
        self, kind: type[Op] | str, operands: Sequence[Array], options: dict[str, Array], impl: str = ""
    ) -> None:
        kind = KINDS[kind] if isinstance(kind, str) else kind if isinstance(kind, type) else op_of(kind)
        self._recipe, self._preferred = (kind, tuple(operands), options), impl
        op, holes, positional = _with_holes(kind, operands, options)
        self.name, self._op, out, self._written = op.label, op, options.get("out"), options.get(kind.written or "")
        self._is_plain = kind.public is Op.public
        with named_errors(self.name), llvm.LOCK:
            holes = [rebuilt(a, partial(self._chosen, i), (Quantized,)) for i, a in enumerate(holes)]
            self._out = None if out is None or _has_desc(out) else out
            self._bound = tuple(None if _has_desc(operand) else operand for operand in holes)
            unbound = [i for i, operand in enumerate(self._bound) if operand is None]
            out = rebuilt(out, partial(self._chosen, 0), (Quantized,))
            if (out_desc := _desc_of(out)) is None and out is not None:
                raise InvalidArguments(f"out is {describe(out)}; use an array or a Desc")
            descs = [_desc_of(operand) for operand in holes]
            varies = any(isinstance(leaf, Desc) and None in leaf.shape for leaf in leaves(holes))
            op = Arguments().convert(op).replace(_steady=varies, _preferred=impl)
            self._template = _Template(op, descs, positional, unbound, out_desc)
            self._kernels: dict[kernels.Loaded, None] = {}
            # A run-time dimension may have to equal another operand's, or an option.
            extents = [n for d in leaves(descs) if isinstance(d, Desc) for n in d.shape] + [*leaves(op)]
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

    def _chosen(self, number: int, given: object) -> Any:
        """For "any", the fastest layout: channels-last for images, else row-major."""
        if not isinstance(given, Desc) or not given.is_any:
            return given
        return Desc(given.shape, given.dtype, "axb" if self._op.takes_images and not number and given.ndim else None)

    def _compile(self, described: Sequence[object], out: object, sizes: Sequence[int]) -> None:
        """Plan at each size, and keep what the queries tell of the first."""

        def sized(size: int, given: object) -> Any:
            if not isinstance(given, Desc):
                return given
            return view_of(given.resolved([size if n is None else n for n in given.shape]))

        shapes, steps, self._scratchpad = list[list[Shape]](), 0, 0
        for turn, size in enumerate(sizes, 1):
            if steps > MOST_TRIAL_STEPS and size in MIDDLE_SIZES:
                continue
            walked, fit = Arguments(), partial(sized, size)
            outputs = Outputs((rebuilt(walked.convert(out), fit, (Quantized,)), walked.convert(self._written)))
            arguments = [rebuilt(walked.convert(described), fit, (Quantized,)), walked.convert(self._bound)]
            with suppress(*([Error] if shapes or turn < len(sizes) else [])):  # not every size suits every operation
                op = self._template.bound(outputs, arguments)
                pipeline = pipeline_of(op, walked.sources, memory_in([outputs, arguments[0]]))
                views, context = (
                    as_tuple(pipeline.graph.nodes[0].result),
                    replace(Context.current(), kernels_used=self._kernels),
                )
                if program := _on_device(pipeline, walked):
                    bound = context.bind(context.schedule())
                else:
                    bound = (lowered := pipeline.lowered(Overlaps(), context)).bound
                    self._scratchpad = max(self._scratchpad, lowered.workspace(pipeline.graph))
                steps += len(bound.calls)
                if not shapes:
                    self._example, self._program, self._results = bound, program, [_desc_of(view) for view in views]
                shapes.append([view.shape for view in views])
            if len(self._kernels) > MOST_TRIAL_KERNELS or (len(shapes) > 1 and self._program):
                break
        if len(shapes) > 1:
            varying = [[ns[0] if len(set(ns)) == 1 else None for ns in zip(*seen)] for seen in zip(*shapes)]
            self._results = [Desc(shape, d.dtype, d.tag or None) for shape, d in zip(varying, self._results)]
            self._results[0] = out if isinstance(out, Desc) else self._results[0]

    def __call__(
        self, *operands: object, out: object = None, scratchpad: object = None, stream: Stream | None = None
    ) -> Any:
        if stream is not None and not isinstance(stream, Stream):
            raise InvalidArguments(f"{self.name}: stream is a {type(stream).__name__}; use a Stream")
        outputs = self._out if out is None else out
        if scratchpad is not None or self._written is not None:
            outputs = Outputs((outputs, self._written, scratchpad))
        if stream is None or (stream.queue is None and not current_device()):
            result = router.call(self._template, outputs, operands, self._bound)
        else:
            with stream:
                result = router.call(self._template, outputs, operands, self._bound)
        return result if self._is_plain else self._op.public(result)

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
        first = Primitive(*self._recipe) if self._preferred else self
        names = list(dict.fromkeys(candidate.impl.partition(":")[0] for candidate in first.candidates))
        for name in names[names.index(self._preferred) + 1 if self._preferred in names else 1 :]:
            with suppress(Unimplemented):
                return Primitive(*self._recipe, name)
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

    def backward(self, wrt: Names = None) -> "Primitive":
        """The primitive that gives the gradients that `vjp` would, as one of `dnnjit.backward`'s operations.

        It takes the result's gradient and then what that operation needs of the forward pass, which `descs` lists.
        """
        from dnnjit.frontends.autodiff import rules

        op, names = rules.checked(*self._recipe, wrt)
        if rules.has_depthwise(op):
            raise Unimplemented("conv: with a depthwise post-op, the backward pass is two primitives; use vjp")
        result, pullback, _ = rules.derive(op, names, _described)
        if pullback is None:
            raise InvalidArguments(f"{op.name}: no positional operand is a floating-point array; name one in wrt")
        pullback = pullback.replace(**dict(zip(pullback.incoming, as_tuple(result))))
        return Primitive(type(pullback), *pullback.as_arguments())

    def __repr__(self) -> str:
        return f"Primitive({self.name}, {self.impl})"

    def __reduce__(self) -> Reduced:
        kind, operands, options = self._recipe
        return as_call("Primitive", kind.name, operands, options, self._preferred)


def _described(op: Op) -> Desc | tuple[Desc, ...]:
    results = Primitive(type(op), *op.as_arguments()).results
    return results if len(results) > 1 else results[0]


def plan(
    op: Callable[..., object],
    *operands: object,
    cache_blob: bytes | None = None,
    impl: str | None = None,
    **options: object,
) -> Primitive:
    """Check and compile `op(*operands, **options)` now, to run later. Any array, `out` too, may be a `Desc`.

    `impl` names one of the `candidates`, to run in place of that which is estimated to be the quickest.

    >>> import numpy as np, dnnjit as dj
    >>> layer = dj.plan(dj.matmul, dj.Desc((None, 2), "f32"), dj.pack(np.float32([[1], [10]])))
    >>> layer(np.float32([[1, 2], [3, 4]]))
    array([[21.],
           [43.]], dtype=float32)
    """
    with named_errors("plan"):
        kind = op_of(op)
    if cache_blob is not None and not isinstance(cache_blob, bytes):
        raise InvalidArguments(f"plan: cache_blob is a {type(cache_blob).__name__}; use what cache_blob() returned")
    if not isinstance(impl, str | None):
        raise InvalidArguments(f"plan: impl is {shown(impl)}; use a name from a Primitive's `candidates`")
    with llvm.LOCK, disk.offered(cache_blob or b""):
        runtime()
        return Primitive(kind, operands, options, (impl or "").partition(":")[0])
