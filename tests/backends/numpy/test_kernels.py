import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise as hw
from headwise.backend import AttentionCall, DeltaRuleCall, NarrowWeight, Visibility
from headwise_numpy import _buffers
from headwise_numpy._loader import LOADER
from support import relative_error

COMPILED, REFERENCE = hw.get_backend("numpy"), hw.get_backend("reference")


@settings(deadline=None, derandomize=True, max_examples=80)
@given(
    sizes=st.tuples(*[st.integers(1, most) for most in (3, 3, 3, 100, 330, 40, 40)]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 200),
    padded=st.booleans(),
    threads=st.integers(1, 5),
    ahead=st.none() | st.integers(0, 200),
    softcap=st.sampled_from([None, 0.1, 2.0, 50.0]),
    terms=st.sets(st.sampled_from(["bias", "sinks", "relative_bias"])).map(sorted),
)
def test_attention_equals_the_formula(sizes, causal, window, padded, threads, ahead, softcap, terms, eight_cores):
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
            *(x for each in signals for x in each if x is not None),
        ]

    with eight_cores(threads):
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


def test_a_delta_rule_of_real_size_equals_the_chunks(rng):
    backend, operands = COMPILED, delta_operands(rng, 1, 3, 2000, 128, 128)
    grads = [rng.standard_normal(operands[i].shape, np.float32) for i in (2, 5)]
    found, expected = (delta_passes(backend, dtype, operands, grads) for dtype in (np.float32, np.float64))
    for ours, chunked in zip(found, expected, strict=True):
        assert relative_error(ours, chunked) < 1e-5


@settings(deadline=None, derandomize=True, max_examples=100)
@given(
    sizes=st.tuples(st.integers(1, 30) | st.integers(1, 700), st.integers(1, 1700), st.integers(1, 500)),
    layout=st.sampled_from(["rows", "columns", "part", "stepped", "bfloat16", "float16"]),
    transposed=st.booleans(),
)
def test_a_matmul_is_right_and_does_not_depend_on_who_helps(sizes, layout, transposed, eight_cores):
    rng, (rows, depth, width) = np.random.default_rng(sizes), sizes
    x, bias = rng.standard_normal((rows, depth + 1), np.float32)[:, 1:], rng.standard_normal(width, np.float32)
    height, length = (width, depth) if transposed else (depth, width)
    weight = rng.standard_normal((height, 2 * length), np.float32)
    weight = weight[:, ::2] if layout == "stepped" else weight[:, length:]
    if layout.endswith("16"):
        bits = torch.tensor(weight).to(getattr(torch, layout)).view(torch.uint16).numpy()
        weight = NarrowWeight(np.ascontiguousarray(bits), layout)
    weight = {"rows": np.ascontiguousarray, "columns": np.asfortranarray}.get(layout, lambda same: same)(weight)

    def multiply(_=None):
        return COMPILED.linear(x, weight, bias) if transposed else COMPILED.linear_backward(x, weight)

    with eight_cores(1):
        alone = multiply()
    exact = np.asarray(weight).astype(float)
    assert np.abs(alone - (x @ exact.T + bias if transposed else x @ exact)).max() < 5e-6 * depth**0.5
    with eight_cores(2 + rows % 7), ThreadPoolExecutor(2) as callers:
        for found in callers.map(multiply, range(4)):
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
        with np.errstate(invalid="ignore"):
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


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 70), st.integers(1, 40), st.integers(0, 3)),
    kind=st.sampled_from(["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh"]),
    flag=st.booleans(),
)
def test_the_elementwise_kernels_equal_the_formulas(sizes, kind, flag):
    rng, (batch, heads, length, pairs, rest) = np.random.default_rng(sizes), sizes
    width, table = 2 * pairs + rest, (batch, 1, length, pairs) if rest % 2 else (length, pairs)
    arrays = [*rng.standard_normal((3, batch, length, heads, width), np.float32).swapaxes(2, 3)]
    arrays += [*rng.standard_normal((2, width), np.float32), *rng.standard_normal((2, *table), np.float32)]

    def kernels(backend, x, up, grad, weight, bias, cos, sin):
        y, inverse_std = backend.norm(x, weight, bias if flag else None, 1e-2, flag)
        return [
            *(y, inverse_std, backend.norm_modified_backward(grad, weight, inverse_std, flag)),
            *(backend.rope(x, cos, sin, flag), backend.rope_backward(x, cos, sin, flag)),
            *(backend.activation(x, kind), backend.activation_backward(grad, x, kind, True)),
            *(backend.gated_activation(x, up, kind), *backend.gated_activation_backward(grad, x, up, kind, True)),
        ]

    exact = kernels(REFERENCE, *(array.astype(float) for array in arrays))
    for found, expected in zip(kernels(COMPILED, *arrays), exact, strict=True):
        assert found.dtype == np.float32
        assert relative_error(found, expected) < 1e-5


def test_a_wrong_array_never_reaches_machine_code():
    kernels, good = LOADER.kernels(), np.zeros((2, 8), np.float32)
    unaligned = np.zeros(65, np.uint8)[1:].view(np.float32)
    for bad in (good.astype(float), good.astype(">f4"), good[::-1], np.broadcast_to(good, (2, 8)), unaligned, None):
        with pytest.raises(TypeError, match="argument 5"):
            kernels.activations.apply(COMPILED._pool.board(kernels, 0), 0, good, good, good, bad, good)


def test_memory_is_reused_only_when_its_last_view_is_gone():
    shape = (333, 1001)
    first = _buffers.empty(shape, np.dtype("f4"))
    address, view = first.ctypes.data, first.T[1:].T[:1]
    del first
    second = _buffers.empty(shape, np.dtype("f4"))
    assert not np.shares_memory(view, second)
    del view
    assert _buffers.empty(shape, np.dtype("f4")).ctypes.data == address


def test_idle_memory_is_bounded_and_let_go_when_sizes_change():
    arrays = [_buffers.empty((100 << 20,), np.dtype("u1")) for _ in range(7)]
    del arrays
    gc.collect()
    assert 100 << 20 <= _buffers.idle_bytes() <= _buffers.MOST_IDLE_BYTES
    for size in range(40):
        _buffers.empty(((1 << 18) + size,), np.dtype("u1"))
    assert _buffers.idle_bytes() < 20 << 20
