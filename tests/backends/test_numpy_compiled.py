import gc
import os
import platform
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import headwise as hw
import headwise_conformance
from headwise.backend import AttentionCall, DeltaRuleCall, Visibility
from headwise_numpy import _buffers
from headwise_numpy._backend import NumpyBackend
from support import relative_error


class AlwaysCompiled(NumpyBackend):
    """Small calls take the loops that are meant for large ones."""

    dtypes = ("float32",)
    _least_fused_scores = _least_fused_queries = _least_compiled_gate = _least_compiled_tokens = 0
    _least_compiled_weights = _least_fused_updates = _least_fused_tokens = 0


COMPILED, REFERENCE = AlwaysCompiled(), hw.get_backend("reference")


def python(code, **environment):
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_conformance_holds_at_every_size():
    written = headwise_conformance.cases(exclude=["sizes/kernel", "sizes/layer", "calls/"])
    report = headwise_conformance.run(
        COMPILED, [case.name for case in written + headwise_conformance.cases(quick=True)]
    )
    assert report.failures == []
    assert report.counts["passed"] > 1000


@pytest.mark.large
def test_every_row_of_the_tables_passes():
    assert headwise_conformance.run(COMPILED, ["sizes/kernel", "sizes/layer", "calls/"]).failures == []


@settings(deadline=None, derandomize=True, max_examples=80)
@given(
    sizes=st.tuples(*[st.integers(1, most) for most in (3, 3, 3, 100, 330, 40, 40)]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 200),
    padded=st.booleans(),
    threads=st.integers(1, 3),
    ahead=st.none() | st.integers(0, 200),
    softcap=st.sampled_from([None, 0.1, 2.0, 50.0]),
    terms=st.sets(st.sampled_from(["bias", "sinks", "relative_bias"])).map(sorted),
)
def test_attention_equals_the_formula(sizes, causal, window, padded, threads, ahead, softcap, terms):
    batch, kv_heads, group, queries, keys, width, value_width = sizes
    rng = np.random.default_rng(sizes)
    shapes = [(kv_heads * group, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width)]
    q, k, v, grad = (rng.standard_normal((batch, *s), np.float32) for s in (*shapes, (*shapes[0][:2], value_width)))
    pads = (rng.random((batch, keys)) < 0.8, rng.integers(0, keys + 1, (batch, queries))) if padded else ()
    last_key = rng.integers(keys // 2, keys, (batch, queries)) if padded and ahead else None
    seen = Visibility(causal, window, None, *pads, ahead=ahead, last_key=last_key)
    heads = kv_heads * group
    more = {"bias": (1, heads, queries, keys), "sinks": (heads,), "relative_bias": (heads, queries + keys - 1)}
    terms = {name: rng.standard_normal(more[name], np.float32) for name in terms}

    def passes(backend, dtype):
        options = {name: x.astype(dtype) for name, x in terms.items()}
        call = AttentionCall(*(x.astype(dtype) for x in (q, k, v)), 0.3, seen, softcap=softcap, **options)
        out, saved = backend.attention(call, True)
        assert (saved is not None) == (backend is COMPILED)
        given = (call, out, saved)
        signals = (
            backend.attention_backward(grad.astype(dtype), *given, False),
            backend.attention_backward(grad.astype(dtype), replace(call, modified=True), out, saved, False),
            backend.attention_relevance(grad * out, *given, 1.0, False),  # a small epsilon amplifies rounding
        )
        return [
            out,
            backend.attention_value_backward(grad.astype(dtype), *given),
            *(x for each in signals for x in (*each, each.sinks) if x is not None),
        ]

    with threadpool_limits(threads):
        for found, expected in zip(passes(COMPILED, np.float32), passes(REFERENCE, np.float64), strict=True):
            assert np.abs(found - expected).max() < 2e-5 * max(np.abs(expected).max(), 1)


def delta_operands(rng, batch, heads, length, key_width, width):
    q, k = rng.standard_normal((2, batch, length, heads, key_width), np.float32).swapaxes(2, 3)
    v, state = (rng.standard_normal((batch, heads, width, n), np.float32).mT for n in (length, key_width))
    log_alpha, beta = rng.random((2, batch, heads, length), np.float32)
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -0.1 * log_alpha, beta, state]


def delta_passes(backend, dtype, operands, grads, decay_first=True):
    call = DeltaRuleCall(*(x.astype(dtype, copy=False) for x in operands), 0.3, decay_first)
    *results, saved = backend.delta_rule(call, True)
    grads = [grad.astype(dtype) for grad in grads]
    signals = (backend.delta_rule_backward(*grads, call, saved, held) for held in (False, True))
    return [*results, *(x for each in signals for x in each if x is not None)]


@settings(deadline=None, derandomize=True, max_examples=40)
@given(sizes=st.tuples(*[st.integers(1, most) for most in (2, 2, 600, 70, 40)]), decay_first=st.booleans())
def test_the_delta_rule_equals_the_token_loop(sizes, decay_first):
    rng = np.random.default_rng(sizes)
    operands = delta_operands(rng, *sizes)
    operands[3][rng.random(operands[3].shape) < 0.01] = -np.inf
    grads = [rng.standard_normal(operands[i].shape, np.float32) for i in (2, 5)]
    found = delta_passes(COMPILED, np.float32, operands, grads, decay_first)
    for ours, expected in zip(found, delta_passes(REFERENCE, np.float64, operands, grads, decay_first), strict=True):
        assert np.abs(ours - expected).max() < 1e-5 * max(np.abs(expected).max(), 1)
    assert not found[5][operands[3] == -np.inf].any()


def test_a_delta_rule_of_real_size_is_compiled_and_equals_the_chunks(rng):
    backend, operands = hw.get_backend("numpy"), delta_operands(rng, 1, 3, 2000, 128, 128)
    assert backend._fuses_delta(DeltaRuleCall(*operands))
    grads = [rng.standard_normal(operands[i].shape, np.float32) for i in (2, 5)]
    found, expected = (delta_passes(backend, dtype, operands, grads) for dtype in (np.float32, np.float64))
    for ours, chunked in zip(found, expected, strict=True):
        assert relative_error(ours, chunked) < 1e-5


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 200), st.integers(2, 1700), st.integers(2, 500)),
    layout=st.sampled_from(["rows", "columns", "part"]),
)
def test_a_product_is_right_and_does_not_depend_on_who_helps(sizes, layout):
    rng, (rows, depth, width) = np.random.default_rng(sizes), sizes
    x, matrix = (rng.standard_normal(shape, np.float32) for shape in ((rows, depth + 1), (depth, width + 3)))
    x, matrix = x[:, 1:], matrix[:, 3:]
    matrix = {"rows": np.ascontiguousarray, "columns": np.asfortranarray, "part": np.asarray}[layout](matrix)
    assert COMPILED._compiles_product(x, matrix)
    with threadpool_limits(1):
        alone = COMPILED.linear_backward(x, matrix)
    assert relative_error(alone, x.astype(float) @ matrix) < 1e-5
    with threadpool_limits(3), ThreadPoolExecutor(3) as callers:
        for found in callers.map(lambda _: COMPILED.linear(x, matrix.T, None), range(6)):
            np.testing.assert_array_equal(found, alone)


def test_the_gate_is_accurate_over_the_whole_range():
    x = np.linspace(-86, 86, 1 << 16, dtype=np.float32)
    exact = x / (1 + np.exp(-x.astype(float)))
    assert np.abs(COMPILED.gated_activation(x, np.ones_like(x), "silu") / exact - 1).max() < 6e-7
    extremes = np.resize(np.float32([-3e38, -200, 200, 3e38, np.inf, np.nan]), 96)
    found = COMPILED.gated_activation(extremes, np.ones_like(extremes), "silu")
    np.testing.assert_array_equal(found, np.where(extremes < 0, 0, extremes))


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh"])
def test_gelu_is_accurate_over_the_whole_range(kind):
    x = np.linspace(-20, 20, 1 << 16, dtype=np.float32)
    wide = torch.from_numpy(x).double()
    share = torch.nn.functional.gelu(wide, approximate="none" if kind == "gelu" else "tanh") / wide
    assert np.abs(COMPILED.activation_backward(np.ones_like(x), x, kind, True) - share.numpy()).max() < 3e-7
    extremes = np.resize(np.float32([-3e38, -200, 200, 3e38, np.inf, np.nan]), 96)
    np.testing.assert_array_equal(COMPILED.activation(extremes, kind), np.where(extremes < 0, 0, extremes))


OTHER_PROCESSOR = """
import platform
from llvmlite import binding
binding.get_host_cpu_name = lambda: {name!r}
binding.get_host_cpu_features = lambda: binding.FeatureMap(dict.fromkeys({features!r}, True))
if {triple!r}:
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: {triple!r}
"""


def as_on(folder, name, features, triple=""):
    """Variables under which every Python process, the compiler's included, takes itself to be on that processor."""
    (folder / "sitecustomize.py").write_text(OTHER_PROCESSOR.format(name=name, features=features, triple=triple))
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "NUMBA_CACHE_DIR": str(folder)}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its code is for x86-64")
def test_narrow_vectors_and_the_oldest_processor_give_the_same(tmp_path):
    code = """
import numpy as np, headwise_conformance
from headwise.backend import NarrowWeight
from headwise_numpy._products import Matrix, loops, product
from headwise_numpy._threads import Workers
halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)[None]
matrix = Matrix.of(NarrowWeight(halves.view(np.uint16), "float16"))
found = product(Workers(), np.ones((1, 1), np.float32), matrix, None)
np.testing.assert_array_equal(found, halves.astype(np.float32))
report = headwise_conformance.run("numpy", "sizes/*float32", quick=True)
print(loops("linear").LANES, report.failures)
"""
    assert python(code, **as_on(tmp_path, "x86-64", ["sse2"])) == "16 []"


@pytest.mark.hub
def test_a_short_prompt_imports_nothing_slow():
    code = """
import sys
from headwise_models import load
model = load("HuggingFaceTB/SmolLM2-135M", device="numpy")
model.explain_answer("The Eiffel Tower is located in the city of", max_new_tokens=2)
print(sys.modules.keys() & {"numba", "ml_dtypes", "scipy", "torch"})
"""
    assert python(code) == "set()"


def decode(backend, weights, x):
    with backend.decoding(100):
        for weight in weights:
            x = backend.linear(x, weight, None)
    return x


@pytest.fixture
def weights(rng):
    return [rng.standard_normal(shape, np.float32) / 20 for shape in ((1031, 300), (301, 1031), (300, 301))]


def test_decoding_does_not_depend_on_who_helps(weights, rng):
    backend, x = hw.get_backend("numpy"), rng.standard_normal((1, 300), np.float32)
    with threadpool_limits(1):
        alone = decode(backend, weights, x)
    assert relative_error(alone, decode(REFERENCE, [w.astype(float) for w in weights], x.astype(float))) < 1e-5
    with threadpool_limits(3), ThreadPoolExecutor(3) as callers:
        before = threadpool_info()
        for found in callers.map(lambda _: decode(backend, weights, x), range(200)):
            np.testing.assert_array_equal(found, alone)
        assert threadpool_info() == before


def test_weights_that_are_gone_are_not_read_ahead(rng):
    backend, x = hw.get_backend("numpy"), np.ones((1, 3000), np.float32)
    with threadpool_limits(2):
        for count in (3, 1, 2, 4):  # arrays this large go back to the system, so a stale read would crash
            weights = [np.full((3000, 3000), 1 / 3000, np.float32) for _ in range(count)]
            assert relative_error(decode(backend, weights, x), x) < 1e-5
            last = weakref.ref(weights[-1])
            del weights
            assert last() is None


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    sizes=st.tuples(*[st.integers(1, most) for most in (2, 3, 3, 1100, 20, 40)]),
    interleaved=st.booleans(),
    stride=st.integers(1, 2),
    spoilt=st.sampled_from([None, np.nan, np.inf]),
)
def test_the_kernels_of_one_token_equal_the_formulas(sizes, interleaved, stride, spoilt):
    batch, kv_heads, group, keys, pairs, value_width = sizes
    rng, heads, width = np.random.default_rng(sizes), kv_heads * group, 2 * pairs + value_width % 3
    shapes = [(batch, heads, 1, width), (batch, kv_heads, keys, width), (batch, kv_heads, keys, value_width)]
    shapes += [(1, pairs), (1, pairs), (batch, 1, 32 * pairs), (batch, 1, 32 * pairs), (32 * pairs,)]
    arrays = [rng.standard_normal((*s[:-1], stride * s[-1]), np.float32)[..., ::stride] for s in shapes]
    if spoilt:
        arrays[0][0, 0, 0, 0] = arrays[5][0, 0, 0] = spoilt

    def kernels(backend, q, k, v, cos, sin, x, up, weight):
        with backend.decoding(100), np.errstate(invalid="ignore"):
            return [
                backend.attention(AttentionCall(q, k, v, 0.3, Visibility(causal=True)), False)[0],
                backend.rope(q, cos, sin, interleaved),
                *backend.norm(x, weight, None, 1e-3, False),
                backend.gated_activation(x, up, "silu"),
            ]

    exact = kernels(REFERENCE, *(array.astype(float) for array in arrays))
    for found, expected in zip(kernels(hw.get_backend("numpy"), *arrays), exact, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def test_an_interrupted_step_dismisses_its_helpers(weights):
    def interrupted():
        yield weights[0]
        raise KeyboardInterrupt

    backend, x = hw.get_backend("numpy"), np.ones((1, 300), np.float32)
    with threadpool_limits(2):
        before = threadpool_info()
        with pytest.raises(KeyboardInterrupt):
            decode(backend, interrupted(), x)
        assert threadpool_info() == before
        assert relative_error(decode(backend, weights, x), decode(REFERENCE, weights, x)) < 1e-5


def test_memory_is_reused_only_when_its_last_view_is_gone():
    shape = (333, 1001)
    first = _buffers.empty(shape, np.float32)
    address, view = first.ctypes.data, first.T[1:].T[:1]
    del first
    second = _buffers.empty(shape, np.float32)
    assert not np.shares_memory(view, second)
    del view
    assert _buffers.empty(shape, np.float32).ctypes.data == address


def test_idle_memory_is_bounded_and_let_go_when_sizes_change():
    arrays = [_buffers.empty((100 << 20,), np.uint8) for _ in range(7)]
    del arrays
    gc.collect()
    assert 100 << 20 <= _buffers.idle_bytes() <= _buffers.MOST_IDLE_BYTES
    for size in range(40):
        _buffers.empty(((1 << 18) + size,), np.uint8)
    assert _buffers.idle_bytes() < 20 << 20
