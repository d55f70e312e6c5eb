"""What changes once operands outgrow the caches, on a target whose last cache is small."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support.arrays import channels_last, guarded, normal, poisoned, wide
from support.checks import assert_close, assert_equal
from support.kernels import planned

import dnnjit as dj
from dnnjit.backends.cpu.planners import PLANNERS
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.compiler import kernels
from dnnjit.core.dtypes import S8
from dnnjit.core.view import View
from dnnjit.core.vnni import in_vnni_groups
from dnnjit.frontends.eager import dispatch
from dnnjit.ir.families import Nest
from dnnjit.machine import host


@pytest.fixture
def small(isa, monkeypatch):
    target = replace(isa, model=isa.model.with_cache_sizes(l3=64 << 10))
    monkeypatch.setattr(host, "target", lambda cap: target)
    dispatch._memo.clear()
    yield target
    dispatch._memo.clear()


def shifted(shape, by, dtype=np.float32):
    """An output whose address is `by` elements past an aligned one."""
    return guarded(np.zeros(np.prod(shape) + 16 - by, dtype))[: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("by", [0, 1])
def test_maps_and_norms_write_around_the_caches(small, by):
    x = normal(50, 516)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    calls = {
        lambda out: dj.eltwise(x, "relu", out=out): np.maximum(x, 0),
        lambda out: dj.layer_norm(x, eps=0, out=out): centred / centred.std(1, keepdims=True),
        lambda out: dj.concat([x[:20], x[20:]], out=out): x,
    }
    for call, want in calls.items():
        assert_close(call(shifted(x.shape, by)), want, 1)
        assert all(spec.non_temporal for spec in planned(lambda call=call: call(np.empty_like(x)), small))


def test_blocks_write_around_the_caches(small):
    x, slopes = normal(3, 32, 20, 20), normal(32, 1, 1)
    memory = dj.reorder(x, "aBx16b")
    assert_equal(np.asarray(dj.prelu(memory, slopes, out=dj.Memory(memory.desc))), np.where(x < 0, x * slopes, x))


@pytest.mark.parametrize("by", [0, 1])
@pytest.mark.parametrize("channels", [16, 48, 200])
def test_a_gradient_beside_a_sum_is_written_around_the_caches(small, channels, by):
    x, dy, slopes = normal(700, channels), normal(700, channels, seed=1), normal(channels)

    def call(out):
        return dj.backward.prelu(dy, x, slopes, out=out)

    dx, total = call(shifted(x.shape, by))
    assert_equal(dx, np.where(x > 0, dy, dy * slopes))
    terms = wide(dy) * np.minimum(x, 0)
    assert_close(total, terms.sum(0), abs(terms).sum(0))
    assert any(getattr(spec, "non_temporal", False) for spec in planned(lambda: call(np.empty_like(x)), small, 1))


@pytest.mark.parametrize("tag", ["aBx8b", "aBx16b"])
@pytest.mark.parametrize("channels", [32, 41, 176])
def test_blocks_become_channels_last_in_the_order_of_the_result(small, tag, channels):
    x = normal(2, channels, 17, 19)
    assert_equal(dj.reorder(dj.reorder(x, tag), out=poisoned(x.shape, layout=channels_last(4))), x)


@pytest.mark.parametrize("channels", [24, 21])
def test_batch_norm_takes_a_block_of_channels_at_a_time(small, channels):
    x = normal(3, channels, 17, 19) + 100
    centred = wide(x) - wide(x).mean((0, 2, 3), keepdims=True)
    got = dj.batch_norm(dj.reorder(x, "aBx8b"), eps=0)
    assert_close(np.asarray(got), centred / centred.std((0, 2, 3), keepdims=True), 1)


def test_a_costly_part_that_repeats_is_computed_once(isa):
    x, divisors = normal(70, 100), abs(normal(70))

    def call():
        return dj.rms_norm(x, variance=divisors, eps=0)

    assert_close(call(), x / np.sqrt(wide(divisors))[:, None])
    assert len(planned(call, isa)) == 2
    assert_equal(call()[:3], dj.rms_norm(x[:3], variance=divisors[:3], eps=0))


@pytest.mark.parametrize("columns", [5001, 5008])
def test_packed_words_are_streamed_only_to_rows_that_are_all_aligned(isa, columns):
    """With 16 lanes, each byte of a word goes to its row as a whole vector."""
    target = replace(isa, vector_bytes=64, model=isa.model.with_cache_sizes(l3=16 << 10))
    plain = View.dense([4, columns], S8)
    words = in_vnni_groups(plain, 0, S8)
    schedule = Schedule(target, 1, PLANNERS, None)
    schedule.add(Nest.copy(View.dense(words.shape, words.dtype.compact), words))
    assert [launch.spec.non_temporal for launch in schedule.launches] == [columns % 16 == 0]


@pytest.mark.parametrize("by", [0, 1, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
@pytest.mark.parametrize("columns", [196, 2051, 2080])
def test_rows_that_start_and_end_anywhere(small, columns, dtype, by):
    x, bias = normal(150, columns), normal(150, 1)
    out = shifted(x.shape, by, dtype)
    assert_equal(dj.binary(x, bias, "add", out=out), dj.reorder(x + bias, out_dtype=dtype))


@pytest.mark.parametrize("shape", [(30_003,), (20, 2051), (150, 196)], ids=str)
def test_a_streamed_map_in_place_takes_each_element_once(small, shape):
    x, bias = normal(*shape), normal(*shape[:-1], 1)
    want = x + bias
    add = dj.compile(lambda a, b: dj.binary(a, bias, "add", out=b))  # two names, so that it may stream
    assert_equal(add(x, x[...]), want)


def test_a_call_in_place_stays_in_the_caches(small):
    """It has just read each line that it writes."""
    x = normal(30_000)
    with mock.patch.object(kernels, "kernel_for", wraps=kernels.kernel_for) as finder:
        for out in (np.empty_like(x), x):
            dj.eltwise(x, "relu", out=out)
    assert [call.args[0].non_temporal for call in finder.call_args_list] == [True, False]


@pytest.mark.parametrize(("columns", "is_streamed"), [(196, True), (197, False)])
def test_no_line_gets_stores_of_both_kinds(small, columns, is_streamed):
    x = normal(150, columns)
    for call in (lambda: dj.softmax(x), lambda: dj.binary(x, x[:, :1], "add")):
        (spec,) = planned(call, small)
        assert spec.non_temporal == is_streamed
    powers = np.exp(wide(x))
    assert_close(dj.softmax(x), powers / powers.sum(1, keepdims=True))


@pytest.mark.parametrize("by", [0, 5])
def test_ragged_rows_of_bytes_in_16_bit_lanes(small, by):
    x = guarded(np.random.default_rng(0).integers(0, 256, (40, 2051), np.uint8))
    got = dj.binary(x, x[:, :1], "add", out=shifted(x.shape, by, np.uint8))
    assert_equal(got, np.minimum(wide(x) + x[:, :1], 255))
