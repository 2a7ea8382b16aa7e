"""Tiny random Gemma and Qwen3-MoE models, against the transformers models that saved them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import headwise as hw
from headwise_models import CheckpointError, evaluate, load
from headwise_models._evaluation.methods import Case, rankers
from headwise_models._evaluation.samples import sample_of
from headwise_models._running.forward import scores
from models.families.autograd_rules import centered, relevance
from support import DEVICES, logits_check, relative_error
from tiny_models import LLAMA_SIZES, save_random, save_tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning:headwise_models")
IDS = np.random.default_rng(0).integers(3, 240, (2, 20))
PROMPT, ANSWER = IDS[0].tolist(), IDS[1, :3].tolist()
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 3, "sliding_window": 6}
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_parameters": ROPES}
EXPERTS = {"head_dim": 8, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}
CASES = {
    # Caps this low bend most scores and logits.
    "gemma2": ("Gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3Text", GEMMA3 | {"attention_bias": True, "tie_word_embeddings": False}),
    "moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "moe_some_dense": ("Qwen3Moe", EXPERTS | SOME_DENSE | {"use_sliding_window": True, "sliding_window": 6}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp(case) for case in CASES}
    return {
        case: (folders[case], save_tiny(family, folders[case], attn_implementation="eager", **options))
        for case, (family, options) in CASES.items()
    }


@pytest.fixture(params=CASES)
def pair(request, saved):
    return saved[request.param]


def copy_with(saved, case, folder, without=(), **changes):
    shutil.copytree(saved[case][0], folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))
    return folder


def test_logits_and_greedy_tokens(pair):
    folder, peer = pair
    check, check_padded = logits_check(peer, IDS), logits_check(peer, IDS[:1, 7:])
    new = peer.generate(torch.tensor([PROMPT[:4]]), max_new_tokens=10, no_repeat_ngram_size=1)[0, 4:]
    real = np.arange(20) >= np.array([[7], [0]])
    for device in DEVICES:
        model = load(folder, device=device)
        check(model.logits(IDS))
        check_padded(model.logits(IDS, padding_mask=real)[:1, 7:])
        assert model.generate(PROMPT[:4], 10, no_repeat_ngram_size=1).token_ids == new.tolist()


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_relevance_is_that_of_autograd_through_the_same_rules(pair, rule):
    folder, peer = pair
    score, expected = relevance(peer, centered(*ANSWER), rule, input_ids=PROMPT + ANSWER[:-1])
    for device in DEVICES:
        e = load(folder, device=device).explain_answer(PROMPT, ANSWER, attention=rule, per_token=False)
        assert relative_error(e.relevance, expected) < 1e-4
        assert e.score == pytest.approx(score, rel=1e-4)


def test_every_way_to_relevance_agrees(pair):
    model = load(pair[0], device="reference", dtype="float64")
    exact = model.explain(PROMPT, exact=hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True))
    for recompute in (False, True):
        e = model.explain(PROMPT, recompute=recompute)
        for name in ("relevance", "layer_relevance", "head_relevance"):
            assert relative_error(getattr(e, name), getattr(exact, name)) < 1e-8


def test_a_capped_logit_and_a_contrast_are_explained_and_conserved(saved):
    folder, peer = saved["gemma2"]
    scores = {"logit": lambda z: z[-1, 5], "contrast": lambda z: z[-1, 5] - z[-1, 9]}
    for kind, options in (("logit", {"score": "logit"}), ("contrast", {"contrast": 9})):
        score, expected = relevance(peer, scores[kind], "cplrp", input_ids=PROMPT)
        e = load(folder).explain(PROMPT, target=5, attention="cplrp", **options)
        assert relative_error(e.relevance, expected) < 1e-4
        assert e.score == pytest.approx(score, rel=1e-4) == e.account.tokens
    assert e.probability == pytest.approx(peer(torch.tensor([PROMPT])).logits[0, -1].softmax(-1)[5].item(), rel=1e-4)


def test_the_evaluation_differentiates_and_scores_through_the_cap(saved):
    peer, model = saved["gemma2"][1], load(saved["gemma2"][0])
    x = peer.model.embed_tokens(torch.tensor([PROMPT])).detach().requires_grad_()
    sample = sample_of(model.pipeline, PROMPT)
    (score,) = scores(model.pipeline, [sample.request])
    (rank,) = rankers([sample], ["gradient_x_input"], None, None, "zero").values()
    score_of = centered(score.target_id)
    (gradient,) = torch.autograd.grad(score_of(peer(inputs_embeds=x).logits[0]), x)
    assert relative_error(rank([Case(sample, score, [0])])[0], (x * gradient)[0].sum(-1)) < 1e-4
    curve = evaluate(model, IDS.tolist(), methods=["attnlrp"], deletion="remove", steps=2).most_first["attnlrp"]
    assert curve[0, -1] == pytest.approx(score_of(peer(torch.tensor([PROMPT[-1:]])).logits[0]).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("case", "without", "older"),
    [
        (
            "gemma2",
            ("rope_parameters", "layer_types"),
            {"rope_theta": 1e4, "hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 6}
            | {"cache_implementation": "hybrid"},
        ),
        (
            "gemma3",
            ("rope_parameters", "layer_types", "_sliding_window_pattern"),
            {"rope_theta": 900, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
            | {"sliding_window_pattern": 3},
        ),
        (
            "moe",
            ("rope_parameters", "num_local_experts"),
            {"rope_theta": 1e4, "rope_scaling": None, "num_experts": 5, "max_window_layers": 48},
        ),
    ],
)
def test_the_keys_of_published_configs_give_the_same(saved, tmp_path, case, without, older):
    model = load(copy_with(saved, case, tmp_path, without, **older))
    logits_check(saved[case][1], IDS)(model.logits(IDS))


def test_gemma_2_runs_without_its_caps(tmp_path):
    peer = save_tiny("Gemma2", tmp_path, **GEMMA, attn_logit_softcapping=None, final_logit_softcapping=None)
    logits_check(peer, IDS)(load(tmp_path).logits(IDS))


@pytest.mark.parametrize("save_original_format", [False, True])
def test_the_text_model_inside_a_multimodal_gemma_3(tmp_path, save_original_format):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=LLAMA_SIZES | GEMMA3, vision_config=vision, mm_tokens_per_image=1)
    kind = transformers.Gemma3ForConditionalGeneration
    peer = save_random(kind, config, tmp_path, save_original_format=save_original_format)
    logits_check(peer, IDS)(load(tmp_path).logits(IDS))


def test_experts_may_be_stored_in_two_tensors(saved, tmp_path):
    peer = saved["moe"][1]
    peer.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    logits_check(peer, IDS)(load(tmp_path).logits(IDS))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gemma2", "final_logit_softcapping", -1),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "layer_types", ["chunked_attention"] * 2),
        ("gemma2", "sliding_window", None),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "rope_parameters", {"rope_theta": 1e4}),
        ("gemma3", "rope_theta", 7.0),
        ("moe", "num_experts_per_tok", 6),
        ("moe", "num_experts", 4),
        ("moe", "mlp_only_layers", "0"),
        ("moe_some_dense", "layer_types", ["full_attention"] * 4),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(saved, tmp_path, case, key, value):
    with pytest.raises(CheckpointError, match=key):
        load(copy_with(saved, case, tmp_path, **{key: value}))
