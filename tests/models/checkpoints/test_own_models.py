"""A transformers model in memory and a LoRA adapter, against transformers and PEFT."""

import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

import headwise as hw
from headwise_models import CheckpointError, ModelNotFoundError, UnsupportedModelError, explain_dataset, load
from support import float32_check, logits_check, relative_error, run_command
from tiny_models import edit_json, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(40, 52)[None]


def agrees(model, peer):
    try:
        logits_check(peer, IDS)(model.logits(IDS))
    except AssertionError:
        return False
    return True


def trained(folder, family="Llama", base=None, **options):
    """Save a base and an adapter that changes it, and return PEFT's model."""
    save_tiny(family, folder / "base", **(base or {}))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 3} | options))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_model_in_memory_is_copied(tmp_path, family):
    peer = save_tiny(family, tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    tokenizer.chat_template = "{{ messages[0].content }}!"
    peer.generation_config.repetition_penalty = 5.0
    model, ids = load(peer, tokenizer=tokenizer), tokenizer("Hello", return_tensors="pt").input_ids
    assert agrees(model, peer)
    assert "".join(model.explain("Hi", chat=True).tokens) == "Hi!"
    assert model.generate("Hello", 6).token_ids == peer.generate(ids, max_new_tokens=6)[0, 5:].tolist()
    before = model.logits(IDS)
    peer.get_input_embeddings().weight.data.mul_(2)
    assert relative_error(model.logits(IDS), before) == 0
    assert load(peer, tokenizer=tmp_path).tokenizer.encode("Hello") == ids[0].tolist()
    peer.bfloat16().save_pretrained(tmp_path)
    assert relative_error(load(peer).logits(IDS), load(tmp_path).logits(IDS)) == 0


def test_what_a_model_in_memory_cannot_pass_on(tmp_path):
    peer = save_tiny("Llama", tmp_path)
    for options, message in [
        ({"revision": "v1"}, "revision"),
        ({"base": peer}, "base goes"),
        ({"tokenizer": 3}, "int"),
    ]:
        with pytest.raises(hw.ConfigError, match=message):
            load(peer, **options)
    with pytest.raises(hw.ConfigError, match="got a Linear"):
        load(peer.lm_head)
    with pytest.raises(CheckpointError, match="meta device"):
        load(peer.to("meta"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"target_modules": "all-linear", "lora_alpha": 5, "use_rslora": True}),
        ("Llama", {"rank_pattern": {"0.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 1}}),
        ("Llama", {"layers_to_transform": [1], "modules_to_save": ["norm"], "use_dora": True}),
        ("Llama", {"target_modules": ["embed_tokens"], "base": {"tie_word_embeddings": True}}),
        ("Llama", {"modules_to_save": ["lm_head"], "base": {"tie_word_embeddings": True}}),
        ("Qwen2", {"lora_bias": True, "bias": "all"}),
        ("GPT2", {"target_modules": ["c_attn", "c_proj", "lm_head"], "task_type": None}),
        ("GPT2", {"target_modules": ["c_proj"], "use_dora": True}),
    ],
)
def test_an_adapter_equals_pefts(tmp_path, family, options):
    peer = trained(tmp_path, family, **options)
    assert not agrees(load(tmp_path / "base"), peer)
    assert agrees(load(tmp_path / "adapter"), peer)
    assert agrees(load(peer), peer)


def test_the_base_may_be_given_bare_or_lie_beside_the_adapter(tmp_path):
    peer = trained(tmp_path, "GPT2")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ModelNotFoundError, match="base="):
        load(tmp_path / "adapter")
    bare = transformers.AutoModel.from_pretrained(moved)
    assert agrees(load(tmp_path / "adapter", base=bare), peer)
    assert load(tmp_path / "adapter", base=moved).name == str(tmp_path / "adapter")
    shutil.copytree(moved, tmp_path / "adapter", dirs_exist_ok=True)
    with pytest.raises(ModelNotFoundError, match=r"may be its base.*or may have it merged in"):
        load(tmp_path / "adapter")
    assert agrees(load(tmp_path / "adapter", base=tmp_path / "adapter"), peer)
    with peer.disable_adapter(), pytest.raises(CheckpointError, match="neither merged nor disabled"):
        load(peer)
    merged = peer.merge_and_unload()
    assert agrees(load(merged), merged)


def test_an_adapter_that_was_saved_with_its_merged_model_is_added_once(tmp_path):
    merged = trained(tmp_path).merge_and_unload()
    merged.save_pretrained(tmp_path / "adapter")
    assert agrees(load(tmp_path / "adapter"), merged)


def test_an_adapter_on_an_adapter_is_refused(tmp_path):
    trained(tmp_path)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    with pytest.raises(UnsupportedModelError, match="has an adapter too"):
        load(tmp_path / "adapter")


def mlp(peer):
    return peer.model.layers[0].mlp


def attention(peer):
    return peer.model.layers[1].self_attn


def zero_late_tokens(module, inputs, y):
    y[:, 99:] = 0


CHANGES = {
    "an activation": lambda peer: setattr(mlp(peer), "act_fn", torch.nn.ReLU()),
    "a scale": lambda peer: setattr(attention(peer), "scaling", 1.0),
    "an epsilon": lambda peer: setattr(peer.model.norm, "variance_epsilon", 0.5),
    "a buffer": lambda peer: peer.model.rotary_emb.inv_freq.mul_(0.5),
    "the config": lambda peer: setattr(peer.config, "hidden_act", "relu"),
    "a removed part": lambda peer: setattr(peer.model.layers[0], "mlp", torch.nn.Identity()),
    "a removed layer": lambda peer: peer.model.layers.pop(1),
    "a steering hook": lambda peer: mlp(peer).register_forward_hook(lambda module, inputs, y: y + 1),
    "a hook for late tokens": lambda peer: mlp(peer).register_forward_hook(zero_late_tokens),
    "a forward method": lambda peer: setattr(mlp(peer), "forward", lambda x: x),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_was_changed_in_memory_is_refused(tmp_path, change, dtype):
    peer = save_tiny("Llama", tmp_path).to(getattr(torch, dtype))
    CHANGES[change](peer)
    with pytest.raises(UnsupportedModelError, match=r"changed in a way|has a hook|has a forward|is missing"):
        load(peer, device="torch", dtype=dtype)


def test_a_changed_base_and_a_changed_peft_model_are_refused(tmp_path):
    peer, base = trained(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    for changed in (peer.get_base_model(), base):
        CHANGES["an activation"](changed)
    for given, options in ((peer, {}), (tmp_path / "adapter", {"base": base})):
        with pytest.raises(UnsupportedModelError, match="changed in a way"):
            load(given, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_pass_leaves_the_model_as_it_was(tmp_path, dtype):
    peer = save_tiny("Gemma2", tmp_path, attention_dropout=0.5, attn_logit_softcapping=0.1).bfloat16().train()
    peer.config._attn_implementation, state = "sdpa", torch.get_rng_state()
    load(peer, device="torch", dtype=dtype)
    assert (peer.config._attn_implementation, peer.dtype) == ("sdpa", torch.bfloat16)
    assert all(module.training for module in peer.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_code_that_a_config_names_is_refused_unless_the_class_is_known(tmp_path):
    save_tiny("Llama", tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "mine.LlamaForCausalLM"})
    with pytest.raises(UnsupportedModelError, match=r"auto_map.*take auto_map out"):
        load(tmp_path)
    peer = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert agrees(load(peer), peer)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    trained(folder := tmp_path_factory.mktemp("lora"))
    return folder / "adapter"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("GPT2", {}),
        ("Llama", {"hidden_size": 36}),
        ("Llama", {"num_hidden_layers": 1}),
        ("Llama", {"num_hidden_layers": 3}),
    ],
)
def test_an_adapter_for_another_base_is_refused(adapter, tmp_path, family, options):
    save_tiny(family, tmp_path, **options)
    with pytest.raises(CheckpointError, match="for another base"):
        load(adapter, base=tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [0]),
        ("a_later_option", True),
        ("task_type", "DANCING"),
        ("lora_alpha", "high"),
        ("rank_pattern", {"(": 2}),
    ],
)
def test_an_option_that_is_not_followed_is_refused_by_name(adapter, tmp_path, key, value):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **{key: value})
    with pytest.raises(CheckpointError, match=key) as raised:
        load(tmp_path)
    assert isinstance(raised.value, UnsupportedModelError) == (key not in ("lora_alpha", "rank_pattern"))


def test_results_tell_an_adapter_from_its_base(adapter, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n")
    explain_dataset(load(adapter.parent / "base"), tmp_path / "in.txt", tmp_path / "base.jsonl")
    explain_dataset(load(adapter), tmp_path / "in.txt", tmp_path / "tuned.jsonl")
    runs = [json.loads((tmp_path / name).read_text())["run"] for name in ("base.jsonl", "tuned.jsonl")]
    assert runs[0]["checkpoint"] != runs[1]["checkpoint"]


def test_an_adapter_loads_without_transformers(adapter):
    code = "import sys, headwise_models; headwise_models.load(sys.argv[1], device='reference'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, adapter], capture_output=True, text=True, check=True).stdout
    assert not {"transformers", "peft", "torch"} & set(loaded.split())


def test_the_commands_take_a_base_and_a_tokenizer(tmp_path):
    peer = trained(tmp_path)
    moved, words = (tmp_path / "base").rename(tmp_path / "moved"), tmp_path / "words"
    words.mkdir()
    (moved / "tokenizer.json").rename(words / "tokenizer.json")
    assert "--base" in run_command("explain", tmp_path / "adapter", "Hi").stderr
    options = ["--base", moved, "--tokenizer", words, "--score=logit", "--json"]
    e = json.loads(run_command("explain", tmp_path / "adapter", "Hi", *options).stdout)
    float32_check(peer, lambda model: model(torch.tensor([e["token_ids"]])).logits[0, -1].max())(np.array(e["score"]))
