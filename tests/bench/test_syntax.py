import re
import shlex

import pytest

from dnnjit.bench import selection
from dnnjit.bench.errors import UsageError
from dnnjit.bench.syntax import words
from dnnjit.bench.syntax.attributes import Broadcast, PostOp, Quantization
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.syntax.grammar import GRAMMARS
from dnnjit.bench.syntax.problems import Axis
from dnnjit.bench.syntax.tags import tag

CLEAN = "--reset # comment\n--dt=f32, \\\n   bf16\n--attr-post-ops=,relu\n2x3:3x4 5x6:6x7\n"


def lines(*arguments):
    return [str(case) for case in parse(arguments)]


def test_every_input_file_parses(inputs):
    files = [path for path in inputs.glob("*/*") if path.parent.name != "graph"]
    assert len(files) > 100
    for path in files:
        assert parse([f"--{path.parent.name}", f"--batch={path}"]), path


@pytest.mark.parametrize("driver", GRAMMARS)
def test_each_default_is_what_its_text_says(driver):
    for flag in GRAMMARS[driver].flags.values():
        assert flag.default == flag.parse(flag.default_text)


def test_lists_cross_and_hold_until_reset():
    assert lines("--eltwise", "--dt=f32,s8", "--alg=abs,exp", "4", "--dt=", "5", "--reset", "6") == [
        "--eltwise --dt=f32 --alg=abs 4",
        "--eltwise --dt=f32 --alg=exp 4",
        "--eltwise --dt=s8 --alg=abs 4",
        "--eltwise --dt=s8 --alg=exp 4",
        "--eltwise --alg=abs 5",
        "--eltwise --alg=exp 5",
        "--eltwise 6",
    ]


def test_a_printed_case_gives_itself_again():
    [case] = parse(["--conv", "--attr-post-ops=sum:0.5+relu", "--dt=u8:s8:f32", 'ic3oc4ih5kh3n"a*2"'])
    assert parse(shlex.split(str(case))) == [case]


def test_match_keeps_the_named_problems():
    assert lines("--eltwise", "--match=keep", "4_nkeep", "5_ndrop") == ["--eltwise 4_nkeep"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("\n", "\n\n \n"),
        CLEAN[:-1],
    ],
    ids=["crlf", "bom", "tabs", "blank lines", "no final newline"],
)
def test_untidy_files_give_the_same_cases(tmp_path, text):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "untidy").write_bytes(text.encode())
    expected = lines("--matmul", f"--batch={tmp_path}/clean")
    assert len(expected) == 8
    assert lines("--matmul", f"--batch={tmp_path}/untidy") == expected


def test_nested_files_are_relative_to_their_includer_and_share_flags(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "outer").write_text("--batch=sub/inner 8")
    (tmp_path / "sub/inner").write_text("--dt=s8 --batch=shapes")
    (tmp_path / "sub/shapes").write_text("7")
    assert lines("--eltwise", f"--batch={tmp_path}/outer") == ["--eltwise --dt=s8 7", "--eltwise --dt=s8 8"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n--dtt=f32", "file:3: unknown flag '--dtt' for the matmul driver; did you mean --dt?"),
        (b"--dt=f33", "file:1: --dt: 'f33' is not one of"),
        (b"--dt", "file:1: --dt needs a value"),
        (b"--stag=abz", "'abz' is not a format tag"),
        (b"--attr-scales=src:common", "needs a value"),
        (b"--attr-post-ops=" + b"+".join([b"relu"] * 33), "the limit is 32"),
        (b"--match=(", "bad regular expression"),
        (b"\n2x3:4x5", "file:2: bad matmul problem '2x3:4x5'"),
        (b"--conv ic4oc4ih5", "in dimension h, 'k' is missing"),
        (b"--conv g3ic4oc4ih5kh1", "3 groups do not divide"),
        (b"--batch=./file", "includes itself"),
        (b"--batch=absent", "file:1: no batch file"),
        (b"\xff\xfe", "cannot read batch file"),
        (b" ".join(b"--%s=%s" % (f, b"ab," * 200) for f in (b"stag", b"wtag", b"dtag")) + b" 1x1:1x1", "more than"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_errors_say_where_and_what(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(message)):
        parse(["--matmul", f"--batch={tmp_path}/file"])


@pytest.mark.parametrize(("depth", "copies", "message"), [(40, 1, "nest more than"), (20, 2, "more than 500 words")])
def test_nesting_and_growth_are_bounded(tmp_path, monkeypatch, depth, copies, message):
    monkeypatch.setattr(words, "MAX_WORDS", 500)
    for level in range(depth):
        (tmp_path / f"{level}").write_text(f"--batch={level + 1} " * copies)
    (tmp_path / f"{depth}").write_text("")
    with pytest.raises(UsageError, match=message):
        parse(["--matmul", f"--batch={tmp_path}/0"])


@pytest.mark.parametrize(
    ("driver", "text", "axes"),
    [
        ("conv", "ic1oc1ih8kh3sh2ph1", [Axis(8, 4, 3, 2, 1, (1, 0))] * 2),
        ("conv", "ic1oc1id5od5kd3dd1", [Axis(5, 5, 3, 1, 2, (2, 2))] * 3),
        ("conv", "ic1oc1_iw9kw2", [Axis(9, 8, 2)]),
        ("deconv", "ic1oc1iw4kw4sw2pw1", [Axis(4, 8, 4, 2, 1, (1, 1))]),
        ("pool", "ic1iw30ow14kw3sw2pw0", [Axis(30, 14, 3, 2, 1, (0, -1))]),
        ("resampling", "ic1ih2oh3_iw4ow5", [Axis(2, 3), Axis(4, 5)]),
    ],
)
def test_descriptors_deduce_what_is_left_out(driver, text, axes):
    assert list(parse([f"--{driver}", text])[0].problem.axes) == axes


@pytest.mark.parametrize(
    ("text", "order"),
    [("axb", (0, 2, 3, 1)), ("nhwc", (0, 2, 3, 1)), ("hwio", (2, 3, 1, 0)), ("xba", (2, 1, 0)), ("axb", (0,))],
)
def test_tags_give_their_order(text, order):
    assert tag(text).order(len(order)) == order


def test_attributes():
    post_ops = "--attr-post-ops=sum:1e+1:2:u8+eltwise_relu+add:s8:per_oc"
    [case] = parse(["--matmul", post_ops, "--attr-scales=src0:common:2+wei:7:f16:32x1", "1x1:1x1"])
    assert case["attr-post-ops"] == (
        PostOp("sum", (10, 2), dtype="u8"),
        PostOp("relu", (0, 0)),
        PostOp("add", tensors=(Broadcast("s8", "per_oc"),)),
    )
    scales = {"src": Quantization("common", 2, "f32"), "wei": Quantization(7, None, "f16", (32, 1))}
    assert case["attr-scales"] == scales


def test_only_keeps_the_slice():
    cases = parse(["--conv", "--dir=FWD_D,BWD_D", "--dt=f32,f32:f16:f32", "--stag=axb,aBx8b", "ic1oc1iw1kw1"])
    kept = [str(case) for case in cases if selection.meets(case, ("fwd", "f32", "plain"))]
    assert kept == ["--conv --dt=f32 --stag=axb --dir=FWD_D ic1oc1iw1kw1"]


def test_a_sample_follows_its_seed():
    first = selection.sample(range(1000), 10, seed=1)
    assert first == sorted(set(first)) == selection.sample(range(1000), 10, seed=1)
    assert len(first) == 10 and first != selection.sample(range(1000), 10, seed=2)
