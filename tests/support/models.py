"""Six architectures from `transformers`, tiny and random or as published, each with small inputs."""

import torch
import transformers

PUBLISHED = {
    "resnet": ("ResNetForImageClassification", "microsoft/resnet-50"),
    "minilm": ("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "bert": ("BertForMaskedLM", "google-bert/bert-base-uncased"),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224"),
    "gpt2": ("GPT2LMHeadModel", "openai-community/gpt2"),
    "whisper": ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
}
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
TINY = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "minilm": {**_ENCODER, "vocab_size": 64},
    "bert": {**_ENCODER, "vocab_size": 64},
    "vit": {**_ENCODER, "image_size": 32, "patch_size": 16},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0},
    "llama": {**_ENCODER, "num_key_value_heads": 1, "vocab_size": 64, "initializer_range": 0.3},
    "whisper": {
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in _WHISPER.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        **{"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 64},
    },
}


def tiny(name):
    torch.manual_seed(0)
    kind = getattr(transformers, PUBLISHED[name][0] if name in PUBLISHED else "LlamaForCausalLM")
    return kind(kind.config_class(**TINY[name])).eval()


def published(name):
    kind, repository = PUBLISHED[name]
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()


def inputs(name, model, batch=2, tokens=7):
    config, ids = model.config, torch.randint(1, 64, (batch, tokens))
    if name in ("resnet", "vit"):
        side = getattr(config, "image_size", 32)
        return {"pixel_values": torch.randn(batch, 3, side, side, dtype=model.dtype)}
    if name == "whisper":
        sound = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)
        return {"input_features": sound, "decoder_input_ids": ids}
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}
