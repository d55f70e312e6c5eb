"""Runs one case: against the oracle, against the peers' values, and against the clock."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

import dnnjit
from dnnjit.bench import drivers
from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.blocks import blocks
from dnnjit.bench.call import Call, Contender
from dnnjit.bench.dtypes import epsilon, is_integer
from dnnjit.bench.errors import InvalidCase, Unsupported
from dnnjit.bench.graphs.driver import GraphCall
from dnnjit.bench.oracles import expect
from dnnjit.bench.oracles.bounds import Bounds, compare
from dnnjit.bench.outcome import Fastest, Measurement, Outcome, Status
from dnnjit.bench.peers import implementation
from dnnjit.bench.slicing import slices
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.timing import Budget, LoadWatch, race

PEER_ERROR = 1e-4  # of the largest value: peers use faster, rougher formulas


@dataclass(frozen=True)
class Trial:
    """What to do with each case."""

    check: bool = True
    timed: bool = False
    peers: tuple[str, ...] = ()
    subject: str = "dnnjit"  # the library on trial
    budget: Budget = field(default_factory=Budget)


class WrongValues(Exception):
    pass


def _verify(results: dict[str, np.ndarray], expected: dict[str, Bounds], source: str = "") -> None:
    for name, got in results.items():
        if problem := compare(name, got, expected[name]):
            raise WrongValues(source + problem)


def _check(call: Call, results: dict[str, np.ndarray]) -> None:
    """Against the oracle, a slice at a time."""
    totals: dict[str, Bounds] = {}
    for part in slices(call, results):
        expected = part.call.expected() if isinstance(part.call, BackwardCall) else expect(part.call)
        _verify(part.results, expected, "" if part.call is call else f"in the slice from {list(part.origin)}, ")
        for name in results.keys() - part.results.keys():
            own, earlier = expected[name], totals.get(name)
            totals[name] = Bounds(own.low + earlier.low, own.high + earlier.high) if earlier else own
    _verify({name: results[name] for name in totals}, totals)


def _compare_with_peer(ours: np.ndarray, theirs: np.ndarray, error: float, peer: str) -> None:
    """Either side may have rounded the other way."""
    parts: list[tuple[slice, ...]] = list(blocks(theirs.shape)) if ours.shape == theirs.shape else [()]
    sizes = (abs(theirs[index].astype(np.float64)) for index in parts)
    # The type's lowest value marks a maximum over nothing, and says nothing about the size of the data.
    largest = max(each.max(initial=0, where=each < 1e30) for each in sizes)
    if is_integer(theirs.dtype):
        allowed = max(1.0, error * largest)
    else:
        allowed = max(PEER_ERROR, error, 2 * epsilon(theirs.dtype)) * largest
    for index in parts:
        near = Bounds.exact(theirs[index].astype(np.float64)).widened(absolute=allowed)
        _verify({"dst": ours[index]}, {"dst": near}, f"against {peer}, ")


def _rivals(call: Call, peers: tuple[str, ...], ours: np.ndarray) -> list[tuple[str, Contender]]:
    """Each form of each peer that can run the call, after comparing our values with its."""
    rivals: list[tuple[str, Contender]] = []
    for peer in peers:
        with suppress(Unsupported):
            rivals += [(peer, contender) for contender in implementation(peer)(call)]
    for peer, contender in rivals:
        _compare_with_peer(ours, contender.results()["dst"], call.peer_error, peer)
    return rivals


def _stream(case: Case) -> dnnjit.Stream:
    """benchdnn's "gpu" is oneDNN's default runtime for one, OpenCL."""
    kind, _, index = case["engine"].partition(":")
    if kind != "cpu" and case.driver == "brgemm":
        raise InvalidCase("the micro-kernel interface is the CPU's alone")
    return dnnjit.Stream(dnnjit.Engine("opencl" if kind == "gpu" else kind, int(index or 0)))


def _attempt(case: Case, trial: Trial) -> Measurement | None:
    call = drivers.build(case, gentle=trial.timed or bool(trial.peers) or trial.subject != "dnnjit")
    prepare = implementation(trial.subject)
    start = time.perf_counter()
    ours = prepare(call)[0]
    results = ours.results()
    first_call = time.perf_counter() - start
    if trial.check and isinstance(call, GraphCall):
        if problem := call.problem():
            raise WrongValues(problem)
    elif trial.check:
        _check(call, results)
    rivals = _rivals(call, trial.peers, results["dst"])
    if not trial.timed:
        return None
    watch = LoadWatch()
    our_timing, *timings = race([(name, rival.run) for name, rival in [(trial.subject, ours), *rivals]], trial.budget)
    slowest_first = sorted(zip(rivals, timings), key=lambda pair: -pair[1].best)
    fastest = {peer: Fastest(contender.name, timing) for (peer, contender), timing in slowest_first}
    entry = Fastest(ours.name, our_timing)
    return Measurement(call.flops, *call.traffic(), first_call, entry, fastest, watch.was_busy())


def run_case(case: Case, trial: Trial) -> Outcome:
    """Whatever goes wrong is the outcome of this case, and the run goes on."""
    try:
        with np.errstate(all="ignore"), _stream(case):
            return Outcome(case, Status.PASSED, measurement=_attempt(case, trial))
    except InvalidCase as error:
        return Outcome(case, Status.SKIPPED, str(error))
    except (Unsupported, NotImplementedError) as error:
        return Outcome(case, Status.UNIMPLEMENTED, str(error))
    except WrongValues as error:
        return Outcome(case, Status.FAILED, str(error))
    except dnnjit.InvalidArguments as error:
        return Outcome(case, Status.INVALID_ARGUMENTS, str(error))
    except Exception as error:
        return Outcome(case, Status.FAILED, f"{type(error).__name__}: {error}")
