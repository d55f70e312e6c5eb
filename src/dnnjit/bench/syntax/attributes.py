"""The `--attr-*` flags: post-ops, scales, zero points, dropout and math modes."""

import re
from dataclasses import dataclass

from dnnjit.bench.syntax import values
from dnnjit.bench.syntax.tags import ANY, Tag, tag
from dnnjit.bench.syntax.values import Parser, boolean, dims, dtype, fields, integer, natural, one_of, real

MAX_POST_OPS = 32

# How many of (alpha, beta) each algorithm reads.
ELTWISE = {
    **dict.fromkeys(("abs", "exp", "gelu_erf", "gelu_tanh", "log", "logistic", "mish"), 0),
    **dict.fromkeys(("round", "sqrt", "square", "tanh"), 0),
    **dict.fromkeys(("elu", "relu", "soft_relu", "swish"), 1),
    **dict.fromkeys(("clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "pow"), 2),
}
# These differ from their namesakes only in what the backward pass reads.
FROM_DST = [f"{name}_dst" for name in ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")]
BINARY = ("add", "sub", "mul", "div", "min", "max", "ge", "gt", "le", "lt", "eq", "ne")
DYNAMIC_POLICIES = ("mx", "dynamic_fp")
POLICIES = "common host_scalar per_oc per_ocic per_tensor per_dim_0 per_dim_1 per_dim_01 per_dim_2 per_dim_3"

Policy = str | int  # a name, or a bit for each dimension along which the values vary


def policy(text: str) -> Policy:
    return natural(text) if text.isdigit() else one_of([*POLICIES.split(), *DYNAMIC_POLICIES])(text)


@dataclass(frozen=True)
class Broadcast:
    """The extra tensor of a post-op."""

    dtype: str
    policy: Policy = "common"
    tag: Tag = ANY


@dataclass(frozen=True)
class PostOp:
    name: str
    numbers: tuple[float, ...] = ()  # (alpha, beta), sum's (scale, zero point) or dw's (kernel, stride, padding)
    tensors: tuple[Broadcast, ...] = ()
    dtype: str = "undef"


def _operand_tag(text: str) -> Tag:
    return ANY if text == "grouped" else tag(text)  # "grouped" follows the layout of a grouped result


def _post_op(text: str) -> PostOp:
    head, _, rest = text.partition(":")
    name = one_of([*ELTWISE, *FROM_DST, *BINARY, "select", "sum", "prelu", "dw"], "eltwise_", "binary_")(head)
    if name == "sum":
        given = fields(rest, real, integer, values.optional_dtype)
        scale, zero_point, old_dtype = given + [1.0, 0, "undef"][len(given) :]
        return PostOp(name, (scale, zero_point), dtype=old_dtype)
    if name == "prelu":
        return PostOp(name, tensors=(Broadcast("f32", *fields(rest, policy)),))
    if name == "dw":
        window, *result = fields(rest, str, dtype, required=1)
        if not (match := re.fullmatch(r"k([1-9][0-9]*)s([1-9][0-9]*)p([0-9]+)", window)):
            raise ValueError(f"'{window}' does not have the form of 'k3s1p1'")
        return PostOp(name, tuple(map(natural, match.groups())), (), *result)
    if name == "select":
        first, _, second = rest.partition(":")
        other = Broadcast(*fields(first, dtype, policy, tag, required=1, separator="."))
        condition = Broadcast("s8", *fields(second or "per_tensor", policy, tag, separator="."))
        return PostOp(name, tensors=(other, condition))
    if name in BINARY:
        return PostOp(name, tensors=(Broadcast(*fields(rest, dtype, policy, _operand_tag, required=1)),))
    # A third number is a scale from before oneDNN 3, whose interface has no place for it.
    return PostOp(name, (*fields(rest, real, real, real), 0.0, 0.0)[:2])


def _terms(text: str) -> list[str]:
    """Splits at each `+` that is not the sign of an exponent."""
    return re.split(r"(?<![0-9.][eE])\+", text) if text else []


def post_ops(text: str) -> tuple[PostOp, ...]:
    terms = _terms(text)
    if len(terms) > MAX_POST_OPS:
        raise ValueError(f"{len(terms)} post-ops, but the limit is {MAX_POST_OPS}")
    return tuple(map(_post_op, terms))


@dataclass(frozen=True)
class Quantization:
    """The scales, or the zero points, of one argument."""

    policy: Policy
    value: float | None  # given where the policy has a single value
    dtype: str
    groups: tuple[int, ...] = ()  # along the last two dimensions


def _argument(text: str) -> str:
    if re.fullmatch(r"msrc[0-9]+", text):
        return text
    name = one_of("src src0 src1 wei dst diff_src diff_weights attr_post_op_dw_wei attr_post_op_dw_dst")(text)
    return "src" if name == "src0" else name


def _groups(text: str) -> tuple[int, ...]:
    if len(groups := dims(text)) != 2 or 0 in groups:
        raise ValueError(f"'{text}' is not a pair of group sizes, such as 32x1")
    return groups


def quantization(number: Parser, default_dtype: str) -> Parser:
    """Reads `ARG:POLICY[:VALUE][:TYPE[:GROUPS]]+...`."""

    def entry(text: str) -> tuple[str, Quantization]:
        argument, kind, *rest = fields(text, _argument, policy, str, str, str, required=2)
        value = None
        if kind in ("common", "host_scalar", 0):
            if not rest:
                raise ValueError(f"'{text}' needs a value, as in '{text}:2'")
            value = number(rest.pop(0))
        return argument, Quantization(kind, value, *fields(":".join(rest) or default_dtype, dtype, _groups))

    return lambda text: dict(map(entry, _terms(text)))


@dataclass(frozen=True)
class DropoutSpec:
    probability: float
    seed: int = 0
    mask: Tag = ANY  # `undef` asks for no mask
    offset: int = 0
    on_host: bool = False


def dropout(text: str) -> DropoutSpec | None:
    if not text:
        return None
    parsed = DropoutSpec(*fields(text, real, integer, tag, natural, boolean))
    if not 0 <= parsed.probability <= 1:
        raise ValueError(f"the probability {parsed.probability} is not between 0 and 1")
    return parsed


def fpmath(text: str) -> str:
    """The mode. Its `:true` suffix is checked and dropped: the library always converts integer weights."""
    return fields(text, one_of("strict bf16 f16 tf32 any"), boolean, required=1)[0]


def rounding(text: str) -> dict[str, str]:
    return dict(fields(term, _argument, one_of("environment stochastic"), required=2) for term in _terms(text))
