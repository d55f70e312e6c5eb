"""Torch tensors, DLPack producers and buffers, used where they lie."""

import array
import tracemalloc

import numpy as np
import pytest
import torch
from support import oracles
from support.arrays import normal, transposed
from support.checks import assert_close, assert_equal

import dnnjit as dj


class Exported:
    """Offers DLPack and nothing else."""

    def __init__(self, source, device=1):
        self.source, self.device = source, device

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


every_wrapper = pytest.mark.parametrize("wrap", [torch.from_numpy, Exported, memoryview])


@every_wrapper
def test_operands_and_out_are_used_in_place(wrap):
    for seed in range(3):
        a, b, result = normal(5, 9, seed=seed), normal(9, 38, layout=transposed(2))[:, 1::2], normal(5, 19)
        out = wrap(result)
        assert dj.matmul(wrap(a), wrap(b), out=out) is out
        assert_close(result, *oracles.matmul(a, b))


@every_wrapper
def test_nothing_is_copied(wrap):
    x = normal(512, 512)
    given, out = wrap(x.T), wrap(normal(512, 512))
    dj.eltwise(given, "relu", out=out)
    tracemalloc.start()
    try:
        dj.eltwise(given, "relu", out=out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 10
    x[1, 2] = 99
    assert np.asarray(dj.eltwise(given, "relu"))[2, 1] == 99


def test_the_first_operand_decides_the_kind_of_result():
    x = normal(4, 4)
    tensor = torch.from_numpy(x)
    for _ in range(2):
        assert type(dj.matmul(tensor, x)) is torch.Tensor
        assert type(dj.matmul(x, tensor)) is np.ndarray
        assert {type(part) for part in dj.layer_norm(tensor, return_stats=True)} == {torch.Tensor}
        assert_equal(dj.eltwise(array.array("f", [-1, 2]), "relu"), [0, 2])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8])
def test_torch_types(dtype):
    x = torch.from_numpy(normal(3, 67) * 9).to(dtype)
    for _ in range(2):
        got = dj.eltwise(x, "abs")
        assert got.dtype == dtype
        assert_equal(got.double(), x.double().abs())
        assert_equal(dj.eltwise(Exported(x), "abs"), x.double().abs())
        assert_equal(dj.eltwise(x, "abs", out_dtype=torch.float64), x.double().abs())


def test_channels_last_stays_channels_last():
    x = torch.from_numpy(normal(2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
    assert dj.eltwise(x, "relu").stride() == x.stride()


def test_a_gradient_is_never_dropped():
    x, w = torch.ones(2, 3), torch.nn.Parameter(torch.ones(3, 4))
    for _ in range(2):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_equal(dj.matmul(x, w), np.full((2, 4), 3))
        with pytest.raises(dj.InvalidArguments, match=r"records gradients.*backend='dnnjit'"):
            dj.matmul(x, w)


def test_autograd_learns_that_out_was_written():
    for _ in range(2):
        w, saved = torch.ones(3, requires_grad=True), torch.ones(3)
        loss = (w * saved).sum()
        dj.eltwise(torch.zeros(3), "relu", out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(3).to_sparse(),
        lambda: torch.ones(3, dtype=torch.complex64),
        lambda: torch.ones(3)._neg_view(),
        lambda: Exported(normal(3), device=2),
    ],
    ids=["meta", "sparse", "complex", "negated", "another device"],
)
def test_what_cannot_be_read_is_refused(make):
    dj.eltwise(torch.ones(3), "relu")
    with pytest.raises(dj.Error, match=r"^eltwise: "):
        dj.eltwise(make(), "relu")


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interruption_while_the_arguments_are_read_is_not_lost(error):
    class Interrupted:
        armed = False

        def __dlpack_device__(self):
            if self.armed:
                self.armed = False
                raise error
            return 1, 0

        def __dlpack__(self, **options):
            return np.ones(3, np.float32).__dlpack__(**options)

    x = Interrupted()
    dj.eltwise(x, "relu")
    x.armed = True
    with pytest.raises(error):
        dj.binary(x, x, "add", post_ops=[("add", x)])


def test_a_tensor_without_memory_is_refused_and_stays_resizable():
    tensor = torch.ones(4)
    dj.eltwise(tensor, "exp")
    tensor.untyped_storage().resize_(0)
    for empty in (tensor, torch._efficientzerotensor(4)):
        with pytest.raises(dj.InvalidArguments, match="no memory"):
            dj.eltwise(empty, "exp")


def test_a_forward_mode_gradient_is_not_dropped():
    dj.eltwise(torch.ones(2), "exp")
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(dj.InvalidArguments, match="forward-mode"):
        dj.eltwise(forward.make_dual(torch.ones(2), torch.ones(2)), "exp")


def test_a_primitives_first_operand_decides_the_kind_of_result():
    add = dj.plan(dj.binary, torch.ones(2), dj.Desc((2,), "f32"), "add")
    assert isinstance(add(np.ones(2, np.float32)), torch.Tensor)
