"""How OpenCL C spells the kernels' expressions. Each value is computed in the outermost block that can hold it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from dnnjit.backends.gpu.kernels import Pointer, Store, free_variables
from dnnjit.backends.gpu.kinds import identity, kinds_of, operand_kind
from dnnjit.core.dtypes import BOOL, F32, F64, S32, S64, U8, U16, DType
from dnnjit.expr.node import Expr, walk

TYPES = {BOOL: "bool", U8: "uchar", U16: "ushort", S32: "int", S64: "long", F32: "float", F64: "double"}
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CASTS = ("to_real", "narrow", "as_f32", "as_f64", "widen")
_JOINS = {
    "sum": "{a} + {b}",
    "product": "{a} * {b}",
    "max": "{b} != {b} || {a} < {b} ? {b} : {a}",
    "min": "{b} != {b} || {b} < {a} ? {b} : {a}",
    "max_skipping_nan": "{a} < {b} ? {b} : {a}",
}


def literal(value: float, kind: DType) -> str:
    if kind is BOOL:
        return "true" if value else "false"
    if not kind.is_float:
        code = int(value) % (1 << kind.bits)
        return f"({TYPES[kind]}){code}{'UL' if kind is S64 else 'U'}"
    with np.errstate(over="ignore"):
        value = float(kind.numpy.type(value))
    text = "NAN" if math.isnan(value) else f"{value}".replace("inf", "INFINITY") if math.isinf(value) else ""
    return f"({TYPES[kind]})({text})" if text else f"({value.hex()}{'f' * (kind is F32)})"


def _operation(node: Expr, args: Sequence[str], operand: DType, kind: DType) -> str:
    op, name = node.op, TYPES[kind]
    if not kind.is_float and op in ("add", "sub", "mul", "shl"):  # C leaves a signed overflow undefined
        return f"({name})((u{name}){args[0]} {_SYMBOLS[op]} (u{name}){args[1]})"
    if op in _SYMBOLS:
        return f"{args[0]} {_SYMBOLS[op]} {args[1]}"
    if op in ("fma", "sqrt", "rint", "floor"):
        return f"{op}({', '.join(args)})"
    if op in ("bits", "from_bits"):
        return f"as_{name}({args[0]})"
    if op == "to_integer" and operand is S32:
        return f"({name})(uint){args[0]}"
    if op == "to_integer" or op in _CASTS:
        return f"({name}){args[0]}"
    return {
        "select": "{} ? {} : {}",
        "neg": "-{}" if kind.is_float else f"({name})-(u{name}){{}}",
        "not": "!{}" if kind is BOOL else "~{}",
        "abs": "fabs({})" if kind.is_float else f"({name})abs({{}})",
    }[op].format(*args)


@dataclass
class _Block:
    variables: frozenset[Expr]
    names: dict[Expr, str]
    lines: list[str] = field(default_factory=list)


class CWriter:
    """The body of one kernel."""

    def __init__(self, roots: Sequence[Expr], compute_type: DType, lanes: int = 1) -> None:
        """`lanes` threads, numbered by `lane`, share each outermost fold."""
        self.compute_type, self.lanes = compute_type, lanes
        self.kinds, self.free = kinds_of(roots, compute_type), free_variables(roots)
        self.blocks, self._numbers = [_Block(frozenset(), {})], count()

    def line(self, *lines: str) -> None:
        self.blocks[-1].lines += lines

    def bind(self, names: dict[Expr, str]) -> None:
        self.blocks[-1].variables |= set(names)
        self.blocks[-1].names |= names

    @contextmanager
    def block(self, head: str, names: dict[Expr, str] | None = None) -> Iterator[None]:
        self.blocks.append(_Block(frozenset(names or ()), dict(names or {})))
        yield
        inner = self.blocks.pop()
        self.line(f"{head} {{", *(f"  {line}" for line in inner.lines), "}")

    def _home(self, node: Expr) -> int:
        return max((n for n, block in enumerate(self.blocks) if block.variables & self.free[node]), default=0)

    def _known(self, node: Expr) -> str | None:
        """A name from an outer block is stale if one of the node's variables has been bound again since."""
        for block in reversed(self.blocks):
            if node in block.names:
                return block.names[node]
            if block.variables & self.free[node]:
                break
        return None

    def value(self, root: Expr, kind: DType | None = None) -> str:
        """A name for the value. `kind` is a constant's."""
        if root.op == "const":
            return literal(root.payload, kind or self.compute_type)
        for node in walk([root], lambda node: node.op == "fold" or self._known(node) is not None):
            if node.op != "const" and self._known(node) is None:
                depth = self._home(node) + 1
                inner, self.blocks = self.blocks[depth:], self.blocks[:depth]
                self.blocks[-1].names[node] = self._fold(node) if node.op == "fold" else self._defined(node)
                self.blocks += inner
        return self._known(root) or ""

    def _defined(self, node: Expr) -> str:
        kind, operand = self.kinds[node], operand_kind(node, self.kinds, self.compute_type)
        args = [literal(arg.payload, operand) if arg.op == "const" else self._known(arg) or "" for arg in node.args]
        if node.op in ("integer", "true"):
            return literal(1 if node.op == "true" else node.payload, kind)
        if node.op == "size":
            text = f"sizes[{node.payload}]"
        elif node.op == "read":
            text = element(node.payload, args[0])
            text = text if node.args[1].op == "true" else f"{args[1]} ? {text} : 0"
        else:
            text = _operation(node, args, operand, kind)
        name = f"v{next(self._numbers)}"
        self.line(f"const {TYPES[kind]} {name} = {text};")
        return name

    def _fold(self, node: Expr) -> str:
        (reduction, index), kind, number = node.payload, self.kinds[node], next(self._numbers)
        total, i, join = f"t{number}", f"i{number}", _JOINS[reduction]
        start, stop = (self.value(bound) for bound in node.args[:2])
        is_shared = self.lanes > 1 and len(self.blocks) == 1
        self.line(f"{TYPES[kind]} {total} = {literal(identity(reduction, kind), kind)};")
        first, step = (f"{start} + lane", self.lanes) if is_shared else (start, 1)
        with self.block(f"for (long {i} = {first}; {i} < {stop}; {i} += {step})", {index: i}):
            self.line(f"{total} = {join.format(a=total, b=self.value(node.args[2]))};")
        if is_shared:
            self._across(total, kind, join)
        return total

    def _across(self, total: str, kind: DType, join: str) -> None:
        """Every thread gets the join of all their totals: two short loops, in place of a tree with many barriers."""
        shared, run = f"shared_{total}", 1 << self.lanes.bit_length() // 2
        self.blocks[0].lines.insert(0, f"__local {TYPES[kind]} {shared}[{self.lanes + run}];")
        self.line(f"{shared}[lane] = {total};", BARRIER)
        with self.block(f"if (lane < {run})"):
            self.line(f"for (int j = lane + {run}; j < {self.lanes}; j += {run})")
            self.line(f"  {total} = {join.format(a=total, b=f'{shared}[j]')};")
            self.line(f"{shared}[{self.lanes} + lane] = {total};")
        self.line(BARRIER, f"{total} = {shared}[{self.lanes}];", f"for (int j = 1; j < {run}; j++)")
        self.line(f"  {total} = {join.format(a=total, b=f'{shared}[{self.lanes} + j]')};")

    def stores(self, stores: Sequence[Store]) -> list[str]:
        """Computes the values here, and gives the statements that store them."""
        return [f"{element(s.pointer, self.value(s.offset))} = {self.value(s.value)};" for s in stores]


def element(pointer: Pointer, offset: str) -> str:
    return f"((__global {TYPES[pointer.storage]}*)p{pointer.number})[{offset}]"
