"""DeepSeek-V2 and V3 on tiny random checkpoints, against transformers and against a restatement of the rules."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import headwise as hw
from core.latent import restated
from headwise.ops import Keep, Pass, Tape
from headwise_models import CheckpointError, load
from headwise_models._networks.experts import Routing
from support import cached_logits, logits_check, relative_error, run_command
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random

SIZES = {
    **LLAMA_SIZES,
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-6,
    "kv_lora_rank": 14,
    "q_lora_rank": 9,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 8,
    "v_head_dim": 3,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 10,
    "n_group": 4,
    "topk_group": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "v2 dense": ("V2", {"first_k_dense_replace": 3, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "v2 lite": ("V2", {"q_lora_rank": None, "rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707}}),
    "v2 groups": ("V2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0, "attention_bias": True}),
    "v2 other": (
        "V2",
        {"norm_topk_prob": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_parameters": YARN},
    ),
    "v3": ("V3", {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707}}),
    "v3 dense": ("V3", {"first_k_dense_replace": 3, "rope_interleave": False, "q_lora_rank": None}),
    "v3 one group": ("V3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 0}),
    "v3 unshared": ("V3", {"n_shared_experts": 0, "num_experts_per_tok": 1}),
}
RESTATED = ["v2 lite", "v2 groups", "v3", "v3 one group"]
IDS = np.random.default_rng(0).integers(3, 256, (2, 19))
PROMPT = IDS[0, :9].tolist()


def build(config):
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer += 0.3 * torch.randn_like(buffer)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def get(variant):
        if variant not in made:
            version, options = VARIANTS[variant]
            config = getattr(transformers, f"Deepseek{version}Config")(**copy.deepcopy({**SIZES, **options}))
            folder = tmp_path_factory.mktemp("deepseek")
            made[variant] = folder, save_random(build, config, folder)
            save_byte_tokenizer(folder)
        return made[variant]

    return get


@pytest.fixture
def edited(saved, tmp_path):
    def edit(variant, without=(), tensors=lambda found: found, **options):
        folder = shutil.copytree(saved(variant)[0], tmp_path / "edited")
        config = {**json.loads((folder / "config.json").read_text()), **options}
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without}))
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
        return folder

    return edit


def their_logits(peer, ids=IDS):
    with torch.no_grad():
        return peer(torch.tensor(ids)).logits


@pytest.mark.filterwarnings("error:ignoring config options")
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_cached_generation_equal_transformers(saved, variant, device):
    folder, peer = saved(variant)
    model, expected = load(folder, device=device), their_logits(peer).numpy()
    assert np.abs(hw.to_numpy(model.logits(IDS)) - expected).max() < 1e-4

    caches = model.pipeline.engine.network.new_caches()
    steps = [cached_logits(model, part, caches) for part in np.split(IDS, [6, 7, 8, 15], axis=1)]
    assert np.abs(np.concatenate(steps, axis=1) - expected).max() < 1e-4
    assert caches[0].nbytes == IDS.size * (14 + 8) * 4

    theirs = peer.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert model.generate(PROMPT, 8, stop_at_eos=False).token_ids == theirs[0, len(PROMPT) :].tolist()


def test_experts_stored_one_by_one_and_packed_load_alike(saved, tmp_path):
    folder, peer = saved("v3")
    peer.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in load_file(folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert relative_error(load(tmp_path).logits(IDS), load(folder).logits(IDS)) < 1e-6


@pytest.mark.filterwarnings("error:ignoring config options")
def test_a_checkpoint_as_deepseek_publishes_it(saved, edited):
    drafting = {f"model.layers.3.{name}.weight": np.ones(2, np.float32) for name in ("eh_proj", "mlp.gate", "enorm")}
    folder = edited(
        "v3",
        without=("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"),
        tensors=lambda found: found | drafting,
        rope_theta=10000,
        rope_scaling={"type": "yarn", "factor": 40, "original_max_position_embeddings": 16, "beta_fast": 32}
        | {"beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.707},
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
        ep_size=1,
        aux_loss_alpha=0.001,
        seq_aux=True,
        num_nextn_predict_layers=1,
    )
    logits_check(saved("v3")[1], IDS)(load(folder).logits(IDS))


@pytest.mark.parametrize("variant", ["v2 groups", "v3"])
def test_each_row_of_a_padded_batch_equals_its_own_run(saved, variant, device):
    folder, peer = saved(variant)
    real = np.ones(IDS.shape, bool)
    real[0, :4] = real[1, 5:8] = real[1, -2:] = False
    logits = hw.to_numpy(load(folder, device=device).logits(IDS, padding_mask=real))
    for row, ids, kept in zip(logits, IDS, real, strict=True):
        assert relative_error(row[kept], their_logits(peer, ids[kept][None])[0]) < 1e-5


@pytest.mark.parametrize("variant", ["v2 groups", "v3"])
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"exact": hw.LRPConfig()}])
def test_each_explanation_of_a_padded_batch_equals_its_own(saved, variant, options):
    model, prompts = load(saved(variant)[0], dtype="float64"), [PROMPT, PROMPT[5:], PROMPT[:1]]
    for prompt, found in zip(prompts, model.explain_batch(prompts, **options), strict=True):
        alone = model.explain(prompt, **options)
        assert found.head_relevance.shape == (3, 6)
        assert relative_error(found.relevance, alone.relevance) < 1e-9
        assert relative_error(found.head_relevance, alone.head_relevance) < 1e-9


def test_attention_maps_equal_transformers(saved):
    folder, peer = saved("v3")
    peer = copy.deepcopy(peer)
    peer.set_attn_implementation("eager")
    expected = peer(torch.tensor([PROMPT]), output_attentions=True).attentions
    for found, theirs in zip(load(folder).explain(PROMPT, attention_maps=True).attention_maps, expected, strict=True):
        assert relative_error(found, theirs[0]) < 1e-5


def test_experts_need_only_the_array_api(saved):
    results = []
    for device in ("example", "reference"):
        model = load(saved("v3")[0], device=device, dtype="float64")
        explanations = (model.explain(PROMPT, exact=exact).relevance for exact in (None, hw.LRPConfig()))
        results.append([*explanations, np.array(model.generate(PROMPT, 3, stop_at_eos=False).token_ids)])
    assert all(relative_error(*pair) < 1e-9 for pair in zip(*results, strict=True))


def test_the_command_line_explains_it(saved):
    folder, _ = saved("v2 lite")
    printed = json.loads(run_command("explain", folder, "some text", "--json").stdout)
    assert relative_error(np.array(printed["relevance"]), load(folder).explain("some text").relevance) < 1e-5


def restated_signal(peer, rules):
    """What reaches the embeddings of PROMPT from the logit of token 7."""
    peer = copy.deepcopy(peer).double().requires_grad_(False)
    x = peer.model.embed_tokens(torch.tensor([PROMPT])).requires_grad_()
    hidden = restated.deepseek(rules, peer, x)[:, -1]
    return rules.pull(x, hidden, peer.lm_head.weight[7][None])[0]


@pytest.mark.parametrize("attention", ["attnlrp", "cplrp"])
@pytest.mark.parametrize("variant", RESTATED)
def test_relevance_equals_the_restated_rules(saved, variant, attention, device):
    folder, peer = saved(variant)
    model = load(folder, device=device, dtype="float64")

    def error(expected, **options):
        return relative_error(model.explain(PROMPT, target=7, score="logit", **options).relevance, expected)

    # transformers keeps RoPE's frequencies in float32, which sets the bound.
    limit = restated_signal(peer, restated.GradientForm(attention)).sum(-1)
    assert error(limit, attention=attention) < 1e-6
    assert error(limit, attention=attention, recompute=True) < 1e-6
    assert error(limit, exact=hw.LRPConfig(attention=attention, epsilon=1e-14, bias_in_denominator=True)) < 1e-6
    damped = restated_signal(peer, restated.Exact(attention, 0.01)).sum(-1)
    assert error(damped, exact=hw.LRPConfig(attention=attention, epsilon=0.01, bias_in_denominator=True)) < 1e-6
    assert relative_error(damped, limit) > 1e-2


@pytest.mark.parametrize("variant", RESTATED)
def test_the_true_gradient_equals_transformers_own(saved, variant):
    folder, peer = saved(variant)
    x = peer.model.embed_tokens(torch.tensor([PROMPT])).detach().requires_grad_()
    (expected,) = torch.autograd.grad(peer.model(inputs_embeds=x).last_hidden_state.sum(), x)
    network = load(folder).pipeline.engine.network
    tape = Tape(network.backend, Keep.EVERYTHING)
    source = tape.input(x.detach().numpy())
    hidden = tape.run("", network, source)
    (found,) = tape.reverse(Pass.GRADIENT, [(hidden, np.ones_like(hidden.data))], [source]).signals
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("variant", ["v2 lite", "v3"])
def test_cplrp_conserves_through_experts(saved, variant):
    explanation = load(saved(variant)[0], dtype="float64").explain("some text", attention="cplrp")
    assert explanation.relevance.sum() == pytest.approx(explanation.score, rel=1e-9)


def test_sixteen_bits_keep_the_router_wide(saved):
    folder, peer = saved("v3")
    model = load(folder, device="torch", dtype="bfloat16")
    experts = model.pipeline.engine.network.layers[1].mlp
    assert np.array_equal(experts.choice_bias, peer.model.layers[1].mlp.gate.e_score_correction_bias.numpy())
    x = torch.randn(1, 200, 24, generator=torch.manual_seed(0)).bfloat16()
    theirs = copy.deepcopy(peer.model.layers[1].mlp)
    for parameter in theirs.parameters():
        parameter.data = parameter.data.bfloat16().float()
    y = experts(x)
    assert relative_error(y, theirs(x.float())) < 2e-2  # one wrong choice would be far more
    assert y.dtype == experts.backward(y).dtype == torch.bfloat16
    assert len(model.generate(PROMPT, 3, stop_at_eos=False).token_ids) == 3
    assert model.explain(PROMPT).relevance.dtype == np.float32


@given(st.integers(0, 99), st.integers(1, 4), st.integers(2, 4), st.integers(1, 2), st.data())
def test_the_choice_equals_a_plain_loop(seed, groups, size, rank, data):
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, top_groups * size))
    scores = np.random.default_rng(seed).normal(size=(5, groups * size))  # a bias can make them negative
    routing = Routing(
        scoring="sigmoid", top_k=top_k, groups=groups, top_groups=top_groups, group_rank=rank, normalize=False, scale=1
    )
    for row, chosen in zip(scores.tolist(), routing.choose(scores).tolist(), strict=True):
        runs = [range(start, start + size) for start in range(0, len(row), size)]
        runs.sort(key=lambda run: sum(sorted(row[i] for i in run)[-rank:]))
        assert chosen == sorted((i for run in runs[-top_groups:] for i in run), key=lambda i: -row[i])[:top_k]


def test_a_damaged_router_shows(edited):
    def damage(found):
        found["model.layers.2.mlp.gate.weight"][11, 0] = np.nan
        return found

    with pytest.raises(hw.HeadwiseError, match="NaN"):
        load(edited("v3", tensors=damage)).generate(PROMPT, 1)


BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("v3", {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}, "quantised .*'fp8'.* bfloat16"),
        ("v3", {"scoring_func": "softmax"}, "scoring_func='softmax' is not implemented"),
        ("v3", {"topk_method": "greedy"}, "topk_method.*not implemented.*noaux_tc"),
        ("v3", {"n_group": 5}, r"n_routed_experts \(12\) must be divisible by n_group \(5\)"),
        ("v3", {"topk_group": 5}, r"topk_group \(5\) must not exceed n_group"),
        ("v3", {"num_experts_per_tok": 7}, r"num_experts_per_tok \(7\) exceeds the 6 experts"),
        ("v3", {"n_routed_experts": 10**9}, "more than 65536 experts"),
        ("v3", {"qk_rope_head_dim": 7}, "even width"),
        ("v3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("v3", {"v_head_dim": 4}, r"kv_b_proj.weight has shape \(42, 14\), but the config needs \(48, 14\)"),
        ("v3", {"num_hidden_layers": 2}, "no use for .* model.layers.2"),
        ("v3", {"n_shared_experts": 0}, "no use for .*shared_experts"),
        ("v3", {"tensors": lambda found: {k: v for k, v in found.items() if k != BIAS}}, f"{BIAS} is missing"),
        ("v3", {"tensors": lambda found: found | {BIAS: np.zeros(1, np.float32)}}, f"{BIAS} has shape"),
        ("v2 lite", {"without": ["num_experts_per_tok"]}, "has no num_experts_per_tok"),
        ("v2 other", {"auto_map": {"AutoConfig": "own.Config"}}, "norm_topk_prob=true is ambiguous"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(edited, variant, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(edited(variant, **change))


def test_fp8_tensors_are_refused_even_if_the_config_is_silent(saved, tmp_path):
    peer = copy.deepcopy(saved("v3")[1])
    weight = peer.model.layers[0].self_attn.kv_b_proj.weight
    weight.data = weight.data.to(torch.float8_e4m3fn)
    peer.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="F8_E4M3; quantised weights are not implemented"):
        load(tmp_path)
