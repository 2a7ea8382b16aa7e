"""The kernels that work on one token at a time, called directly."""

from functools import partial
from typing import Any

import numpy as np

from headwise.backend import Array, AttentionCall, Backend, ReferenceBackend, Visibility
from headwise_conformance import _runs
from headwise_conformance._case import NARROW, WIDE, case
from headwise_conformance._checks import against_oracle, against_reference, contract, finite_differences
from headwise_conformance._oracle import pointwise, rules
from headwise_conformance._subjects import Arrays, Hosts, Kernel, Run
from headwise_conformance._trial import Side, Trial

_EPS = 1e-3  # not a default, so that a kernel which ignores its argument shows


def linear(name: str, shape: tuple[int, ...], out_features: int, bias: bool = True) -> Kernel:
    def draw(trial: Trial) -> Hosts:
        hosts = {"x": trial.normal(*shape), "weight": trial.normal(out_features, shape[-1], scale=shape[-1] ** -0.5)}
        return hosts | ({"bias": trial.normal(out_features)} if bias else {})

    return Kernel(f"linear.{name}", draw, _runs.linear, max(*shape, out_features))


def norm(name: str, shape: tuple[int, ...], center: bool, wide_weight: bool = False) -> Kernel:
    def draw(trial: Trial) -> Hosts:
        hosts = {"x": trial.rounded(0.5 + trial.normal(*shape)), "weight": trial.uniform(shape[-1], low=0.5, high=1.5)}
        return hosts | ({"bias": trial.normal(shape[-1])} if center else {})

    start = partial(_runs.norm, eps=_EPS, center=center)
    wide = ("inverse_std", "weight") if wide_weight else ("inverse_std",)
    return Kernel(f"{'layer' if center else 'rms'}_norm.{name}", draw, start, max(shape), wide=wide)


def rope(name: str, shape: tuple[int, ...], layout: str, pairs: int, per_sample: bool = False) -> Kernel:
    positions = np.arange(shape[-2]) + (3 * np.arange(shape[0])[:, None, None] if per_sample else 0)
    angles = positions[..., None] * 10000.0 ** (-np.arange(pairs) / pairs)

    def start(side: Side, a: Arrays) -> Run:
        cos, sin = (side.put(f(angles), side.wide) for f in (np.cos, np.sin))
        return _runs.rope(side, a["x"], cos, sin, layout == "interleaved")

    return Kernel(f"rope.{layout}.{name}", lambda trial: {"x": trial.normal(*shape)}, start, max(shape))


def activation(kind: str, shape: tuple[int, ...], gated: bool, name: str = "") -> Kernel:
    def draw(trial: Trial) -> Hosts:
        return {"x": trial.normal(*shape, scale=2)} | ({"up": trial.normal(*shape)} if gated else {})

    start = partial(_runs.activation, kind=kind)
    return Kernel(f"{'gated_' if gated else ''}activation.{kind}{name}", draw, start, max(shape))


def _everything(kernel: Kernel, oracle: Any) -> None:
    against_oracle(kernel, oracle)
    against_reference(kernel)
    finite_differences(kernel, loss_on="output")
    contract(kernel)


_everything(linear("small", (2, 5, 7), 3), lambda a: [rules.linear(x, a["weight"], a["bias"]) for x in a["x"]])
against_reference(linear("vector", (9,), 5, bias=False))
against_reference(linear("one_token", (1, 1, 65), 130, bias=False))
against_reference(linear("four_axes", (2, 3, 4, 5), 1))


@case("forward/kernel.linear.decoding/reference", WIDE, 515)
def _(trial: Trial) -> None:
    """Steps of a long generation, with weights large enough to be shared among threads."""
    weights = [trial.normal(*shape, scale=0.06) for shape in ((515, 257), (257, 515))]
    native, bias = [trial.put(weight) for weight in weights], trial.normal(257)
    for _ in range(3):
        x = trial.normal(1, 1, 257)
        with trial.backend.decoding(1000):
            y = trial.backend.linear(trial.backend.linear(trial.put(x), native[0], None), native[1], trial.put(bias))
        trial.close("output", y, x @ weights[0].T @ weights[1].T + bias)


@case("forward/kernel.one_token.decoding/reference", WIDE, 64)
def _(trial: Trial) -> None:
    """The other kernels of such a step."""
    shapes = ((1, 1, 64), (1, 1, 64), (64,), (1, 6, 1, 16), (1, 2, 37, 16), (1, 2, 37, 8), (1, 6), (1, 6))
    hosts = [trial.normal(*shape) for shape in shapes]

    def step(backend: Backend, *arrays: Array) -> Arrays:
        x, up, weight, q, k, v, cos, sin = arrays
        with backend.decoding(1000):
            return {
                "norm": backend.norm(x, weight, None, _EPS, False)[0],
                "rope.interleaved": backend.rope(q, cos, sin, True),
                "rope.half": backend.rope(q, cos, sin, False),
                "attention": backend.attention(AttentionCall(q, k, v, 0.3, Visibility(causal=True)), False)[0],
                "gate": backend.gated_activation(x, up, "silu"),
            }

    expected = step(ReferenceBackend(), *hosts)
    for name, found in step(trial.backend, *map(trial.put, hosts)).items():
        trial.close(name, found, expected[name])


_everything(norm("small", (2, 3, 7), False), lambda a: [pointwise.rms_norm(x, a["weight"], _EPS) for x in a["x"]])
_everything(
    norm("small", (2, 3, 7), True), lambda a: [pointwise.layer_norm(x, a["weight"], a["bias"], _EPS) for x in a["x"]]
)
against_reference(norm("float32_weight", (2, 3, 9), False, wide_weight=True), NARROW)

for _layout in ("interleaved", "half"):
    for _name, _pairs in (("whole", 4), ("partial", 3)):
        _kernel, _oracle = rope(_name, (2, 3, 5, 8), _layout, _pairs), pointwise.Rope(10000.0, _layout, 2 * _pairs)
        against_oracle(_kernel, lambda a, turn=_oracle.forward: [[turn(head) for head in x] for x in a["x"]])  # type: ignore[misc]
        against_reference(_kernel)
        finite_differences(_kernel)
    contract(_kernel)
    against_reference(rope("per_sample", (2, 3, 5, 8), _layout, 4, per_sample=True))
    against_reference(rope("width_130", (1, 2, 3, 130), _layout, 65))


def _activation_cases(kind: str) -> None:
    f = pointwise.ACTIVATIONS[kind]
    plain, gated = activation(kind, (3, 11), False), activation(kind, (3, 11), True)
    against_oracle(plain, lambda a: [[f(x) for x in row] for row in a["x"]])
    against_oracle(
        gated,
        lambda a: [[f(x) * up for x, up in zip(*rows, strict=True)] for rows in zip(a["x"], a["up"], strict=True)],
    )
    for kernel in (plain, gated):
        against_reference(kernel)
        finite_differences(kernel)

    @case(f"relevance/kernel.activation.{kind}/identity_rule", WIDE)
    def _(trial: Trial) -> None:
        """Input times the modified gradient is the output's relevance, or half of it for each factor of a product."""
        x, up, grad = trial.uniform(40, low=0.5, high=3) * np.tile([1, -1], 20), trial.normal(40), trial.normal(40)
        arriving = np.array([f(each) for each in x]) * grad

        def share(what: str, signal: Array, value: Any, expected: Any) -> None:
            trial.close(f"relevance of {what}", trial.get(signal) * value, expected, "relevance")

        backend, given = trial.backend, (trial.put(grad), trial.put(x))
        share("x", backend.activation_backward(*given, kind, True), x, arriving)
        d_gate, d_up = backend.gated_activation_backward(*given, trial.put(up), kind, True)
        share("the gate", d_gate, x, arriving * up / 2)
        share("the gated value", d_up, up, arriving * up / 2)


for _kind in pointwise.ACTIVATIONS:
    _activation_cases(_kind)
contract(activation("gelu", (2, 3, 7), False))
contract(activation("silu", (2, 3, 7), True))
