"""A recording as a program for a GPU's tensors, or for the stream that the thread has entered."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from dnnjit.backends.gpu.device import back_end
from dnnjit.backends.gpu.program import uploaded
from dnnjit.compiler.passes import Folded
from dnnjit.core.errors import Unimplemented
from dnnjit.frontends.eager import dispatch
from dnnjit.frontends.tracing.recording import Recording
from dnnjit.storage.engine import current_device


def place_of(live: Sequence[torch.Tensor], places: Collection[torch.device]) -> torch.device:
    """The one torch device of a region, whose tensors are in those `places`."""
    if len(places) > 1:
        raise Unimplemented(f"its tensors are on {' and '.join(sorted(map(str, places)))}")
    place = next(iter(places), torch.device("cpu"))
    if place.type != "cpu" and not live:
        raise Unimplemented(f"it reads no tensor on {place}")
    return place


def planned_on_device(
    recording: Recording, tensors: Sequence[torch.Tensor], folded: Folded, place: torch.device
) -> Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]:
    """As `native.planned`."""
    callee = recording.callee("torch", folded, general=True)
    device = current_device() or back_end("cuda").open_device(place.index)
    memory = callee.checked([*tensors, *recording.captured])[len(tensors) :]
    captured = [uploaded(device, [array])[0] if isinstance(array, np.ndarray) else array for array in memory]

    def run(live: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.no_grad():
            fresh = dispatch.plan_and_run(callee, None, [*live, *captured])
        return [fresh] if len(recording.fresh) == 1 else fresh

    return run
