"""Tiny random encoder-decoders, against the transformers models that saved them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

import headwise as hw
from headwise_models import (
    Add,
    CheckpointError,
    Explanation,
    LanguageModel,
    PromptError,
    evaluate,
    explain_dataset,
    load,
)
from headwise_models._families.t5 import _buckets
from models.families.autograd_rules import centered, relevance
from models.families.tiny_seq2seq import CASES, save_seq2seq
from support import DEVICES, logits_check, relative_error, run_command
from tiny_models import edit_json

RANDOM = np.random.default_rng(0)
SOURCES, WRITTEN = RANDOM.integers(3, 256, (2, 19)), RANDOM.integers(3, 256, (2, 15))
SOURCE, ANSWER = SOURCES[0].tolist(), WRITTEN[0].tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp(case) for case in CASES}
    return {case: (folder, save_seq2seq(case, folder)) for case, folder in folders.items()}


@pytest.fixture(params=CASES)
def pair(request, saved):
    return saved[request.param]


@pytest.fixture
def flan(saved, tmp_path):
    return shutil.copytree(saved["flan"][0], tmp_path / "model")


def opening_of(peer):
    settings = peer.generation_config
    return [token for token in (settings.decoder_start_token_id, settings.forced_bos_token_id) if token is not None]


def test_logits_and_greedy_tokens(pair):
    folder, peer = pair
    check = logits_check(peer, SOURCES, decoder_input_ids=WRITTEN)
    new = peer.generate(torch.tensor([SOURCE]), max_new_tokens=14, no_repeat_ngram_size=1, use_cache=False)[0, 1:]
    for device in DEVICES:
        model = load(folder, device=device, expect=LanguageModel)
        check(model.logits(SOURCES, decoder_ids=WRITTEN))
        assert model.generate(SOURCE, 14, no_repeat_ngram_size=1).token_ids == new.tolist()


def test_padded_rows_equal_their_own_runs(pair):
    model = load(pair[0])
    real, kept = (RANDOM.random(ids.shape) < 0.7 for ids in (SOURCES, WRITTEN))
    padded = hw.to_numpy(model.logits(SOURCES, decoder_ids=WRITTEN, padding_mask=real, decoder_padding_mask=kept))
    for row in range(2):
        check = logits_check(pair[1], SOURCES[None, row, real[row]], decoder_input_ids=WRITTEN[None, row, kept[row]])
        check(padded[None, row, kept[row]])


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_the_relevance_of_an_answer_is_that_of_autograd_through_the_same_rules(pair, rule):
    folder, peer = pair
    written = opening_of(peer) + ANSWER[:-1]
    score, expected = relevance(peer, centered(*ANSWER), rule, input_ids=SOURCE, decoder_input_ids=written)
    for device in DEVICES:
        e = load(folder, device=device).explain_answer(SOURCE, ANSWER, attention=rule, per_token=False)
        assert e.token_ids == SOURCE + written
        assert e.segments.tolist() == [0] * len(SOURCE) + [1] * len(written)
        assert relative_error(e.relevance, expected) < 1e-4
        assert e.score == pytest.approx(score, rel=1e-4)


def test_every_way_to_relevance_agrees(pair):
    model = load(pair[0], device="reference", dtype="float64")
    exact = model.explain_answer(SOURCE, ANSWER[:3], exact=hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True))
    for recompute in (False, True):
        e = model.explain_answer(SOURCE, ANSWER[:3], recompute=recompute)
        for name in ("matrix", "layer_relevance", "head_relevance"):
            assert relative_error(getattr(e, name), getattr(exact, name)) < 1e-8
    first = model.explain(SOURCE, target=ANSWER[0])
    assert relative_error(e.steps[0].relevance, first.relevance) < 1e-9
    assert e.steps[0].tokens == first.tokens
    assert e.steps[0].target == first.target


def test_layers_are_the_encoders_and_then_the_decoders(saved):
    e = load(saved["flan"][0]).explain_answer(SOURCE, ANSWER[:4], attention="cplrp")
    assert e.head_counts == [3, 3, 6, 6, 6]
    assert not e.layer_relevance[:2, len(SOURCE) :].any()
    assert not e.layer_relevance[2:, : len(SOURCE)].any()
    # With no biases, CP-LRP conserves the score, and all that reaches the source passes the heads that read it.
    assert e.account.tokens == pytest.approx(e.score, rel=1e-4)
    assert e.head_relevance[2:, 3:].sum() == pytest.approx(e.relevance[: len(SOURCE)].sum(), rel=1e-4)


def test_a_batch_equals_its_rows(pair):
    model, sources = load(pair[0]), [SOURCE[:4], SOURCE, "a text"]
    for source, e in zip(sources, model.explain_batch(sources, attention_maps=True), strict=True):
        alone = model.explain(source, attention_maps=True)
        assert e.tokens == alone.tokens
        assert relative_error(e.layer_relevance, alone.layer_relevance) < 1e-4
        assert relative_error(e.relevance, alone.relevance) < 1e-4
        assert all(relative_error(*maps) < 1e-4 for maps in zip(e.attention_maps, alone.attention_maps, strict=True))


def test_attention_maps_run_over_the_source_and_the_decoders_tokens(pair):
    folder, peer = pair
    written, edge = opening_of(peer) + ANSWER[:3], len(SOURCE)
    theirs = peer(torch.tensor([SOURCE]), decoder_input_ids=torch.tensor([written]), output_attentions=True)
    e = load(folder).explain_answer(SOURCE, ANSWER[:4], attention_maps=True)
    own, crossing = np.split(e.attention_maps[-1], 2)
    assert relative_error(e.attention_maps[1][:, :edge, :edge], theirs.encoder_attentions[1][0]) < 1e-4
    assert relative_error(own[:, edge:, edge:], theirs.decoder_attentions[-1][0]) < 1e-4
    assert relative_error(crossing[:, edge:, :edge], theirs.cross_attentions[-1][0]) < 1e-4
    assert not own[:, :, :edge].any()
    assert not crossing[:, :edge].any()
    assert e.steps[0].attention_maps[-1].shape[1:] == (len(e.steps[0].tokens),) * 2


def test_a_generated_answer_is_explained_as_it_was_made(pair, tmp_path):
    model, settings = load(pair[0]), {"no_repeat_ngram_size": 1}
    e = model.explain_answer("a source", max_new_tokens=5, settings=settings)
    made = [model.decoder_start_token_id, *model.generate("a source", 5, **settings).token_ids]
    assert e.token_ids[8:] + e.answer_ids[-1:] == made
    assert e.relevance_of("source") == pytest.approx(e.relevance[2:8].sum(), rel=1e-5)
    assert Explanation.from_dict(json.loads(json.dumps(e.to_dict()))).matrix.shape == e.matrix.shape
    e.save_html(tmp_path / "page.html")


@pytest.mark.parametrize(("count", "reach"), [(32, 128), (8, 11), (4, 3), (64, 256), (320, 800), (33, 1000)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_buckets_of_distances_are_those_of_transformers(count, reach, causal):
    distances = torch.arange(-2 * reach, 2 * reach + 1)
    expected = T5Attention._relative_position_bucket(distances, not causal, count, reach)
    assert _buckets(count, reach, causal=causal)[distances.clip(-reach, reach) + reach].tolist() == expected.tolist()


def test_the_config_of_transformers_4_gives_the_same(saved, flan):
    config = json.loads((flan / "config.json").read_text())
    old = {k: v for k, v in config.items() if k not in ("scale_decoder_outputs", "dense_act_fn", "is_gated_act")}
    (flan / "config.json").write_text(json.dumps(old | {"tie_word_embeddings": False}))
    assert relative_error(load(flan).logits(SOURCES), load(saved["flan"][0]).logits(SOURCES)) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"feed_forward_proj": "gated-mish", "dense_act_fn": None}, "feed_forward_proj"),
        ({"relative_attention_max_distance": 2}, "relative_attention_max_distance"),
        ({"relative_attention_max_distance": 10**12}, "relative_attention_max_distance"),
        ({"is_encoder_decoder": False}, "is_encoder_decoder"),
        ({"num_decoder_layers": 2}, "no use for"),
        ({"decoder_start_token_id": None}, "decoder_start_token_id"),
        ({"decoder_start_token_id": 256}, "decoder_start_token_id"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(flan, changes, message):
    edit_json(flan / "config.json", **changes)
    (flan / "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match=message):
        load(flan)


def test_bad_input_is_named(flan):
    edit_json(flan / "generation_config.json", num_beams=4)
    model = load(flan)
    with pytest.raises(PromptError, match="a row for each of the 2"):
        model.logits(SOURCES, decoder_ids=WRITTEN[:1])
    with pytest.raises(PromptError, match="decoder_ids has the id 256"):
        model.logits(SOURCES, decoder_ids=[[0], [256]])
    with pytest.raises(hw.ShapeError, match="decoder_padding_mask"):
        model.logits(SOURCES, decoder_ids=WRITTEN, decoder_padding_mask=SOURCES > 0)
    with pytest.raises(PromptError, match="the answer is empty"):
        model.explain_answer(SOURCE, "")
    with pytest.raises(hw.ConfigError, match="sampling among num_beams=4"):
        model.generate(SOURCE, do_sample=True)


def test_datasets_and_the_evaluation_take_it(flan, tmp_path):
    model, texts = load(flan), ["one source", "and a longer source"]
    (tmp_path / "rows.txt").write_text("\n".join(texts))
    explain_dataset(model, tmp_path / "rows.txt", tmp_path / "out.jsonl")
    for text, line in zip(texts, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        assert relative_error(np.array(json.loads(line)["relevance"]), model.explain(text).relevance) < 1e-4
    for deletion in ("zero", "remove"):
        curves = evaluate(model, texts, deletion=deletion, steps=2).most_first["attnlrp"]
        assert curves[0, 0] == pytest.approx(model.explain(texts[0]).score, rel=1e-4)
    last = model.explain(texts[0][-1], target=model.explain(texts[0]).target_id)
    assert curves[0, -1] == pytest.approx(last.score, abs=1e-4)


def test_the_diff_runs_both_stacks(pair):
    found = hw.diff("reference", "numpy", load(pair[0]), SOURCE)
    assert found.ok
    assert "layers.3.cross_attention.context" in json.dumps(found.to_dict())


def test_the_commands_take_it(flan):
    model = load(flan)
    generated = json.loads(run_command("generate", flan, "a source", "--max-new-tokens", "3", "--json").stdout)
    assert generated["token_ids"] == model.generate("a source", 3).token_ids
    explained = json.loads(run_command("explain", flan, "a source", "--answer", "yes", "--json").stdout)
    assert relative_error(np.array(explained["relevance"]), model.explain_answer("a source", "yes").relevance) < 1e-5


def test_an_edit_of_either_stack_holds_in_logits_generation_and_explanation(pair):
    folder, peer = pair
    model, stacks = load(folder), (peer.get_encoder(), peer.get_decoder())
    first, second = ((stack.block if hasattr(stack, "block") else stack.layers)[0] for stack in stacks)
    push = torch.tensor(RANDOM.normal(size=peer.config.d_model), dtype=torch.float32)

    def pushed(where, module, inputs, output):
        x = output[0] if isinstance(output, tuple) else output
        x[:, where] += push

    edit = [Add("layers.0.output", push, tokens=[3]), Add("layers.2.output", push)]
    with first.register_forward_hook(partial(pushed, 3)), second.register_forward_hook(partial(pushed, slice(None))):
        written = peer.generate(torch.tensor([SOURCE]), max_new_tokens=8, no_repeat_ngram_size=1, use_cache=False)
        logits = peer(torch.tensor([SOURCE]), decoder_input_ids=written[:, :-1]).logits
        check = logits_check(peer, [SOURCE], decoder_input_ids=written[:, :-1])
    check(model.logits([SOURCE], decoder_ids=written[:, :-1], edit=edit))
    assert model.generate(SOURCE, 8, no_repeat_ngram_size=1, edit=edit).token_ids == written[0, 1:].tolist()
    e = model.explain_answer(SOURCE, written[0, 1:].tolist(), edit=edit, per_token=False)
    assert e.score == pytest.approx(centered(*e.answer_ids)(logits[0]).item(), rel=1e-4)


def test_a_run_and_the_lens_end_in_the_first_new_token(pair):
    model = load(pair[0])
    logits = hw.to_numpy(model.logits([SOURCE], decoder_ids=[opening_of(pair[1])]))[:, -1]
    assert relative_error(model.run(SOURCE).logits, logits) < 1e-5
    layers = model.lens(SOURCE)
    assert layers[0].layer == 2
    assert relative_error(layers[-1].logits, logits[0]) < 1e-5


@pytest.mark.parametrize(("case", "sizes"), [("flan", {}), ("bart", {"max_position_embeddings": 128})])
def test_cite_reports_the_drops_of_transformers(case, sizes, tmp_path):
    pair = tmp_path, save_seq2seq(case, tmp_path, **sizes).double()
    model, passages = load(pair[0], dtype="float64"), ["Red. Blue.", "Tan"]
    answer = model.explain_answer("?", "Red").answer_ids

    def log_probability(*kept):
        source = "\n\n".join(["Answer the question from these passages.", *kept, "Question: Hue?\nAnswer:"])
        written = torch.tensor([[*opening_of(pair[1]), *answer[:-1]]])
        logits = pair[1](torch.tensor([model.tokenizer.encode(source)]), decoder_input_ids=written).logits
        return logits[0, -len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum().item()

    drops = model.cite("Hue?", passages, "Red", check=True).drops
    expected = {i: log_probability(*passages) - log_probability(passages[1 - i]) for i in range(2)}
    assert drops == pytest.approx(expected, abs=1e-4)
