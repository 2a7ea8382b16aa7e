"""A pair typed as "first [SEP] second", against transformers given the two texts."""

import json

import numpy as np
import pytest
import torch
import transformers

from headwise_models import PromptError, evaluate, explain_dataset, load
from headwise_models._diffing.adapter import adapt
from models.heads.restated import save_classifier
from support import relative_error, run_command
from tiny_models import edit_json

PAIRS = [("the good film", "bad"), ("bad", "the film was badly good !"), ("the film", None)]
FIRSTS, SECONDS = zip(*PAIRS, strict=True)
TYPED = [first if second is None else f"{first} [SEP] {second}" for first, second in PAIRS]


@pytest.fixture(scope="module", params=["vocab.txt", "tokenizer.json"])
def saved(request, tmp_path_factory):
    """The folder, transformers' model, and its inputs for each pair."""
    folder = tmp_path_factory.mktemp("bert")
    peer, tokenizer = save_classifier("Bert", folder), transformers.AutoTokenizer.from_pretrained(folder)
    if request.param == "tokenizer.json":
        tokenizer.save_pretrained(folder)
    return folder, peer, [tokenizer(*pair, return_tensors="pt") for pair in PAIRS]


@pytest.fixture(scope="module")
def model(saved):
    return load(saved[0], dtype="float64")


@pytest.fixture(scope="module")
def expected(saved):
    return np.concatenate([saved[1](**inputs).logits.detach() for inputs in saved[2]])


def test_explanations_have_the_pairs_logit(saved, expected, device, tmp_path):
    model, options = load(saved[0], device=device, dtype="float64"), {"score": "logit"}
    for prompts, pairs in ((FIRSTS, SECONDS), ([inputs.input_ids[0].tolist() for inputs in saved[2]], [None] * 3)):
        batch = model.explain_batch(prompts, pairs=pairs, targets=[1] * 3, **options)
        np.testing.assert_allclose([e.score for e in batch], expected[:, 1], 1e-9)
        for e, prompt, pair in zip(batch, prompts, pairs, strict=True):
            alone = model.explain(prompt, pair=pair, target=1, recompute=True, **options)
            assert relative_error(alone.relevance, e.relevance) < 1e-9


def test_a_typed_separator_can_be_asked_to_have_one_type(saved, model, tmp_path):
    expected = [saved[1](inputs.input_ids).logits[0, 1].item() for inputs in saved[2]]  # transformers gives type 0
    (tmp_path / "in.txt").write_text("\n".join(TYPED))
    explain_dataset(model, tmp_path / "in.txt", tmp_path / "out.jsonl", target=1, score="logit", token_type_ids=0)
    scores = [json.loads(line)["score"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(scores, expected, 1e-9)
    options = ("--target=1", "--score=logit", "--token-type-ids=0", "--json")
    assert json.loads(run_command("explain", saved[0], TYPED[0], *options).stdout)["score"] == pytest.approx(
        expected[0], abs=1e-4
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_find_the_types_among_pads_of_any_id(saved, model, expected, side):
    rows = [inputs.input_ids[0] for inputs in saved[2]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side).numpy()
    assert relative_error(model.logits(np.where(ids < 0, 3, ids), padding_mask=ids >= 0), expected) < 1e-9


def test_the_callers_own_types(saved, model):
    ids = saved[2][0].input_ids
    found = model.logits(ids, token_type_ids=torch.zeros_like(ids))
    assert relative_error(found, saved[1](ids).logits.detach()) < 1e-9
    for types in ([[0]], torch.full_like(ids, 2), torch.zeros(ids.shape)):
        with pytest.raises(PromptError, match="token_type_ids"):
            model.logits(ids, token_type_ids=types)


@pytest.mark.parametrize("deletion", ["zero", "remove"])
def test_deleting_keeps_each_tokens_type(saved, model, expected, deletion):
    found = evaluate(
        model, FIRSTS, pairs=SECONDS, targets=[1] * 3, methods=["attnlrp"], score="logit", deletion=deletion, steps=2
    )
    for curve, inputs, whole in zip(found.most_first["attnlrp"], saved[2], expected[:, 1], strict=True):
        special, x = inputs.input_ids < 5, saved[1].get_input_embeddings()(inputs.input_ids)
        x, types = x * special[..., None], inputs.token_type_ids
        x, types = (x, types) if deletion == "zero" else (x[special][None], types[special][None])
        bare = saved[1](inputs_embeds=x, token_type_ids=types).logits[0, 1].item()
        assert curve[[0, -1]] == pytest.approx([whole, bare], abs=1e-9)


def test_the_diff_runs_the_pair(saved, model, expected):
    module, x, _ = adapt(model, saved[2][0].input_ids[0].tolist())
    assert relative_error(module(x), expected[:1]) < 1e-9
    assert run_command("diff", "reference", "torch", "--model", model.name, "--text", FIRSTS[0]).exit_code == 0


@pytest.mark.parametrize("case", ["one type", "not an input"])
def test_a_model_that_takes_no_types(tmp_path, case):
    peer = save_classifier("Bert", tmp_path, type_vocab_size=1 if case == "one type" else 2)
    if case == "not an input":
        edit_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    e = load(tmp_path, dtype="float64").explain(TYPED[0], target=1, score="logit")
    assert e.score == pytest.approx(peer(torch.tensor([e.token_ids])).logits[0, 1].item(), abs=1e-9)


def test_without_a_tokenizer_the_config_names_the_separator(saved, expected, tmp_path):
    save_classifier("Bert", tmp_path)
    (tmp_path / "vocab.txt").unlink()
    ids = saved[2][0].input_ids
    with pytest.warns(UserWarning, match="sep_token_id"):
        load(tmp_path).explain(ids[0])
    with pytest.warns(UserWarning, match="sep_token_id"):
        load(tmp_path).logits(ids)
    edit_json(tmp_path / "config.json", sep_token_id=3)
    assert relative_error(load(tmp_path, dtype="float64").logits(ids), expected[:1]) < 1e-9


@pytest.mark.hub
@pytest.mark.large
def test_a_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ["Berlin had 3,520,031 registered inhabitants in 2015.", "Berlin is well known for its museums."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)([query] * 2, passages, padding=True, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.detach()
    model = load(name)
    assert (
        relative_error(model.logits(inputs.input_ids, padding_mask=inputs.attention_mask.numpy() == 1), logits) < 1e-5
    )
    found = model.explain_batch([query] * len(passages), pairs=passages)
    np.testing.assert_allclose([e.score for e in found], logits[:, 0], atol=1e-4)


def test_pair_gives_transformers_tokens_and_each_texts_own_characters(saved, model, expected):
    firsts, seconds = zip(*PAIRS, strict=True)
    batch = model.explain_batch(firsts, pairs=seconds, targets=[1] * 3, score="logit")
    np.testing.assert_allclose([e.score for e in batch], expected[:, 1], 1e-9)
    np.testing.assert_allclose(model.run(firsts[:2], pair=seconds[:2]).logits, expected[:2], 1e-9)
    for e, inputs, texts in zip(batch, saved[2], PAIRS, strict=True):
        assert (e.token_ids, e.segments.tolist()) == (inputs.input_ids[0].tolist(), inputs.token_type_ids[0].tolist())
        for token, (start, end), segment, added in zip(e.tokens, e.offsets, e.segments, e.is_template, strict=True):
            assert added or texts[segment][start:end] == token
    assert batch[1].relevance_of("bad", segment=0) == batch[1].relevance[1]


def test_a_separator_in_the_first_text_does_not_start_the_second(saved, model):
    inputs = transformers.AutoTokenizer.from_pretrained(saved[0])("good [SEP] film", "bad", return_tensors="pt")
    e = model.explain("good [SEP] film", pair="bad", target=0, score="logit")
    assert e.score == pytest.approx(saved[1](**inputs).logits[0, 0].item(), 1e-9)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("good", {"pair": " "}, "pair is empty"),
        ("", {"pair": "bad"}, "the prompt is empty"),
        ([2, 5, 3], {"pair": "bad"}, "must be texts, got list and str"),
        ("good", {"pair": "bad " * 20}, "the prompt with its pair has 24 tokens"),
        ("good [SEP] bad", {}, r"tuned both ways.*pair=.*token_type_ids=0"),
    ],
)
def test_a_bad_pair_is_refused(model, prompt, options, message):
    with pytest.raises(PromptError, match=message):
        model.explain(prompt, **options)


def test_pairs_on_the_command_line(saved, expected, tmp_path):
    options = ["--target=1", "--score=logit", "--dtype=float64"]
    printed = run_command("explain", saved[0], PAIRS[0][0], "--pair", PAIRS[0][1], "--json", *options)
    assert json.loads(printed.stdout)["score"] == pytest.approx(expected[0, 1], 1e-9)
    (tmp_path / "in.csv").write_text("text,Passage\n" + "".join(f"{a},{b or ''}\n" for a, b in PAIRS))
    printed = run_command("explain", saved[0], "--input", tmp_path / "in.csv", "--pair-column=passage", *options)
    *good, bad = map(json.loads, printed.stdout.splitlines())
    np.testing.assert_allclose([row["score"] for row in good], expected[:2, 1], 1e-9)
    assert "its pair, in the column 'passage', is empty" in bad["error"]
