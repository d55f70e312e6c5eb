"""Fuzzers of the parsers of text: format tags, benchdnn's lines and verbose logs."""

import io
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path

import numpy as np

import dnnjit as dj
from dnnjit import cli
from dnnjit.bench import drawing
from dnnjit.bench.errors import InvalidCase
from dnnjit.bench.syntax.grammar import GRAMMARS
from dnnjit.bench.syntax.tags import tag as bench_tag
from fuzzing.calls import operations
from fuzzing.mutations import mutated_text

TAGS = ("abx", "axb", "nhwc", "nChw16c", "aBcd16b", "gOIhw4i16o4i", "ABcd8b8a", "ldigo", "tnc", "xba", "ba", "any")
VALUES = (*TAGS, "f32", "u8:s8:u8", "true", "0", "3", "0.5", "2x3", "1x2:3x4", "GCH", "BWD_D", "csr+0.9::", "0:2:8+8")
VALUES += ("zp_comp:1", "bf16:true", "0.5:1:abx:2:true", "sum:0.5:1:s8+relu", "dw:k3s1p1:f32", "select:f32.0:1", "(a")
VALUES += ("add:f32:per_oc:abx", "prelu:2", "src:common:2", "wei:3:f16:32x1", "dst:stochastic", "1:2x3*ab", "0:axis:1")


def command(*words):
    """The command must end with a status, and with a message where that is 2."""
    with redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
        try:
            status = cli.main(words)
        except SystemExit as stop:
            status = stop.code
        except dj.Error as error:
            raise AssertionError("the error reached the user as a traceback") from error
    assert status in (0, 2) and (said.getvalue() or not status), status
    if status:
        raise dj.Error(said.getvalue())


def tags(draw):
    tag = mutated_text(draw, draw.choice(TAGS), [*"abcdxlABCXnhwg", "4a", "16b", "2x", "999999a"])
    shape = [draw.choice((0, 1, 2, 3, 3)) for _ in range(draw.choice((0, 1, 2, 3, 4, 4, 4, 5, 12)))]

    def call():
        with suppress(ValueError, InvalidCase):
            bench_tag(tag).spelled(len(shape))
        desc = dj.Desc(shape, "f32", tag)
        assert dj.Desc(shape, "f32", desc.tag or None) == desc
        dj.reorder(np.ones(shape, np.float32), tag)

    return f"{tag[:60]!a} for {shape}", call


def benchdnn(draw):
    words = drawing.problem(0, draw.randrange(1 << 20))
    if draw.random() < 0.3:
        words[0] = f"--{draw.choice(list(GRAMMARS))}"
    if draw.random() < 0.6:
        words.insert(1, f"--{draw.choice(list(GRAMMARS[words[0][2:]].flags))}={draw.choice(VALUES)}")
    place = draw.choice((1, -1, draw.randrange(len(words))))
    words[place] = mutated_text(draw, words[place], (*VALUES, "--batch=", "--batch=batch", "#", "mb", "kh", "n"))
    in_file = draw.random() < 0.3

    def call():
        Path("batch").write_text(" ".join(words))
        command("bench", "--mode=L", *(["--batch=batch"] if in_file else words))

    return ascii([word[:80] for word in words]), call


@cache
def _log():
    with dj.config(verbose="1"), redirect_stdout(log := io.StringIO()):
        for call in operations():
            call.function(*call.arguments, **call.options)
    return [line for line in log.getvalue().splitlines() if ",exec," in line]


def logs(draw):
    fields = draw.choice(_log()).split(",")
    place = draw.choice((draw.randrange(len(fields)), -2, -3, -4, -5))
    other = draw.choice(_log()).split(",")[place]
    fields[place] = other if draw.random() < 0.3 else mutated_text(draw, fields[place], (*VALUES, "grouped", "undef"))

    def call():
        Path("log").write_text(",".join(fields))
        command("bench", "--mode=L", "--replay=log")

    return ascii([field[:150] for field in fields[4:]]), call
