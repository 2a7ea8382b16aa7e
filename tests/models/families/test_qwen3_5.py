"""The Qwen3.5 family, on tiny random checkpoints."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import headwise as hw
from core.delta.restated import qwen_logits
from headwise_models import CheckpointError, load
from headwise_models._cli.explain import explain_command
from support import cached_logits, relative_error
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random

TEXT = {
    **LLAMA_SIZES,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "eos_token_id": 7,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24, "patch_size": 2}
IDS = np.random.default_rng(0).integers(8, 256, (2, 70))
# A norm over three channels can magnify rounding by 1 / sqrt(eps), transformers' included, so some have a larger eps.
VARIANTS = {
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 1e-2},
    "by interval": {"layer_types": None, "num_hidden_layers": 4, "rms_norm_eps": 1e-3},
    "another convolution": {"linear_conv_kernel_dim": 2, "hidden_act": "gelu", "rms_norm_eps": 1e-3},
    "half turned": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}},
    "yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e3,
            "factor": 4.0,
            "original_max_position_embeddings": 32,
            "mrope_section": [1, 1, 0],
            "mrope_interleaved": True,
        }
    },
}


def slow_to_forget(model_class):
    """At its default rates, a layer forgets nearly all in one token. Its state would then hardly be tested, and
    transformers' own float32 logits are up to 7e-4 from those of float64."""

    def build(config):
        model = model_class(config)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data -= 4
        return model

    return build


def save_text(folder, **options):
    config = transformers.Qwen3_5TextConfig(**{**TEXT, **options})
    return save_random(slow_to_forget(transformers.Qwen3_5ForCausalLM), config, folder)


def save_multimodal(folder, tied):
    text = {**TEXT, "tie_word_embeddings": tied}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=VISION, tie_word_embeddings=tied)
    return save_random(slow_to_forget(transformers.Qwen3_5ForConditionalGeneration), config, folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    peer = save_text(folder)
    save_byte_tokenizer(folder)
    return folder, peer


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def logit_error(model, peer):
    with torch.no_grad():
        return np.abs(hw.to_numpy(model.logits(IDS)) - peer(torch.tensor(IDS)).logits.numpy()).max()


def test_logits_equal_transformers(saved, device):
    assert logit_error(load(saved[0], device=device), saved[1]) < 1e-4


def test_heads_that_forget_at_once(tmp_path, device):
    peer = save_random(transformers.Qwen3_5ForCausalLM, transformers.Qwen3_5TextConfig(**TEXT), tmp_path)
    weights = {name: w.double() for name, w in peer.state_dict().items()}
    expected = qwen_logits(weights["model.embed_tokens.weight"][torch.tensor(IDS)], weights, peer.config, None)
    assert np.abs(hw.to_numpy(load(tmp_path, device=device).logits(IDS)) - expected.numpy()).max() < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_of_the_config(tmp_path, variant):
    peer = save_text(tmp_path, **VARIANTS[variant])
    assert logit_error(load(tmp_path), peer) < 1e-4


def test_cached_generation_equals_transformers(saved, device):
    folder, peer = saved
    prompt = IDS[:1, :37]
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    expected = peer.generate(torch.tensor(prompt), max_new_tokens=12, **options)
    model = load(folder, device=device)
    new = model.generate(prompt[0].tolist(), max_new_tokens=12, stop_at_eos=False).token_ids
    assert new == expected.sequences[0, 37:].tolist()
    caches = model.pipeline.engine.network.new_caches()
    for fed, logits in zip([prompt, *([[token]] for token in new[:-1])], expected.logits, strict=True):
        found = cached_logits(model, np.array(fed), caches, last=1)
        assert np.abs(hw.to_numpy(found)[:, 0] - logits.numpy()).max() < 1e-4


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, tied):
    peer = save_multimodal(tmp_path, tied)
    (tmp_path / "generation_config.json").unlink()
    published = {
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }
    edit_config(tmp_path, lambda config: config["text_config"].update(published))
    tensors = load_file(tmp_path / "model.safetensors")
    assert any("visual" in name for name in tensors)
    save_file({**tensors, "mtp.fc.weight": np.ones((2, 2), np.float32)}, tmp_path / "model.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = load(tmp_path)
    assert logit_error(model, peer) < 1e-4
    assert model.eos_token_ids == (7,)
    assert "vision_config" in model.config


def test_a_quantised_multimodal_checkpoint_is_refused(tmp_path):
    save_multimodal(tmp_path, False)
    edit_config(tmp_path, lambda config: config.update(quantization_config={"bits": 4}))
    with pytest.raises(CheckpointError, match="quantization_config"):
        load(tmp_path)


def test_a_quarter_of_each_head_is_turned_by_default(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, lambda config: config.update(rope_parameters=None, partial_rotary_factor=None))
    assert logit_error(load(tmp_path), saved[1]) < 1e-4


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_relevance_equals_a_torch_restatement(saved, device, rule):
    folder, peer = saved
    ids, weights = IDS[0, :40], {name: w.double() for name, w in peer.state_dict().items()}
    x = weights["model.embed_tokens.weight"][None, ids].requires_grad_()
    logits = qwen_logits(x, weights, peer.config, rule)[0, -1]
    assert relative_error(logits.detach(), peer(torch.tensor(ids[None])).logits[0, -1].detach()) < 1e-5
    (logits[9] - logits.mean()).backward()
    expected = (x * x.grad).sum(-1)[0].detach()
    model = load(folder, device=device, dtype="float64")
    exact = hw.LRPConfig(epsilon=1e-13, attention=rule, bias_in_denominator=True)
    for options in ({"attention": rule}, {"attention": rule, "recompute": True}, {"exact": exact}):
        assert relative_error(model.explain(ids.tolist(), target=9, **options).relevance, expected) < 1e-7
    single = load(folder, device=device).explain(ids.tolist(), target=9, attention=rule)
    assert relative_error(single.relevance, expected) < 1e-4


def test_cplrp_conserves_the_score(saved):
    e = load(saved[0], dtype="float64").explain(IDS[0].tolist(), attention="cplrp")
    assert e.relevance.sum() == pytest.approx(e.score, rel=1e-9)


def test_each_row_of_a_padded_batch_equals_its_own_run(saved):
    model = load(saved[0], dtype="float64")
    prompts = [IDS[0, :40].tolist(), IDS[1, :2].tolist(), IDS[1, :9].tolist()]
    for prompt, e in zip(prompts, model.explain_batch(prompts), strict=True):
        assert relative_error(e.relevance, model.explain(prompt).relevance) < 1e-9


def test_bfloat16_delta_layers_stay_near_float32(tmp_path):
    peer = save_text(tmp_path, layer_types=["linear_attention"] * 3).bfloat16()
    full, narrow = (load(tmp_path, device="torch", dtype=dtype) for dtype in ("float32", "bfloat16"))
    with torch.no_grad():
        theirs, expected = peer(torch.tensor(IDS), use_cache=False).logits, full.logits(IDS)
    assert (narrow.logits(IDS) - expected).abs().mean() < 1.5 * (theirs - expected).abs().mean()
    found, expected = (model.explain(IDS[0].tolist(), target=9).relevance for model in (narrow, full))
    assert np.corrcoef(found, expected)[0, 1] > 0.98


def test_the_explain_command(saved):
    result = CliRunner().invoke(explain_command, [str(saved[0]), "a delta", "--json"])
    assert result.exit_code == 0, result.output
    assert (
        relative_error(np.array(json.loads(result.stdout)["relevance"]), load(saved[0]).explain("a delta").relevance)
        < 1e-5
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["linear_attention"] * 2}, "layer_types must be 3 of"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types.*not implemented"),
        ({"layer_types": ["linear_attention"] * 3}, r"layers\.1\.linear_attn\..* is missing"),
        ({"linear_num_key_heads": 4}, "must be divisible by"),
        ({"linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
        ({"attn_output_gate": False}, "attn_output_gate=False is not implemented"),
        ({"num_experts": 8}, "num_experts"),
        ({"model_type": "qwen3_5", "architectures": None}, "text_config must be an object"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(saved, tmp_path, change, cause):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, lambda config: config.update(change))
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path)
