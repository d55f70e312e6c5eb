"""The CPUs that this process may use.

They are the calling thread's, with one exception. Where a variable asks OpenMP to bind its threads, it pins the main
thread to its first place, and every thread that this one starts inherits that. The process still has all the places.
"""

import ctypes
import os
from array import array

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def _binds() -> bool:
    return hasattr(os, "sched_getaffinity") and any(map(os.environ.get, BINDING_VARIABLES))


def _places(openmp: ctypes.CDLL) -> list[set[int]]:
    places = []
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def allowed_cpus() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    own = os.sched_getaffinity(0)
    if _binds():
        from threadpoolctl import ThreadpoolController  # which finds the libraries that are loaded

        for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
            if (places := _places(library.dynlib)) and own == places[0]:
                return set().union(*places)
    return own


def workers_mask() -> "array[int]":
    """The allowed CPUs as Linux's `cpu_set_t`. It is empty where a new thread can inherit its affinity."""
    cpus = allowed_cpus() if _binds() else set()
    words = array("Q", bytes(8 * (max(cpus, default=-1) // 64 + 1)))
    for cpu in cpus:
        words[cpu // 64] |= 1 << cpu % 64
    return words
