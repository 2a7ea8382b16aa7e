"""The building blocks: Linear, the norms, Softmax, RoPE and Sequential."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import FULL_PRECISION, case
from headwise_conformance._checks import against_oracle, against_reference, conserves, contract, finite_differences
from headwise_conformance._oracle import pointwise, rules
from headwise_conformance._subjects import Layer
from headwise_conformance._trial import Trial


def _check_layer(layer: Layer, forward: Callable[..., Any], relevance: Callable[..., Any]) -> None:
    """The oracle's functions take one sample: `forward(arrays, x)` and `relevance(arrays, x, relevance, rule)`."""
    against_oracle(
        layer,
        lambda a: [forward(a, x) for x in a["x"]],
        lambda a, arriving, rule: [relevance(a, x, r, rule) for x, r in zip(a["x"], arriving, strict=True)],
    )
    against_reference(layer)
    finite_differences(layer)
    contract(layer)


def _rope(name: str, offset: int = 0, **options: Any) -> Layer:
    layer = Layer(f"rope.{name}", partial(hw.RoPE, **options), (2, 5, 8), weights=False, offset=offset)
    oracle = pointwise.Rope(**options, offset=offset)
    _check_layer(layer, lambda a, x: oracle.forward(x), lambda a, x, r, rule: oracle.relevance(x, r, rule))
    return layer


def _stack(*, seed: int, **place: Any) -> hw.Module:
    return hw.Sequential(
        hw.LayerNorm(8, **place),
        hw.MultiHeadAttention(8, 2, causal=True, seed=seed, **place),
        hw.RMSNorm(8, **place),
        hw.Linear(8, 3, seed=seed, **place),
    )


LINEAR = Layer("linear", partial(hw.Linear, 7, 5), (2, 3, 7))
RMS_NORM = Layer("rms_norm", partial(hw.RMSNorm, 7), (2, 3, 7))
STACK = Layer("sequential", _stack, (2, 5, 8))

_check_layer(
    LINEAR,
    lambda a, x: rules.linear(x, a["weight"], a["bias"]),
    lambda a, x, r, rule: rules.linear_relevance(x, a["weight"], a["bias"], r, rule),
)
_check_layer(RMS_NORM, lambda a, x: pointwise.rms_norm(x, a["weight"]), lambda a, x, r, rule: r)
_check_layer(
    Layer("layer_norm", partial(hw.LayerNorm, 7), (2, 3, 7)),
    lambda a, x: pointwise.layer_norm(x, a["weight"], a["bias"]),
    lambda a, x, r, rule: pointwise.layer_norm_relevance(x, a["weight"], a["bias"], r, rule),
)
_check_layer(
    Layer("softmax", hw.Softmax, (2, 3, 7), weights=False),
    lambda a, x: [rules.softmax(row) for row in x],
    lambda a, x, r, rule: [rules.softmax_relevance(*pair) for pair in zip(x, r, strict=True)],
)
against_reference(STACK)
finite_differences(STACK)
for _each in (
    Layer("linear.no_bias", partial(hw.Linear, 7, 5, False), (2, 3, 7)),
    Layer("layer_norm.no_bias", partial(hw.LayerNorm, 7, bias=False), (2, 3, 7)),
    RMS_NORM,
    _rope("interleaved"),
    _rope("half", 11, theta=500.0, layout="half", rotary_dim=6),
):
    conserves(_each)


def _signed_rule(options: dict[str, Any], trial: Trial) -> None:
    hosts = LINEAR.draw(trial) | {"x": trial.uniform(6, 7, low=-1, high=2)}
    run, arriving = LINEAR.run(trial, hosts), trial.normal(6, 5)
    assert run.relevance is not None
    for epsilon, with_bias in ((1e-6, False), (0.5, True)):
        config = hw.LRPConfig(**options, epsilon=epsilon, bias_in_denominator=with_bias)
        weight, bias = hosts["weight"].tolist(), (hosts["bias"] * with_bias).tolist()
        shares = partial(rules.alpha_beta_shares, alpha=config.alpha, beta=config.beta, epsilon=epsilon)
        if config.rule == "gamma":
            shares = partial(rules.gamma_shares, gamma=config.gamma, epsilon=epsilon)
        expected = [
            rules.box_relevance(x, weight, r, config.low, config.high, epsilon)
            if config.rule == "zbox"
            else rules.signed_relevance(x, weight, bias, r, shares)
            for x, r in zip(hosts["x"].tolist(), arriving.tolist(), strict=True)
        ]
        found = run.relevance({"output": trial.put(arriving, trial.wide)}, config)
        trial.close(f"relevance (epsilon {epsilon}) of x", found["x"], expected, "relevance")


_SIGNED: tuple[dict[str, Any], ...] = (
    {"rule": "gamma", "gamma": 0.4},
    {"rule": "alpha_beta", "alpha": 2.0, "beta": 1.0},
    {"rule": "zbox", "low": -1.0, "high": 2.0},
)
for _options in _SIGNED:
    case(f"relevance/linear/{_options['rule']}")(partial(_signed_rule, _options))


@case("gradient/sequential/adds_up_and_freezes", FULL_PRECISION)
def _(trial: Trial) -> None:
    hosts, grad = STACK.draw(trial), trial.normal(2, 5, 3)
    once = STACK.run(trial.reference, hosts).backward({"output": grad})
    module = STACK.module(trial, STACK.put(trial, hosts))
    module(trial.put(hosts["x"]))
    module.backward(trial.put(grad))
    module.set_requires_grad(False, "1")
    found = {"x": module.backward(trial.put(grad))} | {name: p.grad for name, p in module.named_parameters()}
    expected = {name: each * (1 if name.startswith(("x", "1.")) else 2) for name, each in once.items()}
    trial.all_close("gradient of", found, expected, "backward")


@case("forward/rope/layouts_by_hand", size=4)
def _(trial: Trial) -> None:
    cos, sin = math.cos(1), math.sin(1)
    for layout, expected in (("half", [cos, 0, sin, 0]), ("interleaved", [cos, sin, 0, 0])):
        rope = hw.RoPE(layout=layout, **trial.place)
        trial.close(f"{layout} output", rope(trial.put([[1.0, 0, 0, 0]]), offset=1), [expected])


@case("forward/rope/scaling", size=8)
def _(trial: Trial) -> None:
    def rotated(position: int, **scaling: Any) -> Any:
        x = trial.put([[1.0, 0.0] * 4])
        return trial.get(hw.RoPE(5e5, scaling=scaling, **trial.place)(x, offset=position)).reshape(4, 2)

    plain, original = 5e5 ** (-np.arange(4) / 4), {"original_max_position_embeddings": 8192}
    blend = (8192 * plain[2] / math.tau - 1) / 3  # only pair 2 lies between llama3's two bands
    llama3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4} | original
    for scaling, speed in ((llama3, [1, 1, blend + (1 - blend) / 8, 1 / 8]), ({"type": "linear", "factor": 4}, 0.25)):
        angles = 1000 * plain * speed
        trial.close(f"output with {scaling}", rotated(1000, **scaling), np.stack([np.cos(angles), np.sin(angles)], 1))
    for keys in ({}, {"mscale": 1, "mscale_all_dim": 1}, {"attention_factor": 1}):
        gain = 1 if keys else 1 + 0.1 * math.log(16)
        found = rotated(0, rope_type="yarn", factor=16, **original, **keys)
        trial.close(f"output of YaRN with {keys}", found, [[gain, 0]] * 4)
