import shutil

import pytest

from tiny_models import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A bias-free Llama with one token for each byte. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("Llama", folder)
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")
