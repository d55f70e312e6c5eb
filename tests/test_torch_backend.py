"""What torch.compile's users rely on, beside the operators' values."""

import copy
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from support.backend import assert_native, assert_near, compiled, fresh_compiler  # noqa: E402, F401
from support.processes import run_python  # noqa: E402

import dnnjit as dj  # noqa: E402
import dnnjit.torch  # noqa: E402

F, nn, report = torch.nn.functional, torch.nn, dnnjit.torch.report
ROOT = Path(__file__).parent.parent


def mlp():
    return nn.Sequential(nn.Linear(64, 16), nn.GELU(), nn.Linear(16, 8))


@torch.no_grad()
def test_weights_are_read_live():
    model, x = mlp(), torch.randn(3, 64)
    run, weight = compiled(model), model[0].weight
    changes = [
        lambda: weight.data.mul_(2),
        lambda: setattr(weight, "data", torch.randn(16, 64)),
        lambda: setattr(weight, "data", weight.data.view(64, 16).T),
    ]
    for change in [lambda: None, *changes]:
        change()
        assert_near(run(x), model(x), 1e-5)


@pytest.mark.parametrize("scheme", ["s8", "s4"])
@torch.inference_mode()
def test_quantized_weights(scheme):
    model, x = nn.Linear(64, 8), torch.randn(3, 64)
    rounded = dj.dequantize(dj.quantize(model.weight.numpy().T, scheme, group=32 if scheme == "s4" else None, axis=0))
    assert_near(compiled(model, weights=scheme)(x), x @ torch.from_numpy(rounded) + model.bias, 1e-5)
    assert_native()


def test_training_is_never_frozen():
    model, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4)
    run = compiled(model, freeze=True)
    with pytest.warns(UserWarning, match="no_grad"):
        run(x)
    model.weight.data.zero_()
    assert not run(x).any()


@pytest.mark.parametrize("options", [{"frozen": True}, {"weights": "s3"}, {"weights": "s4", "freeze": False}])
def test_bad_options_are_named(options):
    with pytest.raises(Exception, match=f"InvalidArguments: torch.compile: .*{next(iter(options))}"):
        compiled(torch.neg, **options)(torch.ones(2))


def test_what_we_lack_runs_in_pytorch_between_as_few_calls_as_possible():
    def function(x):
        first, second = (x * 2).sort().values + 1, (x - 1).topk(2).values * 3
        return first, second, torch.fft.rfft(first).abs(), F.avg_pool2d(x + 1, 2, divisor_override=3) * 2

    x = torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)
    reasons = {each.operator: each.reason for each in report().fallbacks}
    assert reasons["aten::sort.default"] == "dnnjit has no such operator"
    assert reasons["aten::abs.default"] == "a tensor is torch.complex64"
    assert reasons["aten::avg_pool2d.default"] == "divisor_override is set"
    assert report().graphs[0].regions == 3


def test_a_gradient_that_we_lack_gets_its_tensors_in_pytorchs_layout():
    def function(x, w):
        y = F.conv2d(x, w).tanh()
        return F.interpolate(y, scale_factor=2, mode="bicubic").sum() + y.cumprod(1).sum() + y.view(-1)[3]

    operands = torch.randn(2, 3, 5, 5, requires_grad=True), torch.randn(4, 3, 3, 3, requires_grad=True)
    found, expected = (torch.autograd.grad(run(*operands), operands) for run in (compiled(function), function))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_dynamic_shapes_share_a_graph():
    def function(x):
        return (x.reshape(-1, x.shape[1] * 2) + torch.arange(x.shape[1] * 2)).softmax(-1) / x.shape[0], x.mT + 1

    run = compiled(function, dynamic=True)
    for rows, columns in ((4, 3), (6, 5), (4, 3)):
        x = torch.randn(rows, columns, requires_grad=True)
        found, expected = run(x), function(x)
        torch.testing.assert_close(found, expected, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].square().sum(), x) for y in (found, expected)))
    assert_native()
    assert [graph.plans for graph in report().graphs] == [2, 2]


def test_sizes_that_never_return_are_not_planned():
    run = compiled(lambda x: x + 1, dynamic=True, patience=2)
    for length in [*range(2, 14), 13, 13]:
        assert torch.equal(run(torch.zeros(length)), torch.ones(length))
    assert report().graphs[0].plans == 9
    assert "sizes keep changing" in str(report())


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.places = nn.Linear(8, 8), nn.Linear(8, 8), nn.Embedding(32, 8)

    def forward(self, x, cache):
        q = self.first(x + self.places(torch.arange(1) + cache.shape[2]))
        cache = torch.cat([cache, q], 2)
        return self.last(F.scaled_dot_product_attention(q, cache, cache)).tanh(), cache


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_growing_cache_is_not_planned_for_each_token(freeze):
    model, state, plans = Decoder(), (torch.randn(1, 1, 1, 8), torch.randn(1, 1, 2, 8)), []
    run, original = compiled(model, dynamic=True, freeze=freeze, patience=2), copy.deepcopy(model)
    for _ in range(6):
        expected, state = original(*state), run(*state)
        torch.testing.assert_close(state, expected)
        plans.append(sum(graph.plans for graph in report().graphs))
    assert plans[1] == plans[-1]
    assert not any("mm" in each.operator for each in report().fallbacks)
    for _ in range(3):  # sizes that have settled get one program again
        torch.testing.assert_close(run(*state), original(*state))
    assert sum(graph.plans for graph in report().graphs) == plans[-1] + 1


def test_inputs_are_changed_as_in_eager():
    def function(cache, a, b, position):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        cache.index_copy_(0, position, a[None])
        position += 1
        return cache.sum(0), old, cache[1:]

    ours = [torch.zeros(4, 3), torch.randn(3), torch.randn(3), torch.tensor([0])]
    theirs, run = copy.deepcopy(ours), compiled(function)
    for _ in range(4):
        found = run(*ours)
        torch.testing.assert_close([found, ours], [function(*theirs), theirs])
    assert found[2].data_ptr() == ours[0][1].data_ptr()
    assert ours[0]._version
    assert_native()
    with pytest.raises(dj.InvalidArguments, match="ind"):
        run(*ours)


def test_results_share_memory_only_where_eagers_do():
    def function(x):
        y = x + 1
        return y, y.clone(), y[1:], x.clone(), x + 1

    x = torch.randn(4)
    found = compiled(function)(x)
    assert len({each.untyped_storage().data_ptr() for each in (x, *found)}) == 5
    assert found[2].data_ptr() == found[0][1].data_ptr()


def test_a_negative_row_of_an_embedding_is_an_error():
    with pytest.raises(dj.InvalidArguments, match="ind"):
        compiled(nn.Embedding(4, 2))(torch.tensor([-1]))


def test_powers_of_a_half_are_roots():
    x = torch.tensor([-torch.inf, -0.0, 4.0])
    torch.testing.assert_close(compiled(lambda x: (x**0.5, x**-0.5))(x), (x**0.5, x**-0.5), equal_nan=True)


def test_empty_tensors():
    model, x = mlp(), torch.zeros(0, 64)
    compiled(model)(x).sum().backward()
    assert not model[0].weight.grad.any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layouts_under_autocast(layout):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU()).to(memory_format=layout)
    twin, x = copy.deepcopy(model), torch.randn(2, 3, 6, 6).to(memory_format=layout)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = compiled(twin)(x), model(x)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert_near(found, expected, 2e-2)
    for y in (found, expected):
        y.float().sin().sum().backward()
    assert_near(twin[0].weight.grad, model[0].weight.grad, 5e-2)
    assert_near(twin[1].running_var, model[1].running_var, 1e-2)
    assert_native()


def test_dropout_draws_from_torchs_generator():
    run, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    (first, beside), (second, _) = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x)[0], first)
    for other in (beside, second):
        assert float(((first > 0) & (other > 0)).float().mean()) == pytest.approx(0.75**2, abs=0.04)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert_native()


def test_more_tensors_than_an_ordinary_call_takes():
    parts = list(torch.randn(1100, 2))
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.cat, ([graph.placeholder(f"x{i}") for i in range(len(parts))],)),))
    run = dnnjit.torch.backend(torch.fx.GraphModule(nn.Module(), graph), parts)
    assert torch.equal(run(*parts)[0], torch.cat(parts))
    assert_native()


@torch.no_grad()
def test_a_compiled_model_pickles():
    run, x = compiled(mlp(), freeze=True), torch.randn(3, 64)
    expected = run(x)
    assert torch.equal(pickle.loads(pickle.dumps(run))(x), expected)


@pytest.mark.slow
def test_it_uses_pytorchs_threads_and_survives_a_fork():
    code = """
import os, torch
torch.set_num_threads(2)
x = torch.ones(512, 512)
run = torch.compile(lambda x: x @ x, backend="dnnjit")
torch.compile(lambda x: x + 1, backend="aot_eager")(x), x @ x
before = len(os.listdir("/proc/self/task"))
for _ in range(20):
    run(x)
print(len(os.listdir("/proc/self/task")) - before)
if not (child := os.fork()):
    os._exit(int(run(x)[0, 0].item() != 512))
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code).split() == ["0", "0"]


@pytest.mark.slow
def test_distributed_data_parallel():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", str(ROOT / "examples" / "torch_distributed.py")]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.stdout.count("the weights match") == 2, done.stderr
    assert "in PyTorch" not in done.stdout
