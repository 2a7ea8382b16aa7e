"""Backends that were written before an option of attention existed are never handed one.

tests/data/backends_b643e95.tar.xz is `git archive` of the three packages as they were released. Never make it again.
"""

import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import headwise as hw
from headwise.backend import ReferenceBackend, covered_options
from headwise_numpy._backend import NumpyBackend
from headwise_torch._backend import TorchBackend
from support import ROOT, relative_error

KERNELS = ("attention", "attention_weights", "attention_backward", "attention_value_backward", "attention_relevance")
OPTIONS = [f"attention.{name}/float32" for name in ("softcap", "sinks", "two_sided", "relative_bias", "dropout")]
OPTIONS += [f"multi_head.{name}/*float32" for name in ("cross", "two_sided", "distances")]

SCRIPT = """
import sys, torch, headwise as hw, headwise_conformance, headwise_numpy, headwise_torch
from headwise.backend import covered_options

assert all(package.__file__.startswith(sys.argv[1]) for package in (headwise_numpy, headwise_torch))
for device in ("numpy", "torch"):
    report = headwise_conformance.run(device, sys.argv[2:])
    assert report.ok and report.counts["passed"] > 30, report.failures
    assert not covered_options(hw.get_backend(device))

layer = hw.MultiHeadAttention(8, 2, softcap=1.0, sinks=True, window=(1, 1), seed=0, device="torch", dtype="float64")
bridge, x = headwise_torch.as_torch_module(layer), torch.randn(1, 4, 8, dtype=torch.float64, requires_grad=True)
assert torch.autograd.gradcheck(bridge, x, fast_mode=True)
bridge(x).square().sum().backward()
assert bridge.sinks.grad.all()
try:
    headwise_torch.as_torch_module(hw.MultiHeadAttention(8, 2, device="torch", dtype="float64"))(x, memory=x)
except hw.ConfigError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs Python with the released packages ahead of the installed ones."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests" / "data" / "backends_b643e95.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    path = os.pathsep.join([*map(str, (folder / "backends").iterdir()), os.environ.get("PYTHONPATH", "")])

    def python(*arguments):
        command = [sys.executable, *(argument.replace("FOLDER", str(folder)) for argument in arguments)]
        result = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, cwd=ROOT, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    return python


def test_the_released_backends_and_bridge_are_right_with_every_option(released):
    assert "upgrade headwise-torch" in released("-c", SCRIPT, "FOLDER", *OPTIONS)


@pytest.mark.large
@pytest.mark.parametrize("device", ["numpy", "torch"])
def test_the_released_backends_pass_the_whole_suite(released, device):
    """Except that the released torch backend takes the CPU's 16-bit SDPA, which is too rough for some of the rows."""
    rough = ("sizes/kernel.attention/*float16", "calls/*/kernel.attention/*float16") if device == "torch" else ()
    report = released("-m", "headwise", "conformance", device, "--json", *(f"--exclude={each}" for each in rough))
    assert json.loads(report)["counts"]["passed"] > 1000


@pytest.mark.large
def test_the_released_cupy_backend_passes_on_the_host(released):
    pytest.importorskip("cupy")
    assert " passed" in released("-m", "pytest", "tests/kernels/test_conformance_on_host.py", "-k", "test_group and 32")


def test_what_our_own_kernels_cover():
    assert len(covered_options(ReferenceBackend())) == 5
    assert covered_options(NumpyBackend()) == {"softcap", "sinks", "two_sided", "relative_bias"}
    assert covered_options(TorchBackend()) == {"two_sided"}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("base", [ReferenceBackend, NumpyBackend, TorchBackend])
def test_a_subclass_or_a_patch_inherits_no_declaration(base, kernel, rng):
    def fails(*_):
        raise AssertionError("it was handed an option")

    older = type("Older", (base,), {kernel: fails})
    newer, patched = type("Newer", (older,), {"attention_options": ("two_sided",)}), base()
    setattr(patched, kernel, fails)
    x = rng.normal(size=(1, 5, 8))

    def passes(backend):
        layer = hw.MultiHeadAttention(8, 2, window=(1, 1), seed=0, device=backend, dtype="float64")
        y = layer(hw.asarray(x, device=backend))
        relevance = (layer.propagate_relevance(y, hw.LRPConfig(attention=rule)) for rule in ("attnlrp", "cplrp"))
        return y, layer.last_attention_weights(), layer.backward(y), *relevance

    for backend in (older(), newer(), patched):
        assert np.max([*map(relative_error, passes(backend), passes("reference"))]) < 1e-9
