"""Real weights, against LXT's stored results and against transformers."""

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
from headwise_models import PromptError, load
from support import DEVICES, figures, logits_check, relative_error, run_command

pytestmark = pytest.mark.hub
CASES = figures("lxt_relevance")["cases"]
EIFFEL = "The Eiffel Tower is located in the city of"
PYTHIA = "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize("name", sorted({case["model"] for case in CASES}))
def test_relevance_equals_lxts(device, name):
    model, cases = load(name, device=device), [case for case in CASES if case["model"] == name]
    assert len(cases) == 5
    for case in cases:
        for rule in ("attnlrp", "cplrp"):
            found = model.explain(case["prompt"], score="logit", attention=rule)
            assert (found.token_ids, found.target_id, found.target) == (
                case["token_ids"],
                case["target_id"],
                case["target_text"],
            )
            assert found.score == pytest.approx(case["target_logit"], abs=1e-3)
            assert relative_error(found.relevance, np.array(case[f"relevance_{rule}"])) < 1e-4
            assert "".join(found.tokens) == case["prompt"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL, pytest.param(PYTHIA, marks=pytest.mark.large)])
def test_logits_and_greedy_text_equal_transformers(name):
    peer, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    ids = tokenizer(EIFFEL, return_tensors="pt").input_ids
    check, new = logits_check(peer, ids), peer.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    for device in DEVICES[1:]:
        model = load(name, device=device)
        check(model.logits(ids))
        generated = model.generate(EIFFEL, max_new_tokens=12)
        assert (generated.token_ids, generated.text) == (new.tolist(), tokenizer.decode(new))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL])
def test_the_exact_rules_agree_with_the_gradient_form(name):
    model = load(name, dtype="float64")
    for rule in ("attnlrp", "cplrp"):
        exact = model.explain(EIFFEL, exact=hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True, attention=rule))
        assert relative_error(exact.relevance, model.explain(EIFFEL, attention=rule).relevance) < 1e-8


def test_a_target_of_several_tokens_shows_its_split_and_the_leading_space():
    with pytest.raises(PromptError, match=r"'Tokyo' is 2 tokens, \['Tok', 'yo'\].*' Tokyo' is one token"):
        load("distilbert/distilgpt2").explain(EIFFEL, target="Tokyo")


def test_the_main_job():
    result = run_command(
        "explain", SMOL, EIFFEL, env={"FORCE_COLOR": "1", "COLORTERM": "truecolor", "NO_COLOR": None, "TERM": "xterm"}
    )
    assert result.exit_code == 0
    assert "' Paris'" in result.stdout
    assert "48;2;214;96;77miffel" in result.stdout  # the strongest evidence, on the fullest red
