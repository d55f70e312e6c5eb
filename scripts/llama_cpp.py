"""llama.cpp's decoding rate on the model of examples/generate.py, at the same bit widths.

It needs `pip install gguf`, and llama.cpp's `llama-quantize` and `llama-bench` on PATH (conda-forge has them).
"""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM

from dnnjit.machine.host import usable_cpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(path: Path) -> None:
    """The weights without a vocabulary, which the benchmark does not need. Nor does it need their rotary order."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(whole := Path(folder, "f32.gguf"))
        for head in ("q8_0", "q4_0"):
            small = Path(folder, f"{head}.gguf")
            subprocess.run(
                ["llama-quantize", "--output-tensor-type", head, whole, small, "q4_0"], capture_output=True, check=True
            )
            command = [
                "llama-bench",
                "-m",
                small,
                "-p",
                "0",
                "-n",
                "64",
                "-d",
                "40",
                "-t",
                str(usable_cpus()),
                "-o",
                "json",
            ]
            (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            print(f"q4_0 with a {head} last layer: {result['avg_ts']:.1f} tokens/s")
