"""Weight quantization on request, for every front end."""

import numpy as np

from dnnjit.core.errors import one_of
from dnnjit.ops.functions import quantize
from dnnjit.ops.operands import Quantized
from dnnjit.storage.packing import pack

# Each scheme, and the group size along K. None is all of K, or the size that the scheme itself fixes.
GROUPS = {"s8": None, "u8": None, "s4": 32, "u4": 32, "mxfp8": None, "mxfp4": None, "nvfp4": None}


def as_weight_scheme(given: object) -> str | None:
    return None if given is None else one_of("weights", given, GROUPS)


def quantized_weights(w: np.ndarray, scheme: str) -> Quantized:
    """A matrix product's (K, N) weights, quantized and packed. Call it outside any traced function."""
    return pack(quantize(w, scheme, group=GROUPS[scheme], axis=-2))
