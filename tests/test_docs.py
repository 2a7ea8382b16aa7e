"""Runs the examples of every page, and follows its links.

Python blocks run in order in one namespace, and so does each line of an `sh` block that starts with `headwise`.
A block after `<!-- not run: reason -->` is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

PAGES = sorted(
    page
    for pattern in ("README.md", "docs/*/*.md", "backends/*/README.md", "plugins/*/README.md")
    for page in ROOT.glob(pattern)
)
BLOCK = re.compile(r"(<!-- not run:[^\n]*-->\s*)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    for skipped, language, body in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python" and not skipped:
            yield language, body
        elif language == "sh" and not skipped:
            yield from (
                (language, line) for line in body.replace("\\\n", " ").splitlines() if line.startswith("headwise ")
            )


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "example"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, name_of(page), "exec"), namespace)
        else:
            result = subprocess.run(code, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*/*.md") if f"({name_of(page)})" not in readme] == []
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in readme
