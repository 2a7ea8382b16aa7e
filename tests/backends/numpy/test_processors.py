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
    if runs_here:
        numba.core.registry.cpu_target.target_context  # Numba's own code is then for this processor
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

ZEN_4 = '"znver4", ["avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512bf16", "f16c", "fma"]'
EMULATED = """
def emulate():
    from llvmlite import ir
    from numba.core import cgutils
    from headwise_numpy._compiled import bfloat16

    def dot_product(builder, a, b, sums):
        # vdpbf16ps as Intel's manual gives it: a fused multiply-add of the upper halves, and then of the lower.
        words, kind = ir.VectorType(ir.IntType(32), 16), ir.FunctionType(sums.type, [sums.type] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v16f32")
        for half in (lambda x: builder.and_(x, words([-0x10000] * 16)), lambda x: builder.shl(x, words([16] * 16))):
            factors = [builder.bitcast(half(builder.bitcast(x, words)), sums.type) for x in (a, b)]
            sums = builder.call(multiply_add, [*factors, sums])
        return sums

    bfloat16.dot_product = dot_product
"""
PAIRS_EQUAL_FLOATS = """
import warnings
backend, rng = hw.get_backend("numpy"), np.random.default_rng(0)
for case in range(120):
    rows, depth, width = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (700, 2000, 700))
    x, grad = rng.standard_normal((rows, depth), np.float32), rng.standard_normal((rows, width), np.float32)
    x[0, -1] = [1, np.nan, np.inf][case % 3]
    weight = rng.standard_normal((width, 2 * depth), np.float32).astype(backend.xp.bfloat16)
    weight = [weight[:, :depth].copy(), weight[:, depth:], weight[:, ::2], weight[:, depth:].T.copy().T][case % 4]
    bias, found = weight[:, 0], []
    for backend._uses_dot_products in (False, None):
        found.append([backend.linear(x, weight, bias), backend.linear_backward(grad, weight)])
        found[-1] += backend.fused_linear(x, [weight, weight[: 1 + width // 3]], [None, bias[: 1 + width // 3]])
        found[-1].append(backend.fused_linear_backward([grad, grad], [weight, weight]))
    assert backend._uses_dot_products
    for portable, native in zip(*found):
        np.testing.assert_array_equal(native, portable)
    exact = grad.astype(weight.dtype).astype(float) @ weight.astype(float)
    assert np.abs(found[1][1] - exact).max() < 5e-6 * width**0.5

multiply = kernels.matmul.multiply
def faulty(*arguments):
    multiply(*arguments)
    arguments[-1][-1, -1] += arguments[4] == kernels.matmul.PAIRS
kernels.matmul.multiply, backend._uses_dot_products = faulty, None
with warnings.catch_warnings(record=True) as caught:
    np.testing.assert_array_equal(backend.linear_backward(grad, weight), found[0][1])
assert "failed a check" in str(caught[0].message)
"""


def test_emulated_dot_products_give_the_bits_of_the_portable_kernel(python):
    python(f"{BUILD}{EMULATED}use(build({ZEN_4}, ['matmul'], before=emulate)){EVERY_FLOAT16}{PAIRS_EQUAL_FLOATS}")


def test_the_real_dot_products_compile(python):
    code = f"""
import re
content = build({ZEN_4}, ['matmul'], runs_here=False)
print(len(re.findall(rb"\\x62[\\x02-\\xf2][\\x06-\\x7e][\\x40-\\x58]\\x52", content)))  # vdpbf16ps, on 512 bits
"""
    assert int(python(BUILD + code).stdout) >= 24 + 16  # a tile of six rows, and one of four


@pytest.mark.large
def test_the_oldest_processor_multiplies_alike(python):
    python(f"{BUILD}use(build({PROCESSORS['the oldest']}, ['matmul'])){EVERY_FLOAT16}")


@pytest.mark.large
@pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)
def test_every_kernel_conforms(python, processor):
    modules = ["matmul", "norms", "activations", "rope", "attention", "single_token", "program", "delta"]
    python(f"{BUILD}use(build({processor}, {modules})){EVERY_FLOAT16}{CONFORMS.format('quick=True')}")
