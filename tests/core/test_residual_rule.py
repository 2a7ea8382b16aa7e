"""The residual rule, against a loop over single numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise.ops import AddOp, Keep, Pass, Tape, Value, narrow
from support import on, relative_error


class Block(hw.Module):
    """`x + (first(x) + second(x)) + 1`, on the last two tokens. Only the middle sum is a residual one."""

    def __init__(self, seed, device="reference", dtype="float64"):
        super().__init__(device=device, dtype=dtype)
        self.first, self.second = (hw.Linear(5, 5, False, seed=seed + i, device=device, dtype=dtype) for i in (0, 1))

    def wire(self, tape, x):
        branches = tape.apply(None, AddOp(), tape.run("first", self.first, x), tape.run("second", self.second, x))
        stream = tape.apply("output", AddOp(), narrow(tape, x, 1, 1, 3), narrow(tape, branches, 1, 1, 3))
        return tape.apply("shifted", AddOp(), stream, Value(on(self, np.ones(5))))


def by_loop(block, x, seed, gamma):
    weight, found = hw.to_numpy(block.first.weight.data) + hw.to_numpy(block.second.weight.data), np.zeros_like(x)
    for token in (1, 2):
        for unit in range(5):
            a, b = x[0, token, unit], weight[unit] @ x[0, token]
            w_a, w_b = (1 + gamma * (term * (a + b) > 0) for term in (a, b))
            share = seed[0, token - 1, unit] * (a + b) / (w_a * a + w_b * b)
            found[0, token, unit] += share * w_a * a
            found[0, token] += share * w_b * weight[unit] * x[0, token]
    return found


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.3, 1.0, 50.0]), st.sampled_from(["reference", "numpy", "torch"]))
def test_both_forms_equal_the_loop(seed, gamma, device):
    rng, block = np.random.default_rng(seed), Block(seed, device)
    x, signal = rng.normal(size=(1, 3, 5)), rng.normal(size=(1, 2, 5))
    config, expected = hw.LRPConfig(epsilon=1e-14, residual_gamma=gamma), by_loop(block, x, signal, gamma)
    exact = block.propagate_relevance(block(on(block, x)) * on(block, signal), config)
    assert relative_error(exact, expected) < 1e-9

    tape = Tape(block.backend, Keep.RESIDUAL_SUMS)
    source = tape.input(on(block, x))
    seeds = [(tape.run("", block, source), on(block, signal))]
    (modified,) = tape.reverse(Pass.MODIFIED_GRADIENT, seeds, [source], config).signals
    assert relative_error(hw.to_numpy(modified) * x, expected) < 1e-9


def test_terms_that_cancel_are_magnified_within_the_bound():
    block, x = Block(0), np.ones((1, 3, 5))
    block.load_state_dict({"first.weight": -0.999999 * np.eye(5), "second.weight": np.zeros((5, 5))})
    tape = Tape(block.backend, Keep.RESIDUAL_SUMS)
    source = tape.input(x)
    seeds = [(tape.run("", block, source), np.full((1, 2, 5), 1e6))]  # a relevance of 1 on each sum
    signal = tape.reverse(Pass.MODIFIED_GRADIENT, seeds, [source], hw.LRPConfig(residual_gamma=1)).signals[0]
    assert signal[0, 1:] == pytest.approx(1.0)  # 2 through the stream, and -1 through the branch


def test_the_true_gradient_is_unchanged_and_a_negative_gamma_is_refused():
    block, x = Block(0), np.random.default_rng(0).normal(size=(1, 3, 5))
    block(x)
    block.propagate_relevance(np.ones((1, 2, 5)), hw.LRPConfig(residual_gamma=1))
    expected = 1 + (block.first.weight.data + block.second.weight.data).sum(axis=0)
    assert block.backward(np.ones((1, 2, 5)))[0, 2] == pytest.approx(expected)
    with pytest.raises(hw.ConfigError, match="residual_gamma must not be negative"):
        hw.LRPConfig(residual_gamma=-1)
