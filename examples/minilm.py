"""Embeds sentences with all-MiniLM-L6-v2 as one native call, checks them against transformers, and times both.

It needs `pip install ".[examples]"`, and downloads the weights (90 MB) from the Hugging Face hub on its first run.
"""

import sys
from functools import partial

import numpy as np
import torch
from timing import race
from transformer import Affine, EncoderBlock, Weights
from transformers import AutoModel, AutoTokenizer, BertModel, logging

import dnnjit as dj

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4
TOKENS = (16, 128)
SENTENCES = [
    "The cat sleeps on the sofa.",
    "A kitten is taking a nap on the couch in the afternoon sun.",
    "Interest rates rose again.",
    "The central bank made borrowing more expensive for the third time this year.",
]


class MiniLM:
    def __init__(self, model: BertModel) -> None:
        config, state = model.config, {name: tensor.numpy() for name, tensor in model.state_dict().items()}

        def affine(*names: str) -> Affine:
            """The named layers side by side. PyTorch keeps a weight as (outputs, inputs)."""
            return Affine(*(np.concatenate([state[f"{name}.{part}"] for name in names]).T for part in Affine._fields))

        def block(at: str) -> EncoderBlock:
            weights = Weights(
                heads=config.num_attention_heads,
                eps=config.layer_norm_eps,
                activation="gelu_erf",
                qkv=affine(*(f"{at}.attention.self.{name}" for name in ("query", "key", "value"))),
                projection=affine(f"{at}.attention.output.dense"),
                attention_norm=affine(f"{at}.attention.output.LayerNorm"),
                up=affine(f"{at}.intermediate.dense"),
                down=affine(f"{at}.output.dense"),
                output_norm=affine(f"{at}.output.LayerNorm"),
            )
            return EncoderBlock(weights)

        words, positions, types = (
            state[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
        )
        self.words, self.positions = words, positions + types[0]
        self.norm, self.eps = affine("embeddings.LayerNorm"), config.layer_norm_eps
        self.blocks = [block(f"encoder.layer.{i}") for i in range(config.num_hidden_layers)]

    def __call__(self, ids: np.ndarray, present: np.ndarray) -> np.ndarray:
        """The mean of each sentence's tokens, at unit length. `present` is 0 for padding."""
        x = dj.layer_norm(dj.gather(self.words, ids) + self.positions[: ids.shape[1]], *self.norm, eps=self.eps)
        present = dj.cast(present, "f32")[:, None]
        mask = present[:, None] > 0
        for block in self.blocks:
            x = block(x, mask)
        return dj.rms_norm(dj.matmul(present, x)[:, 0], x.shape[-1] ** -0.5, eps=0)


@torch.inference_mode()
def reference(model: BertModel, ids: np.ndarray, present: np.ndarray) -> np.ndarray:
    mask = torch.from_numpy(present)
    x = model(input_ids=torch.from_numpy(ids), attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((x * mask[..., None]).sum(1)).numpy()


def main(bursts: int = 7) -> None:
    logging.set_verbosity_error()  # it would report the pooler's weights, which sentence embeddings do not use
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    ours, theirs = dj.compile(MiniLM(model.eval())), partial(reference, model)

    def checked(texts: list[str], **options: object) -> tuple[tuple[np.ndarray, np.ndarray], str]:
        encoded = tokenizer(texts, return_tensors="np", **options)
        inputs = encoded["input_ids"], encoded["attention_mask"]
        error = abs(ours(*inputs) - theirs(*inputs)).max()
        if not error < TOLERANCE:
            sys.exit(f"The embeddings are {error:.1e} away from those of transformers.")
        return inputs, f"matches transformers within {error:.0e}"

    inputs, verdict = checked(SENTENCES, padding=True)
    embeddings = ours(*inputs)
    print(f"{MODEL} {verdict}. Similarities:\n")
    for sentence, row in zip(SENTENCES, dj.inner_product(embeddings, embeddings)):
        print(*(f"{value:5.2f}" for value in row), "", sentence)
    print()
    for tokens in TOKENS:
        inputs, verdict = checked([" ".join(SENTENCES * 4)], truncation=True, max_length=tokens)
        times = race({"dnnjit": partial(ours, *inputs), "PyTorch": partial(theirs, *inputs)}, bursts)
        print(f"{tokens:4} tokens   {times}   {verdict}")


if __name__ == "__main__":
    main()
