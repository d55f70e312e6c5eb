"""The tracing layer: Python that runs once, and leaves final-form LLVM IR behind.

Python's own `for` and `if` run while generating. `for i in k.loop(n)` and `with k.when(c)` run in the kernel. A `Var`
that they assign becomes phi nodes here, and repeated pure instructions are shared, so no optimisation pass is needed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from dnnjit.jit.values import I1, I32, I64, PTR, VOID, Int, Type, Value, literal

Edge = tuple[str, list[Value]]  # a block that jumps, and the variables' values as it does
USUAL_TRIPS, HOT_TRIPS, RARE = 4, 4096, 10**8  # the odds that LLVM is given for a loop's end and a rare branch
SAFEPOINT_TRIPS = 1 << 16  # of all loops together, from one safepoint to the next
_NAME = re.compile(r"%v\d+")


class Var:
    """A value that loops and branches may replace. It lives until the block that made it ends."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        return self._value

    @value.setter
    def value(self, new: Value | float) -> None:
        self._value = self._value.like(new)


class Module:
    """Functions that are compiled and loaded together."""

    def __init__(self, attributes: str = "") -> None:
        self.attributes = attributes
        self.declarations: dict[str, str] = {}
        self.kernels: list[Kernel] = []

    def function(self, name: str, result: Type, *parameters: Type) -> Kernel:
        self.kernels.append(Kernel(self, name, result, parameters))
        return self.kernels[-1]

    def __str__(self) -> str:
        defined = {k.name for k in self.kernels}
        declarations = [text for name, text in self.declarations.items() if name not in defined]
        return "\n".join([*declarations, *map(str, self.kernels)])


class Kernel:
    """One function."""

    def __init__(self, module: Module, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.module, self.name, self.result = module, name, result
        self._count = 0
        self.parameters = [Value(self, type, self._fresh()) for type in parameters]
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._vars: list[Var] = []
        self._known: dict[str, Value] = {}
        self._aliases: dict[str, str] = {}
        self._safepoints: tuple[Var, Callable[[], None]] | None = None  # the trips until the next, and its code

    def __str__(self) -> str:
        end = "ret void" if self.result == VOID else "unreachable"
        lines = [*self._stack, *filter(None, self._lines), end]
        body = _NAME.sub(lambda name: self._resolved(name[0]), "\n".join(lines))
        signature = f"{self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        return f"define {signature} nounwind {self.module.attributes} {{\nentry:\n{body}\n}}"

    def _resolved(self, name: str) -> str:
        """A variable that a loop leaves alone needs no phi, so its name there stands for its value before."""
        while name in self._aliases:
            name = self._aliases[name]
        return name

    # Instructions

    def _fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, type: Type, instruction: str) -> Value:
        name = self._fresh()
        self._lines.append(instruction if type == VOID else f"{name} = {instruction}")
        return Value(self, type, name)

    def pure(self, type: Type, instruction: str) -> Value:
        if instruction not in self._known:
            self._known[instruction] = self.emit(type, instruction)
        return self._known[instruction]

    def constant(self, type: Type, value: float | Sequence[float]) -> Value:
        return Value(self, type, literal(type, value))

    def index(self, value: Int) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def var(self, initial: Int) -> Var:
        self._vars.append(Var(self.index(initial)))
        return self._vars[-1]

    def local(self, nbytes: int) -> Value:
        """Stack memory, on a cache line."""
        name = self._fresh()
        self._stack.append(f"{name} = alloca [{nbytes} x i8], align 64")
        return Value(self, PTR, name)

    def table(self, type: Type, values: Sequence[float]) -> Value:
        """The address of read-only numbers."""
        name = f"table{len(self.module.declarations)}"
        items = ", ".join(f"{type} {literal(type, v)}" for v in values)
        self.module.declarations[name] = f"@{name} = private constant [{len(values)} x {type}] [{items}], align 64"
        return Value(self, PTR, f"@{name}")

    def load(self, type: Type, address: Value, align: int = 1) -> Value:
        return self.emit(type, f"load {type}, {address}, align {align}")

    def store(self, value: Int, address: Value, align: int = 1) -> None:
        self.emit(VOID, f"store {self.index(value)}, {address}, align {align}")

    def atomic_load(self, address: Value) -> Value:
        """An i64 that other threads write."""
        return self.emit(I64, f"load atomic i64, {address} seq_cst, align 8")

    def atomic_store(self, value: Int, address: Value) -> None:
        """Store an i64, after every earlier write, for other threads to see."""
        self.emit(VOID, f"store atomic {self.index(value)}, {address} release, align 8")

    def atomic(self, operation: str, address: Value, value: Int) -> Value:
        """LLVM's `atomicrmw` on an i64. Gives the old value."""
        return self.emit(I64, f"atomicrmw {operation} {address}, {self.index(value)} seq_cst")

    def compare_exchange(self, address: Value, old: Int, new: Int) -> Value:
        """Compare and swap an i64. True where it was swapped."""
        pair = self.emit(I1, f"cmpxchg {address}, {self.index(old)}, {self.index(new)} seq_cst seq_cst")
        return self.emit(I1, f"extractvalue {{i64, i1}} {pair.text}, 1")

    def pin(self, variables: Sequence[Var], register: str) -> None:
        """No instruction, but the variables are in registers here, and no load is moved or shared across this point."""
        types, count = ", ".join(str(var.value.type) for var in variables), len(variables)
        constraints = ",".join([*[f"={register}"] * count, *map(str, range(count)), "~{memory}"])
        result, operands = types if count == 1 else f"{{{types}}}", ", ".join(str(var.value) for var in variables)
        pinned = self.emit(variables[0].value.type, f'call {result} asm sideeffect "", "{constraints}"({operands})')
        for i, var in enumerate(variables):
            var.value = pinned if count == 1 else self.emit(var.value.type, f"extractvalue {result} {pinned.text}, {i}")

    def prefetch(self, address: Value, level: int = 1) -> None:
        """Into cache `level`. Any address will do: a prefetch never faults."""
        self.call("llvm.prefetch.p0", VOID, address, *(self.constant(I32, n) for n in (0, 4 - level, 1)))

    def call(self, function: str | Value, result: Type, *args: Int) -> Value:
        return self.emit(result, self._call(function, result, args))

    def _call(self, function: str | Value, result: Type, args: Sequence[Int]) -> str:
        values = [self.index(arg) for arg in args]
        if isinstance(function, str):
            types = ", ".join(str(v.type) for v in values)
            self.module.declarations[function] = f"declare {result} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.text
        return f"call {result} {callee}({', '.join(map(str, values))})"

    def intrinsic(self, name: str, first: Value, *rest: Value | float) -> Value:
        """A lane-wise `llvm.*` function whose operands and result share one type."""
        return self.pure_call(f"llvm.{name}.{first.type.suffix}", first.type, first, *map(first.like, rest))

    def pure_call(self, function: str, result: Type, *args: Value) -> Value:
        return self.pure(result, self._call(function, result, args))

    def select(self, condition: Value | bool, a: Any, b: Any) -> Any:
        if not isinstance(condition, Value):
            return a if condition else b
        model = a if isinstance(a, Value) else self.index(b)
        return self.pure(model.type, f"select {condition}, {model.like(a)}, {model.like(b)}")

    def min(self, a: Int, b: Int) -> Int:
        return self.select(a < b, a, b)

    def max(self, a: Int, b: Int) -> Int:
        return self.select(a > b, a, b)

    def clamp(self, value: Int, low: Int, high: Int) -> Int:
        return self.min(self.max(value, low), high)

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = self.constant(scalars[0].type.times(len(scalars)), 0)
        for lane, scalar in enumerate(scalars):
            result = result.with_lane(lane, scalar)
        return result

    def digits(self, index: Int, extents: Sequence[Int]) -> list[Int]:
        """`index` in a mixed radix, the most significant digit first."""
        result = []
        for extent in reversed(extents[1:]):
            result.append(index % extent)
            index = index // extent
        return [index, *reversed(result)] if extents else []

    # Control flow

    def _edge(self, depth: int) -> Edge:
        return self._block, [var.value for var in self._vars[:depth]]

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _branch(self, condition: Value, taken: str, other: str, odds: int = 0) -> None:
        """`odds` are those against the branch, if they are known."""
        weights = f', !prof !{{!"branch_weights", i32 1, i32 {odds}}}' if odds else ""
        self._lines.append(f"br {condition}, label %{taken}, label %{other}{weights}")

    def _join(self, label: str, edges: Sequence[Edge]) -> None:
        self._start(label)
        for i, var in enumerate(self._vars):
            values = [values[i] for _, values in edges]
            if len({v.text for v in values}) > 1:
                sources = ", ".join(f"[{v.text}, %{block}]" for v, (block, _) in zip(values, edges))
                var.value = self.emit(var.value.type, f"phi {var.value.type} {sources}")
            elif values:
                var.value = values[0]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Variables and shared instructions that are made inside end here."""
        depth, known = len(self._vars), len(self._known)
        yield
        del self._vars[depth:]
        while len(self._known) > known:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Value | bool, rare: bool = False) -> Iterator[None]:
        """Without `rare`, loops inside the block look hot to LLVM, and may be given other loops' registers."""
        if condition is True:
            yield
            return
        inside, after = self._fresh("b"), self._fresh("b")
        skipped, mark = self._edge(len(self._vars)), len(self._lines)
        if isinstance(condition, Value):
            self._branch(condition, inside, after, RARE * rare)
            self._start(inside)
        with self.scope():
            yield
        if isinstance(condition, Value):
            self._lines.append(f"br label %{after}")
            self._join(after, [skipped, self._edge(len(self._vars))])
        else:  # known to be false: what was traced is dropped
            del self._lines[mark:]
            self._block = skipped[0]
            for var, value in zip(self._vars, skipped[1]):
                var.value = value

    @contextmanager
    def safepoints(self, trace: Callable[[], None]) -> Iterator[None]:
        """The loops inside count their trips, and run the code of `trace` once in SAFEPOINT_TRIPS.

        A hot loop stays as it is. Its trips are counted when it ends, and the loop around it has the safepoint.
        """
        outer = self._safepoints
        with self.scope():
            self._safepoints = self.var(SAFEPOINT_TRIPS), trace
            yield
        self._safepoints = outer

    def after_safepoints(self, trace: Callable[[], None]) -> AbstractContextManager[None]:
        """For state of the thread's that a safepoint may lose: `trace` sets it up again."""
        if self._safepoints is None:
            return nullcontext()
        earlier = self._safepoints[1]

        def both() -> None:
            earlier()
            trace()

        return self.safepoints(both)

    def _safepoint(self) -> None:
        if self._safepoints:
            left, trace = self._safepoints
            left.value -= 1
            with self.when(left.value < 0, rare=True):
                left.value = SAFEPOINT_TRIPS
                trace()

    @contextmanager
    def forever(self, hot: bool = False) -> Iterator[Exit]:
        """A loop that ends only through the `Exit` that it yields."""
        head = self._fresh("b")
        entry, initial = self._edge(len(self._vars))
        self._lines.append(f"br label %{head}")
        self._start(head)
        first_line, names = len(self._lines), [self._fresh() for _ in initial]
        self._lines += [""] * len(names)
        for var, name in zip(self._vars, names):
            var.value = Value(self, var.value.type, name)
        leave = Exit(self, len(self._vars))
        with self.scope():
            if not hot:
                self._safepoint()
            yield leave
        if self._block == leave.onward and self._lines[-1] == f"{leave.onward}:":
            # The body ends in its test: branch straight back, so that the loop has one jump and not two.
            self._lines[-2:] = [re.sub(rf"%{leave.onward}\b", f"%{head}", self._lines[-2])]
            self._block = leave.edges[-1][0]
        else:
            self._lines.append(f"br label %{head}")
        for i, (var, name, start) in enumerate(zip(self._vars, names, initial)):
            end = self._resolved(var.value.text)
            if end == name:
                self._aliases[name] = start.text
            else:
                sources = f"[{start.text}, %{entry}], [{end}, %{self._block}]"
                self._lines[first_line + i] = f"{name} = phi {start.type} {sources}"
        self._join(leave.label, leave.edges)

    def loop(self, start: Int, stop: Int = None, step: Int = 1, unroll: int = 1, hot: bool = False) -> Iterator[Int]:
        """Like `range`, with a positive step. The body is traced once for each unrolled copy, or not at all.

        LLVM gives registers to the deepest loops first, unless it is told of a `hot` one.
        """
        if stop is None:
            start, stop = 0, start
        static = all(isinstance(n, int) for n in (start, stop, step))
        if static and len(range(start, stop, step)) < 2 * unroll:
            for i in range(start, stop, step):
                with self.scope():
                    yield i
            return
        if unroll > 1:
            steps = self.max(stop - start + (step - 1), 0) // step
            end = start + steps // unroll * (step * unroll)
            for i in self.loop(start, end, step * unroll, hot=hot):
                yield from (i + copy * step for copy in range(unroll))
            yield from range(end, stop, step) if static else self.loop(end, stop, step)
            return
        with self.scope(), self.when(start < stop):
            # LLVM reduces a loop to one add and one branch only where it ends on an exact count.
            counter, end = self.var(start), start + (stop - start + (step - 1)) // step * step
            with self.forever(hot) as leave:
                index = counter.value
                yield index
                counter.value = self.emit(I64, f"add nsw {index}, {self.index(step).text}")
                leave(counter.value.eq(end), HOT_TRIPS if hot else USUAL_TRIPS)
            if hot and self._safepoints:
                self._safepoints[0].value -= (stop - start) // step

    def grid(self, extents: Sequence[Int], hot: bool = False) -> Iterator[tuple[Int, ...]]:
        """Nested loops, the last innermost."""
        if not extents:
            yield ()
            return
        for i in self.loop(extents[0], hot=hot):
            for rest in self.grid(extents[1:], hot):
                yield i, *rest

    def ret(self, value: Value | None = None) -> None:
        """Return. What is traced next, up to the end of the block, is unreachable."""
        self._lines.append(f"ret {'void' if value is None else value}")
        self._start(self._fresh("b"))


class Exit:
    """Leaves a `forever` loop when its condition holds."""

    def __init__(self, k: Kernel, depth: int) -> None:
        self.k, self.depth, self.label = k, depth, k._fresh("b")
        self.edges: list[Edge] = []
        self.onward = ""  # the block after the latest test

    def __call__(self, condition: Value | None = None, odds: int = 0) -> None:
        k, self.onward = self.k, self.k._fresh("b")
        self.edges.append(k._edge(self.depth))
        k._branch(k.constant(I1, 1) if condition is None else condition, self.label, self.onward, odds)
        k._start(self.onward)
