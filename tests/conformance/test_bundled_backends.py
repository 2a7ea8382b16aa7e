"""The suite, as the installed command, on every backend that needs no GPU."""

import json
import subprocess
import sys

import pytest

WRITTEN = "--exclude sizes/kernel --exclude sizes/layer --exclude values/ --exclude calls/"


def passed(folder, *arguments):
    command = [sys.executable, "-m", "headwise", "conformance", *arguments, "--json"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert [case for case in report["results"] if case["status"] not in ("passed", "unsupported")] == []
    assert result.returncode == 0
    return report["counts"]["passed"]


@pytest.mark.parametrize(
    ("arguments", "least"),
    [
        ("numpy --exclude sizes/*/bfloat16", 3500),
        ("numpy -k sizes/kernel.*linear/*/bfloat16 --max-size 1024", 30),
        (f"reference {WRITTEN}", 1400),
        (f"torch {WRITTEN}", 2600),
        ("torch --quick -k sizes/kernel -k values/ -k calls/", 100),
        ("torch -k sizes/kernel.attention/*float16 --max-size 128", 50),
        (f"example {WRITTEN} -k /float32", 700),
        ("example --quick -k sizes/kernel -k values/ --max-size 300", 50),
    ],
)
def test_the_cases_pass(arguments, least, tmp_path):
    assert passed(tmp_path, *arguments.split()) > least


@pytest.mark.large
@pytest.mark.parametrize("device", ["reference", "numpy", "torch", "example"])
def test_every_case_passes(device, tmp_path):
    assert passed(tmp_path, device) > 3500
