"""Where a token came from, the parts of a prompt, rivals, and the difference of two explanations."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headwise_models import PromptError, load
from models.heads.restated import save_classifier
from tiny_models import edit_json, save_tiny

LOOP = "{%% for m in messages %%}[{{ m.role }}] {{ %s }}\n{%% endfor %%}[assistant] "


@pytest.fixture
def chatting(llama, tmp_path):
    def with_template(content):
        folder = shutil.copytree(llama, tmp_path / "model")
        edit_json(folder / "tokenizer_config.json", chat_template=LOOP % content)
        return load(folder)

    return with_template


def own_text(e):
    return "".join(token for token, added in zip(e.tokens, e.is_template, strict=True) if not added)


def assert_cut_from(e, text):
    for token, (start, end), added in zip(e.tokens, e.offsets, e.is_template, strict=True):
        assert text[start:end] == ("" if added else token)


def test_offsets_cut_the_prompt_and_run_on_into_the_answer(model):
    prompt, answer = "café 東京 🙂", " né."
    assert_cut_from(model.explain(prompt), prompt)
    for chat in (False, True):
        e = model.explain_answer(prompt, answer, chat=chat)
        for each in (e, *e.steps):
            assert_cut_from(each, prompt + answer)
        assert own_text(e) == prompt + answer[:-1]
        assert e.is_template.any() == chat


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_messages_are_told_from_a_template_that_has_the_same_words(chatting, content):
    model = chatting(content)

    @settings(max_examples=15, suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(st.sampled_from(["user", "[user] ", " s ", "é", "assistant]", ""]), min_size=2, max_size=2))
    def check(contents):
        e = model.explain([{"role": r, "content": c} for r, c in zip(("system", "user"), contents, strict=True)])
        assert_cut_from(e, "".join(contents))
        blanked = "".join(
            t if added else "#" * len(t.strip()) for t, added in zip(e.tokens, e.is_template, strict=True)
        )
        first, second = ("#" * len(c.strip()) for c in contents)
        assert "".join(blanked.split()) == f"[system]{first}[user]{second}[assistant]"

    check()


@pytest.mark.parametrize(
    ("content", "kept"), [("m.content.split('|')[-1]", 'say "user"'), ("m.content | tojson", 'hm|say "user"')]
)
def test_a_message_that_the_template_rewrites(chatting, content, kept):
    e = chatting(content).explain('hm|say "user"', chat=True)
    assert_cut_from(e, 'hm|say "user"')
    assert own_text(e) == kept


def test_a_part_is_the_sum_of_its_tokens(model):
    e = model.explain("This is 東 user", chat=True)
    first = len("[user] ")
    assert e.relevance_of("is") == e.relevance_of((5, 7)) == pytest.approx(e.relevance[first + 5 : first + 7].sum())
    assert e.relevance_of("東") == pytest.approx(e.relevance[first + 8 : first + 11].sum())
    assert e.relevance_of("user") == pytest.approx(e.relevance[first + 12 : first + 16].sum())
    assert e.relevance_of("[user]") == pytest.approx(e.relevance[:6].sum())
    for cut in range(15):
        both = e.relevance_of((0, cut)) + e.relevance_of((cut, 14))
        assert both == pytest.approx(e.relevance[~e.is_template].sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("Rome", "'Rome' is not in the prompt"),
        ("ab", r"2 times.*\(0, 2\), \(3, 5\)"),
        ("", "is empty"),
        ((2, 9), "within the text's 5 characters"),
        ((3, 1), "does not lie"),
        (3, "a text, or a span"),
    ],
)
def test_a_part_that_is_not_one_is_refused(model, part, message):
    with pytest.raises(PromptError, match=message):
        model.explain("ab ab").relevance_of(part)


def test_a_classifiers_segments_and_rivals(tmp_path):
    save_classifier("Bert", tmp_path)
    model, text = load(tmp_path), "the good film [SEP] bad"
    e = model.explain(text, target=0, token_type_ids=[0] * 5 + [1] * 2)
    assert_cut_from(e, text)
    assert (e.segments.tolist(), np.flatnonzero(e.is_template).tolist()) == ([0] * 5 + [1] * 2, [0, 6])
    assert e.relevance_of((0, 4)) == e.relevance[1]  # the next word's space does not bring it in
    assert e.relevance_of((20, 23)) == e.relevance_of("bad", segment=1) == e.relevance[5]
    with pytest.raises(PromptError, match="not in the prompt"):
        e.relevance_of("bad", segment=0)
    assert {label for label, _ in e.rivals} == set(model.labels[1:])
    assert e.probability + sum(share for _, share in e.rivals) == pytest.approx(1)
    pair = replace(e, offsets=np.array([(0, 0), (0, 3), (3, 8), (8, 13), (13, 13), (0, 3), (3, 3)]))
    assert [pair.relevance_of((0, 3)), pair.relevance_of((0, 3), segment=1)] == [e.relevance[1], e.relevance[5]]


@pytest.mark.parametrize("target", [None, 7])
def test_rivals_are_the_likeliest_other_tokens(model, target):
    e = model.explain("Hi", target=target)
    odds = np.exp(model.logits([e.token_ids])[0, -1].astype(float))
    others = [index for index in np.argsort(-odds).tolist() if index != e.target_id][:5]
    assert [text for text, _ in e.rivals] == [model.tokenizer.decode([index]) for index in others]
    np.testing.assert_allclose([share for _, share in e.rivals], odds[others] / odds.sum(), 1e-4)


def test_a_difference_subtracts_every_share(model):
    a, b = (model.explain("Hello", target=3, attention=rule) for rule in ("attnlrp", "cplrp"))
    for name in ("relevance", "score", "layer_relevance", "head_relevance"):
        np.testing.assert_array_equal(getattr(a - b, name), getattr(a, name) - getattr(b, name))
    assert (a - b).account.softmax == a.account.softmax - b.account.softmax
    assert (a - b).minus.attention == "cplrp"


def test_differences_between_models(model, gpt2):
    a, b = (each.explain_answer("Hi", " you") for each in (model, load(gpt2)))
    np.testing.assert_allclose((a - b).matrix, a.matrix - b.matrix)
    assert (a - b).top_heads() == []
    with pytest.raises(PromptError, match="at position 1, a has 'i' and b has 'o'"):
        model.explain("Hi") - model.explain("Ho")
    with pytest.raises(PromptError, match=r"a explains the answer ' you'.* b the answer ' yon'"):
        a - model.explain_answer("Hi", " yon")
    with pytest.raises(TypeError):
        a - model.explain("Hi yo")


def test_a_target_of_several_tokens_points_to_explain_answer(model):
    with pytest.raises(PromptError, match=r"is 5 tokens.*explain_answer"):
        model.explain("Hi", target="Paris")


@pytest.mark.parametrize("other", [{"target": 4}, {"contrast": 4}, {"score": "logit"}])
def test_a_difference_of_unlike_scores_is_refused(model, other):
    with pytest.raises(PromptError, match="a - b needs the same score"):
        model.explain("Hi", target=3) - model.explain("Hi", **{"target": 3} | other)


def test_texts_may_come_as_an_array_and_an_empty_cell_is_named(model):
    np.testing.assert_array_equal(model.run(np.array(["ab", "c"])).logits, model.run(["ab", "c"]).logits)
    with pytest.raises(PromptError, match=r"prompts\[1\]: the prompt is nan"):
        model.run(["ab", float("nan")])


def test_the_tokenizer_of_another_model_warns(llama, tmp_path):
    save_tiny("Llama", tmp_path, tokenizer=False, vocab_size=400)
    with pytest.warns(UserWarning, match="may be that of another model"):
        load(tmp_path, tokenizer=llama)
