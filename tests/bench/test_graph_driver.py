"""The graph driver's flags, and a few of benchdnn's own graphs."""

import numpy as np
import pytest

import dnnjit as dj
from dnnjit.bench.drivers import build
from dnnjit.bench.graphs.driver import prepare
from dnnjit.bench.syntax.cases import parse


@pytest.fixture
def case(tmp_path):
    x, w, y, z = (dj.LogicalTensor(i, "f32", s) for i, s in enumerate([(2, 5, 8), (8, 8), (2, 5, 8), (2, 5, 8)]))
    dj.Graph([dj.Op("MatMul", [x, w], y), dj.Op("Tanh", y, z)]).to_json(path := tmp_path / "layer.json")
    return f"--case={path}"


def test_flags_rewrite_the_graph(case):
    flags = "--mb=3 --dt=bf16 --in-shapes=1:6x8*ba --op-attrs=0:transpose_b:1+1:alpha:0.5 --op-kind=1:Elu"
    call = build(*parse(["--graph", *flags.split(), "--tensor-property=1:constant", "--attr-fpmath=f16:true", case]))
    (partition,) = call.partitions
    assert partition.inputs[1] == dj.LogicalTensor(1, "bf16", (6, 8), (1, 6), "constant")
    assert [dict(op.attributes) for op in partition.ops] == [{"transpose_b": True}, {"alpha": 0.5}]
    assert (call.outputs[3].shape, call.graph["fpmath_mode"], call.flops) == ((3, 5, 6), "f16", 2 * 3 * 5 * 6 * 8)
    assert "wrong" in call.problem()  # nothing has run


def test_alternatives_cross(bench, case):
    status, text = bench("--graph", "--dt=,0:f16+1:f16", "--op-kind=1:undef,1:GELU", case)
    assert (status, text.split()[:2]) == (0, ["tests:4", "passed:4"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--expected-n-partitions=2", "there are 1 partitions, expected 2"),
        ("--in-shapes=2:4x4", "no input or output 2"),
        ("--in-shapes=0:4x4", "MatMul 0: matmul"),
        ("--in-shapes=0:*ab", "does not suit"),
        ("--op-attrs=0:transpose_a:maybe", "its type is bool"),
        ("--op-kind=1:Tan", "not a kind"),
        ("--dt=0:f32+0:f16", "an id of its own"),
        ("--case=absent.json", "no graph file"),
    ],
)
def test_a_bad_flag_is_explained(bench, case, flag, message):
    status, text = bench("--graph", flag, case)
    assert status
    assert message in text


def test_some_of_benchdnns_cases(bench, inputs):
    names = ("sdpa-compressed-kv-int4", "MHA-GPT", "dynamicdq_u4", "deconv_bwd_w", "f8_matmul")
    cases = parse(["--graph", f"--batch={inputs}/graph/test_graph_ci"])
    chosen = [each for each in cases if each.problem.name.startswith(names)]
    status, text = bench("--jobs=1", *(word for each in chosen for word in each.words()))
    assert (len(cases), status, text.split()[:2]) == (215, 0, ["tests:7", "passed:7"])


def test_a_small_wrong_factor_shows_among_quantized_bf16_values(inputs):
    cases = parse(["--graph", f"--batch={inputs}/graph/test_graph_ci"])
    call = build(next(each for each in cases if each.problem.name.startswith("MHA-GPT-inf-int8")))
    prepare(call)[0].run()
    assert not call.problem()
    (got,) = call.outputs.values()
    middle, limits = got.mean(), np.iinfo(got.dtype)
    dither = np.random.default_rng(0).random(got.shape)
    got[...] = np.clip(np.floor(middle + (got - middle) * 1.05 + dither), limits.min, limits.max)
    assert "wrong" in call.problem()


@pytest.mark.parametrize("name", ["sdpa-plain-training-forward", "gqa-plain-training-forward"])
def test_a_training_forward_pass_is_fused_attention(inputs, name):
    cases = parse(["--graph", f"--batch={inputs}/graph/test_graph_ci"])
    call = build(next(each for each in cases if each.problem.name.startswith(name)))
    prepare(call)[0].run()
    assert not call.problem()
    compiled = call.partitions[0].compile()
    assert compiled._live.steps(*compiled._examples())[0].kernel.startswith("attention")
