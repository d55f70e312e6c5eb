"""NumPy arrays as the storage behind views."""

from math import prod

import numpy as np

from dnnjit.core import system
from dnnjit.core.errors import InvalidArguments, OutOfMemory, out_of_memory
from dnnjit.core.view import MAX_RANK, View

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
MACHINE_BYTES = system.physical_bytes()
SURELY_FITS = 16 << 20  # bytes, for which the process's limits are not looked up


def check_size(nbytes: int, what: str = "an array", is_local: bool = True) -> None:
    """Refuses a size that cannot fit. The process's own limits do not apply to memory that may lie on a device."""
    if nbytes <= SURELY_FITS:
        return
    limit = min(MACHINE_BYTES, system.memory_quota(), system.address_space()) if is_local else MACHINE_BYTES
    if nbytes > limit:
        holder = "this machine has" if limit == MACHINE_BYTES else "this process may have"
        raise OutOfMemory(f"{what} needs {nbytes / 1e9:,.1f} GB, and {holder} {limit / 1e9:,.1f} GB")


def check_list(given: object, what: str = "a list", with_arrays: bool = False) -> None:
    """A list that repeats one list or view can stand for any number of elements. Its first entries say how many."""
    count = 1
    for _ in range(MAX_RANK):
        if not isinstance(given, list | tuple | range) or not given:
            break
        count, given = count * len(given), given[0]
    check_size(8 * count * (given.size if with_arrays and isinstance(given, np.ndarray) else 1), what)


def check_addressable(view: View) -> None:
    """NumPy needs this of an array's shape and strides even where it has no elements."""
    if max([prod(n or 1 for n in view.shape) * view.dtype.size, *map(abs, view.strides)]) >= 2**62:
        raise InvalidArguments(f"the shape {view.shape} or its strides do not fit in 64 bits")


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Long-lived memory on a cache line. All its whole huge pages are asked for as such: weights outrun the TLB."""
    check_size(nbytes)
    if nbytes < HUGE_PAGE or not system.HAS_HUGE_PAGES:
        raw, alignment = np.empty(nbytes + ALIGNMENT, np.uint8), ALIGNMENT
        start = -raw.ctypes.data % alignment
    else:
        try:
            pages = system.private_pages(nbytes + HUGE_PAGE)
        except OSError as error:
            raise out_of_memory() from error
        raw = np.frombuffer(pages, np.uint8)
        start = -raw.ctypes.data % HUGE_PAGE
        system.ask_for_huge_pages(pages, start, nbytes // HUGE_PAGE * HUGE_PAGE)
    return raw[start : start + nbytes]


def allocate(view: View) -> np.ndarray:
    """An uninitialised array for a dense view, on a cache line."""
    return np.ndarray(view.shape, view.dtype.numpy, aligned_bytes(view.buffer.nbytes), 0, view.strides)
