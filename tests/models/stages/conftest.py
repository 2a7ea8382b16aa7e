from functools import cache

import pytest

from headwise_models import load
from models.stages.zoo import save


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From a kind to its folder, and transformers' model."""

    @cache
    def get(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, save(kind, folder)

    return get


@pytest.fixture(scope="session")
def tiny(saved):
    return cache(lambda kind, device="reference": load(saved(kind)[0], dtype="float64", device=device))
