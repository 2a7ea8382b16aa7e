"""Explanations come back from their JSON, also from that of the first release."""

import json

import numpy as np
import pytest

from headwise import FormatError
from headwise_models import (
    AnswerExplanation,
    Circuit,
    Citation,
    Explanation,
    ImageExplanation,
    PromptError,
    Scores,
    evaluate,
    load,
)
from support import ROOT

DATA = ROOT / "tests" / "data"


def released(name):
    return json.loads((DATA / "json_v1" / f"{name}.json").read_text())


def assert_holds(new, old, tolerance=0):
    """Everything in `old` is in `new`."""
    if isinstance(old, dict):
        for key in old.keys() - {"model"}:
            assert_holds(new[key], old[key], tolerance)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair, tolerance)
    else:
        assert new == old or abs(new - old) <= tolerance


def test_there_and_back(model, hybrid):
    one, other = model.explain("Hé", chat=True), load(hybrid).explain("Hé", attention_maps=True)
    answer = model.explain_answer("Hé", " you")
    for e in (one, other, answer, answer - answer, model.explain("Hé", target=other.target_id) - other):
        stored = json.loads(json.dumps(e.to_dict()))
        back = Explanation.from_dict(stored)
        assert (type(back), back.to_dict(), back.account) == (type(e), stored, e.account)
        assert back.head_relevance.shape == e.head_relevance.shape
        assert back.relevance_of((0, 2)) == pytest.approx(e.relevance_of("Hé"))
    assert Explanation.from_dict(one.to_dict()).rivals == one.rivals


@pytest.mark.parametrize(
    ("name", "kind"), [("explanation", Explanation), ("answer", AnswerExplanation), ("picture", ImageExplanation)]
)
def test_what_the_first_release_wrote_opens_whole(name, kind, tmp_path):
    e = Explanation.from_dict(released(name))
    assert type(e) is kind
    assert_holds(e.to_dict(), released(name))
    if kind is ImageExplanation:
        assert e._repr_png_().startswith(b"\x89PNG")
        return
    assert "&lt;2&gt;" in e._repr_html_()
    assert e.relevance_of("<2>") == e.relevance[1]
    with pytest.raises(PromptError, match="stored without offsets"):
        e.relevance_of((0, 1))


@pytest.mark.parametrize("kind", [Citation, Scores, Circuit])
def test_released_citations_scores_and_circuits_open_whole(kind, tmp_path):
    name = kind.__name__.lower()
    kind.load(DATA / "json_v1" / f"{name}.json").save(tmp_path / "again.json")
    again = kind.load(tmp_path / "again.json")
    assert_holds(again.to_dict(), released(name))


def test_todays_json_has_all_that_the_first_release_wrote():
    model = load(DATA / "results_v1", device="numpy")
    results = {
        "explanation": model.explain([1, 2, 3], target=4, contrast=0, attention_maps=True),
        "answer": model.explain_answer([1, 2, 3], [4, 5]),
        "evaluation": evaluate(
            model, [[1, 2, 3, 4], [5, 6, 7, 1], [2, 2, 3, 6]], methods=list(released("evaluation")["methods"]), steps=2
        ),
    }
    for name, result in results.items():
        assert_holds(result.to_dict(), released(name), 1e-4)


def test_rows_of_released_results():
    good, bad, _ = map(json.loads, (DATA / "results_v1" / "results.jsonl").read_text().splitlines())
    np.testing.assert_array_equal(Explanation.from_dict(good).relevance, good["relevance"])
    with pytest.raises(FormatError, match="row 2 of the results holds an error"):
        Explanation.from_dict(bad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "version 2"),
        ({"relevance": [1.0]}, r"relevance has the shape \(1,\), and should have \(3,\)"),
        ({"relevance": ["a", "b", "c"]}, "relevance is damaged"),
        ({"tokens": "abc"}, "tokens is damaged"),
        ({"account": {}}, "has no tokens"),
        ({"score": None}, "score is damaged"),
    ],
)
def test_damage_is_named(change, message):
    with pytest.raises(FormatError, match=message):
        Explanation.from_dict(released("explanation") | change)


def test_what_is_no_explanation_is_refused():
    for stored in (released("evaluation"), json.dumps(released("explanation"))):
        with pytest.raises(FormatError, match=r"not an explanation|got a str"):
            Explanation.from_dict(stored)
