"""The whole suite, as the installed command, on every backend that needs no GPU."""

import json
import subprocess
import sys

import pytest

from support import DEVICES


@pytest.mark.parametrize("device", [*DEVICES, "example"])
def test_every_case_passes(device, tmp_path):
    command = [sys.executable, "-m", "headwise", "conformance", device, "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert [case for case in report["results"] if case["status"] not in ("passed", "unsupported")] == []
    assert report["counts"]["passed"] > 2500
    assert result.returncode == 0
