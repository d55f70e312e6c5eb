"""Attention against float64. One query takes the decoding kernel, three its wider tile, and more the strips."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import guarded, is_untouched, layouts, normal, operands, poisoned, wide, written
from support.attention import attend, expected, tensor
from support.checks import assert_close, assert_equal, same_on_any_threads
from support.kernels import hot_loop, planned

import dnnjit as dj
from dnnjit.expr.primitives import select
from dnnjit.formulas import X
from dnnjit.ir.epilogue import load_integer
from dnnjit.machine import host
from dnnjit.machine.target import AVX2, AVX512, NEON
from dnnjit.ops import scores
from dnnjit.ops.base import Op

each_kernel = pytest.mark.parametrize("queries", [1, 3, 37])


def heads(queries, keys, width=16, value_width=None, dtype=np.float32, group=2, batch=2):
    shapes = (2 * group, queries, width), (2, keys, width), (2, keys, value_width or width)
    return [normal(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def check(q, k, v, mask=None, **options):
    want, terms = expected(q, k, v, mask, **options)
    assert_close(written(lambda out: dj.attention(q, k, v, mask, **options, out=out), want.shape, q.dtype), want, terms)


@each_kernel
def test_odd_widths_and_every_key_count(isa, real, queries):
    for keys in (2, 7, 32, 33, 144, 145, 700):
        q, k, v = heads(queries, keys, 13, 21, real)
        check(q, k, v, normal(queries, keys, dtype=real), causal="bottom_right")


@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
def test_causal_alignments(causal):
    for queries, keys in [(1, 1), (1, 600), (4, 2), (3, 65), (5, 5), (16, 16), (17, 300), (300, 17), (330, 330)]:
        check(*heads(queries, keys), causal=causal)


@pytest.mark.parametrize(("group", "width"), [(1, 128), (3, 64), (5, 8), (8, 200)])
def test_groups(group, width):
    for queries in (1, 2, 50):
        check(*heads(queries, 70, width, group=group))


@each_kernel
@pytest.mark.parametrize("shape", [(2, 4, 0, 0), (2, 1, 1, 0), (0, 1), (0, 0)], ids=["all", "keys", "queries", "2d"])
def test_masks_broadcast(queries, shape):
    shape = (*shape[:-2], shape[-2] or queries, shape[-1] or 43)
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    check(*heads(queries, 43), guarded(values > -0.5))
    check(*heads(queries, 43), guarded(np.where(values > -0.5, values, -np.inf).astype(np.float16)))


@pytest.mark.parametrize("queries", [2, 20])
def test_a_fully_masked_row_gives_zeros(isa, queries):
    q, k, v, mask = normal(1, 1, queries, 8), normal(1, 1, 3, 8), normal(1, 1, 3, 8), np.zeros((queries, 3), bool)
    mask[1:, 0] = True
    for given_mask in (mask, np.where(mask, 0, -np.inf).astype(np.float32)):
        y, log_sum = dj.attention(q, k, v, given_mask, return_stats=True)
        assert_equal(y[0, 0], np.where(mask[:, :1], v[0, 0, 0], 0))
        assert log_sum[0, 0, 0] == -np.inf


@each_kernel
def test_the_lowest_float_is_not_a_hidden_key(queries):
    q, k, v = heads(queries, 300)
    mask = np.full((queries, 300), np.finfo(np.float32).min, np.float32)
    assert_close(dj.attention(q, k, v, mask), *expected(0 * q, k, v))


@each_kernel
def test_scores_far_beyond_the_range_of_exp(queries):
    q, k, v = heads(queries, 600)
    for mask in (np.linspace(-1e4, 1e4, 600), np.linspace(1e4, -1e4, 600)):
        assert_close(dj.attention(0 * q, k, v, np.float32(mask)), *expected(0 * q, k, v, np.float32(mask)))


@each_kernel
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_reach_only_what_depends_on_them(queries, special):
    for which, place in [(0, (0, 1, -1, 3)), (1, (1, 0, 200, 5)), (2, (0, 1, 150, 15))]:
        arrays = heads(queries, 300)
        arrays[which][place] = special
        assert_close(dj.attention(*arrays), *expected(*arrays))


@pytest.mark.parametrize("queries", [3, 37])
@pytest.mark.parametrize("which", [1, 2], ids=["k", "v"])
def test_a_later_token_never_reaches_a_causal_query(queries, which):
    arrays = heads(queries, queries)
    want, terms = expected(*arrays, causal=True)
    arrays[which][..., -1, :] = np.nan
    spoiled = dj.attention(*arrays, causal=True)
    assert_close(spoiled[..., :-1, :], want[..., :-1, :], terms[..., :-1, :])
    assert np.isnan(spoiled[..., -1, :]).all()


@each_kernel
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_short_floats_round_once(queries, dtype):
    check(*heads(queries, 160, 24, dtype=dtype))


@each_kernel
@pytest.mark.parametrize(
    ("dtype", "groups"),
    [(np.int8, 1), (ml_dtypes.uint4, 5), (np.uint8, 20), (ml_dtypes.float8_e4m3fn, 0)],
    ids=["s8", "u4", "u8", "f8"],
)
def test_quantized_keys_and_values(queries, dtype, groups):
    q, *plain = heads(queries, 50, 160)
    quantized, reals = [], []
    for array in plain:
        values = guarded(np.clip(np.round(3 * array + 7), 0, 15).astype(dtype))
        scale = guarded(0.1 + abs(normal(2, 2, 50, groups)) / 16) if groups else np.array(0.25, np.float32)
        quantized.append(dj.Quantized(values, scale, 7))
        reals.append((wide(values) - 7) * (np.repeat(scale, 160 // groups, -1) if groups else scale))
    assert_close(dj.attention(q, *quantized), *expected(q, *reals))


@each_kernel
def test_scale_cap_formula_and_log_sum(queries):
    (q, k, v), scale = heads(queries, 150), np.array(0.5, np.float32)
    y, log_sum = dj.attention(q, k, v, scale=scale, softcap=3, score=abs(X) - 1, return_stats=True)
    want, want_log, terms = attend(*map(tensor, (q, k, v)), scale=scale, softcap=3, score=lambda s: abs(s) - 1)
    assert_close(y, want.detach(), terms)
    assert_close(log_sum, want_log.detach())


@each_kernel
def test_a_modification_may_read_integers(queries):
    """As one that a graph finds does."""

    class Hiding(Op):
        name = "attention"
        operands: list

        def lower(self, t, output):
            *given, segments = self.operands
            return scores.attend(t, output, scores.AttentionProblem.of(t, *given), None, partial(hide, segments))

    def hide(segments, score):
        return select(load_integer(segments) > 2**40, score, -np.inf)

    arrays, segments = heads(queries, 43), guarded(np.random.default_rng(0).integers(0, 3, (queries, 43)) + 2**40)
    got = Hiding([*arrays, segments])()
    assert_close(got, *expected(*arrays, segments > 2**40))


@each_kernel
@pytest.mark.parametrize("offset", [None, 5])
def test_dropout_follows_the_stream(queries, offset):
    mask = poisoned((2, 4, queries, 43), np.uint8)
    check(*heads(queries, 43), dropout=dj.Dropout(0.25, 7, offset, mask))
    assert 0.6 < mask.mean() < 0.9


@each_kernel
@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_keys_past_the_length_are_not_read(queries, causal):
    q, k, v = heads(queries, 600)
    for lengths in ([0, 1], [33, 600], [599, 144]):
        spoiled = [np.where(np.arange(600)[:, None] < np.reshape(lengths, (2, 1, 1, 1)), x, np.nan) for x in (k, v)]
        got = dj.attention(q, *spoiled, causal=causal, key_length=np.int32(lengths))
        assert_close(got, *expected(q, k, v, causal=causal, key_length=lengths))
    # Here the keys past the length lie in the guard page.
    q, k, v = normal(queries, 16), normal(9, 16), normal(9, 16, seed=1)
    longer = [np.lib.stride_tricks.as_strided(x, (64, 16)) for x in (k, v)]
    assert_close(dj.attention(q, *longer, key_length=np.array(9)), *expected(q, k, v))


def test_a_quantized_cache_is_read_in_place():
    cache = dj.Quantized(dj.Desc((1, 8, 32768, 128), "s8"), dj.Desc((1, 8, 32768, 4), "f16"))
    assert dj.plan(dj.attention, dj.Desc((1, 32, 1, 128), "f32"), cache, cache).scratchpad_size < 1 << 20


def test_a_cache_serves_every_step_with_one_program():
    q, k, v = heads(40, 40, batch=1)
    caches, (want, terms) = [np.full((1, 2, 64, 16), np.nan, np.float32) for _ in "kv"], expected(q, k, v, causal=True)
    for step in range(40):
        here = np.s_[:, :, step : step + 1]
        for cache, new in zip(caches, (k, v)):
            dj.scatter(new[here], np.int64([step]), 2, out=cache)
        assert_close(dj.attention(q[here], *caches, key_length=np.array(step + 1)), want[here], terms[here])


def test_heads_split_out_of_one_projection_come_back_merged():
    rows = normal(2, 30, 3 * 4 * 16)
    q, k, v = rows.reshape(2, 30, 3, 4, 16).transpose(2, 0, 3, 1, 4)
    y = dj.attention(q, k, v, post_ops=[("mul", 1.0)])
    assert_close(y, *expected(q, k, v))
    assert y.transpose(0, 2, 1, 3).flags.c_contiguous


@each_kernel
def test_post_ops_and_out_over_an_operand(queries):
    q, k, v = heads(queries, 20)
    want, terms = expected(q, k, v)
    assert_close(dj.attention(q, k, v, post_ops=["relu", ("add", q)]), np.maximum(want, 0) + q, terms + abs(q))
    assert_close(dj.attention(q, k, v, out=q), want, terms)


@settings(max_examples=12)
@given(st.data())
def test_any_layout(data):
    queries, keys = data.draw(st.sampled_from([1, 2, 19, 40])), data.draw(st.sampled_from([1, 9, 41]))
    shapes = (2, 2, queries, 9), (1, 1, keys, 9), (1, 1, keys, 11), (2, queries, keys)
    arrays = [data.draw(operands(shape)) for shape in shapes]
    layout = data.draw(layouts(4, output=True))
    got = written(lambda out: dj.attention(*arrays, out=out), (2, 2, queries, 11), layout=layout)
    assert_close(got, *expected(*arrays))


@each_kernel
def test_transposed_keys_and_values(queries):
    q, k, v = normal(2, queries, 20), normal(2, 20, 171, seed=1), normal(2, 20, 171, seed=2)
    check(q, k.swapaxes(1, 2), v.swapaxes(1, 2))


@pytest.mark.parametrize("shapes", [((0, 8), (5, 8), (5, 3)), ((9, 8), (0, 8), (0, 3)), ((1, 8), (0, 8), (0, 3))])
def test_empty_dimensions(shapes):
    assert_equal(dj.attention(*(normal(1, 2, *shape) for shape in shapes)), np.zeros((1, 2, shapes[0][0], 3)))


@each_kernel
def test_no_width_weighs_all_keys_alike(queries):
    check(normal(2, queries, 0), normal(2, 5, 0), normal(2, 5, 3))


@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (3, 1000), (500, 500)])
def test_the_same_bits_on_any_threads(queries, keys):
    q, k, v = heads(queries, keys, batch=1)
    got = same_on_any_threads(lambda: dj.attention(q, k, v, causal="bottom_right"))
    assert_close(got, *expected(q, k, v, causal="bottom_right"))


def test_tensors_agree_with_pytorch():
    q, k, v = (torch.tensor(x) for x in heads(20, 30))
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(dj.attention(q, k, v, causal=True), want)


def test_token_counts_compile_a_few_kernels():
    before = dj.cache_info().compiles
    for tokens in range(2, 102):
        q, k, v = heads(tokens, tokens, 40, batch=1 + tokens % 3)
        dj.attention(q, k, v, np.ones((tokens, tokens), bool))
        dj.attention(q[:, :, :1], k, v)
    assert dj.cache_info().compiles - before <= 4


@pytest.mark.parametrize("queries", [1, 32768])
def test_memory_is_linear(queries):
    q, k = (dj.Desc((1, 8, tokens, 128), "f32") for tokens in (queries, 32768))
    each = host.levels()[-1].model.l2.size + (512 << 10)
    with dj.config(threads=16):
        assert dj.plan(dj.attention, q, k, k, causal=True).scratchpad_size < 16 * each


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.name)
@pytest.mark.parametrize("queries", [1, 64])
def test_the_hot_loop_stays_in_registers(target, queries):
    loop = hot_loop(planned(lambda: dj.attention(*heads(queries, 200, 64, group=4)), target)[0], target)
    assert len(loop.multiplies) >= 8
    assert not loop.calls and not loop.spills


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": normal(2, 2, 9, 8)}, "q and k must have one width"),
        ({"v": normal(2, 2, 8, 16)}, "one number of tokens"),
        ({"q": normal(2, 3, 5, 16)}, "q has 3 heads"),
        ({"q": normal(3, 4, 5, 16)}, "do not broadcast"),
        ({"q": normal(16)}, r"q is \(16,\)"),
        ({"k": np.ones((2, 2, 9, 16), np.int8)}, "use floats or a Quantized"),
        ({"mask": normal(4, 9)}, "mask has shape"),
        ({"mask": np.ones((5, 9), np.int32)}, "mask has type s32"),
        ({"causal": "yes"}, "causal is"),
        ({"scale": normal(2)}, "scale is"),
        ({"softcap": 0}, "softcap is"),
        ({"score": "tanh"}, "score is"),
        ({"key_length": np.int32([1, 2, 3])}, "key_length has shape"),
        ({"key_length": np.float32([1])}, "use s32 or s64"),
        ({"key_length": np.int64([3, 10])}, "use 0 to 9"),
        ({"key_length": -1}, "use 0 to 9"),
    ],
)
def test_bad_input_writes_nothing(changes, message):
    out = poisoned((2, 4, 5, 16))
    with pytest.raises(dj.InvalidArguments, match=message):
        dj.attention(**dict(zip("qkv", heads(5, 9))) | changes, out=out)
    assert is_untouched(out)
