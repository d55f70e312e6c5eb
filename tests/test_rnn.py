"""Recurrent networks and their gradients, against PyTorch in float64."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import guarded, is_untouched, layouts, normal, poisoned, wide
from support.checks import THREAD_COUNTS
from support.kernels import hot_loop, planned
from support.recurrent import GATES, SIDES, assert_near, check_backward, check_forward, problem, reference

import dnnjit as dj
from dnnjit.backends.cpu.recurrence.kernel import Recurrent
from dnnjit.backends.cpu.schedule import Launch
from dnnjit.ir.recurrence import gate_result
from dnnjit.machine import host
from dnnjit.machine.target import AVX2, AVX512, NEON, SSE41


@pytest.mark.parametrize("cell", GATES)
def test_each_cell_in_both_directions_through_two_layers(cell):
    check_backward(problem(cell, "concat", layers=2, hidden=8), cell=cell, direction="concat")


@pytest.mark.parametrize(("batch", "hidden"), [(1, 83), (7, 19)])
def test_tiles_and_tails(isa, batch, hidden):
    check_forward(problem("lstm", batch=batch, hidden=hidden, channels=3), cell="lstm")


@pytest.mark.parametrize(("cell", "dtype", "width"), [("lstm", np.float32, 3), ("augru", np.float16, None)])
def test_a_large_batch_multiplies_x_step_by_step(cell, dtype, width):
    operands = problem(cell, "sum", batch=25, hidden=8, layers=2, width=width, dtype=dtype)
    check_forward(operands, cell=cell, direction="sum")
    check_backward(operands, cell=cell, direction="sum", lengths=np.arange(25) % 4)


@pytest.mark.parametrize("cell", ["gru", "lbr_gru"])
def test_one_step(cell):
    operands = problem(cell, steps=1, hidden=8)
    check_backward(operands, cell=cell)
    check_backward(operands, {"w_iter": dj.pack(operands["w_iter"])}, cell=cell)


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("target", [SSE41, AVX2, AVX512, NEON], ids=lambda target: target.name)
def test_the_tiles_stay_in_registers(target, batch):
    operands = problem("lstm", batch=batch, hidden=256)
    (spec,) = [spec for spec in planned(lambda: dj.rnn(**operands, cell="lstm"), target) if isinstance(spec, Recurrent)]
    bare = [
        replace(stage, epilogue=replace(stage.epilogue, values=tuple(map(gate_result, range(2)))))
        for stage in spec.stages
    ]
    loop = hot_loop(replace(spec, stages=tuple(bare)), target)  # the cell's formula has more multiplies than a tile
    assert len(loop.multiplies) >= 24
    assert not loop.spills and not loop.calls


def test_gradients_at_each_level(isa):
    check_backward(problem("gru", batch=1, hidden=21, dtype=np.float64), cell="gru")


@pytest.mark.parametrize("direction", ["reverse", "sum"])
def test_peephole_and_projection(direction):
    operands = problem("lstm", direction, hidden=8, width=3, layers=2, peephole=True)
    check_backward(operands, cell="lstm", direction=direction)


@pytest.mark.parametrize(("activation", "alpha"), [("relu", None), ("relu", 0.25), ("logistic", None)])
def test_activations(activation, alpha):
    check_backward(problem("vanilla", hidden=8, states=False), cell="vanilla", activation=activation, alpha=alpha)


def test_one_step_may_start_from_another_width():
    check_backward(problem("lstm", "sum", steps=1, hidden=8, start=3, channels=4), cell="lstm", direction="sum")


@pytest.mark.parametrize(("cell", "width"), [("lstm", 3), ("augru", None)])
def test_what_lies_past_a_length_is_ignored(cell, width):
    operands, lengths = problem(cell, "concat", batch=3, hidden=8, layers=2, width=width), np.int32([3, 0, 2])
    past = np.arange(3)[:, None, None] >= lengths[:, None]
    dirty = {name: np.where(past, np.nan, operands[name]) for name in ("x", "attention") if name in operands}
    check_forward(operands, dirty, cell=cell, direction="concat", lengths=lengths)
    check_backward(operands, dirty, cell=cell, direction="concat", lengths=lengths)


@pytest.mark.parametrize("lengths", [[1, 4], [-1, 2], np.int64([2**32, 1])])
def test_bad_lengths_are_refused_before_anything_is_written(lengths):
    out = poisoned((3, 2, 5))
    with pytest.raises(dj.InvalidArguments, match="lengths must lie between"):
        dj.rnn(**problem("vanilla"), cell="vanilla", lengths=lengths, out=out)
    assert is_untouched(out)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16], ids=["bf16", "f16"])
def test_short_floats_round_once(dtype):
    check_backward(problem("lstm", hidden=8, dtype=dtype), cell="lstm")


@settings(max_examples=6)
@given(st.data(), st.sampled_from(list(GATES)), st.sampled_from(list(SIDES)), st.sampled_from([1, 3, 9, 17]))
def test_any_layout(data, cell, direction, hidden):
    steps, batch = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 8))
    operands = problem(cell, direction, steps, batch, hidden, 2, layout=lambda rank: data.draw(layouts(rank)))
    check_backward(operands, cell=cell, direction=direction)


@pytest.mark.parametrize(("cell", "batch", "hidden"), [("lstm", 1, 256), ("gru", 14, 72), ("lstm", 25, 320)])
def test_bits_do_not_depend_on_threads(cell, batch, hidden):
    operands, found = problem(cell, steps=5, batch=batch, hidden=hidden, channels=4), []
    for threads in THREAD_COUNTS:
        with dj.config(threads=threads):
            found.append([r.tobytes() for r in check_backward(operands, cell=cell) if r is not None])
    assert all(results == found[0] for results in found)


def test_a_team_finishes_where_its_tasks_run_one_after_another(monkeypatch):
    launches = []

    def on_one_thread(spec, tasks, threads, *rest):
        launches.append(Launch(spec, tasks, 1, *rest))
        return launches[-1]

    monkeypatch.setattr("dnnjit.backends.cpu.schedule.Launch", on_one_thread)
    with dj.config(threads=4):
        check_forward(problem("lstm", steps=7, batch=1, hidden=256, channels=4), cell="lstm")
    assert [launch.tasks for launch in launches if launch.name == "recurrent"] == [4]


@pytest.mark.parametrize(("cell", "dtype", "hidden"), [("gru", np.float32, 64), ("lstm", ml_dtypes.bfloat16, 200)])
def test_packed_weights(cell, dtype, hidden):
    operands = problem(cell, "sum", batch=1, hidden=hidden, channels=8, dtype=dtype)
    packed = {name: dj.pack(operands[name]) for name in ("w_layer", "w_iter")}
    check_forward(operands, packed, cell=cell, direction="sum")
    panel = host.levels()[-1].tile[1] * host.levels()[-1].vector_bytes // 4
    assert packed["w_iter"].nbytes <= operands["w_iter"].nbytes // hidden * (hidden + -hidden % panel)
    assert np.array_equal(np.asarray(packed["w_iter"]), operands["w_iter"])
    check_backward(operands, packed, cell=cell, direction="sum")


@pytest.mark.parametrize("scales", [(), (1, 1, 1, 3, 8), (2, 1, 1, 1, 8), (1, 1, 2, 3, 1)], ids=str)
@pytest.mark.parametrize("prepare", [dj.pack, lambda w: w], ids=["packed", "plain"])
def test_int8(scales, prepare):
    operands, random = problem("gru", hidden=8, layers=2), np.random.default_rng(0)
    codes = random.integers(0, 256, operands["x"].shape, np.uint8)
    quantized, operands["x"] = {"x": dj.Quantized(codes, 2.0**-6, 128)}, (wide(codes) - 128) / 64
    for name in ("w_layer", "w_iter"):
        codes, scale = random.integers(-128, 128, (2, 1, 8, 3, 8), np.int8), random.uniform(2e-3, 4e-3, scales)
        scale = np.asarray(scale, np.float32)
        quantized[name] = prepare(dj.Quantized(codes, scale))
        operands[name] = codes * wide(np.repeat(scale, 8 // scales[2], 2) if scales else scale)
    y = check_forward(operands, quantized, cell="gru")[0]
    out = dj.Quantized(np.empty(y.shape, np.uint8), 2.0**-6, 128)
    assert dj.rnn(**{**operands, **quantized}, cell="gru", out=out)[0] is out
    assert np.array_equal(out.values, np.clip(np.rint(y * 64 + 128), 0, 255))


@pytest.mark.parametrize(("count", "group"), [(2, None), (3, (1, 1, 1, 1, 3))])
def test_scales_for_groups_of_columns(count, group):
    operands, random, quantized = problem("lstm", hidden=8), np.random.default_rng(0), {}
    for name in ("w_layer", "w_iter"):
        codes = random.integers(-128, 128, (1, 1, 8, 4, 8), np.int8)
        scale = random.uniform(2e-3, 4e-3, (1, 1, 1, 4, count)).astype(np.float32)
        quantized[name] = dj.pack(dj.Quantized(codes, scale, group=group))
        operands[name] = codes * wide(np.repeat(scale, -(-8 // count), 4)[..., :8])
    check_forward(operands, quantized, cell="lstm")


def test_matches_pytorchs_lstm():
    operands, module = problem("lstm", hidden=8), torch.nn.LSTM(8, 8, bias=False).double()
    w_layer, w_iter = (w.detach().T.reshape(1, 1, 8, 4, 8).float() for w in module.parameters())
    y, _, c = dj.rnn(x := torch.tensor(operands["x"]), w_layer, w_iter, cell="lstm")
    want, (_, memory) = module(x.double())
    assert_near(y.numpy(), want, "y")
    assert_near(c.numpy()[0], memory, "c")


def test_the_length_is_not_compiled_in():
    operands = problem("lstm", steps=300, hidden=8)
    layer = dj.plan(dj.rnn, dj.Desc((None, 2, 8), "f32"), *list(operands.values())[1:], cell="lstm")
    compiles = dj.cache_info().compiles
    for steps in (1, 2, 31, 300):
        part = {**operands, "x": operands["x"][:steps]}
        assert_near(layer(part["x"])[0], reference(part, "lstm")[1][0], "y")
    assert dj.cache_info().compiles == compiles


def test_a_backward_plan_leaves_the_length_open():
    x, *weights = (operands := problem("vanilla", steps=9, hidden=8, states=False)).values()
    plan = dj.plan(dj.rnn, dj.Desc((None, 2, 8), "f32"), *weights, cell="vanilla", return_workspace=True)
    y, h, c, workspace = plan(x)
    assert c is None
    want = dj.backward.rnn(y, h, None, workspace, **operands, cell="vanilla")
    for got, expected in zip(plan.backward()(y, h, c, workspace, x, *weights), want, strict=True):
        assert_near(got, torch.tensor(wide(expected)), "a gradient")


def test_vjp():
    operands = problem("gru", hidden=8)
    (y, h, c), back = dj.vjp(dj.rnn, *operands.values(), cell="gru")
    leaves, wanted = reference(operands, "gru")
    (wanted[0] * torch.tensor(wide(dy := normal(*y.shape)))).sum().backward()
    assert c is None
    assert_near(h, wanted[1], "h")
    for got, (name, leaf) in zip(back((dy, None, None)), leaves.items(), strict=True):
        assert_near(got, leaf.grad, name)


def test_compiled_with_its_gradients():
    def step(*operands):
        results, back = dj.vjp(dj.rnn, operands[0] * 2, *operands[1:], cell="gru", direction="sum")
        return results[0] + 1, *back(results)

    operands = problem("gru", "sum", hidden=8, layers=2).values()
    for got, want in zip(dj.compile(step)(*operands), step(*operands), strict=True):
        assert_near(got, torch.tensor(wide(want)), "a result")


def test_a_gradient_adds_to_out():
    operands = problem("lstm", hidden=8)
    y, _, _, workspace = dj.rnn(**operands, cell="lstm", return_workspace=True)
    arguments = {**operands, "cell": "lstm", "wrt": ("w_iter",)}
    (once,) = dj.backward.rnn(y, None, None, workspace, **arguments)
    (twice,) = dj.backward.rnn(y, None, None, workspace, **arguments, out=guarded(once), post_ops=["sum"])
    assert np.array_equal(twice, 2 * once)


def test_out_may_be_x():
    operands = problem("lstm", "sum", hidden=8)
    want = dj.rnn(**operands, cell="lstm", direction="sum")[0]
    assert np.array_equal(dj.rnn(**operands, cell="lstm", direction="sum", out=operands["x"])[0], want)


def test_nan_stays_in_its_row_and_infinity_saturates():
    operands = problem("lstm", hidden=8)
    operands["x"][1, 0, 3], operands["x"][0, 1, 2] = np.nan, np.inf
    y, want = dj.rnn(**operands, cell="lstm")[0], reference(operands, "lstm")[1][0]
    assert np.isnan(y[1:, 0]).all()
    assert_near(y[:, 1], want[:, 1], "y")


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty(steps, batch):
    operands = problem("lstm", steps=steps, batch=batch)
    y, h, c, workspace = dj.rnn(**operands, cell="lstm", return_workspace=True)
    assert y.shape == (steps, batch, 5)
    assert np.array_equal(h, operands["h0"]) and np.array_equal(c, operands["c0"])
    dw, dh0 = dj.backward.rnn(y, h, c, workspace, **operands, cell="lstm", wrt=("w_iter", "h0"))
    assert not dw.any() and np.array_equal(dh0, h)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cell": "elman"}, "cell is 'elman'; use one of vanilla"),
        ({"direction": "both"}, "direction is 'both'"),
        ({"direction": "sum"}, r"w_layer has shape \(1, 1, 5, 4, 5\), but .* need \(1, 2, 5, 4, 5\)"),
        ({"cell": "gru"}, "c0 is given, but cell is 'gru'"),
        ({"cell": "augru", "c0": None}, "needs attention"),
        ({"activation": "relu"}, "only 'vanilla' takes it"),
        ({"alpha": 0.1}, "alpha is relu's slope"),
        ({"x": normal(3, 5)}, r"use \(steps, batch, channels\)"),
        ({"w_iter": normal(5, 20)}, "w_iter has shape"),
        ({"w_iter": None}, "w_iter is None; use an array"),
        ({"w_projection": normal(5)}, "has shape"),
        ({"h0": normal(2, 5)}, r"h0 has shape \(2, 5\)"),
        ({"lengths": normal(2)}, "use an s32 or s64 array"),
        (problem("lstm", layers=2, channels=3), "with 2 layers they must be equal"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(dj.InvalidArguments, match=message):
        dj.rnn(**{**problem("lstm"), "cell": "lstm", **changes})


def test_a_wrong_workspace_is_refused():
    with pytest.raises(dj.InvalidArguments, match="use what return_workspace=True gave"):
        dj.backward.rnn(None, None, None, normal(7), **problem("lstm"), cell="lstm")
