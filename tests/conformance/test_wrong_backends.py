"""The suite has teeth: each wrong backend is caught in the quick list, by the group that is meant for it."""

import pytest

import headwise_conformance as conformance
from wrong_backends import WithFloat16, wrong_backends

WRONG = wrong_backends()
BEYOND_PAIRS = ("FewRowsOfALargeWeightLoseTheBias", "WideGateTakesItsRowsForDense", "LargeTakeMovesNothing")


@pytest.mark.parametrize("name", WRONG)
def test_caught_by_its_own_group(name):
    wrong = WRONG[name]
    failures = conformance.run(wrong.backend(), wrong.pattern, quick=True).failures
    # A verdict on what it computed: a slip in the wrong backend's own code would only raise.
    assert [failure for failure in failures if failure.group == wrong.group and not failure.trace], failures


def test_every_group_has_wrong_backends():
    assert len(WRONG) >= 30
    assert {wrong.group for wrong in WRONG.values()} == {case.group for case in conformance.cases()}


def test_the_same_cases_pass_without_the_faults():
    assert conformance.run(WithFloat16(), [wrong.pattern for wrong in WRONG.values()], quick=True).ok


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name, wrong in WRONG.items() if wrong.group in ("sizes", "calls")])
def test_the_drawn_rows_catch_it_without_the_quick_list(name, request):
    if name in BEYOND_PAIRS:
        reason = "it needs three values at once, and only a row of the quick list has them"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=ValueError, strict=True))
    quick, wrong = set(conformance.cases(quick=True)), WRONG[name]
    kernel = wrong.only.partition("/*")[0].removesuffix("/")
    drawn = [case.name for case in conformance.cases(f"{wrong.group}/{kernel}/") if case not in quick]
    (failure,) = conformance.run(wrong.backend(), drawn, exitfirst=True).failures
    assert not failure.trace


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
