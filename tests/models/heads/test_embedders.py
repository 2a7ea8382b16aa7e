"""Sentence embedders, against the sentence-transformers that saved them."""

import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import headwise as hw
from headwise_models import (
    Add,
    CheckpointError,
    Explanation,
    LanguageModel,
    MaskedLanguageModel,
    PromptError,
    SentenceEmbedder,
    explain_dataset,
    load,
)
from models.heads.encoders import FAMILIES, relevance, save_encoder
from support import DEVICES, relative_error, run_command
from tiny_models import edit_json, save_tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning:headwise_models")
TEXTS = ["the film in Paris was badly good.", "who?", " good [SEP] bad "]
PROMPTS = {"query": "who was ", "document": "the film "}
GENERAL, BODY = "config_sentence_transformers.json", "sentence_bert_config.json"
CLOSE = 1e-6  # transformers turns heads, and finds an RMS, in float32


def save_embedder(folder, family="Bert", pooling="mean", after=(), include_prompt=True, **options):
    if family == "Qwen3":
        save_tiny(family, folder / "body")
        edit_json(folder / "body/tokenizer_config.json", tokenizer_class="TokenizersBackend", pad_token="~")
    else:
        save_encoder(family, "Model", folder / "body")
    body = Transformer(str(folder / "body"))
    modules = [body, Pooling(body.get_embedding_dimension(), pooling, include_prompt), *after]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def peer_of(folder):
    return SentenceTransformer(str(folder), device="cpu").double().eval()


def check(folder, device="numpy", rule="attnlrp", **names):
    """The embeddings, their similarity, and its relevance with the other embedding and all lengths held."""
    model, peer = load(folder, device=device, dtype="float64"), peer_of(folder)
    first, second = names.get("prompt_name"), names.get("pair_prompt_name")
    vectors = [peer.encode(TEXTS, prompt_name=name, convert_to_tensor=True) for name in (first, second)]
    assert relative_error(model.embed(TEXTS, prompt_name=first, batch_size=2), vectors[0]) < CLOSE

    def unit(x):
        return x / x.norm().detach()

    def embedded(text, name):
        features = peer.preprocess([text], prompt=peer.prompts.get(name or peer.default_prompt_name))
        for module in peer:
            if isinstance(module, Normalize):
                features["sentence_embedding"] = unit(features["sentence_embedding"])
            else:
                features = module(features)
        kept = features["sentence_embedding"][0, : peer.truncate_dim]
        return unit(kept) if peer.similarity_fn_name == "cosine" else kept

    _, both = relevance(peer[0].model, lambda: embedded(TEXTS[0], first) @ embedded(TEXTS[1], second), rule)
    e = model.explain(TEXTS[0], pair=TEXTS[1], attention=rule, **names)
    assert e.score == pytest.approx(peer.similarity(vectors[0][:1], vectors[1][1:2]).item(), rel=CLOSE)
    assert relative_error(e.relevance, both / 2) < CLOSE
    return model, e


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("plain"), after=[Normalize()], prompts=PROMPTS)


@pytest.fixture
def copy(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "copy")


@pytest.mark.parametrize("family", [*FAMILIES, "Qwen3"])
def test_each_family_embeds(family, tmp_path):
    model, e = check(save_embedder(tmp_path, family, "lasttoken" if family == "Qwen3" else "mean"))
    assert relative_error(pickle.loads(pickle.dumps(model)).embed(TEXTS[0]), model.embed(TEXTS)[0]) < 1e-9
    for token, (start, end), segment, added in zip(e.tokens, e.offsets, e.segments, e.is_template, strict=True):
        assert added or TEXTS[segment][start:end] == token


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_dense_layers_after_a_prompt(include_prompt, tmp_path):
    torch.manual_seed(0)
    after = [Dense(72, 9), Dense(9, 7, bias=False, activation_function=torch.nn.Identity()), Normalize()]
    save_embedder(tmp_path, "Bert", Pooling.POOLING_MODES, after, include_prompt, prompts=PROMPTS)
    for device, rule in zip(DEVICES, ("attnlrp", "cplrp", "attnlrp"), strict=True):
        model, e = check(tmp_path, device, rule, prompt_name="query", pair_prompt_name="document")
    assert e.is_template[:4].tolist() == [True, True, True, False]
    assert e.relevance_of((0, 3)) == e.relevance[3]
    exact = hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True)
    found = model.explain(TEXTS[0], pair=TEXTS[1], prompt_name="query", pair_prompt_name="document", exact=exact)
    assert relative_error(found.relevance, e.relevance) < 1e-8


@pytest.mark.parametrize(
    "changes",
    [
        {GENERAL: {"default_prompt_name": "query"}},
        {GENERAL: {"truncate_dim": 5}},
        {GENERAL: {"truncate_dim": 5, "similarity_fn_name": "dot"}},
        {BODY: {"do_lower_case": True}, "tokenizer_config.json": {"do_lower_case": False}},
    ],
)
def test_settings_are_followed(copy, changes):
    for name, values in changes.items():
        edit_json(copy / name, **values)
    check(copy)


def test_older_files_have_a_flag_for_each_pooling(copy):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (copy / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 12, **flags}))
    assert check(copy)[0].embed("good").shape == (24,)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_with_a_warning(copy, side):
    edit_json(copy / BODY, max_seq_length=6)
    edit_json(copy / "tokenizer_config.json", truncation_side=side)
    with pytest.warns(UserWarning, match=f"cut on the {side} to this checkpoint's max_seq_length of 6"):
        check(copy)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (GENERAL, {"default_prompt_name": "other"}, "default_prompt_name"),
        (GENERAL, {"model_type": "SparseEncoder"}, "model_type='SparseEncoder'"),
        (GENERAL, {"prompts": ["query"]}, "prompts in"),
        (BODY, {"processing_kwargs": {"text": {"max_length": 3}}}, "processing_kwargs"),
        (BODY, {"query_length": 3}, "query_length"),
        (BODY, {"max_seq_length": "long"}, "max_seq_length"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
    ],
)
def test_other_settings_are_refused_by_name(copy, name, changes, message):
    edit_json(copy / name, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM", "path": "2"}, "LSTM"),
        ({"type": "mine.Normalize", "path": "2"}, "mine.Normalize"),
        ({"type": "sentence_transformers.models.Dense", "path": "2"}, "2/config.json is missing"),
        ({"type": "sentence_transformers.models.Dense", "path": "../2"}, "a folder beside it"),
    ],
)
def test_other_modules_are_refused_by_name(copy, module, message):
    (copy / "modules.json").write_text(json.dumps([*json.loads((copy / "modules.json").read_text())[:2], module]))
    with pytest.raises(CheckpointError, match=message):
        load(copy)


def test_bad_input_is_refused_by_name(copy):
    edit_json(copy / GENERAL, similarity_fn_name="euclidean")
    with pytest.raises(hw.ConfigError, match="'euclidean'; only cosine and dot"):
        load(copy).explain("good", pair="bad")
    edit_json(copy / GENERAL, similarity_fn_name=None)
    model = load(copy)
    for call, error, message in (
        (partial(model.explain, "good"), PromptError, "needs pair"),
        (partial(model.explain, "good", pair=" "), PromptError, "pair is empty"),
        (partial(model.embed, ["good", None]), PromptError, r"\[1\]: the prompt is None"),
        (partial(model.embed, "good", prompt_name="passage"), hw.ConfigError, "'passage' is not among"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert "has only a similarity" in run_command("explain", copy, "good", "--pair=bad", "--target=1").stderr


def test_a_batch_maps_and_an_edit(plain):
    model, peer, push = load(plain, dtype="float64"), peer_of(plain), torch.linspace(-1, 1, 12, dtype=torch.float64)
    for e, texts in zip(model.explain_batch(TEXTS[:2], pairs=TEXTS[1:]), (TEXTS[:2], TEXTS[1:]), strict=True):
        alone = model.explain(texts[0], pair=texts[1], attention_maps=True, recompute=True)
        assert relative_error(e.relevance, alone.relevance) < 1e-9
        assert np.bincount(e.segments, e.layer_relevance[-1]) == pytest.approx([e.score / 2] * 2)
        assert sum(vars(e.account).values()) == pytest.approx(e.score)
        assert ((alone.attention_maps[0] > 0) == (e.segments[:, None] == e.segments)).all()
    with peer[0].model.encoder.layer[0].register_forward_hook(lambda module, inputs, y: y + push):
        expected = peer.encode(TEXTS, convert_to_tensor=True)
    edit = Add("layers.0.output", push)
    assert relative_error(model.embed(TEXTS, edit=edit), expected) < 1e-9
    assert relative_error(model.run(TEXTS, edit=edit).logits, expected) < 1e-9
    assert model.explain(TEXTS[0], pair=TEXTS[1], edit=edit).score == pytest.approx(expected[0] @ expected[1])


def test_the_command_gives_the_page_the_json_and_a_dataset(copy, tmp_path):
    e = load(copy).explain(TEXTS[0], pair=TEXTS[1], prompt_name="query")
    command = ["explain", copy, "--prompt-name=query"]
    stored = Explanation.from_dict(json.loads(run_command(*command, TEXTS[0], "--pair", TEXTS[1], "--json").stdout))
    assert (stored.score, stored.probability, stored.score_kind) == (e.score, None, "cosine")
    files = ["--attention-maps", "--html", tmp_path / "page.html", "--png", tmp_path / "figure.png"]
    assert f"{e.score:.3f}" in run_command(*command, TEXTS[0], "--pair", TEXTS[1], *files).stdout
    assert f"{e.score:.3f}" in (tmp_path / "page.html").read_text()
    (tmp_path / "in.csv").write_text(f"text,other\n{TEXTS[0]},{TEXTS[1]}\n")
    printed = run_command(*command, "--input", tmp_path / "in.csv", "--pair-column=other")
    assert json.loads(printed.stdout)["score"] == pytest.approx(e.score)


def test_results_are_not_resumed_with_another_pooling(copy, tmp_path):
    (tmp_path / "in.txt").write_text("good\n")
    explain_dataset(load(copy), tmp_path / "in.txt", tmp_path / "out.jsonl", pair="bad")
    edit_json(copy / "1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(hw.HeadwiseError, match="overwrite"):
        explain_dataset(load(copy), tmp_path / "in.txt", tmp_path / "out.jsonl", pair="bad")


def test_objects_in_memory(plain):
    peer = SentenceTransformer(str(plain), device="cpu")
    assert relative_error(load(peer).embed(TEXTS), peer.encode(TEXTS)) < 1e-5
    with pytest.warns(UserWarning, match="embeds a text as its tokens' mean"):
        bare = load(peer[0].model, tokenizer=peer.tokenizer)
    assert bare.explain(TEXTS[0], pair=TEXTS[1]).score == pytest.approx(np.dot(*peer.encode(TEXTS[:2])), abs=1e-5)


def test_expect_chooses_between_a_head_and_an_embedder(plain, tmp_path):
    save_encoder("Bert", "ForMaskedLM", tmp_path / "masked")
    with pytest.warns(UserWarning, match="no modules.json"):
        model = load(tmp_path / "masked", expect=SentenceEmbedder)
    assert relative_error(model.embed(TEXTS), peer_of(tmp_path / "masked").encode(TEXTS)) < 1e-5
    save_tiny("Qwen3", tmp_path / "causal")
    for name, kind in (("masked", MaskedLanguageModel), ("causal", LanguageModel)):
        shutil.copy(plain / "modules.json", tmp_path / name)
        shutil.copytree(plain / "1_Pooling", tmp_path / name / "1_Pooling")
        assert isinstance(load(tmp_path / name), SentenceEmbedder)
        assert isinstance(load(tmp_path / name, expect=kind), kind)


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", "SEQ_CLS"])
def test_an_adapter_on_an_embedder(copy, tmp_path, task):
    import peft

    kind = transformers.AutoModel if task == "FEATURE_EXTRACTION" else transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(task_type=task, r=2, target_modules=["query"], init_lora_weights=False)
    tuned = peft.get_peft_model(kind.from_pretrained(copy), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    output = tuned(input_ids=torch.tensor([[2, 5, 6, 3]]))
    expected = output.logits if task == "SEQ_CLS" else torch.nn.functional.normalize(output[0].mean(1))
    assert relative_error(load(tmp_path / "adapter").run([2, 5, 6, 3]).logits, expected.detach()) < 1e-5
