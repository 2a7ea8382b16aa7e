"""docs/guides/writing-a-backend.md: its steps work, and its reference is whole."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys

import pytest

import headwise.backend
from headwise.plugins import BackendInfo, _Hooks
from support import ROOT

PAGE = (ROOT / "docs" / "guides" / "writing-a-backend.md").read_text(encoding="utf-8")


@pytest.mark.install
def test_its_three_files_install_and_pass(tmp_path):
    files = dict(re.findall(r"^`([\w/.]+\.(?:py|toml))`[^\n]*:\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
    assert len(files) == 3
    (tmp_path / "source" / "headwise_mine").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "source" / name).write_text(text, encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    for command in (
        "pip install --no-deps --target site ./source",
        "headwise conformance mine --max-size 16 -k forward/",
        "headwise diff reference mine --case grouped",
    ):
        result = subprocess.run(
            [sys.executable, "-m", *command.split()],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr


def test_every_kernel_is_there_with_its_arguments():
    kernels = [base for base in headwise.Backend.__mro__ if base.__name__ not in ("ArrayLibrary", "ABC", "object")]
    methods = [item for base in kernels for item in vars(base).items() if item[0][0] != "_" and callable(item[1])]
    calls = [f"`{name}({', '.join(list(inspect.signature(method).parameters)[1:])})`" for name, method in methods]
    assert len(calls) > 20
    assert [call for call in calls if call not in PAGE] == []


def test_every_hook_and_field_is_there():
    records = (BackendInfo, headwise.backend.AttentionCall, headwise.backend.Visibility, headwise.backend.DeltaRuleCall)
    names = [field.name for record in records for field in dataclasses.fields(record)]
    names += [name for name in vars(_Hooks) if name.startswith("headwise_")]
    assert [name for name in names if not re.search(f"`{name}[`(]", PAGE)] == []
