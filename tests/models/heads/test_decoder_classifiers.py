"""Sequence classifiers on the families of decoders, against the transformers models that saved them."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from headwise_models import Add, TextClassifier, load
from models.heads.encoders import relevance, score_of
from support import float32_check, logits_check, relative_error, run_command
from tiny_models import GPT2_SIZES, LLAMA_SIZES, save_byte_tokenizer, save_random, save_tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning:headwise_models")
PAD, IDS = 1, [7, 1, 200, 31, 90]
_LATENT = {"num_key_value_heads": 6, "first_k_dense_replace": 2, "kv_lora_rank": 8, "q_lora_rank": 8}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
_LINEAR = {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4}
_LINEAR |= {"linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
CASES = {
    **{family: {} for family in ("GPT2", "Llama", "Mistral", "Qwen2")},
    "Qwen3": {"head_dim": 8},
    "Qwen3Moe": _EXPERTS,
    "Gemma2": {
        "head_dim": 8,
        "final_logit_softcapping": 0.5,
        "attn_logit_softcapping": None,
    },  # only a word's is capped
    "Gemma3Text": {"head_dim": 8},
    "GPTNeoX": {"rotary_pct": 0.5, "num_key_value_heads": None},
    "DeepseekV2": _LATENT,
    "DeepseekV3": _LATENT,
    "Qwen3_5Text": _LINEAR,
}
RESTATED = list(CASES)[:8]  # the others' rules are checked with their language models


def save(family, folder, pad=PAD):
    sizes = (GPT2_SIZES if family == "GPT2" else LLAMA_SIZES) | {"bos_token_id": 0, "eos_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes | CASES[family], num_labels=3, pad_token_id=pad)
    peer = save_random(getattr(transformers, f"{family}ForSequenceClassification"), config, folder)
    save_byte_tokenizer(folder)
    return peer


@pytest.mark.parametrize("family", CASES)
def test_logits_and_relevance_are_those_of_transformers(family, tmp_path):
    peer, ids = save(family, tmp_path), torch.tensor([IDS, [*IDS[:3], PAD, PAD], [PAD] * 5])
    model = load(tmp_path, expect=TextClassifier)
    check = logits_check(peer, ids)
    check(model.logits(ids))
    check(load(peer).logits(ids))
    short, e = model.explain_batch([IDS[:3], IDS])
    assert relative_error(short.relevance, model.explain(IDS[:3], recompute=True).relevance) < 1e-4
    assert e.score == pytest.approx(score_of(e, peer(ids[:1]).logits[0]).item(), rel=1e-4)
    if family in RESTATED:
        assert relative_error(e.relevance, relevance(peer, lambda: score_of(e, peer(ids[:1]).logits[0]))[1]) < 1e-4


def test_without_a_pad_token_the_last_real_token_is_read(tmp_path, device):
    peer, real = save("GPT2", tmp_path, None), np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]], bool)
    check = float32_check(peer, lambda model: torch.cat([model(torch.tensor([r])).logits for r in (IDS[:3], IDS[2:])]))
    check(load(tmp_path, device=device).logits([IDS, IDS], padding_mask=real))


def test_the_command_an_edit_and_the_lens(tmp_path):
    peer, push = save("Llama", tmp_path), torch.linspace(-1, 1, 24)
    model, e = load(tmp_path), json.loads(run_command("explain", tmp_path, "good", "--pair=bad", "--json").stdout)
    assert (e["tokens"], e["segments"]) == (list("goodbad"), [0] * 4 + [1] * 3)
    logits = peer(torch.tensor([e["token_ids"]])).logits.detach()
    assert e["probability"] == pytest.approx(logits.softmax(-1).max().item(), rel=1e-5)
    assert relative_error(model.lens("goodbad")[-1].logits, logits[0]) < 1e-5
    with peer.model.layers[0].register_forward_hook(lambda module, inputs, y: y + push):
        expected = peer(torch.tensor([IDS])).logits.detach()
    assert relative_error(model.run(IDS, edit=Add("layers.0.output", push)).logits, expected) < 1e-5


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_makes_a_classifier_of_a_language_model(tmp_path, tied):
    save_tiny("Llama", tmp_path / "base", tie_word_embeddings=tied)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj", "embed_tokens"], init_lora_weights=False)
    tuned = peft.get_peft_model(base, config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = tuned(torch.tensor([IDS])).logits.detach()
    for model in (load(tmp_path / "adapter"), load(tuned)):
        assert relative_error(model.logits([IDS]), expected) < 1e-5
