"""Tiny random checkpoints, against the transformers models that saved them."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import headwise as hw
from headwise_models import load
from support import DEVICES, logits_check, relative_error
from tiny_models import LLAMA_SIZES, save_random, save_tiny

IDS = torch.tensor(np.random.default_rng(0).integers(1, 256, (2, 20)))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32, "rope_theta": 100.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0], "rope_theta": 100.0}
LONGROPE["original_max_position_embeddings"] = 8
CASES = {
    "gpt2": ("GPT2", {}),
    "gpt2_options": (
        "GPT2",
        {
            "scale_attn_by_inverse_layer_idx": True,
            "n_inner": 20,
            "activation_function": "gelu",
            "tie_word_embeddings": False,
        },
    ),
    "gpt2_unscaled": ("GPT2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "neox": ("GPTNeoX", {"num_attention_heads": 3, "num_key_value_heads": None, "rotary_pct": 0.5}),
    "neox_serial": (
        "GPTNeoX",
        {
            "num_attention_heads": 3,
            "num_key_value_heads": None,
            "use_parallel_residual": False,
            "attention_bias": False,
        },
    ),
    "llama_biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("Llama", {"head_dim": 16, "rope_parameters": LLAMA3 | ORIGINAL}),
    "llama_longrope": ("Llama", {"head_dim": 4, "rope_parameters": LONGROPE}),
    "llama_linear": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
    "mistral": ("Mistral", {"sliding_window": 5}),
    "mistral_no_window": ("Mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2", {}),
    "qwen2_some_windows": ("Qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 8}),
    "qwen3_yarn": ("Qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_tokens(case, tmp_path):
    family, options = CASES[case]
    peer = save_tiny(family, tmp_path, tokenizer=False, **options)
    check, new = logits_check(peer, IDS), peer.generate(IDS[:1], max_new_tokens=10, do_sample=False)[0, 20:]
    for device in DEVICES:
        model = load(tmp_path, device=device)
        check(model.logits(IDS.tolist()))
        assert model.generate(IDS[0].tolist(), max_new_tokens=10).token_ids == new.tolist()


@pytest.mark.parametrize("case", ["gpt2_options", "gpt2_unscaled", "neox", "mistral", "qwen2", "qwen3_yarn"])
@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_every_way_to_relevance_agrees(case, rule, device, tmp_path):
    save_tiny(CASES[case][0], tmp_path, **CASES[case][1])
    model, ids = load(tmp_path, device=device, dtype="float64"), IDS[0].tolist()
    expected = model.explain(ids, exact=hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True, attention=rule)).relevance
    for recompute in (False, True):
        assert relative_error(model.explain(ids, attention=rule, recompute=recompute).relevance, expected) < 1e-9


@pytest.mark.parametrize("family", ["GPT2", "Mistral"])
def test_padded_rows_equal_their_own_runs(family, device, tmp_path):
    peer = save_tiny(family, tmp_path)
    model, real = load(tmp_path, device=device), np.arange(20) >= np.array([[7], [0]])
    logits_check(peer, IDS[:1, 7:])(model.logits(IDS, padding_mask=real)[:1, 7:])


def test_sharded_bfloat16_widens_exactly(tmp_path):
    peer = save_random(transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA_SIZES), tmp_path / "whole")
    peer.to(torch.bfloat16).save_pretrained(tmp_path / "shards", max_shard_size="10KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    widened = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "shards", dtype=torch.float32)
    logits_check(widened, IDS)(load(tmp_path / "shards", device="reference").logits(IDS))
    narrow = load(tmp_path / "shards", device="torch", dtype="bfloat16")
    assert relative_error(narrow.logits(IDS), widened(IDS).logits) < 5e-2
    assert narrow.explain(IDS[0].tolist()).relevance.dtype == np.float32


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 5e5, "type": "linear", "factor": 2.0}},
    ],
)
def test_every_spelling_of_rope_gives_the_same(spelling, tmp_path):
    peer = save_tiny("Llama", tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | spelling), encoding="utf-8-sig", newline="\r\n")
    logits_check(peer, IDS)(load(tmp_path).logits(IDS))


def test_tied_weights_may_be_stored_under_the_heads_name(tmp_path):
    peer = save_tiny("Llama", tmp_path, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    logits_check(peer, IDS)(load(tmp_path).logits(IDS))


@pytest.mark.parametrize("length", [5, 20], ids=["crossing", "beyond"])
@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_a_rope_that_changes_with_the_length_generates_what_whole_runs_give(scaling, length, device, tmp_path):
    context = 8 if scaling is DYNAMIC else 32
    peer = save_tiny("Llama", tmp_path, head_dim=4, max_position_embeddings=context, rope_parameters=scaling)
    model, ids = load(tmp_path, device=device), IDS[:1, :length]
    logits_check(peer, ids)(model.logits(ids))
    new = peer.generate(ids, max_new_tokens=10, no_repeat_ngram_size=1, use_cache=False)[0, length:]
    assert model.generate(ids[0].tolist(), 10, no_repeat_ngram_size=1).token_ids == new.tolist()
