"""The OpenCL engine, on PoCL unless there is a GPU. `pytest --engine=opencl` runs any other test there."""

import os
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from support.devices import check_case, check_conversions
from support.processes import run_python

import dnnjit as dj

os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL would compile each kernel twice
cl = pytest.importorskip("pyopencl", reason="the OpenCL engine needs pyopencl")
cl_array = pytest.importorskip("pyopencl.array")


@pytest.fixture(scope="module")
def stream():
    try:
        return dj.Stream(dj.Engine("opencl"))
    except dj.Unimplemented as error:
        pytest.skip(str(error))


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def assert_close(got, expected):
    np.testing.assert_allclose(got.get() if isinstance(got, cl_array.Array) else got, expected, 2e-5, 2e-5)


@pytest.mark.parametrize(
    "words",
    [
        "--eltwise --alg=gelu_erf --dt=bf16 3x17x5",
        "--softmax --axis=1 5x300",
        "--reduction --alg=sum 2x40000:2x1",
        "--matmul --dt=u8:s8:f32 --attr-zero-points=src:common:3+wei:common:-2 70x37:37x66",
        "--conv --dir=FWD_B --attr-post-ops=relu mb2ic5ih9oc7oh5kh3sh2ph1",
        "--conv --dt=u8:s8:f32 --attr-zero-points=src:common:3+wei:common:-2 mb2ic5ih9oc7oh5kh3sh2ph1",
        "--conv --dir=BWD_W mb2ic5ih9oc7oh9kh3ph1",
        "--deconv mb2ic5ih5oc7oh9kh3sh2ph1",
        "--conv g8mb2ic8ih9oc8oh9kh3ph1",
        "--pool --dir=BWD_D --alg=max mb2ic3ih9oh5kh3sh2ph1",
        "--resampling --alg=linear mb2ic3ih5oh8",
        "--rnn --alg=VANILLA_LSTM --activation=UNDEF l1t3mb2sic8",
    ],
)
def test_each_family_agrees_with_its_oracle(stream, words):
    check_case("opencl", words)


@pytest.mark.parametrize("name", ["bf16", "f16", "f8_e4m3", "f8_e5m2", "f4_e2m1", "s4", "s32"])
def test_conversions_give_the_bits_that_the_cpu_does(stream, name):
    reals = np.arange(1 << 17, dtype=np.uint32) << 15
    reals = np.concatenate([reals, reals + 1, reals - 1]).view(np.float32)
    check_conversions(stream, reals, name)


def test_operands_bring_their_own_queue_and_results_stay_there(stream):
    queue = cl.CommandQueue(cl.Context([stream.queue.device]))
    a, b = normal(40, 30), normal(30, 50)
    on_device = cl_array.to_device(queue, a)
    y = dj.matmul(on_device[2:], cl_array.to_device(queue, b))
    assert y.queue == queue
    assert_close(y, a[2:].astype(float) @ b)
    assert dj.Stream(stream.engine, queue).queue == queue
    with pytest.raises(dj.InvalidArguments, match="another context"):
        dj.matmul(on_device, cl_array.to_device(stream.queue, b))
    with pytest.raises(dj.InvalidArguments, match="host's memory"):
        dj.matmul(on_device, b)


def test_new_sizes_build_nothing_and_constants_are_uploaded_once(stream, monkeypatch):
    b = normal(30, 50)
    packed, device, uploads = dj.pack(b), stream._device, []
    rows = [cl_array.to_device(stream.queue, normal(m, 30)) for m in (9, 100)]
    dj.matmul(rows[0], packed)
    compiles, upload = dj.cache_info().compiles, device.upload
    monkeypatch.setattr(device, "upload", lambda address, data: (uploads.append(data.size), upload(address, data)))
    assert_close(dj.matmul(rows[1], packed), normal(100, 30).astype(float) @ b)
    assert dj.cache_info().compiles == compiles
    assert b.nbytes not in uploads
    uploads.clear()
    dj.matmul(rows[1], packed)
    assert uploads == []


def test_packed_int4_weights_in_groups(stream):
    w = dj.quantize(normal(96, 7), "s4", group=32)
    x = normal(1, 96)
    expected = x.astype(float) @ (w.values.astype(float) * np.repeat(w.scale, 32, 0))
    assert_close(dj.matmul(cl_array.to_device(stream.queue, x), dj.pack(w)), expected)


def test_reorder_moves_data_both_ways_through_a_blocked_memory(stream):
    x = normal(3, 5)
    memory = dj.reorder(x, out=dj.Memory(dj.Desc(x.shape, "f32", "aB4b"), engine=stream.engine))
    assert isinstance(memory.buffer, cl_array.Array)
    np.testing.assert_array_equal(memory.buffer.get().view(np.float32).reshape(3, 8), np.pad(x, [(0, 0), (0, 3)]))
    np.testing.assert_array_equal(dj.reorder(memory, out=np.empty_like(x)), x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(memory)), x)


def test_unaligned_reversed_and_overlapping_operands(stream):
    raw = np.zeros(4 * 300 + 1, np.uint8)
    x = cl_array.to_device(stream.queue, raw)
    x = cl_array.Array(stream.queue, (300,), np.float32, data=x.base_data, offset=1)
    dj.reorder(np.arange(300, dtype=np.float32), out=x)
    dj.reorder(x[::-1], out=x)
    np.testing.assert_array_equal(x.get(), np.arange(300)[::-1])
    outside = cl_array.Array(stream.queue, (400,), np.float32, data=x.base_data)
    with pytest.raises(dj.InvalidArguments, match="outside its buffer"):
        dj.reorder(outside)


def test_a_bad_index_writes_nothing(stream):
    table, out = (cl_array.to_device(stream.queue, array) for array in (normal(5, 4), np.ones((2, 4), np.float32)))
    with pytest.raises(dj.InvalidArguments, match="gather: an index lies outside"):
        dj.gather(table, cl_array.to_device(stream.queue, np.int32([1, 5])), out=out)
    assert (out.get() == 1).all()
    dj.gather(table, cl_array.to_device(stream.queue, np.int32([1, -1])), out=out)
    np.testing.assert_array_equal(out.get(), normal(5, 4)[[1, -1]])


def test_attention_across_bands_of_queries(stream):
    q, k, v = normal(1, 2, 300, 8), normal(1, 1, 300, 8), normal(1, 1, 300, 6)
    scores = np.where(np.tri(300, dtype=bool), np.exp(q.astype(float) @ k.mT / np.sqrt(8)), 0)
    with stream:
        assert_close(dj.attention(q, k, v, causal=True), scores / scores.sum(-1, keepdims=True) @ v)


def test_plans_graphs_and_verbose(stream, capsys):
    a, b = normal(40, 30), normal(30, 50)
    packed, x = dj.pack(b), cl_array.to_device(stream.queue, a)
    with stream:
        layer = dj.plan(dj.matmul, dj.Desc((None, 30), "f32"), packed)
    assert (layer.engine, layer.impl) == (stream.engine, "gemm:opencl")
    assert "__local" in layer.assembly()
    assert_close(layer(a, stream=stream), a.astype(float) @ b)
    graph = dj.compile(lambda x: (dj.matmul(x, packed) + 1).astype(ml_dtypes.bfloat16))
    np.testing.assert_allclose(graph(x).get().astype(float), a.astype(float) @ b + 1, 2**-8, 1e-5)
    with dj.config(verbose="profile_exec"):
        layer(x)
    assert "exec,gpu:0,matmul,gemm:opencl," in capsys.readouterr().out


def test_binaries_are_cached_and_a_damaged_one_is_built_again(stream, tmp_path):
    code = f"""
import numpy as np
with dj.config(cache_dir={str(tmp_path)!r}):
    dj.reorder(np.ones(1))
    before = dj.cache_info().compiles
    with dj.Stream(dj.Engine("opencl")):
        print(dj.eltwise(np.float32([-1, 2]), "relu").sum(), dj.cache_info().compiles - before)
"""
    assert run_python(code).split() == ["2.0", "1"]
    assert run_python(code).split() == ["2.0", "0"]
    newest = max((tmp_path / "kernels").iterdir(), key=lambda path: path.stat().st_mtime)
    newest.write_bytes(newest.read_bytes()[:-9])
    assert run_python(code).split() == ["2.0", "1"]


@pytest.fixture
def fresh(stream):
    """A stream that has built nothing."""
    return dj.Stream(stream.engine, cl.CommandQueue(stream.queue.context))


@pytest.mark.parametrize("most", [1, 48])
def test_a_kernel_that_is_allowed_few_threads_is_built_for_those(fresh, monkeypatch, most):
    a, b, used = normal(20, 30), normal(30, 70), []
    runner = fresh._device.runner
    monkeypatch.setattr(fresh._device, "threads_for", lambda kernel: most)
    monkeypatch.setattr(fresh._device, "runner", lambda *args: used.append(args[2]) or runner(*args))
    with fresh:
        assert_close(dj.matmul(a, b), a.astype(float) @ b)
        assert_close(dj.reduce(b, "sum", 1), b.astype(float).sum(1))
    assert 0 < max(used) <= most


def test_a_driver_that_fails_and_a_device_without_f64(fresh, monkeypatch):
    with pytest.raises(dj.Unimplemented, match="could not build a kernel"):
        fresh._device.build("this is no program")
    monkeypatch.setattr(fresh._device, "has_f64", False)
    with fresh:
        assert_close(dj.eltwise(normal(3), "relu"), normal(3).clip(0))
        with pytest.raises(dj.Unimplemented, match="needs f64 arithmetic"):
            dj.eltwise(np.ones(3), "relu")


def test_a_queue_that_is_out_of_order(stream):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not stream.queue.device.queue_properties & unordered:
        pytest.skip("the device has no such queues")
    x = cl_array.to_device(cl.CommandQueue(stream.queue.context, properties=unordered), np.ones(9999, np.float32))
    for _ in range(20):
        dj.eltwise(x, "linear", 2, 0, out=x)
    assert (x.get() == 2**20).all()


def test_verbose_names_the_runtimes_and_each_device_once(stream):
    code = "with dj.Stream(dj.Engine('opencl')):\n    for _ in 'ab': dj.eltwise([1., 2.], 'relu')"
    log = run_python(code, DNNJIT_VERBOSE=1)
    assert re.search(r"info,gpu,runtime:\S*opencl", log)
    assert log.count(f"info,gpu,engine,0,backend:opencl,name:{stream.engine.name}\n") == 1


def test_calls_on_the_cpu_load_no_engine():
    code = "dj.eltwise([1., 2.], 'relu')\nprint('loaded', *sys.modules)"
    loaded = run_python(code, DNNJIT_VERBOSE=1).splitlines()[-1].split()
    assert not {"dnnjit.backends.gpu", "dnnjit.frontends.eager.devices", "pyopencl", "dpctl", "triton", "torch"} & {
        *loaded
    }


def test_engines_that_are_not_there(stream):
    with pytest.raises(dj.InvalidArguments, match="the OpenCL devices are"):
        dj.Engine("opencl", 99)
    with pytest.raises(dj.InvalidArguments, match=r"pyopencl\.CommandQueue"):
        dj.Stream(stream.engine, "queue")
    code = "sys.modules['pyopencl'] = None\ntry: dj.Engine('opencl')\nexcept dj.Unimplemented as error: print(error)"
    assert "dnnjit[opencl]" in run_python(code)
