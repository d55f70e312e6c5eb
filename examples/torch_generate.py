"""Generates text with a model of `transformers`, compiled by dnnjit.

python examples/torch_generate.py "Why is the sky blue?" --weights s8
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dnnjit.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", help="quantize them: s8, s4, ...")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()

    tokenizer, model = (kind.from_pretrained(arguments.model) for kind in (AutoTokenizer, AutoModelForCausalLM))
    text = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt")

    # `generate` calls the model's own `forward`, so it is that which must be compiled.
    options = {"freeze": True, "weights": arguments.weights}
    model.forward = torch.compile(model.forward, backend="dnnjit", options=options, dynamic=False)
    # A static cache keeps its size, so every token after the first runs the same program.
    tokens = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False, cache_implementation="static")

    print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
    print(dnnjit.torch.report())


if __name__ == "__main__":
    main()
