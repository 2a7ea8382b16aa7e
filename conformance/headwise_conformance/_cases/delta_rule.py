"""The gated delta rule through `functional.gated_delta_rule`."""

import math
from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import ALL, FULL_PRECISION, HALF_PRECISION, case
from headwise_conformance._checks import against_oracle, against_reference, conserves, contract, finite_differences
from headwise_conformance._oracle.delta_rule import DeltaRule, Shares
from headwise_conformance._oracle.rules import Rule
from headwise_conformance._subjects import Arrays, Function, on_host
from headwise_conformance._tables import Kernel
from headwise_conformance._tables.delta_rule import OPERANDS
from headwise_conformance._trial import Trial

_STATES = ("initial_state", "final_state")
_ORDERS = {"decay_first": True, "decay_last": False}


def _function(name: str, length: int, more: str = "", **options: Any) -> Function:
    return Function(
        f"delta_rule.{name}",
        hw.functional.gated_delta_rule,
        Kernel("", "delta_rule", f"batch.2+heads.3+tokens.{length}+width.5{more}").draw,
        length,
        wrt=("initial_state",),
        outputs=("output", "final_state"),
        wide=_STATES,
        scale=0.7,
        **options,
    )


# Against scalar loops and finite differences


def _heads(decay_first: bool, arrays: dict[str, Any]) -> list[list[DeltaRule]]:
    samples = zip(*(arrays[name] for name in OPERANDS), strict=True)
    return [[DeltaRule(*h, scale=0.7, decay_first=decay_first) for h in zip(*each, strict=True)] for each in samples]


def _fields(samples: list[list[Any]], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: [[getattr(head, name) for head in sample] for sample in samples] for name in names}


def _oracle_outputs(decay_first: bool, arrays: dict[str, Any]) -> dict[str, Any]:
    return _fields(_heads(decay_first, arrays), ("output", "final_state"))


def _oracle_relevance(decay_first: bool, arrays: dict[str, Any], arriving: Any, rule: Rule) -> dict[str, Any]:
    samples = zip(_heads(decay_first, arrays), arriving["output"], arriving["final_state"], strict=True)
    shares = [[head.relevance(r, s, rule) for head, r, s in zip(*each, strict=True)] for each in samples]
    return _fields(shares, Shares._fields) | dict.fromkeys(("log_alpha", "beta"), np.zeros_like(arrays["beta"]))


for _order, _first in _ORDERS.items():
    _short = _function(_order, 7, decay_first=_first)
    against_oracle(_short, partial(_oracle_outputs, _first), partial(_oracle_relevance, _first))
    against_reference(_short)
    finite_differences(_short)
    finite_differences(_function(f"{_order}.3", 3, decay_first=_first), loss_on="final_state")
    for _rule in ("attnlrp", "cplrp"):
        conserves(_function(f"{_order}.70", 70, decay_first=_first), _rule)
contract(_function("contract", 37))
contract(_function("contract.1", 1), FULL_PRECISION)


# The ends of the gates' ranges


for _order, _first in _ORDERS.items():
    for _name, _more in (("mixed_ends", "+decay.ends+profile.resets"), ("one_key", "+profile.similar_keys")):
        against_reference(
            _function(f"{_order}.{_name}", 70, _more, decay_first=_first), FULL_PRECISION, group="extremes"
        )


def _rule_on(trial: Trial, arrays: Arrays, **options: Any) -> tuple[Any, Any]:
    q, k, v, log_alpha, beta, state = (arrays[name] for name in OPERANDS)
    return hw.functional.gated_delta_rule(
        q, k, v, log_alpha, beta, initial_state=state, device=trial.backend, **options
    )


def _tail(length: int, trial: Trial) -> None:
    """Only the last token decays, and nothing is written."""
    subject = _function("tail", length)
    hosts = subject.draw(trial)
    hosts["beta"][...], hosts["log_alpha"][...], hosts["initial_state"][...] = 0.0, 0.0, 1.0
    hosts["log_alpha"][..., -1] = half = trial.rounded(math.log(0.5))
    for decay_first in _ORDERS.values():
        _, state = _rule_on(trial, subject.put(trial, hosts), decay_first=decay_first)
        trial.close("final state", state, hosts["initial_state"] * np.exp(half))


for _length in (1, 63, 64, 65):
    case(f"forward/delta_rule.tail.{_length}", ALL, _length)(partial(_tail, _length))


@case("cache/delta_rule/state_carries_over", ALL, 75)
def _(trial: Trial) -> None:
    subject = _function("parts", 75)
    hosts = subject.draw(trial)
    expected, parts = on_host(trial.reference, subject.run(trial.reference, hosts).outputs), []
    state = trial.put(hosts["initial_state"], trial.wide)
    for tokens in (slice(3), slice(3, 4), slice(4, 5), slice(5, 71), slice(71, 75)):
        arrays = {name: trial.put(hosts[name][:, :, tokens]) for name in OPERANDS[:5]}
        output, state = _rule_on(trial, arrays | {"initial_state": state}, scale=0.7)
        parts.append(trial.get(output))
    trial.all_close("", {"output": np.concatenate(parts, axis=2), "final_state": state}, expected, "forward")


@case("extremes/delta_rule/state_is_float32", HALF_PRECISION, 9)
def _(trial: Trial) -> None:
    """A write of 1/2 onto 4,096 is lost in 16 bits. The gates are float32, as a model's are."""
    for length in (1, 9):
        ones, half = trial.put(np.ones((1, 1, length, 1))), np.full((1, 1, length), 2.0**-13)
        arrays = {"q": ones, "k": ones, "v": trial.put(np.full((1, 1, length, 1), 8192.0))}
        arrays |= {"log_alpha": trial.put(0 * half, "float32"), "beta": trial.put(half, "float32")}
        _, state = _rule_on(trial, arrays | {"initial_state": trial.put([[[[4096.0]]]], "float32")})
        gained = float(trial.get(state).item()) - 4096
        trial.require(abs(gained - length / 2) < 0.1, f"{length} writes must add about {length / 2}, got {gained}")


@case("extremes/delta_rule/nan_shows", ALL, 40)
def _(trial: Trial) -> None:
    subject = _function("nan", 40)
    hosts = subject.draw(trial)
    clean = on_host(trial.reference, subject.run(trial.reference, hosts).outputs)["output"]
    for name in OPERANDS[1:5]:
        corrupted = hosts[name].copy()
        corrupted[0, 0, 5] = np.nan
        output = trial.get(subject.run(trial, hosts | {name: corrupted}).outputs["output"])
        trial.require(np.isnan(output[0, 0, 5:]).all(), f"a NaN in {name} must show in every later output")
        trial.close(f"with a NaN in {name}, the other sample's output", output[1], clean[1])


@case("errors/delta_rule/shapes", FULL_PRECISION)
def _(trial: Trial) -> None:
    subject = _function("shapes", 4)
    hosts = subject.draw(trial)
    for name in OPERANDS[1:]:
        with trial.raises(hw.ShapeError, f"a short {name}", name):
            _rule_on(trial, subject.put(trial, hosts | {name: hosts[name][:, :, :-1]}))
