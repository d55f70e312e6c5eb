"""Generates text with SmolLM2-135M-Instruct on dnnjit: a preallocated KV cache, and one native call for each token.

It needs `pip install ".[examples]"`, and downloads the weights (270 MB) from the Hugging Face hub on its first run.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import PAUSE_SECONDS
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import dnnjit as dj

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
TYPES = ("f32", "bf16", "s8", "s4", "u4")
GROUP = 32  # inputs that share a scale
# The opening of Jane Austen's Pride and Prejudice (1813), which is in the public domain.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, "
    "this truth is so well fixed in the minds of the surrounding families, that he is considered as the rightful "
    'property of some one or other of their daughters. "My dear Mr. Bennet," said his lady to him one day, "have you '
    'heard that Netherfield Park is let at last?" Mr. Bennet replied that he had not. "But it is," returned she; "for'
    ' Mrs. Long has just been here, and she told me all about it." Mr. Bennet made no answer. "Do not you want to '
    'know who has taken it?" cried his wife impatiently. "You want to tell me, and I have no objection to hearing '
    'it." This was invitation enough.'
)


class Layer(NamedTuple):
    attention_norm: Any
    qkv: Any
    projection: Any
    mlp_norm: Any
    gate: Any
    up: Any
    down: Any
    cache: np.ndarray  # (keys and values, heads, capacity, width)


class Llama:
    def __init__(self, model: LlamaForCausalLM, capacity: int, weights: str = "f32", head: str = "f32") -> None:
        config, state = model.config, {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        self.heads, self.shared_heads = config.num_attention_heads, config.num_key_value_heads
        self.width, self.eps = config.head_dim, config.rms_norm_eps

        def linear(*names: str, dtype: str = weights) -> Any:
            """The named layers side by side. PyTorch keeps a weight as (outputs, inputs)."""
            w = np.concatenate([state[f"{name}.weight"] for name in names]).T
            if dtype in ("f32", "bf16"):
                return dj.pack(dj.reorder(w, out_dtype=dtype))
            return dj.pack(dj.quantize(w, dtype, group=GROUP))

        def layer(at: str) -> Layer:
            return Layer(
                dj.pack(state[f"{at}.input_layernorm.weight"]),
                linear(*(f"{at}.self_attn.{name}_proj" for name in "qkv")),
                linear(f"{at}.self_attn.o_proj"),
                dj.pack(state[f"{at}.post_attention_layernorm.weight"]),
                *(linear(f"{at}.mlp.{name}_proj") for name in ("gate", "up", "down")),
                np.zeros((2, self.shared_heads, capacity, self.width), np.float32),
            )

        self.words, self.head = state["model.embed_tokens.weight"], linear("lm_head", dtype=head)
        self.layers = [layer(f"model.layers.{i}") for i in range(config.num_hidden_layers)]
        self.norm = dj.pack(state["model.norm.weight"])
        self.rotations = self._rotations(np.arange(capacity, dtype=np.float32), model.model.rotary_emb.inv_freq.numpy())

        self.token, self.position = np.zeros(1, np.int32), np.zeros(1, np.int32)
        self.choose, self.logits = dj.compile(self._choose), dj.compile(self._logits)

    def _rotations(self, positions: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
        """For each position, what multiplies a head's two halves, and what multiplies them once they are swapped."""
        angles = np.outer(positions, frequencies)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.stack([cos, cos, -sin, sin], 1).reshape(len(positions), 2, 1, 2, -1)

    def _hidden(self, ids: Any, positions: Any) -> Any:
        """Each token's final state. Its keys and values go into the caches at its position."""
        tokens, rotated_heads = len(ids), self.heads + self.shared_heads
        x, rotation, length = dj.gather(self.words, ids), dj.gather(self.rotations, positions), positions[-1] + 1
        for layer in self.layers:
            qkv = dj.rms_norm(x, layer.attention_norm, eps=self.eps) @ layer.qkv
            halves = qkv.reshape(tokens, -1, 2, self.width // 2)[:, :rotated_heads]
            rotated = halves * rotation[:, 0] + halves[:, :, ::-1] * rotation[:, 1]
            q_and_k, v = (y.reshape(tokens, -1, self.width).swapaxes(0, 1) for y in (rotated, qkv))
            keys = dj.scatter(q_and_k[self.heads :], positions, 1, out=layer.cache[0])
            values = dj.scatter(v[rotated_heads:], positions, 1, out=layer.cache[1])
            context = dj.attention(q_and_k[: self.heads], keys, values, causal="bottom_right", key_length=length)
            x = x + context.swapaxes(0, 1).reshape(tokens, -1) @ layer.projection
            normal = dj.rms_norm(x, layer.mlp_norm, eps=self.eps)
            x = x + (dj.eltwise(normal @ layer.gate, "swish") * (normal @ layer.up)) @ layer.down
        return dj.rms_norm(x, self.norm, eps=self.eps)

    def _logits(self, ids: Any, positions: Any) -> Any:
        return self._hidden(ids, positions) @ self.head

    def _choose(self, ids: Any, positions: Any) -> None:
        """Leaves the likeliest next token in `token`, and its position in `position`."""
        dj.argmax(self._hidden(ids, positions)[-1:] @ self.head, -1, out=self.token)
        dj.binary(positions[-1:], 1, "add", out=self.position)

    def generate(self, prompt: list[int]) -> Iterator[int]:
        self.choose(np.int32(prompt), np.arange(len(prompt), dtype=np.int32))
        while True:
            yield int(self.token[0])
            self.choose(self.token, self.position)

    def perplexity(self, ids: list[int]) -> float:
        logs = dj.log_softmax(self.logits(np.int32(ids[:-1]), np.arange(len(ids) - 1, dtype=np.int32)))
        return float(np.exp(-logs[np.arange(len(logs)), ids[1:]].mean()))


@torch.inference_mode()
def eager(model: LlamaForCausalLM, prompt: list[int]) -> Iterator[int]:
    """Greedy decoding in transformers, without the extras of its `generate`."""
    ids, cache = torch.tensor([prompt]), None
    while True:
        result = model(ids, cache=cache, logits_to_keep=1)
        ids, cache = result.logits.argmax(-1), result.cache
        yield int(ids)


def rates(rivals: dict[str, Callable[[], Iterator[int]]], tokens: int, rounds: int = 3) -> str:
    """Each one's median tokens a second after the first token, and how many times as fast as the last the first is."""
    found: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, start in rivals.items():
            time.sleep(PAUSE_SECONDS)
            stream = start()
            next(stream), next(stream)
            began = time.perf_counter()
            found[name].append(len(list(islice(stream, tokens))) / (time.perf_counter() - began))
    medians = [median(samples) for samples in found.values()]
    columns = "   ".join(f"{name} {rate:6.1f} tokens/s" for name, rate in zip(rivals, medians))
    return f"{columns}   {medians[0] / medians[-1]:5.2f}x"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--weights", choices=TYPES, default="f32")
    parser.add_argument("--head", choices=TYPES, help="the last layer's type; s8 where the weights have 4 bits")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--check", action="store_true", help="fail unless transformers gives the same tokens")
    parser.add_argument("--race", action="store_true", help="print tokens a second, beside PyTorch eager's in f32")
    parser.add_argument("--perplexity", action="store_true", help="print it for a short text, beside that of f32")
    parser.add_argument("--explain", action="store_true", help="print the steps that one token takes")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    text = tokenizer.encode(TEXT)
    capacity = max(len(prompt) + options.tokens + 2, len(text))
    head = options.head or ("s8" if options.weights in ("s4", "u4") else options.weights)
    ours, tokens = Llama(model, capacity, options.weights, head), []
    for token in islice(ours.generate(prompt), options.tokens):
        tokens.append(token)
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    print("\n")

    if options.explain:
        print(ours.choose.explain(ours.token, ours.position))
    if options.check:
        if tokens != list(islice(eager(model, prompt), len(tokens))):
            sys.exit("transformers gives other tokens.")
        print(f"All {len(tokens)} tokens are those of transformers.")
    if options.perplexity:
        exact = Llama(model, capacity).perplexity(text)
        print(f"Perplexity of {len(text)} tokens: {ours.perplexity(text):.2f} in {options.weights}, {exact:.2f} in f32")
    if options.race:
        rivals = {"dnnjit": lambda: ours.generate(prompt), "PyTorch": lambda: eager(model, prompt)}
        print(rates(rivals, options.tokens))


if __name__ == "__main__":
    main()
