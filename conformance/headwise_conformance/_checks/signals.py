"""The signals that reverse passes are started from."""

from collections.abc import Iterator

import headwise as hw
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._trial import Side, Trial

# The rules multiply by z / (z + epsilon), which rounding changes wherever |z| is as small as epsilon or as its own
# rounding error. Few values are near this epsilon, and in a small case none is near the rounding error of float32.
SEEDED_EPSILON = 1e-9
SEEDED = hw.LRPConfig(epsilon=SEEDED_EPSILON, bias_in_denominator=True)
_FEW = 16


def noise_like(trial: Trial, run: Run) -> Hosts:
    return {name: trial.normal(*output.shape) for name, output in run.outputs.items()}


def wide(side: Side, hosts: Hosts) -> Arrays:
    return {name: side.put(host, side.wide) for name, host in hosts.items()}


def seeded(side: Side, run: Run, noise: Hosts) -> Arrays:
    """The side's own output times shared noise: an output near zero then gets relevance near zero."""
    return wide(side, {name: side.get(run.outputs[name]) * host for name, host in noise.items()})


def relevance_for(trial: Trial, side: Side, run: Run, noise: Hosts) -> Arrays:
    """Arbitrary relevance in a float64 trial, and seeded relevance below that."""
    return wide(side, noise) if trial.dtype == "float64" else seeded(side, run, noise)


def configs(trial: Trial, size: int = 0) -> Iterator[tuple[str, hw.LRPConfig]]:
    """Small and large epsilon, and CP-LRP. Only float64 can leave biases out of the denominators."""
    exact = trial.dtype == "float64"
    small = 1e-6 if exact else SEEDED_EPSILON
    if trial.dtype == "float32" and size > _FEW:
        small = 1e-2  # among millions of scores one may round to 0, so the factor must be smooth there
    yield "relevance of", hw.LRPConfig(epsilon=small, bias_in_denominator=not exact)
    yield "CP-LRP relevance of", hw.LRPConfig(epsilon=small, attention="cplrp", bias_in_denominator=True)
    yield "relevance (epsilon 0.5) of", hw.LRPConfig(epsilon=0.5, bias_in_denominator=True)
