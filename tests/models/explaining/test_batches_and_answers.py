import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import headwise as hw
from headwise_models import PromptError, load
from headwise_models._networks.decoder import Decoder
from support import relative_error
from tiny_models import save_tiny

ARRAYS = ("relevance", "layer_relevance", "head_relevance")
token_lists = st.lists(st.integers(0, 255), min_size=1, max_size=12)


def assert_same(found, expected, bound=1e-4):
    for name in ARRAYS + ("attention_maps",) * (expected.attention_maps is not None):
        assert relative_error(np.array(getattr(found, name)), np.array(getattr(expected, name))) < bound, name
    for name in ("token_ids", "target", "target_id", "contrast", "prediction", "score_kind", "attention"):
        assert getattr(found, name) == getattr(expected, name)
    assert (found.score, found.probability) == pytest.approx((expected.score, expected.probability), abs=bound)
    assert vars(found.account) == pytest.approx(vars(expected.account), abs=bound)


@pytest.mark.parametrize("options", [{}, {"recompute": True, "attention": "cplrp"}, {"attention_maps": True}])
def test_each_row_of_a_batch_equals_its_own_run(checkpoint, device, options):
    model = load(checkpoint, device=device)
    rows = [("a longer prompt", None, None), ("x", "y", None), ([4, 5, 6], 7, "z"), ("東京", None, 9)]
    prompts, targets, contrasts = zip(*rows, strict=True)
    batch = model.explain_batch(prompts, targets=targets, contrasts=contrasts, **options)
    for found, (prompt, target, contrast) in zip(batch, rows, strict=True):
        assert_same(found, model.explain(prompt, target=target, contrast=contrast, **options))


@settings(max_examples=15)
@given(st.lists(token_lists, max_size=4))
def test_any_batch_equals_its_rows(model, prompts):
    for found, prompt in zip(model.explain_batch(prompts), prompts, strict=True):
        assert_same(found, model.explain(prompt))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("one text", {}, "list of prompts"),
        (["a", ""], {}, r"prompts\[1\]: the prompt is empty"),
        (["a", "b"], {"targets": ["c"]}, "each of the 2 prompts"),
        (["a", "b"], {"contrasts": "cd"}, "contrasts must be a list"),
        ([], {"score": "best"}, "score must be one of"),
    ],
)
def test_a_bad_batch_is_refused(model, prompts, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        model.explain_batch(prompts, **options)


@pytest.mark.parametrize("options", [{}, {"recompute": True, "score": "logit"}, {"attention_maps": True}])
def test_an_answer_equals_its_tokens_one_by_one(checkpoint, device, options):
    model, prompt, answer = load(checkpoint, device=device), [9, 8, 7], [70, 71, 72, 73]
    whole = model.explain_answer(prompt, answer, **options)
    assert whole.matrix.shape == (4, 6)
    for index, token in enumerate(answer):
        alone = model.explain(prompt + answer[:index], target=token, **options)
        assert_same(whole.steps[index], alone)
        assert relative_error(whole.matrix[index], np.pad(alone.relevance, (0, 3 - index))) < 1e-4
        assert whole.probabilities[index] == pytest.approx(alone.probability, rel=1e-4)


@settings(max_examples=15)
@given(token_lists, token_lists)
def test_a_span_is_the_sum_of_its_steps(model, prompt, answer):
    whole, span = (model.explain_answer(prompt, answer, per_token=per_token) for per_token in (True, False))
    assert span.matrix is span.steps is None
    assert relative_error(span.relevance, whole.matrix.sum(axis=0)) < 1e-4
    assert all(relative_error(getattr(span, name), getattr(whole, name)) < 1e-4 for name in ARRAYS)
    assert span.score == pytest.approx(sum(step.score for step in whole.steps))
    assert vars(span.account) == pytest.approx(vars(whole.account), abs=1e-4)


def test_an_answer_takes_one_forward_pass(model, monkeypatch):
    calls, wire = [], Decoder.wire
    monkeypatch.setattr(Decoder, "wire", lambda *args, **options: calls.append(1) or wire(*args, **options))
    assert len(model.explain_answer("ab", " defg").steps) == 5
    assert len(calls) == 1


def test_by_default_the_answer_is_the_generated_one(model):
    e = model.explain_answer("abc", max_new_tokens=5)
    assert e.answer_ids == model.generate("abc", 5).token_ids
    assert all(step.target_id == step.prediction_id for step in e.steps)


def test_an_answer_keeps_the_users_characters_and_goes_to_json(model):
    e = model.explain_answer("é", " 東京!", attention_maps=True)
    assert (e.answer, e.prompt_length, "".join(e.tokens)) == (" 東京!", 2, "é 東京")
    plain = json.loads(json.dumps(e.to_dict(), allow_nan=False))
    assert plain["format_version"] == 1
    assert plain["matrix"] == e.matrix.tolist()
    assert np.shape(plain["attention_maps"]) == (3, 6, 9, 9)
    assert plain["steps"][2] == e.steps[2].to_dict() | {"attention_maps": None}


def test_an_answer_gets_no_space_from_a_tokenizer_that_starts_texts_with_one(tmp_path):
    save_tiny("Llama", tmp_path, tokenizer=False)
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "b": 2, "\n": 3, "▁b": 4}, [("▁", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = load(tmp_path)
    assert model.explain_answer("a ", "b b").answer_ids == [2, 4]
    assert model.explain_answer("a", " bb").answer_tokens == [" b", "b"]


def test_an_answer_may_fill_the_context_and_no_more(gpt2):
    model = load(gpt2)
    assert len(model.explain_answer([1] * 127, [2, 3]).tokens) == 128
    with pytest.raises(PromptError, match="with its answer has 130 tokens"):
        model.explain_answer([1] * 127, [2, 3, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answer": ""}, "the answer is empty"),
        ({"answer": []}, "the answer is empty"),
        ({"answer": [256]}, "outside the vocabulary"),
        ({"answer": "a" * 200_000}, "200000 characters"),
        ({"max_new_tokens": 0}, "max_new_tokens must be a positive"),
    ],
)
def test_a_bad_answer_is_refused(model, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        model.explain_answer("a", **options)
