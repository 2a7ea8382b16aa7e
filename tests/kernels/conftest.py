import shutil
import sys

import pytest

import headwise as hw

from .host_kernels import Shim


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    if shutil.which("g++") is None or sys.platform != "linux":
        pytest.skip("the shim needs Linux and g++")
    return Shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def machine(shim, monkeypatch):
    """Two pretended GPUs under the installed CuPy, for the length of one test."""
    pytest.importorskip("cupy")
    from . import host_cupy

    monkeypatch.setattr(hw._devices, "_created", {})
    _forget_cupy()
    yield host_cupy.install(monkeypatch, shim)
    _forget_cupy()


def _forget_cupy():
    """These modules hold on to what CuPy's names meant when they were imported."""
    for name in list(sys.modules):
        keeps = name in ("headwise_cupy._plugin", "headwise_cupy._programs")
        if name.startswith(("array_api_compat.cupy", "headwise_cupy._")) and not keeps:
            del sys.modules[name]
