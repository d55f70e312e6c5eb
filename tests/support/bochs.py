"""An x86 CPU with AVX-512 inside this process, from `bochscpu-python`. It sees our memory at the same addresses."""

import atexit
import ctypes
import platform
import sys
import weakref
from importlib.util import find_spec

import numpy as np

from dnnjit.core.memory import aligned_bytes
from dnnjit.jit import llvm
from dnnjit.machine import host

SAPPHIRE_RAPIDS, ARROW_LAKE = 30, 31  # among Bochs's models
PAGE, LARGE_PAGE, ENTRIES = 1 << 12, 1 << 21, 512
PRESENT, IS_LARGE = 0x67, 0x80  # bits of a page table's entry
BREAKPOINT, STACK_BYTES = 3, 4 << 20

# The wheel asks for two functions of a newer glibc than it needs.
_FORWARDS = """
declare i64 @strtoull(ptr, ptr, i32)
declare i32 @sscanf(ptr, ...)
define i64 @__isoc23_strtoull(ptr %a, ptr %b, i32 %c) {
  %r = call i64 @strtoull(ptr %a, ptr %b, i32 %c)
  ret i64 %r
}
define i32 @__isoc23_sscanf(ptr %a, ...) {
  %r = musttail call i32 (ptr, ...) @sscanf(ptr %a, ...)
  ret i32 %r
}
"""


def missing():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "Linux on x86-64, for Bochs"
    return "" if find_spec("bochscpu") else "bochscpu-python"


def _pages(count):
    raw = aligned_bytes((count + 1) * PAGE)
    return raw[-raw.ctypes.data % PAGE :][: count * PAGE]


class Machine:
    """Its page tables are made as the CPU walks them: each asks for a physical page that is not there yet."""

    def __init__(self, model, link_library):
        link_library(llvm.compile_object(_FORWARDS, host.levels()[0].machine))
        import bochscpu.cpu
        import bochscpu.memory

        self.api, self.model = bochscpu, model
        library = ctypes.CDLL(find_spec("bochscpu").submodule_search_locations[0] + "/" + _extension())
        library.sim_get_param_enum.restype = ctypes.c_void_p
        parameter = ctypes.c_void_p(library.sim_get_param_enum(b"cpu.model"))
        library._ZN14bx_param_num_c9set_rangeEmm(parameter, ctypes.c_uint64(0), ctypes.c_uint64(ARROW_LAKE))
        library._ZN14bx_param_num_c3setEl(parameter, ctypes.c_int64(model))
        self.session, self.hook = bochscpu.Session(), bochscpu.Hook()
        own = weakref.proxy(self)  # the bindings cannot collect a cycle, and complain of it at exit
        self.session.missing_page_handler = lambda physical: own._supply(physical)
        self.hook.interrupt = self.hook.exception = lambda *given: own._stop(*given)
        self.stack, self.tables, self.stops = _pages(STACK_BYTES // PAGE), [], []
        self.stack[0] = 0xCC  # an int3, to return to
        self.frames = [(4, 0)]  # for each large physical page: its level in the tables, and the address it starts at

    def _supply(self, physical):
        physical &= -PAGE
        level, start = self.frames[physical // LARGE_PAGE]
        if level == 1:
            self.api.memory.page_insert(physical, start + physical % LARGE_PAGE)
            return
        self.tables.append(table := _pages(1).view(np.uint64))
        table[:] = (len(self.frames) + np.arange(ENTRIES)) * LARGE_PAGE | PRESENT | IS_LARGE * (level == 2)
        self.frames += [(level - 1, start + i * PAGE * ENTRIES ** (level - 1)) for i in range(ENTRIES)]
        self.api.memory.page_insert(physical, table.ctypes.data)

    def _stop(self, session, cpu, vector, *_):
        self.stops.append((int(vector), session.cpu.rip))
        session.stop()

    def call(self, function, argument):
        state = self.api.State()
        self.api.cpu.set_long_mode(state)
        state.cr3, state.cr4, state.xcr0 = 0, state.cr4 | 0x40600, 0xE7 if self.model == SAPPHIRE_RAPIDS else 7
        state.mxcsr, state.mxcsr_mask, state.rflags = 0x1F80, 0xFFFF, 2
        for names, selector, attributes in ((["cs"], 0x10, 0x209B), (["ds", "es", "ss", "fs", "gs"], 0x18, 0xC93)):
            segment = self.api.Segment()
            segment.present, segment.selector, segment.limit, segment.attr = True, selector, 0xFFFFFFFF, attributes
            for name in names:
                setattr(state, name, segment)
        self.stack[-8:].view(np.uint64)[0] = self.stack.ctypes.data
        state.rip, state.rdi, state.rsp = function, argument, self.stack.ctypes.data + STACK_BYTES - 8
        self.session.cpu.state, self.stops = state, []
        self.session.run([self.hook])
        vector, address = self.stops[0]
        assert vector == BREAKPOINT, f"exception {vector} at the instruction {ctypes.string_at(address, 12).hex()}"


def _extension():
    return f"_bochscpu.{sys.implementation.cache_tag}-x86_64-linux-gnu.so"


_machines = {}
atexit.register(_machines.clear)


def machine(model, link_library):
    """Bochs has one CPU in a process."""
    assert set(_machines) <= {model}, "another model of Bochs's is running; use a process for each"
    if not _machines:
        _machines[model] = Machine(model, link_library)
    return _machines[model]
