import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise_models import load
from headwise_models._generating.sampling import Sampler
from support import relative_error, run_command


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny, dtype="float64")


def test_each_score_is_what_cplrp_hands_out(model):
    ids = [5, 9, 200, 31]
    logits = model.logits([ids])[0, -1]
    scores = [
        ({"score": "logit"}, logits[7]),
        ({}, logits[7] - logits.mean()),
        ({"contrast": 8}, logits[7] - logits[8]),
    ]
    for options, expected in scores:
        found = model.explain(ids, target=7, attention="cplrp", **options)
        assert (found.score, found.relevance.sum()) == pytest.approx((expected, expected), abs=1e-9)
    assert model.explain(ids).target_id == logits.argmax()


@given(st.text(min_size=1, max_size=12))
def test_tokens_are_the_users_own_characters(model, text):
    found = model.explain(text)
    assert "".join(found.tokens) == text
    assert len(found.tokens) == len(found.relevance) == len(text.encode())
    assert model.explain(found.token_ids).tokens == found.tokens or "\ufffd" in text


def test_streamed_text_is_the_decoded_ids(model):
    generated = model.generate("hi", 60, temperature=2.0, seed=1, stop_at_eos=False)
    assert generated.text == model.tokenizer.decode(generated.token_ids)
    assert [
        token.id for token in model.stream("hi", 60, temperature=2.0, seed=1, stop_at_eos=False)
    ] == generated.token_ids
    assert model.generate("hi", 60, temperature=2.0, seed=2, stop_at_eos=False) != generated


@pytest.mark.parametrize("limit", ["top_k", "top_p"])
def test_sampling_follows_the_softmax_within_its_limit(model, limit):
    logits = model.logits([[3]])[0, 0]
    order = np.argsort(-logits)
    chances = np.exp(logits[order] / 0.5) / np.exp(logits / 0.5).sum()
    options = {"top_k": 3} if limit == "top_k" else {"top_p": chances[:2].sum() + 1e-6}
    sampler = Sampler({"temperature": 0.5, **options}, 0)
    counts = Counter(sampler.choose(logits) for _ in range(20000))
    assert set(counts) == set(order[:3])
    np.testing.assert_allclose([counts[t] / 20000 for t in order[:3]], chances[:3] / chances[:3].sum(), atol=0.015)


def test_generation_stops_at_the_end_token(model, folder):
    free = model.generate("hi", 8, stop_at_eos=False).token_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [255, free[3]]}))
    stopped = load(folder).generate("hi", 8)
    assert stopped.token_ids == free[: free.index(free[3]) + 1]
    assert stopped.text == model.tokenizer.decode(stopped.token_ids[:-1])


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": 0}, {"top_p": 1.5}, {"max_new_tokens": -1}])
def test_bad_sampling_options_are_named(model, options):
    with pytest.raises(hw.ConfigError, match=next(iter(options))):
        model.generate("hi", **options)


def test_the_commands_print_what_python_gives(model, tiny):
    printed = json.loads(run_command("explain", tiny, "café", "--target", "a", "--contrast", "b", "--json").stdout)
    expected = model.explain("café", target="a", contrast="b")
    assert (printed["tokens"], printed["token_ids"], printed["target_id"]) == (
        expected.tokens,
        expected.token_ids,
        expected.target_id,
    )
    assert relative_error(np.array(printed["relevance"]), expected.relevance) < 1e-4
    assert (
        json.loads(run_command("generate", tiny, "--ids", "5, 9", "--json").stdout)["token_ids"]
        == model.generate([5, 9]).token_ids
    )


def test_a_piped_prompt_may_be_saved_by_windows(tiny):
    piped = run_command("explain", tiny, "--json", input="\ufeffa\r\nb\r\n".encode())
    assert piped.stdout == run_command("explain", tiny, "a\nb", "--json").stdout


def test_the_terminal_shows_text_as_text(tiny):
    printed = run_command("explain", tiny, "café 東京 🙂 [red]\x1b[2J\u202e").stdout
    assert "café 東京 🙂 [red]\\x1b[2J\\u202e" in printed
    assert (
        "\x1b"
        not in printed
        + run_command("generate", tiny, "a", "--temperature", 9, "--seed", 0, "--max-new-tokens", 120).stdout
    )
