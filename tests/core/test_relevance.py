"""The relevance rules of the building blocks, restated as loops over single contributions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from support import on, perturbed, relative_error


def stab(z, eps):
    return z + (eps if z >= 0 else -eps)


def shares(parts, bias, eps):
    return np.array(parts) / stab(sum(parts) + bias, eps)


def one_output(rule, x, w, b, c):
    """The share of one output's relevance that goes to each input."""
    parts = x * w
    if rule == "epsilon":
        return shares(parts, b, c.epsilon)
    if rule == "alpha_beta":
        positive = shares([max(p, 0) for p in parts], max(b, 0), c.epsilon)
        return c.alpha * positive - c.beta * shares([min(p, 0) for p in parts], min(b, 0), c.epsilon)
    if rule == "gamma":
        agreeing = max if parts.sum() + b > 0 else min
        return shares([p + c.gamma * agreeing(p, 0) for p in parts], b + c.gamma * agreeing(b, 0), c.epsilon)
    return shares([p - c.low * max(wi, 0) - c.high * min(wi, 0) for p, wi in zip(parts, w, strict=True)], 0, c.epsilon)


@pytest.mark.parametrize("rule", ["epsilon", "gamma", "alpha_beta", "zbox"])
@pytest.mark.parametrize("epsilon", [1e-6, 1.0])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_rules(device, rule, epsilon, with_bias, rng):
    layer = perturbed(hw.Linear(5, 4, seed=0, device=device, dtype="float64"))
    config = hw.LRPConfig(rule=rule, epsilon=epsilon, bias_in_denominator=with_bias, alpha=2, beta=1, low=-3, high=4)
    x, relevance, state = rng.normal(size=5), rng.normal(size=4), layer.state_dict()
    layer(on(layer, x))
    rows = zip(state["weight"], state["bias"] * with_bias, relevance, strict=True)
    expected = sum(r * one_output(rule, x, w, b, config) for w, b, r in rows)
    assert relative_error(layer.propagate_relevance(on(layer, relevance), config), expected) < 1e-12


@pytest.mark.parametrize("with_bias", [False, True])
def test_layer_norm_is_a_linear_layer_once_its_deviation_is_fixed(device, with_bias, rng):
    norm = perturbed(hw.LayerNorm(5, device=device, dtype="float64"))
    config = hw.LRPConfig(epsilon=0.1, bias_in_denominator=with_bias)
    x, relevance, state = rng.normal(size=5), rng.normal(size=5), norm.state_dict()
    matrix = state["weight"][:, None] * (np.eye(5) - 1 / 5) / np.sqrt(x.var() + 1e-5)
    norm(on(norm, x))
    rows = zip(matrix, state["bias"] * with_bias, relevance, strict=True)
    expected = sum(r * one_output("epsilon", x, w, b, config) for w, b, r in rows)
    assert relative_error(norm.propagate_relevance(on(norm, relevance), config), expected) < 1e-12


def test_softmax_follows_equation_13_and_gives_masked_scores_nothing(device):
    softmax = hw.Softmax(device=device, dtype="float64")
    softmax(on(softmax, [np.log(3), -np.inf, 0.0]))  # 3/4, 0, 1/4
    found = softmax.propagate_relevance(on(softmax, [1.0, 5.0, 2.0]))
    np.testing.assert_allclose(hw.to_numpy(found), [np.log(3) * (1 - 0.75 * 8), 0, 0])


@pytest.mark.parametrize("rule", ["epsilon", "gamma", "alpha_beta", "zbox"])
def test_a_zero_denominator_gives_no_nan(device, rule):
    layer = hw.Linear(2, 1, bias=False, device=device)
    layer.load_state_dict({"weight": [[-1, 1]]})
    layer(on(layer, [[0, 0], [1, 1]]))
    assert np.isfinite(hw.to_numpy(layer.propagate_relevance(on(layer, [[1], [1]]), hw.LRPConfig(rule=rule)))).all()


def test_a_tiny_epsilon_survives_float16():
    layer = hw.Linear(2, 1, bias=False, device="torch", dtype="float16")
    layer.load_state_dict({"weight": [[-1, 1]]})
    layer(on(layer, [0, 0]))
    assert hw.to_numpy(layer.propagate_relevance(on(layer, [1]), hw.LRPConfig(epsilon=1e-8))).tolist() == [0, 0]


@given(seed=st.integers(0, 1000), length=st.integers(1, 9), qk_norm=st.booleans(), causal=st.booleans())
def test_cplrp_conserves_without_biases(seed, length, qk_norm, causal):
    options = {"num_kv_heads": 2, "use_qk_norm": qk_norm, "causal": causal, "bias": False}
    layer = hw.MultiHeadAttention(24, 6, seed=seed, dtype="float64", **options)
    rng = np.random.default_rng(seed)
    relevance = layer(rng.normal(size=(1, length, 24))) * rng.normal(size=24)
    found = layer.propagate_relevance(relevance, hw.LRPConfig(epsilon=1e-14, attention="cplrp"))
    assert found.sum() == pytest.approx(relevance.sum(), abs=1e-7)


def test_each_call_uses_its_own_config(device, rng):
    layer = hw.MultiHeadAttention(8, 2, seed=0, device=device)
    y = layer(on(layer, rng.normal(size=(1, 4, 8))))
    first, other, again = (
        hw.to_numpy(layer.propagate_relevance(y, hw.LRPConfig(attention=rule)))
        for rule in ("attnlrp", "cplrp", "attnlrp")
    )
    np.testing.assert_array_equal(first, again)
    assert relative_error(first, other) > 0.1


def test_an_unsupported_rule_is_refused(rng):
    layer = hw.MultiHeadAttention(8, 2)
    y = layer(on(layer, rng.normal(size=(1, 4, 8))))
    assert [layer.supports_lrp_rule(rule) for rule in ("epsilon", "gamma", "nonsense")] == [True, False, False]
    assert hw.Sequential(hw.Linear(2, 2), hw.Linear(2, 2)).supports_lrp_rule("zbox")
    with pytest.raises(hw.UnsupportedRuleError, match=r"MultiHeadAttention.*'gamma'"):
        layer.propagate_relevance(y, hw.LRPConfig(rule="gamma"))


def test_a_substituted_projection_runs_and_its_missing_rule_is_named(rng):
    class Quantised(hw.Linear):
        def forward(self, x):
            return x @ np.round(self.weight.data).T

    layer, x = hw.MultiHeadAttention(8, 2, seed=0), rng.normal(size=(1, 4, 8)).astype(np.float32)
    before = layer(x)
    layer.v_proj = Quantised(8, 8, seed=0)
    y = layer(x)
    assert relative_error(y, before) > 0.1
    with pytest.raises(hw.UnsupportedRuleError, match=r"Quantised \(at v_proj\)"):
        layer.propagate_relevance(y)


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 0},
        {"epsilon": np.nan},
        {"rule": "x"},
        {"attention": "x"},
        {"gamma": -1},
        {"low": 2},
        {"rule": "alpha_beta", "alpha": 3},
    ],
)
def test_a_bad_config_names_its_option(options):
    with pytest.raises(hw.ConfigError, match=list(options)[-1]):
        hw.LRPConfig(**options)


@pytest.mark.parametrize("seed", range(3))
def test_a_sigmoid_gate_at_its_pole_gives_the_relevance_of_float64(seed):
    x, found = np.random.default_rng(seed).normal(size=(1, 9, 16)), []
    for dtype in ("float32", "float64"):
        layer = hw.MultiHeadAttention(16, 2, causal=True, bias=False, output_gate=True, seed=seed, dtype=dtype)
        weight = layer.gate_proj.weight.data
        weight -= np.outer(weight @ x[0, -1], x[0, -1] / (x[0, -1] @ x[0, -1]))  # the last token's gates are all near 0
        found.append(layer.propagate_relevance(layer(x.astype(dtype)) ** 2))
    assert relative_error(*found) < 1e-4
