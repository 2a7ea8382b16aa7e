"""A snapshot as `hf download` leaves it, which does not say which files the model lacks, and a hub that is down."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from support import run_command

COMMIT = "1234567890" * 4


@pytest.fixture
def snapshot(tiny, tmp_path):
    refs = tmp_path / "models--owner--tiny" / "refs"
    refs.mkdir(parents=True)
    (refs / "main").write_text(COMMIT)
    return shutil.copytree(tiny, refs.parent / "snapshots" / COMMIT, ignore=shutil.ignore_patterns("generation*"))


def generate(cache, offline):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        variables |= {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": str(int(offline))}
        command = [sys.executable, "-m", "headwise", "generate", "owner/tiny", "hi", "--json"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("offline", [False, True])
def test_a_whole_snapshot_loads(snapshot, tmp_path, offline):
    result = generate(tmp_path, offline)
    assert (result.returncode, result.stdout) == (0, run_command("generate", snapshot, "hi", "--json").stdout)
    assert result.stderr.count("\n") == result.stderr.count("only the files in the cache") == (0 if offline else 1)


def test_an_unfinished_download_names_the_hub(snapshot, tmp_path):
    (snapshot / "model.safetensors").unlink()
    result = generate(tmp_path, False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "neither model.safetensors" in result.stderr
    assert "asking the hub for others failed" in result.stderr
