"""Every head on every family of encoders, against the transformers model that saved it."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise_models import Add, CheckpointError, Explanation, PromptError, evaluate, load
from headwise_models._evaluation.rollout import rollout
from models.heads.encoders import FAMILIES, LABELS, WORDS, inputs_for, logits_of, relevance, save_encoder, score_of
from support import DEVICES, relative_error, run_command
from tiny_models import edit_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning:headwise_models")
CLASSIFIER, TAGGER, FILLER, ANSWERER = HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMaskedLM",
    "ForQuestionAnswering",
)
TEXT, QUESTION = "the film in paris was badly good.", "who was in rome?"
CLOSE = 1e-6  # transformers turns ModernBERT's heads in float32


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def of(family, head):
        folder = tmp_path_factory.mktemp(family + head)
        return folder, *save_encoder(family, head, folder)

    return of


@pytest.fixture(scope="module")
def bert(saved):
    return cache(lambda head: load(saved("Bert", head)[0], dtype="float64"))


def asking(head, tokenizer):
    """The texts for a head, and the arguments of `explain` that give them."""
    texts = {TAGGER: [TEXT], FILLER: [TEXT.replace("paris", tokenizer.mask_token)]}.get(head, [QUESTION, TEXT])
    options = {"at": "paris"} if head == TAGGER else {}
    return texts, {"prompt": texts[0], "pair": [*texts, None][1], **options}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_relevance_are_those_of_transformers(saved, family, head):
    folder, peer, tokenizer = saved(family, head)
    texts, asked = asking(head, tokenizer)
    inputs = inputs_for(peer, tokenizer, *texts)
    logits = logits_of(peer(**inputs)).detach()
    for device, rule in zip(DEVICES, ("attnlrp", "cplrp", "attnlrp"), strict=True):
        model = load(folder, device=device, dtype="float64")
        e = model.explain(**asked, attention=rule, recompute=device == "torch")
        assert e.token_ids == inputs["input_ids"][0].tolist()
        assert relative_error(model.logits([e.token_ids]), logits) < CLOSE
        assert relative_error(model.run(texts[0], pair=asked["pair"]).logits, logits) < CLOSE
        score, expected = relevance(peer, lambda e=e: score_of(e, logits_of(peer(**inputs))[0]), rule)
        assert e.score == pytest.approx(score, rel=CLOSE)
        assert relative_error(e.relevance, expected) < CLOSE
    exact = model.explain(**asked, exact=hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True))
    assert relative_error(exact.relevance, e.relevance) < 1e-8
    live = load(peer, tokenizer=tokenizer, dtype="float64").explain(**asked)
    assert relative_error(live.relevance, e.relevance) < 1e-9


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", ["Bert", "Roberta", "ModernBert"])
def test_each_row_of_a_batch_is_as_it_is_alone(saved, family, head):
    folder, peer, tokenizer = saved(family, head)
    model, (texts, asked) = load(folder, dtype="float64"), asking(head, tokenizer)
    rows = [asked, asked | {"prompt": texts[0] + " the bad film"}]
    batch = model.explain_batch(**{f"{name}s": [row[name] for row in rows] for name in asked})
    for row, e in zip(rows, batch, strict=True):
        alone = model.explain(**row)
        assert (e.target, e.at, e.probability) == (alone.target, alone.at, pytest.approx(alone.probability))
        assert relative_error(e.layer_relevance, alone.layer_relevance) < 1e-9
        assert relative_error(e.relevance, alone.relevance) < 1e-9
    inputs = inputs_for(peer, tokenizer, [TEXT, QUESTION], padding=True)
    real = inputs["attention_mask"].numpy() == 1
    found, kept = model.logits(inputs["input_ids"], padding_mask=real), slice(None) if head == CLASSIFIER else real
    assert relative_error(hw.to_numpy(found)[kept], logits_of(peer(**inputs)).detach().numpy()[kept]) < CLOSE


@pytest.mark.parametrize("head", HEADS)
def test_an_edit_does_what_a_hook_does(saved, bert, head):
    _, peer, tokenizer = saved("Bert", head)
    (texts, asked), push = asking(head, tokenizer), torch.linspace(-1, 1, 12, dtype=torch.float64)
    edit = Add("layers.0.output", push)
    with peer.bert.encoder.layer[0].register_forward_hook(lambda module, inputs, y: y + push):
        logits = logits_of(peer(**inputs_for(peer, tokenizer, *texts))).detach()
    assert relative_error(bert(head).run(texts[0], pair=asked["pair"], edit=edit).logits, logits) < 1e-9
    e = bert(head).explain(**asked, edit=edit)
    assert e.score == pytest.approx(score_of(e, logits[0]).item(), rel=1e-9)


@pytest.mark.parametrize("head", HEADS[1:])
def test_the_command_gives_the_page_the_json_and_a_dataset(saved, bert, head, tmp_path):
    folder, _, tokenizer = saved("Bert", head)
    texts, asked = asking(head, tokenizer)
    e, flags = bert(head).explain(**asked), [f"--{name}={asked[name]}" for name in ("pair", "at") if asked.get(name)]
    command = ["explain", folder, "--dtype=float64"]
    stored = Explanation.from_dict(json.loads(run_command(*command, texts[0], *flags, "--json").stdout))
    assert (stored.at, stored.target) == (e.at, e.target)
    assert relative_error(stored.relevance, e.relevance) < 1e-9
    shown = run_command(*command, texts[0], *flags, "--attention-maps", "--html", tmp_path / "page.html")
    assert (shown.exit_code, repr(e.target) in shown.stdout) == (0, True)
    assert f"{e.score:.3f}" in (tmp_path / "page.html").read_text()
    (tmp_path / "in.csv").write_text(f"text,pair,at\n{texts[0]},{asked['pair']},paris\nthe film,,rome\n")
    columns = [f"--{name}-column={name}" for name in ("pair", "at") if asked.get(name)]
    good, bad = map(json.loads, run_command(*command, "--input", tmp_path / "in.csv", *columns).stdout.splitlines())
    assert relative_error(np.array(good["relevance"]), e.relevance) < 1e-9
    assert {TAGGER: "'rome' is not a word", FILLER: "has no mask", ANSWERER: "is empty"}[head] in bad["error"]


def test_a_word_is_tagged_by_its_first_token(saved, bert):
    _, peer, tokenizer = saved("Bert", TAGGER)
    inputs = tokenizer(TEXT, return_tensors="pt")
    odds, tags = peer(**inputs).logits[0].softmax(-1), bert(TAGGER).tag(TEXT)
    assert [tag.word for tag in tags] == TEXT.replace(".", " .").split()
    for index, tag in enumerate(tags):
        assert tag.at == inputs.word_to_tokens(index).start
        assert (tag.label, tag.probability) == (LABELS[odds[tag.at].argmax()], pytest.approx(odds[tag.at].max().item()))
        e = bert(TAGGER).explain(TEXT, at=tag.word)
        assert (e.at, e.prediction) == ([tag.at], tag.label)
        assert bert(TAGGER).lens(TEXT, at=tag.word)[-1].tokens[0] == tag.label


def test_a_mask_is_found_or_chosen(bert):
    model = bert(FILLER)
    e = model.explain("the [MASK] was [MASK]", at=4, target="##ly", contrast="Paris")
    logits = model.run("the [MASK] was [MASK]").logits[0, 4]
    assert (model.mask_token, e.at, e.target, e.contrast) == ("[MASK]", [4], "##ly", "paris")
    assert e.score == pytest.approx(logits[e.target_id] - logits[e.contrast_id])
    assert model.lens("the [MASK] was")[-1].ids[0] == model.explain("the [MASK] was").prediction_id


@given(words=st.lists(st.sampled_from([*WORDS, "badly", "Zürich"]), min_size=1, max_size=15))
def test_the_answer_is_the_best_span_of_the_context(saved, bert, words):
    (_, peer, tokenizer), context = saved("Bert", ANSWERER), "  ".join(words)
    inputs = tokenizer(QUESTION, context, return_tensors="pt")
    logits = logits_of(peer(**inputs))[0].tolist()
    own = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
    score, first, last = max((logits[i][0] + logits[j][1], i, j) for i in own for j in own if i <= j)
    answer, e = bert(ANSWERER).answer(QUESTION, context), bert(ANSWERER).explain(QUESTION, pair=context)
    whole = [inputs.word_to_chars(inputs.token_to_word(index), sequence_index=1) for index in (first, last)]
    assert (answer.start, answer.end) == (whole[0].start, whole[1].end)
    assert answer == context[answer.start : answer.end] == e.prediction
    assert (answer.score, e.score, e.at) == (pytest.approx(score), pytest.approx(score), [first, last])
    assert answer.no_answer_score == pytest.approx(sum(logits[0]))


def test_another_span_is_given_by_its_text_or_its_characters(bert):
    def explain(prompt=QUESTION, pair=TEXT, **options):
        return bert(ANSWERER).explain(prompt, pair=pair, **options)

    first, second = explain(target="in paris"), explain(target=(22, 27))
    assert (first.target, second.target, explain(target="was").at) == ("in paris", "badly", [11, 11])
    between = explain(target="in paris", contrast="badly")
    assert relative_error(between.relevance, first.relevance - second.relevance) < 1e-9
    assert explain(first.token_ids, None).at == explain().at


@pytest.mark.parametrize(
    ("head", "prompt", "options", "message"),
    [
        (TAGGER, TEXT, {}, "say which to explain with at"),
        (TAGGER, TEXT, {"at": "rome"}, "'rome' is not a word of the prompt"),
        (TAGGER, TEXT, {"at": "par"}, "'par' is not a word"),
        (TAGGER, "good film good", {"at": "good"}, "2 times; give one of the tokens 1, 3"),
        (TAGGER, TEXT, {"at": 11}, "the index 11, outside"),
        (TAGGER, TEXT, {"at": 1.0}, "at must be a word"),
        (TAGGER, TEXT, {"at": 1, "target": "PER"}, "'PER' is not a label"),
        (FILLER, TEXT, {}, r"no mask; put \[MASK\]"),
        (FILLER, "[MASK] [MASK]", {}, "2 masks"),
        (FILLER, "[MASK]", {"target": "badly"}, "is 2 tokens"),
        (FILLER, "[MASK]", {"target": "zebra"}, "'zebra' is not in the vocabulary"),
        (ANSWERER, QUESTION, {}, "needs its context"),
        (ANSWERER, QUESTION, {"pair": TEXT, "target": "rome"}, "'rome' is not in the context"),
        (ANSWERER, QUESTION, {"pair": TEXT, "target": (3, 99)}, "does not lie within"),
        (ANSWERER, QUESTION, {"pair": TEXT, "target": "film", "contrast": "film"}, "must differ"),
        (ANSWERER, QUESTION * 7, {"pair": TEXT}, "the question leaves"),
        (ANSWERER, [2, 5, 3], {}, "has no context"),
    ],
)
def test_bad_input_is_refused_by_name(bert, head, prompt, options, message):
    with pytest.raises(PromptError, match=message):
        bert(head).explain(prompt, **options)


@pytest.mark.parametrize(
    ("head", "arguments", "message"),
    [
        (CLASSIFIER, ["explain", TEXT, "--at-index=1"], "--at-index needs a token classifier"),
        (TAGGER, ["explain", TEXT, "--at=film", "--at-index=1"], "--at-index does not go with --at"),
        (TAGGER, ["explain", TEXT, "--prompt-name=query"], "--prompt-name needs a sentence embedder"),
        (TAGGER, ["explain", "--input=-"], "needs at_column"),
        (FILLER, ["explain", TEXT, "--generate=2"], "is a masked language model"),
        (ANSWERER, ["generate", TEXT], "is a question answerer"),
        (FILLER, ["evaluate"], "evaluate takes a language model or a text classifier"),
    ],
)
def test_the_commands_refuse_what_a_head_cannot_do(saved, head, arguments, message):
    result = run_command(arguments[0], saved("Bert", head)[0], *arguments[1:])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Bert", FILLER, {"tie_word_embeddings": False, "hidden_act": "relu"}),
        ("Roberta", FILLER, {"tie_word_embeddings": False, "hidden_act": "relu", "pad_token_id": 7}),
        ("Camembert", TAGGER, {}),
        ("DistilBert", FILLER, {"sinusoidal_pos_embds": True, "activation": "relu"}),
        ("ModernBert", CLASSIFIER, {"classifier_pooling": "mean", "classifier_bias": True, "local_attention": 7}),
        ("ModernBert", CLASSIFIER, {"classifier_activation": "silu", "hidden_activation": "relu", "norm_eps": 0.1}),
        ("ModernBert", FILLER, {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "decoder_bias": False}),
        ("ModernBert", FILLER, {"global_rope_theta": 30.0, "local_rope_theta": 5.0, "tie_word_embeddings": False}),
    ],
)
def test_a_configs_options_are_followed(family, head, options, tmp_path):
    peer, _ = save_encoder(family, head, tmp_path, **options)
    ids = torch.tensor([[2, 5, 7, 1, 9, 0, 7, 11, 12, 6, 8, 3]])  # RoBERTa's positions skip a pad
    assert relative_error(load(tmp_path, dtype="float64").logits(ids), peer(ids).logits.detach()) < CLOSE


def test_a_checkpoint_from_pretraining_fills_masks(tmp_path):
    peer, _ = save_encoder("Bert", "ForPreTraining", tmp_path)
    expected = peer(torch.tensor([[2, 4, 3]])).prediction_logits.detach()
    assert relative_error(load(tmp_path, dtype="float64").logits([[2, 4, 3]]), expected) < 1e-9


def test_robertas_context_starts_after_its_pad(saved):
    model = load(saved("Roberta", TAGGER)[0])
    assert hw.to_numpy(model.logits([[5] * 38])).shape == (1, 38, 3)
    with pytest.raises(PromptError, match="context of 38"):
        model.logits([[5] * 39])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Roberta", {"is_decoder": True}, "is_decoder"),
        ("Roberta", {"pad_token_id": 39}, "pad_token_id"),
        ("Bert", {"architectures": ["BertForMaskedLM", "BertModel"]}, "one kind of head"),
        ("ModernBert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("ModernBert", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("ModernBert", {"is_causal": True}, "is_causal"),
    ],
)
def test_other_options_are_refused_by_name(family, changes, message, tmp_path):
    save_encoder(family, FILLER, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_rollout_starts_from_every_token_that_is_pooled(tmp_path):
    save_encoder("ModernBert", CLASSIFIER, tmp_path, classifier_pooling="mean")
    model = load(tmp_path, dtype="float64")
    maps = model.explain(TEXT, attention_maps=True).attention_maps
    flow = np.linalg.multi_dot([(weights.mean(0) + np.eye(11)) / 2 for weights in reversed(maps)]).mean(0)
    assert relative_error(rollout(model.pipeline, model.pipeline.process(TEXT)), flow) < 1e-9
    curve = evaluate(model, [TEXT, QUESTION], methods=["attnlrp"], steps=2).most_first["attnlrp"]
    assert curve[0, 0] == pytest.approx(model.explain(TEXT).score)
