"""An activation as the target of a dataset, its report, and the command's options."""

import json

import numpy as np
import pytest

import headwise as hw
from headwise_models import Activation, Apply, SparseAutoencoder, explain_dataset
from support import run_command

TEXTS = ["good film", "a <b>dull</b> plot", "so so", "x", *(f"row {number} of many" for number in range(9))]
STAGE = "layers.0.output"


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    return "in.txt"


def printed(*arguments):
    done = run_command(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_the_report_lists_the_rows_that_excite_it_most(model, checkpoint, rows, output, show, tmp_path, rng):
    np.save("probe.npy", direction := rng.normal(size=24))
    options = ("--stage", STAGE, "--direction", "probe.npy", "--token", "max")
    printed("explain", checkpoint, "--input", rows, "--output", output, *options)
    values = [model.run(text, read=STAGE)[STAGE][0] @ direction for text in TEXTS]
    order = np.argsort([-each.max() for each in values], kind="stable")[:10]
    found = printed("report", output, "--html", "r.html")["highest"]
    assert [each["score"] for each in found] == pytest.approx([values[row].max() for row in order], rel=1e-4)
    for each in found:
        assert each["token"] == TEXTS[each["row"] - 1][values[each["row"] - 1].argmax()]
    assert f"highest in row {found[0]['row']} at" in run_command("report", output).stdout
    page = show((tmp_path / "r.html").read_text("utf-8"))
    assert page.each(".hw-peaks b") == [each["token"] for each in found]
    page.click(".hw-peaks button", 1)
    assert page.each("article .hw-text") == [TEXTS[found[1]["row"] - 1]]


def test_a_row_without_that_token_is_bad_and_another_direction_does_not_resume(model, rows, rng):
    first, second = (Activation(STAGE, direction=rng.normal(size=24), token=2) for _ in range(2))
    assert explain_dataset(model, rows, "out.jsonl", target=first).bad == 1
    assert explain_dataset(model, rows, "out.jsonl", target=first).resumed == len(TEXTS)
    with pytest.raises(hw.HeadwiseError, match="target"):
        explain_dataset(model, rows, "out.jsonl", target=second)


def test_a_feature_is_a_target_and_other_settings_do_not_resume(model, rows, tmp_path, rng):
    saes = [SparseAutoencoder({"architecture": "topk", "d_in": 24, "d_sae": 6, "k": k}) for k in (3, 4)]
    state = {name: rng.normal(size=x.shape) for name, x in saes[0].state_dict().items()}
    for sae in saes:
        sae.load_state_dict(state)
    target, features = Activation(f"{STAGE}.features", unit=2, token="max"), f"{STAGE}.features"
    explain_dataset(model, rows, "out.jsonl", target=target, edit=Apply(STAGE, saes[0]))
    scores = [json.loads(line)["score"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = model.run(TEXTS, read=features, edit=Apply(STAGE, saes[0]))[features][..., 2].max(axis=1)
    assert scores == pytest.approx(expected, rel=1e-4)
    with pytest.raises(hw.HeadwiseError, match="edit"):
        explain_dataset(model, rows, "out.jsonl", target=target, edit=Apply(STAGE, saes[1]))


def test_the_command_explains_one_prompt(model, checkpoint):
    options = ("--stage", "layers.1.attention.context", "--head", 2, "--unit", 1, "--token", -2)
    expected = model.explain([5, 6, 7], target=Activation("a1.h2", unit=1, token=1))
    assert printed("explain", checkpoint, "5 6 7", "--ids", *options)["relevance"] == pytest.approx(
        expected.relevance, abs=1e-5
    )
    assert (
        run_command("explain", checkpoint, "hi", "--stage", "m0.n3", "--html", "e.html", "--png", "e.png").exit_code
        == 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--unit", 1], "--unit needs --stage"),
        (["--stage", "m0.n1", "--target", "a"], "--target does not go with --stage"),
        (["--stage", "m0.n1", "--token", "last"], "an index or max"),
        (["--stage", "m0.n99"], "no unit 99"),
        (["--stage", "m0", "--direction", "none.npy"], "cannot read none.npy"),
        (["--stage", "m0", "--direction", "in.txt"], "not an array of numbers"),
        (["--stage", "m0", "--direction", "objects.npy"], "not an array of numbers"),
        (["--stage", "m0", "--direction", "short.npy"], "width is 24"),
    ],
)
def test_bad_options_are_refused_before_any_row(checkpoint, rows, options, message, tmp_path):
    np.save("objects.npy", np.array([None])), np.save("short.npy", np.ones(3))
    done = run_command("explain", checkpoint, "--input", rows, "--output", "out.jsonl", *options)
    assert (done.exit_code, message in done.stderr, (tmp_path / "out.jsonl").exists()) == (2, True, False), done.stderr
