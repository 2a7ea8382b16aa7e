"""The list of cases, the error measure and the oracle."""

import ast
import fnmatch
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import headwise_conformance as conformance
from headwise._tolerances import PASSES, TOLERANCES, discrepancy, tolerance
from headwise.backend import ReferenceBackend
from headwise_conformance import _oracle
from headwise_conformance._case import Case, matches
from headwise_conformance._execution import run_case
from headwise_conformance._oracle.multi_head import MultiHead
from headwise_conformance._oracle.pointwise import Rope
from headwise_conformance._oracle.rules import Rule
from support import ROOT, figures


def test_a_name_selects_its_own_case_alone():
    names = [case.name for case in conformance.cases()]
    assert len(set(names)) == len(names)
    assert all(conformance.cases(name) == [case] for name, case in zip(names, conformance.cases(), strict=True))


def test_exclusion_and_the_order_of_whole_names():
    kept = conformance.cases("forward/linear/", exclude=["oracle", "FLOAT16"])
    assert [case.name for case in kept] == ["forward/linear/float32", "forward/linear/float64"]
    assert conformance.cases([case.name for case in kept[::-1]]) == kept[::-1]
    assert len(conformance.cases("past_int32", exclude="float64")) == 3


def test_the_quick_list_is_short_and_part_of_the_suite():
    quick = conformance.cases(quick=True)
    assert len(quick) <= 550
    assert set(quick) <= set(conformance.cases())


@given(st.text("ab/*", max_size=6), st.text("ab/", max_size=8))
def test_patterns_match_as_a_shell_would_anywhere_in_the_name(pattern, name):
    assert matches(pattern, name) == fnmatch.fnmatchcase(name, f"*{pattern}*")


def test_cases_past_int32_run_only_when_named():
    assert not [case for case in conformance.cases(["", "extremes/sizes"]) if "past_int32" in case.name]
    assert len(conformance.cases("past_int32")) == 4


def test_inputs_are_seeded_by_the_case_alone():
    together = conformance.run("reference", "sizes/kernel.linear/*float32", max_size=65).results
    (alone,) = conformance.run("reference", together[1].name).results
    assert (alone.error, alone.index) == (together[1].error, together[1].index)
    assert alone.error > 0


def test_a_case_that_checks_nothing_fails():
    assert run_case(ReferenceBackend(), Case("forward/idle/float32", 1, lambda trial: None)).status == "failed"


def test_the_oracle_imports_only_itself_and_the_standard_library():
    for path in Path(_oracle.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert all(
            name.partition(".")[0] in sys.stdlib_module_names or name.startswith(_oracle.__name__) for name in imported
        )


def test_the_oracle_gives_the_outside_check_values():
    worked, turned = figures("worked_examples")["attention"], figures("worked_examples")["rope"]
    layer = MultiHead(worked["x"][0], worked["state_dict"], 2, 2, rope=Rope())
    np.testing.assert_allclose(layer.output, worked["y_rope"][0], atol=1e-8)
    relevance = layer.relevance(worked["relevance_out"][0], Rule(1e-6))
    np.testing.assert_allclose(relevance, worked["relevance_in_rope"][0], atol=1e-8)
    np.testing.assert_allclose(Rope(offset=1).forward([turned["x"]]), [turned["y"]], atol=1e-14)


@given(arrays(float, array_shapes(min_dims=0), elements=st.floats()))
def test_an_array_is_no_distance_from_itself(array):
    assert discrepancy(array, array).error == 0


@given(arrays(float, (3, 4), elements=st.floats(1, 9)), st.integers(0, 11), st.integers(-60, 60))
def test_the_error_is_relative_to_scale_and_finds_the_worst_element(expected, index, power):
    found = expected.copy()
    found.flat[index] += 0.5
    worst = discrepancy(found * 2.0**power, expected * 2.0**power)
    assert worst.at == divmod(index, 4)
    assert worst.error == pytest.approx(0.5 / expected.max())


@pytest.mark.parametrize(("a", "b"), [(math.nan, 1), (math.inf, 1), (math.inf, -math.inf), (math.inf, math.nan)])
def test_nan_and_infinity_must_match(a, b):
    for found, expected in ((a, b), (b, a)):
        assert discrepancy(np.array([9, found]), np.array([0, expected]))[:2] == (math.inf, (1,))


def test_an_expected_infinity_does_not_hide_other_errors():
    assert discrepancy(np.array([math.inf, 3]), np.array([math.inf, 2])).error == 0.5


def test_every_exported_name_is_on_the_page():
    page = (ROOT / "docs" / "reference" / "conformance.md").read_text(encoding="utf-8")
    assert [name for name in conformance.__all__ if f"`{name}" not in page] == []


def test_the_page_has_the_table_of_tolerances():
    lines = (ROOT / "docs" / "reference" / "conformance.md").read_text(encoding="utf-8").splitlines()
    rows = {
        cells[0]: cells[1:] for cells in (line.replace("|", " ").split() or [""] for line in lines if line[:1] == "|")
    }
    for dtype in TOLERANCES:
        assert [float(cell) for cell in rows[dtype]] == [tolerance(name, dtype) for name in PASSES]
