"""Verbose lines, and their way back into cases of the bench."""

import io
import re

import numpy as np
import pytest
from support.processes import run_python

import dnnjit as dj
from dnnjit import cli
from dnnjit.bench import replay
from dnnjit.frontends.eager.verbose import log as verbose


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def logged(capsys, attempt, setting="1"):
    """The lines that are not part of the header."""
    with dj.config(verbose=setting):
        attempt()
    return [line for line in capsys.readouterr().out.splitlines() if ",info," not in line]


def stages(lines):
    return [line.split(",")[3] for line in lines]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("none", ""),
        ("0", ""),
        ("1", "exec error"),
        ("2", "create exec error"),
        ("all", "create exec dispatch error"),
        ("all,none,check", "error"),
        ("profile", "create exec"),
        ("profile_create,dispatch,filter=conv|mat,debuginfo=2", "create dispatch"),
    ],
)
def test_settings_are_onednns(setting, expected):
    assert verbose.events(setting) == set(expected.split())


@pytest.mark.parametrize("setting", ["loud", "3", "all,filter=(", "debuginfo=x"])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(dj.InvalidArguments, match="verbose"):
        dj.config(verbose=setting)


def test_a_line_has_onednns_fields(capsys):
    a, b = ones(4, 8), ones(8, 16)
    post_ops = [("sum", 2), "relu", ("add", ones(16)), ("clip", 0, 6), ("mul", ones(4, 16))]
    (line,) = logged(capsys, lambda: dj.matmul(a, dj.pack(b), ones(16), post_ops=post_ops, out=a @ b))
    *start, impl, propagation, descriptors, attributes, auxiliary, problem, time = line.split(",")
    assert start == ["onednn_verbose", "v1", "primitive", "exec", "cpu", "matmul"]
    assert (propagation, auxiliary, problem) == ("undef", "", "4x8:8x16") and impl and float(time) > 0
    assert descriptors == (
        "src:f32::blocked:ab::f0 wei:f32:a:blocked:ab::f0 bia:f32::blocked:ab::f0_mask2 dst:f32::blocked:ab::f0"
    )
    assert attributes == "attr-post-ops:sum:2+eltwise_relu+binary_add:f32:2+eltwise_clip:0:6+binary_mul:f32:3:ab"


def test_a_shorter_last_group_does_not_change_the_length(capsys):
    weights = dj.Quantized(ones(40, 8, dtype=np.int8), ones(2, 8), group=(32, 1))
    (line,) = logged(capsys, lambda: dj.matmul(ones(1, 40), weights))
    assert "attr-scales:wei:3:f32:32x1" in line


def test_a_call_is_created_once_and_executed_each_time(capsys):
    lines = logged(capsys, lambda: [dj.eltwise(ones(3, 41), "elu", 0.375) for _ in range(2)], "profile")
    assert [stage.partition(":")[0] for stage in stages(lines)] == ["create", "exec", "exec"]
    assert logged(capsys, lambda: dj.eltwise(ones(3, 41), "elu", 0.375), "none") == []


def test_dispatch_says_why_an_implementation_was_refused(capsys):
    lines = logged(capsys, lambda: dj.conv(ones(1, 19, 9, 9), ones(17, 19, 3, 3), stride=2), "dispatch")
    assert set(stages(lines)) == {"create:dispatch"}
    assert any(re.search(r",winograd[^,]+,.*,mb1_ic19oc17\w+,.", line) for line in lines)


def test_the_filter_chooses_primitives(capsys):
    lines = logged(capsys, lambda: (dj.softmax(ones(3)), dj.eltwise(ones(3), "relu")), "1,filter=soft|conv")
    assert [line.split(",")[5] for line in lines] == ["softmax"]


def test_an_error_is_one_line_and_is_still_raised(capsys):
    def attempt():
        with pytest.raises(dj.InvalidArguments):
            dj.matmul(ones(2, 3), ones(4, 5))

    (line,) = logged(capsys, attempt, "error")
    assert line.startswith("onednn_verbose,v1,primitive,error,matmul,") and "3 columns" in line


def test_the_variables_give_a_header_and_timestamps():
    log = run_python("dj.softmax([1., 2.])", DNNJIT_VERBOSE=None, ONEDNN_VERBOSE=1, ONEDNN_VERBOSE_TIMESTAMP=1)
    assert log.startswith(f"onednn_verbose,v1,info,dnnjit v{dj.__version__}\n") and "template:timestamp," in log
    assert re.fullmatch(r"onednn_verbose,v1,[0-9]+\.[0-9]+,primitive,exec,cpu,softmax,.*", log.splitlines()[-1])


X, ROWS, INT8 = ones(2, 6, 5, 4).transpose(0, 3, 1, 2), ones(3, 8), ones(8, 4, dtype=np.int8)
BRGEMM = dj.ukernel.Brgemm(3, 4, 6, 2, lda=8, add_c=True, post_ops=["relu"])
CALLS = {
    "1x8:8x1": lambda: dj.matmul(ones(8), ones(8), 1.0),
    "2x3x8:1x8x4": lambda: dj.matmul(ones(2, 3, 16)[..., :8], dj.Quantized(INT8, ones(2, 4), 1), fpmath="bf16"),
    "--grouped=0:2:1+2 3x8:2x8x4": lambda: dj.grouped_matmul(ROWS, ones(2, 8, 4), np.int32([3, 3]), ones(2, 4)),
    "--encoding=csr:: 3x8:8x4": lambda: dj.matmul(dj.Sparse.csr(ones(1), [5], [0, 1, 1, 1], (3, 8)), ones(8, 4)),
    "--encoding=:csr: 3x8:8x4": lambda: dj.matmul(ROWS, dj.Sparse.coo(ones(1), [5], [2], (8, 4)), ones(4)),
    "--encoding=:csr: 1x8:8x4": lambda: dj.matmul(ones(8), dj.Sparse.packed(INT8)),
    "8x3:3x8": lambda: dj.gemm(ROWS, ROWS, ones(8), alpha=2, beta=1, trans_a=True),
    "mb2ic4ih6iw5oc3": lambda: dj.inner_product(X, ones(3, 4, 6, 5), ones(3)),
    "g2mb2_ic4oc6_ih6oh3kh3sh2dh0ph0_iw5ow3kw2sw2dw0pw0": lambda: dj.conv(
        X, ones(6, 2, 3, 2), stride=2, padding="same", groups=2, post_ops=[("prelu", ones(6, 1, 1))]
    ),
    "g2mb1_ic4oc6_iw5ow12kw3sw2dw1pw1": lambda: dj.deconv(
        ones(1, 4, 5), ones(4, 3, 3), ones(6), stride=2, padding=1, output_padding=1, dilation=2, groups=2
    ),
    "mb2ic4_ih6oh3kh2sh2dh0ph0_iw5ow3kw2sw2dw0pw0": lambda: dj.pool(X, "avg_exclude_padding", 2, ceil_mode=True),
    "dw:k3s2p1 mb2_ic4oc3_ih6oh6": lambda: dj.conv(
        X, ones(3, 4, 1, 1), post_ops=[("depthwise", ones(3, 1, 3, 3), None, 2, 1)]
    ),
    "binary_add:f32:2 3x8:8x4": lambda: dj.plan(
        dj.matmul, dj.Desc((3, 8), "f32"), dj.pack(ones(8, 4)), post_ops=[("add", dj.Desc((4,), "f32"))]
    )(ROWS, ones(4)),
    "mb2ic4_ih6oh7_iw5ow7": lambda: dj.resample(X, 7, "linear"),
    "mb2ic4ih6iw5ls3beta0.75": lambda: dj.lrn(X, 3),
    "--alg=eltwise_swish --alpha=1 --beta=0 --attr-dropout": lambda: dj.eltwise(
        ROWS, "swish", dropout=dj.Dropout(0.5, 1)
    ),
    "3x8:1x1": lambda: dj.binary(ROWS, 2, "mul", post_ops=[("select", ones(8), ROWS)]),
    "3x8:1x8:3x8": lambda: dj.select(ROWS > 0, ROWS, ones(8)),
    "--prelu": lambda: dj.prelu(X, ones(4, 1, 1)),
    "--axis=3 --alg=softmax": lambda: dj.softmax(X),
    "--axis=0 --alg=logsoftmax": lambda: dj.log_softmax(ROWS, 0),
    "--flags=CH 3x8": lambda: dj.layer_norm(ROWS, ones(8), ones(8), return_stats=True),
    "--flags=CM 1x8": lambda: dj.rms_norm(ones(8), ones(8)),
    "--flags=G mb2ic4ih6iw5": lambda: dj.batch_norm(X, mean=ones(4), variance=ones(4)),
    "g2mb2ic4ih6iw5": lambda: dj.group_norm(X, 2, ones(4)),
    "--stag=acdb --dtag=aBcd8b": lambda: dj.reorder(X, "nChw8c"),
    "--stag=aBcd8b --dtag=abcd": lambda: dj.reorder(dj.Memory(dj.Desc((2, 4, 3, 3), "f32", "nChw8c")), "nchw"),
    "3x8:3x2": lambda: dj.concat([ROWS, ones(3, 2)], -1),
    "--sum": lambda: dj.sum([ROWS, ROWS], [1, 2]),
    "--axis=1 --group=4": lambda: dj.shuffle(ROWS, 2),
    "2x4x6x5:1x4x6x1": lambda: dj.reduce(X, "mean", (0, -1), post_ops=[("add", ones(6))]),
    "--bs=2 --beta=1 --ld=8::": lambda: BRGEMM.execute(ROWS, ones(6, 4), [(0, 0)] * 2, ones(3, 4), ones(3, 4)),
    "--stag=ba --dtag=Ba16b": lambda: dj.ukernel.Transform(8, 3, "trans", out_ld=16).execute(ROWS),
}


@pytest.mark.parametrize("expected", CALLS)
def test_a_line_replays_as_a_case_that_passes(expected, capsys, tmp_path):
    lines = logged(capsys, CALLS[expected], "profile")
    (log := tmp_path / "log").write_text("\n".join(lines))
    (case,) = replay.read(str(log))
    assert expected in str(case)
    assert cli.main(["bench", "--jobs=1", f"--replay={log}"]) == 0, capsys.readouterr().out
    assert "tests:1 passed:1" in capsys.readouterr().out


# As oneDNN 3.13 printed them.
ONEDNN_LOG = """\
onednn_verbose,v1,info,cpu,isa:Intel AVX2
onednn_verbose,v1,primitive,create:dispatch,reorder,unsupported isa,src/cpu/x64/matmul/brgemm_matmul_reorders.cpp:322
onednn_verbose,v1,primitive,exec,cpu,matmul,gemm:jit,undef,src:u8::blocked:ab::f0 wei:s8:a:blocked:ab::f0 \
dst:f32::blocked:ab::f0,attr-scales:src0:0:f32+wei:2:f32 attr-zero-points:src0:0:s32,,4x8:8x16,40.0371
onednn_verbose,v1,primitive,exec,cpu,convolution,brg_conv_fwd:avx2,forward_inference,src:f32::blocked:acdb::f0 \
wei:f32:ap:blocked:aBdec8b::f0 bia:f32::blocked:a::f0 dst:f32::blocked:acdb::f0,,alg:convolution_direct,\
g2mb1_ic4oc8_ih5oh5kh3sh1dh0ph1_iw5ow5kw3sw1dw0pw1,8.77612
"""


def test_onednns_log_replays_from_standard_input_and_a_damaged_line_is_reported(capsys, monkeypatch):
    log = 2 * ONEDNN_LOG.encode() + b"\xff noise\nonednn_verbose,v1,primitive,exec,cpu,matmul,gemm"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log)))
    assert cli.main(["bench", "--jobs=1", "--replay=-"]) == 0
    out, err = capsys.readouterr()
    assert "tests:2 passed:2" in out and err == "dnnjit: -:10 is left out: it is cut short\n"


def test_a_log_with_nothing_to_replay_is_a_usage_error(capsys, tmp_path):
    (tmp_path / "empty").touch()
    for name, message in (("empty", "no exec or create line"), ("absent", "cannot read the log")):
        assert cli.main(["bench", f"--replay={tmp_path / name}"]) == 2
        assert message in capsys.readouterr().err
