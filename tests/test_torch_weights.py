"""Frozen weights follow the model, at every size."""

import copy

import pytest

torch = pytest.importorskip("torch")

from support.backend import assert_native, assert_near, compiled, fresh_compiler  # noqa: E402, F401

import dnnjit.torch  # noqa: E402

nn = torch.nn


def network():
    layers = [nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 64)]
    return nn.Sequential(*layers).eval()


def fused_step(model):
    for w in model.parameters():
        w.grad = torch.randn_like(w)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def training_pass(model):
    model.train()(torch.randn(5, 2, 2, 2) + 3)
    model.eval()


WRITES = [
    lambda model: model.load_state_dict(network().state_dict()),
    lambda model: model.load_state_dict(network().state_dict(), assign=True),
    lambda model: model[4].weight[17, 3].add_(5),
    lambda model: model[4].weight.data.mul_(2),
    lambda model: model[4].bias.data[40].add_(1),
    lambda model: model[4].weight.data[33].zero_(),
    lambda model: model[0].weight.detach().numpy().fill(0.25),
    lambda model: setattr(model[4].weight, "data", torch.randn(64, 16)),
    lambda model: setattr(model[4].weight, "data", model[4].weight.data.view(16, 64).T),
    lambda model: setattr(model[3], "weight", nn.Parameter(torch.randn(16))),
    lambda model: model.half().float(),
    lambda model: model[1].running_var.mul_(3),
    fused_step,
    training_pass,
]


@torch.no_grad()
def test_every_way_to_write_is_seen():
    model = network()
    run = compiled(model, freeze=True)
    for write in [lambda _: None, *WRITES]:
        write(model)
        for x in (torch.randn(batch, 2, 2, 2) for batch in (4, 7, 4)):
            assert_near(run(x), model(x), 1e-5)
    assert_native()


@torch.no_grad()
def test_a_write_between_the_samples_is_never_old_at_one_size_and_new_at_another():
    model = nn.Linear(256, 256, bias=False)
    run = compiled(model, freeze=True)
    run(torch.ones(4, 256))
    model.weight.data[5, 7] += 100
    assert len({round(run(torch.ones(batch, 256))[0, 5].item()) for batch in (7, 4, 9, 7)}) == 1


@pytest.mark.parametrize("weights", [None, "s8"])
@torch.inference_mode()
def test_weights_without_version_counters(weights):
    model, x = nn.Linear(64, 8), torch.randn(3, 64)
    run = compiled(model, freeze=True, weights=weights)
    for _ in range(2):
        assert_near(run(x), model(x), 2e-2 if weights else 1e-5)
        model.reset_parameters()


@torch.no_grad()
def test_each_module_has_a_snapshot_that_is_taken_once():
    x, models = torch.randn(3, 8), [nn.Sequential(nn.Linear(8, 8)) for _ in range(2)]
    for model in models * 3:
        assert_near(compiled(model, freeze=True)(x), model(x), 1e-5)
    assert sum(graph.plans for graph in dnnjit.torch.report().graphs) == 2
    for _ in range(3):  # a later one may get the memory of an earlier one
        model = nn.Sequential(nn.Linear(8, 8))
        assert_near(compiled(model, freeze=True)(x), model(x), 1e-5)


@torch.no_grad()
def test_a_weight_that_a_graph_writes():
    def step(model, x):
        model.bias += 1
        return model(x)

    model, x = nn.Linear(8, 8), torch.randn(3, 8)
    twin, run, reader = copy.deepcopy(model), compiled(step, freeze=True), compiled(lambda x: model(x), freeze=True)
    for _ in range(3):
        assert_near(run(model, x), step(twin, x), 1e-5)
        assert_near(reader(x), twin(x), 1e-5)
