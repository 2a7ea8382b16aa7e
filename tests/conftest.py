from importlib import import_module

import numpy as np
import pytest
from hypothesis import settings

import headwise as hw
from support import DEVICES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _compiled_kernels():
    """Or else the first tests on a new machine would check what stands in for them."""
    hw.get_backend("numpy").synchronize()


@pytest.fixture(autouse=True)
def _no_default_device(monkeypatch):
    monkeypatch.delenv("HEADWISE_DEVICE", raising=False)


@pytest.fixture(autouse=True)
def _native_engine_alone(request, monkeypatch):
    """So that a test of what the native engine refuses does not fall through to another."""
    if "transformers_engine" not in request.path.parts and request.path.name != "test_docs.py":
        monkeypatch.setattr(import_module("headwise_models._loading.load"), "collect", lambda *_: ([], []))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def hostile():
    """Markup, a template, mathematics, terminal codes, and a mark that reverses a line."""
    return (
        "</script></style></title><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>\"&amp; <!-- "
        "{{ 7*7 }} $\\nonsense{$ [red]\x1b]0;title\x07\x1b[2J\u202eabc"
    )
