"""Triton's kernels compiled for GPUs that are not here. Use it in a process without TRITON_INTERPRET."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from triton.backends.compiler import GPUTarget

import dnnjit as dj
from dnnjit.backends.gpu.triton import building, device
from dnnjit.backends.gpu.triton.source import TritonTarget

GPUS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
BF16 = ml_dtypes.bfloat16


class Recorder(device.TritonDevice):
    """Keeps the launches, and runs nothing. Every check passes."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def prepare(self, launch):
        self.launches.append(launch)
        return lambda addresses: None

    def download(self, address, nbytes):
        return np.zeros(nbytes, np.uint8)


def launches(call):
    recorder, opener = Recorder(), device.open_device
    device.open_device = lambda index: recorder
    try:
        with dj.Stream(dj.Engine("cuda")):
            call()
    finally:
        device.open_device = opener
    return recorder.launches


def kernels(call, name, every_choice=False):
    """The call's compiled kernels, those of its heaviest launch first."""
    gpu, found = GPUS[name], []
    for launch in sorted(launches(call), key=lambda launch: -launch.work):
        choices = building.choices(launch, replace(TritonTarget(gpu.backend, gpu.arch), relaxed=launch.relaxed))
        for source in (source for sources in choices[: None if every_choice else 1] for source in sources):
            addresses = [0] * (len(launch.buffers) + bool(source.workspace))
            found.append(building.Compiler(gpu)(source, addresses, launch.sizes))
    return found


def assembly(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def _ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


def _images(n, c, h, w, dtype=BF16):
    return _ones(n, h, w, c, dtype=dtype).transpose(0, 3, 1, 2)


def _int4(k, n, group, zero_point=None):
    return dj.Quantized(_ones(k, n, dtype=ml_dtypes.int4), _ones(k // group, n), zero_point)


def _backward(operation, *operands, **options):
    result, back = dj.vjp(operation, *operands, **options)
    return back(result)


def _product(dtype, other=None, **options):
    return lambda: dj.matmul(_ones(2048, 256, dtype=dtype), _ones(1024, 256, dtype=other or dtype).T, **options)


def _heads(queries, width=128):
    return _ones(1, 8, queries, width), _ones(1, 2, 512, width), _ones(1, 2, 512, width)


CASES = {
    "bf16": _product(BF16, post_ops=["gelu_erf"]),
    "f16": _product(np.float16),
    "tf32": _product(np.float32, fpmath="tf32"),
    "f8": _product(ml_dtypes.float8_e4m3fn, out_dtype="bf16"),
    "s8": _product(np.int8),
    "u8": _product(np.uint8, np.int8),
    "int4": lambda: dj.matmul(_ones(1024, 512), _int4(512, 2048, 128)),
    "int4_gemv": lambda: dj.matmul(_ones(1, 4096), dj.pack(_int4(4096, 1024, 32))),
    "grouped": lambda: dj.grouped_matmul(_ones(512, 256), _ones(4, 256, 1024), [100, 200, 300, 512]),
    "conv": lambda: dj.conv(_images(8, 64, 32, 32), _images(256, 64, 3, 3), padding=1, post_ops=["relu"]),
    "deconv": lambda: dj.deconv(_images(8, 64, 32, 32), _images(64, 256, 3, 3), padding=1),
    "conv_gradients": lambda: _backward(dj.conv, _images(8, 64, 32, 32), _images(128, 64, 3, 3), padding=1),
    "attention": lambda: dj.attention(*_heads(512), causal=True),
    "decoding": lambda: dj.attention(*_heads(1), key_length=np.array(100)),
    "attention_gradients": lambda: _backward(dj.attention, *_heads(64, 64), causal=True),
    "f32": _product(np.float32),
    "f64": _product(np.float64),
    "map": lambda: dj.binary(_ones(512, 768), _ones(768), "add", post_ops=["swish"]),
    "softmax": lambda: dj.softmax(_ones(512, 2048)),
    "layer_norm": lambda: _backward(dj.layer_norm, _ones(512, 768), _ones(768), _ones(768)),
    "reduce": lambda: dj.reduce(_ones(64, 512, dtype=np.float64), "mul", 1),
    "quantize": lambda: dj.quantize(_ones(64, 512), "mxfp8"),
    "dropout": lambda: dj.dropout(_ones(64, 512), 0.5, seed=np.array(3)),
    "pool": lambda: _backward(dj.pool, _images(2, 64, 16, 16), algorithm="max", kernel=3),
    "resample": lambda: dj.resample(_images(2, 64, 16, 16), (20, 20), "linear"),
    "depthwise": lambda: dj.conv(_images(2, 64, 16, 16), _ones(64, 1, 3, 3), padding=1, groups=64),
    "gather": lambda: _backward(dj.gather, _ones(100, 64), np.arange(10), wrt=[0]),
}
