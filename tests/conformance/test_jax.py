"""The guide's JAX backend, and JAX's own attention function. Each runs in a process of its own, for JAX's switches."""

import re
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.large


def run_example(page, marker, then):
    pytest.importorskip("jax")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.S)
    (code,) = (block for block in blocks if marker in block)
    done = subprocess.run([sys.executable, "-c", f"{code}\n{then}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_guide_s_backend_passes_the_quick_run_and_a_diff():
    then = """
import headwise, headwise_conformance
report = headwise_conformance.run(MyBackend(), quick=True)
assert report.ok and report.counts["passed"] > 150, str(report)
assert headwise.diff("reference", MyBackend(), cases=["grouped"]).ok
"""
    run_example("guides/writing-a-backend.md", "import jax", then)


def test_jax_s_attention_passes_with_its_gradients():
    then = "assert report.counts['passed'] > 60 and 'gradients' not in str(report), str(report)"
    run_example("guides/checking-a-function.md", "import jax", then)
