"""The cases as pytest tests: `pytest --pyargs headwise_conformance --headwise-device DEVICE`."""

import pytest

import headwise as hw
from headwise_conformance._case import Case
from headwise_conformance._execution import Declared, run_case
from headwise_conformance._reports import rerun_command
from headwise_conformance._selection import cases


@pytest.fixture(scope="module")
def headwise_backend(request: pytest.FixtureRequest) -> hw.Backend:
    try:
        backend = hw.get_backend(request.config.getoption("--headwise-device", None))
        Declared.by(backend)
    except hw.HeadwiseError as error:
        pytest.exit(str(error), returncode=2)
    return backend


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_case(headwise_backend: hw.Backend, case: Case) -> None:
    result = run_case(headwise_backend, case)
    if result.status == "unsupported":
        pytest.skip(result.message)
    if result.status == "expected":
        pytest.xfail(result.message)
    if result.status != "passed":
        rerun = rerun_command([headwise_backend.name], result)
        pytest.fail(f"{result.trace or result.message}\nrerun: {rerun}", pytrace=False)


def test_expectations_name_cases(headwise_backend: hw.Backend) -> None:
    if stale := Declared.by(headwise_backend).unmatched():
        pytest.fail("\n".join(f"{result.name}: {result.message}" for result in stale), pytrace=False)
