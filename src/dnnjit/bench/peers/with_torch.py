"""PyTorch's eager operators as a peer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dnnjit.bench.call import Call, Contender
from dnnjit.bench.dtypes import NAMES
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers.frameworks import lookup, require_floats

Step = Callable[[], Tensor]
POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "round", "sqrt", "square", "tanh")},
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "ge", "gt", "le", "lt", "eq", "ne")},
    "min": torch.minimum,
    "max": torch.maximum,
    "clip": torch.clamp,
    "clip_v2": torch.clamp,
    "elu": functional.elu,
    "gelu_erf": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "linear": lambda x, alpha, beta: (x * alpha).add_(beta),
    "logistic": torch.sigmoid,
    "mish": functional.mish,
    "relu": lambda x, alpha: functional.leaky_relu(x, alpha) if alpha else torch.relu(x),
    "soft_relu": functional.softplus,
    "swish": lambda x, alpha: functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x),
}
REDUCTIONS = {"max": torch.amax, "min": torch.amin, "sum": torch.sum, "mean": torch.mean}


def _tensor(value: object) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if NAMES[value.dtype] == "bf16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    if NAMES[value.dtype] not in ("f16", "f32", "f64", "s8", "u8", "s32"):
        raise Unsupported(NAMES[value.dtype])
    return torch.from_numpy(value)


def _even_padding(call: Call, exact: bool = False) -> list[int]:
    """PyTorch pads both sides alike; padding at the end that no window reaches makes no difference."""
    for (before, after), stride in zip(call.options["padding"], call.options["stride"]):
        if before < 0 or not 0 <= before - after < (1 if exact else stride):
            raise Unsupported("uneven padding")
    return [before for before, _ in call.options["padding"]]


def _convolution(call: Call, x: Tensor, w: Tensor, bias: Tensor | None) -> Step:
    options, rank = call.options, x.ndim - 2
    if call.given[1].packed and rank > 1 and x.stride(1) == 1:
        w = w.contiguous(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    function = getattr(functional, f"conv{rank}d" if call.op == "conv" else f"conv_transpose{rank}d")
    geometry = {name: options[name] for name in ("stride", "dilation", "groups")}
    return partial(function, x, w, bias, padding=_even_padding(call, call.op == "deconv"), **geometry)


def _pool(call: Call, x: Tensor) -> Step:
    options, padding, rank = call.options, _even_padding(call), x.ndim - 2
    if any(2 * pad > size for pad, size in zip(padding, options["kernel"])):
        raise Unsupported("padding of more than half the window")
    window = (x, options["kernel"], options["stride"], padding)
    if options["algorithm"] == "max":
        return partial(getattr(functional, f"max_pool{rank}d"), *window, options["dilation"])
    if max(options["dilation"]) > 1 or (rank == 3 and x.element_size() == 2):
        raise Unsupported("this average")
    padding_counts = options["algorithm"] == "avg_include_padding"
    return partial(getattr(functional, f"avg_pool{rank}d"), *window, count_include_pad=padding_counts)


def _attention(options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Step:
    if options.get("causal") == "bottom_right":
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    scale, causal = float(options["scale"]) if "scale" in options else None, options.get("causal") == "top_left"
    k, v = k.contiguous(), v.contiguous()  # its fused kernel takes only whole rows
    attend = functional.scaled_dot_product_attention
    return partial(attend, q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


def _operation(call: Call) -> Step:
    options = call.options
    x, *rest = (_tensor(operand.values if operand else None) for operand in call.operands)
    match call.op:
        case "matmul":
            (w, bias), out = rest, torch.empty(call.dst.values.shape, dtype=x.dtype)
            if bias is None:
                return partial(torch.matmul, x, w, out=out)
            if x.ndim == 2:
                return partial(torch.addmm, bias, x, w, out=out)
            return lambda: torch.matmul(x, w, out=out).add_(bias)
        case "inner_product":
            return partial(functional.linear, x.flatten(1), rest[0].flatten(1), rest[1])
        case "conv" | "deconv":
            return _convolution(call, x, *rest)
        case "eltwise" | "binary":
            name, *parameters = options.values()
            return partial(lookup(POINTWISE, name), x, *rest, *parameters)
        case "attention":
            return _attention(options, x, *rest)
        case "select":
            return partial(torch.where, x != 0, *rest)
        case "softmax" | "log_softmax":
            return partial(getattr(torch, call.op), x, options["axis"])
        case "layer_norm" | "rms_norm" if "shift" not in options:
            return partial(getattr(functional, call.op), x, x.shape[-1:], *rest, eps=options["eps"])
        case "batch_norm":
            return partial(functional.batch_norm, x, None, None, rest[0], rest[1], training=True, eps=options["eps"])
        case "group_norm":
            return partial(functional.group_norm, x, options["groups"], rest[0], rest[1], eps=options["eps"])
        case "prelu" if x.ndim > 1 and rest[0].numel() == rest[0].shape[1]:
            return partial(functional.prelu, x, rest[0].flatten())
        case "reduce":
            return partial(lookup(REDUCTIONS, options["algorithm"]), x, options["axis"], keepdim=True)
        case "reorder":
            return partial(_tensor(call.fresh().dst.values).copy_, x)
        case "concat":
            return partial(torch.cat, [x, *rest], options["axis"])
        case "sum" if len(rest) == 1 and options["scales"][0] == 1:
            return partial(torch.add, x, *rest, alpha=options["scales"][1])
        case "shuffle" if options["axis"] == 1 and x.ndim > 2:
            return partial(torch.channel_shuffle, x, options["groups"])
        case "pool":
            return _pool(call, x)
        case "resample":
            modes = {"nearest": ["nearest-exact"] * 3, "linear": ["linear", "bilinear", "trilinear"]}
            return partial(functional.interpolate, x, options["size"], mode=modes[options["algorithm"]][x.ndim - 3])
        case "lrn" if options["algorithm"] == "across_channels" and options["size"] % 2 and x.element_size() > 2:
            parameters = [options[name] for name in ("size", "alpha", "beta", "k")]
            image = x if x.ndim > 2 else x.reshape(*x.shape, 1)
            return lambda: functional.local_response_norm(image, *parameters).view(x.shape)
    raise Unsupported(f"this form of {call.op}")


def prepare(call: Call) -> list[Contender]:
    require_floats(call, ("f32", "f64", "bf16", "f16"))
    if not math.prod(call.dst.values.shape):
        raise Unsupported("an empty result")
    operation, result_type = _operation(call), _tensor(call.dst.values).dtype
    post_ops = [(lookup(POINTWISE, name), [*map(_tensor, arguments)]) for name, *arguments in call.post_ops]

    def run() -> Tensor:
        result = operation()
        for function, arguments in post_ops:
            result = function(result, *arguments)
        return result.to(result_type)

    return [Contender("torch", run, lambda: {"dst": run().double().numpy().astype(call.dst.values.dtype)})]
