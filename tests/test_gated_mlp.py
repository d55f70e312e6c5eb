"""The gated MLP and its gradients, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.arrays import guarded, normal, transposed, wide, written
from support.attention import tensor
from support.checks import assert_close, same_on_any_threads
from torch.nn import functional

import dnnjit as dj
from dnnjit.compiler.passes import tiling
from dnnjit.formulas import X

ACTIVATIONS = {"swish": functional.silu, "gelu_erf": functional.gelu, "relu": torch.relu, X * X: torch.square}


def layer(*rows, dtype=np.float32, sizes=(24, 40, 19)):
    depth, width, columns = sizes
    shapes = (*rows, depth), (depth, width), (depth, width), (width, columns)
    return [guarded((normal(*shape, seed=seed) / 2).astype(dtype)) for seed, shape in enumerate(shapes)]


def spelled_out(x, gate, up, down, activation="swish"):
    return (ACTIVATIONS[activation](x @ gate) * (x @ up)) @ down


def expected(arrays, activation="swish"):
    """The result and the size of its terms."""
    x, gate, up, down = (abs(wide(array)) for array in arrays)
    return spelled_out(*map(tensor, arrays), activation).detach(), (x @ gate * (x @ up)) @ down / 8


@pytest.mark.parametrize("rows", [(), (1,), (2, 9), (0,)])
def test_any_rows(isa, real, rows):
    arrays = layer(*rows, dtype=real)
    assert_close(written(lambda out: dj.gated_mlp(*arrays, out=out), (*rows, 19), real), *expected(arrays))


def test_bf16_rounds_once():
    arrays = layer(7, dtype=ml_dtypes.bfloat16)
    assert_close(dj.gated_mlp(arrays[0], *map(dj.pack, arrays[1:])), *expected(arrays))


@pytest.mark.parametrize("packed", [False, True])
def test_quantized_weights(packed):
    x, *weights = layer(3, sizes=(64, 96, 32))
    quantized, reals = [], []
    for w in weights:
        values, scale = np.clip(6 * w, -8, 7).astype(ml_dtypes.int4), 0.1 + abs(normal(len(w) // 32, w.shape[1])) / 8
        quantized.append(dj.pack(dj.Quantized(values, scale)) if packed else dj.Quantized(values, scale))
        reals.append(wide(values) * np.repeat(scale, 32, 0))
    assert_close(dj.gated_mlp(x, *quantized), *expected([x, *reals]))


@pytest.mark.parametrize("rows", [(1100,), (2, 700), (11, 100)])
def test_many_rows_are_tiled(monkeypatch, rows):
    monkeypatch.setattr(tiling, "MOST_CACHE", 1)
    arrays = layer(*rows, sizes=(8, 16, 8))
    (want, terms), x = expected(arrays), arrays[0]
    got = same_on_any_threads(lambda: dj.gated_mlp(*arrays, post_ops=[("add", x)]))
    assert_close(got, want.numpy() + x, terms + abs(x))
    assert len(dj.compile(dj.gated_mlp).steps(*arrays)) >= 9
    assert_close(dj.gated_mlp(*arrays, out=x), want, terms)


def test_tiles_do_not_overwrite_the_rows_of_later_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "MOST_CACHE", 1)
    rows, *weights = layer(1201, sizes=(8, 16, 8))
    want, terms = expected([rows[:1101], *weights])
    shifted = dj.compile(lambda rows: dj.gated_mlp(rows[:1101], *weights, out=rows[100:]))
    assert_close(shifted(rows), want, terms)


def test_the_hidden_layer_is_bounded():
    descs = [dj.Desc(shape, "f32") for shape in ((20000, 64), (64, 4096), (64, 4096), (4096, 64))]
    with dj.config(threads=2):
        assert dj.plan(dj.gated_mlp, *descs).scratchpad_size < 48 << 20


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=["swish", "gelu_erf", "relu", "formula"])
def test_gradients(activation):
    arrays, dy = layer(2, 9, dtype=np.float64), normal(2, 9, 19, dtype=np.float64, layout=transposed(3))
    y, back = dj.vjp(dj.gated_mlp, *arrays, activation=activation)
    assert_close(y, *expected(arrays, activation))
    tensors = [*map(tensor, arrays)]
    wanted = torch.autograd.grad(spelled_out(*tensors, activation), tensors, torch.tensor(wide(dy)))
    for got, want in zip(back(dy), wanted, strict=True):
        assert_close(got, want, float(abs(want).max()))


@pytest.mark.parametrize(
    ("place", "given", "message"),
    [
        (0, normal(3, 5), r"x is \(3, 5\)"),
        (0, 1.0, r"x is \(\)"),
        (0, np.ones((3, 24), np.int8), "x has type s8"),
        (2, normal(24, 41), r"w_up is \(24, 41\)"),
        (3, normal(19, 40), r"w_down is \(19, 40\)"),
    ],
)
def test_bad_operands(place, given, message):
    arrays = layer(3)
    arrays[place] = given
    with pytest.raises(dj.InvalidArguments, match=message):
        dj.gated_mlp(*arrays)


def test_a_bad_activation():
    with pytest.raises(dj.InvalidArguments, match="activation"):
        dj.gated_mlp(*layer(3), activation="swiss")
