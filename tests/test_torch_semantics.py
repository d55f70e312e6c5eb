"""Eager's meaning, beyond any one operator's values: shared memory, replayed random numbers, and exact arithmetic."""

import pytest

torch = pytest.importorskip("torch")

from support.backend import assert_native, compiled, fresh_compiler  # noqa: E402, F401
from torch.utils.checkpoint import checkpoint  # noqa: E402

import dnnjit as dj  # noqa: E402

F = torch.nn.functional


def assert_like_eager(function, *makers, rtol=0.0):
    """One compiled function meets each maker's operands. Its results count, and all the memory under the operands."""
    run = compiled(function)
    for make in makers:
        outcomes = [(each(*operands), operands) for each in (run, function) for operands in [make()]]
        outcomes = [(y, [x if x._base is None else x._base for x in operands]) for y, operands in outcomes]
        torch.testing.assert_close(*outcomes, rtol=rtol, atol=0, equal_nan=True, check_stride=True)


def layer(number):
    return lambda: [torch.arange(48.0).view(4, 3, 4)[number]]


def windows(first, second, length=6):
    return lambda: [x[start : start + length] for x in [torch.arange(24.0)] for start in (first, second)]


def views_of_a_written_input(x):
    x.t().add_(1)
    return x[1], x.view(-1)[2:], x.split(1)


def restrided_write(x):
    x.as_strided((2,), (5,)).zero_()
    return x + 1


def gaps(x):
    y = x.new_empty_strided((3, 4), (10, 2)).copy_(x).mul_(2)
    return y, y.as_strided((3,), (10,)) + 0, torch.empty_strided((2, 2), (4, 1)).fill_(2)


def shifted_onto_itself(x):
    x.copy_(x.slice_scatter(x[:-1], 0, 1))


@pytest.mark.parametrize("function", [views_of_a_written_input, restrided_write, gaps, shifted_onto_itself])
def test_an_input_at_any_offset(function):
    assert_like_eager(function, layer(1), layer(2), layer(0))


@pytest.mark.parametrize("order", [1, -1])
def test_inputs_that_overlap_on_some_calls(order):
    def function(a, b):
        a.mul_(2)
        return a + b

    assert_like_eager(function, *[windows(0, 6), windows(0, 0), windows(0, 10, 9), windows(2, 1, 9)][::order])


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "block",
    [
        lambda x: F.dropout(x, 0.3),
        pytest.param(lambda x: x * torch.empty_like(x).bernoulli_(0.5), marks=pytest.mark.slow),
        lambda x: F.dropout(x * torch.rand_like(x), 0.2) * torch.randperm(16),
    ],
)
def test_checkpoint_replays_the_draws(block, is_inside):
    """Each block multiplies by what it draws, so at ones the gradient is the result."""

    def twice(block, x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    x = torch.ones(8, 16, requires_grad=True)
    y = compiled(twice)(block, x) if is_inside else twice(compiled(block), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_a_mask_is_the_same_whether_or_not_its_size_is_planned():
    run = compiled(lambda x: F.dropout(x, 0.5), dynamic=True, patience=1)
    for length in range(100, 111):
        masks = [(torch.manual_seed(length), run(torch.ones(length, requires_grad=True)))[1] for _ in range(2)]
        assert torch.equal(*masks)


def wrapping(x):
    index = torch.zeros(len(x), dtype=torch.int64)
    return (x * x) // 3, x + x > x, x.prod(dtype=x.dtype), x[None] @ x[:, None], x.index_add(0, index, x)


def conversions(x):
    return [x.to(dtype) for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64)], x.half().float()


def rounded_steps(x):
    square = x * x
    return square.isinf(), square.nan_to_num(), (x + 1) - x, x / 7 * 7 == x


def quotients(x):
    return x.div(0.1, rounding_mode="trunc"), x // 0.1, 1 / (x % -0.5), x.log2().floor(), x.log2().ceil()


def counting(x):
    return torch.arange(-0.9, 2.1, 2.0, dtype=x.dtype), torch.linspace(0, 7, 50, dtype=x.dtype)


@pytest.mark.parametrize(
    ("function", "values", "dtype"),
    [
        (wrapping, [200, 255, 7], torch.uint8),
        (wrapping, [3**20, 3**15, 2**62 + 1], torch.int64),
        (conversions, [-1.0, 300.7, -129.0, 65520.0, 0.1], torch.float32),
        (rounded_steps, [400.0, 2048.0, 0.1, 33.3], torch.float16),
        (quotients, [1.0, 8.0, 2.0**-29, 2.0**13], torch.float32),
        (counting, [0], torch.int8),
    ],
)
def test_arithmetic_has_eagers_bits(function, values, dtype):
    assert_like_eager(function, lambda: [torch.tensor(values, dtype=dtype)])


def test_sums_neither_drift_nor_overflow():
    def operands():
        return [torch.full((48000,), 0.01), torch.tensor([1e20, -1e20])]

    assert_like_eager(lambda long, large: (long.cumsum(0), long.mean(), large.std()), operands, rtol=1e-6)
    assert_native()


def test_a_loss_passes_a_nan_to_its_gradient():
    x = torch.tensor([torch.nan, 0.5, -3.0], requires_grad=True)
    compiled(F.smooth_l1_loss)(x, torch.zeros(3), reduction="sum").backward()
    torch.testing.assert_close(x.grad, torch.tensor([torch.nan, 0.5, -1.0]), equal_nan=True)
    assert_native()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: 5 % n, "ZeroDivisionError"),
        (lambda n: n**-1, "negative integer powers"),
        (lambda n: n.half().masked_fill(n == 0, -1e9), "without overflow"),
        (lambda n: F.pad(n.byte(), (1, 1), value=300), "without overflow"),
    ],
)
def test_what_eager_refuses_is_refused(function, message):
    for run in (function, compiled(function)):
        with pytest.raises((RuntimeError, dj.InvalidArguments), match=message):
            run(torch.tensor([0, 1]))
