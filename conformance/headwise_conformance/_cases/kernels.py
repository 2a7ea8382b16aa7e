"""Small rows of the tables, for the checks that are too slow for large ones: the oracle and finite differences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import FULL_PRECISION, case
from headwise_conformance._checks import against_oracle, against_reference, contract, finite_differences, strided
from headwise_conformance._layouts import UNALIGNED
from headwise_conformance._oracle import pointwise, rules
from headwise_conformance._tables import Kernel
from headwise_conformance._trial import Trial


def _check(kernel: Kernel, oracle: Callable[[dict[str, Any]], Any] | None = None) -> None:
    if oracle:
        against_oracle(kernel, oracle)
    against_reference(kernel)
    finite_differences(kernel, loss_on="output")
    contract(kernel)


for _name, _options in {
    "full": "causal.no",
    "causal": "causal.yes",
    "window": "window.3",
    "masked": "causal.no+mask.each",
    "padded": "pads.left",
    "biased": "mask.shared+bias.shared",
}.items():
    _check(Kernel(f"attention.{_name}.5", "attention", f"batch.2+kv_heads.2+group.3+value_width.3+{_options}"))
_check(
    Kernel("linear.small", "linear", "batch.2+tokens.5+inputs.7+outputs.3+bias.yes"),
    lambda a: [rules.linear(x, a["weight"], a["bias"]) for x in a["x"]],
)
_check(
    Kernel("rms_norm.small", "norm", "batch.2+tokens.3+width.7"),
    lambda a: [pointwise.rms_norm(x, a["weight"], 0.1) for x in a["x"]],
)
_check(
    Kernel("layer_norm.small", "norm", "batch.2+tokens.3+width.7+kind.layer+bias.yes"),
    lambda a: [pointwise.layer_norm(x, a["weight"], a["bias"], 0.1) for x in a["x"]],
)
for _pairs in ("interleaved", "half"):
    _check(
        Kernel(f"rope.{_pairs}.partial", "rope", f"batch.2+heads.3+tokens.5+rotary_dim.6+pairs.{_pairs}"),
        partial(lambda p, a: [[pointwise.rotated(head, a["cos"], a["sin"], p) for head in x] for x in a["x"]], _pairs),
    )

# Rows that are whole vectors wide, but start at addresses that a load of 16 bytes cannot use.
for _name, _table, _row in (
    ("attention.causal.9", "attention", "batch.2+kv_heads.2+group.3+queries.9+width.64"),
    ("attention.padded.9", "attention", "batch.2+kv_heads.2+group.3+queries.9+width.64+pads.left"),
    ("attention.causal.1x9", "attention", "batch.2+kv_heads.2+group.3+queries.1+keys.9+width.64"),
    ("linear", "linear", "batch.2+tokens.3+inputs.64+outputs.64+bias.yes"),
    ("rms_norm", "norm", "batch.2+tokens.3+width.64"),
    ("rope.half", "rope", "batch.2+tokens.3+width.64"),
    ("gated_activation.silu", "activation", "batch.2+tokens.3+width.64+gated.yes"),
):
    strided(Kernel(f"{_name}.unaligned", _table, _row), layouts=UNALIGNED)


def _activated(kind: str, a: dict[str, Any]) -> Any:
    return np.vectorize(pointwise.ACTIVATIONS[kind])(a["x"]) * np.array(a.get("up", 1.0))


def _identity_rule(kernel: Kernel, kind: str, trial: Trial) -> None:
    """Input times the modified gradient is the output's relevance, or half of it for each factor of a product."""
    hosts = kernel.draw(trial)
    run, grad = kernel.run(trial, hosts), trial.normal(*hosts["x"].shape)
    assert run.modified_gradient is not None
    expected = _activated(kind, hosts) * grad / len(hosts)
    for name, signal in run.modified_gradient({"output": trial.put(grad)}, hw.LRPConfig()).items():
        trial.close(f"relevance of {name}", trial.get(signal) * hosts[name], expected, "relevance")


for _kind in pointwise.ACTIVATIONS:
    for _name, _gated in (("activation", "no"), ("gated_activation", "yes")):
        _kernel = Kernel(f"{_name}.{_kind}", "activation", f"batch.2+tokens.3+width.7+kind.{_kind}+gated.{_gated}")
        against_oracle(_kernel, partial(_activated, _kind))
        against_reference(_kernel)
        finite_differences(_kernel)
        case(f"relevance/{_kernel.name}/identity_rule", FULL_PRECISION, table="activation")(
            partial(_identity_rule, _kernel, _kind)
        )
        if (_kind, _gated) in (("gelu", "no"), ("silu", "yes")):
            contract(_kernel)
