"""What all drivers share: seeded data, layouts, scales and zero points, post-ops and the destination."""

import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnjit.bench.blocks import filled
from dnnjit.bench.call import STOCHASTIC, Call, CaseArray, DropoutData, place
from dnnjit.bench.dtypes import DTYPES, F32, is_integer, limits, store, whole_range
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.syntax.attributes import DYNAMIC_POLICIES, ELTWISE, Broadcast, Policy, PostOp, Quantization
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.syntax.problems import Axis
from dnnjit.bench.syntax.tags import ROW_MAJOR, Tag
from dnnjit.core.memory import MACHINE_BYTES

Shape = tuple[int, ...]

POLICY_MASKS = {"common": 0, "host_scalar": 0, "per_tensor": -1, "per_oc": 2, "per_ocic": 3}
POLICY_MASKS |= {"per_dim_0": 1, "per_dim_1": 2, "per_dim_01": 3, "per_dim_2": 4, "per_dim_3": 8}
UNWRITTEN = 77  # what an integer output holds before the call; a float one holds NaN


def masked(shape: Shape, mask: int) -> Shape:
    """`shape` with a 1 in each dimension whose bit is clear."""
    return tuple(size if mask >> axis & 1 else 1 for axis, size in enumerate(shape))


def lay_out(values: np.ndarray, tag: Tag, strides: Shape = ()) -> np.ndarray:
    """`values` at the given element strides, or else dense in the order of `tag`'s letters."""
    if strides and len(strides) != values.ndim:
        raise InvalidCase(f"{len(strides)} strides for {values.ndim} dimensions")
    if strides:
        span = 1
        for stride, size in sorted(zip(strides, values.shape)):
            if size > 1 and stride < span:
                raise InvalidCase(f"strides {strides} overlap in shape {values.shape}")
            span += (size - 1) * stride
        _require_memory(span * values.itemsize)
    else:
        order = tag.order(values.ndim)
        inner = [order[order.index(axis) + 1 :] for axis in range(values.ndim)]
        strides = tuple(math.prod(values.shape[axis] for axis in axes) for axes in inner)
    return place(values, [stride * values.itemsize for stride in strides])


def check_axis(axis: int, shape: Shape) -> int:
    if axis >= len(shape):
        raise InvalidCase(f"axis {axis} of {len(shape)} dimensions")
    return axis


def _require_memory(nbytes: int) -> None:
    if nbytes > MACHINE_BYTES // 3:
        raise MemoryError(f"a tensor of {nbytes} bytes is too large for this machine")


def window_options(axes: Sequence[Axis], *names: str) -> dict[str, object]:
    return {name: tuple(getattr(axis, name) for axis in axes) for name in names}


def eltwise_arguments(name: str, alpha: float, beta: float) -> tuple[Any, ...]:
    """The algorithm's forward name, and those of its parameters that it reads, rounded to f32."""
    if name.startswith("clip") and beta < alpha:
        raise InvalidCase(f"{name} with beta below alpha")
    if name in ("relu_dst", "elu_dst") and alpha < 0:
        raise InvalidCase(f"{name} with a negative alpha")
    name = name.removesuffix("_dst")
    return name, *store(np.array([alpha, beta]), F32).tolist()[: ELTWISE[name]]


class Builder:
    """Makes the arrays of one case. They depend on nothing but the case, so any failure can be run again."""

    def __init__(self, case: Case, gentle: bool) -> None:
        self.case, self.gentle = case, gentle
        self.random = np.random.default_rng(zlib.crc32(str(case).encode(errors="replace")))
        self.unused = {(flag, name) for flag in ("attr-scales", "attr-zero-points") for name in case[flag]}
        self.blocked: list[tuple[np.ndarray, Tag]] = []

    def drawn(
        self, shape: Shape, dtype: np.dtype, make: Callable[[Shape], np.ndarray], whole: Collection[int] = ()
    ) -> np.ndarray:
        """`make`'s values in that type. A large array is made in blocks, which span the `whole` axes."""
        _require_memory(math.prod(shape) * dtype.itemsize)
        return filled(shape, lambda block: store(make(block), dtype), whole)

    def integers(self, shape: Shape, dtype: np.dtype, reach: int) -> np.ndarray:
        """Whole numbers of at most `reach` in size, which `dtype` holds exactly."""
        _require_memory(2 * math.prod(shape))
        low, high = whole_range(dtype)
        return self.random.integers(max(low, -reach), min(high, reach), shape, np.int16, endpoint=True)

    def numbers(self, shape: Shape, dtype: np.dtype, reach: int = 8, nonzero: bool = False) -> np.ndarray:
        """Values of at most `reach` in size, in steps of 1 for integers and 1/4 for floats: sums of them are exact."""
        steps = 1 if is_integer(dtype) else min(4, whole_range(dtype)[1] // 4)

        def make(block: Shape) -> np.ndarray:
            values = self.integers(block, dtype, reach * steps)
            if nonzero:
                values[values == 0] = 1
            return values / np.float32(steps)

        return self.drawn(shape, dtype, make)

    def with_batch(self, shape: Shape) -> Shape:
        return (self.case.get("mb") or shape[0], *shape[1:])

    def image_shapes(self) -> tuple[Shape, Shape]:
        """The source's and the result's shape, for a problem of named sizes."""
        sizes, axes = self.case.problem.sizes, self.case.problem.axes
        source = (sizes["mb"], sizes["ic"], *(axis.source for axis in axes))
        result = (sizes["mb"], sizes.get("oc", sizes["ic"]), *(axis.result for axis in axes))
        return self.with_batch(source), self.with_batch(result)

    def _mask(self, policy: Policy, role: str, rank: int) -> int:
        """Which dimensions a policy's values vary along. `role` is an argument's name, or a post-op's."""
        if isinstance(policy, int):
            return policy
        if policy in DYNAMIC_POLICIES:
            if role != "dst":
                raise InvalidCase(f"dynamic scales on {role}")
            return POLICY_MASKS["per_tensor"]
        driver, last = self.case.driver, 1 << rank - 1
        if driver == "matmul" and role in ("src", "wei", "dst"):
            return {"per_oc": last, "per_dim_1": last, "per_ocic": last | last >> 1}.get(policy, POLICY_MASKS[policy])
        if policy == "per_oc" and role == "wei":
            return 3 if self.case.problem.sizes.get("g") else 1
        return last if policy == "per_oc" and driver == "lnorm" else POLICY_MASKS[policy]

    def _factors(self, flag: str, role: str, shape: Shape, choices: Sequence[float]) -> np.ndarray | None:
        spec: Quantization | None = self.case[flag].get(role)
        if spec is None:
            return None
        self.unused.discard((flag, role))
        dtype = DTYPES[spec.dtype]
        if spec.value is not None:
            return store(np.array(float(spec.value)), dtype)
        mask = self._mask(spec.policy, role, len(shape))
        counts = list(masked(shape, mask))
        for axis, group in zip((len(shape) - 2, len(shape) - 1), spec.groups):
            if axis >= 0 and mask >> axis & 1:
                if shape[axis] % group:
                    raise InvalidCase(f"groups of {group} do not divide the {shape[axis]} values of {role}")
                counts[axis] //= group
        return store(self.random.choice(choices, counts), dtype)

    def quantized(self, role: str, values: np.ndarray, free: bool = False) -> CaseArray:
        """Attaches the argument's scales and zero points. Varying scales are powers of two, which round nothing."""
        scale = self._factors("attr-scales", role, values.shape, (0.5, 1.0, 2.0))
        zero_point = self._factors("attr-zero-points", role, values.shape, (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0))
        if role == "wei" and zero_point is not None and not is_integer(values.dtype):
            raise InvalidCase("zero points on floating-point weights")
        dynamic = scale is not None and self.case["attr-scales"][role].policy in DYNAMIC_POLICIES
        if dynamic and (zero_point is not None or is_integer(values.dtype) or values.itemsize > 1):
            raise InvalidCase("dynamic scales need an f8 or f4 destination without a zero point")
        return CaseArray(values, scale, zero_point, free, dynamic=dynamic, reductions=self._reductions(role, values))

    def _reductions(self, role: str, values: np.ndarray) -> np.ndarray | None:
        if (spec := self.case["attr-precomputed-reductions"].get(role)) is None:
            return None
        length = spec.groups[1] if spec.groups else values.shape[-1]
        if (self.case.driver, role) != ("matmul", "src") or not is_integer(values.dtype) or values.shape[-1] % length:
            raise InvalidCase("precomputed reductions are sums over equal runs of an integer matmul source's rows")
        return values.astype(np.int32).reshape(*values.shape[:-1], -1, length).sum(-1, np.int32)

    def array(self, values: np.ndarray, tag: Tag, strides: Shape = ()) -> np.ndarray:
        """`values` laid out, and noted for a blocked copy where the tag has blocks."""
        array = lay_out(values, tag, strides)
        if tag.blocked and not strides:
            _require_memory(math.prod(size for size, _ in tag.blocks) * values.itemsize)
            self.blocked.append((array, tag))
        return array

    def _layout(self, array: np.ndarray) -> tuple[object, ...]:
        return array.dtype, array.shape, array.strides, [tag.blocks for known, tag in self.blocked if known is array]

    def operand(
        self, role: str, values: np.ndarray, tag: Tag, usual: Tag = ROW_MAJOR, strides: Shape = ()
    ) -> CaseArray:
        """An argument in the layout of its strides or tag, where `any` gives the `usual` one."""
        free = tag.free and not strides
        return self.quantized(role, self.array(values, tag.or_else(usual), strides), free)

    def _tensor(self, post_op: str, spec: Broadcast, shape: Shape, usual: Tag) -> np.ndarray:
        own = masked(shape, self._mask(spec.policy, post_op, len(shape)))
        values = self.numbers(own, DTYPES[spec.dtype], 4, nonzero=post_op == "div")
        return lay_out(values, usual) if spec.tag.free else self.array(values, spec.tag)

    def _post_op(self, spec: PostOp, shape: Shape, usual: Tag) -> tuple[object, ...]:
        if spec.name == "sum":
            scale, zero_point = float(np.float32(spec.numbers[0])), spec.numbers[1]
            if spec.dtype != "undef":
                return "sum", scale, zero_point, DTYPES[spec.dtype]
            return ("sum", scale, zero_point) if zero_point else ("sum", scale)
        if spec.name == "dw":
            if self.case.driver != "conv" or len(shape) != 4:
                raise InvalidCase("a depthwise post-op follows only a 2D convolution")
            kernel, stride, padding = map(int, spec.numbers)
            weights = self.numbers((shape[1], 1, kernel, kernel), DTYPES[self.case["dt"][1]], 1)
            bias = self.numbers(shape[1:2], F32) if self.case["dir"] == "fwd_b" else None
            return "depthwise", weights, bias, stride, padding
        if spec.name == "select":
            other, condition = (self._tensor(spec.name, tensor, shape, usual) for tensor in spec.tensors)
            return "select", other, place(np.greater(condition, 0).astype(np.int8))
        if spec.tensors:
            return spec.name, self._tensor(spec.name, spec.tensors[0], shape, usual)
        return eltwise_arguments(spec.name, *spec.numbers)

    def _old_values(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """What the destination holds beforehand: data for a sum post-op, else values that show an unwritten element."""
        for spec in self.case["attr-post-ops"]:
            if spec.name == "sum":
                read_as = DTYPES.get(spec.dtype, dtype)
                if read_as.itemsize != dtype.itemsize:
                    raise InvalidCase(f"sum reads {spec.dtype}, whose size is not the destination's")
                return self.numbers(shape, read_as, 8 if read_as == dtype else 200).view(dtype)
        _require_memory(math.prod(shape) * dtype.itemsize)
        unwritten = min(UNWRITTEN, limits(dtype)[1]) if is_integer(dtype) else np.nan
        return np.broadcast_to(np.array(unwritten).astype(dtype), shape)

    def _dropout(self, op: str, shape: Shape, usual: Tag) -> DropoutData | None:
        if not (spec := self.case["attr-dropout"]):
            return None
        if op not in ("matmul", "eltwise", "softmax", "log_softmax", "attention"):
            raise Unsupported(f"dropout on {op}")
        mask = None
        if spec.mask.text != "undef":
            mask = self.array(np.full(shape, UNWRITTEN, np.uint8), spec.mask.or_else(usual))
        return DropoutData(float(np.float32(spec.probability)), spec.seed, spec.offset, mask)

    def finish(
        self,
        op: str,
        operands: Sequence[CaseArray | None],
        options: Mapping[str, object],
        shape: Shape,
        dtype: np.dtype,
        tag: Tag,
        usual: Tag,
        flops: float = 0,
    ) -> Call:
        """Adds the attributes and a destination, whose layout is `usual` where its tag is `any`."""
        case, layout, post_ops = self.case, tag.or_else(usual), []
        for spec in case["attr-post-ops"]:
            post_ops.append(self._post_op(spec, shape, layout))
            if spec.name == "dw":
                kernel, stride, padding = spec.numbers
                shape = (*shape[:2], *((size + 2 * padding - kernel) // stride + 1 for size in shape[2:]))
                dtype = DTYPES.get(spec.dtype, F32)
        if case["attr-rounding-mode"].get("dst") == "stochastic":
            post_ops.append((STOCHASTIC, int(self.random.integers(1 << 32))))
        strides = case.get("strides", [()])[-1]
        dst = self.operand("dst", self._old_values(shape, dtype), tag, usual, strides)
        if case.get("inplace"):
            source = next(x.values for x in operands[op == "select" :] if x)
            if self._layout(source) != self._layout(dst.values):
                raise InvalidCase("in place needs one type, shape and layout for source and destination")
            dst = replace(dst, values=source, free=False)
        if self.unused:
            raise Unsupported("--{} on {}".format(*min(self.unused)))
        return Call(op, operands, dst, dict(options), post_ops, self._dropout(op, shape, layout), flops, self.blocked)

    def modes(self, *keywords: str) -> dict[str, str]:
        """Those of the keywords `fpmath` and `accumulation` that the case sets."""
        values = {"fpmath": self.case["attr-fpmath"], "accumulation": self.case["attr-acc-mode"]}
        return {keyword: values[keyword] for keyword in keywords if values[keyword] != "strict"}
