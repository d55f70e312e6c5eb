"""Whole models through torch.compile, against eager."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support import models  # noqa: E402
from support.backend import assert_native, assert_near, compiled, fresh_compiler  # noqa: E402, F401

import dnnjit.torch  # noqa: E402

slow = pytest.mark.slow


def check_inference(name, model, tolerance=2e-5, batch=2, **options):
    given = models.inputs(name, model, batch)
    with torch.no_grad():
        assert_near(compiled(model, **options)(**given)[0], model(**given)[0], tolerance)
    assert_native()


@pytest.mark.parametrize("name", ["resnet", "gpt2", *(pytest.param(n, marks=slow) for n in ("bert", "vit", "whisper"))])
def test_a_tiny_model_matches_eager(name):
    check_inference(name, models.tiny(name), freeze=name in ("resnet", "gpt2"))


@slow
@pytest.mark.parametrize("name", models.PUBLISHED)
def test_a_published_model_matches_eager(name):
    check_inference(name, models.published(name), 1e-4, batch=1, freeze=name in ("resnet", "gpt2"))


def test_a_bf16_checkpoint():
    check_inference("llama", models.tiny("llama").bfloat16(), 4e-2, freeze=True)


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train()


def check_fine_tuning(name, model, tolerance, rate, realign=False):
    """Twenty steps. Sums in another order can tip a relu, so this is in f64."""
    model = without_dropout(model.double())
    twin = copy.deepcopy(model)
    runs = [(run, torch.optim.SGD(run.parameters(), rate, fused=True)) for run in (compiled(twin), model)]
    for _ in range(20):
        given, losses = models.inputs(name, model, batch=4), []
        for run, optimizer in runs:
            optimizer.zero_grad()
            scores = run(**given)[0].flatten(0, -2)
            losses.append(torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)) % 2))
            losses[-1].backward()
            optimizer.step()
        assert_near(*losses, tolerance)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=tolerance, atol=tolerance)
        if realign:
            twin.load_state_dict(model.state_dict())
    assert_native()


@pytest.mark.parametrize("name", ["resnet", "minilm"])
def test_fine_tuning_a_tiny_model_matches_eager(name):
    check_fine_tuning(name, models.tiny(name), 1e-9, 0.01)


@slow
@pytest.mark.parametrize("name", ["resnet", "minilm"])
def test_fine_tuning_a_published_model_matches_eager(name):
    """On batches this small, ResNet-50 grows any difference a hundredfold a step, even between two eager runs."""
    check_fine_tuning(name, models.published(name), 1e-8, 1e-4, realign=name == "resnet")


@slow
@pytest.mark.parametrize("name", models.TINY)
def test_gradients_in_f32_match_eager(name):
    model = without_dropout(models.tiny(name))
    given, found = models.inputs(name, model), []
    for run in (compiled(model), model):
        y = run(**given)[0]
        gradients = torch.autograd.grad(
            y.sin().sum(), [p for p in model.parameters() if p.requires_grad], allow_unused=True
        )
        found.append(torch.cat([each.flatten() for each in gradients if each is not None]))
    assert_near(*found, 1e-4)
    assert_native()


@slow
def test_training_with_dropout_and_a_loss_is_all_native():
    model = models.tiny("bert").train()
    given, run, losses = models.inputs("bert", model), compiled(model), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(run(**given, labels=given["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert_native()


@pytest.mark.parametrize("cache", ["static", pytest.param("dynamic", marks=slow)])
def test_generate(cache):
    model, prompt = models.tiny("llama"), torch.tensor([[5, 9, 3, 7]])
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    expected = model.generate(prompt, **options)
    model.forward = compiled(model.forward, freeze=True)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert_native()
    assert cache != "static" or [graph.plans for graph in dnnjit.torch.report().graphs] == [1, 1]
