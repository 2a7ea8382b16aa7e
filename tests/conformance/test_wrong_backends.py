"""The suite has teeth: each wrong backend is caught by the group that is meant for it."""

import pytest

import headwise_conformance as conformance
from headwise_conformance._own_code import own_kernels
from wrong_backends import WithFloat16, wrong_backends

WRONG = wrong_backends()
# One of each kind: hard values on a fast path, a relation between sizes, and a long history of calls.
FIRST_FOUND = (
    "SoftmaxKeepsTheMaximumOfItsFirstTile",
    "CausalBackwardRoundsThePrefixToATile",
    "StatisticsComeFromARingOf16",
)
BEYOND_QUICK = ("SampleIndexWrapsAt16Bits", "StateLostAfter1024Tokens", "LargeTakeMovesNothing")


@pytest.mark.parametrize("name", WRONG)
def test_caught_by_its_own_group(name):
    wrong = WRONG[name]
    (failure,) = conformance.run(wrong.backend(), wrong.pattern, exitfirst=True).failures
    assert failure.group == wrong.group
    assert not failure.trace  # a verdict on what it computed: a slip in the wrong backend's own code would only raise


@pytest.mark.parametrize(
    "name", [name if name in FIRST_FOUND else pytest.param(name, marks=pytest.mark.large) for name in WRONG]
)
def test_caught_by_the_quick_run(name):
    backend = WRONG[name].backend()
    kernels = list(own_kernels(backend))  # their cases first, to save time
    failures = conformance.run(backend, quick=True, kernel=kernels, exitfirst=True).failures
    failures = failures or conformance.run(backend, quick=True, exitfirst=True).failures
    assert bool(failures) == (name not in BEYOND_QUICK)


def test_every_group_has_wrong_backends():
    assert len(WRONG) >= 30
    assert {wrong.group for wrong in WRONG.values()} == {case.group for case in conformance.cases()}


def test_the_quick_cases_pass_without_the_faults():
    assert conformance.run(WithFloat16(), quick=True).ok


@pytest.mark.parametrize(
    ("name", "spared"),
    [
        ("KeyGradientUnscaled", "forward/multi_head.plain"),
        ("ProductRuleWithoutItsTwo", "gradient/multi_head.plain"),
        ("Float64InFloat32", "forward/multi_head.plain*float32"),
        ("NoMaskOnLaterCachedCalls", "forward/multi_head.causal/oracle"),
        ("OnlineSoftmaxForgetsToRescale", "sizes/kernel.attention/queries.128+causal.no/float32"),
        ("FastPathDropsTheWindow", "sizes/kernel.attention/queries.64+width.96+window.24/float32"),
        ("PackedWeightCachedByIdentity", "sizes/kernel.linear/inputs.576+outputs.512/float32"),
        ("SoftmaxKeepsTheMaximumOfItsFirstTile", "sizes/kernel.attention/queries.300+width.64/float32"),
        ("CausalBackwardRoundsThePrefixToATile", "sizes/kernel.attention/queries.128+keys.192+width.64/float32"),
        ("StatisticsComeFromARingOf16", "calls/varied/kernel.norm/plain/float32"),
        ("OneScratchArrayForAllThreads", "calls/varied/kernel.linear/plain/float32"),
    ],
)
def test_a_fault_fails_only_where_it_shows(name, spared):
    assert conformance.run(WRONG[name].backend(), spared).ok
