"""How a dot instruction is emitted. Its operands and accumulators pass through a kernel as the bits of f32 lanes."""

from dnnjit.backends.cpu import scalable
from dnnjit.core.dtypes import BF16, DType
from dnnjit.core.vnni import LANE_BITS, VnniGroup
from dnnjit.ir.dots import Dot
from dnnjit.jit.values import FLOAT, HALF, I16, I32, Type, Value

BFLOAT = Type("bfloat")


def _elements(vector: Value, dtype: DType) -> Value:
    element = BFLOAT if dtype is BF16 else HALF if dtype.is_float else Type(f"i{dtype.bits}")
    return vector.bitcast(element.times(vector.type.lanes * LANE_BITS // dtype.bits))


def multiply_add(dot: Dot, a: Value, b: Value, accumulators: Value) -> Value:
    if 0 < dot.lanes < (lanes := accumulators.type.lanes):
        halves = range(lanes // 2), range(lanes // 2, lanes)
        low, high = (multiply_add(dot, *(vector.shuffle(half) for vector in (a, b, accumulators))) for half in halves)
        return low.shuffle(range(lanes), high)
    k, total = accumulators.k, accumulators if dot.a.is_float else accumulators.bitcast(accumulators.type.of(I32))
    operands = [_elements(a, dot.a), _elements(b, dot.b)][:: -1 if dot.swapped else 1]
    if not dot.intrinsic:
        for x, y in zip(_spread(a, dot.a), _spread(b, dot.b)):
            total += x * y
    elif dot.style == "dot":
        total = k.call(dot.intrinsic, total.type, total, *operands)
    elif dot.style == "last":
        total = k.call(dot.intrinsic, total.type, *operands, total)
    elif dot.style == "scalable":
        whole = [scalable.widened(vector) for vector in (total, *operands)]
        total = scalable.narrowed(k.call(dot.intrinsic, whole[0].type, *whole), total.type)
    elif dot.style == "pairs":
        total += k.call(dot.intrinsic, total.type, *operands)
    else:
        pairs = k.call(dot.intrinsic, I16.times(2 * accumulators.type.lanes), *operands)
        total += k.call(dot.then, total.type, pairs, pairs.like(1))
    return total.bitcast(accumulators.type)


def _spread(vector: Value, dtype: DType) -> list[Value]:
    """Each of a lane's values as a vector of s32 or f32."""
    group, bits = vector.bitcast(vector.type.of(I32)), dtype.bits
    tops = [group << shift if shift else group for shift in range(0, LANE_BITS, bits)]
    if dtype is BF16:
        return [(top & -(1 << bits)).bitcast(vector.type) for top in tops]
    if dtype.is_float:
        return [top.shift_down(bits).resize(I16).bitcast(top.type.of(HALF)).resize(FLOAT) for top in tops]
    if bits == LANE_BITS:
        return tops
    return [top >> LANE_BITS - bits if dtype.kind == "signed" else top.shift_down(LANE_BITS - bits) for top in tops]


def add_accumulators(dot: Dot | None, a: Value, b: Value) -> Value:
    if dot is None or dot.a.is_float:
        return a + b
    return (a.bitcast(a.type.of(I32)) + b.bitcast(a.type.of(I32))).bitcast(a.type)


def decode_vnni(raw: Value, dtype: VnniGroup) -> Value:
    """Converts each lane's adjacent elements to the dot instruction's operand type."""
    elements = raw.bitcast(Type(f"i{8 * dtype.element.size}", raw.type.lanes * dtype.count))
    is_signed = dtype.element.kind == "signed"
    if dtype.element.bits == 4:  # ml_dtypes ignores the byte's upper half
        elements = ((elements & 15) ^ 8) - 8 if is_signed else elements & 15
    operands = elements.resize(Type(f"i{dtype.operand.bits}"), is_signed)
    return (operands + dtype.offset if dtype.offset else operands).bitcast(raw.type.of(FLOAT))


def encode_vnni(value: Value, dtype: VnniGroup) -> Value:
    operands = value.bitcast(Type(f"i{dtype.operand.bits}", value.type.lanes * dtype.count))
    elements = (operands - dtype.offset if dtype.offset else operands).resize(Type(f"i{8 * dtype.element.size}"))
    elements = elements & 15 if dtype.element.bits == 4 else elements
    return elements.bitcast(Type(f"i{dtype.compact.bits}", value.type.lanes))
