import json

import numpy as np
import pytest
from scipy import stats

import headwise as hw
from headwise_models import Evaluation, Explanation, evaluate, load
from support import ROOT

RELEASED = ROOT / "tests" / "data" / "json_v1" / "evaluation.json"


def with_gaps(gaps, hits):
    curves = {name: np.stack([np.zeros((len(x), 3)), np.outer(x, [0, 2, 0])]) for name, x in gaps.items()}  # triangles
    run = {"model": "m", "score_kind": "logit", "deletion": "zero", "fractions": np.array([0, 0.5, 1])}
    return Evaluation.from_curves(curves, hits, seed=0, **run)


def test_intervals_match_students_and_differences_are_paired(rng):
    shared = rng.normal(2, 3, size=300)
    result = with_gaps(gaps := {"attnlrp": shared + rng.normal(0.2, 0.3, size=300), "cplrp": shared}, {})
    lead = result.difference("attnlrp", "cplrp")
    for found, values in (
        (result.gap("cplrp"), shared),
        (lead, gaps["attnlrp"] - shared),
        (result.difference("cplrp", "attnlrp"), shared - gaps["attnlrp"]),
    ):
        expected = stats.ttest_1samp(values, 0).confidence_interval()
        assert found.mean == pytest.approx(values.mean())
        assert found[1:] == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))
    assert lead.low > 0
    assert result.gap("attnlrp").low < result.gap("cplrp").high
    assert result.difference("cplrp", "cplrp") == (0, 0, 0)
    with pytest.raises(hw.StateError, match="evidence"):
        result.hit_rate("cplrp")


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_hit_rate_has_wilsons_interval(hits):
    found = with_gaps({"random": np.ones(20)}, {"random": np.arange(20) < hits}).hit_rate("random")
    assert found == pytest.approx((hits / 20, *stats.binomtest(hits, 20).proportion_ci(method="wilson")))


def test_there_and_back(tiny, tmp_path):
    result = evaluate(load(tiny), ["the cat sat", "a dog"], evidence=["cat", None], variants={"$x^": {}}, steps=3)
    result.save(tmp_path / "result.json")
    back = Evaluation.load(tmp_path / "result.json")
    assert back.to_dict() == result.to_dict()
    assert (back.hit_rate("$x^"), back.caption) == (result.hit_rate("attnlrp"), result.caption)
    np.testing.assert_array_equal(back.least_first["reslrp"], result.least_first["reslrp"])
    back.save_png(tmp_path / "curves.png")  # a name is no formula
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_what_the_first_release_wrote_opens_whole(tmp_path):
    stored, result = json.loads(RELEASED.read_text()), Evaluation.load(RELEASED)

    def within(new, old):
        return {key: within(new[key], old[key]) for key in old} if isinstance(old, dict) else new

    assert within(result.to_dict(), stored) == stored
    assert Evaluation.from_dict(result.to_dict()).to_dict() == result.to_dict()
    assert result.gap("rollout")._asdict() == stored["methods"]["rollout"]["gap"]
    assert result.difference("random", "rollout").mean == -stored["differences"][-1]["mean"]
    result.save_png(tmp_path / "curves.png")
    with pytest.raises(hw.StateError, match="mean curves alone"):
        result.most_first  # noqa: B018
    with pytest.raises(hw.FormatError, match="not an explanation"):
        Explanation.load(RELEASED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "version 2"),
        ('"prompts": 3', '"prompts": 4', "gap_by_prompt"),
        ("[0.0, 0.5, 1.0]", "[0.0, 1.0]", "a curve"),
        ('"gap": {"mean"', '"gap": {"middle"', "an estimate"),
        ('"other": "cplrp"', '"other": "lime"', "each pair"),
        ('"centered"', '"loss"', "score_kind"),
        ('"fractions"', '"shares"', "not an evaluation"),
    ],
)
def test_damage_is_named(old, new, message):
    with pytest.raises(hw.FormatError, match=message):
        Evaluation.from_dict(json.loads(RELEASED.read_text().replace(old, new)))
