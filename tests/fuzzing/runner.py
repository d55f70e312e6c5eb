"""Runs examples in a child process with little memory, and tells refusals from faults.

A fuzzer is a function from a `Random` to a description and a call. The call may return or raise a `dj.Error`. Any other
error is a fault, and so are a crash, a warning, and a call that takes too much CPU time or memory.
"""

import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path

import dnnjit as dj
from dnnjit.compiler import kernels, program
from dnnjit.compiler.context import Context
from dnnjit.jit import llvm
from dnnjit.jit.specs import outline
from dnnjit.machine import host

TESTS = Path(__file__).parents[1]
FUZZERS = {
    "calls": "calls",
    "sizes": "calls",
    "transforms": "calls",
    "objects": "calls",
    "tags": "texts",
    "benchdnn": "texts",
    "logs": "texts",
    "graphs": "graphs",
    "onnx": "models",
    "onnx_nodes": "models",
    "commands": "models",
}
DEPTHS = ("plan", "emit", "run")  # no code; IR, which is not compiled; and all of it, where the work is short
ADDRESS_SPACE = 3 << 30
MOST_GROWTH = 2 << 30  # of the peak of resident memory: the tables for an axis of 2**24 stay under it
FRESH_FROM = 256 << 20  # after more growth, that peak would hide the next one
MOST_SECONDS = {"plan": 4, "emit": 10, "run": 20}  # of CPU time, so that a busy machine changes nothing
MOST_CYCLES = 1e8  # longer work is planned and not run
MOST_LAUNCHES = 5000
CHILD_SECONDS = 3600
SIZE_WORDS = re.compile(r"needs [\d,.]+ GB|not enough memory")


class Hang(BaseException):
    pass


@dataclass
class Report:
    name: str
    outcomes: Counter = field(default_factory=Counter)
    faults: dict = field(default_factory=dict)  # the examples of each kind

    def __str__(self):
        lines = [f"{self.name}: " + ", ".join(f"{count} {what}" for what, count in sorted(self.outcomes.items()))]
        lines += [f"  {len(examples)}x {kind}\n      {examples[0]}" for kind, examples in self.faults.items()]
        return "\n".join(lines)


def _events(name, numbers, depth, folder):
    """What one child says, until it ends."""
    paths = [str(TESTS), str(Path(dj.__file__).parents[1])]
    environment = {"DNNJIT_CACHE_DIR": "cache", **os.environ}
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "fuzzing", name, "--child", f"--depth={depth}"]
    command += [f"--first={numbers.start}", f"--count={len(numbers)}"]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, timeout=CHILD_SECONDS)
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert events and done.returncode <= 0, done.stderr.decode(errors="replace")
    if done.returncode:
        events.append([events[-1][0], "faults", f"killed by {signal.Signals(-done.returncode).name}", ""])
    return events


def fuzz(name, numbers, depth="plan"):
    """After a crash, a hang or a large allocation, a new child goes on with the next example."""
    report, example = Report(name), ""
    with tempfile.TemporaryDirectory() as folder:
        while numbers:
            for number, outcome, text, message in _events(name, numbers, depth, folder):
                if outcome == "started":
                    example = text
                    continue
                report.outcomes[outcome] += 1
                if outcome == "faults":
                    report.faults.setdefault(text, []).append(f"{message} | example {number}: {example}")
            numbers = range(number + 1, numbers.stop)
    return report


@cache
def _empty_kernel(target):
    module = kernels.Module(target.attributes)
    module.function("kernel", kernels.VOID, kernels.PTR, kernels.I64, kernels.PTR)
    compiled = kernels.disk.object_code(str(module), target.machine)
    return kernels.Loaded(llvm.Library(compiled.code, ["kernel"]), (), compiled)


def stop_at(depth):
    """Past the depth, every launch gets a kernel that does nothing."""
    bind = Context.bind

    def bound(context, planned):
        assert len(planned.launches) <= MOST_LAUNCHES, "the program grows with the sizes"
        is_short = sum(launch.cycles for launch in planned.launches) < MOST_CYCLES
        if depth == "run" and is_short:
            return bind(context, planned)
        calls = []
        for launch in planned.launches:
            outline(launch.spec, arguments := [])
            if depth != "plan":
                kernels.trace(launch.spec, planned.target, kernels.exact(arguments))
            calls.append(
                (_empty_kernel(host.levels()[0]), [argument for argument in arguments if not argument.is_specialized])
            )
        return program.Bound(planned, calls)

    Context.bind = bound


def _hang(*_):
    raise Hang


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if f"{os.sep}dnnjit{os.sep}" in frame.filename] or frames
    return " < ".join(f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in own[:-4:-1])


def _is_allocation(error):
    """Whether one request failed that would fit the limit, but not beside what is there already."""
    return "core/memory.py" in _place(error).partition(" <")[0]


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _outcome(call, seconds):
    """Python's handler ends a hang in Python. The second timer, which has no handler, ends one in native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)
    try:
        with warnings.catch_warnings(action="error"):
            call()
    except dj.Error as error:
        if isinstance(error, MemoryError) != bool(SIZE_WORDS.search(str(error))) and type(error) is not dj.Error:
            return "faults", f"only a refused size is a MemoryError, at {_place(error)}", f"{error!s:.120}"
        cause = error.__cause__
        if isinstance(cause, MemoryError) and not isinstance(cause, dj.Error) and not _is_allocation(cause):
            return "faults", f"memory was used up at {_place(cause)}", ""
        return "refused", "", ""
    except (Exception, Hang) as error:
        return "faults", f"{type(error).__name__} at {_place(error)}", f"{error!s:.120}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return "accepted", "", ""


def serve(name, numbers, depth):
    """The child: it writes two lines of JSON for each example. Names joined by commas take turns."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, _hang)
    events = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    dj.config(threads=2, runtime="pool" if depth == "run" else "sequential")
    stop_at(depth)
    fuzzers = [getattr(import_module(f"fuzzing.{FUZZERS[each]}"), each) for each in name.split(",")]
    for number in numbers:
        fuzzer = fuzzers[number % len(fuzzers)]
        description, call = fuzzer(random.Random(f"{fuzzer.__name__}:{number}"))
        print(json.dumps([number, "started", description[:400], ""]), file=events)
        peak = _peak()
        outcome = _outcome(call, MOST_SECONDS[depth])
        if _peak() > peak + MOST_GROWTH and outcome[0] != "faults":
            outcome = "faults", f"memory touched by {description.partition('(')[0]:.40}", outcome[0]
        print(json.dumps([number, *outcome]), file=events)
        if _peak() > peak + FRESH_FROM or outcome[1].startswith("Hang"):
            return
