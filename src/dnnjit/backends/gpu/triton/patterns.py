"""What Triton must be shown in a core kernel: its narrow types, its divisions, and what holds a value exactly.

Nodes are interned, so a pattern is found by building it again and comparing.
"""

from collections.abc import Iterable, Mapping, Sequence

from dnnjit.backends.gpu import formats
from dnnjit.backends.gpu.indexing import SMALL_BITS
from dnnjit.core.dtypes import BF16, E2M1, E4M3, E5M2, F16, F32, S4, S8, U4, U8, DType
from dnnjit.expr.node import Expr, walk
from dnnjit.expr.primitives import to_integer

Decoded = Mapping[Expr, tuple[Expr, DType]]

HALVES = (BF16, F16)
_NARROW = (*HALVES, E4M3, E5M2, E2M1, S8, U8, S4, U4)


def decoded(roots: Iterable[Expr]) -> Decoded:
    """For each node that is a narrow element's value, its code and its type."""
    found = {}
    for code in (node for node in walk(roots) if node.op == "read" or nibble(node)):
        for dtype in _NARROW:
            if formats.storage(dtype) is code.payload.storage if code.op == "read" else dtype.bits == 4:
                found[formats.decode(code, dtype)] = code, dtype
                if not dtype.is_float:
                    found[formats.decode_integer(code, dtype)] = code, dtype
    return found


def nibble(node: Expr) -> tuple[Expr, Expr] | None:
    """The `read` of its byte and its offset in values, where the node is one half of a byte."""
    if node.op != "and" or node.args[0].op != "shr" or (read := node.args[0].args[0]).op != "read":
        return None
    if read.args[0].op != "shr":
        return None
    offset = read.args[0].args[0]
    return (read, offset) if node is read >> to_integer((offset & 1) << 2, 32) & 15 else None


def in_pairs(offset: Expr, sizes: Sequence[int]) -> tuple[Expr, list[Expr]] | None:
    """An offset as one variable and other terms, where all of those are even."""
    terms = [node for node in walk([offset], lambda node: node.op != "add") if node.op != "add"]

    def is_even(term: Expr) -> bool:
        factor = term.args[1] if term.op == "mul" else term
        return factor.op == "size" and not sizes[factor.payload] % 2

    even, odd = ([term for term in terms if is_even(term) == side] for side in (True, False))
    return (odd[0], even) if len(odd) == 1 and odd[0].op == "index" else None


def encoded(code: Expr, dtypes: Sequence[DType]) -> tuple[Expr, DType] | None:
    """The f32 that `code` is the rounding of, and to which of the types."""
    for test in reversed([node for node in walk([code]) if node.op == "ne" and node.args[0] is node.args[1]]):
        for dtype in dtypes:
            if formats.encode(test.args[0], F32, dtype) is code:
                return test.args[0], dtype
    return None


def division(node: Expr, sizes: Sequence[int]) -> tuple[Expr, int] | None:
    """The index and the divisor, where `indexing.divided` made the node."""
    if node.op != "shr" or node.args[0].op != "mul":
        return None
    (index, factor), shift = node.args[0].args, node.args[1]
    if factor.op != "size" or shift.op != "size":
        return None
    multiplier, bits = sizes[factor.payload], sizes[shift.payload]
    if multiplier <= 0 or not SMALL_BITS <= bits <= 2 * SMALL_BITS:
        return None
    divisor = -(-(1 << bits) // multiplier)
    return (index, divisor) if -(-(1 << bits) // divisor) == multiplier else None


def halves_of(dtype: DType) -> tuple[DType, ...]:
    """The 16-bit floats that hold every value of a type."""
    return (dtype,) if dtype in HALVES else HALVES if dtype in _NARROW else ()


def halves_holding(node: Expr, elements: Decoded) -> tuple[DType, ...]:
    """Likewise for an element, or for an integer element less another."""
    if node in elements:
        return halves_of(elements[node][1])
    if node.op != "sub" or any(arg not in elements or elements[arg][1].is_float for arg in node.args):
        return ()
    (low, high), (least, most) = (elements[arg][1].limits for arg in node.args)
    return tuple(dtype for dtype in HALVES if max(high - least, most - low) <= 2 << dtype.mantissa)
