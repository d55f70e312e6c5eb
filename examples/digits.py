"""Trains a small CNN and an LSTM on scikit-learn's digits with dnnjit alone, and runs the same loops in PyTorch.

A whole step (forward pass, gradients and Adam's update) is one compiled function, so it is one native call.

    python examples/digits.py [loss.png]
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import dnnjit as dj

BATCH, HELD_OUT, CLASSES = 32, 357, 10
FIRST_DECAY, SECOND_DECAY, EPS = 0.9, 0.999, 1e-8  # Adam's
SMOOTHING = 0.1  # the share of each target that is spread over all classes
HIDDEN = 64

Arrays = list[Any]
Step = Callable[[np.ndarray, np.ndarray, float], float]  # from images, targets and a learning rate to the loss
Pullback = Callable[[Any], Arrays]


def cnn(weights: Arrays, images: Any) -> tuple[Any, Pullback]:
    """The scores, and the function from their gradient to the weights'."""
    w1, b1, w2, b2, w3, b3 = weights
    x = images.reshape(-1, 8, 8, 1).transpose(0, 3, 1, 2)
    x, first = dj.vjp(dj.conv, x, w1, b1, padding=1, post_ops=["relu"], wrt=(1, 2))
    x, second = dj.vjp(dj.conv, x, w2, b2, padding=1, post_ops=["relu"])
    x, pool = dj.vjp(dj.pool, x, "max", 2)
    scores, last = dj.vjp(dj.inner_product, x, w3, b3)

    def back(d_scores: Any) -> Arrays:
        dx, dw3, db3 = last(d_scores)
        dx, dw2, db2 = second(*pool(dx))
        return [*first(dx), dw2, db2, dw3, db3]

    return scores, back


def lstm(weights: Arrays, images: Any) -> tuple[Any, Pullback]:
    """It reads an image row by row, and its last state gives the scores."""
    w_layer, w_iter, bias, w, b = weights
    (_, h, _), recur = dj.vjp(dj.rnn, images.transpose(1, 0, 2), w_layer, w_iter, bias, cell="lstm", wrt=(1, 2, 3))
    scores, last = dj.vjp(dj.inner_product, h[0, 0], w, b)

    def back(d_scores: Any) -> Arrays:
        dh, dw, db = last(d_scores)
        return [*recur((None, dh.reshape(h.shape), None)), dw, db]

    return scores, back


def torch_cnn(weights: Arrays) -> tuple[Arrays, Callable[[Any], Any]]:
    import torch
    from torch.nn import functional

    w1, b1, w2, b2, w3, b3 = leaves = [torch.tensor(array, requires_grad=True) for array in weights]

    def scores(images: Any) -> Any:
        x = functional.conv2d(images[:, None], w1, b1, padding=1).relu()
        x = functional.max_pool2d(functional.conv2d(x, w2, b2, padding=1).relu(), 2)
        return functional.linear(x.flatten(1), w3.flatten(1), b3)

    return leaves, scores


def torch_lstm(weights: Arrays) -> tuple[Arrays, Callable[[Any], Any]]:
    import torch

    cell, (w, b) = torch.nn.LSTM(8, HIDDEN), (torch.tensor(array, requires_grad=True) for array in weights[3:])
    own = [cell.weight_ih_l0, cell.weight_hh_l0, cell.bias_ih_l0]
    for parameter, array in zip(own, weights):
        parameter.data.copy_(torch.tensor(array.reshape(-1, 4 * HIDDEN).T).squeeze(1))
    cell.bias_hh_l0.requires_grad_(False).zero_()
    return [*own, w, b], lambda images: torch.nn.functional.linear(cell(images.transpose(0, 1))[1][0][0], w, b)


@dataclass(frozen=True)
class Model:
    name: str
    forward: Callable[[Arrays, Any], tuple[Any, Pullback]]
    in_torch: Callable[[Arrays], tuple[Arrays, Callable[[Any], Any]]]
    weights: list[tuple[tuple[int, ...], int]]  # each one's shape, and the number of inputs that sets its first size
    epochs: int
    rate: float

    def initial(self) -> Arrays:
        random = np.random.default_rng(0)
        return [(random.uniform(-1, 1, shape) / math.sqrt(inputs)).astype(np.float32) for shape, inputs in self.weights]


CNN_WEIGHTS = [((16, 1, 3, 3), 9), ((16,), 9), ((32, 16, 3, 3), 144), ((32,), 144), ((10, 32, 4, 4), 512), ((10,), 512)]
LSTM_SHAPES = [(1, 1, 8, 4, HIDDEN), (1, 1, HIDDEN, 4, HIDDEN), (1, 1, 4, HIDDEN), (10, HIDDEN), (10,)]
MODELS = [
    Model("CNN", cnn, torch_cnn, CNN_WEIGHTS, epochs=10, rate=0.01),
    Model("LSTM", lstm, torch_lstm, [(shape, HIDDEN) for shape in LSTM_SHAPES], epochs=20, rate=0.02),
]


def adam(weight: Any, gradient: Any, mean: Any, square: Any, step: Any) -> None:
    dj.sum([mean, gradient], [FIRST_DECAY, 1 - FIRST_DECAY], out=mean)
    dj.eltwise(gradient, "square", post_ops=[("linear", 1 - SECOND_DECAY), ("sum", SECOND_DECAY)], out=square)
    deviation = dj.eltwise(square, "sqrt", post_ops=[("linear", 1, EPS)])
    dj.binary(weight, mean / deviation * step, "sub", out=weight)


def with_dnnjit(model: Model) -> tuple[Step, Callable[[np.ndarray], np.ndarray]]:
    """The training step and the classifier, from new weights."""
    weights, count = model.initial(), 0
    means, squares = ([np.zeros_like(array) for array in weights] for _ in range(2))
    size = np.zeros((), np.float32)  # an array, so that a new value is no new signature

    @dj.compile
    def update(images: Any, targets: Any) -> Any:
        scores, back = model.forward(weights, images)
        logs, to_scores = dj.vjp(dj.log_softmax, scores)
        d_logs = targets * (-1 / BATCH)
        for arrays in zip(weights, back(*to_scores(d_logs)), means, squares, strict=True):
            adam(*arrays, size)
        return dj.reduce(logs * d_logs, "sum")

    def step(images: np.ndarray, targets: np.ndarray, rate: float) -> float:
        nonlocal count
        count += 1
        size[...] = rate * math.sqrt(1 - SECOND_DECAY**count) / (1 - FIRST_DECAY**count)
        return float(update(images, targets))

    return step, lambda images: dj.argmax(model.forward(weights, images)[0], 1)


def with_torch(model: Model) -> tuple[Step, Callable[[np.ndarray], np.ndarray]]:
    import torch

    weights, scores = model.in_torch(model.initial())
    optimizer = torch.optim.Adam(weights, betas=(FIRST_DECAY, SECOND_DECAY), eps=EPS, fused=True)

    def step(images: np.ndarray, targets: np.ndarray, rate: float) -> float:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(scores(torch.from_numpy(images)), torch.from_numpy(targets))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, lambda images: scores(torch.from_numpy(images)).argmax(1).numpy()


def batches(count: int, epoch: int) -> Iterator[np.ndarray]:
    yield from np.random.default_rng(epoch).permutation(count)[: count // BATCH * BATCH].reshape(-1, BATCH)


def train(
    model: Model, library: str, step: Step, images: np.ndarray, labels: np.ndarray
) -> tuple[list[float], float, float]:
    """Each step's loss, the seconds of the first step, which compiles or warms up, and those of all the others."""
    targets = np.eye(CLASSES, dtype=np.float32)[labels] * (1 - SMOOTHING) + SMOOTHING / CLASSES
    losses, seconds = [], []
    for epoch in track(range(model.epochs), f"{model.name} in {library}", transient=True):
        for rows in batches(len(images), epoch):
            rate, start = model.rate * (1 - epoch / model.epochs), time.perf_counter()
            losses.append(step(images[rows], targets[rows], rate))
            seconds.append(time.perf_counter() - start)
    return losses, seconds[0], sum(seconds[1:])


def plot(curves: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(losses, ":" if "PyTorch" in name else "-", label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="cross-entropy with smoothed labels", title="Training on digits")
    axes.legend()
    figure.savefig(path, dpi=120)


def main(path: str = "digits_loss.png", libraries: tuple[str, ...] = ("dnnjit", "PyTorch")) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] / 16).astype(np.float32), digits.target[order]
    curves, setups = {}, {"dnnjit": with_dnnjit, "PyTorch": with_torch}
    for model in MODELS:
        for library in libraries:
            step, classify = setups[library](model)
            curves[f"{model.name} in {library}"], first, rest = train(
                model, library, step, images[HELD_OUT:], labels[HELD_OUT:]
            )
            accuracy = np.mean(classify(images[:HELD_OUT]) == labels[:HELD_OUT])
            times = f"first step {first:.2f} s   the rest {rest:.3f} s"
            print(f"{model.name:4} in {library:7}   held-out accuracy {accuracy:.1%}   {times}")
            assert accuracy > 0.97, "the model has not learned the digits"
    plot(curves, path)
    print(f"the losses are plotted in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
