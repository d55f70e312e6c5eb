"""benchdnn's `--perf-template`: a line for each case, with `%token%` replaced."""

import re
from collections.abc import Callable

from dnnjit.bench.outcome import Measurement
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.syntax.grammar import GRAMMARS

TIMES = "%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%"
PRESETS = {
    "def": f"perf,%engine%,%impl%,%name%,%prb%,{TIMES}",
    "csv": f"perf,%engine%,%impl%,%name%,%dir%,%dt%,%bia_dt%,%stag%,%wtag%,%dtag%,%attr%,%desc%,{TIMES}",
}
TOKEN = re.compile(r"%([-0+]?)([KMG]?)([\w-]+)%")
UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}
FLAGS = {name.replace("-", "_"): name for grammar in GRAMMARS.values() for name in grammar.flags}

NUMBERS: dict[str, Callable[[Measurement, float], float]] = {
    "time": lambda _, seconds: seconds * 1e3,
    "ctime": lambda measured, _: measured.first_call * 1e3,
    "ops": lambda measured, _: measured.flops,
    "flops": lambda measured, seconds: measured.flops / seconds,
    "ibytes": lambda measured, _: measured.bytes_read,
    "obytes": lambda measured, _: measured.bytes_written,
    "iobytes": lambda measured, _: measured.bytes_moved,
    "bw": lambda measured, seconds: measured.bytes_moved / seconds,
}
TEXTS: dict[str, Callable[[int, Case, Measurement], object]] = {
    "idx": lambda index, _, __: index,
    "impl": lambda _, __, measured: measured.ours.form,
    "driver": lambda _, case, __: case.driver,
    "name": lambda _, case, __: case.problem.name,
    "prb": lambda _, case, __: case,
    "desc": lambda _, case, __: case.problem.text,
    "attr": lambda _, case, __: " ".join(word for word in case.words() if word.startswith("--attr-")),
}


def parse(text: str) -> str:
    """The template that `text` is or names."""
    template = PRESETS.get(text, text)
    for token in TOKEN.finditer(template):
        if token[3] not in NUMBERS and token[3] not in TEXTS and token[3] not in FLAGS:
            raise ValueError(f"unknown token {token[0]}; use a flag's name or one of {', '.join([*NUMBERS, *TEXTS])}")
    return template


def render(template: str, index: int, case: Case, measured: Measurement) -> str:
    def value(token: re.Match[str]) -> str:
        statistic, unit, name = token.groups()
        if name in NUMBERS:
            timing = measured.ours.timing
            seconds = {"0": timing.mean, "+": timing.worst}.get(statistic, timing.best)
            return f"{NUMBERS[name](measured, seconds) / UNITS[unit]:g}"
        return str(TEXTS[name](index, case, measured)) if name in TEXTS else case.text(FLAGS[name])

    return TOKEN.sub(value, template)
