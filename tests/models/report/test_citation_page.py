"""A citation's page, and `headwise cite`."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import headwise as hw
from headwise._internal.services import printable
from headwise_models._report.citation import change
from headwise_models._results.citation import Citation, CitedSentence, Source
from support import run_command

PASSAGES = ["Red is warm. So is fire.", "Grass is green."]


def cited(sign=1, probability=0.8):
    log_probability = probability and math.log(probability)
    sources = [Source(0, 0, 12, "Red is warm.", sign * 2.0, math.log(4)), Source(1, 0, 15, PASSAGES[1], -3.0)]
    return Citation(
        model="m",
        question="Which?",
        passages=PASSAGES,
        answer="Red.",
        passage_relevance=np.array([sign * 2.0, -3.0]),
        sources=sources,
        sentences=[CitedSentence("Red.", sources[:1], log_probability)],
        drops={0: math.log(8), 1: -math.log(1.1)},
        log_probability=log_probability,
    )


def test_a_check_says_what_was_left_out_and_the_probability_before_and_after(show):
    assert show(cited()).each(".hw-check") == [
        "Without this sentence, the probability of the answer falls from 80.0% to 20.0%.",
        "Without this passage, the probability of the whole answer falls from 80.0% to 10.0%.",
        "Without this passage, the probability of the whole answer rises from 80.0% to 88.0%.",
    ]
    assert show(cited(probability=None)).each(".hw-check")[0].endswith("falls by a factor of 4.00.")


@pytest.mark.parametrize(
    ("log_probability", "drop", "words"),
    [
        (-0.1, 1e-6, "stays at 90.5%"),
        (-2000, -3000, "rises by a factor of 10^1303"),
        (-50, 7, "falls by a factor of 1,097"),
    ],
)
def test_extreme_changes(log_probability, drop, words):
    assert change(log_probability, drop) == words


def test_passages_that_count_against_the_answer_are_not_its_sources(show):
    assert show(cited(), names=["a.txt", "b.txt"]).each("h2") == ["The answer draws most on a.txt."]
    assert show(replace(cited(), drops={0: -0.1})).each("h2")[0].endswith("passage 0, but does not need it.")
    page = show(cited(sign=-1))
    assert page.each("h2") == ["No passage supports the answer."]
    assert "No sentence of the passages supports this" in page.value("document.body.innerText")
    with pytest.raises(hw.ConfigError, match="each of the 2 passages"):
        show(cited(), names=["a.txt"])


def test_text_stays_text_and_no_question_has_no_heading(model, show, hostile):
    citation = model.cite("", [hostile, "One. Two."], "Red.")
    page = show(citation, names=[hostile, hostile])
    assert page.each(".hw-passage") == [printable(citation.passages[index]) for index in citation.ranking]
    assert page.value("[window.hacked ?? 0, document.images.length, document.scripts.length]") == [0, 0, 0]
    assert ("Question" in page.each("h3"), page.value("document.title")) == (False, "Sources for “Red.”")


def test_the_command_cites_a_prompt_as_it_stands(model, checkpoint, tmp_path):
    def run(*arguments, **options):
        return run_command("cite", checkpoint, *arguments, "--answer", "Red.", "--device", "numpy", **options)

    files, prompt = [tmp_path / "a.txt", tmp_path / "b.txt"], "\n\n".join(PASSAGES)
    for file, passage in zip(files, PASSAGES, strict=True):
        file.write_text(passage)
    expected = model.cite(prompt, answer="Red.", check=True)
    for arguments in (("", *files), (prompt,), ("-",)):
        assert json.loads(run(*arguments, "--check", "--json", input=prompt).stdout) == expected.to_dict()
    printed = run(prompt, "--check", "--html", tmp_path / "a.html").stdout
    assert all(words in printed for words in ("passage 1", "without this passage", "without this sentence"))
    assert change(expected.log_probability, expected.drops[0]) in printed
    for arguments, message in (
        ([""], "the prompt is empty"),
        (files, "the name of a file"),
        (files[:1], "the name of a file"),
    ):
        assert ((done := run(*arguments)).exit_code, message in done.stderr) == (2, True)
