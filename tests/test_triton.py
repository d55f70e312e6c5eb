"""The cuda engine: in Triton's interpreter, or on a GPU with TRITON_INTERPRET=0; and compiled for absent GPUs."""

import copy
from pathlib import Path
from subprocess import CalledProcessError
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support.arrays import channels_last, guarded, normal, wide
from support.checks import assert_close, assert_equal
from support.devices import check_case, check_conversions
from support.processes import run_python

import dnnjit as dj

torch = pytest.importorskip("torch", reason="the cuda engine needs torch")
triton = pytest.importorskip("triton", reason="the cuda engine needs triton")

from dnnjit.backends.gpu.triton import device, launching  # noqa: E402

BF16 = ml_dtypes.bfloat16
IS_INTERPRETED = triton.knobs.runtime.interpret
needs_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="it needs a GPU, and TRITON_INTERPRET=0")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets infinities


@pytest.fixture
def stream(monkeypatch):
    """In the interpreter, every allocation ends at a guard page."""
    if IS_INTERPRETED:

        def memory(self, nbytes):
            return torch.from_numpy(guarded(np.full(nbytes, 0xFF, np.uint8))).untyped_storage()

        monkeypatch.setattr(device.TritonDevice, "_memory", memory)
    return dj.Stream(dj.Engine("cuda"))


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "words",
    [
        "--eltwise --alg=gelu_erf --dt=bf16 3x17x5",
        "--softmax --axis=1 5x300",
        "--reduction --alg=max 2x40000:2x1",
        "--matmul --dt=u8:s8:f32 --attr-zero-points=src:common:3+wei:common:-2 70x37:37x66",
        "--matmul --dt=f8_e4m3:f8_e5m2:f16 --attr-post-ops=relu 2x40x70:1x70x33",
        "--conv --dir=FWD_B --dt=bf16 --stag=axb --attr-post-ops=relu mb2ic32ih9oc7oh5kh3sh2ph1",
        "--conv --dt=u8:s8:f32 --attr-zero-points=src:common:3+wei:common:-2 mb2ic5ih9oc7oh5kh3sh2ph1",
        "--conv --dir=BWD_W mb2ic5ih9oc7oh9kh3ph1",
        "--conv g8mb2ic8ih9oc8oh9kh3ph1",
        "--pool --dir=BWD_D --alg=max mb2ic3ih9oh5kh3sh2ph1",
        *slow(
            "--deconv mb2ic5ih5oc7oh9kh3sh2ph1",
            "--conv --dir=BWD_D --dt=f16 mb2ic5ih9oc16oh5kh3sh2ph1",
            "--conv --dt=u8:s8:s8 --attr-zero-points=src:common:7 mb2ic32ih6oc9oh6kh3ph1",
            "--conv --dt=s8:s8:s32 --attr-zero-points=wei:common:3 g2mb2ic16ih6oc10oh3kh3sh2ph1",
            "--matmul --dt=f64 20x33:33x17",
            "--resampling --alg=linear mb2ic3ih5oh8",
            "--lnorm --dir=BWD_DW --flags=CH 9x130",
            "--bnorm --dir=FWD_D --flags=CH mb3ic5ih7",
            "--lrn mb2ic9ih3ls5",
            "--rnn --alg=VANILLA_LSTM --activation=UNDEF l1t3mb2sic8",
        ),
    ],
)
def test_each_family_agrees_with_its_oracle(stream, words):
    check_case("cuda", words)


@pytest.mark.parametrize("name", ["bf16", "f16", "f8_e4m3", "s8", *slow("f8_e5m2", "f4_e2m1", "u4", "s32")])
def test_conversions_give_the_bits_that_the_cpu_does(stream, name):
    reals = np.arange(1 << 12, dtype=np.uint32) << 20
    reals = np.concatenate([reals, reals + 1, reals - 1, reals + (1 << 15), reals + (1 << 12)]).view(np.float32)
    check_conversions(stream, reals, name)


@pytest.mark.parametrize("types", [("u1", "i1"), ("u1", "u1"), ("i1", "u1"), ("i1", "i1")])
@pytest.mark.parametrize("rows", [2, 40])
def test_products_of_bytes_are_exact(stream, types, rows):
    rng = np.random.default_rng(rows)
    a, b = (rng.integers(0, 256, shape).astype(kind) for shape, kind in zip([(rows, 600), (600, 19)], types))
    with stream:
        assert_equal(dj.matmul(a, b), a.astype(np.int64) @ b)


@pytest.mark.parametrize(("scheme", "group", "rows"), [("s4", 32, 1), ("u4", 64, 40), ("s8", 24, 3), ("mxfp4", 32, 2)])
def test_scaled_weights_lose_nothing(stream, scheme, group, rows):
    x, w = normal(rows, 576, dtype=BF16), dj.quantize(normal(576, 35), scheme, group=(group, 1))
    weights = wide(dj.dequantize(w))
    with stream:
        assert_close(dj.matmul(x, dj.pack(w), out_dtype="f32"), wide(x) @ weights, abs(wide(x)) @ abs(weights))


@pytest.mark.parametrize(("depth", "columns"), [(96, 34), (70, 33), (71, 18)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_weights_that_are_packed_two_to_a_byte(stream, depth, columns, order):
    values = np.asarray(np.rint(normal(depth, columns) * 2).clip(-8, 7).astype(ml_dtypes.int4), order=order)
    x, scale = normal(2, depth, dtype=BF16), normal(1, columns)
    with stream:
        got = dj.matmul(x, dj.pack(dj.Quantized(values, scale)), out_dtype="f32")
    assert_close(got, wide(x) @ wide(values) * scale, abs(wide(x)) @ abs(wide(values) * scale))


@pytest.mark.slow
def test_every_tile_that_the_tuner_may_choose_gives_the_same_result(stream, monkeypatch):
    a, b, results = normal(260, 100, dtype=np.float16), normal(100, 260, dtype=np.float16), []
    if IS_INTERPRETED:  # its BLAS sums in an order of its own, so give it sums that are exact
        a, b = np.rint(a * 4), np.rint(b * 4)
    for number in range(5):
        monkeypatch.setattr(launching.Launcher, "_choose", lambda self, _, n=number: self.choices[n])
        with stream:
            results.append(dj.compile(lambda a, b: dj.matmul(a, b, out_dtype="f32"))(a, b))
        assert_equal(results[-1], results[0])
    assert_close(results[0], wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)))


def test_tuning_is_cached_and_leaves_an_output_that_is_read_as_it_was(stream, monkeypatch, tmp_path):
    trials = []
    monkeypatch.setattr(launching, "TUNED_FROM", 1)
    monkeypatch.setattr(device.TritonDevice, "can_time", lambda self: True)
    monkeypatch.setattr(device.TritonDevice, "milliseconds", lambda self, run: trials.append(run()) or -len(trials))
    for rows in (71, 72):
        a, b, out = normal(rows, 20), normal(20, 130), normal(rows, 130)
        expected = wide(a) @ b + out
        monkeypatch.setattr(launching, "_tuned", {})
        with dj.config(cache_dir=tmp_path), stream:
            assert_close(dj.matmul(a, b, out=out, post_ops=[("sum", 1.0)]), expected, 20)
        assert len(trials) == 3


def test_grouped_matmul_and_its_gradients(stream):
    a, b, ends = normal(45, 40), normal(4, 40, 20), np.int32([20, 20, 21, 45])
    groups, dy = np.repeat(np.arange(4), np.diff(ends, prepend=0)), normal(45, 20)
    with stream:
        y, back = dj.vjp(dj.grouped_matmul, a, b, ends, wrt=[0, 1])
        da, db = back(dy)
        with pytest.raises(dj.InvalidArguments, match="they never fall"):
            dj.grouped_matmul(a, b, np.int32([20, 19, 21, 45]))
    assert_close(y, np.einsum("mk,mkn->mn", wide(a), b[groups]), 40)
    assert_close(da, np.einsum("mn,mkn->mk", wide(dy), b[groups]), 20)
    assert_close(db, np.einsum("mg,mk,mn->gkn", np.eye(4)[groups], a, dy), 24)


def test_padding_is_no_term_of_a_deconvolution(stream):
    x, w = normal(1, 4, 3, 3, layout=channels_last(4)), normal(4, 5, 3, 3)
    w[0, 0, 0, 0] = np.inf
    expected = torch.nn.functional.conv_transpose2d(torch.tensor(wide(x)), torch.tensor(wide(w))).numpy()
    with stream:
        assert_close(dj.deconv(x, w), expected, 36)


def attended(q, k, v, sees):
    k, v = (np.repeat(wide(each), q.shape[1] // k.shape[1], 1) for each in (k, v))
    weights = np.where(sees, np.exp(wide(q) @ k.mT / np.sqrt(q.shape[-1])), 0)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v, weights.sum(-1)


@pytest.mark.parametrize("dtype", [np.float32, BF16, *slow(np.float16)])
@pytest.mark.parametrize("queries", [1, 37])
def test_flash_attention(stream, dtype, queries):
    q, k, v = (
        normal(2, 4, queries, 24, dtype=dtype),
        normal(2, 2, 90, 24, dtype=dtype),
        normal(2, 2, 90, 9, dtype=dtype),
    )
    lengths, mask = np.int32([80, 30]), normal(queries, 90) < 1
    last = np.arange(queries)[:, None] + lengths[:, None, None, None] - queries
    expected, total = attended(q, k, v, mask & (np.arange(90) <= last))
    k[1, :, 30:], v[1, :, 30:] = np.nan, np.nan
    with stream:
        options = {"causal": "bottom_right", "key_length": lengths, "return_stats": True, "out_dtype": "f32"}
        y, log_sum = dj.attention(q, k, v, mask, **options)
    np.testing.assert_allclose(y, expected, 0, 3e-5)  # a weight keeps 16 bits, and |v| < 4
    with np.errstate(divide="ignore"):
        assert_close(log_sum, np.log(total), 8)


@pytest.mark.parametrize("dtype", [BF16, *slow(np.float32, np.float16)])
@pytest.mark.parametrize("causal", [True, *slow("bottom_right")])
def test_a_key_that_causal_hides_has_no_effect(stream, dtype, causal):
    q, k, v = normal(1, 2, 70, 8, dtype=dtype), normal(1, 1, 75, 8, dtype=dtype), normal(1, 1, 75, 6, dtype=dtype)
    mask, spoiled = np.arange(75) != 50, v.copy()
    for key, column, value in (20, 0, np.nan), (30, 1, np.inf), (66, 1, -np.inf), (40, 2, -np.inf), (50, 3, np.inf):
        spoiled[..., key, column] = value
    with stream:
        clean, got = (dj.attention(q, k, each, mask, causal=causal, out_dtype="f32") for each in (v, spoiled))
    sees = np.tri(70, 75, 0 if causal is True else 5, dtype=bool)
    left_out = np.where(np.isfinite(wide(spoiled[0, 0])), 0, wide(spoiled[0, 0])) * mask[:, None]
    assert_equal(got, clean + np.where(sees[..., None], left_out, 0).sum(1))


def test_a_scale_that_causal_hides_has_no_effect(stream):
    q, k, values = normal(1, 1, 20, 8), normal(1, 1, 128, 8), (normal(1, 1, 128, 6) * 20).astype(np.int8)
    scales = np.float32([[[[1] * 6, [np.nan, 1, 1, 1, 1, 1]]]])
    options = {"causal": "bottom_right", "key_length": np.array(70)}
    with stream:
        got = dj.attention(q, k, dj.Quantized(values, scales), **options)
    expected, _ = attended(q, k, values, np.tri(20, 128, 50, dtype=bool))
    expected[..., 14:, 0] = np.nan
    assert_close(got, expected, 1000)


@pytest.mark.slow
def test_attention_with_dropout_and_its_gradients_agree_with_the_cpu(stream):
    def both():
        operands = normal(1, 2, 20, 8), normal(1, 1, 33, 8), normal(1, 1, 33, 6)
        y, back = dj.vjp(dj.attention, *operands, causal=True, dropout=dj.Dropout(0.25, seed=np.array(5)))
        return y, *back(normal(1, 2, 20, 6))

    expected = both()
    with stream:
        for got, want in zip(both(), expected, strict=True):
            assert_close(got, wide(want), 33)


def test_nan_and_signed_zero(stream):
    x = np.tile(np.float32([-0.0, 0.5, 2.5, -1e-40, np.inf]), (2, 20))
    x[1, 77] = np.nan
    with stream:
        rounded, largest = dj.eltwise(x, "round"), dj.reduce(x, "max", 1)
    assert_equal(rounded, np.rint(x))
    assert_equal(np.signbit(rounded[0]), np.signbit(x[0]))
    assert_equal(largest, [np.inf, np.nan])


def test_a_scatter_adds_repeated_rows(stream):
    indices, dy = np.int32([3, 1, 3, 3, 0]), normal(5, 7)
    with stream:
        (got,) = dj.vjp(dj.gather, normal(4, 7), indices, wrt=[0])[1](dy)
    assert_close(got, np.eye(4)[indices].T @ dy, 4)


def test_tensors_and_dlpack_arrays_are_taken_where_they_lie(stream):
    whole = torch.arange(60.0, device=stream._device.place).to(torch.bfloat16).view(6, 10)
    part = whole[1:, 2::3].T
    producer = SimpleNamespace(__dlpack__=part.__dlpack__, __dlpack_device__=part.__dlpack_device__)
    for given in (part, producer):
        assert device.as_tensor(device.locate(given)).data_ptr() == part.data_ptr()
    expected = whole.clone()
    expected[1:, 2::3] *= -1
    result = dj.eltwise(device.locate(producer), "linear", -1, 0)
    dj.reorder(result, out=device.locate(part))
    assert torch.equal(whole, expected)


def test_a_graph_is_recorded_once_and_reads_its_seed_anew(stream, monkeypatch):
    recordings, recorded = [], device.TritonDevice.recorded

    def record(self, run):
        recordings.append(run if IS_INTERPRETED else recorded(self, run))
        return recordings[-1]

    monkeypatch.setattr(device.TritonDevice, "can_record", lambda self: True)
    monkeypatch.setattr(device.TritonDevice, "recorded", record)
    arena = stream._device.allocate(1 << 16)
    monkeypatch.setattr(device.TritonDevice, "arena", lambda self, nbytes: arena)

    def layers(x, w, seed, out, probability, offset):  # all on the device: an upload may land at a new address
        product = dj.matmul(dj.matmul(dj.matmul(x, w), w), w)
        return dj.dropout(product, probability, seed=seed, offset=offset, out=out)

    host = [normal(8, 16), normal(16, 16), np.array(0), normal(8, 16), np.array(0.5, np.float32), np.array(0)]
    tensors = [torch.tensor(array, device=stream._device.place) for array in host]
    graph, located = dj.compile(layers), [device.locate(tensor) for tensor in tensors]
    for seed in range(4):
        tensors[2].fill_(seed)
        graph(*located)
        assert_close(tensors[3].cpu().numpy(), wide(layers(*host[:2], np.array(seed), None, *host[4:])), 4096)
    assert len(recordings) == 1


def test_a_call_that_copies_is_refused_while_the_caller_records(stream, monkeypatch):
    table, indices = (
        device.locate(torch.ones(shape, dtype=torch.int32, device=stream._device.place)) for shape in (4, 2)
    )
    monkeypatch.setattr(device.TritonDevice, "_is_capturing", lambda self: True)
    with pytest.raises(dj.Unimplemented, match="CUDA graph, since it reads from the device"):
        dj.gather(table, indices)
    with stream, pytest.raises(dj.Unimplemented, match="CUDA graph, since it copies from the host"):
        dj.eltwise(normal(3), "relu")


def test_tuning_goes_on_without_memory_for_the_timer(stream, monkeypatch, tmp_path):
    def refuse(self, run):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(launching, "TUNED_FROM", 1)
    monkeypatch.setattr(device.TritonDevice, "can_time", lambda self: True)
    monkeypatch.setattr(device.TritonDevice, "milliseconds", refuse)
    a, b = normal(73, 21), normal(21, 131)
    with dj.config(cache_dir=tmp_path), stream:
        assert_close(dj.matmul(a, b), wide(a) @ b, 21)


def test_a_missing_c_compiler_is_explained(monkeypatch):
    class Driver:
        @property
        def active(self):
            raise CalledProcessError(1, "gcc")

    monkeypatch.setattr(triton.runtime, "driver", Driver())
    with pytest.raises(dj.Unimplemented, match="a C compiler"):
        device._compiler_of("a new place")


def test_a_row_is_read_by_every_warp_before_its_statistics_are_written(stream):
    with stream:
        source = dj.plan(dj.layer_norm, dj.Desc((4, 4096), "f32"), return_stats=True).assembly()
    _, last = source.split("tl.debug_barrier()")
    assert last.count("tl.store") == 2 and "tl.load" not in last


@pytest.mark.slow
def test_torch_compile_trains_on_the_device(stream):
    from dnnjit.torch import backend

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(20, 24), torch.nn.GELU(), torch.nn.LayerNorm(24))
    x, oracle, place, prepared = torch.randn(9, 20), copy.deepcopy(model).double(), stream._device.place, []
    (oracle(x.double()) ** 3).sum().backward()
    with stream, pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "Launcher", lambda *args: prepared.append(args[1].name) or launching.Launcher(*args))
        (torch.compile(model.to(place), backend=backend)(x.to(place)) ** 3).sum().backward()
    assert prepared.count("gemm") >= 2
    for got, want in zip(model.parameters(), oracle.parameters(), strict=True):
        assert_close(got.grad.cpu().numpy(), want.grad.numpy(), 200)


@needs_gpu
def test_a_call_runs_on_the_current_stream_and_gives_a_tensor():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        y = dj.eltwise(torch.full((1000,), 3.0, device="cuda"), "square")
        assert y.is_cuda and y.sum().item() == 9000
    assert dj.Stream(dj.Engine("cuda"), side).queue == side


def test_engines_that_are_not_there(stream):
    with pytest.raises(dj.InvalidArguments, match="the GPUs are numbered"):
        dj.Engine("cuda", 99)
    with pytest.raises(dj.InvalidArguments, match=r"torch\.cuda\.Stream"):
        dj.Stream(stream.engine, "queue")
    opening = "try: dj.Engine('cuda')\nexcept dj.Unimplemented as error: print(error)"
    assert "dnnjit[cuda]" in run_python(f"sys.modules['torch'] = None\n{opening}")


def matrix_instructions(gpu, cases, cache):
    """For each case, those of its heaviest kernel. Each of its kernels must compile."""
    code = f"""
        import re
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from support.assemblies import CASES, assembly, kernels
        for name in {cases!r}:
            print(name, *set(re.findall("wgmma|mma.sync|v_mfma", assembly(kernels(CASES[name], {gpu!r})[0]))))
    """
    lines = run_python(code, TRITON_INTERPRET=None, TRITON_CACHE_DIR=cache).splitlines()
    return {name: set(found) for name, *found in map(str.split, lines)}


@pytest.mark.parametrize(("gpu", "instruction"), [("sm_90", "wgmma"), ("gfx942", "v_mfma")])
def test_products_compile_to_matrix_instructions(gpu, instruction, tmp_path):
    assert matrix_instructions(gpu, ["conv", "softmax"], tmp_path) == {"conv": {instruction}, "softmax": set()}


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    "cases",
    [
        "bf16 f16 tf32 f8 s8 u8",
        "int4 int4_gemv grouped deconv",
        "conv_gradients",
        "attention decoding attention_gradients",
    ],
)
def test_every_product_is_on_the_matrix_units(gpu, cases, tmp_path):
    found = matrix_instructions(gpu, cases.split(), tmp_path)
    assert [name for name in cases.split() if not found[name]] == []


@pytest.mark.slow
def test_tf32_is_f32_on_the_amd_gpus_that_lack_it(tmp_path):
    assert matrix_instructions("gfx90a", ["tf32"], tmp_path) == {"tf32": {"v_mfma"}}


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_the_other_families_compile_and_f32_stays_ieee(gpu, tmp_path):
    cases = [
        "f32",
        "f64",
        "map",
        "layer_norm",
        "reduce",
        "quantize",
        "dropout",
        "pool",
        "resample",
        "depthwise",
        "gather",
    ]
    found = {name for name, used in matrix_instructions(gpu, cases, tmp_path).items() if used}
    assert found == ({"f32"} if gpu == "gfx942" else set())  # AMD's matrix unit has exact f32
