"""A primitive or a graph as an object file and a C header."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dnnjit.compiler.passes import Folded
from dnnjit.compiler.standalone import ExportContext, Standalone
from dnnjit.core import settings
from dnnjit.core.desc import Desc
from dnnjit.core.errors import InvalidArguments, named_errors, one_of, shown
from dnnjit.core.memory import allocate
from dnnjit.core.pickles import ByState
from dnnjit.frontends.export import headers
from dnnjit.frontends.graph import Graph
from dnnjit.frontends.primitive import Primitive
from dnnjit.frontends.tracing import trees
from dnnjit.frontends.tracing.compiled import Compiled
from dnnjit.frontends.tracing.recording import Recording, is_plain_array
from dnnjit.frontends.tracing.values import Tracer
from dnnjit.ir.blocked import physical
from dnnjit.jit import llvm
from dnnjit.machine import host
from dnnjit.machine.model import MachineModel
from dnnjit.machine.target import SYSTEMS, TARGETS, Target
from dnnjit.ops.arguments import rebuilt
from dnnjit.ops.options import describe
from dnnjit.storage.memory import Memory


@dataclass(frozen=True, repr=False)
class Exported(ByState):
    name: str
    code: bytes  # the object file
    header: str

    def save(self, folder: str | os.PathLike[str] = ".") -> tuple[Path, Path]:
        """Write NAME.o and NAME.h, and give their paths."""
        if not isinstance(folder, str | os.PathLike):
            raise InvalidArguments(f"save: folder is {shown(folder)}; use a folder's path")
        code, header = (Path(folder, self.name + suffix) for suffix in (".o", ".h"))
        code.parent.mkdir(parents=True, exist_ok=True)
        code.write_bytes(self.code)
        header.write_text(self.header, "ascii")
        return code, header

    def __repr__(self) -> str:
        return f"Exported({self.name}, {len(self.code)} bytes)"


def export(
    model: Callable[..., object],
    *operands: object,
    name: str = "model",
    target: str | None = None,
    system: str | None = None,
    threads: int = 1,
    **keywords: object,
) -> Exported:
    """`model(*operands, **keywords)` as a C function, which needs neither Python nor any library.

    `model` is a `Primitive`, a `Graph`, or a function of operations. Each array or `Desc` among the operands, and each
    result, becomes a pointer that the function takes. Every other array is a constant, embedded as it is now. Without
    operands, a `Primitive` takes those that it was planned with as a `Desc`. `target` is a `max_isa` level of any
    architecture, `system` is "linux", "macos" or "windows", and the work is cut for `threads`.

    >>> import numpy as np, dnnjit as dj
    >>> layer = dj.plan(dj.matmul, dj.Desc((4, 8), "f32"), dj.pack(np.ones((8, 2), np.float32)))
    >>> "float *result," in dj.export(layer, name="layer", target="neon").header
    True
    """
    with named_errors("export"):
        headers.check_name(name)
        if not callable(model):
            raise InvalidArguments(f"model is {describe(model)}; use a Primitive, a Graph or a function of arrays")
        now = settings.changed(threads=threads)
        context = ExportContext(_target(target, system), now.threads or host.usable_cpus(), now.flush_subnormals)
        is_planned = isinstance(model, Primitive) and not operands
        if isinstance(model, Primitive):
            operands, keywords = _with_planned(model, operands, keywords)
        if isinstance(model, Graph) and model._ops is not None:
            model.finalize()
        function = model.function if isinstance(model, Compiled) else model
        recording, names, examples = _recorded(function, operands, keywords, _is_desc if is_planned else _is_operand)
        with llvm.LOCK:
            callee = recording.callee(name, Folded(), getattr(model, "fuse", True))
            slots = [*examples, *recording.captured]
            arrays, program = callee.checked(slots), callee.lowered(slots, context).link(recording.external)
            assert isinstance(program, Standalone)
            parameters = _parameters(recording, names)
            constants = {n: arrays[n] for n in range(len(names), len(arrays)) if n not in parameters}
            module = program.source(name, {number: p.nbytes > 0 for number, p in parameters.items()}, constants)
            code = llvm.compile_object(str(module), context.target.machine)
        return Exported(name, code, headers.header(name, list(parameters.values()), program))


def _is_desc(given: object) -> bool:
    return isinstance(given, Desc)


def _is_operand(given: object) -> bool:
    return isinstance(given, Desc | Memory) or is_plain_array(given)


def _recorded(
    function: Any, operands: Sequence[object], keywords: dict[str, object], is_leaf: Callable[[object], bool]
) -> tuple[Recording, list[str], list[object]]:
    """The function's trace, and a name and an example for each array that it takes."""
    leaves: list[object] = []
    outline, names = trees.flatten((operands, keywords), is_leaf, leaves), _names(function, operands, keywords, is_leaf)
    examples = [_example(*pair) for pair in zip(names, leaves)]

    def as_it_lies(result: object) -> object:
        """A graph would copy a blocked result to a plain array."""
        return Tracer(result.recording, physical(result.view)) if isinstance(result, Tracer) else result

    def flat(*arrays: Tracer) -> object:
        positional, named = trees.unflatten(outline, iter(arrays))
        result = function(*positional, **named)
        return rebuilt(result, as_it_lies) if isinstance(function, Primitive) else result

    return Recording(flat, trees.flatten((examples, {}), _is_operand, []), examples), names, examples


def _target(level: str | None, system: str | None) -> Target:
    if level is None:
        found = host.target(settings.current().max_isa)
    else:
        named = [name for name, cap in settings.ISA_CAPS.items() if cap in TARGETS]
        found = TARGETS[settings.ISA_CAPS[one_of("target", level.lower() if isinstance(level, str) else level, named)]]
    if system is None:
        return found
    triples = SYSTEMS[one_of("system", system, SYSTEMS)]
    if found.architecture not in triples:
        raise InvalidArguments(f"system is {shown(system)}, which does not run on {found.name}; use 'linux'")
    return found.on(triples[found.architecture], MachineModel() if level else found.model)


def _with_planned(
    model: Primitive, operands: Sequence[object], keywords: dict[str, object]
) -> tuple[Any, dict[str, object]]:
    """A primitive's own description of what is not given: the operands without data, and `out`."""
    out = model._recipe[2].get("out")
    if model._out is None and out is not None and (not isinstance(out, Desc) or out.is_complete):
        keywords = {"out": out} | keywords
    return tuple(operands or model._open), keywords


def _names(
    function: Any, operands: Sequence[object], keywords: dict[str, object], is_leaf: Callable[[object], bool]
) -> list[str]:
    """For each leaf, the name of the parameter that it is passed in."""
    try:
        signature = inspect.signature(function)
        signature.bind(*operands, **keywords)
        known = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    except ValueError:  # not every callable has a signature
        known = []
    except TypeError as error:
        raise InvalidArguments(f"the operands do not fit the model: {error}") from None
    named = [(known[i] if i < len(known) else "input", operand) for i, operand in enumerate(operands)]
    return [name for name, operand in (*named, *keywords.items()) for _ in trees.leaves_of(operand, is_leaf)]


def _example(name: str, given: object) -> Any:
    """An array of its own, since the C function's arrays do not overlap. Its values are never read."""
    if isinstance(given, Memory):
        return Memory(given.desc)
    if isinstance(given, Desc):
        if None in given.shape:
            raise InvalidArguments(f"{name} is {given}, with a run-time dimension; give an operand of the whole shape")
        desc = Desc(given.shape, given.dtype) if given.is_any else given
        return Memory(desc) if desc.is_blocked else allocate(replace(desc.physical(), offset=0))
    if type(given) is not np.ndarray:
        return given
    if any(stride < 0 or stride % given.itemsize for stride in given.strides):
        raise InvalidArguments(f"{name} has strides {given.strides}; use whole elements, none negative")
    return _example(name, Desc(given.shape, given.dtype, [stride // given.itemsize for stride in given.strides]))


def _parameters(recording: Recording, names: list[str]) -> dict[int, headers.Parameter]:
    """By their slots: the operands, the captured arrays that are written, and the results."""
    views, fresh = [*recording.slots, *recording.fresh], len(recording.slots)
    wanted = dict(enumerate(names)) | {number: "state" for number in recording.written if number >= len(names)}
    wanted |= dict.fromkeys(range(fresh, len(views)), "result")
    return {
        number: headers.Parameter(name, physical(views[number]), number >= fresh or number in recording.written)
        for number, name in zip(wanted, headers.identifiers(list(wanted.values())))
    }
