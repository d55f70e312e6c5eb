"""Faults of convolution and pooling that have hurt the users of oneDNN and its neighbours."""

import sys

import numpy as np
import pytest
from numpy import inf, nan
from support import images
from support.arrays import guarded, normal, wide
from support.checks import assert_equal
from support.images import LAYOUTS
from support.processes import run_python

import dnnjit as dj
from dnnjit.machine import host

EVERY_LEVEL = True


@pytest.fixture(params=LAYOUTS)
def laid(request, isa):
    """Puts values in a guarded array, in each layout and at each instruction set."""
    return lambda values: guarded(values, LAYOUTS[request.param](values.ndim))


def row(values):
    """The same row in enough channels for both the vector body and the tail."""
    return np.tile(np.float32(values), (1, 67, 1))


@pytest.mark.parametrize(("x", "w", "want"), [(np.uint8(255), 127, 2072640), (np.int8(-128), -128, 1048576)])
@pytest.mark.parametrize("weights", [np.asarray, dj.pack])
def test_int8_sums_do_not_clip_at_16_bits(laid, weights, x, w, want):
    got = dj.conv(laid(np.full((1, 64, 2, 2), x)), weights(np.full((4, 64, 1, 1), w, np.int8)), out_dtype=np.int32)
    assert_equal(got, np.full((1, 4, 2, 2), want))


@pytest.mark.parametrize("zero_point", [None, 7])
def test_int8_padding_is_real_zero(laid, zero_point):
    x, w = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in [(1, 16, 8, 8), (16, 16, 3, 3)])
    given = dj.Quantized(laid(x), 1.0, zero_point) if zero_point else laid(x)
    want, _ = images.conv(wide(x) - (zero_point or 0), w, padding=1)
    assert_equal(dj.conv(given, w, padding=1, out_dtype=np.int32), want)


@pytest.mark.parametrize(("options", "last"), [({"padding": [(1, 2)]}, 2), ({"padding": 1, "ceil_mode": True}, 3)])
def test_ceil_mode_is_not_extra_padding(laid, options, last):
    got = dj.pool(laid(row([1, 2, 3, 4, 5, 6])), "avg_include_padding", 3, stride=2, **options)
    assert_equal(got, row([1, 3, 5, last]))


def test_ceil_mode_through_pytorch(laid):
    torch = pytest.importorskip("torch")
    from dnnjit.torch import backend, report

    torch.compiler.reset()
    report(clear=True)
    pool = torch.compile(lambda x: torch.nn.functional.avg_pool1d(x, 3, 2, 1, ceil_mode=True), backend=backend)
    assert_equal(pool(torch.from_numpy(laid(row([1, 2, 3, 4, 5, 6])))).numpy(), row([1, 3, 5, 3]))
    assert not report().fallbacks


def test_ceil_mode_through_onnx(laid):
    model = pytest.importorskip("onnx.parser").parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        pool (float[1, 67, 6] x) => (float[1, 67, 4] y) {
            y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(x)
        }
    """)
    assert_equal(dj.onnx.Session(model).run(None, {"x": laid(row([1, 2, 3, 4, 5, 6]))})[0], row([1, 3, 5, 3]))


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_a_convolutions_padding_is_zeros_even_for_an_infinite_weight(laid, algorithm):
    x, w = laid(normal(1, 5, 7, 29)), normal(19, 5, 3, 3, seed=1)
    w[2, 1, 0, 0] = inf
    want, magnitude = images.conv(x, w, padding=1)
    assert np.isnan(want[0, 2, 0]).all() and np.isinf(want[0, 2, 1:, 1:]).all()
    images.assert_convolved(dj.conv(x, w, padding=1, algorithm=algorithm), want, magnitude, algorithm)


@pytest.mark.parametrize(("kernel", "dilation", "per_group"), [((31,), 1, 1), ((3, 17), 1, 2), ((3, 3), 20, 1)])
def test_a_depthwise_deconvolution_has_no_terms_in_the_padding(laid, kernel, dilation, per_group):
    x, w = laid(normal(1, 10, *[45] * len(kernel))), normal(10, per_group, *kernel, seed=1)
    w[1].flat[0], w[9].flat[-1] = inf, nan
    options = {"padding": "same", "dilation": dilation, "groups": 10 // per_group}
    want, magnitude = images.deconv(x, w, **options)
    assert np.isfinite(want[0, -1]).any()
    images.assert_convolved(dj.deconv(x, w, **options), want, magnitude, "direct")


def test_a_filter_that_cancels_a_large_mean_errs_by_one_rounding_of_its_terms(laid):
    x, w = laid(100 + normal(1, 32, 24, 24)), normal(32, 32, 3, 3, seed=1)
    w -= w.mean((2, 3), keepdims=True)
    want, magnitude = images.conv(x, w)
    assert abs(dj.conv(x, dj.pack(w)) - want).max() < np.finfo(np.float32).eps * magnitude.max()


def test_max_pooling_keeps_nan(laid):
    assert_equal(dj.pool(laid(row([1, nan, nan, 2, nan, nan, 3, 4])), "max", 2, stride=2), row([nan, nan, nan, 4]))


def test_subnormal_weights_count(laid):
    got = dj.conv(laid(np.ones((1, 64, 16, 16), np.float32)), np.full((64, 64, 3, 3), 2.0**-135, np.float32))
    assert_equal(got, np.full((1, 64, 14, 14), 576 * 2.0**-135))


def test_convolution_works_after_a_fork():
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def is_right(size):
            return (dj.conv(np.ones((1, 32, size, size), "f"), np.ones((32, 32, 3, 3), "f")).round() == 288).all()
        assert is_right(32)
        if not (child := os.fork()):
            os._exit(0 if is_right(32) and is_right(41) else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, DNNJIT_NUM_THREADS=4) == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("level", "layout", "step"),
    [
        (host.levels()[-1].name, "nhwc", 13),
        *(pytest.param(x.name, tag, 1, marks=pytest.mark.slow) for x in host.levels() for tag in ("nchw", "nhwc")),
    ],
)
def test_memory_levels_off_over_2000_widths(level, layout, step):
    code = f"""
        dj.config(cache_capacity=64)
        random, resident = np.random.default_rng(0), []
        w = random.standard_normal((8, 8, 3, 3), np.float32)
        whole, packed = random.standard_normal((1, 8, 8, 2007), np.float32), dj.pack(w)
        windows = np.lib.stride_tricks.sliding_window_view(np.float64(whole), (3, 3), (2, 3))
        want = np.einsum("nchwij,ocij->nohw", windows, w)
        for width in range(8, 2008, {step}):
            x = whole[..., :width].copy()
            x = x if "{layout}" == "nchw" else x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
            assert abs(dj.conv(x, packed) - want[..., : width - 2]).max() < 2e-5 * abs(want).max()
            resident.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
        print(resident[-1] - resident[len(resident) // 2] >> 20, dj.cache_info().compiles)
    """
    megabytes, compiles = map(int, run_python(code, DNNJIT_MAX_CPU_ISA=level).split())
    assert megabytes < 16 and compiles < 64
