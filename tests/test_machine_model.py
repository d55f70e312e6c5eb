"""The roofline by which planners price kernels."""

import pytest

from dnnjit.machine.model import MachineModel

MODEL = MachineModel().with_cache_sizes(l2=1 << 20, l3=32 << 20)


def test_a_level_that_the_host_does_not_report_keeps_its_size():
    assert (MODEL.l1, MODEL.l2.size, MODEL.l3.per_core) == (MachineModel().l1, 1 << 20, 4 << 20)


def test_bandwidth_falls_as_the_working_set_grows():
    rates = [MODEL.bandwidth(size) for size in (1 << 10, 1 << 20, 2 << 20, 30 << 20, 33 << 20)]
    assert rates == sorted(set(rates), reverse=True)


def test_the_longer_of_compute_and_traffic_sets_the_time():
    memory = (1 << 20) / MODEL.l2.bandwidth
    assert MODEL.roofline(10, 1 << 20) == memory
    assert MODEL.roofline(2 * memory, 1 << 20) == 2 * memory
    assert MODEL.roofline(2 * memory, 1 << 20, exposed=0.5) == pytest.approx(2.5 * memory)
    assert MODEL.roofline(0, 1 << 20, working_set=1 << 30) == (1 << 20) / MODEL.memory_bandwidth
