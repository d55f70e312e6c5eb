"""Every load and store, of every type and tail length, touches its own bytes and no others.

`support.sample` runs the same sweep in the emulators, so no level needs its hardware.
"""

from dataclasses import replace

import pytest
from support import footprints

import dnnjit as dj
from dnnjit.core import settings

EVERY_LEVEL = True


@pytest.mark.parametrize("lanes", footprints.LANES, ids=str)
def test_each_tail_of_each_type(isa, lanes):
    footprints.check(lanes)


@pytest.mark.parametrize("lanes", footprints.LANES, ids=str)
def test_masks_on_half_width_vectors(lanes):
    with dj.config():
        settings.install(replace(settings.current(), isa_hints="prefer_ymm"))
        footprints.check(lanes)
