"""What is explained is what the user asked about."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

from headwise import HeadwiseError
from headwise_models import Explanation, Hide, PromptError, Set, Task, load
from models.heads.encoders import WORDS, save_encoder
from models.heads.restated import save_classifier
from support import relative_error
from tiny_models import LLAMA_SIZES, edit_json, save_byte_tokenizer, save_random, save_tiny


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_without_a_softmax_a_label_has_its_own_logit(problem, tmp_path):
    peer = save_classifier("Bert", tmp_path, problem_type=problem)
    e, logits = load(tmp_path).explain([2, 5, 6, 3], target=1), peer(torch.tensor([[2, 5, 6, 3]])).logits[0]
    assert e.score == pytest.approx(logits[1].item(), rel=1e-4)
    assert e.probability == (None if problem == "regression" else pytest.approx(logits[1].sigmoid().item(), rel=1e-4))


@pytest.mark.hub
def test_a_word_is_spelled_as_the_model_would_and_an_id_is_exact():
    model = load("distilbert/distilgpt2")
    assert model.explain("He moved to New", target="York").target == " York"
    assert model.explain("He moved to Tok", target="yo").target == "yo"
    assert model.explain_answer("He moved to New", "York City").answer_tokens == [" York", " City"]
    (bare,) = model.tokenizer.encode("York")
    assert model.explain("He moved to New", target=bare).target == "York"
    assert [e.target for e in model.explain_batch(["in New", "in Tok"], targets=["York", "yo"])] == [" York", "yo"]
    spaced, plain = (Task(["He moved to New"], ["He moved to Old"], [word]) for word in (" York", "York"))
    assert model.attribute(plain).m_clean == model.attribute(spaced).m_clean


def test_a_cited_answer_is_spelled_as_the_template_spells_a_reply(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", *"[]/INSTcat.dog\n", "ca", "cat", "▁cat"]
    merges = [("c", "a"), ("ca", "t"), ("▁", "cat")]
    tokenizer = transformers.LlamaTokenizer({piece: i for i, piece in enumerate(dict.fromkeys(pieces))}, merges)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content }}"
        "{% endfor %}"
    )
    peer = save_tiny("Llama", tmp_path, tokenizer=False)
    tokenizer.save_pretrained(tmp_path)
    turns = [{"role": "user", "content": "cat.\n\ndog."}, {"role": "assistant", "content": "cat"}]
    *prompt, reply = tokenizer.apply_chat_template(turns, return_dict=False)
    assert tokenizer.convert_ids_to_tokens(reply) == "▁cat"
    expected = peer(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[reply].item()
    assert load(tmp_path).cite(passages=["cat.", "dog."], answer="cat").log_probability == pytest.approx(expected, 1e-4)


def test_the_users_own_prompt_is_cited_as_it_stands(tiny):
    model, prompt = load(tiny), "Sum up.\n\nCats purr. Dogs bark.\n \nRain fell."
    e = model.explain_answer(prompt, "Pets.")
    for cited in (model.cite(prompt, answer="Pets."), model.cite(prompt=prompt, answer="Pets.")):
        assert cited.passages == ["Sum up.", "Cats purr. Dogs bark.", "Rain fell."]
        assert relative_error(cited.passage_relevance, [e.relevance_of(each) for each in cited.passages]) < 1e-4
    part = model.cite(prompt=prompt, passages=["Dogs bark."], answer="Pets.")
    assert part.passage_relevance[0] == pytest.approx(e.relevance_of("Dogs bark."), rel=1e-4)
    with pytest.raises(PromptError, match=r"passages\[0\] is not in the prompt"):
        model.cite(prompt=prompt, passages=["Birds sing."])


def test_the_tokens_of_a_run_line_up_with_its_arrays(tiny):
    model, stage = load(tiny), "layers.0.output"
    run = model.run(["abcde", "xy"], read=stage)
    assert run.tokens == [[*"abcde"], ["", "", "", "x", "y"]]
    assert relative_error(run[stage][1, run.tokens[1].index("y")], model.run("xy", read=stage)[stage][0, 1]) < 1e-5
    with pytest.raises(HeadwiseError, match="differ in length"):
        model.run(["abcde", "xyz"], edit=Set(stage, run[stage][:1], tokens=[2]))


def test_a_stored_explanation_names_its_edits(tiny, tmp_path):
    e = load(tiny).explain("abc", edit=[Set("a1.h2", 0), Hide(0, keys=[1])])
    assert Explanation.from_dict(json.loads(json.dumps(e.to_dict()))).edits == e.edits
    assert ["Set" in e.edits[0], "a1.h2" in e.edits[0], "Hide" in e.edits[1]] == [True] * 3
    e.save_html(tmp_path / "page.html")
    assert "a1.h2" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_a_long_context_is_read_in_windows_and_the_best_span_wins(seed, tmp_path):
    peer, tokenizer = save_encoder("Bert", "ForQuestionAnswering", tmp_path)
    model, words = load(tmp_path, dtype="float64"), np.random.default_rng(seed).choice(WORDS[:9], 1500 if seed else 60)
    context, seen = " ".join(words), []
    forward = model.pipeline.engine.forward
    model.pipeline.engine.forward = lambda call: seen.extend(call.batch.input_ids.tolist()) or forward(call)
    answer = model.answer("who ?", context)
    windows = [[token for token in row if token] for row in seen]
    parts = [tokenizer.decode(row[4:-1]) for row in windows]
    assert all(len(row) <= 40 and part in context for row, part in zip(windows, parts, strict=True))
    assert all(any(" ".join(words[i : i + 12]) in part for part in parts) for i in range(len(words)))

    def best(row):
        types = torch.tensor([[0] * 4 + [1] * (len(row) - 4)])
        outputs = peer(torch.tensor([row]), token_type_ids=types)
        sums = outputs.start_logits[0, 4:-1, None] + outputs.end_logits[0, None, 4:-1]
        sums = sums.masked_fill(~torch.ones_like(sums, dtype=bool).triu().tril(29), -torch.inf)
        first, last = divmod(int(sums.argmax()), len(sums))
        return sums.max().item(), tokenizer.decode(row[4 + first : 5 + last])

    score, text = max(map(best, windows))
    assert answer.text == text == context[answer.start : answer.end]
    e = model.explain("who ?", pair=context)
    assert (e.score, e.target) == (pytest.approx(score), text)
    for start, end in (match.span() for match in [*re.finditer(r"\S+", context)][:: len(words) // 6]):
        other = model.explain("who ?", pair=context, target=(start, end))
        assert (other.target, other.prediction) == (context[start:end], text)
        assert other._repr_html_()
        if (first := other.offsets[other.segments == 1][0, 0]) > 0:
            with pytest.raises(PromptError, match="before the text that was read"):
                other.relevance_of((0, first), segment=1)
        if other.prediction_id < 0:
            with pytest.raises(PromptError, match="window of the model's answer"):
                model.explain("who ?", pair=context, contrast=(start, end))
        elif other.target_id != other.prediction_id:
            assert model.explain("who ?", pair=context, contrast=(start, end)).target == text


def test_an_empty_text_has_an_embedding(tmp_path):
    peer, tokenizer = save_encoder("Bert", "Model", tmp_path)
    expected = peer(**tokenizer("", return_tensors="pt")).last_hidden_state[0].mean(0).detach()
    vectors = load(tmp_path).embed(["film", "", "good"])
    assert len(vectors) == 3
    assert relative_error(vectors[1], expected) < 1e-5


def test_a_reward_model_takes_messages(tmp_path):
    config = transformers.LlamaConfig(**LLAMA_SIZES, num_labels=1, pad_token_id=0)
    peer = save_random(transformers.LlamaForSequenceClassification, config, tmp_path)
    save_byte_tokenizer(tmp_path)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}{{ '>' if add_generation_prompt }}"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template, tokenizer_class="TokenizersBackend")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(turns, return_dict=False)
    e = load(tmp_path).explain(turns)
    assert e.token_ids == ids
    assert e.score == pytest.approx(peer(torch.tensor([ids])).logits.item(), rel=1e-4)
