"""`headwise diff`: its table, JSON, plot and exit status."""

import json

import numpy as np
import pytest
from PIL import Image

import headwise as hw
from headwise.backend import ReferenceBackend
from support import run_command


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A trace whose RoPE gives NaN at the last position."""

    class Faulty(ReferenceBackend):
        def rope(self, *arguments):
            y = super().rope(*arguments)
            y[..., -1, 0] = np.nan
            return y

    path = tmp_path_factory.mktemp("traces") / "faulty.safetensors"
    hw.save_trace(Faulty(), path, cases=["attention", "grouped"])
    return path


def test_agreement_is_a_short_table_and_exit_0():
    result = run_command("diff", " NumPy ", "torch:cpu:Float64", "--case", "grouped")
    lines = result.stdout.splitlines()
    assert (result.exit_code, len(lines)) == (0, 9)
    assert lines[0].split()[:6] == ["pass", "stages", "differ", "propagated", "isolated", "tolerance"]
    assert lines[-1].startswith("numpy:float32 and torch:float64 agree")


def test_the_figures_beside_the_worst_stage_are_its_own():
    arguments = ("diff", "numpy", "torch:bfloat16", "--case", "grouped")
    stages = {(s["pass_name"], s["stage"]): s for s in json.loads(run_command(*arguments, "--json").stdout)["stages"]}
    rows = [line.split() for line in run_command(*arguments).stdout.splitlines()[1:7]]
    for name, _, _, propagated, isolated, _, worst, at_end in rows:
        stage = stages[name, worst.removeprefix("grouped/")]
        end = stages.get((name, "(output)")) or stages[name, "(input)"]
        expected = (stage["propagated"], stage["isolated"], end["propagated"])
        assert [propagated, isolated, at_end] == [f"{error:.1e}" for error in expected]


def test_a_difference_is_named_and_exits_1(faulty):
    result = run_command("diff", "numpy", faulty)
    lines = result.stdout.splitlines()
    assert result.exit_code == 1
    assert lines[1].split() == ["forward", "attention/rope_q", "output", "inf", "inf", "2.0e-05", "DIFFERS"]
    assert "part at rope_q (output), in the forward pass of the case attention" in lines[-1]


def test_a_long_list_of_differences_is_cut_short():
    result = run_command("diff", "numpy", "numpy:float64", "--case", "mla", "--tolerance", "1e-12")
    assert (result.exit_code, result.stdout.count("DIFFERS")) == (1, 10)
    assert "more; --all lists them" in result.stdout


def test_json_is_strict_and_has_the_rows_of_the_full_table(faulty):
    result = run_command("diff", "numpy", faulty, "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, report["ok"], report["format_version"]) == (1, False, 1)
    assert report["culprit"] == next(stage for stage in report["stages"] if not stage["ok"])
    assert (report["culprit"]["stage"], report["culprit"]["isolated"]) == ("rope_q", "inf")
    table = run_command("diff", "numpy", faulty, "--all").stdout.partition("\n\n")[0].splitlines()[1:]
    assert [row.split()[1] for row in table] == [f"{stage['case']}/{stage['stage']}" for stage in report["stages"]]


def test_the_plot_marks_what_differs(faulty, tmp_path):
    def has_red(*sides):
        run_command("diff", *sides, "--case", "attention", "--pass", "forward", "--plot", tmp_path / "plot.PNG")
        with Image.open(tmp_path / "plot.PNG") as picture:
            return (np.array(picture.convert("RGB")) == (0xC0, 0, 0)).all(axis=-1).any()

    assert has_red("numpy", faulty)
    assert not has_red("numpy", "numpy")


def test_a_name_in_a_plot_stays_text(tmp_path):
    stage = hw.StageDiff("module", "forward", r"$\nope$", "output", 1.0, None, 1e-5)
    hw.Diff(r"$\nope$", "b", (stage,)).save_plot(tmp_path / "plot.svg")
    assert r"$\nope$" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("numpy", "give two sides"),
        ("numpy torch --save a.safetensors", "give two sides"),
        ("numpy --save trace.npz", "must end in .safetensors"),
        ("numpy --save a.safetensors --plot a.png", "compares nothing"),
        ("numpy --save nowhere/a.safetensors", "folder does not exist"),
        ("numpy torch --plot a.doc", "must end in .png"),
        ("numpy torch --plot nowhere/a.png", "folder does not exist"),
        ("numpy torch --model some/model", "--text or --image"),
        ("numpy torch --text hello", "with --model"),
        ("numpy torch --tolerance 0", "must be positive"),
        ("numpy torch --case nope", "must be one of"),
        ("numpy numpy:float16", "dtype must be one of"),
        ("numpy missing.safetensors", "does not exist"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_command("diff", *arguments.split())
    assert (result.exit_code, result.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in result.stderr
