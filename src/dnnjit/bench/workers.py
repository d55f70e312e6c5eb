"""Spreads cases over processes, and survives a case that kills its process."""

import gc
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, takewhile

import dnnjit
from dnnjit.bench.outcome import Outcome, Status
from dnnjit.bench.syntax.cases import Case
from dnnjit.bench.trial import Trial, run_case
from dnnjit.core.affinity import allowed_cpus

CASES_PER_WORKER = 8  # fewer do not repay starting a process
NEIGHBOURS = 32  # consecutive cases that one process takes: they share kernels, and compiling is most of the work
LONG_RACE = 100  # cases: so many are raced in another process, so that a crash loses only one
PEER_DIED = "the process died with the peers, and not without them"
WORKER_KERNELS = 4096
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(timed: bool) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the run
    if not timed:
        dnnjit.config(threads=1, cache_capacity=WORKER_KERNELS)
    gc.freeze()
    gc.set_threshold(50_000)  # tracing makes many objects and few cycles


def _worker(trial: Trial) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, (trial.timed,))


@contextmanager
def _single_threaded_children() -> Iterator[None]:
    unset = [name for name in THREAD_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def run_cases(cases: Sequence[Case], trial: Trial, jobs: int = 0) -> Generator[Outcome, None, None]:
    """The outcomes in order. Timed cases run one at a time; `jobs=0` checks on every core."""
    jobs = 1 if trial.timed else jobs or min(len(allowed_cpus()), len(cases) // CASES_PER_WORKER)
    if jobs <= 1 and not (trial.peers and len(cases) >= LONG_RACE):
        yield from (run_case(case, trial) for case in cases)
        return
    # Each process has a pool of its own and one case at a time, so that a crash names its case.
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()

    length, ended = max(1, min(NEIGHBOURS, len(cases) // (jobs * CASES_PER_WORKER))), threading.Event()

    def dispatch(start: int) -> list[Outcome]:
        worker, outcomes = idle.get(), []
        try:
            for case in takewhile(lambda _: not ended.is_set(), cases[start : start + length]):
                outcome = Outcome(case, Status.FAILED, "the process that ran this case died")
                for attempt in dict.fromkeys((trial, replace(trial, peers=()))):  # it may have been a peer's fault
                    try:
                        outcome = worker.submit(run_case, case, attempt).result()
                        outcome = outcome if attempt is trial else replace(outcome, reason=outcome.reason or PEER_DIED)
                        break
                    except BrokenProcessPool:
                        worker.shutdown()
                        worker = _worker(trial)
                outcomes.append(outcome)
            return outcomes
        finally:
            idle.put(worker)

    with nullcontext() if trial.timed else _single_threaded_children():
        dispatchers = ThreadPoolExecutor(jobs)
        try:
            for _ in range(jobs):
                idle.put(_worker(trial))
            yield from chain.from_iterable(dispatchers.map(dispatch, range(0, len(cases), length)))
        finally:
            ended.set()
            dispatchers.shutdown(cancel_futures=True)
            while not idle.empty():
                idle.get().shutdown()
