"""The plugin where CuPy is missing or broken."""

import re
import subprocess
import sys
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest

import headwise as hw
from headwise._registry import registry
from headwise_cupy import _plugin
from headwise_cupy._programs import PROGRAMS


@pytest.fixture(autouse=True)
def _without_cupy(monkeypatch):
    hw.register_plugin(_plugin)
    monkeypatch.setattr(hw._devices, "_created", {})
    monkeypatch.setitem(sys.modules, "cupy", None)


def test_the_entry_point_imports_no_cupy():
    code = "import sys, headwise_cupy._plugin; print([name for name in sys.modules if name.split('.')[0] == 'cupy'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_the_reason_names_each_wheel_and_other_backends_work():
    records = {record.name: record for record in hw.devices()}
    assert not records["cupy"].available
    assert re.search("not installed.*cupy-cuda13x.*cupy-cuda12x.*cupy-rocm", records["cupy"].reason)
    with pytest.raises(hw.BackendUnavailableError, match=re.escape(records["cupy"].reason)):
        hw.Linear(2, 2, device="cupy:1")
    assert hw.Linear(2, 3, device="numpy")(np.ones((1, 2), np.float32)).shape == (1, 3)


def test_a_cupy_that_fails_to_import_gives_its_cause_in_one_line(monkeypatch, tmp_path):
    report = "\n====\nFailed to import CuPy.\n\nOriginal error:\n  ImportError: libamdhip64.so.7: no such file\n====\n"
    (tmp_path / "cupy.py").write_text(f"raise ImportError({report!r})")
    monkeypatch.delitem(sys.modules, "cupy")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hw.BackendUnavailableError, match=r"imported \(ImportError: libamdhip64.so.7: no such file\)"):
        hw.get_backend("cupy")


def test_an_old_cupy_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="13.6.0"))
    with pytest.raises(hw.BackendUnavailableError, match=r"14\.2 or later, got 13\.6\.0"):
        hw.get_backend("cupy")


@pytest.mark.parametrize("option", ["-1", "cuda", "1.5", "0:", "1tensor-cores", "tensor-cores:1", "1 2", "9" * 20])
def test_a_bad_option_says_what_is_taken(option):
    with pytest.raises(hw.BackendUnavailableError, match="takes a GPU's index"):
        hw.get_backend(f"cupy:{option}")


def test_it_ranks_below_torch():
    assert registry().backends["cupy"].gpu_rank < registry().backends["torch"].gpu_rank


def test_the_catalogue_uses_every_source_file():
    used = {name for program in PROGRAMS for name in re.findall(r'#line 1 "(.+)"', program.source())}
    assert used == {path.name for path in (files("headwise_cupy") / "kernels").iterdir()}
