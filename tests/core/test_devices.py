import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import headwise as hw
from support import DEVICES, run_command


@pytest.mark.parametrize(
    ("argument", "variable", "expected"),
    [
        (None, None, "numpy"),
        (None, "  ", "numpy"),
        (None, " Torch ", "torch"),
        ("REFERENCE", "torch", "reference"),
        (" cpu", "nonsense", "numpy"),
        ("torch:cpu", None, "torch"),
    ],
)
def test_the_argument_wins_over_the_variable(monkeypatch, argument, variable, expected):
    if variable is not None:
        monkeypatch.setenv("HEADWISE_DEVICE", variable)
    assert hw.Linear(2, 2, device=argument).backend is hw.get_backend(expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu():
    assert hw.get_backend("auto").name == "numpy"
    for device in ("cuda", "cuda:1", "hip", "rocm:0", "torch:cuda"):
        with pytest.raises(hw.BackendUnavailableError, match=r"pytorch\.org"):
            hw.get_backend(device)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("tpu", "expected one of numpy"),
        ("", "unknown"),
        ("cuda:x", "whole number"),
        ("numpy:1", "CPU"),
        ("torch:nope", "nope"),
    ],
)
def test_a_device_that_cannot_run_is_an_error(device, message):
    with pytest.raises(hw.BackendUnavailableError, match=message):
        hw.asarray([1.0], device=device)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("HEADWISE_DEVICE", "tpu")
    with pytest.raises(RuntimeError, match="HEADWISE_DEVICE"):
        hw.Linear(2, 2)


@pytest.mark.parametrize("target", DEVICES)
def test_arrays_move_between_backends(device, target):
    host = np.arange(6.0).reshape(2, 3)[::-1]
    host.flags.writeable = False
    moved = hw.asarray(hw.asarray(host, device=device), device=target)
    assert isinstance(moved, torch.Tensor if target == "torch" else np.ndarray)
    np.testing.assert_array_equal(hw.to_numpy(moved), host, strict=True)


def test_dtypes_of_transfers(device):
    sources = ([1.5], [1], [True], torch.ones(1, dtype=torch.bfloat16), np.ones(1, ml_dtypes.bfloat16))
    found = [hw.to_numpy(hw.asarray(source, device=device)).dtype.name for source in sources]
    assert found == ["float32", "int64", "bool", "float32", "float32"]
    with pytest.raises(hw.DTypeError):
        hw.asarray(["a"], device=device)
    with pytest.raises(hw.ShapeError):
        hw.asarray([[1], []], device=device)


def test_the_devices_command():
    records = {record["name"]: record for record in json.loads(run_command("devices", "--json").stdout)}
    assert all(records[name]["available"] for name in DEVICES)
    assert "bfloat16" in records["torch"]["dtypes"]
    assert "reference" in run_command("devices").stdout


def test_heavy_libraries_are_not_imported_until_needed():
    program = (
        "import sys, headwise, headwise_models, headwise._cli.main as cli; cli.build(); headwise.Linear(2, 2)\n"
        "print(sorted({'torch', 'cupy', 'scipy', 'numba', 'matplotlib', 'transformers', 'jinja2'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("name", ["float64", "float32", "bool", "int64"])
def test_a_dtype_may_be_that_of_another_array(device, name):
    like = hw.asarray([1, 0], device=device, dtype=name)
    for dtype in (like.dtype, np.dtype(name), np.dtype(name).type):
        assert hw.asarray([1, 0], device=device, dtype=dtype).dtype == like.dtype


def test_big_endian_data_keeps_its_precision(device):
    assert hw.to_numpy(hw.asarray(np.array([0.1], ">f8"), device=device)).tolist() == [0.1]
