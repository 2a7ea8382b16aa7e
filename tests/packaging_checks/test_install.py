"""The main job, outside the checkout, from what users install: a wheel or a git URL, and never torch."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT

pytestmark = [pytest.mark.install, pytest.mark.hub]
MAIN_JOB = ("explain", "HuggingFaceTB/SmolLM2-135M", "The Eiffel Tower is located in the city of", "--json")


def run(*command, cwd, status=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    source, away, programs = tmp_path / "source", tmp_path / "away", tmp_path / "venv" / "bin"
    away.mkdir()
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *step, cwd=source)
    run(sys.executable, "-m", "venv", programs.parent, cwd=away)

    def pip(*arguments):
        run(programs / "python", "-m", "pip", *arguments, cwd=away)

    def check(*available):
        records = json.loads(run(programs / "headwise", "devices", "--json", cwd=away).stdout)
        assert tuple(record["name"] for record in records if record["available"]) == available
        explained = json.loads(run(programs / "headwise", *MAIN_JOB, cwd=away).stdout)
        strongest = explained["tokens"][explained["relevance"].index(max(explained["relevance"]))]
        assert (explained["target"], strongest) == (" Paris", "iffel")

    pip("wheel", "--no-deps", source)
    (wheel,) = away.glob("*.whl")
    typed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith("py.typed")}
    assert typed == {f"{package}/py.typed" for package in ("headwise", "headwise_conformance", "headwise_models")}
    pip("install", "--no-compile", wheel)
    check("reference")
    run(programs / "headwise", "conformance", "reference", "-k", "rope", cwd=away)  # with no pytest

    pip("install", "--no-compile", wheel, source / "backends" / "numpy")
    check("reference", "numpy")
    installed = {path.name.partition("-")[0] for path in programs.parent.glob("lib/*/site-packages/*.dist-info")}
    assert {"headwise", "torch", "transformers"} & installed == {"headwise"}

    pip("uninstall", "--yes", "headwise", "headwise-numpy")
    pip("install", f"git+{source.as_uri()}")
    check("reference")
    refusal = run(programs / "headwise", *MAIN_JOB, "--device", "numpy", cwd=away, status=2).stderr
    pip(*shlex.split(refusal.partition("install it with: pip ")[2]))  # the command that it prints works
    check("reference", "numpy")

    pip("install", "--no-deps", source / "backends" / "torch")  # the plugin without its library
    assert "No module named" in run(programs / "headwise", *MAIN_JOB, "--device", "torch", cwd=away, status=2).stderr
    pip("install", "--no-deps", source / "plugins" / "transformers")  # likewise
    refusal = run(programs / "headwise", *MAIN_JOB, "--engine", "transformers", cwd=away, status=2).stderr
    assert "No module named" in refusal
    assert json.loads(run(programs / "headwise", *MAIN_JOB, "--device", "auto", cwd=away).stdout)["target"] == " Paris"
