"""Trials of PyTorch's operator samples against eager: how each is varied, compiled and judged.

Most trials hand the back end a graph of one call, as Dynamo would, without paying for Dynamo. Each compiled graph then
runs on several sets of values.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import hypothesis
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import dnnjit as dj
import dnnjit.torch
from dnnjit.frontends.pytorch.nodes import TYPES
from support import op_db_lists as lists

hypothesis.settings.load_profile("dnnjit")  # importing PyTorch's test helpers has loaded a profile of their own

VALUES = ("sampled", "special", "extreme")
EAGERS_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
EAGERS_F64_ERROR = 1e-12  # allowed for, since no wider type can measure it as f64 does for the others


class NotApplicable(Exception):
    """The trial says nothing of dnnjit: eager refuses it, or PyTorch cannot trace it."""


def edge_values(dtype, kind, is_summed):
    if dtype == torch.bool:
        return [False, True]
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return [0, 1, 2, -1 if low else 3] if kind == "special" else [low, high, low + 1, high - 1, high // 2 + 1]
    if kind == "special":
        return [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0]
    info = torch.finfo(dtype)
    largest = info.max / 4096 if is_summed and dtype != torch.float16 else info.max  # order decides if a sum overflows
    sizes = [largest, info.max**0.6, info.tiny, info.tiny**0.6, info.tiny / 4, 300.0, 2.0**31, 1 + info.eps]
    return [sign * min(size, info.max) for size in sizes for sign in (1, -1)]


def laid_out(x, like, strided, offset):
    """A copy, `offset` elements into a storage of its own. If `strided`, it has gaps and its axes are reversed."""
    strides = torch.empty_like(like).stride()
    if strided:
        strides = [2 * math.prod(max(n, 1) for n in x.shape[:axis]) for axis in range(x.ndim)]
    size = offset + 2 * x.numel() + 1
    return x.new_full((size,), 7).as_strided(x.shape, strides, offset).copy_(x).detach()


def storage_of(x):
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


@dataclass(frozen=True)
class Trial:
    op: object
    dtype: torch.dtype
    sample: object
    mode: str  # "plain", "strided", "backward", "in place", "out" or "dynamic"
    seed: int
    values: str = "sampled"
    shrunk: bool = False  # each axis as long as the longest is one shorter
    aliased: bool = False  # the first tensor stands for each one like it, `out` included

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        given = tree_map_only(torch.Tensor, brief, (self.sample.input, *self.sample.args, self.sample.kwargs))
        return f"{self.op.full_name} {self.dtype} {self.mode}{' aliased' * self.aliased}: {given}"

    @property
    def is_elementwise(self):
        return isinstance(self.op, UnaryUfuncInfo | BinaryUfuncInfo)

    @property
    def is_pointwise(self):
        """Whether nothing is summed, not even the gradient of a broadcast."""
        return self.is_elementwise and self.mode != "backward"

    @cached_property
    def _flat(self):
        return tree_flatten((self.sample.input, self.sample.args, self.sample.kwargs))

    @cached_property
    def _operands(self):
        """The sample's tensors, then `out`'s."""
        tensors = [x.detach() for x in self._flat[0] if torch.is_tensor(x)]
        if any(x.layout != torch.strided or x.is_complex() for x in tensors):
            raise NotApplicable
        if any(isinstance(x, torch.dtype) and x not in TYPES for x in self._flat[0]):
            raise NotApplicable
        if self.shrunk and (longest := max((n for x in tensors for n in x.shape), default=0)) > 2:
            tensors = [x[tuple(slice(longest - 1) for _ in x.shape)] for x in tensors]
        if self.mode != "out":
            return tensors
        results = replace(self, mode="plain", aliased=False).function(*(x.clone() for x in tensors))
        return tensors + [torch.ones_like(y) for y in results]

    @cached_property
    def _places(self):
        """For each operand, the operand that is passed in its place."""
        first = next(iter(self._operands), None)
        alike = [self.aliased and (x.shape, x.dtype) == (first.shape, first.dtype) for x in self._operands]
        return [0 if is_alike and self._is_data(i) else i for i, is_alike in enumerate(alike)]

    def _is_data(self, number):
        """Whether an operand may hold any value, which an index may not."""
        x = self._operands[number]
        return x.is_floating_point() or self.is_elementwise or (x.dtype == self.dtype and x is self._operands[0])

    @cached_property
    def function(self):
        leaves, outline = self._flat
        slots = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
        leaves = [None if torch.is_tensor(x) else x for x in leaves]
        call = self.op.inplace_variant if self.mode == "in place" else self.op.op
        places = self._places

        def function(*tensors):
            operands, filled = [tensors[place] for place in places], list(leaves)
            for slot, x in zip(slots, operands):
                filled[slot] = x
            first, rest, options = tree_unflatten(filled, outline)
            if out := operands[len(slots) :]:
                options = {**options, "out": out[0] if len(out) == 1 else tuple(out)}
            return [y for y in tree_leaves(call(first, *rest, **options)) if torch.is_tensor(y)]

        return function

    def tensors(self, widened=False, nudged=False):
        """The same ones at each call, or those in f64, which may be nudged by an ulp of their own type."""
        generator, values, found = torch.Generator().manual_seed(self.seed), self.values, []
        is_strided = self.mode == "strided" or (self.mode in ("in place", "out") and self.seed % 2)
        for number, x in enumerate(self._operands):
            if values != "sampled" and self._is_data(number):
                edges = torch.tensor(edge_values(x.dtype, values, not self.is_pointwise), dtype=x.dtype)
                share = 0.7 if self.is_elementwise else min(0.3, 4 / max(x.numel(), 1))
                picked = edges[torch.randint(len(edges), x.shape, generator=generator)]
                x = torch.where(torch.rand(x.shape, generator=generator) < share, picked, x)
                if values == "extreme" and x.dtype in (torch.int32, torch.int64):
                    x = x.where(x != -1, -2)  # the least integer over -1 ends eager's process
            if widened and x.is_floating_point():
                noise = torch.arange(x.numel(), dtype=torch.float64).add(number).mul(1e3).sin().view(x.shape)
                x = x.double() * (1 + nudged * torch.finfo(x.dtype).eps * noise.sign())
            x = laid_out(x, self._operands[number], is_strided, VALUES.index(values))
            found.append(x.requires_grad_(self._is_differentiated(number)))
        return found

    def _is_differentiated(self, number):
        sampled = [x for x in self._flat[0] if torch.is_tensor(x)]
        return self.mode == "backward" and sampled[number].requires_grad

    def outcome(self, run, tensors):
        """The results, then the gradients, or else the whole storage of every operand."""
        results = list(run(*tensors))
        if self.mode != "backward":
            return [*results, *map(storage_of, tensors)]
        generator = torch.Generator().manual_seed(self.seed)
        ends, starts = ([x for x in each if x.requires_grad] for each in (results, tensors))
        if not ends or not starts:
            raise NotApplicable
        slopes = [(torch.randint(-16, 17, y.shape, generator=generator) / 8).to(y.dtype) for y in ends]
        return [*results, *torch.autograd.grad(ends, starts, slopes, materialize_grads=True)]

    def compiled(self, backend):
        if self.mode == "dynamic":
            torch.compiler.reset()
            return torch.compile(self.function, backend=backend, dynamic=True)
        graph, examples = torch.fx.Graph(), self.tensors()
        inputs = tuple(graph.placeholder(f"x{i}") for i in range(len(examples)))
        graph.output(graph.call_function(self.function, inputs))
        return backend(torch.fx.GraphModule(torch.nn.Module(), graph), examples)


def _traced_only(module, examples):
    """PyTorch's tracing with PyTorch's kernels. Where that already differs from eager, no back end could agree."""
    compile = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), keep_inference_input_mutations=True)
    return compile(module, examples)


def _largest(x):
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


class Eager(NamedTuple):
    """One of eager's results, and what eager makes of it in f64, from the same operands and from nudged ones."""

    result: torch.Tensor
    exact: torch.Tensor
    nudged: torch.Tensor


def _is_near(trial, number, found, eager):
    """For each float. It may be near eager's value, or near the exact one."""
    name, types = trial.op.full_name, [x for x in (found.dtype, trial.dtype) if x.is_floating_point]
    info = max(map(torch.finfo, types), key=lambda info: info.eps)
    is_exact = name in lists.EXACT and trial.mode != "backward"
    tolerance = info.eps * (0 if is_exact else 2 if info.bits == 16 else 8)
    ours, targets = found.double(), [eager.result.double(), eager.exact.to(found.dtype).double()]
    if is_exact or trial.is_pointwise:  # activations cancel
        floor = tolerance * (1 if name.startswith(("nn.", "special.")) else info.tiny)
    else:  # so do sums: their error goes with the largest value, with eager's own, and with the condition number
        floor = tolerance * max(_largest(targets[1]), 1) + 2 * _largest(targets[0] - targets[1])
        floor += 0 if info.bits == 16 else 2 * _largest(eager.nudged.double() - eager.exact.double())
        floor += (info.bits == 64) * EAGERS_F64_ERROR * max(_largest(targets[1]), 1)
    is_near = _is_excused(trial, number, ours, targets[0])
    for target in targets:
        has_sign = (ours != 0) | (target != 0) | (ours.signbit() == target.signbit())
        is_close = torch.isclose(ours, target, rtol=tolerance, atol=floor, equal_nan=True)
        is_near |= is_close & has_sign if trial.is_pointwise and name not in lists.EITHER_ZERO else is_close
    return is_near


def _is_excused(trial, number, ours, eagers):
    """The places where eager's value is an accident of its own formula."""
    name, is_excused = trial.op.full_name, torch.zeros_like(ours, dtype=torch.bool)
    if not trial.dtype.is_floating_point:
        return is_excused
    is_overflow = trial.values == "extreme" and not trial.is_pointwise
    if is_overflow or trial.mode == "backward" or name in lists.INFINITY_OR_NAN:
        is_excused |= ~ours.isfinite() & ~eagers.isfinite()
    if is_overflow or (name in lists.ZERO_TIMES_INFINITY and any(x.isinf().any() for x in trial.tensors())):
        is_excused |= eagers.isnan()
    if is_overflow:  # the order of a sum decides whether it overflows
        is_excused |= eagers.isinf() & (ours * eagers.sign() > torch.finfo(trial.dtype).max / 16)
    if name == "nn.functional.scaled_dot_product_attention":  # its fused kernel loses NaNs that its plain one has
        with sdpa_kernel(SDPBackend.MATH):
            is_excused |= ours.isnan() & _attempt(trial, trial.function)[number].isnan()
        is_excused |= ours.isnan() & eagers.isinf()  # a subnormal weight meets an infinity; its vector body flushes it
    if "norm" in name and is_overflow and trial.mode == "backward" and trial.sample.input.numel() == 2:
        is_excused |= (eagers == 0) & ours.isfinite()  # this gradient cancels wholly, and leaves huge terms' rounding
    if name in lists.QUOTIENT_OVERFLOW and trial.values == "extreme":
        is_excused |= eagers.isnan() & ours.isfinite()
    if name in lists.LIMITS | lists.SLOPE_AT_NAN:
        first = trial.tensors()[0]
        for x in (x for x in (first, storage_of(first)) if x.shape == ours.shape):
            is_excused |= (x.abs() >= torch.finfo(x.dtype).max) & ~eagers.isfinite() & (name in lists.LIMITS)
            is_excused |= x.isnan() & (trial.mode == "backward" and name in lists.SLOPE_AT_NAN and number > 0)
    return is_excused


def _traced_strides(trial, number):
    """Those that the rest of a graph would count on. Some of PyTorch's kernels give others."""
    tensors = trial.tensors()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
        return _strides(trial.function(*map(mode.from_tensor, tensors))[number])


def _strides(x):
    return [step for step, n in zip(x.stride(), x.shape) if n > 1 and x.numel()]


def _difference(trial, number, found, eager):
    """What is wrong with a tensor, if anything."""
    expected = eager.result
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"it is {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
    is_laid_out = trial.mode == "backward" or _strides(found) == _strides(expected)
    if not is_laid_out and _strides(found) != _traced_strides(trial, number):
        return f"its strides are {found.stride()}, not {expected.stride()}"
    is_right = _is_near(trial, number, found, eager) if found.is_floating_point() else found == expected
    if is_right.all():
        return None
    places = (~is_right).flatten().nonzero().flatten()[:4]
    return f"at {places.tolist()} it has {found.flatten()[places].tolist()}, not {expected.flatten()[places].tolist()}"


def _attempt(trial, run, **options):
    try:
        return [x.detach() for x in trial.outcome(run, trial.tensors(**options))]
    except (*EAGERS_ERRORS, dj.Error) as error:
        return error


def _disagreement(trial, found, expected):
    if isinstance(expected, Exception):
        is_refusal = isinstance(found, dj.Error | RuntimeError | IndexError)
        return None if is_refusal else f"it does not raise {expected!r:.200}"
    if isinstance(found, Exception):
        return f"it raises {found!r:.300}"
    if len(found) != len(expected):
        return f"it has {len(found)} results, not {len(expected)}"
    wide = [_attempt(trial, trial.function, widened=True, nudged=nudged) for nudged in (False, True)]
    wide = (
        [expected] * 2 if isinstance(wide[0], Exception) else [wide[0]] * 2 if isinstance(wide[1], Exception) else wide
    )
    for number, (ours, *eager) in enumerate(zip(found, expected, *wide)):
        if difference := _difference(trial, number, ours, Eager(*eager)):
            return f"result {number}: {difference}"
    return None


def disagreements(trial):
    """What differs from eager, and the operators that were left to PyTorch. Each set of values has its own offset."""
    try:
        trial.outcome(trial.function, trial.tensors())
    except EAGERS_ERRORS as error:
        raise NotApplicable from error
    dnnjit.torch.report(clear=True)
    try:
        run = trial.compiled(dnnjit.torch.backend)
    except Exception:
        try:
            trial.compiled(_traced_only)
        except Exception as error:
            raise NotApplicable from error
        raise
    variants, wrong = [replace(trial, values=values) for values in VALUES], []
    for variant in [*variants, replace(trial, shrunk=True)] if trial.mode == "dynamic" else variants:
        if isinstance(expected := _attempt(variant, variant.function), Exception) and variant.shrunk:
            continue
        if problem := _disagreement(variant, found := _attempt(variant, run), expected):
            traced = _attempt(variant, trial.compiled(_traced_only))
            if not _disagreement(variant, traced, expected) or _disagreement(variant, found, traced):
                wrong.append(f"{variant.values} values{' at other sizes' * variant.shrunk}: {problem}")
    if not dnnjit.torch.report().graphs:
        raise NotApplicable
    return wrong, dnnjit.torch.report().fallbacks


def trials(op, draw, rounds):
    """In a random order. A round has a sample for each type in each mode, but just one for Dynamo, which is slow."""
    types = [dtype for dtype in sorted(TYPES, key=str) if op.supports_dtype(dtype, "cpu")]
    modes = ["plain", "strided", *["in place"] * bool(op.inplace_variant), *["out"] * op.supports_out]
    pairs = [(mode, dtype) for mode in modes for dtype in types]
    if op.supports_autograd:
        pairs += [("backward", x) for x in types if x.is_floating_point and x in op.supported_backward_dtypes("cpu")]

    @cache
    def samples(dtype, requires_grad):
        torch.manual_seed(draw.getrandbits(32))
        found = op.sample_inputs_func(op, "cpu", dtype, requires_grad)  # `sample_inputs` walks the stack, slowly
        return [sample for sample in found if not sample.kwargs.get("dropout_p")]

    for _ in range(rounds):
        for mode, dtype in draw.sample([*pairs, ("dynamic", draw.choice(types))], len(pairs) + 1):
            usable = [x for x in samples(dtype, mode == "backward") if mode != "in place" or not x.broadcasts_input]
            if usable:
                aliased = mode in ("in place", "out") and draw.random() < 0.5
                yield Trial(op, dtype, draw.choice(usable), mode, draw.getrandbits(32), aliased=aliased)


@cache
def operators():
    """By name. The table takes seconds to import, so collecting the tests does not."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}
