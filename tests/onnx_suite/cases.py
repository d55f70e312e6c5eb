"""A case, and the seeded draws that it is made of."""

import random
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from support.onnx_models import model, node

from dnnjit.frontends.onnx.model import TYPES

F16, F32, F64, BF16 = map(np.dtype, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16))
S8, U8, S32, S64, BOOL = map(np.dtype, (np.int8, np.uint8, np.int32, np.int64, bool))
DTYPES = {f"tensor({TensorProto.DataType.Name(code).lower()})": dtype.numpy for code, dtype in TYPES.items()}
OLDEST_OPSET = 7
GENERATORS = {}


def generator(*operators):
    """Registers a function from a `Draw` to a `Case`. `ms.` before an operator stands for com.microsoft."""

    def register(function):
        GENERATORS.update({name.replace("ms.", "com.microsoft."): function for name in operators})
        return function

    return register


def is_float(dtype):
    return "float" in dtype.name


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass
class Case:
    nodes: list
    operands: dict
    opset: int
    fed: set  # the other operands are initializers
    outputs: list
    exact: bool = False  # to the bit, but for a NaN's payload
    magnitude: float = 1.0  # of the terms that may cancel in a result
    requantized: bool = False  # whether a value near a tie may get the next code
    invalid: bool = False  # whether the operands' values must be refused
    single: bool = False  # whether the oracles have only f32's digits, even in f64
    disputed: bool = False  # whether ONNX's reference differs from ONNX Runtime, and so cannot stand in for it
    stepwise: bool = False  # whether the reference is the oracle, as ONNX Runtime skips roundings between nodes

    @property
    def operator(self):
        return self.nodes[-1].op_type

    @property
    def feed(self):
        return {name: x for name, x in self.operands.items() if name in self.fed}

    def model(self):
        constants = {name: x for name, x in self.operands.items() if name not in self.fed}
        return model(self.nodes, self.feed, constants, self.outputs, self.opset)

    def __str__(self):
        with np.printoptions(threshold=24, linewidth=1000, floatmode="unique"):
            operands = [
                f"{name} {'fed' if name in self.fed else 'constant'} {x.dtype}{list(x.shape)} {x.ravel()}"
                for name, x in self.operands.items()
            ]
        nodes = [" ".join(onnx.printer.to_text(each).split()) for each in self.nodes]
        return "\n".join([f"opset {self.opset}", *nodes, *operands])


@cache
def _schemas(operator):
    """Every version from the oldest opset on. ONNX Runtime has those of its own operators."""
    found = [each for each in onnx.defs.get_all_schemas_with_history() if each.name == operator and not each.domain]
    found = found or [each for each in get_all_operator_schema() if f"{each.domain}.{each.name}".strip(".") == operator]
    first = max((each.since_version for each in found if each.since_version <= OLDEST_OPSET), default=0)
    return sorted((each for each in found if each.since_version >= first), key=lambda each: each.since_version)


def _edges(dtype, extremes):
    if not is_float(dtype):
        low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
        beyond_floats = [n for n in (2**24 + 1, 2**53 + 1, -(2**53) - 1, 2**32 + 5, 200, -129) if low < n < high]
        return [0, 1, max(low, -1), *([low, low + 1, high, high - 1, high // 2 + 1, *beyond_floats] * extremes)]
    info = ml_dtypes.finfo(dtype)
    largest, tiny = float(info.max), float(info.smallest_normal)
    ordinary = [0.5, -0.5, 1.5, 2.5, -2.5, 1, -1, 3, -3, 20, -20, 89, -100, 300.7, 1e-4, 1e-10, 1e10, -3e9]
    far = [largest, -largest, tiny, -tiny, largest**0.5 * 2, *(n for n in ordinary if abs(n) < largest)]
    return [np.nan, np.inf, -np.inf, 0.0, -0.0, *(far if extremes else ())]


class Draw:
    """The random choices of one case. Each is a function of the operator, the seed and the case's number alone."""

    def __init__(self, operator, seed, number):
        self.operator, self.random = operator, random.Random(f"{operator} {seed} {number}")
        self.numpy = np.random.default_rng(self.random.getrandbits(64))
        self.has_edges, self.opset = self.flag(0.6), 21
        if schemas := _schemas(operator):
            self.schema = self.pick(*(each for each in schemas if not each.deprecated or len(schemas) < 2))
            if not self.schema.domain:
                self.opset = max(self.schema.since_version, OLDEST_OPSET)

    def pick(self, *options):
        return self.random.choice(options)

    def flag(self, chance=0.5):
        return self.random.random() < chance

    def between(self, low, high):
        return self.random.randint(low, high)

    def maybe(self, *options):
        """One of them, or None, which leaves an input or attribute out."""
        return self.pick(*options) if self.flag(0.65) else None

    def has(self, name):
        return name in self.schema.attributes or name in [each.name for each in self.schema.inputs]

    def dtype(self, position=0, among=None):
        """A type that the operator's input allows and that dnnjit has."""
        port = self.schema.inputs[position]
        name = port.type_str if hasattr(port, "type_str") else port.typeStr
        allowed = {each.type_param_str: each.allowed_type_strs for each in self.schema.type_constraints}.get(
            name, [name]
        )
        found = [dtype for text, dtype in DTYPES.items() if text in allowed and (among is None or dtype in among)]
        return self.pick(*found, *[F32] * (F32 in found) * (1 + len(found) // 4))

    def size(self, empty=0.04):
        return 0 if self.flag(empty) else self.pick(1, 1, 2, 2, 3, 3, 4, 5, 7)

    def shape(self, least=0, most=4, empty=0.04):
        """At times with one axis longer than a vector."""
        shape = [self.size(empty) for _ in range(self.between(least, most))]
        if shape and self.flag(0.3):
            shape[self.between(0, len(shape) - 1)] = self.pick(9, 17, 33)
        return tuple(shape)

    def within(self, shape):
        """A shape that broadcasts to this one."""
        tail = shape[self.between(0, len(shape)) * self.flag() :]
        return tuple(1 if self.flag(0.25) else n for n in tail)

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.random.sample(range(rank), self.between(min(least, rank), rank))
        return np.int64([axis - rank * (self.opset >= 11 and self.flag(0.3)) for axis in chosen])

    def integers(self, shape, low, high, dtype=S64):
        return np.asarray(self.numpy.integers(low, high, shape, endpoint=True)).astype(dtype)

    def reals(self, *shape, dtype=F32):
        return np.asarray(self.numpy.standard_normal(shape, F32)).astype(dtype)

    def tensor(self, shape, dtype, extremes=True, share=0.4):
        """Small numbers, at times with many ties. In some cases this share of them are edge values."""
        if dtype == BOOL:
            return self.integers(shape, 0, 1, BOOL)
        if is_float(dtype) and self.flag(0.7):
            x = np.asarray(self.reals(*shape) * 2).astype(dtype)
        else:
            x = self.integers(shape, 0 if dtype.name[0] == "u" else -4, 5, dtype)
        if self.has_edges:
            edges = self.numpy.choice(np.array(_edges(dtype, extremes), F64 if is_float(dtype) else S64), shape)
            x = np.where(self.numpy.random(shape) < share, np.asarray(edges).astype(dtype), x)
        return x

    def terms(self, shape, dtype):
        """For sums, where a huge float would hide the others, and a few NaNs would reach every result."""
        share = min(0.3, 1 / max(np.prod(shape), 1)) if is_float(dtype) else 0.3
        return self.tensor(shape, dtype, not is_float(dtype), share)

    def graph(self, nodes, operands, outputs=None, **options):
        """All operands are fed, or the first, or none, or some."""
        operands = {name: np.asarray(x) for name, x in operands.items()}
        names = list(operands)
        fed = self.pick(names, names, names[:1], names[:1], [], [name for name in names if self.flag()])
        return Case(nodes, operands, self.opset, set(fed), outputs or list(filter(None, nodes[-1].output)), **options)

    def node(self, *inputs, outputs="y", judged=None, **named):
        """A keyword is an attribute or an input as the opset has it, and is dropped where the opset has neither."""
        ports, given, attributes = [each.name for each in self.schema.inputs], dict(enumerate(inputs)), {}
        for name, value in named.items():
            if value is not None and name in self.schema.attributes:
                is_tensor = isinstance(value, np.ndarray | np.generic)
                attributes[name] = value.tolist() if is_tensor else value
            elif name in ports:
                given[ports.index(name)] = value
        operands = {f"x{i}": x for i, x in sorted(given.items()) if x is not None}
        count = max((i + 1 for i, x in given.items() if x is not None), default=0)
        names = ",".join(f"x{i}" if f"x{i}" in operands else "" for i in range(count))
        attributes = {name: value for name, value in attributes.items() if not isinstance(value, list) or value}
        made = node(self.operator.replace("com.microsoft.", "ms."), names, outputs, **attributes)
        return self.graph([made], operands, **judged or {})


EXACT, SINGLE = {"exact": True}, {"single": True}
