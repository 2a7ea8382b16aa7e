"""Tiny random checkpoints, made and saved by transformers."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LLAMA_SIZES = {
    "vocab_size": 256,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
GPT2_SIZES = {"vocab_size": 256, "n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 128}


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def save_random(model_class, config, folder, noise=0.2, **save_options):
    """Save a model in which no bias is zero and no norm weight is one, and return it."""
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    model.save_pretrained(folder, **save_options)
    return model


def save_tiny(family, folder, tokenizer=True, **options):
    """`family` is a prefix of transformers' class names, such as "Llama" or "GPT2"."""
    sizes = GPT2_SIZES if family == "GPT2" else LLAMA_SIZES
    config = getattr(transformers, f"{family}Config")(**{**sizes, "bos_token_id": 0, "eos_token_id": 0, **options})
    model = save_random(transformers.AutoModelForCausalLM.from_config, config, folder)
    if tokenizer:
        save_byte_tokenizer(folder)
    return model


def save_byte_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
