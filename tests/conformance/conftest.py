import pytest


@pytest.fixture(autouse=True)
def _own_record_of_failures(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
