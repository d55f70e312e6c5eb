"""The harness passes right answers, catches wrong ones, and skips only what is invalid."""

from dataclasses import replace

import numpy as np
import pytest

import dnnjit
from dnnjit.bench import selection, trial
from dnnjit.bench.call import CaseArray
from dnnjit.bench.drivers import build
from dnnjit.bench.oracles import dropout, expect, pointwise
from dnnjit.bench.oracles.bounds import Bounds, compare
from dnnjit.bench.outcome import Status
from dnnjit.bench.peers import implementation
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case


def swapped_operands(call):
    return replace(call, operands=call.operands[::-1])


def last_nonzero_dropped(call):
    def thinner(operand):
        values = operand.values.copy()
        values.flat[np.flatnonzero(values)[-1]] = 0
        return replace(operand, values=values)

    return replace(call, operands=[thinner(x) if x and x.encoding else x for x in call.operands])


# For each driver: a case, and a slightly different one that a faulty library might compute in its place.
EXAMPLES = {
    "matmul": ("--bia-dt=f32 --attr-post-ops=relu:0.5 5x33:33x17", {"post_ops": [("relu", 0.25)]}),
    "matmul --grouped=0:3:2+0+3": (
        "--bia-dt=f32 --attr-post-ops=mul:f32:0 5x33:3x33x17",
        {"options": {"offsets": np.int32([2, 3, 5])}},
    ),
    "matmul --encoding=csr+0.8::": ("--bia-dt=f32 5x33:33x17", last_nonzero_dropped),
    "matmul --encoding=:coo+0.8:": ("5x33:33x17", last_nonzero_dropped),
    "matmul --encoding=:packed+0.8:": ("5x33:33x17", last_nonzero_dropped),
    "ip": ("--attr-post-ops=relu mb3ic5ih2oc7", {"post_ops": []}),
    "conv": ("g2ic4oc6ih7kh3ph1", {"post_ops": [("linear", 1.0, 2.0**-10)]}),
    "deconv": ("g2ic4oc6ih4kh4sh2ph1", {"post_ops": [("linear", 1.0, 2.0**-10)]}),
    "eltwise": ("--alg=elu --alpha=1 67x3", {"options": {"alpha": 1.00002}}),
    "binary": ("--alg=GE 9x67:1x67", {"options": {"algorithm": "gt"}}),
    "softmax": ("--axis=1 9x9", {"options": {"axis": 0}}),
    "lnorm": ("--dir=FWD_I --flags=CH 5x67", {"options": {"eps": 0.06}}),
    "pool": ("--alg=avg_np ic3ih6kh3ph1", {"options": {"algorithm": "avg_include_padding"}}),
    "resampling": ("--alg=linear ic3ih5oh8", {"options": {"algorithm": "nearest"}}),
    "lrn": ("ic9ih3", {"options": {"size": 3}}),
    "bnorm": ("--flags=CHR ic5ih3", {"options": {"eps": 0.06}}),
    "gnorm": ("--dir=FWD_I --flags=CH g2ic8ih3", {"options": {"groups": 4}}),
    "prelu": (
        "2x5x7:1x5x1",
        lambda call: replace(call, operands=[call.operands[0], CaseArray(-call.operands[1].values)]),
    ),
    "reduction": ("--alg=mean 5x67:5x1", {"options": {"algorithm": "sum"}}),
    "reorder": ("--dtag=axb 2x5x7", {"post_ops": [("round",)]}),
    "concat": ("--axis=1 2x5x7:2x3x7", swapped_operands),
    "sum": ("--sdt=f32:f32 --scales=1:0.25 5x67", swapped_operands),
    "shuffle": ("--group=3 2x12x5", {"options": {"groups": 3}}),
}


def one(text):
    [case] = parse(text.split())
    return case


def require_operation(driver):
    operation = build(one(f"--{driver} {EXAMPLES[driver][0]}")).op
    if not hasattr(dnnjit, operation):
        pytest.skip(f"dnnjit has no {operation}")


def wrong_parameter(prepare, changes):
    if callable(changes):
        return lambda call: prepare(changes(call))
    return lambda call: prepare(replace(call, **changes | {"options": call.options | changes.get("options", {})}))


def wrong_last_element(prepare, _):
    def faulty(call):
        [contender] = prepare(call)
        results = contender.results()
        results["dst"].flat[-1] += 1e-4 * max(abs(results["dst"]).max(), 1)
        return [replace(contender, results=lambda: results)]

    return faulty


@pytest.mark.parametrize("subject", ["dnnjit", "torch"])
@pytest.mark.parametrize("driver", EXAMPLES)
def test_planted_faults_are_caught(driver, subject, monkeypatch):
    if subject == "torch" and "--grouped" in driver:
        pytest.skip("the torch peer has no grouped product")
    pytest.importorskip("torch") if subject == "torch" else require_operation(driver)
    text, changes = EXAMPLES[driver]
    case, prepare = one(f"--{driver} {text}"), implementation(subject)
    sound = run_case(case, Trial(subject=subject))
    assert sound.status == Status.PASSED, sound.reason
    for plant in (wrong_parameter, wrong_last_element):
        monkeypatch.setattr(trial, "implementation", lambda _, plant=plant: plant(prepare, changes))
        outcome = run_case(case, Trial(subject=subject))
        assert outcome.status == Status.FAILED and outcome.reason.startswith("dst["), outcome


@pytest.mark.parametrize(("name", "largest"), [("grouped", 10**6), ("sparse", 7 * 10**6)])
def test_a_sample_of_the_grouped_and_sparse_files_passes(name, largest, inputs):
    cases = parse(["--matmul", f"--batch={inputs}/matmul/test_matmul_{name}_ci"])
    small = [case for case in cases if np.prod(case.problem.shapes[1]) <= largest]
    outcomes = [run_case(case, Trial()) for case in selection.sample(small, 6, seed=0)]
    assert [(str(o.case), o.reason) for o in outcomes if o.status != Status.PASSED] == [] and len(outcomes) == 6


@pytest.mark.parametrize("driver", [driver for driver in EXAMPLES if " " not in driver])
def test_a_sample_of_the_smoke_file_passes(driver, inputs):
    require_operation(driver)
    cases = parse([f"--{driver}", f"--batch={inputs}/{driver}/test_{driver}_smoke"])
    sample = selection.sample([case for case in cases if case.is_forward], 6, seed=0)
    outcomes = [run_case(case, Trial()) for case in sample]
    assert not [(str(o.case), o.reason) for o in outcomes if o.status not in (Status.PASSED, Status.SKIPPED)]
    assert any(outcome.status == Status.PASSED for outcome in outcomes)


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("--eltwise --alg=round --dt=bf16 8", Status.SKIPPED, "round is not defined on bf16"),
        ("--eltwise --alg=clip --alpha=1 8", Status.SKIPPED, "beta below alpha"),
        ("--softmax --inplace=true --ddt=bf16 2x8", Status.SKIPPED, "in place"),
        ("--matmul --runtime_dims_masks=1:0 2x2:2x2", Status.SKIPPED, "other than any"),
        ("--matmul --dt=s8 --attr-scales=wei:per_ocic:f32:4x1 2x6:6x2", Status.SKIPPED, "do not divide"),
        ("--pool --alg=avg_np ic1iw4kw2pw2", Status.SKIPPED, "only padding"),
        ("--eltwise --tag=aBx8b 8", Status.SKIPPED, "does not have 1 dimensions"),
        ("--concat --axis=0 2x3:2x4", Status.SKIPPED, "differ outside axis 0"),
        ("--shuffle --group=5 2x12", Status.SKIPPED, "do not divide"),
        ("--reduction 2x4:2x2", Status.SKIPPED, "reduced to 1"),
        ("--matmul --grouped=0:2:3+2 4x8:2x8x5", Status.SKIPPED, "add up to M"),
        ("--matmul --encoding=csr+1.5:: 4x8:8x5", Status.SKIPPED, "between 0 and 1"),
        ("--matmul --encoding=csr:csr: 4x8:8x5", Status.UNIMPLEMENTED, "two sparse"),
        ("--eltwise --dir=BWD_D --alg=round 8", Status.SKIPPED, "no backward"),
        ("--reorder --oflag=zp_comp:1 2x8", Status.SKIPPED, "compensation"),
        ("--eltwise --attr-scales=wei:common:2 8", Status.UNIMPLEMENTED, "--attr-scales on wei"),
        ("--rnn t2sic4dhc5", Status.SKIPPED, "sic differs from dic"),
        ("--eltwise 1000000000x1000000000", Status.FAILED, "too large"),
    ],
)
def test_cases_that_do_not_run_say_why(text, status, reason):
    outcome = run_case(one(text), Trial())
    assert outcome.status == status and reason in outcome.reason


@pytest.mark.parametrize(
    ("got", "dtype", "expected", "right"),
    [
        (1 + 2**-23, np.float32, 1.0, False),
        (np.nan, np.float32, 1.0, False),
        (1.0, np.float32, np.nan, False),
        (np.nan, np.float32, np.nan, True),
        (3e38, np.float32, np.inf, False),
        (2, np.int8, 2.5, True),
        (3, np.int8, 2.5, False),
        (127, np.int8, 300.0, True),
    ],
)
def test_an_exact_result_allows_only_its_rounding(got, dtype, expected, right):
    assert (compare("dst", np.array([got], dtype), Bounds.exact(np.array([expected]))) == "") == right


def test_statistics_with_exact_sums_allow_only_their_rounding():
    for bounds in map(expect(build(one("--lnorm 5x67"))).get, ("mean", "variance")):
        right = bounds.low.astype(np.float32)
        assert compare("it", right, bounds) == "" and compare("it", np.nextafter(right, np.inf), bounds) != ""


def test_the_depthwise_post_op_is_a_second_convolution():
    torch = pytest.importorskip("torch")
    call = build(one("--conv --attr-post-ops=relu+dw:k3s2p1+abs ic3oc4ih7kh1"))
    _, (_, weights, bias, stride, padding), _ = call.post_ops
    first = torch.conv2d(*(torch.from_numpy(operand.values) for operand in call.given)).relu()
    second = torch.conv2d(first, torch.from_numpy(weights), torch.from_numpy(bias), stride, padding, groups=4).abs()
    assert compare("dst", second.numpy(), expect(call)["dst"]) == ""
    assert compare("dst", second.numpy() + 1, expect(call)["dst"]) != ""


def test_philox_gives_the_published_answer_for_zeros():
    words = dropout.philox([np.zeros(1, np.uint64)] * 4, (0, 0))
    assert [int(word[0]) for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_dropout_keeps_what_onednn_keeps():
    assert "".join(map(str, dropout.kept((24,), 0.5, 1234, 0).astype(int))) == "000011110000000000001111"


def test_data_depends_only_on_the_case():
    first, second = (build(one("--matmul 4x9:9x5")).given[0].values for _ in range(2))
    assert first.any() and np.array_equal(first, second)


@pytest.mark.parametrize(
    ("name", "parameters"), [("gelu_erf", ()), ("gelu_tanh", ()), ("mish", ()), ("swish", (1.0,)), ("swish", (-2.0,))]
)
def test_the_bounds_of_an_activation_hold_its_turning_point(name, parameters):
    bounds = pointwise.eltwise(Bounds(np.array([-3.0]), np.array([3.0])), name, parameters, False)
    values = pointwise.CANCELLING[name](np.linspace(-3, 3, 6001), *parameters)
    np.testing.assert_allclose([*bounds.low, *bounds.high], [values.min(), values.max()], rtol=1e-5)
