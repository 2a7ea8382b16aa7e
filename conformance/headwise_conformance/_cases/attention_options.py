"""Soft-capping, sinks, two-sided windows, the relative bias, dropout and cross-attention.

A backend passes these through the shared code, unless its `attention_options` send them to its own kernels.
"""

from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise._internal.passes import record
from headwise.ops import Initializer, Pass, Tape, Value
from headwise_conformance._case import case
from headwise_conformance._cases.attention import attention, check_function
from headwise_conformance._checks import (
    against_oracle,
    against_reference,
    caching,
    contract,
    finite_differences,
    padding,
)
from headwise_conformance._oracle.multi_head import MultiHead
from headwise_conformance._oracle.pointwise import Rope
from headwise_conformance._oracle.rules import Rule
from headwise_conformance._subjects import Arrays, Hosts, Layer, Run
from headwise_conformance._trial import Side, Trial

_SEED = 2**40 + 7  # both of its words count
_BIAS, _SINKS, _RELATIVE = {"bias": (2, 1, 4, 6)}, {"sinks": (6,)}, {"relative_bias": (6, 5)}
_TOGETHER: dict[str, Any] = {"softcap": 1.5, "window": (3, 1), "dropout": 0.25, "seed": _SEED}

EVERY_OPTION = attention("every_option", 4, 6, {**_BIAS, **_SINKS, **_RELATIVE}, **_TOGETHER)
for _each in (
    attention("softcap", 4, 6, _BIAS, softcap=0.8, causal=True),
    attention("sinks", 6, 4, _SINKS, causal=True),
    attention("two_sided", 7, 7, window=(2, 1)),
    attention("relative_bias", 4, 6, _RELATIVE),
    attention("dropout", 4, 5, dropout=0.3, seed=_SEED),
    EVERY_OPTION,
):
    check_function(_each)
contract(EVERY_OPTION)
for _name, _queries, _window in (
    ("left_open", 9, (None, 2)),
    ("right_open", 5, (1, None)),
    ("more_queries", 14, (1, 2)),
):
    against_reference(attention(f"two_sided.{_name}", _queries, 9, window=_window), group="masks")


@case("masks/attention/two_sided_window_counts_neighbours", size=4)
def _(trial: Trial) -> None:
    q, v = trial.put(np.zeros((1, 1, 4, 1))), trial.put([[[[3.0], [6.0], [12.0], [27.0]]]])
    found = hw.functional.attention(q, q, v, window=(1, 2), device=trial.backend)
    trial.close("output", found, np.reshape([7, 12, 15, 19.5], (1, 1, 4, 1)))


@case("extremes/attention/sinks_and_caps", size=3)
def _(trial: Trial) -> None:
    """Scores of 10,000 are capped at 5. A sink of -inf is none, and one of 10,000 takes all."""
    q, v = trial.put(np.full((1, 3, 2, 1), 100.0)), trial.put(np.ones((1, 3, 2, 1)))
    for cap, level in ((5.0, 5.0), (None, 1e4)):
        sinks = trial.rounded([-np.inf, level, 2e4])
        options = {"softcap": cap, "sinks": trial.put(sinks), "device": trial.backend}
        out, pull = hw.functional.vjp(hw.functional.attention, q, q, v, wrt=("sinks",), **options)
        expected = np.array([1, 2 / (2 + np.exp(sinks[1] - level)), 0])
        trial.close("output", out, np.broadcast_to(expected[:, None, None], (1, 3, 2, 1)))
        for name, signal in zip(("q", "k", "v", "sinks"), pull.backward(out), strict=True):
            trial.finite(f"gradient of {name}", signal)


class _WithRelativeBias(hw.MultiHeadAttention):
    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.distances = Initializer(self, 0, "xavier").weight(self.num_heads, 7)

    def wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        return super().wire(tape, x, relative_bias=tape.parameter(self.distances), **options)


class _CrossAttention(Layer):
    """Its arrays are "x", "memory" and its parameters. The memory has pads."""

    real = np.array([[True] * 5, [False, True, True, False, True]])

    def draw(self, trial: Trial) -> Hosts:
        return super().draw(trial) | {"memory": trial.normal(*self.real.shape, 6)}

    def start(self, side: Side, arrays: Arrays, **options: Any) -> Run:
        module = self.module(side, arrays)
        output, call = record(module, arrays["x"], memory=arrays["memory"], memory_padding_mask=side.put(self.real))

        def named(pair: Any) -> Arrays:
            return dict(zip(("x", "memory"), pair, strict=True))

        def backward(grads: Arrays) -> Arrays:
            module.zero_grad()
            return named(module.backward(grads["output"])) | {name: p.grad for name, p in module.named_parameters()}

        return Run(
            {"output": output},
            backward,
            lambda signals, config: named(module.propagate_relevance(signals["output"], config)),
            lambda grads, config: named(call.reverse(Pass.MODIFIED_GRADIENT, [grads["output"]], config).signals),
        )


def _layer(name: str, kind: Any = hw.MultiHeadAttention, subject: type[Layer] = Layer, **options: Any) -> Layer:
    return subject(f"multi_head.{name}", partial(kind, 10, 6, num_kv_heads=2, head_dim=8, **options), (2, 7, 10))


CAPPED = _layer("capped_sinks", causal=True, softcap=1.5, sinks=True)
TWO_SIDED = _layer("two_sided", window=(2, 1))
DISTANCES = _layer("distances", _WithRelativeBias, causal=True, use_rope=False)
CROSS = _layer("cross", subject=_CrossAttention, memory_dim=6, causal=True, use_qk_norm=True)


def _check_layer(layer: Layer, **options: Any) -> None:
    def samples(a: dict[str, Any]) -> list[MultiHead]:
        crossing = [
            {"memory": m, "real": real} for m, real in zip(a.get("memory", ()), _CrossAttention.real, strict=False)
        ]
        return [MultiHead(x, a, 6, 2, **options, **more) for x, more in zip(a["x"], crossing or [{}, {}], strict=True)]

    def relevance(a: dict[str, Any], arriving: Any, rule: Rule) -> dict[str, Any]:
        shares = [each.shares(r, rule) for each, r in zip(samples(a), arriving, strict=True)]
        return {name: [share[name] for share in shares] for name in shares[0]}

    against_oracle(layer, lambda a: [each.output for each in samples(a)], relevance)
    against_reference(layer)


_check_layer(CAPPED, is_causal=True, rope=Rope(), softcap=1.5)
_check_layer(TWO_SIDED, rope=Rope(), sides=(2, 1))
_check_layer(CROSS)
finite_differences(CROSS)
for _layer_with_pads in (CAPPED, TWO_SIDED, DISTANCES):
    padding(_layer_with_pads)
caching(CAPPED)
caching(DISTANCES)
against_reference(_layer("dropout", dropout=0.3))


@case("cache/multi_head.cross/splits", size=10)
def _(trial: Trial) -> None:
    hosts = CROSS.draw(trial)
    module, x = CROSS.module(trial, CROSS.put(trial, hosts)), hosts["x"]
    memory = trial.put(np.where(_CrossAttention.real[..., None], hosts["memory"], np.nan))
    options = {"memory": memory, "memory_padding_mask": trial.put(_CrossAttention.real), "cache": module.new_cache()}
    found = [trial.get(module(trial.put(x[:, start:stop]), **options)) for start, stop in ((0, 4), (4, 5), (5, 7))]
    trial.close("output", np.concatenate(found, axis=1), CROSS.run(trial.reference, hosts).outputs["output"])
