"""The conformance suite on the real backend, with its kernels on the shim.

By default each small check runs at both warp widths and some larger ones at one, with the dtypes taking turns. With
HEADWISE_SHIM_EVERY_CASE=1 the cases up to MAX_SIZE run at both, but of the larger drawn rows only the quick list's.
"""

import os
from itertools import groupby

import pytest

import headwise_conformance as conformance

EVERY_CASE = os.environ.get("HEADWISE_SHIM_EVERY_CASE") == "1"
SMALL, MAX_SIZE = 16, 256
# Past SMALL: the edges of tiles, more keys than one split, and heads wider than one block.
HEADS = "batch.2+kv_heads.2+group.3"
ATTENTION = (
    *(f"attention/{HEADS}+queries.65+width.8{each}" for each in ("", "+causal.no", "+window.10", "+pads.left")),
    *(f"attention/{HEADS}+queries.9+keys.130+width.8+{each}" for each in ("mask.each", "bias.shared", "pads.right")),
    *(f"attention/{HEADS}+queries.1+keys.65+width.8{each}" for each in ("", "+window.10", "+pads.left", "+bias.keys")),
    *(f"attention/group.2+queries.33+width.{each}" for each in ("64", "80+value_width.48", "192+value_width.128")),
    "attention/group.3+queries.140+keys.7+width.8",
    "attention/group.3+queries.129+width.8+window.10",
)
ROWS = (
    *ATTENTION,
    *(f"attention_options/{HEADS}+queries.33+keys.150+{each}" for each in ("softcap.2.0", "sinks.yes", "ahead.9")),
    *(f"norm/{each}" for each in ("tokens.3+width.65", "tokens.3+width.63+kind.layer+bias.yes", "tokens.65+width.6")),
    *(f"rope/{each}" for each in ("tokens.65", "tokens.63+pairs.interleaved", "tokens.3+width.130")),
    *(f"delta_rule/{each}" for each in ("tokens.65", "tokens.63+order.decay_last", "tokens.1+width.128")),
)
HARD = (
    *(f"attention/queries.33+keys.130+width.64+profile.{each}" for each in ("ramp", "spike", "sink", "far", "flat")),
    *(f"attention/group.2+queries.1+keys.300+width.64+profile.{each}" for each in ("ramp", "spike", "low")),
)
LARGER = ("norm", "rope", "delta")
DRAWN = ("sizes/kernel", "sizes/layer", "values/", "calls/")  # the shim is slow at rows that are large in several ways
DTYPES = ("float32", "float64", "float16", "bfloat16")
GROUPS = sorted({case.group for case in conformance.cases(max_size=SMALL)})


def chosen(group, turn):
    every = [case for case in conformance.cases(max_size=MAX_SIZE, exclude="calls/leftovers") if case.group == group]
    if EVERY_CASE:
        quick = conformance.cases(quick=True)
        return [case for case in every if case.size <= SMALL or case in quick or not case.name.startswith(DRAWN)]
    larger = [
        case
        for case in conformance.cases(LARGER, exclude=DRAWN)
        if case.group == group and SMALL < case.size <= MAX_SIZE
    ]
    larger += rows(ROWS if group == "sizes" else HARD, DTYPES) if group in ("sizes", "values") else []
    return in_turn([case for case in every if case.size <= SMALL], turn) + in_turn(larger, turn)[turn % 2 :: 2]


def rows(texts, dtypes):
    found = conformance.cases([f"sizes/kernel.{text}/{dtype}" for text in texts for dtype in dtypes])
    assert len(found) == len(texts) * len(dtypes)
    return found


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
    patterns = ("attention", "masks/", "extremes/") if EVERY_CASE else ("masks/attention",)
    cases = conformance.cases(patterns, max_size=MAX_SIZE, exclude=DRAWN)
    cases += rows([*ATTENTION, *HARD], [dtype])
    passes("cupy:tensor-cores", [case for case in cases if case.dtype == dtype])
    assert machine.launches["mma_forward"] > 20
    assert machine.launches["mma_backward"] > 20
