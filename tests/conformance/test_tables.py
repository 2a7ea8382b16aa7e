"""The tables: what their covering sets cover, how rows are named, and how failures shrink."""

import zlib
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise_conformance as conformance
from headwise.backend import ReferenceBackend
from headwise_conformance._covering import cheapest
from headwise_conformance._tables import TABLES
from headwise_conformance._trial import Trial
from support import run_command
from wrong_backends import wrong_backends


def rows(prefix, kernel, dtype):
    return [
        TABLES[kernel].read(c.name.split("/")[-2])
        for c in conformance.cases(f"{prefix}/{TABLES[kernel].subject}/*/{dtype}")
    ]


def apart(kernel, dtype):
    """The pairs of values that could go together, and meet in no row."""
    met = {frozenset(pair) for row in rows("sizes", kernel, dtype) for pair in combinations(row.items(), 2)}
    return [
        pair for pair in TABLES[kernel].pairs() if frozenset(pair.items()) not in met and cheapest(TABLES[kernel], pair)
    ]


@pytest.mark.parametrize("kernel", TABLES)
def test_every_value_is_run_and_every_affordable_pair_meets(kernel):
    table = TABLES[kernel]
    for dtype in set(table.dtypes) - {"float64"}:
        assert [pair for pair in apart(kernel, dtype) if table.cost(cheapest(table, pair)) <= table.limit] == []
    seen = {item for row in rows("sizes", kernel, "float32") for item in row.items()}
    assert seen >= {(name, value) for name, values in table.dimensions.items() for value in values}


@pytest.mark.parametrize("kernel", [name for name, table in TABLES.items() if table.fast_paths])
def test_each_option_comes_up_on_each_fast_path(kernel):
    table, drawn = TABLES[kernel], rows("sizes", kernel, "float32")
    affordable = [p for p in table.on_fast_paths() if (row := cheapest(table, p)) and table.cost(row) <= table.limit]
    assert len(affordable) > 0.9 * len(list(table.on_fast_paths()))
    assert [part for part in affordable if not any(part.items() <= row.items() for row in drawn)] == []


@pytest.mark.parametrize("kernel", TABLES)
def test_each_profile_comes_in_each_phase_and_dtype_and_differs_from_the_usual_values(kernel):
    table, names = TABLES[kernel], {case.name for case in conformance.cases(f"values/{TABLES[kernel].subject}/")}
    for text, profile, dtype in product(table.typical, table.profiles, set(table.dtypes) - {"float64"}):
        start = f"values/{table.subject}/{table.spell(table.row(text))}+profile.{profile}"
        assert any(name.startswith(start) and name.endswith(f"/{dtype}") for name in names)

    def drawn(profile):
        row = table.row(table.typical[0]) | {"profile": profile}
        return table.draw(row, Trial(ReferenceBackend(), "float32", "the same seed"))

    for profile in set(table.profiles) - {"nan", "last_token"}:
        assert not all(map(np.array_equal, drawn(profile).values(), drawn("usual").values()))


def test_the_drawn_names_are_the_same_on_every_machine():
    """Backends name them in `expected_failures`. Change this sum only with a table."""
    assert zlib.crc32(" ".join(case.name for case in conformance.cases("sizes/kernel.rope/")).encode()) == 774684426


@given(st.data(), st.sampled_from(list(TABLES.values())))
def test_a_name_spells_its_row(data, table):
    values = {name: st.sampled_from(each) for name, each in table.dimensions.items()}
    values |= {name: values[name] | st.integers(1, 10**6) for name in table.sizes}
    values |= {name: values[name] | st.floats(1e-12, 9) for name in table.reals}
    row = table.plainest | data.draw(st.fixed_dictionaries(values))
    assert table.read(table.spell(row)) == (row if table.is_valid(row) else None)


@pytest.mark.parametrize("text", ["width.0", "width.x", "depth.3", "width", "", "eps.0", "eps.-1", "kind.batch"])
def test_a_name_that_spells_no_row_selects_nothing(text):
    assert conformance.cases(f"sizes/kernel.norm/{text}/float32") == []


def test_a_seed_draws_its_own_rows_each_time():
    one, same, other = (run_command("conformance", "--list", "--seed", seed).stdout.split() for seed in (0, 0, 1))
    assert one == same
    assert len(set(one) - set(other) - {case.name for case in conformance.cases()}) > len(one) / 2


def test_a_failure_shrinks_to_the_edge_of_its_fault():
    backend = wrong_backends()["NormBackwardStopsAt2048Channels"].backend()
    (failure,) = conformance.run(backend, "sizes/kernel.norm/*float32", seed=3, exitfirst=True).failures
    assert failure.smallest == "sizes/kernel.norm/width.2049/float32"


def test_shrinking_keeps_what_the_fault_needs():
    name = "sizes/kernel.attention/batch.2+group.3+queries.33+keys.63+width.128+window.24+layout.split/float32"
    (failure,) = conformance.run(wrong_backends()["FastPathDropsTheWindow"].backend(), name, shrink=True).failures
    assert failure.smallest == "sizes/kernel.attention/width.64+window.3/float32"


def test_minutes_goes_on_past_one_draw_and_names_its_seed(monkeypatch):
    options = {"pattern": "sizes/kernel.arrays/*float64", "max_size": 200, "seed": 5}
    first = conformance.run("reference", **options).results
    clock = iter(range(10**6))
    monkeypatch.setattr("headwise_conformance._runner.time", type("time", (), {"monotonic": lambda: next(clock)}))
    longer = conformance.run("reference", **options, minutes=(len(first) + 1) / 60)
    assert [result.name for result in longer.results[:-1]] == [result.name for result in first]
    assert "drawn with --seed " in run_command("conformance", "reference", "--minutes", 0.01, "-j", 0).stdout
