"""The two kernels that a back end spells. Neither names a buffer or a size, so each is its own cache key.

Their expressions hold `Expr`'s primitives (but not `rarely`) and these nodes:

    integer, true        a 64-bit constant, the payload; a condition that holds
    index                the variable that the payload names
    size                 the launch's `sizes[payload]`
    read(offset, mask)   the element at an offset from the payload, a `Pointer`. Where the mask fails: 0, and no access
    fold(start, stop, x) the payload is (one of REDUCTIONS, a variable): x reduced for the variable in that range
    sum                  a `GemmKernel`'s sum, of the payload's kind
    as_f32(x), widen(i)  x as an f32; a 32-bit integer sign-extended to 64 bits

`kinds.kinds_of` gives their types. u8 and u16 are read as 32-bit integers, zero-extended, and cut when stored.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dnnjit.backends.gpu import formats
from dnnjit.backends.gpu.elements import Addressing, Write
from dnnjit.backends.gpu.indexing import Size, variable
from dnnjit.backends.gpu.kinds import kinds_of
from dnnjit.core.dtypes import U8, DType
from dnnjit.core.view import Buffer
from dnnjit.expr import functions
from dnnjit.expr.node import Expr, rewrite, walk
from dnnjit.expr.primitives import OPERANDS, select, to_integer

BATCH, ROW, COLUMN, K = map(variable, ("batch", "row", "column", "depth"))


class Pointer(NamedTuple):
    number: int  # among the launch's buffers
    storage: DType  # U8, U16, S32, S64, F32 or F64


class Store(NamedTuple):
    pointer: Pointer
    offset: Expr
    value: Expr


@dataclass(frozen=True)
class MapKernel:
    """For each ROW and COLUMN, the stores. Every load of an index comes before its stores.

    A store that does not depend on COLUMN is made once for its row, after the others. `lanes` is one of:
    "rows", where neighbouring rows are neighbours in memory and each suits one thread;
    "columns", where threads should share a row's columns and its outermost folds;
    "ordered", which is "rows" with the promise that a row's columns are done one after the other.
    """

    compute_type: DType
    stores: tuple[Store, ...]
    rows: Expr
    columns: Expr
    lanes: str


@dataclass(frozen=True)
class GemmKernel:
    """For each BATCH, ROW and COLUMN, the stores. Their `sum` is that of a b, for K from `start` up to `stop`.

    `a` does not depend on COLUMN, nor `b` on ROW, and neither may be evaluated outside the ranges. The bounds depend on
    BATCH at most.
    """

    compute_type: DType
    stores: tuple[Store, ...]
    rows: Expr
    columns: Expr
    start: Expr
    stop: Expr
    a: Expr
    b: Expr
    accumulator: DType  # the kind of a, b and the sum: the compute type, S32 or S64
    types: tuple[DType, DType]  # that hold every value of a and of b exactly, for matrix instructions
    along_k: tuple[bool, bool]  # whether it is K that steps through a's memory, and b's


@dataclass(frozen=True)
class Launch:
    kernel: MapKernel | GemmKernel
    grid: tuple[int, int, int]  # batches, the most rows of any, and columns
    buffers: tuple[Buffer, ...]
    outputs: frozenset[Buffer]
    sizes: tuple[int, ...]
    name: str
    work: int  # about how many terms it evaluates
    message: str = ""  # for a check: the call is refused if it leaves anything but 0 in its one output, an s32
    relaxed: bool = False  # whether `fpmath` allows its products less precision


def expressions_of(kernel: MapKernel | GemmKernel) -> list[Expr]:
    own = [value for value in vars(kernel).values() if isinstance(value, Expr)]
    return [*(part for store in kernel.stores for part in store[1:]), *own]


def free_variables(roots: Sequence[Expr]) -> dict[Expr, frozenset[Expr]]:
    """The variables that each node depends on. A product's `sum` counts as one."""
    free: dict[Expr, frozenset[Expr]] = {}
    for node in walk(roots):
        if node.op == "fold":
            start, stop, value = (free[arg] for arg in node.args)
            free[node] = start | stop | value - {node.payload[1]}
        else:
            free[node] = frozenset([node] if node.op in ("index", "sum") else []).union(*map(free.get, node.args))  # type: ignore[arg-type]
    return free


class Numbering:
    """Turns expressions over views into a kernel's, and collects the arguments that they need."""

    def __init__(self, compute_type: DType, misaligned: Collection[Buffer]) -> None:
        self.compute_type, self.misaligned = compute_type, misaligned
        self.buffers: dict[Buffer, int] = {}
        self.sizes: dict[Size, int] = {}

    def kernel(self, outline: MapKernel | GemmKernel, writes: Sequence[Write]) -> MapKernel | GemmKernel:
        """`outline` with the writes as its stores."""
        kinds = kinds_of([write.value for write in writes], self.compute_type)
        stores = [store for write in writes for store in self._stores(write, kinds[write.value])]
        fields = {name: value for name, value in vars(outline).items() if isinstance(value, Expr)}
        roots = [*(part for store in stores for part in store[1:]), *fields.values()]
        done = iter(rewrite(functions.expand(roots, self.compute_type.bits, True), self._lowered))
        stores = [Store(store.pointer, next(done), next(done)) for store in stores]
        return replace(outline, stores=tuple(stores), **dict(zip(fields, done)))  # type: ignore[arg-type]

    def _parts(self, place: Addressing, offset: Expr) -> list[tuple[Pointer, Expr]]:
        """Where an element lies: in one piece, or byte by byte if it may be unaligned."""
        number = self.buffers.setdefault(place.buffer, len(self.buffers))
        if place.dtype.size == 1 or (place.unit > 1 and place.buffer not in self.misaligned):
            return [(Pointer(number, formats.storage(place.dtype)), offset)]
        return [(Pointer(number, U8), offset * place.unit + byte) for byte in range(place.dtype.size)]

    def _code(self, element: Expr) -> Expr:
        (offset, mask), place = element.args, element.payload
        if place.buffer.constant and place.buffer.constant.view.dtype.bits == 4:  # it holds two values a byte
            ((pointer, _),) = self._parts(place, offset)
            return Expr("read", (offset >> 1, mask), pointer) >> to_integer((offset & 1) << 2, 32) & 15
        parts = [Expr("read", (at, mask), pointer) for pointer, at in self._parts(place, offset)]
        return parts[0] if len(parts) == 1 else formats.joined(parts, place.dtype)

    def _stores(self, write: Write, kind: DType) -> Iterator[Store]:
        value, dtype = write.value, write.place.dtype
        is_copy = value.op == "element" and value.payload.dtype is dtype  # that moves bits
        code = self._code(value) if is_copy else formats.encode(value, kind, dtype)
        parts = self._parts(write.place, write.offset)
        for (pointer, offset), part in zip(parts, [code] if len(parts) == 1 else formats.parted(code, dtype)):
            yield Store(pointer, offset, part)

    def _lowered(self, node: Expr) -> Expr | None:
        if node.op == "size":
            return Expr("size", (), self.sizes.setdefault(node.payload, len(self.sizes)))
        if node.op in ("element", "whole_element"):
            decode = formats.decode if node.op == "element" else formats.decode_integer
            return decode(self._code(node), node.payload.dtype)
        if node.op == "rounded":
            (x,) = node.args
            return formats.rounded(x, kinds_of([x], self.compute_type)[x], node.payload.dtype)
        if node.op == "rarely":
            condition, usual, *operands = node.args
            (expression,) = rewrite(rewrite([node.payload], self._lowered), dict(zip(OPERANDS, operands)).get)
            return select(condition, expression, usual)
        return node.args[0] if node.op == "keep" else None
