"""The machine model: the throughputs, latencies and caches by which planners price their candidate kernels.

The rates were measured on AMD's Zen 3, and serve every CPU. Only the caches' sizes come from the host. Nothing here
depends on the number of threads, because a choice of algorithm changes the bits of a result.
"""

from dataclasses import dataclass, replace

from dnnjit.core.view import ceil_div

LINE = 64  # Bytes of a cache line.
PAGE = 4096  # Bytes of a small page. Addresses that far apart fall in the same set of L1.


def odd_lines(nbytes: int) -> int:
    """The least stride of `nbytes` or more whose multiples fall in different sets of the cache."""
    return int(ceil_div(nbytes, LINE) | 1) * LINE


@dataclass(frozen=True, kw_only=True)
class Cache:
    size: int  # Bytes.
    bandwidth: float  # The bytes a cycle that it sustains for one core.
    cores: int = 1  # How many cores share it.

    @property
    def per_core(self) -> int:
        return self.size // self.cores


@dataclass(frozen=True, kw_only=True)
class MachineModel:
    """Times are in cycles of one core, and throughputs are for each cycle."""

    fma_ports: int = 2
    load_ports: int = 2
    vector_ops: float = 2.5  # Instructions of element-wise math, whose dependency chains keep some ports idle.
    fma_latency: int = 4
    add_latency: int = 4
    matrix_latency: int = 32  # One instruction of a matrix unit, with its share of the loads.

    handover_latency: int = 1750  # Handing work to a spinning thread, and hearing back.
    slot_latency: int = 60  # Filling one worker slot. The caller fills them one by one, each on its own cache line.
    claim_latency: int = 120  # Claiming one task.
    barrier_latency: int = 1200  # Two threads telling each other that a step is done, and fetching its results.
    false_sharing_latency: int = 50  # For a row that two threads write: their prefetchers take each other's lines.

    l1: Cache = Cache(size=32 << 10, bandwidth=64)
    l2: Cache = Cache(size=512 << 10, bandwidth=24)
    l3: Cache = Cache(size=8 << 20, bandwidth=16, cores=8)
    l3_usable: float = 0.6  # The share of L3 that a working set can fill before it begins to miss.
    l3_crowded_bandwidth: float = 7  # For a working set between that share and all of L3.
    memory_bandwidth: float = 4.5  # One core's share, while its neighbours read too.
    tlb_pages: int = 512  # So many pages stay well within the second-level TLB.

    def with_cache_sizes(self, *, l1: int = 0, l2: int = 0, l3: int = 0) -> "MachineModel":
        """A level whose size is 0 stays as it is."""
        first, second, third = (
            replace(cache, size=size or cache.size) for cache, size in ((self.l1, l1), (self.l2, l2), (self.l3, l3))
        )
        return replace(self, l1=first, l2=second, l3=third)

    @property
    def fma_cycles(self) -> float:
        """The time of one vector multiply-add at peak throughput."""
        return 1 / self.fma_ports

    @property
    def fma_chains(self) -> int:
        """How many independent accumulators keep every FMA port busy."""
        return self.fma_ports * self.fma_latency

    def bandwidth(self, working_set: float) -> float:
        """The bytes a cycle from the nearest level that holds so many bytes."""
        levels = (
            (self.l1.size, self.l1.bandwidth),
            (self.l2.size, self.l2.bandwidth),
            (self.l3_usable * self.l3.size, self.l3.bandwidth),
            (self.l3.size, self.l3_crowded_bandwidth),
        )
        return next((rate for size, rate in levels if working_set <= size), self.memory_bandwidth)

    def roofline(self, compute: float, traffic: float, working_set: float | None = None, exposed: float = 0) -> float:
        """The cycles of a kernel that computes for `compute` cycles while it moves `traffic` bytes.

        The bytes come from the level that holds the `working_set`, which by default is all of them. The shorter of the
        two times hides behind the longer, except for its `exposed` share.
        """
        memory = traffic / self.bandwidth(traffic if working_set is None else working_set)
        return float(max(compute, memory) + exposed * min(compute, memory))
