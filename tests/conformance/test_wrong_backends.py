"""The suite has teeth: each wrong backend is caught by the group that is meant for it."""

import pytest

import headwise_conformance as conformance
from wrong_backends import wrong_backends

WRONG = wrong_backends()


@pytest.mark.parametrize("name", WRONG)
def test_caught_by_its_own_group(name):
    wrong = WRONG[name]
    failures = conformance.run(wrong.backend(), wrong.pattern).failures
    # A verdict on what it computed: a slip in the wrong backend's own code would only raise.
    assert [failure for failure in failures if failure.group == wrong.group and not failure.trace], failures
