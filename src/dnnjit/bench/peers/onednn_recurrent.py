"""oneDNN's RNN primitives as a peer."""

import ctypes

import numpy as np

from dnnjit.bench.call import Contender, RecurrentCall, place
from dnnjit.bench.drivers.recurrent import DIRECTIONS, MATRICES
from dnnjit.bench.dtypes import F32
from dnnjit.bench.peers import onednn_api as api
from dnnjit.bench.peers.onednn_api import Handle, describe, invoke

# In the order in which every descriptor takes those that its cell has.
ARGUMENTS = {"x": 1, "h0": 2, "c0": 3, "attention": 4, "w_layer": 33, "w_iter": 34, "w_peephole": 35}
ARGUMENTS |= {"w_projection": 36, "bias": 41, "y": 17, "h": 18, "c": 19}
OF_LSTM = ("c0", "w_peephole", "w_projection", "c")
BACKWARD, GRADIENT = 128, 128  # the propagation kind, and what is added to an argument's number
PER_COLUMN = {"w_layer": ("weights", 0b11000), "w_projection": ("weights_projection", 0b1000)}  # each setter and mask


def _attributes(call: RecurrentCall) -> Handle:
    """oneDNN's scales multiply floats to give integers."""
    attributes, operands = Handle("primitive_attr"), call.named
    invoke("primitive_attr_set_fpmath_mode", attributes, api.FPMATH[call.options.get("fpmath", "strict")])
    if (x := operands["x"]).scale is not None and x.zero_point is not None:
        invoke("primitive_attr_set_rnn_data_qparams", attributes, 1 / float(x.scale), float(x.zero_point))
    for name, (setter, mask) in PER_COLUMN.items():
        if name in operands and (scale := operands[name].scale) is not None:
            factors = (ctypes.c_float * scale.size)(*(1 / scale).ravel())
            layout = ctypes.c_int64(scale.size), mask * bool(scale.ndim), factors
            invoke(f"primitive_attr_set_rnn_{setter}_qparams", attributes, *layout)
    return attributes


def _create(
    call: RecurrentCall, propagation: int, groups: list[dict[str, np.ndarray]], hint: Handle | None = None
) -> tuple[Handle, dict[int, np.ndarray], set[int]]:
    """The descriptor, its arrays, and which of them oneDNN may lay out. A second group holds the gradients."""
    cell, packed = call.options["cell"], call.named["w_layer"].packed
    names = [n for n in ARGUMENTS if (cell == "lstm" or n not in OF_LSTM) and (n != "attention" or n in call.names)]
    arrays, free, descs = {}, set(), []
    for shift, group in zip((0, GRADIENT), groups):
        for name in names:
            descs.append(describe(group[name], packed and name in MATRICES) if name in group else None)
            if name in group:
                arrays[ARGUMENTS[name] + shift] = group[name]
                free |= {ARGUMENTS[name] + shift} if packed and name in MATRICES else set()
    direction = 1 + list(DIRECTIONS.values()).index(call.options["direction"])
    activation = [api.ELTWISE[call.options["activation"]]] if cell == "vanilla" else []
    tail = [int(call.overwrites), *[0.0, 0.0] * len(activation), *([hint] if hint else []), _attributes(call)]
    maker = f"{cell}{'_rnn' * len(activation)}_{'backward' if hint else 'forward'}_primitive_desc_create"
    head = api.ENGINE, propagation, *activation, direction
    return Handle("primitive_desc", *head, *descs, *tail, maker=maker), arrays, free


def prepare(call: RecurrentCall) -> list[Contender]:
    arrays = {name: operand.values for name, operand in call.named.items()}
    width = arrays.get("w_projection", arrays["bias"]).shape[-1]
    arrays["y"] = place(call.seeds["y"]) if call.seeds else call.dst.values
    arrays["h"] = place(np.zeros((*arrays["h0"].shape[:3], width), arrays["h0"].dtype))
    arrays |= {"c": place(arrays["c0"].copy())} if "c0" in arrays else {}
    descriptor, numbered, free = _create(call, api.TRAINING if call.trains else api.INFERENCE, [arrays])
    primitive, dst = api.DnnlPrimitive(descriptor, numbered, free), call.dst.values
    if call.seeds:
        primitive.compute()
        gradients = {name: place(np.zeros(array.shape, F32)) for name, array in arrays.items()}
        gradients |= {name: place(seed.astype(F32)) for name, seed in call.seeds.items()}
        backward, numbered, free = _create(call, BACKWARD, [arrays, gradients], descriptor)
        primitive, dst = api.DnnlPrimitive(backward, numbered, free, primitive), gradients["x"]

    return [primitive.contender(lambda: {"dst": dst.astype(call.dst.values.dtype)})]
