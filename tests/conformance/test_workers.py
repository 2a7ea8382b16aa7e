"""Cases in worker processes: crashes, Ctrl-C, growth, and reruns that fail again."""

import json
import os
import shlex
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

import headwise as hw
import headwise_conformance as conformance
from headwise.backend import ReferenceBackend
from support import ROOT, run_command

PLUGIN = """
import os, signal, sys, time
from headwise.backend import ReferenceBackend
from headwise.plugins import BackendInfo, hookimpl

class Crashing(ReferenceBackend):
    def linear(self, x, weight, bias):
        os.write(1, b"noise from C\\n")
        os.kill(os.getpid(), signal.SIGKILL)

class Hanging(ReferenceBackend):
    def linear(self, x, weight, bias):
        print("hanging in", os.getpid(), flush=True)
        time.sleep(600)

class Growing(ReferenceBackend):
    held = []
    def linear(self, x, weight, bias):
        self.held.append(b"x" * 30_000_000)
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        return super().linear(x, weight, bias)

class Tiring(ReferenceBackend):
    calls = 0
    def linear(self, x, weight, bias):
        self.calls += 1
        return super().linear(x, weight, bias) + (self.calls > 10)

def create(option):
    from wrong_backends.calls import ScaleBakedIntoTheCompiledKernel as Baked
    backend = (globals() | locals())[option.title()]()
    backend.name = f"odd:{option}"
    return backend

@hookimpl
def headwise_backends():
    return [BackendInfo(name="odd", create=create, contract=1)]
"""
BEFORE, LINEAR, AFTER = "forward/softmax/float32", "forward/linear/float32", "forward/rms_norm/float32"


@pytest.fixture(autouse=True)
def _plugin(tmp_path, monkeypatch):
    """Workers find the device "odd" on the path that this process hands them."""
    (tmp_path / "odd_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "odd-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: odd\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[headwise]\nodd = odd_plugin\n")
    run_command("--version")  # so that this process has loaded its plugins already
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def selecting(*names):
    return [word for name in names for word in ("-k", name)]


def report(*arguments):
    result = run_command("conformance", *arguments, "--json")
    return result.exit_code, json.loads(result.stdout)["results"]


def rerun(result):
    return report(*shlex.split(result["rerun"])[2:])


def test_a_crash_fails_its_case_and_the_run_goes_on(tmp_path):
    status, results = report("odd:crashing", *selecting(BEFORE, LINEAR, AFTER), "--junit", "report.xml")
    assert (status, [result["status"] for result in results]) == (1, ["passed", "failed", "passed"])
    assert results[1]["message"] == "the process crashed (Killed)"
    assert ElementTree.parse(tmp_path / "report.xml").find(".//failure/..").get("name") == LINEAR


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_writes_the_reports_names_the_case_and_leaves_no_process(tmp_path, sent):
    command = [sys.executable, "-m", "headwise", "conformance", "odd:hanging", *selecting(BEFORE, LINEAR, AFTER)]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [*command, "--json", "--junit", "report.xml"],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as process:
        worker = int(next(line for line in process.stderr if line.startswith("hanging")).split()[-1])
        process.send_signal(sent)
        found, messages = json.loads(process.stdout.read()), process.stderr.read()
    assert (process.returncode, found["ok"], found["interrupted"], found["not_run"]) == (130, False, [LINEAR], 2)
    assert [result["name"] for result in found["results"]] == [BEFORE]
    assert f"Under way: {LINEAR}" in messages
    assert "Traceback" not in messages
    assert ElementTree.parse(tmp_path / "report.xml").find(".//failure/..").get("name") == LINEAR
    assert not psutil.pid_exists(worker)


def test_a_worker_that_has_grown_is_replaced(tmp_path):
    names = [f"sizes/kernel.linear/inputs.{width}/float32" for width in (9, 10, 11, 12)]
    assert report("odd:growing", *selecting(*names), "--max-growth", 80)[0] == 0
    pids = (tmp_path / "pids").read_text().split()
    assert pids[0] == pids[1] != pids[3]


def test_several_workers_give_the_results_of_one_process_in_order():
    here, spread = (conformance.run("reference", "forward/kernel.rope", jobs=jobs).results for jobs in (0, 2))
    assert [(r.name, r.status, r.error, r.index) for r in spread] == [
        (r.name, r.status, r.error, r.index) for r in here
    ]


def test_an_instance_cannot_go_to_a_worker():
    with pytest.raises(hw.ConfigError, match="jobs needs a device's name"):
        conformance.run(ReferenceBackend(), LINEAR, jobs=2)


def test_the_rerun_of_a_baked_scale_has_the_case_that_baked_it():
    first, second = (f"sizes/kernel.attention/{row}/float32" for row in ("plain", "scale.1.0"))
    status, results = report("odd:baked", *selecting(BEFORE, first, AFTER, second))
    assert (status, results[3]["alone"], results[3]["after"]) == (1, False, [first])
    assert [result["status"] for result in rerun(results[3])[1]] == ["passed", "failed"]
    assert run_command("conformance", "odd:baked", "--last-failed", "--list").stdout.split() == [first, second]


def test_the_rerun_of_a_failure_that_needs_many_cases_repeats_the_run():
    names = [f"sizes/kernel.linear/inputs.{width}/float32" for width in range(9, 21)]
    status, results = report("odd:tiring", *selecting(*names), "-x")
    assert (status, len(results)) == (1, 11)
    assert results[-1]["rerun"].endswith(f"--until {names[10]}")
    assert [result["status"] for result in report(*shlex.split(results[-1]["rerun"])[2:])[1]][-1] == "failed"
