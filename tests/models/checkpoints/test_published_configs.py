"""Configs with the keys that published checkpoints and older transformers write. Only the sizes are made tiny."""

import json

import numpy as np
import pytest
import transformers

from headwise_models import load
from support import logits_check
from tiny_models import GPT2_SIZES, LLAMA_SIZES, save_random

IDS = np.random.default_rng(0).integers(0, 256, (1, 40))
COMMON = LLAMA_SIZES | {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_cache": True,
}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
MISTRAL = COMMON | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
QWEN2 = COMMON | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "attention_dropout": 0.0}
QWEN2 |= {"max_window_layers": 1, "rope_theta": 1e6, "sliding_window": 8, "use_sliding_window": False}
QWEN3 = QWEN2 | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "attention_bias": False, "head_dim": 8}
GPT2 = GPT2_SIZES | {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0}
LLAMA3_ROPE = {
    "factor": 32.0,
    "high_freq_factor": 4.0,
    "low_freq_factor": 1.0,
    "original_max_position_embeddings": 32,
    "rope_type": "llama3",
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# Some versions of transformers write out every default of their base class.
BASE_DEFAULTS = {
    "_name_or_path": "out/checkpoint-500",
    "_attn_implementation_autoset": True,
    "add_cross_attention": False,
    "bad_words_ids": None,
    "chunk_size_feed_forward": 0,
    "diversity_penalty": 0.0,
    "do_sample": False,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
    "is_decoder": False,
    "is_encoder_decoder": False,
    "length_penalty": 1.0,
    "max_length": 20,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "pruned_heads": {},
    "remove_invalid_values": False,
    "repetition_penalty": 1.0,
    "return_dict": True,
    "tie_encoder_decoder": False,
    "top_k": 50,
    "torchscript": False,
    "typical_p": 1.0,
    "use_bfloat16": False,
}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


CONFIGS = {
    "llama 1": without(LLAMA, "num_key_value_heads") | {"max_sequence_length": 128, "pad_token_id": 0},
    "tinyllama": LLAMA | {"attention_bias": False, "pretraining_tp": 1, "rope_scaling": None, "rope_theta": 10000.0},
    "code llama": LLAMA | {"rope_theta": 1000000, "rope_scaling": None},
    "deepseek coder": LLAMA | {"rope_theta": 100000, "rope_scaling": {"factor": 4.0, "type": "linear"}},
    "llama 3.2": LLAMA
    | {"eos_token_id": [2, 8, 9], "head_dim": 4, "mlp_bias": False, "tie_word_embeddings": True}
    | {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500000.0, "unsloth_fixed": True},
    "smollm2": LLAMA | {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}},
    "mistral 0.1": MISTRAL | {"rope_theta": 10000.0, "sliding_window": 8},
    "mistral 0.3": MISTRAL | {"rope_theta": 1e6, "sliding_window": None, "attention_dropout": 0.0},
    "mistral nemo": MISTRAL | {"rope_theta": 1e6, "sliding_window": None, "head_dim": 8},
    "ministral": MISTRAL | {"head_dim": 8, "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2.5": QWEN2 | {"use_mrope": False, "tie_word_embeddings": True},
    "qwen2.5 with yarn": QWEN2
    | {"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 128, "type": "yarn"}},
    "qwen2.5 saved again": QWEN2 | {"sliding_window": None, "layer_types": ["full_attention"] * 2, "dtype": "float32"},
    "qwen3": QWEN3 | {"rope_scaling": None, "sliding_window": None},
    "deepseek r1 on qwen3": QWEN3 | {"rope_scaling": YARN | {"attn_factor": 0.878}},
    "every default": LLAMA | BASE_DEFAULTS,
    "gpt2 of 2020": GPT2 | BASE_DEFAULTS | {"n_ctx": 128, "_num_labels": 2, "num_labels": 2, "output_past": True},
    "gpt2 tuned for chat": GPT2 | {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2, "is_decoder": True},
}


@pytest.mark.filterwarnings("error::UserWarning:headwise_models")
@pytest.mark.parametrize("name", CONFIGS)
def test_it_loads_without_a_warning_and_equals_transformers(name, tmp_path):
    text = json.dumps(CONFIGS[name], indent=2)
    (tmp_path / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(tmp_path, dtype="float32")
    peer = save_random(transformers.AutoModelForCausalLM.from_config, config, tmp_path)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    logits_check(peer, IDS)(load(tmp_path).logits(IDS))
