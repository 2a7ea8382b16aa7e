"""The numbers of the three passes: against the reference, the oracle and finite differences."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise._internal.checks import FINITE_DIFFERENCE_TOLERANCE, scale_of
from headwise_conformance._case import ALL, FULL_PRECISION, case
from headwise_conformance._checks.signals import SEEDED_EPSILON, configs, noise_like, relevance_for, seeded, wide
from headwise_conformance._oracle.rules import Rule
from headwise_conformance._subjects import Hosts, Run, Subject, on_host
from headwise_conformance._trial import Host, Trial, shared_scales

Lists = dict[str, Any]

_STEP = 1e-5
_LONG = 256  # from this size on, relevance is compared under one config only


def against_reference(
    subject: Subject, dtypes: Sequence[str] = ALL, *, group: str | None = None, relevance: bool = True
) -> None:
    """A case for each pass in that pass's group; or, given `group`, one case there for all three."""
    passes = {"forward": _forward, "gradient": _backward} | ({"relevance": _relevance} if relevance else {})

    def check(steps: Sequence[Callable[[Trial, Subject, Run, Run], None]], trial: Trial) -> None:
        hosts = subject.draw(trial)
        found, expected = subject.run(trial, hosts), subject.run(trial.reference, hosts)
        for step in steps:
            step(trial, subject, found, expected)

    chosen = {group: list(passes.values())} if group else {name: [step] for name, step in passes.items()}
    for name, steps in chosen.items():
        case(f"{name}/{subject.name}", dtypes, subject.size, subject.table)(partial(check, steps))


def _forward(trial: Trial, subject: Subject, found: Run, expected: Run) -> None:
    trial.all_close("", found.outputs, on_host(trial.reference, expected.outputs), "forward")


def _backward(trial: Trial, subject: Subject, found: Run, expected: Run) -> None:
    grads = noise_like(trial, expected)
    truth = on_host(trial.reference, expected.backward(subject.put(trial.reference, grads)))
    trial.all_close("gradient of", found.backward(subject.put(trial, grads)), truth, "backward")


def _relevance(trial: Trial, subject: Subject, found: Run, expected: Run) -> None:
    noise, reference = noise_like(trial, expected), trial.reference
    for label, config in list(configs(trial, subject.size))[: 1 if subject.size >= _LONG else None]:
        if found.relevance and expected.relevance:
            truth = on_host(reference, expected.relevance(relevance_for(trial, reference, expected, noise), config))
            result = found.relevance(relevance_for(trial, trial, found, noise), config)
            trial.all_close(label, result, truth, "relevance")
        if found.modified_gradient and expected.modified_gradient and config.epsilon < 0.1:
            truth = on_host(reference, expected.modified_gradient(wide(reference, noise), config))
            result = found.modified_gradient(wide(trial, noise), config)
            trial.all_close(f"gradient form of {label}", result, truth, "backward")


def against_oracle(
    subject: Subject,
    forward: Callable[[Lists], Any],
    relevance: Callable[[Lists, Any, Rule], Any] | None = None,
    dtypes: Sequence[str] = FULL_PRECISION,
) -> None:
    """Against scalar loops, which take the subject's arrays as a dict of nested lists.

    `forward(arrays)` gives the output, or a dict of outputs. `relevance(arrays, relevance_out, rule)` takes relevance
    in that same form, and gives the first array's relevance, or a dict by name.
    """

    def outputs(hosts: Hosts) -> Hosts:
        return _by_name(forward(_lists(hosts)), "output")

    @case(f"forward/{subject.name}/oracle", dtypes, subject.size, subject.table)
    def _(trial: Trial) -> None:
        hosts = subject.draw(trial)
        trial.all_close("", subject.run(trial, hosts).outputs, outputs(hosts), "forward")

    if relevance is None:
        return

    @case(f"relevance/{subject.name}/oracle", dtypes, subject.size, subject.table)
    def _(trial: Trial) -> None:
        hosts = subject.draw(trial)
        run, truth = subject.run(trial, hosts), outputs(hosts)
        assert run.relevance is not None
        noise = noise_like(trial, run)
        arriving = _lists(noise if trial.dtype == "float64" else {name: truth[name] * noise[name] for name in noise})
        for label, config in configs(trial):
            rule = Rule(config.epsilon, config.attention == "cplrp", config.bias_in_denominator)
            expected = relevance(_lists(hosts), arriving["output"] if len(arriving) == 1 else arriving, rule)
            found = run.relevance(relevance_for(trial, trial, run, noise), config)
            trial.all_close(label, found, _by_name(expected, next(iter(hosts))), "relevance")


def _lists(hosts: Hosts) -> Lists:
    return {name: host.tolist() for name, host in hosts.items()}


def _by_name(result: Any, default: str) -> Hosts:
    named = result if isinstance(result, Mapping) else {default: result}
    return {name: np.array(lists, np.float64) for name, lists in named.items()}


def finite_differences(subject: Subject, dtypes: Sequence[str] = FULL_PRECISION, *, loss_on: str | None = None) -> None:
    """The gradient of every array and parameter, against central differences of the float64 forward pass.

    Each array is moved along one element, and along one random direction, to which every element adds.
    The loss is on every output, or only on the one named by `loss_on`.
    """

    @case(f"gradient/{subject.name}/differences{f'.{loss_on}' if loss_on else ''}", dtypes, subject.size, subject.table)
    def _(trial: Trial) -> None:
        hosts = subject.draw(trial)
        run = subject.run(trial, hosts)
        grads = {name: grad for name, grad in noise_like(trial, run).items() if loss_on in (None, name)}
        found = on_host(trial, run.backward(subject.put(trial, grads)))

        def slope(name: str, direction: Host) -> float:
            above, below = (
                subject.run(trial.reference, hosts | {name: hosts[name] + step * direction}).outputs
                for step in (_STEP, -_STEP)
            )
            return sum(float(np.sum((above[key] - below[key]) * grads[key])) for key in grads) / (2 * _STEP)

        for name, scale in shared_scales(found).items():
            gradient, expected = found[name], found[name].copy()
            trial.finite(f"gradient of {name}", gradient)
            index = int(trial.rng.integers(gradient.size))
            expected.flat[index] = slope(name, np.eye(1, gradient.size, index).reshape(gradient.shape))
            close = partial(trial.close, min_scale=scale, min_tolerance=FINITE_DIFFERENCE_TOLERANCE)
            close(f"gradient of {name}", gradient, expected, "backward")
            direction = trial.rng.normal(0, gradient.size**-0.5, gradient.shape)
            along = np.sum(gradient * direction)
            close(f"gradient of {name} along a random direction", along, slope(name, direction), "backward")


def conserves(subject: Subject, attention: str = "attnlrp", dtypes: Sequence[str] = FULL_PRECISION) -> None:
    """As much relevance leaves each sample as arrives on it. The subject must have no biases."""

    @case(f"relevance/{subject.name}/conserves.{attention}", dtypes, subject.size, subject.table)
    def _(trial: Trial) -> None:
        run = subject.run(trial, subject.draw(trial))
        assert run.relevance is not None
        arriving = seeded(trial, run, noise_like(trial, run))
        config = hw.LRPConfig(epsilon=SEEDED_EPSILON * 1e-4, attention=attention)
        sides = [list(on_host(trial, each).values()) for each in (run.relevance(arriving, config), arriving)]
        found, expected = (sum(part.reshape(len(part), -1).sum(axis=1) for part in parts) for parts in sides)
        trial.close("each sample's relevance", found, expected, "relevance", min_scale=max(map(scale_of, sides[1])))
