"""`plan` and `Primitive`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import oracles
from support.arrays import is_untouched, normal, poisoned
from support.checks import assert_close, assert_equal
from support.processes import run_python

import dnnjit as dj

F32 = np.float32


@pytest.mark.parametrize("weights", [dj.pack, np.asarray, np.asfortranarray])
def test_a_run_time_dimension_compiles_nothing_more(weights):
    w = normal(64, 40, seed=1)
    layer = dj.plan(dj.matmul, dj.Desc((None, 64), F32, "ab"), weights(w))
    compiles = dj.cache_info().compiles
    for rows in range(1, 201):
        a = normal(rows, 64, seed=rows)
        assert_close(layer(a), *oracles.matmul(a, w))
    assert dj.cache_info().compiles == compiles
    assert layer.descs[-1] == dj.Desc((None, 40), F32)


def test_a_call_gives_every_operand_or_only_the_described_ones():
    a, w, other = normal(3, 8), normal(8, 5, seed=1), normal(8, 5, seed=2)
    layer = dj.plan(dj.matmul, dj.Desc((3, 8), F32), w)
    assert_equal(layer(a), dj.matmul(a, w))
    assert_equal(layer(a, other), dj.matmul(a, other))
    with pytest.raises(dj.InvalidArguments, match="takes 1 or 2 operands"):
        layer(a, w, w)


def test_planned_arrays_are_read_afresh_and_a_planned_out_is_written():
    x, out = np.ones(9, F32), np.zeros(9, F32)
    square = dj.plan(dj.eltwise, x, "square", out=out)
    x[:] = 3
    assert square() is out
    assert_equal(out, np.full(9, 9, F32))


def test_operands_among_the_options_follow_the_positional_ones():
    desc, x, residual = dj.Desc((4, 6), F32), normal(4, 6), normal(4, 6, seed=1)
    add = dj.plan(dj.eltwise, desc, "relu", post_ops=[("add", desc)])
    assert_equal(add(x, residual), np.maximum(x, 0) + residual)


def test_a_list_is_one_operand():
    join = dj.plan(dj.concat, [dj.Desc((2, None), F32), dj.Desc((2, 3), F32)], 1)
    a, b = normal(2, 5), normal(2, 3, seed=1)
    assert_equal(join([a, b]), np.concatenate([a, b], 1))


@pytest.mark.parametrize("wrong", [np.zeros((3, 9), F32), np.zeros((3, 8)), np.zeros(8, F32), "text"])
def test_an_operand_must_match_its_desc(wrong):
    out = poisoned((3, 8), F32)
    with pytest.raises(dj.InvalidArguments, match="operand 0"):
        dj.plan(dj.softmax, dj.Desc((None, 8), F32))(wrong, out=out)
    assert is_untouched(out)


def test_a_bad_problem_is_refused_when_it_is_planned():
    with pytest.raises(dj.InvalidArguments, match="matmul: a"):
        dj.plan(dj.matmul, dj.Desc((None, 4), F32), dj.Desc((5, 3), F32))
    with pytest.raises(dj.InvalidArguments, match="plan: "):
        dj.plan(dj.matmul, dj.Desc((2, 2), F32), colour=1)
    with pytest.raises(dj.InvalidArguments, match="dnnjit's operations"):
        dj.plan(np.matmul)


@pytest.fixture(scope="module")
def convolution():
    w = dj.pack(normal(32, 32, 3, 3, seed=1))
    return dj.plan(dj.conv, dj.Desc((1, 32, 20, 20), F32, "any"), w, padding=1), w


def test_queries(convolution):
    conv, _ = convolution
    assert conv.impl.startswith("winograd")
    assert conv.descs[0] == conv.descs[-1] == dj.Desc((1, 32, 20, 20), F32, "nhwc")
    chosen, refused, _ = conv.candidates
    assert chosen == (conv.impl, None)
    assert refused.impl.startswith("direct") and "cycles" in refused.refused
    assert "kernel:" in conv.assembly()


def test_the_users_scratchpad_holds_all_that_is_written(convolution):
    conv, w = convolution
    x = dj.reorder(normal(1, 32, 20, 20), "nhwc")
    scratchpad = poisoned((conv.scratchpad_size,), np.uint8)
    assert_equal(conv(x, scratchpad=scratchpad, stream=dj.Stream()), dj.conv(x, w, padding=1))
    assert not is_untouched(scratchpad)
    with pytest.raises(dj.InvalidArguments, match=f"needs {conv.scratchpad_size}"):
        conv(x, scratchpad=scratchpad[1:])


def test_out_as_a_desc_gives_the_results_layout():
    x = normal(2, 5, 3, 3)
    result = dj.plan(dj.eltwise, x, "abs", out=dj.Desc(x.shape, F32, "nChw8c"))(x)
    assert result.desc.tag == "aBcd8b"
    assert_equal(np.asarray(result), np.abs(x))


def test_many_threads_share_one_primitive(convolution):
    conv, w = convolution
    images = [dj.reorder(normal(1, 32, 20, 20, seed=seed), "nhwc") for seed in range(32)]
    with ThreadPoolExecutor(8) as threads:
        for x, got in zip(images, threads.map(conv, images)):
            assert_equal(got, dj.conv(x, w, padding=1))


def test_a_primitive_pickles_with_its_weights(convolution):
    conv, _ = convolution
    x = dj.reorder(normal(1, 32, 20, 20), "nhwc")
    assert_equal(pickle.loads(pickle.dumps(conv))(x), conv(x))


@pytest.mark.parametrize(("keep", "compiles"), [(None, "0"), (-1, "1")])
def test_a_cache_blob_spares_another_process_the_compilation(tmp_path, keep, compiles):
    blob = tmp_path / "blob"
    blob.write_bytes(dj.plan(dj.softmax, dj.Desc((5, 83), F32)).cache_blob()[:keep])
    code = f"""
import dnnjit as dj
dj.config(cache_dir=False)
dj.plan(dj.softmax, dj.Desc((5, 83), "f32"), cache_blob=open({str(blob)!r}, "rb").read())
print(dj.cache_info().compiles)
"""
    assert run_python(code).strip() == compiles


def test_a_cache_blob_has_the_kernels_that_prepare_the_weights(tmp_path):
    code = f"""
import numpy as np, pathlib, dnnjit as dj
dj.config(cache_dir=False)
blob, w = pathlib.Path({str(tmp_path / "blob")!r}), dj.Quantized(np.ones((8, 8, 3, 3), np.int8), np.float32([[[[2]]]]))
given = blob.read_bytes() if blob.exists() else None
blob.write_bytes(dj.plan(dj.conv, dj.Desc((1, 8, 5, 5), "f32"), dj.pack(w), cache_blob=given).cache_blob())
print(dj.cache_info().compiles)
"""
    assert int(run_python(code)) > 0
    assert int(run_python(code)) == 0


def test_the_default_engine_is_the_cpu():
    assert dj.Stream().engine == dj.Engine("cpu")
    with pytest.raises(dj.InvalidArguments, match="opencl"):
        dj.Engine("metal")


def test_quantization_is_part_of_the_plan():
    x, values = np.float32([1, 2]), np.zeros(2, np.int8)
    dj.plan(dj.eltwise, dj.Desc((2,), F32), "relu", out=dj.Quantized(values, 0.1))(x)
    assert values.tolist() == [10, 20]
    described = dj.Quantized(dj.Desc((2,), "s8"), 0.5)
    assert dj.plan(dj.eltwise, described, "relu")(dj.Quantized(values, 0.5)).tolist() == [5, 10]
    with pytest.raises(dj.InvalidArguments, match="Quantized"):
        dj.plan(dj.eltwise, described, "relu")(values)
    with pytest.raises(dj.InvalidArguments, match="Quantized"):
        dj.plan(dj.eltwise, x, "relu", out=described)(x)


def test_a_run_time_dimension_may_have_to_equal_a_fixed_one():
    a, w = normal(4, 300), normal(300, 4, seed=1)
    assert_close(dj.plan(dj.matmul, dj.Desc((4, None), F32), w)(a), *oracles.matmul(a, w))
