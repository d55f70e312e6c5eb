"""Expressions to the lines of a Triton function. Only numbers and names made here reach the text.

Every value is a scalar or a tile of rank 2. It is computed in the outermost scope that binds all its variables, and
carries the guards of those variables, so that no access is made for a lane that lies past the end of a range.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from math import gcd

from dnnjit.backends.gpu import formats
from dnnjit.backends.gpu.indexing import ALWAYS, ZERO
from dnnjit.backends.gpu.kernels import Launch, Store, expressions_of, free_variables
from dnnjit.backends.gpu.kinds import SAME_WIDTH, identity
from dnnjit.backends.gpu.triton import patterns, spelling
from dnnjit.backends.gpu.triton.source import TritonTarget
from dnnjit.backends.gpu.triton.spelling import TYPES
from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, U8, DType
from dnnjit.core.view import Shape
from dnnjit.expr.node import Expr, X, walk

INDENT = "    "


@dataclass(frozen=True, eq=False)
class Symbol:
    text: str
    kind: DType
    shape: Shape = ()
    guards: tuple[Symbol, ...] = ()
    first: Symbol | None = None  # of an index that counts up from a multiple of its tile's length
    stop: Symbol | None = None  # and where that ends
    narrow: Symbol | None = None  # the same numbers, as they were loaded

    def __str__(self) -> str:
        return self.text

    def extent(self, axis: int) -> int:
        return self.shape[axis] if self.shape else 1


@dataclass
class _Scope:
    variables: Mapping[Expr, Symbol]
    values: dict[Expr, Symbol] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


def joint_shape(*values: Symbol) -> Shape:
    return tuple(map(max, zip(*(value.shape for value in values if value.shape))))


def joint_guards(*values: Symbol) -> tuple[Symbol, ...]:
    return tuple(dict.fromkeys(guard for value in values for guard in value.guards))


class Writer:
    def __init__(self, launch: Launch, target: TritonTarget, fold_lanes: int = 1) -> None:
        """A fold is shared among `fold_lanes` columns of the tile, unless it depends on something that has them."""
        self.launch, self.target, self.fold_lanes = launch, target, fold_lanes
        self.compute_type = launch.kernel.compute_type
        roots = expressions_of(launch.kernel)
        self.elements, self.free = patterns.decoded(roots), free_variables(roots)
        self._scopes, self._names = [_Scope({})], count()
        self._constants: dict[str, Symbol] = {}

    def text(self, counts: Sequence[str], has_workspace: bool = False) -> str:
        pointers = [f"p{i}" for i in range(len(self.launch.buffers))] + ["workspace"] * has_workspace
        parameters = [*pointers, *(f"s{i}" for i in range(len(self.launch.sizes))), *counts]
        body = "".join(f"{INDENT}{line}\n" for line in self._scopes[0].lines)
        return f"{spelling.PRELUDE}def kernel({', '.join(parameters)}):\n{body}"

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def name(self) -> str:
        return f"v{next(self._names)}"

    def let(self, template: str, *args: Symbol, kind: DType | None = None, shape: Shape | None = None) -> Symbol:
        """A new value, by default of its last argument's kind and of their joint shape."""
        name = self.name()
        self.line(f"{name} = {template.format(*args)}")
        return Symbol(name, kind or args[-1].kind, joint_shape(*args) if shape is None else shape, joint_guards(*args))

    def assign(self, carried: Symbol, template: str, *args: Symbol) -> None:
        self.line(f"{carried} = {template.format(*args)}")

    def constant(self, number: float, kind: DType) -> Symbol:
        if (text := spelling.literal(number, kind)) not in self._constants:
            with self._at(0):
                self._constants[text] = self.let(text, kind=kind)
        return self._constants[text]

    def filled(self, number: float, kind: DType, shape: Shape) -> Symbol:
        """A value of its own, that a loop may carry."""
        template = f"tl.broadcast_to({{}}, {shape})" if shape else "{}"
        return self.let(template, self.constant(number, kind), shape=shape)

    def cast(self, value: Symbol, kind: DType) -> Symbol:
        if value.kind is kind:
            return value
        if value.narrow and value.narrow.kind is kind:
            return value.narrow
        return replace(self.let(f"{{}}.to({TYPES[kind]})", value, kind=kind), narrow=value.narrow)

    def broadcast(self, value: Symbol, shape: Shape) -> Symbol:
        return value if value.shape == shape else self.let(f"tl.broadcast_to({{}}, {shape})", value, shape=shape)

    def guarded(self, value: Symbol, otherwise: float, guards: Sequence[Symbol]) -> Symbol:
        for guard in guards:
            value = self.let("tl.where({}, {}, {})", guard, value, self.constant(otherwise, value.kind))
        return value

    def indices(self, first: Symbol, stop: Symbol, length: int, axis: int, is_aligned: bool = True) -> Symbol:
        """`length` indices along an axis of the tile, guarded below `stop`."""
        shape, placed = ((length, 1), "[:, None]") if axis == 0 else ((1, length), "[None, :]")
        steps = Symbol(f"tl.arange(0, {length}).to(tl.int64){placed}", S64, shape)
        index = self.let("{} + {}", first, steps)
        inside = self.let("{} < {}", index, stop, kind=BOOL)
        return replace(index, guards=(*inside.guards, inside), first=first if is_aligned else None, stop=stop)

    @contextmanager
    def bound(self, variables: Mapping[Expr, Symbol], header: str = "") -> Iterator[None]:
        """With a header, the lines are a block."""
        self._scopes.append(scope := _Scope(variables))
        yield
        self._scopes.pop()
        self._scopes[-1].lines += [header, *(INDENT + line for line in scope.lines)] if header else scope.lines

    @contextmanager
    def loop(self, start: Symbol, stop: Symbol, step: int = 1) -> Iterator[Symbol]:
        """Only a `for` is pipelined. In the interpreter it counts in plain integers, or in older ones fails."""
        counter = Symbol(self.name(), S64)
        if not self.target.is_interpreter:
            with self.bound({}, f"for {counter} in range({start}, {stop}, {step}):"):
                yield counter
            return
        self.assign(counter, "{}", start)
        with self.bound({}, f"while {counter} < {stop}:"):
            yield counter
            self.assign(counter, f"{{}} + {step}", counter)

    @contextmanager
    def _at(self, level: int) -> Iterator[None]:
        scopes, self._scopes = self._scopes, self._scopes[: level + 1]
        yield
        self._scopes = scopes

    def _binder(self, variable: Expr) -> int:
        return max(level for level, scope in enumerate(self._scopes) if variable in scope.variables)

    def _level(self, node: Expr) -> int:
        return max(map(self._binder, self.free[node]), default=0)

    def _known(self, node: Expr) -> Symbol | None:
        scope = self._scopes[self._level(node)]
        return scope.variables.get(node) or scope.values.get(node)

    def __call__(self, root: Expr) -> Symbol:
        if root not in self.free:
            self.free |= free_variables([root])
        if root.op == "const":
            return self.constant(root.payload, self.compute_type)

        def is_leaf(node: Expr) -> bool:
            is_special = node.op == "fold" or self._is_native(node) or patterns.division(node, self.launch.sizes)
            return bool(is_special or self._known(node) or self._pairs(node))

        for node in walk([root], is_leaf):
            if node.op != "const" and not self._known(node):
                with self._at(level := self._level(node)):
                    self._scopes[level].values[node] = self._computed(node)
        found = self._known(root)
        assert found
        return found

    def applied(self, expression: Expr, x: Symbol) -> Symbol:
        """An expression of X alone."""
        values = {X: x}
        for node in walk([expression]):
            if node.args:
                values[node] = self._spelled(node, [values.get(arg) for arg in node.args])
        return values[expression]

    def _is_native(self, node: Expr) -> bool:
        return node in self.elements and self.elements[node][1] in self.target.native

    def _computed(self, node: Expr) -> Symbol:
        if node.op in ("integer", "true"):
            return self.constant(1, BOOL) if node is ALWAYS else self.constant(node.payload, S64)
        if node.op == "size":
            return self.let(f"s{node.payload}.to(tl.int64)", kind=S64)
        if node.op == "fold":
            return self._fold(node)
        if node.op == "read":
            code = self._load(node, node.payload.storage)
            return code if code.kind.size >= S32.size else self.cast(code, S32)
        if self._is_native(node):
            narrow = self._load(*self.elements[node])
            return replace(self.cast(narrow, S64 if node.op == "widen" else self.compute_type), narrow=narrow)
        if found := patterns.division(node, self.launch.sizes):
            return self._divided(node, *found)
        if pairs := self._pairs(node):
            return self._nibbles(*pairs)
        return self._spelled(node, [None if arg.op == "const" else self._known(arg) for arg in node.args])

    def _spelled(self, node: Expr, given: Sequence[Symbol | None]) -> Symbol:
        """A number takes the kind of the operands beside it."""
        kind = next((value.kind for value in given[node.op == "select" :] if value), self.compute_type)
        args = [value or self.constant(arg.payload, kind) for value, arg in zip(given, node.args)]
        casts = {"to_real": self.compute_type, "narrow": self.compute_type, "as_f32": F32, "as_f64": F64, "widen": S64}
        if node.op in casts:
            return self.cast(args[0], casts[node.op])
        if node.op == "to_integer":
            whole = S64 if node.payload == S64.bits else S32
            if kind is S32 and whole is S64:
                return self.let("{}.to(tl.uint32).to(tl.int64)", *args, kind=S64)
            return self.cast(args[0], whole)
        if node.op in ("bits", "from_bits"):
            return self.let(f"{{}}.to({TYPES[SAME_WIDTH[kind]]}, bitcast=True)", *args, kind=SAME_WIDTH[kind])
        if node.op == "rint":
            return self.applied(spelling.nearest_even(kind), args[0])
        if node.op == "fma":
            args = [self.broadcast(arg, joint_shape(*args)) for arg in args]
        template = spelling.template(node.op, kind, self.target.is_interpreter)
        if self.target.is_interpreter and node.op in spelling.COMPARISONS and kind.is_float and not joint_shape(*args):
            template = f"tl.where({template}, 1, 0) != 0"  # it would broadcast the result as a float, which has no &
        return self.let(template, *args, kind=BOOL if node.op in spelling.COMPARISONS else kind)

    def _divided(self, node: Expr, dividend: Expr, divisor: int) -> Symbol:
        """Triton makes wide loads only if it knows over how many lanes a quotient stays the same."""
        index, factor, shift = self(dividend), self(node.args[0].args[1]), self(node.args[1])
        run = gcd(divisor, max(index.shape)) if index.first else 1
        if index.first and run == max(index.shape):
            return self.let("{} * {} >> {}", index.first, factor, shift)
        runs = [min(run, n) for n in index.shape]
        template = f"tl.max_constancy({{}} * {{}} >> {{}}, {runs})" if run > 1 else "{} * {} >> {}"
        return self.let(template, index, factor, shift)

    def _access(
        self, number: int, dtype: DType, offset: Symbol, masks: Sequence[Symbol], shape: Shape
    ) -> tuple[str, str]:
        """The text of an address, and of its mask."""
        address = f"p{number}.to(tl.pointer_type({TYPES[dtype]})) + {self.broadcast(offset, shape)}"
        return address, f", mask={' & '.join(map(str, masks))}" if masks else ""

    def _load(self, read: Expr, dtype: DType) -> Symbol:
        parts = [self(arg) for arg in read.args if arg is not ALWAYS]
        masks = [*parts[1:], *joint_guards(*parts)]
        shape = joint_shape(*parts, *masks)
        address, mask = self._access(read.payload.number, dtype, parts[0], masks, shape)
        other = f", other={0.0 if dtype.is_float else 0}" if masks else ""
        loaded = self.let(f"tl.load({address}{mask}{other})", kind=dtype, shape=shape)
        return replace(loaded, guards=joint_guards(*parts))

    def _pairs(self, node: Expr) -> tuple[int, Symbol, list[Expr]] | None:
        """For 4-bit values that share their bytes with neighbouring lanes: the buffer, those lanes, and other terms."""
        found = patterns.nibble(node)
        pairs = found and found[0].args[1] is ALWAYS and patterns.in_pairs(found[1], self.launch.sizes)
        if not (found and pairs) or any(pairs[0] in self.free[term] for term in pairs[1]):
            return None
        lanes = self(pairs[0])
        axis = int(lanes.extent(1) > 1)
        is_apart = lanes.first and lanes.extent(axis) > 1 and all(self(term).extent(axis) == 1 for term in pairs[1])
        return (found[0].payload.number, lanes, pairs[1]) if is_apart else None

    def _nibbles(self, number: int, lanes: Symbol, terms: Sequence[Expr]) -> Symbol:
        """Each byte is loaded once, by wide loads, and its halves are interleaved."""
        assert lanes.first and lanes.stop
        axis, zero, start = int(lanes.extent(1) > 1), self.constant(0, S64), lanes.first
        for term in terms:
            start = self.let("{} + {}", start, self(term))
        is_even = self._is_even(lanes.stop)  # adding 1 would hide from Triton what the bound is a multiple of
        left = self.let("({} - {}) >> 1" if is_even else "({} - {} + 1) >> 1", lanes.stop, lanes.first)
        offset = self.let("({} >> 1) + {}", start, self.indices(zero, left, lanes.extent(axis) // 2, axis))
        address, mask = self._access(number, U8, offset, offset.guards, offset.shape)
        pairs = self.let(f"tl.load({address}{mask}, other=0)", kind=U8, shape=offset.shape)
        halves = "tl.interleave({0} & 15, {0} >> 4)" if axis else "tl.interleave({0}.T & 15, {0}.T >> 4).T"
        codes = self.let(f"{halves}.to(tl.int32)", pairs, kind=S32, shape=joint_shape(start, lanes))
        codes = codes if is_even else self.guarded(codes, 0, lanes.guards)
        return replace(codes, guards=joint_guards(start, lanes))

    def _is_even(self, value: Symbol) -> bool:
        sizes = [node for node, known in self._scopes[0].values.items() if known is value and node.op == "size"]
        return any(not self.launch.sizes[node.payload] % 2 for node in sizes)

    def stores(self, stores: Sequence[Store]) -> list[str]:
        """Computes all that they write, and gives the lines that write it."""
        lines = []
        for (number, dtype), place, code in stores:
            halves = [half for half in patterns.HALVES if half in self.target.native]
            if formats.storage(patterns.HALVES[0]) is dtype and (found := patterns.encoded(code, halves)):
                code, dtype = found
            offset, value = self(place), self.cast(self(code), dtype)
            masks = joint_guards(offset, value)
            shape = joint_shape(offset, value, *masks)
            address, mask = self._access(number, dtype, offset, masks, shape)
            lines.append(f"tl.store({address}, {value}{mask})")
        return lines

    def store(self, stores: Sequence[Store]) -> None:
        for line in self.stores(stores):
            self.line(line)

    def _fold(self, node: Expr) -> Symbol:
        (reduction, variable), (start, stop) = node.payload, map(self, node.args[:2])
        outer = [self(each) for each in self.free[node]]
        lanes = self.fold_lanes if all(each.extent(1) == 1 for each in outer) else 1
        span, level = self.let("{} - {}", stop, start), len(self._scopes) - 1
        longest = self.guarded(span, 0, span.guards)
        longest = self.let("tl.max({})", longest, shape=()) if longest.shape else longest
        with self.loop(self.constant(0, S64), longest, lanes) as step:
            first = self.let("{} + {}", start, step)
            if lanes > 1:
                index = self.indices(first, stop, lanes, 1, node.args[0] is ZERO)
            else:
                inside = [self.let("{} < {}", first, stop, kind=BOOL)] if span.shape else []
                index = replace(first, guards=(*span.guards, *inside))
            own = [guard for guard in index.guards if guard not in span.guards]
            with self.bound({variable: index}):
                term = self(node.args[2])
                term = self.guarded(term, neutral := identity(reduction, term.kind), own)
            with self._at(level):
                total = self.filled(neutral, term.kind, joint_shape(term, span))
            self.assign(total, spelling.REDUCERS[reduction][0], total, term)
        total = replace(total, guards=tuple(guard for guard in joint_guards(term, span) if guard not in own))
        return self.across(reduction, total) if lanes > 1 else total

    def across(self, reduction: str, partial: Symbol) -> Symbol:
        """The reduction of each row of a tile."""
        shape = (partial.shape[0], 1)
        whole = self.let(spelling.REDUCERS[reduction][1], partial, shape=shape)
        if reduction not in ("max", "min") or not partial.kind.is_float:
            return whole
        # Triton's own skip a NaN.
        has_nan = self.let("tl.max(({0} != {0}).to(tl.int32), 1, keep_dims=True) > 0", partial, kind=BOOL, shape=shape)
        return self.let("tl.where({}, {}, {})", has_nan, self.constant(float("nan"), partial.kind), whole)
