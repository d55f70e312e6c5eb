"""The least time in which this machine could do a case's arithmetic and move its data."""

from dnnjit.bench.outcome import Measurement
from dnnjit.frontends.limits import Limits


def share(measurement: Measurement, limits: Limits) -> float:
    """The roofline's time over the measured time, with the data in the smallest cache that holds it.

    Each byte written is paired with a byte read, at the copy rate; the rest moves at the read rate.
    """
    moved = measurement.bytes_moved
    level = next((level for level in limits.bandwidths if moved <= level.capacity), limits.bandwidths[-1])
    copied = min(2 * measurement.bytes_written, moved)
    moving = copied / level.copy + (moved - copied) / level.read
    return max(measurement.flops / limits.flops, moving) / measurement.seconds
