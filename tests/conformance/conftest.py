import pytest

from headwise import _devices, _registry
from headwise.plugins import BackendInfo


@pytest.fixture(autouse=True)
def _own_record_of_failures(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def install(monkeypatch):
    """Makes a backend the device "trial", for one test."""

    def install(kind, **attributes):
        backend = type(kind.__name__, (kind,), {"name": "trial", **attributes})()
        info = BackendInfo(name="trial", create=lambda _: backend, contract=1)
        monkeypatch.setitem(_registry.registry().backends, "trial", info)
        monkeypatch.setattr(_devices, "_created", {})

    return install
