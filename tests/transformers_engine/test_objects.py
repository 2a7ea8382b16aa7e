"""What the native loader refuses: wrapped, changed, quantised and offloaded models, and their files."""

import copy
import json
import threading

import gguf
import numpy as np
import peft
import pytest
import sentence_transformers as st
import torch
import transformers

import headwise as hw
from headwise_models import (
    Apply,
    CheckpointError,
    PromptError,
    SentenceEmbedder,
    UnsupportedModelError,
    explain_dataset,
    load,
)
from models.checkpoints.random_models import perturb
from models.heads.encoders import save_encoder
from support import relative_error
from tiny_models import edit_json, save_byte_tokenizer, save_tiny
from transformers_engine.tiny_architectures import tiny_ids, tiny_model

IDS = tiny_ids()[0].tolist()


def assert_same_logits(model, peer):
    with torch.no_grad():
        expected = peer(input_ids=tiny_ids()).logits[0, -1]
    e = model.explain(IDS, score="logit")
    assert (model.engine, e.target_id) == ("transformers", expected.argmax())
    assert e.score == pytest.approx(expected.max().item(), rel=1e-4)
    return e


def test_the_native_engine_comes_first_and_another_family_falls_through(tmp_path):
    assert load(tiny_model("llama")).engine == "native"
    (peer := tiny_model("olmo2")).save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), peer)
    with pytest.raises(UnsupportedModelError, match="olmo2"):
        load(tmp_path, engine="native")


def test_a_hook_of_the_users_is_followed():
    peer = tiny_model("llama")
    peer.model.layers[1].mlp.register_forward_hook(lambda module, args, y: 3 * y)
    e, same = assert_same_logits(load(peer), peer), tiny_model("llama")
    same.model.layers[1].mlp.down_proj.weight.data *= 3
    assert relative_error(e.relevance, load(same).explain(IDS, score="logit").relevance) < 1e-4


def test_the_object_is_left_as_it_was_even_after_an_error():
    def state():
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), m.training, [*vars(m)]) for m in peer.modules()]
        return hooks, [(p.grad, p.requires_grad, p.data_ptr(), p._version) for p in peer.parameters()]

    peer = tiny_model("gpt2", resid_pdrop=0.5).train()
    before, settings = state(), copy.deepcopy((peer.config.to_dict(), peer.generation_config.to_dict()))
    model = load(peer, engine="transformers")
    assert np.array_equal(model.explain(IDS, recompute=True).relevance, model.explain(IDS, recompute=True).relevance)
    seeds = torch.get_rng_state()
    model.generate(IDS, 3, temperature=1.0, seed=0)
    with pytest.raises(ZeroDivisionError):
        model.run(IDS, edit=Apply("layers.1.output", lambda x: 1 / 0))
    assert state() == before
    assert (peer.config.to_dict(), peer.generation_config.to_dict()) == settings
    assert torch.equal(torch.get_rng_state(), seeds)


def test_threads_share_a_model_with_its_owner():
    peer = tiny_model("phi3")
    model, found = load(peer), {}
    prompts = [tiny_ids(seed=seed)[0].tolist() for seed in range(4)]
    threads = [
        threading.Thread(target=lambda own=own: found.update({own[0]: model.explain(own, recompute=True).relevance}))
        for own in prompts
    ]
    expected = peer(tiny_ids()).logits
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert torch.allclose(peer(tiny_ids()).logits, expected, atol=1e-5)
    for own in prompts:
        assert relative_error(found[own[0]], model.explain(own).relevance) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, target_modules=["q_proj", "o_proj", "embed_tokens"]),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoHaConfig(task_type="CAUSAL_LM", target_modules=["down_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_any_adapter_runs_as_an_object_and_from_its_folder(config, tmp_path):
    tiny_model("llama", biases=False).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peer = perturb(peft.get_peft_model(base, config)).eval()
    peer.save_pretrained(tmp_path / "adapter")
    for given in (peer, tmp_path / "adapter"):
        model = load(given, engine="transformers")
        e = assert_same_logits(model, peer)
        assert relative_error(model.explain(IDS, score="logit", recompute=True).relevance, e.relevance) < 1e-4
        assert model.generate(IDS, 2).token_ids[0] == e.target_id
    if not config.is_prompt_learning:
        merged = load(peer.merge_and_unload(), engine="native").explain(IDS, score="logit")
        assert relative_error(e.relevance, merged.relevance) < 1e-3
        assert relative_error(e.head_relevance, merged.head_relevance) < 1e-3


def test_sentence_transformers_runs_its_own_modules(tmp_path):
    save_encoder("Bert", "Model", tmp_path / "body")
    modules = st.sentence_transformer.modules
    stack = [modules.Transformer(str(tmp_path / "body")), modules.Pooling(12, "weightedmean"), modules.LayerNorm(12)]
    peer = st.SentenceTransformer(modules=stack, prompts={"query": "who "}, similarity_fn_name="dot", device="cpu")
    peer.save(str(tmp_path / "saved"))
    texts = ["the film was good", "paris ?"]
    expected = np.stack([peer.encode(texts[0], prompt_name="query"), peer.encode(texts[1])])
    for given in (peer, tmp_path / "saved"):
        model = load(given, engine="transformers", expect=SentenceEmbedder)
        assert relative_error(model.embed(texts[0], prompt_name="query"), expected[0]) < 1e-5
        e = model.explain(texts[0], pair=texts[1], prompt_name="query")
        assert e.score == pytest.approx(float(expected[0] @ expected[1]), rel=1e-4)


def test_a_cross_encoder_with_a_chat_template_scores_as_it_does_itself(tmp_path):
    save_tiny("Qwen3", tmp_path, head_dim=4, pad_token_id=0)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}?"
    settings = {"chat_template": template, "pad_token": "!", "tokenizer_class": "TokenizersBackend"}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    body = transformers.Qwen3ForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    body.save_pretrained(tmp_path)
    peer = st.CrossEncoder(str(tmp_path), device="cpu")
    e = load(peer).explain("who", pair="a film")
    expected = peer.predict([("who", "a film")], activation_fn=torch.nn.Identity())
    assert e.score == pytest.approx(float(expected[0]), rel=1e-4)
    assert "".join(e.tokens) == "<query>who<document>a film?"


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_weights_stay_quantised(bits, tmp_path):
    tiny_model("llama", hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = load(tmp_path, quantization_config=config, device_map="cpu")
    peer = model.pipeline.engine.runner.module
    e = assert_same_logits(model, peer)
    assert not peer.model.layers[0].mlp.up_proj.weight.is_floating_point()
    peer.save_pretrained(tmp_path / "packed")
    assert relative_error(load(tmp_path / "packed").explain(IDS, score="logit").relevance, e.relevance) < 1e-2
    unpacked = tiny_model("llama", hidden_size=64, intermediate_size=128, head_dim=16)
    unpacked.load_state_dict(peer.dequantize(torch.float32).state_dict())
    expected = load(unpacked).explain(IDS, score="logit", target=e.target_id)
    assert relative_error(e.relevance, expected.relevance) < (1e-3 if bits == 4 else 0.1)  # 8 bits round activations


def test_a_gguf_file(tmp_path):
    peer = tiny_model("qwen2", biases=False, tie_word_embeddings=True, intermediate_size=64, vocab_size=256)
    save_byte_tokenizer(tmp_path)
    config, writer = peer.config, gguf.GGUFWriter(tmp_path / "tiny.gguf", "qwen2")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(64)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    tokens = [*json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]]
    writer.add_token_list([*tokens[:-1], "ab"])
    writer.add_token_merges(["a b"])
    names, kind = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 4), gguf.GGMLQuantizationType.Q8_0
    for name, weight in peer.named_parameters():
        packed = gguf.quantize(weight.detach().numpy(), kind) if weight.ndim == 2 else weight.detach().numpy()
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), packed, raw_dtype=kind if weight.ndim == 2 else None
        )
        if weight.ndim == 2:
            weight.data = torch.tensor(gguf.dequantize(packed, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    e = load(tmp_path / "tiny.gguf").explain("hello")
    assert e.tokens == [*"hello"]
    assert relative_error(e.relevance, load(peer).explain(e.token_ids).relevance) < 1e-3


def test_offloaded_layers_give_the_same_result(tmp_path):
    tiny_model("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"), "cpu")
    places |= dict.fromkeys(("model.layers.1", "model.layers.2", "model.layers.3", "lm_head"), "disk")
    model, whole = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload"), load(tmp_path)
    layer = model.pipeline.engine.runner.module.model.layers[2]
    for options in ({}, {"recompute": True}):
        e, expected = model.explain(IDS, **options), whole.explain(IDS)
        assert relative_error(e.relevance, expected.relevance) < 1e-4
        assert relative_error(e.head_relevance, expected.head_relevance) < 1e-4
        assert layer.mlp.up_proj.weight.is_meta
    assert model.generate(IDS, 3).token_ids == whole.generate(IDS, 3).token_ids
    assert relative_error(model.head_weights(2).k, whole.head_weights(2).k) < 1e-5


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    (peer := tiny_model("olmo2")).save_pretrained(folder := tmp_path / "model")
    code = "import transformers\nopen({!r}, 'w').close()\nclass Own(transformers.Olmo2ForCausalLM): pass\n"
    (folder / "own.py").write_text(code.format(str(tmp_path / "ran")))
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(UnsupportedModelError, match="trust_remote_code=True"):
        load(folder)
    assert not (tmp_path / "ran").exists()
    assert_same_logits(load(folder, trust_remote_code=True), peer)
    assert (tmp_path / "ran").exists()


def test_a_pickle_is_never_opened_and_no_weight_is_made_up(tmp_path):
    (peer := tiny_model("olmo2")).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["Olmo2ForSequenceClassification"])
    with pytest.raises(CheckpointError, match=r"lacks weights.*score\.weight"):
        load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(peer.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        load(tmp_path)


def test_what_cannot_be_followed_is_refused_by_name():
    peer = tiny_model("olmo2")
    with pytest.raises(hw.ConfigError, match=r"headwise_torch\.relevance"):
        load(torch.nn.Linear(2, 2))
    with pytest.raises(UnsupportedModelError, match="float32 on cpu"):
        load(peer, dtype="float64")
    with pytest.raises(UnsupportedModelError, match="runs on torch"):
        load(peer, device="numpy")
    with pytest.raises(hw.ConfigError, match="devcie_map is not an option"):
        load(peer, devcie_map="auto")
    for option in ({"exact": hw.LRPConfig()}, {"attention_maps": True}):
        with pytest.raises(hw.ConfigError, match=f"{next(iter(option))} needs the native engine"):
            load(peer).explain(IDS, **option)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_object_runs_in_its_own_dtype(dtype):
    peer = tiny_model("olmo2").to(dtype)
    e = (model := load(peer)).explain(IDS, target=5)
    assert model.dtype == str(dtype).removeprefix("torch.")
    expected = load(copy.deepcopy(peer).double()).explain(IDS, target=5)
    assert relative_error(e.relevance, expected.relevance) <= 40 * torch.finfo(dtype).eps


def test_an_attention_function_of_the_users_is_followed():
    def windowed(module, q, k, v, mask, **_):
        behind = torch.arange(k.shape[2])[:, None] - torch.arange(k.shape[2])
        seen = (behind >= 0) & (behind < 32)  # longer than the trial pass at load
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2), None

    transformers.AttentionInterface.register("windowed", windowed)
    (peer := tiny_model("llama")).set_attn_implementation("windowed")
    expected = peer(torch.tensor([IDS * 6])).logits[0, -1].max().item()
    assert load(peer).explain(IDS * 6, score="logit").score == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("tokens", [slice(None), slice(-1, None)])
def test_an_answer_under_a_hook_is_what_each_step_gives_or_is_refused(tokens):
    def steer(module, args, y):
        y = y.clone()
        y[:, tokens] += torch.linspace(-1, 1, y.shape[-1])
        return y

    model = load(peer := tiny_model("olmo2"))
    peer.model.layers[1].register_forward_hook(steer)
    if tokens.start is None:
        first = model.explain_answer(IDS, [40, 41]).probabilities[0]
        assert first == pytest.approx(model.explain(IDS, target=40).probability, rel=1e-4)
    else:
        with pytest.raises(PromptError, match="one token at a time"):
            model.explain_answer(IDS, [40, 41])


def test_a_model_whose_modules_changed_is_loaded_again():
    model = load(peer := tiny_model("olmo2"))
    peft.get_peft_model(peer, peft.LoraConfig(target_modules=["o_proj"]))
    with pytest.raises(hw.StateError, match="load it again"):
        model.explain(IDS)


@pytest.mark.parametrize(
    "change",
    [
        lambda peer: peer.set_adapter("other"),
        lambda peer: peer.disable_adapter_layers(),
        lambda peer: peer.model.model.norm.register_forward_hook(lambda module, args, y: 2 * y),
    ],
)
def test_results_are_not_resumed_with_another_adapter_or_hook(change, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peer = peft.get_peft_model(tiny_model("olmo2"), config)
    peer.add_adapter("other", copy.deepcopy(config))
    (rows := tmp_path / "in.jsonl").write_text(json.dumps(IDS))
    assert [explain_dataset(load(peer), rows, tmp_path / "out.jsonl").resumed for _ in range(2)] == [0, 1]
    change(peer)
    with pytest.raises(hw.HeadwiseError, match="comes from another model"):
        explain_dataset(load(peer), rows, tmp_path / "out.jsonl")


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_contrastive_search_is_not_taken_for_sampling(architecture):
    with pytest.raises(hw.ConfigError, match="penalty_alpha"):
        load(tiny_model(architecture)).generate(IDS, 2, penalty_alpha=0.6, top_k=4)
