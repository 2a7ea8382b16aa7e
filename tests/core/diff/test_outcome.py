"""What a diff says of a model's predictions, against scipy, transformers and `explain`."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from scipy import special, stats

import headwise as hw
from headwise.backend import ReferenceBackend
from headwise_models import load
from models.heads.restated import save_classifier
from support import ROOT, run_command
from tiny_models import save_tiny

VERSION_1 = ROOT / "tests" / "data" / "diff_v1"
IDS = [40, 7, 99, 200, 13, 77, 150, 31]
FORWARD = {"passes": ["forward"]}


class Stretched(ReferenceBackend):
    """Scales the output of each linear layer of these widths."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def linear(self, x, weight, bias):
        return super().linear(x, weight, bias) * self.factors.get(weight.shape, 1)


VALUES, DOWN = (8, 24), (24, 40)  # the first is also the shape of the keys' weight


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("Llama", folder)
    return folder


def test_every_figure_is_that_of_the_two_models(folder):
    wrong = Stretched({DOWN: 2.0})
    models = [load(folder, device=device, dtype="float64") for device in ("numpy", wrong)]
    a, b = (model.logits([IDS])[0] for model in models)
    result = hw.diff("numpy", wrong, models[0], IDS, **FORWARD)
    found = result.outcome.positions
    kl = special.rel_entr(special.softmax(a, axis=1), special.softmax(b, axis=1)).sum(axis=1)
    assert [p.kl for p in found] == pytest.approx(kl)
    assert [p.logit_gap for p in found] == pytest.approx(np.abs(a - b).max(axis=1))
    assert [p.flipped for p in found] == list(a.argmax(axis=1) != b.argmax(axis=1))
    assert 0 < result.outcome.flips < len(IDS)
    for end in range(2, len(IDS) + 1):
        one, other = (model.explain(IDS[:end], target=int(a[end - 1].argmax())).relevance for model in models)
        assert found[end - 1].rank_correlation == pytest.approx(stats.spearmanr(one, other).statistic)
    assert (found[0].rank_correlation, result.outcome.rank_correlation < 1) == (None, True)


def test_kl_is_from_a_to_b_whichever_side_is_narrower(folder):
    wrong, model = Stretched({DOWN: 2.0}), load(folder)
    kls = [
        hw.diff(*sides, model, IDS, **FORWARD).outcome.kl
        for sides in (("numpy", wrong), ("numpy:float64", wrong), (wrong, "numpy"))
    ]
    assert kls[0] == pytest.approx(kls[1], rel=1e-4) != kls[2]


def test_costs_are_what_mending_a_stage_saves(folder):
    """With two faults, a stage's share is the part of the logits' move that its own fault makes."""
    faults = {"down_proj": {DOWN: 1.002}, "v_proj": {VALUES: 1.001}}
    both = Stretched(faults["down_proj"] | faults["v_proj"])
    right, moved, *alone = (
        load(folder, device=device, dtype="float64").logits([IDS])[0]
        for device in ("reference", both, *map(Stretched, faults.values()))
    )
    pull = special.softmax(moved, axis=1) - special.softmax(right, axis=1)
    expected = (pull * (alone[0] - right)).sum() / (pull * (moved - right)).sum()
    costs = hw.diff("reference", both, load(folder, dtype="float64"), IDS, **FORWARD).outcome.costs
    assert {stage.rpartition(".")[2] for stage in costs} == {"down_proj", "k_proj", "v_proj"}
    assert sum(share for stage, share in costs.items() if "down" in stage) == pytest.approx(expected, abs=0.01)
    assert sum(costs.values()) == pytest.approx(1, abs=0.01)
    assert list(costs.values()) == sorted(costs.values(), reverse=True)


def test_a_fault_in_the_head_has_all_the_cost(folder):
    costs = hw.diff("reference", Stretched({(256, 24): 1.01}), folder, IDS, **FORWARD).outcome.costs
    assert costs == pytest.approx({"head": 1}, abs=1e-3)


def test_agreement_is_not_claimed_when_the_outcome_differs(folder):
    command = ("diff", "torch", "torch:bfloat16", "--model", folder, "--text", "a\x1b[2J\tb c", "--pass", "forward")
    printed = run_command(*command)
    assert printed.exit_code == 0
    assert "but the outcome differs" in printed.stdout.splitlines()[-1]
    assert ("agree" in printed.stdout, "costliest stage" in printed.stdout, "\x1b" in printed.stdout) == (0, 1, 0)
    saved = json.loads(run_command(*command, "--json").stdout)
    assert (saved["format_version"], len(saved["outcome"]["positions"])) == (1, 9)
    assert hw.Diff.from_dict(saved).to_dict() == saved
    assert " agree" in str(hw.diff("numpy", "torch", folder, IDS, **FORWARD))


def test_logits_that_are_not_finite_are_infinitely_far(folder):
    result = hw.diff("numpy", Stretched({DOWN: np.nan}), folder, IDS, **FORWARD)
    assert (result.outcome.kl, result.outcome.same, result.outcome.costs) == (np.inf, False, {})
    assert hw.Diff.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False))) == result


def test_a_long_text_is_explained_at_as_many_positions_as_are_asked_for(folder):
    def explained(**options):
        result = hw.diff("numpy", "reference", folder, IDS * 3, **FORWARD, **options)
        assert len(result.outcome.positions) == 24
        return [p.position for p in result.outcome.positions if p.rank_correlation is not None], result.notes

    positions, notes = explained()
    assert (len(positions), positions[-1], "at 16 of 24 positions" in notes[-1]) == (15, 23, True)
    assert (explained(explained=99)[0], explained(explained=0)[0]) == (list(range(1, 24)), [])
    for arguments, count in [((folder, IDS), -1), ((), 3), ((hw.Linear(1, 1), [[1.0]]), 3)]:
        with pytest.raises(hw.ConfigError, match="explained"):
            hw.diff("numpy", "reference", *arguments, explained=count)


def test_labels_with_a_sigmoid_each(tmp_path):
    peer = save_classifier("Bert", tmp_path, problem_type="multi_label_classification")
    with torch.no_grad():
        logits = peer(torch.tensor([[2, 5, 6, 3]])).logits[0].numpy()
    bias, model = peer.classifier.bias.detach().numpy(), load(tmp_path, dtype="float64")
    p, q = special.expit(logits), special.expit(2 * logits)
    (found,) = hw.diff("numpy", Stretched({(len(bias), 12): 2.0}), model, [2, 5, 6, 3], **FORWARD).outcome.positions
    assert found.kl == pytest.approx((special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)).sum())
    assert found.top_a == model.labels[logits.argmax()]


def test_a_trace_carries_the_outcome(folder, tmp_path):
    wrong, paths = Stretched({DOWN: 1.1}), [tmp_path / f"{name}.safetensors" for name in "ab"]
    for side, path in zip((wrong, "numpy"), paths, strict=True):
        hw.save_trace(side, path, folder, IDS, **FORWARD)
    live = hw.diff(wrong, "numpy", folder, IDS, **FORWARD).outcome
    assert hw.diff(paths[0], "numpy", folder, IDS).outcome == live
    assert [p.kl for p in hw.diff(*paths).outcome.positions] == [p.kl for p in live.positions]
    with safe_open(paths[0], "numpy") as file:
        metadata = file.metadata()
    newer = metadata["cases"].replace('"format_version": 1', '"format_version": 2')
    save_file(load_file(paths[0]), paths[1], metadata | {"cases": newer})
    with pytest.raises(hw.FormatError, match="upgrade headwise"):
        hw.diff(paths[1], "numpy", folder, IDS)


def test_version_1_still_opens(monkeypatch):
    """The first release wrote both files. Never record them again."""
    monkeypatch.chdir(VERSION_1)
    saved = json.loads((VERSION_1 / "diff.json").read_text())
    assert hw.Diff.from_dict(saved).to_dict() == saved
    today = json.loads(run_command("diff", "trace.safetensors", "reference", "--tolerance", 0.003, "--json").stdout)
    assert today.keys() == {*saved, "outcome"}
    passes = {stage["pass_name"] for stage in saved["stages"]}  # the trace has more
    for now, then in zip((s for s in today["stages"] if s["pass_name"] in passes), saved["stages"], strict=True):
        assert [now[key] for key in ("pass_name", "stage", "ok")] == [then[key] for key in ("pass_name", "stage", "ok")]
        assert now["propagated"] == pytest.approx(then["propagated"], abs=1e-4, rel=0.02)
    assert ([p["position"] for p in today["outcome"]["positions"]], "older trace" in today["notes"][0]) == ([4], True)
    for damaged in (saved | {"format_version": 2}, saved | {"stages": [{}]}, []):
        with pytest.raises(hw.FormatError):
            hw.Diff.from_dict(damaged)


@pytest.mark.large
def test_bfloat16_changes_what_a_real_model_predicts():
    arguments = ("HuggingFaceTB/SmolLM2-135M", "The capital of France is")
    result = hw.diff("torch", "torch:bfloat16", *arguments, **FORWARD)
    assert (result.ok, result.outcome.same, len(result.outcome.positions)) == (True, False, 5)
    assert sum(result.outcome.costs.values()) == pytest.approx(1, abs=0.2)
    assert hw.diff("transformers", "numpy", *arguments).ok
