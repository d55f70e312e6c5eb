"""Calls that Ctrl-C must not cut short.

llvmlite takes its lock and frees its objects in Python. An exception from a signal's handler can land between any two
of those steps, and leave the lock held for ever or an object freed twice. Handlers run only on the main thread, so
that one hands such a call to a thread of its own. The process's handlers stay as they are.
"""

import _thread
import gc
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def shielded(function: Callable[P, T]) -> Callable[P, T]:
    """`function` runs to its end, and only then does an interrupt reach the caller. It must not take `llvm.LOCK`."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
            return function(*arguments, **keywords)
        outcome: list[tuple[T] | BaseException] = []
        running = threading.Lock()

        def work() -> None:
            collects = gc.isenabled()
            gc.disable()  # a finalizer could wait here for a lock that the caller holds
            try:
                outcome.append((function(*arguments, **keywords),))
            except BaseException as error:
                outcome.append(error)
            if collects:
                gc.enable()
            running.release()

        running.acquire()
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # no thread can be had
            return function(*arguments, **keywords)
        try:
            running.acquire()
        finally:
            if not outcome:  # the process must not exit while LLVM is still at work
                running.acquire()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return outcome[0][0]

    return call
