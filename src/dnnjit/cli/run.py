"""`dnnjit run`."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from math import prod
from pathlib import Path
from tokenize import TokenError
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

import dnnjit
from dnnjit.bench.errors import UsageError
from dnnjit.bench.reports.records import printable
from dnnjit.core import settings
from dnnjit.core.memory import check_size
from dnnjit.machine import host

if TYPE_CHECKING:
    from dnnjit.frontends.onnx.model import Port
    from dnnjit.frontends.onnx.session import Session

Feed = dict[str, np.ndarray]


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", "-i", action="append", default=[], metavar="NAME=FILE.npy", help="an ONNX input (default: random)")
    add("--dim", action="append", default=[], metavar="NAME=SIZE", help="a named ONNX dimension (default: 1)")
    add("--weights", metavar="SCHEME", help="quantize the weights of ONNX's matrix products, such as to s8 or s4")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx")
    add_model_options(parser)
    add("--seed", type=int, default=0, help="of the random inputs")
    add("--output", "-o", metavar="FOLDER", help="save each output there, as NAME.npy")
    add("--threads", type=int)
    add("--repeats", type=int, default=10, help="timed runs, of which the median counts (default: 10)")
    add("--profile", action="store_true", help="show each fused step and its time")
    add("--vs", choices=["onnxruntime"], help="compare the outputs and the time")


def _imported(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise UsageError(str(error)) from None


def _pairs(option: str, given: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals and len(names) == 1:
            name, value = names[0], text
        if name not in names:
            raise UsageError(f"{option} is '{text}'; use NAME=VALUE, with a name from {list(names)}")
        pairs[name] = value
    return pairs


def _loaded(path: str) -> np.ndarray:
    try:  # mapped first, so that a header cannot ask for more than the file has
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError) as error:  # its header is Python
        raise UsageError(f"{path} is no .npy file of numbers: {error}") from None


def _converted(port: "Port", x: np.ndarray) -> np.ndarray:
    """NumPy saves float64 and int64 unless told otherwise. Floats are rounded, and all else must fit exactly."""
    if x.dtype == port.dtype or x.dtype.kind not in "biuf":
        return x
    with np.errstate(all="ignore"):
        y = x.astype(port.dtype)
        is_kept = (y == x) if port.dtype.kind in "biu" else (np.isfinite(y) == np.isfinite(x))
    if not is_kept.all():
        raise UsageError(f"the file for '{port.name}' has {x[~is_kept][0]}, which its type {port.dtype} cannot hold")
    return y


def _random(port: "Port", sizes: dict[int | str | None, int], random: np.random.Generator) -> np.ndarray:
    """Integers are 0 or 1, which any table can be indexed by, and a mask is all ones."""
    if port.shape is None:
        raise UsageError(f"the model gives no shape for '{port.name}'; use --input")
    shape = [n if isinstance(n, int) else sizes.get(n, 1) for n in port.shape]
    check_size(prod(max(n, 1) for n in shape) * 8)
    if port.dtype.kind not in "biu":
        return np.asarray(random.standard_normal(shape, np.float32), port.dtype)
    return np.asarray(random.integers("mask" in port.name, 2, shape), port.dtype)


def session_and_feed(options: argparse.Namespace, seed: int = 0) -> tuple["Session", Feed]:
    session = _imported("dnnjit.onnx").Session(options.model, weights=options.weights)
    ports, random = session.get_inputs(), np.random.default_rng(seed)
    feed = {name: _loaded(path) for name, path in _pairs("--input", options.input, [p.name for p in ports]).items()}
    sizes = {n: m for p in ports if p.name in feed for n, m in zip(p.shape or (), feed[p.name].shape) if n}
    named = sorted({n for port in ports for n in port.shape or () if isinstance(n, str)})
    for name, size in _pairs("--dim", options.dim, named).items():
        if not re.fullmatch(r"\d{1,18}", size, re.ASCII):
            raise UsageError(f"--dim {name} is '{size}'; use a whole number")
        sizes[name] = int(size)
    return session, {
        port.name: _converted(port, feed[port.name]) if port.name in feed else _random(port, sizes, random)
        for port in ports
    }


def _milliseconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _save(folder: Path, outputs: Feed) -> None:
    """A model's names may hold anything, so they are cut down to what is safe in a file's."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = set()
    for number, (name, y) in enumerate(outputs.items()):
        stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:100]
        stem = f"{stem}.{number}" if stem.lower() in taken else stem
        taken.add(stem.lower())
        np.save(folder / f"{stem}.npy", y)


def _compare(options: argparse.Namespace, feed: Feed, outputs: Feed, ours: float) -> None:
    runtime = _imported("onnxruntime")
    choices = runtime.SessionOptions()
    choices.intra_op_num_threads = settings.current().threads or host.usable_cpus()
    try:
        peer = runtime.InferenceSession(options.model, choices, ["CPUExecutionProvider"])
        expected = peer.run(list(outputs), feed)
    except Exception as error:  # its errors share no narrower base
        raise UsageError(f"onnxruntime cannot run the model: {error}") from None
    theirs = _milliseconds(lambda: peer.run(None, feed), options.repeats)
    print(f"onnxruntime: {theirs:.3f} ms, {theirs / ours:.2f} times ours")
    for (name, y), z in zip(outputs.items(), expected):
        if y.shape != z.shape:
            print(printable(f"{name}: onnxruntime's shape is {z.shape}"))
            continue
        a, b = y.astype(np.float64), z.astype(np.float64)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gap, largest = abs(a[differs] - b[differs]).max(initial=0), abs(b).max(initial=0)
        print(printable(f"{name}: differs by up to {gap:.3g}, in values of up to {largest:.3g}"))


def run(options: argparse.Namespace) -> None:
    if options.repeats < 1 or options.seed < 0:
        raise UsageError("--repeats must be at least 1, and --seed at least 0")
    with dnnjit.config(**({} if options.threads is None else {"threads": options.threads})):
        session, feed = session_and_feed(options, options.seed)
        outputs = dict(zip((port.name for port in session.get_outputs()), session.run(None, feed)))
        for kind, arrays in (("input", feed), ("output", outputs)):
            for name, array in arrays.items():
                print(printable(f"{kind} {name}: {array.dtype}{list(array.shape)}"))
        if options.output:
            _save(Path(options.output), outputs)
        if options.profile:
            print(session.profile(feed, options.repeats))
        ours = _milliseconds(lambda: session.run(None, feed), options.repeats)
        print(f"dnnjit: {ours:.3f} ms")
        if options.vs:
            _compare(options, feed, outputs, ours)
