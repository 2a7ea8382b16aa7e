import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import headwise as hw
from headwise_models import evaluate, load, long_prompts
from headwise_models._evaluation.prompts import _parts
from models.families.tiny_seq2seq import save_seq2seq
from models.heads.restated import save_classifier
from support import run_command
from tiny_models import save_tiny

PROMPTS = ["the old cat sat down", "one dog ran off", "we saw five birds", "it is late now"]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    """A decoder, an encoder-decoder and a classifier, with a token for each word of the long prompts."""
    folders = [tmp_path_factory.mktemp(name) for name in ("decoder", "seq2seq", "classifier")]
    save_tiny("Llama", folders[0], vocab_size=600, max_position_embeddings=400)
    save_seq2seq("flan", folders[1], vocab_size=600)
    save_classifier("Bert", folders[2], labels=("NEGATIVE", "POSITIVE"), vocab_size=600, max_position_embeddings=512)
    words = sorted(set(re.findall(r"\w+", str(_parts()))))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["?", ".", *words])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for folder in folders:
        tokenizer.save(str(folder / "tokenizer.json"))
    return [load(folder) for folder in folders]


def test_a_hit_is_the_strongest_word_of_explain_in_the_evidence(tiny):
    model, words = load(tiny), [prompt.split() for prompt in PROMPTS]
    for place in range(4):
        found = evaluate(model, PROMPTS, evidence=[own[place] for own in words], methods=["cplrp", "recency"], steps=2)
        explained = model.explain_batch(PROMPTS, attention="cplrp")
        expected = [e.word_relevance.argmax() == place for e in explained]
        assert found.by_method["cplrp"].hit_by_prompt.tolist() == expected
        assert found.hit_rate("cplrp").mean == np.mean(expected)
        assert found.hit_rate("recency").mean == (0.75 if place == 3 else 0)


def test_evidence_is_a_text_a_span_a_list_or_absent(tiny):
    evidence = [["old", (16, 20)], (8, 11), None, "te no"]
    found = evaluate(load(tiny), PROMPTS, evidence=evidence, methods=["recency"], steps=2)
    assert found.by_method["recency"].hit_by_prompt.tolist() == [True, False, True]


def test_evidence_in_the_second_text_of_a_pair(tmp_path):
    save_classifier("Bert", tmp_path)
    options = {"pairs": ["was good", "was bad"], "methods": ["recency"], "steps": 2}
    found = evaluate(load(tmp_path), ["the film"] * 2, evidence=["good", (4, 8)], **options)
    assert found.by_method["recency"].hit_by_prompt.tolist() == [True, False]
    with pytest.raises(hw.HeadwiseError, match="no token that can be deleted"):
        evaluate(load(tmp_path), ["the film"] * 2, evidence=["[CLS]", None], **options)


def test_the_command_reads_a_column_of_evidence(tiny, tmp_path):
    (tmp_path / "in.csv").write_text("text,Why\nthe cat sat,sat\na dog ran,cat\nwe saw it,\nit is late,is\n")
    options = ("evaluate", tiny, "--input", tmp_path / "in.csv", "--method", "recency", "--evidence-column")
    ran = run_command(*options, "why")
    assert ran.exit_code == 1
    assert "line 3: the evidence: 'cat' is not in the prompt" in ran.stderr
    assert "50% [9%, 91%]" in ran.stdout
    assert "of the 2 with evidence" in ran.stdout
    missing = run_command(*options, "reason")
    assert (missing.exit_code, "no column 'reason'" in missing.stderr) == (2, True)


@given(st.integers(0, 2), st.integers(0, 10**6), st.integers(100, 380), st.integers(20, 400))
def test_long_prompts_have_their_length_and_early_evidence(readers, kind, seed, low, spread):
    model = readers[kind]
    made = long_prompts(model, 2, lengths=(low, low + spread), seed=seed)
    for prompt, target, evidence in zip(*made.values(), strict=True):
        before, _ = prompt.split(evidence)
        length = len(model.tokenizer.encode(prompt))
        assert low <= length <= min(low + spread, model.context_length)
        assert 0 < len(model.tokenizer.encode(before + evidence)) <= length / 2
        if kind == 2:
            assert evidence[:-1].split(" was ")[1] in _parts()["opinions"][model.labels[target].lower()]
        else:  # the answer is in the evidence alone, and the name is there and in the question
            answer, (name,) = evidence[:-1].split()[-1], set(evidence.split()) & set(_parts()["names"])
            assert model.tokenizer.encode(answer) == [target]
            assert [re.findall(r"\w+", prompt).count(word) for word in (answer, name)] == [1, 2]
            assert prompt.endswith("?") == (kind == 1)


def test_long_prompts_follow_their_seed_and_the_command_runs_them(readers):
    model = readers[0]
    few, more, other = (long_prompts(model, n, lengths=(100, 130), seed=seed) for n, seed in ((2, 5), (3, 5), (2, 6)))
    assert few["prompts"] == more["prompts"][:2] != other["prompts"]
    options = "--long --lengths 100 130 --limit 2 --seed 5 --steps 2 --json"
    found = json.loads(run_command("evaluate", model.name, *options.split()).stdout)
    assert found == evaluate(model, **few, steps=2, seed=5).to_dict()
    assert found["methods"]["recency"]["hit_rate"]["mean"] == 0


def test_long_prompts_that_cannot_be_made_are_refused(readers, tiny, tmp_path):
    save_classifier("Bert", tmp_path, max_position_embeddings=512)
    for model, options, message in (
        (load(tiny), {}, "tokenizer splits them"),
        (load(tmp_path), {}, "'positive' and 'negative'"),
        (readers[0], {"lengths": (390, 500)}, "at most 400"),
        (readers[0], {"lengths": 200}, "the fewest and the most"),
        (readers[0], {"lengths": (10, 200)}, "100"),
        (readers[0], {"count": 10**9}, "at most"),
        ("gpt2", {}, "a loaded model"),
    ):
        with pytest.raises(hw.ConfigError, match=message):
            long_prompts(model, **options)
