"""Traces: saved on one side, and compared later."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import headwise as hw
from headwise.backend import ReferenceBackend
from support import ROOT, run_command
from tiny_models import save_tiny

VERSION_1 = ROOT / "tests" / "data" / "trace_v1.safetensors"
CASES = ["grouped", "feed_forward"]


class WrongKeyGradient(ReferenceBackend):
    def attention_backward(self, *arguments):
        signals = super().attention_backward(*arguments)
        return signals._replace(k=signals.k * 1.01)


@pytest.fixture
def saved(tmp_path):
    def save(side, *arguments, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        hw.save_trace(side, path, *arguments, **options)
        return path

    return save


@pytest.mark.parametrize("side", ["torch", "torch:bfloat16", WrongKeyGradient()])
def test_a_trace_gives_what_its_side_would(saved, side):
    assert hw.diff(saved(side, cases=CASES), "numpy").stages == hw.diff(side, "numpy", cases=CASES).stages


def test_a_fault_on_either_side_of_a_trace_is_found(saved):
    right, wrong = saved("numpy", cases=CASES), saved(WrongKeyGradient(), cases=CASES)
    for sides in ((right, WrongKeyGradient()), ("numpy", str(wrong)), (right, wrong), (wrong, right)):
        result = hw.diff(*sides)
        assert {(stage.stage, stage.part) for stage in result.stages if not stage.ok} == {("context", "k")}
    assert hw.diff(wrong, wrong).ok


def test_two_traces_of_sound_sides_agree_though_rounding_has_spread(saved):
    result = hw.diff(saved("torch:bfloat16", cases=CASES), saved("numpy", cases=CASES))
    assert result.ok
    assert any(stage.propagated > stage.tolerance for stage in result.stages)


def test_two_traces_without_their_module_have_only_propagated_errors(saved, rng):
    subject = hw.MultiHeadAttention(8, 2, seed=0), rng.normal(size=(1, 4, 8))
    right, wrong = saved("numpy", *subject), saved(WrongKeyGradient(), *subject)
    result = hw.diff(right, wrong)
    assert (result.culprit.stage, result.culprit.isolated) == ("context", None)
    assert "Only propagated errors" in result.notes[0]
    assert hw.diff(right, wrong, *subject).culprit.isolated > 1e-3


def test_a_wider_trace_is_rounded_with_a_note(saved):
    assert "rounded to float32" in hw.diff(saved("numpy:float64", cases="mla"), "numpy").notes[0]


def test_what_a_side_raised_travels_with_its_trace(saved):
    class Unfinished(ReferenceBackend):
        def rope_backward(self, *arguments):
            raise RuntimeError("launch failed")

    with pytest.warns(UserWarning, match="incomplete"):
        path = saved(Unfinished(), cases="grouped", passes=["backward"])
    result = hw.diff(path, "numpy")
    assert (result.ok, "launch failed" in result.failures[0]) == (False, True)


def make(seed=0, x=1.0, **options):
    return hw.MultiHeadAttention(8, 2, seed=seed, **options), np.full((1, 4, 8), x)


@pytest.mark.parametrize(
    ("other", "options", "difference"),
    [
        (make(seed=1), {}, "weights"),
        (make(x=1.0001), {}, "input"),
        (make(causal=True), {}, "causal"),
        (make(rope=hw.RoPE(500.0)), {}, "rope.theta"),
        (make(rope=hw.RoPE(scaling={"rope_type": "linear", "factor": 2.0})), {}, "rope.scaling"),
        (make(), {"options": {"padding_mask": [[True, True, True, False]]}}, "options"),
        (make(), {"config": hw.LRPConfig(epsilon=0.1, bias_in_denominator=True)}, "config.epsilon"),
        ((hw.Linear(8, 8), make()[1]), {}, "class"),
    ],
)
def test_traces_that_do_not_belong_together_are_refused(saved, other, options, difference):
    path = saved("numpy", *make())
    with pytest.raises(hw.ConfigError, match=f"do not belong together: they differ in {difference},"):
        hw.diff(path, "torch", *other, **options)
    with pytest.raises(hw.ConfigError, match=f"do not belong together: they differ in {difference},"):
        hw.diff(path, saved("numpy", *other, **options))


def test_the_same_module_built_again_elsewhere_belongs(saved):
    assert hw.diff(saved("numpy", *make()), "torch", *make(device="torch", dtype="float64", head_dim=4)).ok


def test_a_trace_is_refused_for_what_it_does_not_hold(saved):
    module, mla = saved("numpy", *make()), saved("numpy", cases="mla", passes=["backward"])
    for arguments, options, message in [
        ((module, "numpy"), {}, "must be passed to hw.diff"),
        ((mla, "numpy", *make()), {}, "is of the built-in modules"),
        ((mla, module), {}, "do not belong together"),
        ((mla, saved("numpy", cases="masked")), {}, "no case in common"),
        ((mla, "numpy"), {"cases": ["masked"]}, "does not have the case 'masked'"),
        ((mla, "numpy"), {"passes": ["decode"]}, "does not have the pass 'decode'"),
    ]:
        with pytest.raises(hw.ConfigError, match=message):
            hw.diff(*arguments, **options)


def test_a_trace_of_a_model_brings_its_name_and_text(tmp_path):
    save_tiny("Llama", tmp_path / "here")
    trace = tmp_path / "gpu.safetensors"
    made = run_command("diff", "torch", "--model", tmp_path / "here", "--text", "café", "--save", trace, "--json")
    assert (made.exit_code, json.loads(made.stdout)["side"]) == (0, "torch:float32")
    assert run_command("diff", trace, "numpy").exit_code == 0
    other_text = run_command("diff", trace, "numpy", "--text", "cafè")
    assert (other_text.exit_code, "--text 'café'" in other_text.stderr) == (2, True)
    (tmp_path / "here").rename(tmp_path / "there")
    assert run_command("diff", "numpy", trace, "--model", tmp_path / "there").exit_code == 0


def test_version_1_still_opens():
    """It was recorded with `headwise diff torch --case masked --save`. Never record it again."""
    result = hw.diff(VERSION_1, "reference")
    assert result.ok
    assert {stage.pass_name for stage in result.stages} == {"forward", "backward", "relevance", "relevance_gradient"}
    assert hw.diff(VERSION_1, WrongKeyGradient()).culprit.stage == "context"


def edited(path, drop=None, **changes):
    with safe_open(VERSION_1, "numpy") as file:
        metadata = file.metadata()
    tensors = {name: tensor for name, tensor in load_file(VERSION_1).items() if name != drop}
    if renamed := changes.pop("renamed", None):
        tensors = {name.replace(*renamed): tensor for name, tensor in tensors.items()}
        changes["cases"] = metadata["cases"].replace(*renamed)
    save_file(tensors, path, metadata | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-100]), "truncated"),
        (lambda path: hw.Linear(2, 2).save(path), "not a headwise-trace file"),
        (lambda path: edited(path, format_version="2"), "upgrade headwise"),
        (lambda path: edited(path, cases="[1"), "damaged"),
        (lambda path: edited(path, cases="{}"), "damaged"),
        (lambda path: edited(path, dtype="int8"), "damaged"),
        (lambda path: edited(path, drop="masked/forward/context/output"), "damaged"),
        (lambda path: edited(path, renamed=("masked", "future")), "has the case 'future'"),
        (lambda path: edited(path, renamed=("rope_q", "turn_q")), "only one has the stage rope_q"),
    ],
)
def test_a_damaged_trace_is_refused(tmp_path, damage, message):
    damage(tmp_path / "trace.safetensors")
    result = run_command("diff", tmp_path / "trace.safetensors", "numpy")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_refused_recording_leaves_the_old_file(tmp_path):
    path = tmp_path / "trace.safetensors"
    path.write_bytes(b"old")
    with pytest.raises(hw.ShapeError):
        hw.save_trace("numpy", path, hw.Linear(3, 3), np.zeros((2, 4)))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
