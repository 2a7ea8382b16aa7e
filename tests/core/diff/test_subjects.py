"""`hw.diff` on a user's own modules and models."""

import numpy as np
import pytest
import transformers
from PIL import Image

import headwise as hw
from headwise.backend import ReferenceBackend
from headwise_models import load
from support import on, run_command
from tiny_models import save_byte_tokenizer, save_random, save_tiny

PASSES = ["forward", "backward", "relevance", "relevance_gradient", "inference", "decode"]


def passes_of(result):
    return list(dict.fromkeys(stage.pass_name for stage in result.stages))


def test_every_stage_of_every_pass_is_listed_in_the_order_in_which_it_ran(rng):
    result = hw.diff("reference", "numpy", hw.MultiHeadAttention(8, 2, causal=True), rng.normal(size=(1, 5, 8)))
    stages = ["q_proj", "k_proj", "v_proj", "rope_q", "rope_k", "context", "out_proj"]
    for name in PASSES:
        expected = [*stages, "(output)"] if name in ("forward", "inference", "decode") else [*stages[::-1], "(input)"]
        assert [stage.stage for stage in result.stages if stage.pass_name == name] == expected


def test_the_module_keeps_its_place_gradients_cache_and_record(rng):
    cached = hw.MultiHeadAttention(8, 2, causal=True, use_cache=True, device="torch", dtype="float64")
    plain = hw.MultiHeadAttention(8, 2, device="torch", dtype="float64")
    x = on(plain, rng.normal(size=(1, 4, 8)))
    cached(x)
    first = plain.backward(plain(x))
    y, grad = plain(x), plain.q_proj.weight.grad.clone()
    for module in (cached, plain):
        result = hw.diff("reference", "numpy", module, x)
        assert (result.ok, result.a) == (True, "reference:float64")
    assert (cached.offset, cached.use_cache, cached.device) == (4, True, "torch")
    assert plain.q_proj.weight.grad.equal(grad)
    assert plain.backward(y).equal(first)


def test_it_works_under_inference(rng):
    with hw.inference():
        assert passes_of(hw.diff("reference", "numpy", hw.GatedDeltaNet(8, 4, 4), rng.normal(size=(1, 5, 8)))) == PASSES


def test_masks_of_any_device_reach_every_pass(rng):
    class IgnoresMasks(ReferenceBackend):
        def attention(self, call, keep):
            return super().attention(type(call)(call.q, call.k, call.v, call.scale, type(call.visibility)(True)), keep)

    module, x = hw.MultiHeadAttention(8, 2, causal=True, seed=0), rng.normal(size=(2, 8, 8))
    assert hw.diff("numpy", IgnoresMasks(), module, x).ok
    for options in ({"mask": hw.asarray(rng.random((8, 8)) < 0.6, device="torch")}, {"mask": [False] + [True] * 7}):
        assert hw.diff("numpy", "torch", module, x, options=options).ok
        result = hw.diff("numpy", IgnoresMasks(), module, x, options=options)
        assert {"forward", "decode"} <= {stage.pass_name for stage in result.stages if not stage.ok}


def test_a_shared_module_and_frozen_parameters(rng):
    linear = hw.Linear(6, 6, seed=0)
    linear.set_requires_grad(False, "bias")
    assert hw.diff("numpy", "torch", hw.Sequential(linear, hw.LayerNorm(6), linear), rng.normal(size=(3, 6))).ok


def test_another_rule_is_run_where_it_is_supported_and_noted_where_it_is_not(rng):
    config, x = hw.LRPConfig(rule="gamma"), rng.normal(size=(1, 3, 8))
    assert "relevance" in passes_of(hw.diff("numpy", "torch:float64", hw.Linear(8, 4, seed=0), x, config=config))
    result = hw.diff("numpy", "torch", hw.MultiHeadAttention(8, 2), x, config=config)
    assert passes_of(result) == ["forward", "backward", "inference"]
    assert "The relevance pass was not compared" in result.notes[0]


class Scale(hw.Module):
    def __init__(self):
        super().__init__()
        self.weight = hw.Parameter(on(self, [1.0, 2.0, 3.0, 4.0]))

    def forward(self, x):
        self.x = x
        return x * self.weight.data

    def backward(self, grad_output):
        self.weight.grad = self.backend.sum_to(grad_output * self.x, (4,))
        return grad_output * self.weight.data


def test_a_module_with_its_own_passes_is_one_stage(rng):
    class WrongSums(ReferenceBackend):
        def sum_to(self, array, shape):
            return 2 * super().sum_to(array, shape)

    module, x = hw.Sequential(hw.Linear(4, 4, False, seed=0), Scale()), rng.normal(size=(3, 4))
    result = hw.diff("numpy", "torch", module, x)
    assert (result.ok, passes_of(result), len(result.notes)) == (True, ["forward", "backward", "inference"], 3)
    assert hw.diff("numpy", WrongSums(), module, x).culprit.part == "1.weight.grad"


def test_nan_on_both_sides_is_noted(rng):
    result = hw.diff("numpy", "reference", hw.Linear(2, 2, seed=0), [[1.0, np.nan], [1.0, 2.0]])
    assert "Both sides have NaN or infinity from linear on" in result.notes[-1]


def test_passes_and_tolerance():
    result = hw.diff("numpy", "torch", cases="attention", passes=["relevance"], tolerance=1e-12)
    assert (passes_of(result), result.culprit.tolerance) == (["forward", "relevance"], 1e-12)


X = np.zeros((1, 3, 8))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("numpy", "nupmy"), {}, "name is unknown"),
        (("numpy", "numpy:float16"), {}, "dtype must be one of float32, float64, bfloat16 on device 'numpy'"),
        (("float32", "bfloat16"), {}, "a device with an optional dtype"),
        ((hw.Linear(8, 8), X), {}, "a side must be"),
        (("numpy", "torch", hw.Linear(8, 8)), {}, "x is missing"),
        (("numpy", "torch", hw.Linear(8, 8), "text"), {}, "real numbers"),
        (("numpy", "torch", hw.Linear(5, 8), X), {}, r"x must have shape \(\.\.\., 5\)"),
        (("numpy", "torch", len, X), {}, "subject must be"),
        (("numpy", "torch", None, X), {}, "need a subject"),
        (("numpy", "torch", hw.Linear(8, 8), X), {"options": {"mask": [True]}}, "do not fit"),
        (("numpy", "torch", hw.MLA(8, 4, 2), X), {"options": {"cache": object()}}, "its own caches"),
        (("numpy", "torch", hw.MLA(8, 4, 2), X), {"options": {"padding_mask": [[1, 1, 0]]}}, "dtype bool"),
        (("numpy", "torch", hw.Linear(8, 8), X), {"config": "gamma"}, "LRPConfig"),
        (("numpy", "torch", hw.Linear(8, 8), X), {"cases": ["mla"]}, "built-in"),
        (("numpy", "torch"), {"cases": ["nope"]}, "a case must be one of"),
        (("numpy", "torch"), {"cases": []}, "at least one case"),
        (("numpy", "torch"), {"passes": ["sideways"]}, "a pass must be one of"),
        (("numpy", "torch"), {"tolerance": float("nan")}, "tolerance must be"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        hw.diff(*arguments, **options)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_language_model(family, tmp_path):
    class RoughSoftmax(ReferenceBackend):
        def attention(self, call, keep):
            out, saved = super().attention(call, keep)
            return out * (1.01 if call.q.shape[2] == 1 else 1), saved

    save_tiny(family, tmp_path)
    result = hw.diff("numpy", "torch", load(tmp_path, device="torch"), "a short text")
    assert (result.ok, passes_of(result)) == (True, PASSES)
    assert {"layers.1.attention.context", "layers.1.mlp.activation", "head"} <= {s.stage for s in result.stages}
    culprit = hw.diff("numpy", RoughSoftmax(), tmp_path, [5, 6, 7, 8]).culprit
    assert (culprit.pass_name, culprit.stage) == ("decode", "layers.0.attention.context")
    refused = run_command("diff", "numpy", "torch", "--model", tmp_path, "--image", "cat.png")
    assert (refused.exit_code, "takes text" in refused.stderr) == (2, True)


def test_experts_are_chosen_alike_in_isolation_though_16_bits_choose_others(tmp_path):
    latent = {"kv_lora_rank": 14, "q_lora_rank": 9, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 3}
    experts = {"n_routed_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 10, "n_group": 1}
    save_tiny("DeepseekV3", tmp_path, num_key_value_heads=6, first_k_dense_replace=0, topk_group=1, **latent, **experts)
    result = hw.diff("numpy", "torch:bfloat16", tmp_path, "The quick brown fox jumps over the lazy dog, twice over.")
    assert (result.ok, passes_of(result)) == (True, PASSES)
    assert any(".experts." in stage.stage and stage.propagated == np.inf for stage in result.stages)


def test_a_text_classifier(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=256, dim=12, n_heads=3, n_layers=1, hidden_dim=20)
    save_random(transformers.DistilBertForSequenceClassification, config, tmp_path)
    save_byte_tokenizer(tmp_path)
    result = run_command("diff", "numpy", "torch", "--model", tmp_path, "--text", "a fine film")
    assert (result.exit_code, "The decode pass was not compared" in result.stdout) == (0, True)


def test_an_image_classifier(tmp_path, rng):
    sizes = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 1, "intermediate_size": 20}
    config = transformers.ViTConfig(image_size=16, patch_size=4, **sizes)
    save_random(transformers.ViTForImageClassification, config, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 16, "image_processor_type": "ViTImageProcessor"}')
    Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).save(tmp_path / "noise.png")
    command = ("diff", "numpy", "torch", "--model", tmp_path)
    assert run_command(*command, "--image", tmp_path / "noise.png").exit_code == 0
    refused = run_command(*command, "--text", "a cat")
    assert (refused.exit_code, "takes an image" in refused.stderr) == (2, True)


@pytest.mark.hub
def test_numpy_and_torch_agree_on_a_real_checkpoint():
    result = run_command("diff", "numpy", "torch", "--model", "HuggingFaceTB/SmolLM2-135M", "--text", "Paris is in")
    assert result.exit_code == 0
    assert "numpy:float32 and torch:float32 agree" in result.stdout
