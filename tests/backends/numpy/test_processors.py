"""The kernels, as they are built for processors unlike this one."""

import platform

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="their code is for x86-64")

BUILD = """
import os
os.environ["NUMBA_OPT"] = "0"
from importlib import import_module
from llvmlite import binding
import numpy as np
from headwise_numpy import _loader

kernels, name, features = _loader.LOADER.wait(), binding.get_host_cpu_name, binding.get_host_cpu_features

def build(processor, has, modules, runs_here=True, before=lambda: None):
    '''With the vectors and tiles of that processor; and with this one's instructions, if it lacks that one's.'''
    import numba.core.registry
    numba.core.registry.cpu_target.target_context  # Numba's own code is for this processor
    binding.get_host_cpu_name = lambda: processor
    binding.get_host_cpu_features = lambda: binding.FeatureMap(dict.fromkeys(has, True))
    before()
    for module in modules:
        import_module(f"headwise_numpy._compiled.{module}")
    if runs_here and not all(map(features().get, has)):
        binding.get_host_cpu_name, binding.get_host_cpu_features = name, features
    from headwise_numpy._compiled.build import build
    return build(modules)

def use(content):
    vars(kernels).update(vars(_loader.load(content)))
"""
EVERY_FLOAT16 = """
import headwise as hw
from headwise.backend import NarrowWeight
halves, backend = np.arange(1 << 16).astype(np.uint16), hw.get_backend("numpy")
found = backend.linear_backward(np.ones((1, 1), np.float32), NarrowWeight(halves[None], "float16"))
np.testing.assert_array_equal(found[0], halves.view(np.float16))
finite = halves[np.isfinite(halves.view(np.float16))].reshape(-1, 8)
found = backend.linear(np.eye(8, dtype=np.float32), NarrowWeight(finite, "float16"), None)
np.testing.assert_array_equal(found.T, finite.view(np.float16))
"""
CONFORMS = """
import headwise_conformance
report = headwise_conformance.run("numpy", {})
assert report.failures == [] and report.counts["passed"], report.failures
"""
PROCESSORS = {"the oldest": '"x86-64", ["sse2"]', "AVX-512": '"skylake-avx512", ["avx512f", "f16c"]'}


def test_the_oldest_processor_multiplies_alike(python):
    python(f"{BUILD}use(build({PROCESSORS['the oldest']}, ['matmul'])){EVERY_FLOAT16}")


@pytest.mark.large
@pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)
def test_every_kernel_conforms(python, processor):
    modules = ["matmul", "norms", "activations", "rope", "attention", "single_token", "program", "delta"]
    python(f"{BUILD}use(build({processor}, {modules})){EVERY_FLOAT16}{CONFORMS.format('quick=True')}")
