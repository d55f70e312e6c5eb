"""Classifies a picture with ResNet-50 as one native call, checks the logits against transformers, and times both.

Usage: python resnet.py [picture]. It needs `pip install ".[examples]"`, and downloads the weights (100 MB) from the
Hugging Face hub on its first run.
"""

import sys
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from timing import race
from transformers import ResNetForImageClassification

import dnnjit as dj

MODEL = "microsoft/resnet-50"
TOLERANCE = 1e-3
SIZE, CROP = 224, 0.875
MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Conv:
    """A convolution with the batch norm that follows it folded into its weights."""

    def __init__(self, layer: torch.nn.Module) -> None:
        conv, norm = layer.convolution, layer.normalization
        gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
        self.w = dj.pack((conv.weight * gain[:, None, None, None]).numpy())
        self.bias = (norm.bias - norm.running_mean * gain).numpy()
        self.stride, self.padding = conv.stride, conv.padding

    def __call__(self, x: np.ndarray, *post_ops: object) -> np.ndarray:
        return dj.conv(x, self.w, self.bias, stride=self.stride, padding=self.padding, post_ops=post_ops)


class Bottleneck:
    def __init__(self, block: torch.nn.Module) -> None:
        self.narrow, self.middle, self.widen = map(Conv, block.layer)
        self.shortcut = None if isinstance(block.shortcut, torch.nn.Identity) else Conv(block.shortcut)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        residual = self.shortcut(x) if self.shortcut else x
        return self.widen(self.middle(self.narrow(x, "relu"), "relu"), ("add", residual), "relu")


class ResNet:
    def __init__(self, model: ResNetForImageClassification) -> None:
        self.stem = Conv(model.resnet.embedder.embedder)
        self.blocks = [Bottleneck(block) for stage in model.resnet.encoder.stages for block in stage.layers]
        self.w, self.bias = dj.pack(model.classifier[1].weight.numpy()), model.classifier[1].bias.numpy()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The logits. Each result keeps the layout of `x`."""
        x = dj.pool(self.stem(x, "relu"), "max", 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return dj.inner_product(dj.pool(x, "avg_exclude_padding", None)[:, :, 0, 0], self.w, self.bias)


@torch.inference_mode()
def reference(model: ResNetForImageClassification, x: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(x)).logits.numpy()


def pixels(picture: Image.Image) -> np.ndarray:
    """The picture's centre as the model was trained to see it: shaped (1, 3, SIZE, SIZE), with channels last."""
    centre = ImageOps.fit(picture.convert("RGB"), (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return ((np.asarray(centre, np.float32) / 255 - MEAN) / SPREAD)[None].transpose(0, 3, 1, 2)


def main(path: str | None = None, bursts: int = 7) -> None:
    x = pixels(Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg")))
    model = ResNetForImageClassification.from_pretrained(MODEL).eval().requires_grad_(False)
    ours, theirs = (
        partial(dj.compile(ResNet(model)), x),
        partial(reference, model.to(memory_format=torch.channels_last), x),
    )
    logits = ours()
    error = abs(logits - theirs()).max()
    if not error < TOLERANCE:
        sys.exit(f"The logits are {error:.1e} away from those of transformers.")

    print(f"{MODEL} matches transformers within {error:.0e}. It sees:\n")
    chances = dj.softmax(logits[0])
    for label in np.argsort(-chances)[:5]:
        print(f"{chances[label]:6.1%}  {model.config.id2label[label]}")
    print(f"\n{SIZE}x{SIZE}, channels last   {race({'dnnjit': ours, 'PyTorch': theirs}, bursts)}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
