"""One call of the public interface with its data: what the library, the oracle and each peer all carry out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from dnnjit.bench.dtypes import is_nibble
from dnnjit.bench.syntax.tags import Tag

T = TypeVar("T")
CACHE_LINE = 64
PADDING = "uncleared padding"  # the name of an output: how many elements of a blocked result's padding are not zero
STOCHASTIC = "stochastic_round"  # the post-op that stands for the rounding mode
TAKE_A_LIST = ("concat", "sum")


def place(values: np.ndarray, strides: Sequence[int] | None = None) -> np.ndarray:
    """A copy that starts on a cache line, as frameworks allocate, with the given byte strides or those of `values`."""
    if not values.size:
        return values.copy()
    strides = values.strides if strides is None else strides
    span = values.itemsize + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    raw = np.zeros(span + CACHE_LINE, np.uint8)
    placed: np.ndarray = np.ndarray(values.shape, values.dtype, raw, -raw.ctypes.data % CACHE_LINE, tuple(strides))
    placed[...] = values
    return placed


def spread(factors: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Float64 scales or zero points, with each group's value repeated so that they broadcast to `shape`."""
    factors = factors.astype(np.float64)
    for axis, (count, size) in enumerate(zip(factors.shape, shape)):
        if 1 < count < size:
            factors = np.repeat(factors, size // count, axis)
    return factors


def true_bytes(array: np.ndarray) -> int:
    return math.ceil(array.size / 2) if is_nibble(array.dtype) else array.nbytes


@dataclass(frozen=True)
class CaseArray:
    """Stands for `(values - zero_point) * scale`. Each of the two is 0-d, or has the rank of `values`."""

    values: np.ndarray
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    free: bool = False  # the tag was `any`, so each implementation may choose the layout
    packed: bool = False  # constant weights with a free layout
    encoding: str = ""  # "csr", "coo" or "packed": only the values other than zero are handed over
    dynamic: bool = False  # the call writes the scale too
    reductions: np.ndarray | None = None  # precomputed sums of runs of the last axis

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None or self.zero_point is not None

    def as_f64(self) -> np.ndarray:
        values = self.values.astype(np.float64)
        for apply, factors in ((np.subtract, self.zero_point), (np.multiply, self.scale)):
            if factors is not None and values.size:
                counts = (1,) * (values.ndim - factors.ndim) + factors.shape
                # Splitting axes gives a view in any layout, so each group's value is read where it is.
                groups = values.reshape([n for own, size in zip(counts, values.shape) for n in (own, size // own)])
                by_group = factors.astype(np.float64).reshape([n for count in counts for n in (count, 1)])
                apply(groups, by_group, out=groups)
        return values


@dataclass(frozen=True)
class DropoutData:
    probability: float
    seed: int
    offset: int
    mask: np.ndarray | None
    first: int = 0  # the row-major index at which a slice of the call starts


@dataclass(frozen=True)
class Call:
    """`dnnjit.<op>(*operands, **options, post_ops=post_ops, dropout=dropout, out=dst)`."""

    op: str
    operands: Sequence[CaseArray | None]
    dst: CaseArray
    options: dict[str, Any] = field(default_factory=dict)
    post_ops: Sequence[tuple[Any, ...]] = ()
    dropout: DropoutData | None = None
    flops: float = 0
    blocked: Sequence[tuple[np.ndarray, Tag]] = ()  # those of the arrays above to hand over in a blocked layout
    peer_error: float = 0  # of the largest value, where a peer's formula is rougher than its result's type

    @property
    def given(self) -> list[CaseArray]:
        return [operand for operand in self.operands if operand]

    @property
    def statistics(self) -> tuple[str, ...]:
        """The names of what the call returns after its result."""
        if not self.options.get("return_stats"):
            return self.options.get("compensation", ())
        return ("variance",) if self.op == "rms_norm" else ("mean", "variance")

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        """Of a normalization's mean and variance."""
        shape, groups = self.dst.values.shape, self.options.get("groups", 1)
        return {"batch_norm": shape[1:2], "group_norm": (shape[0], groups)}.get(self.op, shape[:-1])

    def fresh(self) -> Self:
        """The same call on its own copy of everything that it writes."""
        copies = {id(array): place(array) for array in self.written().values()}

        def own(array: Any) -> Any:
            return copies.get(id(array), array)

        return replace(
            self,
            operands=[x and replace(x, values=own(x.values)) for x in self.operands],
            dst=replace(self.dst, values=own(self.dst.values), scale=own(self.dst.scale)),
            dropout=self.dropout and replace(self.dropout, mask=own(self.dropout.mask)),
            blocked=[(own(array), tag) for array, tag in self.blocked],
        )

    def written(self) -> dict[str, np.ndarray]:
        mask, scale = self.dropout.mask if self.dropout else None, self.dst.scale if self.dst.dynamic else None
        arrays = {"scale": scale, "dst": self.dst.values, "mask": mask}
        return {name: array for name, array in arrays.items() if array is not None}

    def traffic(self) -> tuple[int, int]:
        """The bytes that any implementation must read, and must write."""
        items = [*self.options.values(), *(item for post_op in self.post_ops for item in post_op)]
        items += [x.values[x.values != 0] if x.encoding else x.values for x in self.given]
        items += [array for x in self.given for array in (x.scale, x.zero_point)]
        items += [self.dst.values for post_op in self.post_ops if post_op[0] == "sum"]
        read = sum(true_bytes(item) for item in items if isinstance(item, np.ndarray))
        return read, sum(map(true_bytes, self.written().values()))


@dataclass(frozen=True)
class RecurrentCall(Call):
    """`dst` is y, or for a backward call the gradient of x."""

    names: tuple[str, ...] = ()  # of the operands
    seeds: dict[str, np.ndarray] = field(default_factory=dict)  # of a backward call: the gradients of y, h and c
    trains: bool = False
    overwrites: bool = False  # oneDNN's flag: else it adds to the weights' gradients

    @property
    def named(self) -> dict[str, CaseArray]:
        return dict(zip(self.names, self.given, strict=True))

    def traffic(self) -> tuple[int, int]:
        read, written = super().traffic()
        return (read + sum(map(true_bytes, self.seeds.values())), read) if self.seeds else (read, written)


@dataclass(frozen=True)
class Contender:
    """One implementation of a call, ready to run."""

    name: str
    run: Callable[[], object]
    results: Callable[[], dict[str, np.ndarray]]  # runs once, and gives "dst" and any further outputs

    @staticmethod
    def of(name: str, run: Callable[[], T], read: Callable[[T], dict[str, np.ndarray]]) -> "Contender":
        """`read` collects the outputs after a run, given what that returned."""
        return Contender(name, run, lambda: read(run()))


Implementation = Callable[[Call], list[Contender]]  # each of its forms that may be the fastest
