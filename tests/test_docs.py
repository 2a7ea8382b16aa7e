"""Runs the examples of every page, and follows its links.

Python blocks run in order in one namespace, and so does each line of an `sh` block that starts with `headwise`.
A block after `<!-- not run: reason -->` is left out. The numbers of a `text` block that comes straight after one that
ran must be in what it printed, in order.
"""

import os
import re
import subprocess
import sys
from decimal import Decimal
from importlib import import_module
from pathlib import Path

import pytest

from support import ROOT

PAGES = sorted(
    page
    for pattern in ("README.md", "docs/*/*.md", "backends/*/README.md", "plugins/*/README.md")
    for page in ROOT.glob(pattern)
)
BLOCK = re.compile(r"(<!-- not run:[^\n]*-->\s*)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"(?<![\w.])[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
ROUNDING = 1e-5  # an error below this is noise, which differs between machines


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """The language, the programs and the shown output of each block that runs."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        skipped, language, body = block.groups()
        lines = [line for line in body.replace("\\\n", " ").splitlines() if line.startswith("headwise ")]
        programs = {"python": [body], "sh": lines}.get(language)
        shown = re.match(r"\s*```text\n(.*?)^```", text[block.end() :], re.MULTILINE | re.DOTALL)
        if programs and not skipped:
            yield language, programs, shown[1] if shown else ""


def numbers_missing(shown, printed):
    """A shown number may be off by one in its last digit, unless it is whole and no percentage."""
    left = iter(map(float, NUMBER.findall(printed)))
    for match in NUMBER.finditer(shown):
        number, exact = Decimal(match[0]), match[0].lstrip("+-").isdecimal() and shown[match.end() :][:1] != "%"
        slack = 0 if exact else max(1.01 * 10.0 ** number.as_tuple().exponent, ROUNDING)
        if not any(abs(found - float(number)) <= slack for found in left):
            return [match[0]]
    return []


def test_a_wrong_number_is_noticed():
    assert numbers_missing("head 4: +2.70, 79%", "layer 23, head 4: +2.71, 80%") == []
    assert numbers_missing("head 4: +2.70", "head 4: +2.75") == ["+2.70"]
    assert numbers_missing("head 4", "head 5") == ["4"]


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "example"}
    for language, programs, shown in examples(page):
        capsys.readouterr()
        for code in programs:
            if language == "python":
                exec(compile(code, name_of(page), "exec"), namespace)
            else:
                result = subprocess.run(code, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
                assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"
                print(result.stdout)
        printed = capsys.readouterr().out
        assert numbers_missing(shown, printed) == [], printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*/*.md") if f"({name_of(page)})" not in readme] == []
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in readme


@pytest.mark.parametrize(
    "module",
    [
        *("headwise", "headwise.backend", "headwise.functional", "headwise.ops", "headwise.plugins"),
        *("headwise_models", "headwise_models.engine", "headwise_models.kit", "headwise_conformance", "headwise_torch"),
    ],
)
def test_every_exported_name_is_in_a_doc(module):
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text(encoding="utf-8"))}
    assert [name for name in import_module(module).__all__ if name not in words] == []
