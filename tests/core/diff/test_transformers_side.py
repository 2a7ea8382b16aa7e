"""transformers as a side: every family, and faults planted on either side."""

import subprocess
import sys
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers

import headwise as hw
from headwise.backend import ReferenceBackend
from headwise_models import load
from models.families.test_qwen3_5 import save_multimodal, save_text
from models.families.tiny_seq2seq import CASES, save_seq2seq
from models.heads.encoders import save_encoder
from models.heads.restated import save_classifier
from support import run_command
from tiny_models import save_tiny

IDS = [2, 7, 11, 9, 13, 3]  # as many as the tiny Llama has heads, so that a shape does not tell the two axes apart
PICTURE = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
LATENT = {"kv_lora_rank": 14, "q_lora_rank": 9, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 3}
LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 10, "n_group": 1, "topk_group": 1}
LATENT |= {"experts_implementation": "eager", "num_key_value_heads": 6, "first_k_dense_replace": 1}
FAMILIES = {
    **{name: partial(save_tiny, name) for name in ("Llama", "GPT2", "Mistral", "Qwen2")},
    "Qwen3": partial(save_tiny, "Qwen3", head_dim=8),
    "GPTNeoX": partial(save_tiny, "GPTNeoX", num_attention_heads=3, num_key_value_heads=None),
    **{name: partial(save_tiny, name, **LATENT) for name in ("DeepseekV2", "DeepseekV3")},
    "Qwen3.5": save_text,
    "Qwen3.5 with vision": partial(save_multimodal, tied=True),
    **{name: partial(save_classifier, name) for name in ("Bert", "DistilBert", "ViT", "Swin")},
}
# A delta layer's norms have no weight, or two inputs; and transformers projects Swin's tokens in the windows' order.
UNPAIRED = dict.fromkeys(["Qwen3.5", "Qwen3.5 with vision"], frozenset({"q_norm", "k_norm", "out_norm"}))
UNPAIRED["Swin"] = {"out_proj"}


def blamed(result):
    return [stage.stage for stage in result.stages if stage.pass_name == "forward" and not stage.ok]


@pytest.fixture
def llama(tmp_path):
    return save_tiny("Llama", tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_and_a_changed_weight_is_blamed_on_its_own_stage(family, tmp_path):
    peer = FAMILIES[family](tmp_path).float()
    model, x = load(tmp_path), PICTURE if family in ("ViT", "Swin") else IDS
    result = hw.diff("transformers", "numpy", model, x)
    assert (result.ok, result.outcome.same) == (True, True), str(result)
    compared = {stage.stage for stage in result.stages}
    every = [s.stage for s in hw.diff("numpy", "numpy", model, x, passes=["forward"], explained=0).stages]
    weighted = [name for name in every if name.endswith(("_proj", "_norm", "head")) and ".experts." not in name]
    assert {name.rpartition(".")[2] for name in weighted if name not in compared} == UNPAIRED.get(family, set())

    name, weight = [(n, p) for n, p in peer.named_parameters() if p.ndim == 2 and ".1." in n and "bias" not in n][-1]
    weight.data *= 1.01
    found = blamed(hw.diff(peer, "numpy", model, x, passes=["forward"]))
    assert [stage.endswith("_proj") for stage in found] == [True], (name, found)


@pytest.mark.parametrize(
    ("kernel", "stage"),
    [
        ("rope", "attention.context"),  # which is the next stage that both sides have
        ("norm", "attention_norm"),
        ("attention", "attention.context"),
        ("linear", "attention.q_proj"),
    ],
)
def test_a_fault_in_our_backend(llama, kernel, stage):
    def wrong(self, *arguments):
        y = getattr(ReferenceBackend, kernel)(self, *arguments)
        return (1.001 * y[0], *y[1:]) if isinstance(y, tuple) else 1.001 * y

    result = hw.diff(llama, type("Faulty", (ReferenceBackend,), {kernel: wrong})(), x=IDS)
    assert (result.culprit.stage, "layers.*.attention.rope_q" in " ".join(result.notes)) == (f"layers.0.{stage}", True)


@pytest.mark.parametrize(
    ("fault", "stages"),
    [
        (lambda layer: setattr(layer.self_attn, "scaling", 0.4), ["attention.context"]),
        (lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()), ["mlp.activation"]),
        (lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 0.1), ["mlp_norm"]),
        (lambda layer: layer.mlp.register_forward_hook(lambda *call: 1.01 * call[2]), ["output"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has a hook")
def test_a_fault_in_their_model_is_blamed_and_has_the_cost(llama, fault, stages):
    fault(llama.model.layers[1])
    result = hw.diff("numpy", llama, x=IDS)
    assert blamed(result) == [f"layers.1.{stage}" for stage in stages]
    assert (result.b, next(iter(result.outcome.costs))) == ("transformers:float32", blamed(result)[0])


def test_a_model_in_memory_is_left_as_it_was(tmp_path):
    peer = save_tiny("GPT2", tmp_path).train()  # its dropout would show
    assert hw.diff(peer, "torch", tmp_path, "some text").ok
    assert all(module.training and not module._forward_hooks for module in peer.modules())


def test_the_command_and_a_dtype(llama, tmp_path):
    result = run_command("diff", "numpy", "Transformers:bfloat16", "--model", tmp_path, "--text", "Hello")
    assert (result.exit_code, "transformers:bfloat16" in result.stdout.splitlines()[-1]) == (0, True)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_compared_in_memory_and_not_left_out_by_name(llama, tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert hw.diff(adapted, "numpy", x=IDS).ok
    assert hw.diff(adapted, "numpy", tmp_path, IDS).culprit.stage == "layers.0.attention.q_proj"
    with pytest.raises(hw.ConfigError, match="has an adapter"):
        hw.diff("transformers", "numpy", tmp_path / "adapter", IDS)


def test_what_cannot_be_compared_is_refused(llama, tmp_path):
    other = save_tiny("Llama", tmp_path / "other", vocab_size=200)
    for arguments, options, message in [
        (("transformers", "numpy"), {}, "only for a model"),
        (("transformers", "numpy", hw.Linear(1, 1), [[1.0]]), {}, "only for a model"),
        (("transformers", llama, None, IDS), {}, "one side must be a device"),
        (("transformers:float64", "numpy", tmp_path, IDS), {}, "dtype of transformers"),
        (("transformers", "numpy", llama, IDS), {}, "model itself as the side"),
        ((llama, "numpy", None, IDS), {"passes": ["backward"]}, "does not have the pass 'backward'"),
        ((llama, "numpy", None, IDS), {"explained": 2}, "sides that are devices"),
        ((llama.model, "numpy", tmp_path, IDS), {}, "gives no logits"),
        ((other, "numpy", tmp_path, IDS), {}, "do not belong together"),
    ]:
        with pytest.raises(hw.ConfigError, match=message):
            hw.diff(*arguments, **options)
    with pytest.raises(hw.ConfigError, match="recorded on a device"):
        hw.save_trace("transformers", tmp_path / "trace.safetensors", tmp_path, IDS)


def test_transformers_is_optional(llama, tmp_path):
    program = """
import sys
import headwise as hw
assert hw.diff("reference", "reference", sys.argv[1], "Hi").outcome.same
assert not {"transformers", "torch"} & set(sys.modules)
sys.modules["torch"] = None
hw.diff("transformers", "reference", sys.argv[1], "Hi")
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert "BackendUnavailableError: this side needs `pip install transformers torch`" in result.stderr


@pytest.mark.parametrize("family", ["Bert", "Roberta", "ModernBert"])
@pytest.mark.parametrize("head", ["ForTokenClassification", "ForMaskedLM"])
def test_a_head_for_each_token_has_an_outcome_at_each(family, head, tmp_path):
    save_encoder(family, head, tmp_path)
    for sides in (("transformers", "numpy"), ("torch", "numpy")):
        result = hw.diff(*sides, load(tmp_path), IDS)
        assert (result.ok, result.outcome.same, len(result.outcome.positions)) == (True, True, len(IDS)), str(result)


@pytest.mark.filterwarnings("ignore:.*mean")
@pytest.mark.parametrize("head", ["ForQuestionAnswering", "Model"])
def test_spans_and_embeddings_are_compared_by_stage_alone(head, tmp_path):
    save_encoder("Bert", head, tmp_path)
    result = hw.diff("torch", "numpy", load(tmp_path), "who was in paris")
    assert (result.ok, result.outcome) == (True, None)
    with pytest.raises(hw.ConfigError, match="logits"):
        hw.diff("transformers", "numpy", load(tmp_path), "who was in paris")


@pytest.mark.parametrize("case", CASES)
def test_an_encoder_decoder_is_compared_at_its_first_token(case, tmp_path):
    peer = save_seq2seq(case, tmp_path)
    for sides in (("transformers", "numpy"), ("torch", "numpy")):
        result = hw.diff(*sides, load(tmp_path), IDS)
        assert (result.ok, result.outcome.same) == (True, True), str(result)
    next(
        p for n, p in peer.named_parameters() if n.endswith(("1.DenseReluDense.wo.weight", "1.fc2.weight"))
    ).data *= 1.01
    assert blamed(hw.diff(peer, "numpy", load(tmp_path), IDS))[0].endswith("mlp.down_proj")
