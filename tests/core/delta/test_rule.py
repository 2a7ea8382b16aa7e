"""`functional.gated_delta_rule`. The conformance cases cover its kernels length by length."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from core.delta import restated
from headwise.functional import gated_delta_rule, vjp
from headwise.ops import Pass
from headwise_numpy._backend import NumpyBackend
from support import relative_error

both_orders = pytest.mark.parametrize("decay_first", [True, False])


def operands(rng, length, batch=2, heads=3, key_dim=5, value_dim=4):
    q, k = rng.normal(size=(2, batch, heads, length, key_dim))
    v, state = (rng.normal(size=(batch, heads, rows, value_dim)) for rows in (length, key_dim))
    log_alpha, beta = -0.3 * rng.random((batch, heads, length)), rng.random((batch, heads, length))
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_alpha, beta, state]


def run(arrays, device, dtype="float64", **options):
    *sequences, state = (hw.asarray(a, device=device, dtype=dtype) for a in arrays)
    return vjp(gated_delta_rule, *sequences, initial_state=state, wrt="initial_state", device=device, **options)


def placed(signals, device, dtype="float64"):
    return [None if signal is None else hw.asarray(signal, device=device, dtype=dtype) for signal in signals]


def signals_for(rng, arrays, on="both"):
    output, state = rng.normal(size=arrays[2].shape), rng.normal(size=arrays[5].shape)
    return None if on == "state" else output, None if on == "output" else state


def test_a_worked_example(device):
    """S_0 = 4, a = 1/2, b = 1/2, k = 1, v = 6: the prediction is 2 after the decay, and 4 before it."""
    arrays = [np.full((1, 1, 1, 1), value) for value in (3.0, 1.0, 6.0)]
    arrays += [np.full((1, 1, 1), np.log(0.5)), np.full((1, 1, 1), 0.5), np.full((1, 1, 1, 1), 4.0)]
    for decay_first, state in ((True, 4), (False, 3)):
        results, _ = run(arrays, device, scale=2.0, decay_first=decay_first)
        assert [result.item() for result in results] == pytest.approx([6 * state, state])


@both_orders
@pytest.mark.parametrize("on", ["both", "output", "state"])
def test_values_and_gradients_equal_autograd(device, rng, decay_first, on):
    arrays = operands(rng, 35)
    arrays[3][0, 0, 9] = -np.inf
    grads, leaves = signals_for(rng, arrays, on), [torch.tensor(a, requires_grad=True) for a in arrays]
    expected = restated.delta_rule(*leaves, 0.6, decay_first)
    loss = sum((a * torch.tensor(g)).sum() for a, g in zip(expected, grads, strict=True) if g is not None)
    expected += torch.autograd.grad(loss, leaves, materialize_grads=True)
    results, pull = run(arrays, device, scale=0.6, decay_first=decay_first)
    for found, truth in zip((*results, *pull.backward(placed(grads, device))), expected, strict=True):
        assert relative_error(found, truth.detach()) < 1e-12


@both_orders
@pytest.mark.parametrize("on", ["both", "output", "state"])
@pytest.mark.parametrize(("rule", "epsilon"), [("attnlrp", 1e-6), ("attnlrp", 1.0), ("cplrp", 1e-6)])
def test_relevance_equals_a_torch_restatement(device, rng, decay_first, on, rule, epsilon):
    arrays = operands(rng, 35)
    arriving, options = signals_for(rng, arrays, on), {"scale": 0.6, "decay_first": decay_first}
    _, pull = run(arrays, device, **options)
    found = pull.propagate_relevance(placed(arriving, device), hw.LRPConfig(epsilon=epsilon, attention=rule))
    expected = restated.delta_rule_relevance(arrays, *arriving, rule, epsilon, **options)
    for index, truth in zip((0, 1, 2, 5), expected, strict=True):
        assert relative_error(found[index], truth) < 1e-8
    assert not any(hw.to_numpy(gate).any() for gate in found[3:5])


@given(
    seed=st.integers(0, 1000),
    sizes=st.tuples(*(st.integers(1, most) for most in (45, 3, 4, 6, 6))),
    chunk=st.sampled_from([2, 4, 16, 64]),
    chunks_in_span=st.integers(1, 3),
    elements=st.sampled_from([1, 700, 1 << 20]),
    decay_first=st.booleans(),
    rule=st.sampled_from(["attnlrp", "cplrp"]),
)
def test_any_chunking_equals_the_loop_and_conserves(seed, sizes, chunk, chunks_in_span, elements, decay_first, rule):
    rng, backend = np.random.default_rng(seed), NumpyBackend()
    backend.delta_chunk, backend.delta_span, backend.delta_elements = chunk, chunk * chunks_in_span, elements
    arrays = operands(rng, *sizes)
    arrays[3] = np.where(rng.random(arrays[3].shape) < 0.2, rng.choice([0, -np.inf, -800], arrays[3].shape), arrays[3])
    grads, config, passes = signals_for(rng, arrays), hw.LRPConfig(epsilon=1e-15, attention=rule), []
    for device in (backend, "reference"):
        results, pull = run(arrays, device, decay_first=decay_first)
        arriving = [result * grad for result, grad in zip(results, grads, strict=True)]
        relevance = pull.propagate_relevance(arriving, config)
        assert sum(r.sum() for r in relevance) == pytest.approx(sum(r.sum() for r in arriving), abs=1e-9)
        passes.append([*results, *pull.backward(grads), *relevance])
    for found, expected in zip(*passes, strict=True):
        assert relative_error(found, expected) < 1e-9


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_the_gradient_form_is_the_limit_of_the_exact_rule(rng, rule):
    arrays = operands(rng, 40)
    (results, pull), grads = run(arrays, "numpy"), signals_for(rng, arrays)
    config = hw.LRPConfig(epsilon=1e-14, attention=rule)
    exact = pull.propagate_relevance([result * grad for result, grad in zip(results, grads, strict=True)], config)
    modified = pull.record.reverse(Pass.MODIFIED_GRADIENT, grads, config).signals
    for array, signal, expected in zip(arrays, modified, exact, strict=True):
        assert relative_error(array * signal, expected) < 1e-9


def test_a_decay_of_zero_separates_packed_sequences(device, rng):
    arrays = operands(rng, 50)
    arrays[3][..., 20] = -np.inf
    (output, state), pull = run(arrays, device)
    (alone, its_state), _ = run([*(a[:, :, 20:] for a in arrays[:5]), 0 * arrays[5]], device)
    assert relative_error(output[:, :, 20:], alone) < 1e-12
    assert relative_error(state, its_state) < 1e-12
    *d_sequences, d_start = map(hw.to_numpy, pull.backward((None, state)))
    assert not any(d[:, :, :20].any() for d in d_sequences)
    assert not d_sequences[3][..., 20].any()
    assert not d_start.any()


def test_the_initial_state_is_zero_by_default(device, rng):
    arrays = operands(rng, 9)
    found = gated_delta_rule(*placed(arrays[:5], device), device=device)
    expected, _ = run([*arrays[:5], 0 * arrays[5]], device)
    assert all(relative_error(*pair) == 0 for pair in zip(found, expected, strict=True))


def test_zeros_get_zero_relevance(device, rng):
    arrays = [0 * a for a in operands(rng, 40)]
    _, pull = run(arrays, device, "float32")
    relevance = pull.propagate_relevance(placed(signals_for(rng, arrays), device, "float32"))
    assert not any(hw.to_numpy(r).any() for r in relevance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_gates_and_state_beside_16_bits(rng, dtype):
    arrays = operands(rng, 40)
    q, k, v, log_alpha, beta, state = *placed(arrays[:3], "torch", dtype), *placed(arrays[3:], "torch", "float32")
    results, pull = vjp(gated_delta_rule, q, k, v, log_alpha, beta, initial_state=state, wrt="initial_state")
    assert [a.dtype for a in results] == [q.dtype, torch.float32]
    assert [d.dtype for d in pull.backward(results)] == [q.dtype] * 3 + [torch.float32] * 3
    assert relative_error(results[0], run(arrays, "reference")[0][0]) < 2e-2


def test_threads_give_the_same_result(rng, monkeypatch):
    arrays, backend = operands(rng, 300, heads=5), NumpyBackend()
    backend.delta_elements = 1
    monkeypatch.setattr(backend._pool, "count", lambda: 3)
    (results, pull), (expected, its_pull) = run(arrays, backend), run(arrays, "numpy")
    for pair in zip((*results, *pull.backward(expected)), (*expected, *its_pull.backward(expected)), strict=True):
        assert relative_error(*pair) < 1e-13


def test_memory_is_linear_and_holds_no_state_per_token(rng):
    def peak(length):
        arrays = placed(operands(rng, length, 1, 2, 64, 64), "numpy", "float32")
        tracemalloc.start()
        results, pull = vjp(gated_delta_rule, *arrays[:5], device="numpy")
        pull.backward(results)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    short, long = peak(512), peak(5120)
    assert long < 10 * short
    assert long < 5120 * (2 * 64 * 64 * 4) / 8


@pytest.mark.parametrize(
    ("index", "spoil", "error", "cause"),
    [
        (0, lambda a: a[0], hw.ShapeError, r"q must have shape \(N, H, L, Dk\)"),
        (0, lambda a: a[:, :, :0], hw.ShapeError, "q must not be empty"),
        (1, lambda a: a[..., :3], hw.ShapeError, r"k must have shape \(2, 3, 6, 5\)"),
        (2, lambda a: a[:, :, :4], hw.ShapeError, r"v must have shape \(2, 3, 6, Dv\)"),
        (3, lambda a: a[..., None], hw.ShapeError, "log_alpha must have shape"),
        (4, lambda a: a.astype(np.float32), hw.DTypeError, "beta must have dtype float64"),
        (4, torch.tensor, hw.DeviceError, "beta must be an array on device"),
        (5, lambda a: a.mT, hw.ShapeError, r"initial_state must have shape \(2, 3, 5, 4\)"),
    ],
)
def test_bad_operands_are_refused_by_name(rng, index, spoil, error, cause):
    arrays = operands(rng, 6)
    arrays[index] = spoil(arrays[index])
    with pytest.raises(error, match=cause):
        gated_delta_rule(*arrays[:5], initial_state=arrays[5])


def test_a_scale_must_be_finite(rng):
    with pytest.raises(hw.ConfigError, match="scale"):
        gated_delta_rule(*operands(rng, 2)[:5], scale=np.nan)
