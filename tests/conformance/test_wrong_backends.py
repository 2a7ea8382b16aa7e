"""The suite has teeth: each wrong backend is caught by the group that is meant for it."""

import pytest

import headwise_conformance as conformance
from wrong_backends import WithFloat16, wrong_backends

WRONG = wrong_backends()


@pytest.mark.parametrize("name", WRONG)
def test_caught_by_its_own_group(name):
    wrong = WRONG[name]
    (failure,) = conformance.run(wrong.backend(), wrong.pattern, exitfirst=True).failures
    assert failure.group == wrong.group
    assert not failure.trace  # a verdict on what it computed: a slip in the wrong backend's own code would only raise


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
        ("OneScratchArrayForAllThreads", "calls/varied/kernel.linear/plain/float32"),
    ],
)
def test_a_fault_fails_only_where_it_shows(name, spared):
    assert conformance.run(WRONG[name].backend(), spared).ok
