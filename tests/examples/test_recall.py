"""The recall example, run as a user runs it."""

import json
import runpy

import numpy as np
import pytest

from support import ROOT

RECALL = runpy.run_path(str(ROOT / "examples" / "recall.py"))
LAYERS = ["MultiHeadAttention", "MLA", "EGMLA", "ShiftedWindowAttention", "GatedDeltaNet"]


def shares(capsys, layer, *arguments):
    RECALL["main"](["--json", "--layer", layer, *map(str, arguments)])
    return json.loads(capsys.readouterr().out)[layer]


@pytest.mark.parametrize("layer", LAYERS)
def test_the_layer_learns_and_relevance_finds_the_planted_token(layer, capsys):
    found = shares(capsys, layer, *([] if layer == "GatedDeltaNet" else ["--steps", 300]))
    assert found["accuracy"] >= 0.9
    assert found["AttnLRP"] >= 0.9


def test_training_works_on_torch_too(capsys):
    assert shares(capsys, "MLA", "--steps", 300, "--device", "torch")["AttnLRP"] >= 0.9


def test_the_table_has_every_layer_and_untrained_ones_do_not_pass(capsys):
    RECALL["main"](["--steps", "0"])
    heading, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert " ".join(heading) == "layer accuracy AttnLRP gradient x input CP-LRP"
    assert [row[0] for row in rows] == LAYERS
    assert all(float(cell.rstrip("%")) < 50 for row in rows for cell in row[1:])


@pytest.mark.parametrize("layer", ["MLA", "ShiftedWindowAttention"])
def test_only_the_planted_token_has_the_key_that_is_asked_for(layer, rng):
    x, answers, planted = RECALL["draw"](rng, 200, layer)
    keys, values = np.split(x, [RECALL["KEYS"]], axis=2)
    matches = np.einsum("nlk,nk->nl", keys[:, :-1], keys[:, -1])
    assert np.array_equal(matches, np.eye(x.shape[1] - 1)[planted])
    assert np.array_equal(values[np.arange(200), planted].argmax(axis=1), answers)
    assert not values[:, -1].any()


@pytest.mark.parametrize("arguments", [["--steps", "-1"], ["--device", "nowhere"]])
def test_bad_options_exit_with_status_2(arguments):
    with pytest.raises(SystemExit, match=r"^2$"):
        RECALL["main"](arguments)
