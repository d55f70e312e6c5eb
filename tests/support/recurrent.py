"""Recurrent networks step by step in PyTorch, in float64, so that autograd gives their gradients."""

import numpy as np
import torch

import dnnjit as dj
from support.arrays import DENSE, guarded, wide

GATES = {"vanilla": 1, "lstm": 4, "gru": 3, "lbr_gru": 3, "augru": 3, "lbr_augru": 3}
SIDES = {"forward": [False], "reverse": [True], "concat": [False, True], "sum": [False, True]}
POSITIONAL = ("x", "w_layer", "w_iter", "bias", "h0", "c0")


def problem(
    cell,
    direction="forward",
    steps=3,
    batch=2,
    hidden=5,
    channels=None,
    layers=1,
    width=None,
    start=None,
    peephole=False,
    states=True,
    dtype=np.float32,
    layout=lambda rank: DENSE,
):
    """Guarded operands by name. A `width` asks for a projection, and `start` for an h0 of another width."""
    stack, gates, out = (layers, len(SIDES[direction])), GATES[cell], width or hidden
    channels, start = channels or out, start or out
    shapes = {
        "x": ((steps, batch, channels), 1),
        "w_layer": ((*stack, channels, gates, hidden), channels),
        "w_iter": ((*stack, start, gates, hidden), start),
        "bias": states and ((*stack, gates + cell.startswith("lbr"), hidden), 1),
        "h0": states and ((*stack, batch, start), 1),
        "c0": states and cell == "lstm" and ((*stack, batch, hidden), 1),
        "w_peephole": peephole and ((*stack, 3, hidden), 1),
        "w_projection": width and ((*stack, hidden, width), hidden),
        "attention": cell.endswith("augru") and ((steps, batch, 1), 9),
    }
    random = np.random.default_rng([steps, batch, hidden])
    return {
        name: guarded((random.standard_normal(pair[0]) / pair[1] ** 0.5).astype(dtype), layout(len(pair[0])))
        for name, pair in shapes.items()
        if pair
    }


def _step(cell, x, h, c, own, attention, activation, alpha):
    def times(rows, weights):
        return torch.einsum("nk,kgh->gnh", rows, weights)

    bias = own["bias"][:, None] if "bias" in own else torch.zeros(4, 1, 1)
    z = times(x, own["w_layer"]) + bias[: GATES[cell]]
    u = times(h, own["w_iter"])
    if cell == "vanilla":
        relu = torch.nn.LeakyReLU(alpha or 0.0)
        return {"tanh": torch.tanh, "logistic": torch.sigmoid, "relu": relu}[activation or "tanh"](z[0] + u[0]), c
    if cell == "lstm":
        z, peep = z + u, own.get("w_peephole", torch.zeros(3))
        c = torch.sigmoid(z[1] + peep[1] * c) * c + torch.sigmoid(z[0] + peep[0] * c) * torch.tanh(z[2])
        h = torch.sigmoid(z[3] + peep[2] * c) * torch.tanh(c)
        return h @ own["w_projection"] if "w_projection" in own else h, c
    update, reset = torch.sigmoid(z[0] + u[0]) * (1 - attention), torch.sigmoid(z[1] + u[1])
    recalled = reset * (u[2] + bias[3]) if cell.startswith("lbr") else times(reset * h, own["w_iter"])[2]
    return update * h + (1 - update) * torch.tanh(z[2] + recalled), c


def reference(operands, cell, direction="forward", lengths=None, activation=None, alpha=None):
    """The operands as leaves of autograd, and (y, h, c)."""
    leaves = {name: torch.tensor(wide(array), requires_grad=True) for name, array in operands.items()}
    (steps, batch, _), (layers, _, start, _, hidden) = leaves["x"].shape, leaves["w_iter"].shape
    ends = torch.tensor(np.array([steps] * batch if lengths is None else lengths))[:, None]
    ys, hs, cs = [], [], []
    for side, backwards in enumerate(SIDES[direction]):
        rows = list(leaves["x"])
        for layer in range(layers):
            own = {name: leaf[layer, side] for name, leaf in leaves.items() if name not in ("x", "attention")}
            h, c = own.get("h0", torch.zeros(batch, start).double()), own.get("c0", torch.zeros(batch, hidden).double())
            for t in reversed(range(steps)) if backwards else range(steps):
                attention = leaves["attention"][t] if "attention" in leaves else 0
                new_h, new_c = _step(cell, rows[t], h, c, own, attention, activation, alpha)
                h = new_h if lengths is None else torch.where(t < ends, new_h, h)
                c, rows[t] = torch.where(t < ends, new_c, c), torch.where(t < ends, h, 0)
            hs.append(h)
            cs.append(c)
        ys.append(torch.stack(rows))
    h, c = (torch.stack(states).unflatten(0, (-1, layers)).transpose(0, 1) for states in (hs, cs))
    return leaves, (sum(ys) if direction == "sum" else torch.cat(ys, 2), h, c if cell == "lstm" else None)


def assert_near(got, want, name):
    """Within a few dozen f32 or f64 roundings of the largest value, and one rounding to the result's own type."""
    want = want.detach().numpy()
    assert got.shape == want.shape, name
    epsilon = np.finfo(np.float64 if got.dtype == np.float64 else np.float32).eps
    own = {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(got.dtype.name, 0)
    bound = 32 * epsilon * max(1.0, np.abs(want).max(initial=0)) + own * np.abs(want)
    assert (np.abs(wide(got) - want) <= bound).all(), f"{name} is off by {np.abs(wide(got) - want).max()}"


def check_forward(operands, given=None, **options):
    """`given` replaces some operands by others that stand for the same values."""
    results = dj.rnn(**{**operands, **(given or {})}, **options)
    for name, got, want in zip("yhc", results, reference(operands, **options)[1], strict=True):
        if want is None:
            assert got is None
        else:
            assert_near(got, want, name)
    return results


def check_backward(operands, given=None, **options):
    leaves, wanted = reference(operands, **options)
    arguments = {**operands, **(given or {})}
    *results, workspace = dj.rnn(**arguments, **options, return_workspace=True)
    random = np.random.default_rng(1)
    seeds = [r if r is None else guarded(random.standard_normal(r.shape).astype(r.dtype)) for r in results]
    sum((want * torch.tensor(wide(seed))).sum() for want, seed in zip(wanted, seeds) if seed is not None).backward()
    gradients = dj.backward.rnn(*seeds, guarded(workspace), **arguments, **options)
    for name, got, want in zip("yhc", results, wanted):
        if want is not None:
            assert_near(got, want, name)
    for (name, leaf), got in zip(leaves.items(), gradients, strict=True):
        assert got.dtype == operands[name].dtype
        assert_near(got, leaf.grad, f"the gradient of {name}")
    return *results, *gradients
