"""The conformance suite on the real backend, with its kernels on the shim.

By default each small check runs at both warp widths and some larger ones at one, with the dtypes taking turns. With
HEADWISE_SHIM_EVERY_CASE=1 the cases up to MOST_SIZE run at both, but of the larger drawn rows only the quick list's.
"""

import os
from itertools import groupby

import pytest

import headwise_conformance as conformance

EVERY_CASE = os.environ.get("HEADWISE_SHIM_EVERY_CASE") == "1"
SMALL, MOST_SIZE = 16, 256
# Past SMALL: the edges of tiles, more keys than one split, and heads wider than one block.
LARGER = (
    "kernel.attention.*.65/",
    ".1x",
    "attention.s*.33x150/",
    "two_sided.33x150/",
    ".140x7/",
    ".9x130/",
    "width_192_128",
    "width_80_48",
    "norm",
    "rope",
    "delta",
    "_norm.width_6",
    "_norm.tokens_6",
    "rope.*.tokens_6",
    "delta_rule.decay_*t.6",
)
DRAWN = ("sizes/kernel", "sizes/layer", "calls/")  # a row may be large in several dimensions, which the shim is slow at
FOR_TENSOR_CORES = (
    "causal.33.width_",
    "window.129/",
    "causal.140x7/",
    "padded.65/",
    "masked.9x130/",
    "masks/attention",
)
GROUPS = sorted({case.group for case in conformance.cases(max_size=SMALL)})


def chosen(group, turn):
    every = [case for case in conformance.cases(max_size=MOST_SIZE) if case.group == group]
    if EVERY_CASE:
        quick = conformance.cases(quick=True)
        return [case for case in every if case.size <= SMALL or case in quick or not case.name.startswith(DRAWN)]
    larger = [
        case
        for case in conformance.cases(LARGER, exclude=DRAWN)
        if case.group == group and SMALL < case.size <= MOST_SIZE
    ]
    return in_turn([case for case in every if case.size <= SMALL], turn) + in_turn(larger, turn)[turn % 2 :: 2]


def in_turn(cases, turn):
    checks = [list(dtypes) for _, dtypes in groupby(cases, lambda case: case.name.rpartition("/")[0])]
    return [dtypes[(index + turn) % len(dtypes)] for index, dtypes in enumerate(checks)]


def passes(device, cases):
    report = conformance.run(device, [case.name for case in cases])
    assert [f"{result.name}: {result.message}" for result in report.failures] == []
    assert report.counts["passed"] == len(report.results) >= len(cases) > 0


@pytest.mark.parametrize("warp", [32, 64])
@pytest.mark.parametrize("group", GROUPS)
def test_group(machine, group, warp):
    machine.warp = warp
    passes("cupy", chosen(group, warp // 32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tensor_cores(machine, dtype):
    patterns = ("attention", "masks/", "extremes/") if EVERY_CASE else FOR_TENSOR_CORES
    cases = conformance.cases(patterns, max_size=MOST_SIZE, exclude=DRAWN)
    cases += conformance.cases("sizes/kernel.attention/", max_size=MOST_SIZE, quick=True)
    passes("cupy:tensor-cores", [case for case in cases if case.dtype == dtype])
    assert machine.launches["mma_forward"] > 20
    assert machine.launches["mma_backward"] > 20
