"""Long generations, whose steps are replayed or run module by module, against transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from headwise_models import Set, load
from headwise_models._engines import native_generation
from headwise_numpy._backend import NumpyBackend
from headwise_numpy._program import Program
from support import float32_check, relative_error
from tiny_models import save_random

STEPS, PROMPT = 48, [5, 9, 200, 31, 77, 140, 8]
SIZES = {"vocab_size": 300, "hidden_size": 528, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 128}
HEADS = SIZES | {"head_dim": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0}
ROPE = {"rope_theta": 1e4, "original_max_position_embeddings": 16}
LATENT = SIZES | {"num_key_value_heads": 6, "kv_lora_rank": 128, "q_lora_rank": 160, "first_k_dense_replace": 1}
LATENT |= {"qk_nope_head_dim": 56, "qk_rope_head_dim": 16, "v_head_dim": 40, "moe_intermediate_size": 128}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
RECURRENT = HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
RECURRENT |= {"linear_num_value_heads": 6, "linear_key_head_dim": 64, "linear_value_head_dim": 32}
FAMILIES = {
    "GPT2": {"vocab_size": 300, "n_embd": 264, "n_head": 3, "n_layer": 2, "n_positions": 128},
    "Llama": HEADS | {"attention_bias": True, "mlp_bias": True, "rope_parameters": ROPE | LLAMA3},
    "Mistral": HEADS | {"sliding_window": 20},
    "Qwen2": HEADS | {"tie_word_embeddings": True, "rope_parameters": ROPE | YARN},
    "Qwen3": HEADS | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "Qwen3_5Text": RECURRENT,
    "DeepseekV2": LATENT,
    "DeepseekV3": LATENT | {"rope_parameters": ROPE | YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
}


NOT_REPLAYED = ("Qwen3_5Text", "DeepseekV2", "DeepseekV3")


def counted(owner, name, calls):
    kernel = getattr(owner, name)

    def call(*arguments):
        calls[name] += 1
        return kernel(*arguments)

    return call


@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_equals_transformers(family, tmp_path, monkeypatch):
    options = FAMILIES[family]
    config = getattr(transformers, f"{family}Config")(bos_token_id=None, eos_token_id=None, **options)
    peer = save_random(transformers.AutoModelForCausalLM.from_config, config, tmp_path, noise=0.05)
    calls, logits, on_host = Counter(), [], native_generation.finite_on_host
    monkeypatch.setattr(Program, "__call__", counted(Program, "__call__", calls))
    monkeypatch.setattr(
        native_generation, "finite_on_host", lambda *given: logits.append(on_host(*given)) or logits[-1]
    )

    options = {"do_sample": False, "return_dict_in_generate": True, "no_repeat_ngram_size": 1}
    expected = peer.generate(torch.tensor([PROMPT]), max_new_tokens=STEPS, **options)
    check_logits = float32_check(peer, lambda model: model(expected.sequences[:, :-1]).logits[0, len(PROMPT) - 1 :])

    def check(device):
        calls.clear(), logits.clear()
        found = load(tmp_path, device=device).generate(PROMPT, STEPS, no_repeat_ngram_size=1).token_ids
        assert found == expected.sequences[0, len(PROMPT) :].tolist()
        check_logits(np.concatenate(logits)[:, 0])

    if family not in NOT_REPLAYED:
        check("torch")
        check("numpy")
        assert calls["__call__"] >= STEPS - 6  # all but the prompt, the recording, and the steps at which a cache grows
        monkeypatch.setattr(NumpyBackend, "replay", lambda *_: None)
    check("numpy")
    assert not calls


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_keeps_float32_activations_in_every_family(family, tmp_path):
    config = getattr(transformers, f"{family}Config")(bos_token_id=None, eos_token_id=None, **FAMILIES[family])
    save_random(lambda c: transformers.AutoModelForCausalLM.from_config(c).bfloat16(), config, tmp_path, noise=0.01)
    half, full = (load(tmp_path, device="numpy", dtype=dtype) for dtype in ("bfloat16", "float32"))
    assert half.logits([PROMPT]).dtype == np.float32
    assert 1e-5 < relative_error(half.logits([PROMPT]), full.logits([PROMPT])) < 2e-2
    for options in ({}, {"recompute": True}, {"edit": Set("layers.0.output", 0.5, tokens=[1])}):
        assert relative_error(*(model.explain(PROMPT, target=3, **options).relevance for model in (half, full))) < 4e-2
    tokens = half.generate(PROMPT, 4).token_ids
    logits = full.logits([PROMPT + tokens])[0, -5:-1]
    assert (logits.max(-1) - logits[range(4), tokens]).max() < 2e-2 * np.abs(logits).max()
