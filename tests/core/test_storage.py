import json
import os

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import headwise as hw
from support import ROOT, figures, on, perturbed, relative_error


def network(device="reference"):
    rope = hw.RoPE(500.0, layout="half", scaling={"rope_type": "linear", "factor": 2})
    place = {"device": device, "dtype": "float64"}
    layer = hw.MultiHeadAttention(8, 2, rope=rope, use_qk_norm=True, causal=True, window=3, seed=0, **place)
    return perturbed(
        hw.Sequential(layer, hw.LayerNorm(8, **place), layer, hw.Linear(8, 3, seed=0, **place), hw.Softmax())
    )


def test_a_saved_module_opens_on_another_device(device, tmp_path, rng):
    module, x = network("torch"), rng.normal(size=(1, 5, 8))
    module.set_requires_grad(False, "0.q_proj")
    module.set_training(False)
    module.save(tmp_path / "m.safetensors")
    loaded = hw.load_module(tmp_path / "m.safetensors", device=device)
    assert relative_error(loaded(on(loaded, x)), module(on(module, x))) < 1e-12
    assert loaded[0] is loaded[2]
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in module.parameters()]
    assert (loaded.device, loaded.is_training) == (device, False)


def test_version_1_still_opens():
    module, stored = hw.load_module(ROOT / "tests/data/module_v1.safetensors"), figures("module_v1")
    assert relative_error(module(on(module, stored["x"])), np.array(stored["y"])) < 1e-12


def test_bfloat16_is_kept_or_widened(tmp_path):
    module = hw.Linear(3, 2, seed=0, device="torch", dtype="bfloat16")
    module.save(tmp_path / "m")
    assert hw.load_module(tmp_path / "m", device="torch").dtype == "bfloat16"
    np.testing.assert_equal(hw.load_module(tmp_path / "m", device="numpy").state_dict(), module.state_dict())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(hw.FileError, match="No space"):
        network().save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_module_that_would_not_load_as_it_is_is_not_saved(tmp_path):
    layer = hw.MultiHeadAttention(8, 2)
    layer.q_proj = hw.Linear(8, 8, bias=False)
    with pytest.raises(hw.ConfigError, match="replaced"):
        layer.save(tmp_path / "m")
    layer = hw.MultiHeadAttention(8, 2)
    layer.rope = hw.RoPE(scaling={"type": "linear", "factor": 2})
    with pytest.raises(hw.ConfigError, match="replaced"):
        layer.save(tmp_path / "m")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": "2"}, "upgrade"),
        ({"format": "pt"}, "not a headwise-module"),
        ({"config": "{"}, "does not describe"),
        ({"config": json.dumps({"class": "devices", "args": [], "kwargs": {}})}, "not one of"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, change, message):
    path = tmp_path / "m"
    network().save(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), tmp_path / "changed", metadata | change)
    with pytest.raises(hw.FormatError, match=message):
        hw.load_module(tmp_path / "changed")


def test_a_truncated_or_missing_file_is_refused(tmp_path):
    path = tmp_path / "m"
    with pytest.raises(FileNotFoundError, match="does not exist"):
        hw.load_module(path)
    network().save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(hw.FormatError, match="truncated"):
        hw.load_module(path)


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and file modes")
def test_saving_keeps_a_files_mode_and_replaces_nothing_but_a_file(tmp_path):
    private, pipe = tmp_path / "private", tmp_path / "pipe"
    private.touch(0o600)
    hw.Linear(2, 2).save(private)
    assert private.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    for path in (pipe, tmp_path):
        with pytest.raises(hw.FileError, match="not a file"):
            hw.Linear(2, 2).save(path)
    assert pipe.is_fifo()


def test_arguments_are_saved_as_they_were_given(tmp_path):
    window, scaling = [2, 3], {"rope_type": "linear", "factor": 2}
    stack = hw.Sequential(hw.ShiftedWindowAttention(4, 2, window), hw.RoPE(scaling=scaling))
    window[0] = scaling["factor"] = 4
    stack.save(tmp_path / "stack")
    again = hw.load_module(tmp_path / "stack")
    assert (again[0].window_size, again[1].scaling["factor"]) == ((2, 3), 2)
