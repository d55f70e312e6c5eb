"""Turns the lines of a verbose log, this library's or oneDNN's, into cases."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dnnjit.bench.errors import UsageError
from dnnjit.bench.reports.records import printable
from dnnjit.bench.syntax.cases import Case, parse
from dnnjit.bench.syntax.grammar import GRAMMARS

# What stands before the marker, such as a logger's own prefix, is ignored.
LINE = re.compile(r"onednn_verbose,v1,(?:[0-9.]+,)?(?:primitive|ukernel),(?:exec|create:\w*cache_\w+),(.*)")
DRIVERS = {
    "convolution": "conv",
    "deconvolution": "deconv",
    "inner_product": "ip",
    "pooling": "pool",
    "layer_normalization": "lnorm",
    "batch_normalization": "bnorm",
    "group_normalization": "gnorm",
    "transform": "reorder",
}
DIRECTIONS = {"forward_inference": "FWD_I", "forward_training": "FWD_D", "backward": "BWD_DW"}
DIRECTIONS |= {"backward_data": "BWD_D", "backward_weights": "BWD_W"}
ALGORITHMS = {"softmax_accurate": "softmax", "softmax_log": "logsoftmax"}
ALGORITHMS |= {"lrn_across_channels": "across", "lrn_within_channel": "within"}
ALGORITHMS |= {"convolution_winograd": "wino", "deconvolution_winograd": "wino"}
# A log holds no values, so these are used.
SINGLE_VALUES = {"attr-scales": "0.5", "attr-zero-points": "1"}
DROPOUT = "0.5:12345"
MAX_GROUPS = 1_000_000


class Descriptor(NamedTuple):
    role: str
    dtype: str
    tag: str
    strides: str
    extra: str
    encoding: str

    @staticmethod
    def read(text: str) -> "Descriptor":
        if len(parts := text.split(":")) < 7:
            raise ValueError(f"'{text}' is not a memory descriptor")
        role, dtype, flags, kind, tag, strides, extra = parts[:7]
        encoding, tag = (tag, "") if kind == "sparse" else ("", tag)
        free = "a" in flags or not tag
        steps = strides.split("x")  # the bench lays out neither reversed nor broadcast arrays
        usable = not free and all(step.isdecimal() and int(step) for step in steps)
        role = role.removeprefix("diff_").replace("data", "src")
        return Descriptor(role, dtype, "any" if free else tag, strides if usable else "", extra, encoding)


def _joined(descriptors: Iterable[Descriptor], name: str) -> str:
    return ":".join(getattr(descriptor, name) for descriptor in descriptors)


def _layout_flags(driver: str, descriptors: list[Descriptor]) -> dict[str, str]:
    """Every flag that the descriptors could give. The caller keeps those that the driver has."""
    descriptors = [descriptor for descriptor in descriptors if descriptor.dtype != "undef"]
    by_role = {descriptor.role: descriptor for descriptor in reversed(descriptors)}
    if "src" not in by_role:
        raise ValueError("it has no source")
    src = by_role["src"]
    dst = by_role.get("dst", src)
    if driver in ("matmul", "ip", "conv", "deconv", "brgemm"):
        if "wei" not in by_role:
            raise ValueError("it has no weights")
        main, bias = [src, by_role["wei"], dst], by_role.get("bia")
        flags = {"dt": _joined(main, "dtype"), "bia-dt": bias.dtype if bias else ""}
        flags["bia_mask"] = bias.extra.partition("_mask")[2] if bias else ""
        flags["encoding"] = _joined(main, "encoding")
        if driver == "brgemm":
            return flags | {"ld": ":".join(descriptor.strides.partition("x")[0] for descriptor in main)}
        return flags | {"stag": src.tag, "wtag": main[1].tag, "dtag": dst.tag, "strides": _joined(main, "strides")}
    sources = [descriptor for descriptor in descriptors if descriptor.role in ("src", "wei")]
    sources = sources[: {"concat": None, "sum": None, "binary": 2, "prelu": 2}.get(driver, 1)]
    return {
        "dt": _joined([src, dst] if driver in ("pool", "lnorm", "gnorm") else [src], "dtype"),
        "tag": _joined([src, dst] if driver in ("lnorm", "gnorm") else [src], "tag"),
        "sdt": src.dtype if driver == "concat" else _joined(sources, "dtype"),
        "stag": _joined(sources, "tag"),
        "ddt": dst.dtype,
        "dtag": dst.tag,
        "strides": _joined([src, dst], "strides"),
    }


def _rnn_flags(descriptors: list[Descriptor], propagation: str) -> dict[str, str]:
    found = {descriptor.role: descriptor for descriptor in reversed(descriptors) if descriptor.dtype != "undef"}
    if not {"src_layer", "wei_layer"} <= set(found):
        raise ValueError("it has no source, or no weights")
    x, weights = found["src_layer"], found["wei_layer"]
    y, start = found.get("dst_layer") or found.get("dst", x), found.get("src_iter", x)
    bias = found.get("bias", x).dtype
    cfg = [start.dtype, x.dtype, start.dtype, y.dtype] if weights.dtype == "s8" else dict.fromkeys([x.dtype, bias])
    return {
        "prop": DIRECTIONS.get(propagation, ""),
        "cfg": "".join(cfg),
        "tag": _joined([x, weights, x if propagation == "backward" else y], "tag"),
        "trivial-strides": "true",
        "with-peephole": "true" * ("wei_peephole" in found),
        "with-projection": "true" * ("wei_proj" in found),
    }


def _quantization(flag: str, text: str) -> str:
    """From ARGUMENT:MASK:TYPE[:GROUPS], where a mask of 0 needs a value."""
    return re.sub(r"(^|\+)(\w+):0(?=:|\+|$)(:\w+)?(:host_scalar)?", rf"\1\2:common:{SINGLE_VALUES[flag]}\3", text)


def _attribute_flags(text: str) -> dict[str, str]:
    flags = {}
    for flag, _, value in (word.partition(":") for word in text.split()):
        if flag in SINGLE_VALUES:
            value = _quantization(flag, value)
        elif flag == "attr-post-ops":
            value = re.sub(r"(binary_select:\w+):([0-9]+)[^+]*", r"\1.\2", value).replace("_use_dst_for_bwd", "_dst")
        flags[flag] = DROPOUT if flag == "attr-dropout" else value
    return flags


def _even_groups(problem: str) -> str:
    """A value of `--grouped` for MxK:GxKxN, since a log holds no sizes."""
    rows, count = (int(shape.partition("x")[0]) for shape in problem.split(":")[:2])
    if count > MAX_GROUPS:
        raise ValueError(f"it has over {MAX_GROUPS} groups")
    return f"0:{count}:" + "+".join(str((rows + group) // count) for group in range(count))


def words(fields: str) -> list[str]:
    """The arguments of `dnnjit bench` for a line's fields from its engine onwards."""
    if len(parts := fields.split(",")) < 9:
        raise ValueError("it is cut short")
    engine, kind, _, propagation, descriptors, attributes, auxiliary, problem = parts[:8]
    if (driver := DRIVERS.get(kind, kind)) not in GRAMMARS or driver == "sdpa":
        raise ValueError(f"lines of the {kind} primitive cannot be replayed")
    if not problem[:1].isalnum():
        raise ValueError(f"'{problem}' is not a problem")
    described = [Descriptor.read(text) for text in descriptors.split()]
    flags = _rnn_flags(described, propagation) if driver == "rnn" else _layout_flags(driver, described)
    flags |= {name: value for name, _, value in (word.partition(":") for word in auxiliary.split())}
    flags |= _attribute_flags(attributes) | {"dir": DIRECTIONS.get(propagation, "")}
    if "grouped" in flags.get("encoding", ""):
        flags |= {"encoding": "", "grouped": _even_groups(problem)}
    flags |= {name: flags[name].rpartition("_")[2] for name in ("direction", "activation") if name in flags}
    algorithm = flags.get("alg", "").replace("_use_dst_for_bwd", "_dst")
    flags["alg"] = ALGORITHMS.get(algorithm, algorithm)
    if not engine.startswith("cpu"):
        flags["engine"] = engine
    known = [name for name in flags if name in GRAMMARS[driver].flags and flags[name].strip(":")]
    return [f"--{driver}", *(f"--{name}={flags[name]}" for name in known), problem.split()[0]]


def _lines(log: str) -> Iterator[str]:
    if log == "-":
        yield from (line.decode(errors="replace") for line in sys.stdin.buffer)
        return
    try:
        with Path(log).open(encoding="utf-8", errors="replace") as file:
            yield from file
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the log '{log}': {error}") from None


def read(log: str) -> list[Case]:
    """The distinct cases of a file, or of standard input for "-". A line that gives none is reported, once."""
    seen: set[str] = set()
    cases: dict[str, Case] = {}
    for number, line in enumerate(_lines(log), 1):
        if not (match := LINE.search(line)) or (untimed := match[1].rpartition(",")[0]) in seen:
            continue
        seen.add(untimed)
        try:
            cases |= {str(case): case for case in parse(words(match[1]))}
        except (UsageError, ValueError) as error:
            reason = str(error).removeprefix("command line: ")
            print(printable(f"dnnjit: {log}:{number} is left out: {reason}"), file=sys.stderr)
    if not cases:
        raise UsageError(f"'{log}' has no exec or create line to replay; record one with DNNJIT_VERBOSE=1")
    return list(cases.values())
