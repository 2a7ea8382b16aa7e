"""The pytest plugin. It loads in every project on the machine, so all that it does is add an option."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("headwise").addoption(
        "--headwise-device",
        metavar="DEVICE",
        help="the backend that `--pyargs headwise_conformance` checks (default: HEADWISE_DEVICE, or cpu)",
    )
