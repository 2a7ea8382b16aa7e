"""The command for a GPU machine, rehearsed on the CPU."""

import json
import subprocess
import sys
import time

import pytest

import headwise as hw
from support import ROOT


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )


def test_a_rehearsal_writes_both_reports(tmp_path):
    done = command(
        "--device",
        "torch",
        "--tokens",
        32,
        "-k",
        "sizes/kernel.linear/tokens.67+inputs.576+outputs.576+bias.yes",
        "--output",
        tmp_path,
        "--json",
    )
    report = json.loads(done.stdout)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert (done.returncode, report["ok"], len(report["checks"])) == (0, True, 8)
    assert [check["name"] for check in report["checks"][:2]] == ["quick conformance torch", "benchmarks torch"]
    assert [row["verdict"] in ("met", "missed") for row in report["speed"]] == [True]
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert "| conformance torch bfloat16 | yes | 1 passed |" in (tmp_path / "report.md").read_text()


def test_without_a_gpu_it_gives_the_reason(tmp_path):
    if any(record.name == "cupy" and record.available for record in hw.devices()):
        pytest.skip("this machine has a GPU")
    done = command("--output", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: device 'cupy' cannot be used: CuPy ")
    assert len(done.stderr.splitlines()) == 1


def test_a_check_that_crashes_or_runs_late_has_not_passed(tmp_path):
    from benchmarks.gpu.checks import judge
    from benchmarks.gpu.processes import Checkout

    checkout = Checkout(tmp_path)
    crashed = judge("", checkout.python(time.monotonic() + 60, "-c", "raise OSError('an illegal address')"))
    late = judge("", checkout.python(time.monotonic() + 0.2, "-c", "import time; time.sleep(60)"))
    assert (crashed.passed, crashed.summary) == (False, "OSError: an illegal address")
    assert (late.passed, late.summary) == (False, "it did not finish in time")


def test_the_report_is_on_disk_before_the_run_ends(tmp_path):
    from benchmarks.gpu.checks import Check
    from benchmarks.gpu.record import Record

    Record(tmp_path, {}, 32, "", ["first", "second"]).add(Check("first", True, "3 passed", [], 1.0))
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["ok"], [check["summary"] for check in report["checks"]]) == (False, ["3 passed", "it has not run"])


def test_verdicts():
    from benchmarks.gpu.report import rows

    def took(seconds, answer=1.0):
        return {"seconds": seconds, "answer": [[answer, 2.0]]}

    ours = {
        "both_ways": took(1),
        "backward": took(1, 9.0),
        "relevance": took(1.4),
        "dense_both_ways": {"error": "full"},
    }
    ours |= {"relevance_x4": {"seconds": 1, "bytes": 10}, "relevance_x16": {"seconds": 16, "bytes": 40}}
    torch = {"sdpa": took(0.6), "dense_relevance": took(9, float("nan"))}
    verdicts = [row.verdict for row in rows({"cupy": ours, "torch:cuda": torch}, 8192)]
    assert verdicts == ["met", "not measured", "missed", "wrong answer", "met", "not measured"]
