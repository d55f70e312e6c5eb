"""What the kernels of the image operations cost: their assembly, their memory, and how many are compiled."""

from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
from support import images
from support.arrays import channels_last, normal
from support.checks import assert_close
from support.images import LAYOUTS, assert_convolved
from support.kernels import hot_loop, planned

import dnnjit as dj
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.jit.specs import outline
from dnnjit.machine import host
from dnnjit.machine.target import AVX2, AVX512, NEON, SSE41

targets = pytest.mark.parametrize("target", [SSE41, AVX2, AVX512, NEON], ids=lambda target: target.name)
MOST_SCRATCH = 64 << 20
MOST_COMPILES = 24
SUMS = ["direct", "depthwise", "narrow groups"]


def filters(x, inputs=None, taps=3):
    return dj.pack(np.zeros((x.shape[1], inputs or x.shape[1], *[taps] * (x.ndim - 2)), x.dtype))


# Each gives a result of x's shape.
CALLS = {
    "direct": lambda x, out: dj.conv(x, filters(x), padding=1, algorithm="direct", out=out),
    "winograd": lambda x, out: dj.conv(x, filters(x), padding=1, algorithm="winograd", out=out),
    "pointwise": lambda x, out: dj.conv(x, filters(x, taps=1), out=out),
    "depthwise": lambda x, out: dj.conv(x, filters(x, 1), padding=1, groups=x.shape[1], out=out),
    "narrow groups": lambda x, out: dj.conv(x, filters(x, 2), padding=1, groups=x.shape[1] // 2, out=out),
    "deconv": lambda x, out: dj.deconv(x, filters(x), padding=1, out=out),
    "pool": lambda x, out: dj.pool(x, "avg_exclude_padding", 3, stride=1, padding=1, out=out),
    "resample": lambda x, out: dj.resample(x[..., 1:], x.shape[2:], "linear", out=out),
    "lrn": lambda x, out: dj.lrn(x, 5, out=out),
}


@cache
def loop_of(name, target):
    x = normal(1, 128, 28, 28, layout=channels_last(4))
    return hot_loop(planned(partial(CALLS[name], x, None), target)[-1], target)


@targets
@pytest.mark.parametrize("name", [*SUMS, "winograd", "resample", "lrn"])
def test_the_hot_loop_multiplies_whole_vectors(target, name):
    assert loop_of(name, target).multiplies
    assert loop_of(name, target).calls == []


@targets
@pytest.mark.parametrize("name", SUMS)
def test_sums_stay_in_registers(target, name):
    assert loop_of(name, target).spills == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 16, 4096, 4096), (1, 16, 256, 256, 256)], ids=["image", "volume"])
@pytest.mark.parametrize("name", CALLS)
def test_scratch_does_not_grow_with_the_image(name, shape, layout):
    order, threads = LAYOUTS[layout](len(shape)).order or range(len(shape)), 16
    x, out = (np.empty([shape[axis] for axis in order], np.float32).transpose(np.argsort(order)) for _ in range(2))
    with mock.patch.object(Schedule, "launch", autospec=True, side_effect=Schedule.launch) as launch:
        specs = planned(partial(CALLS[name], x, out), AVX2, threads)
    schedule, arguments = launch.call_args.args[0], []
    outline(tuple(specs), arguments)
    temporaries = sum(buffer.nbytes for buffer in {argument.buffer for argument in arguments} if buffer)
    assert temporaries + threads * max(launch.scratch for launch in schedule.launches) < MOST_SCRATCH


SERIES = {
    "batch": [(n, 8, 8, 8) for n in range(1, 65)],
    "width": [(1, 8, 8, n) for n in range(8, 2008, 19)],
    "both extents": [(1, 8, 9 + n * 7 % 61, 9 + n) for n in range(64)],
}


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(("groups", "layout"), [(1, "first"), (1, "last"), (8, "last")])
def test_varying_shapes_share_a_few_kernels(series, groups, layout):
    w, options = normal(8, 8 // groups, 3, 3), {"groups": groups, "padding": 1}
    packed, before = dj.pack(w), dj.cache_info().compiles
    for shape in SERIES[series]:
        x = normal(*shape, layout=LAYOUTS[layout](4))
        assert_convolved(dj.conv(x, packed, **options), *images.conv(x, w, **options))
        assert dj.cache_info().compiles - before <= MOST_COMPILES, shape


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(("stride", "dilation", "padding"), [(1, 60, 60), (2, 62, 70), (3, 98, 150), (1, 2**24, 2**24)])
def test_a_wide_dilation_needs_no_wide_patch(stride, dilation, padding, groups, layout):
    x, w = normal(2, 16, 71, 130, layout=LAYOUTS[layout](4)), normal(16, 16 // groups, 3, 3, seed=1)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups, "algorithm": "direct"}
    with dj.config(threads=1):
        conv = dj.plan(dj.conv, x, dj.pack(w), **options)
    assert conv.scratchpad_size < 4 * host.levels()[-1].model.l2.size
    if dilation > 1000:  # only the middle tap meets the image
        assert_close(conv(), *images.conv(x, w[..., 1:2, 1:2], groups=groups))
    else:
        assert_close(conv(), *images.conv(x, w, stride=stride, dilation=dilation, padding=padding, groups=groups))


def test_a_huge_padded_window_needs_no_patch():
    x = normal(1, 3, 2, 2, 2)
    pool = dj.plan(dj.pool, x, "max", 1024, padding=512, stride=1)
    assert pool.scratchpad_size == 0
    assert np.array_equal(pool(), np.broadcast_to(x.max((2, 3, 4), keepdims=True), (1, 3, 3, 3, 3)))


def test_a_size_keeps_its_bits_once_sizes_are_seen_to_vary(isa):
    x, w = normal(1, 3, 9, 150), normal(11, 3, 3, 3, seed=1)
    exact = dj.plan(dj.conv, x, w, padding=1, algorithm="direct")
    with mock.patch("dnnjit.backends.cpu.windows.plan.varies", return_value=True):
        general = dj.plan(dj.conv, x, w, padding=1, algorithm="direct")
        with mock.patch.object(Schedule, "launch", autospec=True, side_effect=Schedule.launch) as launch:
            got = general()
    assert exact.impl.startswith("planar") and type(launch.call_args.args[1]).__name__ == "Direct"
    assert np.array_equal(got, exact())
